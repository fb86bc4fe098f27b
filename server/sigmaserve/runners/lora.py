"""Per-request LoRAs: reading them for one model, and the interface through which a runner applies them to rows."""

import contextlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from sigmaserve_models.info import LoraReference
from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.header import LoraError
from sigmaserve_models.loader.lora.names import LayerId, LayerIndex
from sigmaserve_models.model import Model
from sigmaserve_models.modules import lora_hooks
from sigmaserve_models.modules.batched_lora import MAX_POOL_ELEMENTS
from sigmaserve_models.modules.lora_delta import LayerDelta
from sigmaserve_models.modules.offload import read_on_host
from sigmaserve_models.modules.quantized import QuantizedLayer
from sigmaserve_models.sampling.step import Network

log = logging.getLogger(__name__)

_MERGE_HINT = "merge it at load with --lora"


@dataclass(eq=False)
class Adapter:
    """The sum of a request's LoRAs for the denoiser, at their scales, in the form that one runner reads."""

    byte_count: int  # On the host.
    is_packed: bool  # If so, its rows share a forward pass with those of other packed adapters.
    pool_fraction: float  # The adapters of one step must add up to at most 1.


class LoadedLoras(NamedTuple):
    adapter: Adapter | None  # None if the LoRAs change only text encoders.
    text_encoder_tensors: lora_hooks.LayerTensors
    byte_count: int


class LoraSteps(Protocol):
    """Executes the steps of one `Batch` in which at least one row has an adapter."""

    def prepare(self, adapter: Adapter) -> Future[Any]:
        """Return a future that is done once this batch's shape is compiled for adapters of that kind."""

    def run(self, step_inputs: Tensor, adapters: Sequence[Adapter | None]) -> None:
        """Queue one step. `adapters` has one entry for each row, in the order of `get_sort_key`."""


def get_sort_key(adapter: Adapter | None) -> tuple[int, int]:
    """Order rows so that those of one forward pass are adjacent: no adapter, packed adapters, then each other one."""
    return (0, 0) if adapter is None else (1, 0) if adapter.is_packed else (2, id(adapter))


def get_packed_rank(delta: LayerDelta) -> float:
    """Return the rank of `delta.to_factors()`, or infinity if those factors are not the whole delta."""
    if any(vector is not None for vector in (delta.output_gain, delta.input_gain, delta.bias)):
        return math.inf
    return min(sum(term.rank for term in delta.terms), delta.weight_shape[0], math.prod(delta.weight_shape[1:]))


def join_networks(segments: Iterable[tuple[Network, int]]) -> Network:
    """Return a network that passes consecutive rows to each (network, row count) of `segments`."""
    networks, row_counts = zip(*(segment for segment in segments if segment[1]), strict=True)

    def run_segments(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        parts = {name: tensor.split(row_counts) for name, tensor in {"x": x, "c_noise": c_noise, **condition}.items()}
        outputs = [run(**{name: parts[name][index] for name in parts}) for index, run in enumerate(networks)]
        return torch.cat(outputs)

    return run_segments


class LoraLoader(ABC):
    """Reads LoRAs for one model. Create it before the network is optimized; `load` may then run on any thread."""

    def __init__(self, model: Model, device: torch.device) -> None:
        denoiser: Any = model.network.denoiser
        self._denoiser_name = "transformer" if "Transformer" in type(denoiser).__name__ else "unet"
        modules = {name: module for name, module in model.components.items() if name.startswith("text_encoder")}
        modules[self._denoiser_name] = denoiser
        self._index = LayerIndex(modules)
        self._layers = {name: lora_hooks.find_layers(module) for name, module in modules.items()}
        self._device = device
        # On the steps' stream, each download of a weight would wait for the queued steps. torch hands out streams from
        # one pool for each priority, and graphs capture streams of priority 0 and -2.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.denoiser_layers = self._layers[self._denoiser_name]

    @torch.inference_mode()
    def load(self, references: Sequence[LoraReference]) -> LoadedLoras:
        """Raise `LoraError` with a message that has no path, whatever the cause."""
        deltas: dict[LayerId, LayerDelta] = {}
        element_count = 0
        for reference in references:
            label = repr(reference.name)
            with _convert_errors(label):
                lora = LoraFile(Path(reference.path), self._index, label)
                element_count += self._check_layers(lora, label, element_count)
                for layer_id, delta in lora.read_deltas(self._read_weight):
                    scaled = delta if reference.scale == 1 else delta.scale(reference.scale)
                    deltas[layer_id] = deltas[layer_id].add(scaled) if layer_id in deltas else scaled

        with _convert_errors(" or ".join(repr(reference.name) for reference in references)):
            denoiser = {key.name: deltas.pop(key) for key in list(deltas) if key.component == self._denoiser_name}
            adapter = self._create_adapter(denoiser) if denoiser else None
            text_deltas = {self._layers[component][name]: delta for (component, name), delta in deltas.items()}
            tensors = lora_hooks.prepare_tensors(text_deltas, self._device)
        return LoadedLoras(adapter, tensors, lora_hooks.count_bytes(tensors) + (adapter.byte_count if adapter else 0))

    @abstractmethod
    def _create_adapter(self, deltas: dict[str, LayerDelta]) -> Adapter: ...

    def _supports_layer(self, layer_id: LayerId) -> bool:
        return self._index.layers[layer_id].kind != "other"

    def _count_elements(self, lora: LoraFile, layer_id: LayerId) -> int:
        return lora.count_elements(layer_id)

    def _read_weight(self, layer_id: LayerId) -> Tensor:
        layer: nn.Module = read_on_host(self._layers[layer_id.component][layer_id.name])
        with torch.cuda.stream(self._stream):
            weight: Any = layer.dequantize() if isinstance(layer, QuantizedLayer) else layer.weight
            return torch.as_tensor(weight.cpu()).float()

    def _check_layers(self, lora: LoraFile, label: str, previous_count: int) -> int:
        """Return the number of values that the LoRA expands to, from its header."""
        if unsupported := [layer_id for layer_id in lora.layers if not self._supports_layer(layer_id)]:
            name = ".".join(unsupported[0])
            raise LoraError(label, f"changes {name}, which cannot differ between requests; {_MERGE_HINT}")
        count = sum(self._count_elements(lora, layer_id) for layer_id in lora.layers)
        if (total := previous_count + count) > MAX_POOL_ELEMENTS:
            sizes = f"{math.ceil(total / 1e6)} million values, and the limit is {MAX_POOL_ELEMENTS // 10**6} million"
            raise LoraError(label, f"brings the request's LoRAs to {sizes}; {_MERGE_HINT}")
        return count


@contextlib.contextmanager
def _convert_errors(label: str) -> Iterator[None]:
    """Only the log gets an unexpected error's message, which may contain a path."""
    try:
        yield
    except LoraError:
        raise
    except Exception as error:
        log.exception("Reading the LoRA %s failed", label)
        raise LoraError(label, f"cannot be read: {type(error).__name__}") from None
