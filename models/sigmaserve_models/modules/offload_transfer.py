"""The only offloading code that needs a GPU: pinned host memory, and a stream that uploads beside the computation."""

import mmap
from collections.abc import Callable

import torch
from torch import Tensor


class _PinnedMemory(mmap.mmap):
    """Anonymous pages that stay registered with CUDA until they are unmapped."""

    unregister: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unregister:
            self.unregister()


def allocate_pinned(byte_count: int) -> Tensor:
    """Return uint8 [byte_count] in pinned memory. torch's own allocator would round it up to a power of two."""
    memory = _PinnedMemory(-1, byte_count, mmap.MAP_PRIVATE)
    # The first write commits the pages, and torch does it on every core. The driver would use one.
    tensor = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    runtime, address = torch.cuda.cudart(), tensor.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, byte_count, 0))
    memory.unregister = lambda: runtime.cudaHostUnregister(address)
    return tensor


class CopyStream:
    """A side stream for uploads. It forks from the current stream and joins it, so a CUDA graph can capture it."""

    def __init__(self, device: torch.device) -> None:
        # torch hands out streams from one pool for each priority, and no other code uses this priority.
        self._stream = torch.cuda.Stream(device, priority=-2)

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Queue a copy behind the current stream's work. The result makes the current stream wait for the copy."""
        current_stream = torch.cuda.current_stream(target.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        event = self._stream.record_event()
        return lambda: current_stream.wait_event(event)
