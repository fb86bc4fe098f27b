"""The streams and memory pools that `CudaDevice` passes to torch's graph API, which is mocked."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock, call

import pytest
import torch

from sigmaserve.runners.cuda.device import CudaDevice


class FakeGraph:
    def pool(self):
        return self.pool_handle


@pytest.fixture
def cuda(monkeypatch):
    """Return the state of the mocked API: the current stream, and the stream and pool of each capture."""
    state = SimpleNamespace(stream="default", captures=[], is_invalid=False)

    @contextlib.contextmanager
    def use_stream(stream):
        previous, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = previous

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        previous, state.stream, graph.pool_handle = state.stream, stream, pool
        state.captures.append(SimpleNamespace(stream=stream, pool=pool))
        yield
        if state.is_invalid:  # As in torch, this leaves the capture stream current.
            state.is_invalid = False
            raise RuntimeError("operation failed due to a previous error during capture")
        state.stream = previous

    api = {"set_device": Mock(), "Stream": lambda device: f"stream of {device}", "stream": use_stream}
    for name, value in (api | {"graph": capture, "CUDAGraph": FakeGraph, "graph_pool_handle": object}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, Mock(), raising=False)
    for flag in ("deterministic", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    return state


def capture(device, **options):
    return device.capture(lambda step_inputs: None, torch.zeros(1, 1), **options)


def test_each_device_captures_on_its_own_stream_and_pool(cuda):
    first, second = (CudaDevice(f"meta:{index}", deterministic=False) for index in (0, 1))
    graphs = [capture(device) for device in (first, second, first)]
    assert [each.stream for each in cuda.captures] == ["stream of meta:0", "stream of meta:1", "stream of meta:0"]
    assert cuda.captures[0].pool is cuda.captures[2].pool is not cuda.captures[1].pool
    del graphs


def test_pool_is_shared_only_by_live_graphs_that_are_not_temporary(cuda):
    device = CudaDevice("meta:0", deterministic=False)
    graphs = [capture(device, pool=pool) for pool in ("temporary", "model", "temporary", "serving")]
    del graphs
    capture(device)
    assert len({each.pool for each in cuda.captures}) == 5


def test_invalid_capture_restores_stream_and_allocator(cuda):
    device, cuda.is_invalid = CudaDevice("meta:0", deterministic=False), True
    with pytest.raises(RuntimeError, match="during capture"):
        capture(device)
    assert cuda.stream == "default"
    torch._C._cuda_endAllocateToPool.assert_called_once_with(0, cuda.captures[0].pool)


def test_background_thread_selects_its_gpu_before_its_stream(cuda, monkeypatch):
    """Leaving a stream restores the thread's earlier GPU, and that of a new thread is the first one."""
    device, api = CudaDevice("meta:1", deterministic=False), MagicMock()
    monkeypatch.setattr(torch, "cuda", api)
    assert device.bind_to_side_stream(lambda: "result")() == "result"
    calls = api.method_calls
    assert calls.index(call.set_device(device.torch)) < calls.index(call.stream(api.Stream.return_value))
