"""Per-request ControlNets in the torch runner. Their weights stay in host memory, and a GPU caches copies of them."""

import gc
import weakref
from functools import partial

import torch
from torch import Tensor, nn

from sigmaserve.runners.base import Device, make_done_future, run_in_chunks
from sigmaserve.runners.controlnet import ControlNetLoader, PrepareFunction
from sigmaserve_models.model import CastNetwork, Model
from sigmaserve_models.modules.controlnet import ControlNet
from sigmaserve_models.modules.offload import pin_host_tensors, upload_on_call
from sigmaserve_models.sampling.step import Network

_Weights = dict[str, Tensor]


class TorchControlNetLoader(ControlNetLoader):
    """A ControlNet that exceeds the device's reserve is uploaded layer by layer in each step, with equal results."""

    def __init__(self, model: Model, device: Device, dtype: torch.dtype, *, deterministic: bool) -> None:
        super().__init__(model, device.torch, dtype)
        self._deterministic = deterministic
        self._set_current_device = device.set_current
        # Least recently used first. An entry is freed once the host's cache evicts its network.
        self._device_weights = weakref.WeakKeyDictionary[nn.Module, _Weights]()

    def clear_cache(self) -> None:
        self._device_weights.clear()

    def _optimize(self, module: ControlNet, sha256: str, byte_count: int) -> PrepareFunction:
        self._set_current_device()
        cast = CastNetwork(module, self.dtype, torch.channels_last)
        cast.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network: Network = cast
        if self._device.type != "cpu" and byte_count > self._model.memory.controlnet_bytes:
            gc.collect()  # The hooks of an evicted ControlNet are reference cycles that hold its weights.
            upload_on_call(cast, self._device)
        elif self._device.type != "cpu":
            pin_host_tensors(cast)
            network = partial(self._run_cached, cast, byte_count)
        future = make_done_future(partial(run_in_chunks, network, 1) if self._deterministic else network)
        return lambda make_inputs: future

    def _run_cached(self, network: nn.Module, byte_count: int, **inputs: Tensor) -> Tensor:
        """Uploads are queued on the steps' stream, so none synchronizes, and none overwrites weights in use."""
        cache = self._device_weights
        if (weights := cache.pop(network, None)) is None:
            for oldest in list(cache):
                used_bytes = sum(weight.nbytes for entry in cache.values() for weight in entry.values())
                if used_bytes + byte_count > self._model.memory.controlnet_bytes:
                    del cache[oldest]
            weights = {name: weight.to(self._device, non_blocking=True) for name, weight in network.named_parameters()}
        cache[network] = weights
        output: Tensor = torch.func.functional_call(network, weights, kwargs=inputs, tie_weights=False)
        return output
