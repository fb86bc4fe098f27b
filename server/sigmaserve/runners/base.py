"""The runner interface, and the device and profiling code that all runners share."""

import ctypes
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor

from sigmaserve.config import Precision
from sigmaserve.protocol import BatchProfile
from sigmaserve.runners.controlnet import ControlNetLoader
from sigmaserve.runners.lora import LoraLoader, LoraSteps
from sigmaserve.runners.pause import pause_serving
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.model import Condition, Model, NetworkInputs, make_example_inputs
from sigmaserve_models.sampling.step import Network

# Executes one step for `step_inputs`: [batch, fields].
StepFunction = Callable[[Tensor], None]
Result = TypeVar("Result")
# Where a graph's activations are. A pool is freed with its last graph, and never shrinks before that. Each model has
# one for its warm-up, the graphs that are captured while serving share another, and a temporary graph has its own.
GraphPool = Literal["model", "serving", "temporary"]

# A larger batch must lower the time per row by this fraction to justify its latency.
_MIN_BATCHING_GAIN = 0.02
_MAX_LOW_LATENCY_SLOWDOWN = 2.2


@dataclass(frozen=True)
class Download:
    """An asynchronous copy to the host. `tensor` is valid once `is_done()` is True or `wait()` has returned."""

    tensor: Tensor
    is_done: Callable[[], bool] = lambda: True
    wait: Callable[[], None] = lambda: None


class Device:
    """Transfers, graph capture and synchronization. This base class is the CPU, where every call is synchronous."""

    supports_fusion = False  # Whether to try Triton kernels and `torch.compile`.
    supports_graphs = False  # Whether to try `capture`.
    min_decoder_bytes = 0  # The memory that graphs must leave free even if no model has a VAE.

    def __init__(self, name: str = "cpu") -> None:
        self.torch = torch.device(name)
        # By runner, the memory that graphs must leave free for its VAE, until its model is unloaded.
        self.decoder_bytes: WeakKeyDictionary[Runner, int] = WeakKeyDictionary()

    def set_current(self) -> None:
        """Make this the calling thread's current device."""

    def limit_memory(self, byte_count: int) -> None:
        """Make an allocation fail if this process would then hold more than `byte_count`. The CPU enforces nothing."""

    def allocate_staging(self, shape: tuple[int, ...]) -> Tensor:
        """Return an fp32 tensor on the host that `upload` need not copy first."""
        return torch.empty(shape)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch)

    def upload_inputs(self, inputs: NetworkInputs) -> NetworkInputs:
        return {name: self.upload(tensor) for name, tensor in inputs.items()}

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor)

    def bind_to_side_stream(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Return `function` for a background thread. It runs on that thread's own stream, after the work queued so far.

        It returns once its stream is idle, so its result is valid on every stream.
        """
        return function

    def autotune(self) -> AbstractContextManager[None]:
        """Benchmark kernels at each shape's first use. This is for warm-up only, since it would stall serving."""
        return nullcontext()

    def start_graph_pool(self) -> None:
        """Start the next model's pool."""

    def capture(self, step: StepFunction, padding: Tensor, pool: GraphPool = "model") -> StepFunction:
        """Capture `step`, which has run eagerly at the shape of `padding`. The result takes its inputs on the host.

        A temporary graph must not outlive the next capture.
        """
        raise NotImplementedError

    def measure_peak_bytes(self, function: Callable[[], object]) -> int:
        """Return the free memory that `function` needs. Only devices that support graphs measure it."""
        raise NotImplementedError

    def free_cache(self) -> None:
        """Wait for all queued work, and release the memory that the allocator caches."""

    def throttle(self) -> None:
        """Call after each step to bound the number of steps queued on the device."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def get_memory_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)


class Batch:
    """The workload that a runner prepares: one model at one state shape and one set of condition shapes.

    Here a step is only a forward pass. The engine's `InputBatch` overrides it with the whole sampler step.
    """

    is_capturable = True  # False if a step's operations depend on more than its batch size.
    has_residuals = False  # Whether the network also gets the residuals of ControlNets.
    # Whether the network also gets `tail_residual`, and then returns what `run_with_cache` does.
    has_step_cache = False

    def __init__(self, model: Model, device: Device, shape: tuple[int, ...], example_condition: Condition) -> None:
        self.model = model
        self.device = device
        self.shape = shape
        self.example_condition = example_condition
        # By network and batch size, the graphs that were captured while serving. Any thread may clear them.
        self.graphs: dict[tuple[Network, int], StepFunction] = {}
        self.eager_step_counts = Counter[tuple[Network, int]]()
        self._example_inputs: dict[int, NetworkInputs] = {}
        self._example_output: Tensor | None = None

    def make_example_inputs(self, batch_size: int) -> NetworkInputs:
        """Return network inputs on the host. Row i does not depend on `batch_size`."""
        return make_example_inputs(self.model, self.shape, self.example_condition, batch_size)

    def make_padding(self, batch_size: int) -> Tensor:
        """Return `step_inputs` of zeros, [batch_size, fields]. Such rows change no sample."""
        return torch.zeros(batch_size, 1)

    def execute_step(self, network: Network, step_inputs: Tensor) -> None:
        """Run one step on device inputs, with no host synchronization and with shapes fixed by the batch size."""
        if (batch_size := len(step_inputs)) not in self._example_inputs:
            self._example_inputs[batch_size] = self.device.upload_inputs(self.make_example_inputs(batch_size))
        output = network(**self._example_inputs[batch_size])[-1]
        if self._example_output is None:
            self._example_output = torch.empty_like(output)
        self._example_output.copy_(output)

    def run_eagerly(self, network: Network, step_inputs: Tensor) -> None:
        """Queue one step with no graph. step_inputs: [batch, fields], on the host."""
        self.execute_step(network, self.device.upload(step_inputs))

    def run_probe(self, step: StepFunction, batch_size: int) -> Tensor:
        """Run `step` on example inputs before any sample is added. Return the last row's output, on the host."""
        step(self.make_padding(batch_size))
        assert self._example_output is not None
        output = self._example_output.to("cpu", copy=True)
        self._example_output.zero_()
        return output


@dataclass
class StepRunner:
    """Executes the steps of one `Batch` with an optimized network."""

    batch: Batch
    network: Network
    profile: BatchProfile
    lora_steps: LoraSteps | None = field(default=None, kw_only=True)  # Set if the runner has a `lora_loader`.

    def run(self, step_inputs: Tensor) -> None:
        """Queue one step. step_inputs: [batch, fields], on the host."""
        self.batch.run_eagerly(self.network, step_inputs)


class Runner(Protocol):
    """Optimizes one model's network for one device."""

    name: str
    device: Device
    precision: Precision

    @property
    def lora_loader(self) -> LoraLoader | None:
        """None if the model takes no per-request LoRAs. It is valid after `warm_up`."""

    @property
    def controlnet_loader(self) -> ControlNetLoader | None:
        """None if the model takes no ControlNets. It is valid after `warm_up`."""

    def get_batch_size_limit(self, shape: tuple[int, ...]) -> int:
        """Return an upper bound on `BatchProfile.max_batch_size` for a state of this shape."""

    def warm_up(self, batch: Batch) -> StepRunner:
        """Compile, capture and profile the model's native resolution. This blocks."""

    def warm_up_shape(self, batch: Batch, profile: BatchProfile) -> StepRunner:
        """Prepare another shape after `warm_up`, before serving. `profile` is an estimate. This blocks."""

    def prepare(self, batch: Batch, profile: BatchProfile) -> Future[StepRunner]:
        """Prepare another shape while serving, with no profiling and without stalling other requests."""


def make_done_future(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future


def make_failed_future(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def prepare_network(runner: Runner, model: Model) -> Network:
    """Return the optimized network for host tensors of any batch size. Each other shape is prepared at first use."""
    info = model.info
    with torch.inference_mode():
        condition = model.encode_conditioning(Conditioning(), ImageInputs(info.width, info.height)).conditional
        shape = info.get_state_shape(info.width, info.height)
        step_runners = {shape: runner.warm_up(Batch(model, runner.device, shape, condition))}

    def run_on_host(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        if x.shape[1:] not in step_runners:
            example = runner.device.upload_inputs({name: tensor[0] for name, tensor in condition.items()})
            batch = Batch(model, runner.device, tuple(x.shape[1:]), example)
            step_runners[batch.shape] = runner.prepare(batch, step_runners[shape].profile).result()
        prepared = step_runners[x.shape[1:]]
        chunks = split_inputs({"x": x, "c_noise": c_noise, **condition}, prepared.profile.max_batch_size)
        return torch.cat([prepared.network(**runner.device.upload_inputs(chunk)).cpu() for chunk in chunks])

    return run_on_host


def split_inputs(inputs: NetworkInputs, batch_size: int) -> Iterable[NetworkInputs]:
    """Split along the batch dimension into contiguous chunks of at most `batch_size` rows."""
    for start in range(0, len(inputs["x"]), batch_size):
        yield {name: tensor[start : start + batch_size].contiguous() for name, tensor in inputs.items()}


def run_in_chunks(network: Network, chunk_size: int, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
    """Libraries select kernels by batch size, so a fixed size makes pixels independent of other requests."""
    inputs = {"x": x, "c_noise": c_noise, **condition}
    if padding := -len(x) % chunk_size:
        inputs = {name: torch.cat([tensor, *[tensor[:1]] * padding]) for name, tensor in inputs.items()}
    return torch.cat([network(**chunk) for chunk in split_inputs(inputs, chunk_size)])[: len(x)]


@pause_serving()
def measure_seconds(function: Callable[[], object]) -> float:
    """Return the minimum time of up to five calls. A slow function is called once."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.15:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def get_powers_of_two(limit: int) -> list[int]:
    return [2**exponent for exponent in range(limit.bit_length())]


def is_saturated(step_seconds: dict[int, float]) -> bool:
    """Return whether the last doubling of the batch size gained less than `_MIN_BATCHING_GAIN` per row."""
    size = max(step_seconds)
    return size // 2 in step_seconds and step_seconds[size] > 2 * step_seconds[size // 2] * (1 - _MIN_BATCHING_GAIN)


def build_profile(step_seconds: dict[int, float]) -> BatchProfile:
    """Build a profile from the step time at each batch size. Sizes are at least 2, so that a CFG image fits."""
    per_row = min(seconds / size for size, seconds in step_seconds.items())
    latency_limit = step_seconds[min(step_seconds)] * _MAX_LOW_LATENCY_SLOWDOWN
    max_size = min(
        size for size, seconds in step_seconds.items() if seconds / size <= per_row * (1 + _MIN_BATCHING_GAIN)
    )
    low_latency_size = max(size for size, seconds in step_seconds.items() if seconds <= latency_limit)
    return BatchProfile(max(2, max_size), max(2, min(low_latency_size, max_size)), per_row)


def supports_bf16(device: torch.device) -> bool:
    """Return whether the device has native, not emulated, bf16 arithmetic."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def trim_host_memory() -> None:
    """Return the allocator's free memory to the system."""
    with suppress(AttributeError):  # `malloc_trim` exists only in glibc, which retains freed memory.
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Match messages too: torch's CPU allocator, OpenVINO and the CUDA libraries raise no specific type."""
    phrases = ("out of memory", "allocate memory", "failed to allocate", "bad_alloc", "alloc_failed")
    has_phrase = any(phrase in str(error).lower() for phrase in phrases)
    return has_phrase or isinstance(error, MemoryError | torch.OutOfMemoryError)
