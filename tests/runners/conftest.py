import pytest

from sigmaserve.runners import base, torch_runner


@pytest.fixture
def fixed_batch_profile(monkeypatch):
    """Capture batch sizes 1, 2 and 4, whatever the timings."""
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 4)
    monkeypatch.setattr(base, "measure_seconds", lambda function: 0.001)


@pytest.fixture
def device():
    from testing.simulated_cuda import SimulatedCudaDevice  # It uses private APIs, which the GPU tests must not need.

    with SimulatedCudaDevice() as device:
        yield device
