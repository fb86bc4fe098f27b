"""The torch runner. It serves CUDA devices, and on the CPU any network that OpenVINO cannot convert."""

import copy
import math
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from sigmaserve.config import Precision
from sigmaserve.protocol import BatchProfile
from sigmaserve.runners import base
from sigmaserve.runners.base import Batch, Device, StepRunner
from sigmaserve.runners.buckets import (
    BucketRunner,
    Buckets,
    LazyBucketRunner,
    capture_buckets,
    create_eager_buckets,
    measure_decoder_bytes,
)
from sigmaserve.runners.cuda.compile import compile_blocks, compiler_lock, fuse_model, without_recompiling
from sigmaserve.runners.torch_controlnet import TorchControlNetLoader
from sigmaserve.runners.torch_lora import TorchLoraLoader, TorchLoraSteps
from sigmaserve.runners.validation import log_fallback
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.model import CastNetwork, Model, make_example_inputs
from sigmaserve_models.modules.offload import edit_weights
from sigmaserve_models.sampling.step import Network

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# 256 rows of 32×32, or 64 rows of 64×64. Warm-up stops at a smaller size if the device saturates.
_MAX_BATCH_AREA = 2**18
_MAX_BATCH_SIZE = 256


class _AutocastNetwork(nn.Module):
    """Runs a user's module as it was written: with fp32 weights and contiguous fp32 inputs, under autocast."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self._dtype = dtype

    def forward(self, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        # A graph must not refer to autocast's cache of cast weights, which is freed after each call.
        with torch.autocast(x.device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=False):
            output: Tensor = self.network(x.contiguous(), c_noise.contiguous(), **condition)
        return output.float()


def _cast_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    with edit_weights(network):
        network.to(dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return CastNetwork(network, dtype, torch.channels_last)


def _supports_casting(model: Model, dtype: torch.dtype) -> bool:
    """Return whether a copy of a network on the CPU runs in `dtype` and the channels-last layout."""
    info = model.info
    condition = model.encode_conditioning(Conditioning(), ImageInputs(info.width, info.height)).conditional
    inputs = make_example_inputs(model, info.get_state_shape(info.width, info.height), condition, 1)
    try:
        _cast_network(copy.deepcopy(model.network), dtype)(**inputs)
    except RuntimeError:
        return False
    return True


class TorchRunner:
    """Optimizes a model in a fixed order: cast, attach the LoRA pool, fuse, compile, capture.

    Each of the last four is compared with the plain path, and is dropped with one log line if it raises or disagrees.
    """

    name = "torch"

    def __init__(
        self,
        model: Model,
        device: Device,
        precision: Precision,
        *,
        deterministic: bool,
        has_request_loras: bool = False,
    ) -> None:
        self.device = device
        self.precision = precision
        self._deterministic = deterministic
        self._planned_batch_size = model.memory.max_batch_size
        dtype, is_user_code = DTYPES[precision], model.fingerprint is None
        # On the CPU a seed's pixels are stable, so a module that runs when it is cast stays on that path.
        uses_autocast = is_user_code and not (device.torch.type == "cpu" and _supports_casting(model, dtype))
        self._uses_fusion = device.supports_fusion and not uses_autocast
        self._uses_graphs = device.supports_graphs
        network = model.network.to(device.torch)
        self._network = _AutocastNetwork(network, dtype) if uses_autocast else _cast_network(network, dtype)
        self.lora_loader = TorchLoraLoader(model, device) if has_request_loras and not is_user_code else None
        controlnet_loader = TorchControlNetLoader(model, device, dtype, deterministic=deterministic)
        self.controlnet_loader = controlnet_loader if model.info.accepts_controlnets else None

    def get_batch_size_limit(self, shape: tuple[int, ...]) -> int:
        return max(2, min(_MAX_BATCH_SIZE, self._planned_batch_size, _MAX_BATCH_AREA // math.prod(shape[1:])))

    def warm_up(self, batch: Batch) -> StepRunner:
        device, loader = self.device, self.lora_loader
        with compiler_lock:
            if self._uses_fusion:
                if loader:
                    loader.create_pool(device, DTYPES[self.precision], _MAX_BATCH_SIZE)
                fuse_model(self._network, batch)
            if device.supports_graphs and batch.model.has_auxiliary_networks:
                device.decoder_bytes[self] = measure_decoder_bytes(batch)
            with device.autotune():
                chunk_size = self._get_deterministic_chunk_size(batch) if self._deterministic else None
                if self._uses_fusion and not self._deterministic:
                    compile_blocks(self._network, batch)
                if loader:
                    loader.validate_pool(self._network, batch)
                return self._create_bucket_runner(batch, chunk_size, self.get_batch_size_limit(batch.shape))

    def warm_up_shape(self, batch: Batch, profile: BatchProfile) -> StepRunner:
        if not self._uses_graphs:
            return self.prepare(batch, profile).result()
        max_batch_size = min(profile.max_batch_size, self.get_batch_size_limit(batch.shape))
        with compiler_lock, self.device.autotune():
            return self._create_bucket_runner(batch, 1 if self._deterministic else None, max_batch_size)

    def prepare(self, batch: Batch, profile: BatchProfile) -> Future[StepRunner]:
        runner_class = LazyBucketRunner if self._uses_graphs and batch.is_capturable else StepRunner
        profile = replace(profile, max_batch_size=min(profile.max_batch_size, _MAX_BATCH_SIZE))
        networks = self._get_eager_networks(1 if self._deterministic else None)
        return base.make_done_future(self._join_variants([runner_class(batch, each, profile) for each in networks]))

    def _create_bucket_runner(self, batch: Batch, chunk_size: int | None, max_batch_size: int) -> StepRunner:
        min_size = chunk_size or 1
        sizes = [min_size * count for count in base.get_powers_of_two(max_batch_size // min_size)]
        profile, buckets = self._create_buckets(batch, chunk_size, sizes)
        variants = zip(self._get_eager_networks(chunk_size), buckets, self._get_eager_networks(1), strict=True)
        return self._join_variants(
            [BucketRunner(batch, network, profile, steps, overflow) for network, steps, overflow in variants]
        )

    def _create_buckets(
        self, batch: Batch, chunk_size: int | None, sizes: list[int]
    ) -> tuple[BatchProfile, list[Buckets]]:
        if self._uses_graphs:
            try:
                return capture_buckets(batch, self._get_networks(chunk_size), sizes)
            except Exception as error:
                self._uses_graphs = base.is_out_of_memory(error)  # Then a smaller shape may still fit.
                log_fallback("CUDA graphs", error)
        return create_eager_buckets(batch, self._get_eager_networks(chunk_size), sizes)

    def _get_networks(self, chunk_size: int | None) -> list[Network]:
        """Return the plain network and, if there is a pool of LoRAs, the variant that reads it."""

        def split_batch(network: Network) -> Network:
            return partial(base.run_in_chunks, network, chunk_size) if chunk_size else network

        cache = self.lora_loader.cache if self.lora_loader else None
        return [split_batch(self._network), *([cache.wrap_network(self._network, split_batch)] if cache else [])]

    def _get_eager_networks(self, chunk_size: int | None) -> list[Network]:
        networks = self._get_networks(chunk_size)
        return list(map(without_recompiling, networks)) if self._uses_fusion else networks

    def _join_variants(self, step_runners: list[StepRunner]) -> StepRunner:
        """Return the plain variant, with the last one for the steps that have LoRAs."""
        if not self.lora_loader:
            return step_runners[0]
        hooked_network = self._get_networks(1 if self._deterministic else None)[0]
        return replace(step_runners[0], lora_steps=TorchLoraSteps(self.lora_loader, step_runners[-1], hooked_network))

    def _get_deterministic_chunk_size(self, batch: Batch) -> int:
        """Return more than 1 only on CUDA, and only if a row's output does not depend on its index in the chunk."""
        limit = self.get_batch_size_limit(batch.shape) // 8 if self.device.torch.type == "cuda" else 1
        size = max(base.get_powers_of_two(limit), default=1)
        inputs = self.device.upload_inputs(batch.make_example_inputs(size))
        rolled_output = self._network(**{name: tensor.roll(1, 0) for name, tensor in inputs.items()})
        return size if torch.equal(rolled_output, self._network(**inputs).roll(1, 0)) else 1
