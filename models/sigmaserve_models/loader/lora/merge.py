"""Merging LoRAs into the weights at load, tensor by tensor. A delta that rounding would lose stays unmerged."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.identity import get_hash_modifiers
from sigmaserve_models.loader.lora.names import LayerId, LayerIndex
from sigmaserve_models.modules.lora import LoraLayer
from sigmaserve_models.modules.lora_delta import LayerDelta
from sigmaserve_models.spec import Lora
from sigmaserve_models.utils.errors import SetupError

log = logging.getLogger(__name__)

# The error that rounding may add to a merged delta, relative to its norm.
MAX_ROUNDING_ERROR = 0.05
_ROUNDING_SAMPLE_SIZE = 2**16


class LoraMerger:
    """A model's LoRAs. The constructor reads only headers, and raises `LoraError` unless each fits `modules`."""

    def __init__(self, loras: Sequence[Lora], modules: Mapping[str, nn.Module]) -> None:
        self._index = LayerIndex(modules if loras else {})
        self._loras = [(LoraFile(Path(lora.file).expanduser(), self._index, lora.file), lora.scale) for lora in loras]
        for file, _ in self._loras:
            if keys := file.skipped_keys:
                log.warning(
                    "Skipping %d tensors of %s that change no layer in use, such as %s", len(keys), file.path, keys[0]
                )
        self._components: list[ComponentMerge] = []

    def for_component(self, component: str, read_tensor: Callable[[str], Tensor]) -> "ComponentMerge":
        """Start merging `component`. `read_tensor` returns a tensor of its base weights by `state_dict` key."""
        self._components.append(ComponentMerge(component, self._loras, self._index, read_tensor))
        return self._components[-1]

    def count_unmerged_elements(self, component: str) -> dict[str, int]:
        """Return, for each adapted layer, how many values it would hold if it stayed unmerged."""
        counts: dict[str, int] = {}
        for file, _ in self._loras:
            for layer_id in file.layers:
                if layer_id.component == component and self._index.layers[layer_id].kind != "other":
                    counts[layer_id.name] = counts.get(layer_id.name, 0) + file.count_elements(layer_id)
        return counts

    def get_hash_modifiers(self) -> list[str]:
        """Return the modifiers of the weights hash, once every component is complete."""
        return get_hash_modifiers(self._loras, any(component.has_avoided_rounding for component in self._components))


class ComponentMerge:
    """Pass each adapted tensor through `merge_tensor` unless it is quantized, then call `wrap_unmerged_layers`."""

    def __init__(
        self,
        component: str,
        loras: Sequence[tuple[LoraFile, float]],
        index: LayerIndex,
        read_tensor: Callable[[str], Tensor],
    ) -> None:
        self._component, self._index, self._read_tensor = component, index, read_tensor
        self._loras = [(file, scale) for file, scale in loras if scale]
        self._pending_keys = {
            f"{layer_id.name}.{parameter}"
            for file, _ in self._loras
            for layer_id, adapters in file.layers.items()
            if layer_id.component == component
            for adapter, _ in adapters
            for parameter in adapter.parameter_names
        }
        self.has_avoided_rounding = False  # Whether a delta stays unmerged because merging would have lost it.

    def __contains__(self, key: str) -> bool:
        """Return whether a LoRA changes the tensor with this `state_dict` key."""
        return key in self._pending_keys

    def merge_tensor(self, key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the sum of `tensor` and its deltas in fp32, or `tensor` if rounding to `dtype` would lose them."""
        name, _, parameter = key.rpartition(".")
        delta = self._read_delta(name)
        merged = tensor.to("cpu", torch.float32, copy=True)
        if parameter == "weight":
            merged = delta.apply(merged)
        elif delta.bias is not None:
            merged += delta.bias
        can_wrap = self._index.layers[LayerId(self._component, name)].kind != "other"
        if can_wrap and _is_lost_in_rounding(tensor, merged, dtype):
            self.has_avoided_rounding = True
            return tensor
        self._pending_keys.remove(key)
        return merged

    def wrap_unmerged_layers(self, module: nn.Module) -> None:
        """Wrap each layer of `module` whose delta is not merged in a `LoraLayer`."""
        for name in sorted({key.rpartition(".")[0] for key in self._pending_keys}):
            delta = self._read_delta(name)
            if f"{name}.weight" not in self:
                delta = LayerDelta(delta.weight_shape, bias=delta.bias)
            if f"{name}.bias" not in self:
                delta = delta._replace(bias=None)
            layer = module.get_submodule(name)
            if not isinstance(layer, nn.Linear | nn.Conv2d):
                raise SetupError(
                    f"a LoRA changes {self._component}.{name}, a quantized embedding; use unquantized weights for it"
                )
            module.set_submodule(name, LoraLayer(layer, delta))

    def _read_delta(self, name: str) -> LayerDelta:
        layer_id = LayerId(self._component, name)
        deltas = (
            file.read_delta(layer_id, lambda other: self._read_tensor(f"{other.name}.weight")).scale(scale)
            for file, scale in self._loras
            if layer_id in file.layers
        )
        return functools.reduce(LayerDelta.add, deltas)


def _is_lost_in_rounding(base: Tensor, merged: Tensor, dtype: torch.dtype) -> bool:
    """Return whether rounding to `dtype` changes the delta by over `MAX_ROUNDING_ERROR`, on a sample of the values."""
    stride = base.numel() // _ROUNDING_SAMPLE_SIZE | 1
    base, merged = (tensor.flatten()[::stride].to("cpu", torch.float32) for tensor in (base, merged))
    delta, rounded_delta = merged - base, merged.to(dtype).float() - base.to(dtype).float()
    return bool((rounded_delta - delta).norm() > MAX_ROUNDING_ERROR * delta.norm())
