"""Captures one graph of a batch's step for each bucket size: at warm-up with a profile, or else while serving."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor, nn

from sigmaserve.protocol import BatchProfile
from sigmaserve.runners import base
from sigmaserve.runners.base import Batch, Device, GraphPool, StepFunction, StepRunner
from sigmaserve.runners.cuda.compile import compiler_lock, try_acquire
from sigmaserve.runners.pause import pause_serving
from sigmaserve.runners.validation import check_agreement, log_fallback
from sigmaserve_models.sampling.step import Network

# A CPU gains nothing from batching a step of this duration, and measuring that would take minutes.
_MAX_PROFILED_CPU_SECONDS = 5.0
# A capture costs about two eager steps, so a shape that is used briefly gets none.
MIN_EAGER_STEPS = 8

# The thread that loads models holds it: synchronizing the device, emptying the allocator's cache or collecting a
# compiled kernel would invalidate a capture in another thread.
capture_lock = threading.Lock()

Buckets = dict[int, StepFunction]  # By batch size.


@dataclass
class BucketRunner(StepRunner):
    """Pads the batch to the smallest bucket that fits it."""

    buckets: Buckets
    overflow_network: Network  # For a CFG image on a device that has no memory for a bucket of two rows.

    def run(self, step_inputs: Tensor) -> None:
        if size := min((size for size in self.buckets if size >= len(step_inputs)), default=0):
            self.buckets[size](_pad_rows(step_inputs, size))
        else:
            self.batch.run_eagerly(self.overflow_network, step_inputs)


class LazyBucketRunner(StepRunner):
    """Captures a bucket once it is in steady use. Its eager steps are padded too, so the graph changes no pixel."""

    def run(self, step_inputs: Tensor) -> None:
        batch = self.batch
        size = min(size for size in get_bucket_sizes(self.profile.max_batch_size) if size >= len(step_inputs))
        key, step_inputs = (self.network, size), _pad_rows(step_inputs, size)
        if graph := batch.graphs.get(key):
            return graph(step_inputs)
        batch.run_eagerly(self.network, step_inputs)
        with try_acquire(capture_lock) as may_capture, try_acquire(compiler_lock) as runs_compiled:
            if may_capture and runs_compiled:
                batch.eager_step_counts[key] = count = batch.eager_step_counts[key] + 1
                # The attempts back off exponentially if they fail, or if memory pressure drops their graphs.
                if count >= MIN_EAGER_STEPS and count.bit_count() == 1:
                    self._capture(size)
        return None

    def _capture(self, size: int) -> None:
        """This never raises, because the engine would repeat the step that has just run."""
        batch = self.batch
        try:
            batch.graphs[self.network, size] = _capture_step(batch, self.network, size, "serving")
        except Exception as error:
            log_fallback(f"a CUDA graph for shape={(size, *batch.shape)}", error)


def create_eager_buckets(
    batch: Batch, networks: Sequence[Network], candidate_sizes: Sequence[int]
) -> tuple[BatchProfile, list[Buckets]]:
    """Return the profile of the first network, and the buckets of each one on the plain path.

    `candidate_sizes` double from the networks' chunk size.
    """
    steps = [partial(batch.run_eagerly, network) for network in networks]
    profile, sizes = _profile_steps(batch, candidate_sizes, lambda size: steps[0])
    return profile, [dict.fromkeys(sizes, step) for step in steps]


def capture_buckets(
    batch: Batch, networks: Sequence[Network], candidate_sizes: Sequence[int]
) -> tuple[BatchProfile, list[Buckets]]:
    """Like `create_eager_buckets`, with graphs. Raise if a capture fails, or if a graph disagrees with eager mode.

    The graphs' memory pool never shrinks. So each capture reserves the VAE's memory, the graphs that are profiled
    have temporary pools, and the kept ones are captured largest first, so that the others reuse that one's memory.
    """

    @cache
    def run_eager_probe(network: Network, size: int) -> Tensor:
        step = partial(batch.run_eagerly, network)
        batch.run_probe(step, size)  # Libraries initialize and select kernels on first use, which capture forbids.
        return batch.run_probe(step, size)

    def capture(network: Network, size: int, pool: GraphPool = "model") -> StepFunction:
        run_eager_probe(network, size)
        with pause_serving():  # The other models decode in the memory that the capture reserves.
            return _capture_step(batch, network, size, pool)

    profile, sizes = _profile_steps(batch, candidate_sizes, partial(capture, networks[0], pool="temporary"))
    for size, network in product(sizes, networks):  # Before the pool exists, since eager mode cannot use its memory.
        run_eager_probe(network, size)
    graphs: dict[Network, Buckets] = {network: {} for network in networks}
    for size, network in product(reversed(sizes), networks):
        try:
            graphs[network][size] = capture(network, size)
        except Exception as error:
            if not (graphs[network] and base.is_out_of_memory(error)):  # Otherwise this size is padded to a larger one.
                raise
    for network, buckets in graphs.items():
        for size, graph in buckets.items():
            subject = f"the graph of batch_size={size}"
            check_agreement(subject, batch.run_probe(graph, size), run_eager_probe(network, size))
    return profile, list(graphs.values())


def measure_decoder_bytes(batch: Batch) -> int:
    """Return the VAE's peak memory for the largest untiled image, plus that of a concurrent text encoder."""
    model, device, info = batch.model, batch.device, batch.model.info
    state = device.upload(batch.make_example_inputs(1)["x"])
    native_bytes = device.measure_peak_bytes(lambda: model.decode(state))
    max_area = min(info.max_size[0] * info.max_size[1], model.memory.max_untiled_area)
    return native_bytes * max_area // min(info.width * info.height, max_area) + model.memory.encoder_bytes


def get_bucket_sizes(max_batch_size: int) -> list[int]:
    """Return the batch sizes to capture. Above 8 rows, padding is at most a third of a bucket."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, max_batch_size, 32))
    return [*(size for size in sizes if size < max_batch_size), max_batch_size]


def _pad_rows(step_inputs: Tensor, size: int) -> Tensor:
    return nn.functional.pad(step_inputs, (0, 0, 0, size - len(step_inputs)))


def _capture_step(batch: Batch, network: Network, size: int, pool: GraphPool) -> StepFunction:
    """Raise an out-of-memory error unless the graph leaves room for the VAE."""
    device = batch.device
    device.free_cache()  # Otherwise the reservation could split a larger cached segment, and retain all of it.
    byte_count = max([device.min_decoder_bytes, *device.decoder_bytes.values()])
    reservation = torch.empty(byte_count, dtype=torch.uint8, device=device.torch)
    try:
        return device.capture(partial(batch.execute_step, network), batch.make_padding(size), pool)
    finally:
        del reservation  # A traceback would keep this frame alive.


def _profile_steps(
    batch: Batch, candidate_sizes: Sequence[int], create_step: Callable[[int], StepFunction]
) -> tuple[BatchProfile, list[int]]:
    """Time each size until the device saturates or runs out of memory. Return the profile and its bucket sizes."""
    step_seconds: dict[int, float] = {}
    for size in candidate_sizes:
        try:
            step_seconds[size] = _measure_step(batch.device, create_step(size), batch.make_padding(size))
        except Exception as error:
            if step_seconds and base.is_out_of_memory(error):
                break
            raise
        is_slow_cpu = batch.device.torch.type == "cpu" and step_seconds[size] > _MAX_PROFILED_CPU_SECONDS
        if is_slow_cpu or base.is_saturated(step_seconds):
            break
    profile = base.build_profile(step_seconds)
    sizes = get_bucket_sizes(min(profile.max_batch_size, max(step_seconds)))
    return profile, [size for size in sizes if size % candidate_sizes[0] == 0]


@pause_serving()
def _measure_step(device: Device, step: StepFunction, padding: Tensor) -> float:
    def run_and_wait(step: StepFunction, step_inputs: Tensor) -> None:
        step(step_inputs)
        device.synchronize()

    run_and_wait(step, padding)
    return base.measure_seconds(partial(run_and_wait, step, padding))
