"""Applies any kind of LoRA for the duration of a call, from host memory, with no change to the layers' weights."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve_models.modules.lora import LoraLayer, compute_output_change, pack_delta
from sigmaserve_models.modules.lora_delta import LayerDelta

LayerTensors = dict[nn.Module, dict[str, Tensor]]


def find_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the Linear and Conv2d layers by name. A layer with an unmerged LoRA is represented by its base layer."""
    names = {f"{name}.base": name for name, layer in module.named_modules() if isinstance(layer, LoraLayer)}
    layers = ((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    return {names.get(name, name): layer for name, layer in layers}


def prepare_tensors(deltas: Mapping[Any, LayerDelta], device: torch.device) -> LayerTensors:
    """Convert the delta of each layer to host tensors in that layer's dtype, ready to be uploaded to `device`."""

    def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        return tensor.pin_memory() if device.type == "cuda" else tensor

    return {
        layer: {name: convert(tensor, layer.weight.dtype) for name, tensor in pack_delta(delta).items()}
        for layer, delta in deltas.items()
    }


def count_bytes(layer_tensors: LayerTensors) -> int:
    return sum(tensor.nbytes for tensors in layer_tensors.values() for tensor in tensors.values())


@contextlib.contextmanager
def apply_deltas(layer_tensors: LayerTensors) -> Iterator[None]:
    """Change the output of every call of these layers. No other thread may call them meanwhile."""
    with contextlib.ExitStack() as stack:
        for layer, tensors in layer_tensors.items():
            # A later hook of an offloaded layer releases the weights that DoRA reads.
            stack.enter_context(layer.register_forward_hook(partial(_add_delta, tensors), prepend=True))
        yield


def _add_delta(tensors: dict[str, Tensor], layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
    uploaded = {name: tensor.to(output.device, non_blocking=True) for name, tensor in tensors.items()}
    return output + compute_output_change(layer, arguments[0], output, uploaded)
