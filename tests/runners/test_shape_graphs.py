"""The graphs of shapes other than the native one, on the simulated device: captured while serving, or warmed up."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sigmaserve.engine import Engine
from sigmaserve.engine.scheduler import MAX_CACHED_GROUPS
from sigmaserve.runners.buckets import MIN_EAGER_STEPS, capture_lock
from sigmaserve.runners.torch_runner import TorchRunner
from sigmaserve_models.utils.errors import SetupError
from testing.engines import make_convolution_model, run_request

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")

WIDTH = 256  # Of the network, so that its activations dominate the memory.
FIELDS = {"seed": 0, "sampler": "euler", "steps": MIN_EAGER_STEPS, "width": 4, "height": 8}


def create_engine(device, *warmup_sizes):
    """Return an engine, and the batch size of each later call of its network from Python."""
    model, batch_sizes = make_convolution_model(WIDTH), []
    model.info = replace(model.info, resizable=True, stride=2)
    engine = Engine(partial(TorchRunner, device=device, precision="fp32", deterministic=False))
    engine.load_model("model", model, warmup_sizes)
    model.network.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    return engine, batch_sizes


def test_shape_in_steady_use_gets_a_graph_with_the_same_padding_and_pixels(device):
    engine, batch_sizes = create_engine(device)
    expected = run_request(engine, n=3, **FIELDS)
    assert batch_sizes == [4] * (MIN_EAGER_STEPS + 1)  # The last call is the capture.
    batch_sizes.clear()
    assert np.array_equal(run_request(engine, n=3, **FIELDS), expected)
    assert batch_sizes == []


def test_graph_is_not_replayed_after_the_slots_have_moved(device):
    engine, _ = create_engine(device)
    expected = run_request(engine, **FIELDS)
    run_request(engine, **FIELDS | {"n": 3, "steps": 1})
    assert np.array_equal(run_request(engine, **FIELDS), expected)


def test_graphs_are_bounded_and_yield_their_memory_to_a_request(device):
    engine, _ = create_engine(device)
    initial_bytes, large_fields = device.live_bytes, FIELDS | {"width": 16, "height": 16, "steps": 1}
    peak_bytes = device.measure_peak_bytes(partial(run_request, engine, **large_fields))
    for width in (2, 4, 6, 10, 12):
        run_request(engine, **FIELDS | {"width": width})
    assert sum(len(group.input_batch.graphs) for group in engine._scheduler.groups.values()) == MAX_CACHED_GROUPS
    assert device.live_bytes - initial_bytes > peak_bytes / 4
    device.limit_memory(initial_bytes + peak_bytes * 1.1)
    assert isinstance(run_request(engine, **large_fields), np.ndarray)
    assert device.live_bytes == initial_bytes


def test_capture_that_leaves_no_room_for_the_vae_backs_off(device, caplog):
    engine, _ = create_engine(device)
    fields = FIELDS | {"steps": 3 * MIN_EAGER_STEPS}
    device.min_decoder_bytes = 2**24
    device.limit_memory(device.live_bytes + 2**24)
    replay_count, pixels = device.replay_count, run_request(engine, **fields)
    assert caplog.text.count("without a CUDA graph for shape=(1, 3, 8, 4)") == 2
    assert device.replay_count == replay_count
    device.capacity_bytes *= 2
    assert np.array_equal(run_request(engine, **fields), pixels)
    assert device.replay_count > replay_count


def test_nothing_is_captured_while_a_model_loads(device):
    engine, batch_sizes = create_engine(device)
    with capture_lock:
        run_request(engine, **FIELDS)
    assert len(batch_sizes) == MIN_EAGER_STEPS


def test_warm_up_size_has_graphs_from_its_first_step_and_keeps_them(device):
    engine, batch_sizes = create_engine(device, (4, 8), (8, 8), (4, 8))
    engine.drop_graphs()
    pixels = run_request(engine, n=3, **FIELDS)
    assert batch_sizes == []
    assert np.array_equal(run_request(create_engine(device)[0], n=3, **FIELDS), pixels)


@pytest.mark.parametrize(("width", "height"), [(18, 8), (8, 18), (5, 8), (8, 5)])
def test_invalid_warm_up_size_is_rejected(device, width, height):
    with pytest.raises(SetupError, match=f"cannot warm up {width}x{height}: it takes multiples of 2 up to 16x16"):
        create_engine(device, (width, height))


def test_warm_up_size_that_exceeds_the_memory_is_named(device):
    device.limit_memory(2**20)  # The native size takes half of it.
    with pytest.raises(SetupError, match=r"no memory for one image with width=16, height=16.*warm-up sizes"):
        create_engine(device, (16, 16))
