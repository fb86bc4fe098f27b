"""Per-request LoRAs in the torch runner: from a pool on the GPU, or through hooks where the pool cannot serve."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve.runners.base import Batch, Device, StepRunner, make_done_future
from sigmaserve.runners.cuda.lora_cache import DeviceLoraCache, PooledAdapter
from sigmaserve.runners.lora import Adapter, LoadedLoras, LoraLoader, join_networks
from sigmaserve.runners.validation import check_agreement, log_fallback
from sigmaserve_models.info import LoraReference
from sigmaserve_models.loader.lora.names import LayerId
from sigmaserve_models.model import Model
from sigmaserve_models.modules import lora_hooks
from sigmaserve_models.modules.batched_lora import LoraPool, get_pool_bytes
from sigmaserve_models.modules.lora_delta import LayerDelta, LowRank
from sigmaserve_models.modules.replacement import use_original_modules
from sigmaserve_models.sampling.step import Network

# The random adapter that validates the pool changes each layer's output by this fraction of its input.
_PROBE_STRENGTH = 0.05
_PROBE_RANK = 2


@dataclass(eq=False)
class HookedAdapter(Adapter):
    tensors: lora_hooks.LayerTensors


class TorchLoraLoader(LoraLoader):
    def __init__(self, model: Model, device: Device) -> None:
        super().__init__(model, device.torch)
        self.cache: DeviceLoraCache | None = None
        self._network = model.network
        self._set_current_device = device.set_current

    def load(self, references: Sequence[LoraReference]) -> LoadedLoras:
        self._set_current_device()  # Pinning memory would otherwise create a context on the first GPU.
        return super().load(references)

    def create_pool(self, device: Device, dtype: torch.dtype, max_batch_size: int) -> None:
        """Make the network's layers read a pool. Call this before fusing, and `validate_pool` after compiling."""
        shapes = (info.weight_shape for key, info in self._index.layers.items() if key.component == self._denoiser_name)
        with self._drop_pool_on_error():
            importlib.import_module("sigmaserve_models.modules.lora_kernels")  # Triton may be missing.
            element_count = get_pool_bytes(sum(map(math.prod, shapes)), dtype) // dtype.itemsize
            factors = torch.empty(element_count, dtype=dtype, device=device.torch)
            self.cache = DeviceLoraCache(LoraPool(self.denoiser_layers, factors, max_batch_size), device)
            self.cache.pool.attach(self._network)

    def validate_pool(self, network: Network, batch: Batch) -> None:
        """Compile `network` for the pool, and compare it with hooks. Every row then keeps the probe's adapter."""
        if not (cache := self.cache):
            return
        with self._drop_pool_on_error():
            deltas = {name: self._make_probe_delta(name) for name in cache.pool.layers}
            cache.assign_rows([cache.pack(deltas)] * len(cache.pool.row_slots))
            pooled_network, hooked_adapter = cache.wrap_network(network), self._create_hooked_adapter(deltas)
            for batch_size in (2, 1):  # Dynamo specializes a dimension of size 1.
                inputs = batch.device.upload_inputs(batch.make_example_inputs(batch_size))
                with torch.compiler.set_stance("force_eager"):
                    expected = pooled_network(**inputs)
                check_agreement("the kernel", expected, self.run_hooked(network, hooked_adapter, **inputs))
                check_agreement("the compiled network", pooled_network(**inputs), expected)

    def run_hooked(self, network: Network, adapter: Any, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        """Fused and compiled blocks would bypass the hooks."""
        with use_original_modules(self._network), lora_hooks.apply_deltas(adapter.tensors):
            return network(x, c_noise, **condition)

    def _create_adapter(self, deltas: dict[str, LayerDelta]) -> Adapter:
        return (self.cache and self.cache.pack(deltas)) or self._create_hooked_adapter(deltas)

    def _create_hooked_adapter(self, deltas: dict[str, LayerDelta]) -> HookedAdapter:
        layer_deltas: dict[nn.Module, LayerDelta] = {self.denoiser_layers[name]: deltas[name] for name in deltas}
        tensors = lora_hooks.prepare_tensors(layer_deltas, self._device)
        return HookedAdapter(lora_hooks.count_bytes(tensors), False, 0.0, tensors)

    def _make_probe_delta(self, name: str) -> LayerDelta:
        shape = self._index.layers[LayerId(self._denoiser_name, name)].weight_shape
        columns, generator = math.prod(shape[1:]), torch.Generator().manual_seed(len(name))
        down = torch.randn(_PROBE_RANK, columns, generator=generator) / math.sqrt(_PROBE_RANK * columns)
        up = torch.randn(shape[0], _PROBE_RANK, generator=generator) * _PROBE_STRENGTH
        return LayerDelta(shape, (LowRank(down, up),))

    @contextlib.contextmanager
    def _drop_pool_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.cache:
                self.cache.pool.factors = torch.empty(0)  # The layers keep the inactive pool.
            self.cache = None
            log_fallback("the batched LoRA kernel", error)


@dataclass
class TorchLoraSteps:
    """A step with only packed adapters replays a graph. With any other, it runs eagerly, as several forward passes."""

    loader: TorchLoraLoader
    shared_runner: StepRunner  # For the rows with no adapter or a packed one.
    hooked_network: Network

    def prepare(self, adapter: Adapter) -> Future[StepRunner]:
        return make_done_future(self.shared_runner)

    def run(self, step_inputs: Tensor, adapters: Sequence[Adapter | None]) -> None:
        shared = [adapter for adapter in adapters if adapter is None or isinstance(adapter, PooledAdapter)]
        if self.loader.cache:
            self.loader.cache.assign_rows(shared)
        if len(shared) == len(adapters):
            return self.shared_runner.run(step_inputs)
        segments = [(self.shared_runner.network, len(shared))]
        for adapter, rows in groupby(adapters[len(shared) :]):
            segments.append((partial(self.loader.run_hooked, self.hooked_network, adapter), len(list(rows))))
        return self.shared_runner.batch.run_eagerly(join_networks(segments), step_inputs)
