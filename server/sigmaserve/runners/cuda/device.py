"""The only code that needs a GPU: pinned-memory transfers, streams, CUDA graphs, and the bound on queued steps."""

import contextlib
import gc
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sigmaserve.runners.base import Device, Download, GraphPool, Result, StepFunction
from sigmaserve.runners.pause import pause_serving

_MAX_QUEUED_STEPS = 2
_FRAGMENTATION_FACTOR = 1.25  # An allowance: the allocator's segments exceed the tensors in them.


class CudaDevice(Device):
    supports_fusion = True
    supports_graphs = True
    min_decoder_bytes = 2**28  # For the tensors of adding, gathering and converting samples.

    def __init__(self, name: str, *, deterministic: bool) -> None:
        super().__init__(name)
        self.set_current()
        torch.backends.cudnn.deterministic = deterministic
        torch.backends.cudnn.allow_tf32 = False  # --precision fp32 must not round to TF32.
        self._autotune = not deterministic
        # Graphs can share a memory pool and replay in any order, because none leaves an output in it.
        self._graphs = defaultdict[GraphPool, weakref.WeakSet[torch.cuda.CUDAGraph]](weakref.WeakSet)
        # torch's default capture stream is process-wide, and belongs to the first GPU that uses it. Nothing runs
        # eagerly on these, so a stream's cuBLAS workspace is in its graphs' pool. Destroying any graph frees
        # that workspace, and outside the pool the other graphs would be left with a dangling address.
        self._warm_up_stream, self._serving_stream = torch.cuda.Stream(self.torch), torch.cuda.Stream(self.torch)
        self._thread_state = threading.local()
        self._queued_steps: deque[torch.cuda.Event] = deque()

    def set_current(self) -> None:
        torch.cuda.set_device(self.torch)

    def limit_memory(self, byte_count: int) -> None:
        total_bytes = torch.cuda.mem_get_info(self.torch)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, byte_count / total_bytes), self.torch)

    def allocate_staging(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, pin_memory=True)

    def upload(self, tensor: Tensor) -> Tensor:
        # torch's host allocator reuses a pinned block only after the copies that read it have completed.
        return tensor if tensor.is_cuda else tensor.pin_memory().to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> Download:
        host_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host_tensor.copy_(tensor, non_blocking=True)
        event = self._record_event()
        return Download(host_tensor, event.query, event.synchronize)

    def bind_to_side_stream(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """A request holds its tensors until it is decoded, so no stream reuses memory that another still reads."""
        inputs_ready = self._record_event()

        def run_on_side_stream() -> Result:
            self.set_current()  # Otherwise leaving the stream would select the first GPU, and create a context there.
            if not hasattr(self._thread_state, "stream"):
                # torch has one pool of streams for each priority, so this is never a capture stream.
                self._thread_state.stream = torch.cuda.Stream(self.torch, priority=-1)
            with torch.cuda.stream(self._thread_state.stream):
                inputs_ready.wait()
                try:
                    return function()
                finally:
                    self._record_event().synchronize()

        return run_on_side_stream

    @contextlib.contextmanager
    def autotune(self) -> Iterator[None]:
        torch.backends.cudnn.benchmark = self._autotune
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = False

    def start_graph_pool(self) -> None:
        self._graphs["model"] = weakref.WeakSet()

    def capture(self, step: StepFunction, padding: Tensor, pool: GraphPool = "model") -> StepFunction:
        static_inputs = padding.to(self.torch)
        live_graph = next(iter(self._graphs[pool]), None)
        handle = live_graph.pool() if live_graph else torch.cuda.graph_pool_handle()
        stream = self._serving_stream if pool == "serving" else self._warm_up_stream
        try:
            graph = self._record_graph(lambda: step(static_inputs), handle, stream)
        except Exception:
            self._recover_from_failed_capture(handle, stream)
            raise
        if pool != "temporary":
            self._graphs[pool].add(graph)

        def replay(step_inputs: Tensor) -> None:
            static_inputs.copy_(step_inputs.pin_memory(), non_blocking=True)
            graph.replay()

        return replay

    @pause_serving()
    def measure_peak_bytes(self, function: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self.torch)
        allocated_bytes = torch.cuda.memory_allocated(self.torch)
        function()
        return int((torch.cuda.max_memory_allocated(self.torch) - allocated_bytes) * _FRAGMENTATION_FACTOR)

    def free_cache(self) -> None:
        self.synchronize()
        torch.cuda.empty_cache()

    def throttle(self) -> None:
        self._queued_steps.append(self._record_event())
        if len(self._queued_steps) >= _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def get_memory_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.torch)

    def _record_graph(self, function: Callable[[], object], pool: Any, stream: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the background threads keep running.
        capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        gc.disable()  # Collecting a compiled kernel unloads its module, which would invalidate the capture.
        try:
            with torch.cuda.stream(stream), capture:  # If the capture is invalid, torch does not restore the stream.
                function()
        finally:
            gc.enable()
        return graph

    def _recover_from_failed_capture(self, pool: Any, stream: Any) -> None:
        """After an invalid capture, torch 2.11 leaves its allocator and its random generator in capture mode."""
        with contextlib.suppress(RuntimeError):  # It raises if the allocator has left that mode.
            torch._C._cuda_endAllocateToPool(self.torch.index, pool)
            torch._C._cuda_releasePool(self.torch.index, pool)
        with contextlib.suppress(RuntimeError):  # The end of any valid capture resets the generator.
            self._record_graph(torch.empty(1, device=self.torch).zero_, torch.cuda.graph_pool_handle(), stream)

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # Waiting sleeps instead of spinning, which frees a core.
        event.record(torch.cuda.current_stream(self.torch))
        return event
