"""The memory of graphs, slots and caches, on a simulated CUDA device with a capacity."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmaserve.runners import base
from sigmaserve_models.utils.errors import SetupError
from testing.engines import (
    create_fixed_profile_engine,
    create_torch_engine,
    get_max_rmse,
    load_small_model,
    make_convolution_model,
    make_request,
    run_request,
    run_to_completion,
)
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")

WIDTH = 2**14
ROW_BYTES = 256 * WIDTH  # The activations of one row. Weights and slots take a third of this.
FIELDS = {"seed": 0, "n": 3, "steps": 2}


def make_model(decoder_rows=0, **info_fields):
    """Return a model whose decoder needs the memory of `decoder_rows` rows, at the native resolution."""
    model = make_convolution_model(WIDTH)
    model.info, model.has_auxiliary_networks = replace(model.info, **info_fields), True

    def decode(x):
        torch.empty(decoder_rows * ROW_BYTES * x[0, 0].numel() // 64, dtype=torch.uint8, device=x.device)
        return x

    model.decode = decode
    return model


@pytest.mark.parametrize(("capacity_rows", "max_batch_size"), [(7.9, 4), (5.9, 2)])
def test_graphs_leave_memory_for_vae(device, caplog, capacity_rows, max_batch_size):
    device.capacity_bytes = capacity_rows * ROW_BYTES
    engine = create_torch_engine(make_model(decoder_rows=3), device)
    assert engine.served_models["model"].profile.max_batch_size == max_batch_size
    assert run_request(engine, **FIELDS).shape == (3, 8, 8, 3)
    assert not caplog.messages


def test_graphs_leave_memory_for_largest_size_and_for_earlier_models(device):
    device.capacity_bytes = 7.9 * ROW_BYTES
    engine = create_torch_engine(make_model(decoder_rows=1, resizable=True), device)
    engine.load_model("second", make_model())
    assert [served.profile.max_batch_size for served in engine.served_models.values()] == [2, 2]
    assert run_request(engine, width=16, height=16, steps=1).shape == (1, 16, 16, 3)


def test_graphs_leave_no_memory_for_vae_of_unloaded_model(device):
    device.capacity_bytes = 7.9 * ROW_BYTES
    engine = create_torch_engine(make_model(decoder_rows=4), device)
    engine.unload_model("model")
    assert engine.load_model("second", make_model()).profile.max_batch_size == 4


def test_steps_run_eagerly_if_no_graph_fits_beside_vae(device, caplog):
    device.capacity_bytes = 3.9 * ROW_BYTES
    engine = create_torch_engine(make_model(decoder_rows=3), device)
    assert run_request(engine, **FIELDS).shape == (3, 8, 8, 3)
    (warning,) = caplog.messages
    assert "without CUDA graphs" in warning


def test_model_whose_step_does_not_fit_is_a_setup_error(device):
    device.capacity_bytes = ROW_BYTES
    with pytest.raises(SetupError, match="no memory for one image with width=8, height=8"):
        create_torch_engine(make_model(), device)


def test_pool_holds_only_kept_buckets_largest_first(device, monkeypatch):
    monkeypatch.setattr(base, "measure_seconds", lambda replay: max(2, len(replay.args[1])) / 1000)
    capture, kept_sizes = device.capture, []

    def record_capture(step, padding, pool):
        kept_sizes.extend([] if pool == "temporary" else [len(padding)])
        return capture(step, padding, pool)

    device.capture = record_capture
    engine = create_torch_engine(make_model(), device)
    assert device.live_bytes // ROW_BYTES == engine.served_models["model"].profile.max_batch_size == 2
    assert kept_sizes == [2, 1]


def test_slots_of_further_shapes_follow_need(device):
    def make_resizable_model():
        model = make_convolution_model()
        model.info = replace(model.info, resizable=True)
        return model

    fields, slot_bytes = {"width": 16, "height": 16, "steps": 4, "eta": 1}, 7 * 4 * 3 * 16 * 16
    expected = run_request(create_fixed_profile_engine(make_resizable_model()), **fields, seed=0, n=9)
    engine = create_torch_engine(make_resizable_model(), device)
    idle_bytes = device.live_bytes
    engine.add_request(first := make_request(engine, **fields, seed=0))
    engine.step()
    assert device.live_bytes - idle_bytes == 2 * slot_bytes  # With the scratch slot.
    engine.add_request(second := make_request(engine, **fields, seed=1, n=8))
    results = run_to_completion(engine)
    assert get_max_rmse(np.concatenate([results[first.id], results[second.id]]), expected) < 0.5
    assert device.live_bytes == idle_bytes


@pytest.mark.slow
def test_decoder_gets_memory_of_prompt_cache_without_tiling(tmp_path, device):
    save_pipeline(FAMILY_FACTORIES["stable_diffusion"], tmp_path)
    model = load_small_model(tmp_path, device.torch)
    engine, fields = create_torch_engine(model, device), {"seed": 0, "steps": 1, "prompt": "a fox", "guidance": 1}
    expected = run_request(engine, **fields)
    run_request(engine, **fields | {"prompt": "only the cache keeps this one"})
    decode = model.decode

    def decode_with_one_byte_too_few(x):
        if device.capacity_bytes == math.inf:
            gc.collect()
            device.capacity_bytes = device.live_bytes + device.measure_peak_bytes(lambda: decode(x)) - 1
        return decode(x)

    model.decode = decode_with_one_byte_too_few
    assert np.array_equal(run_request(engine, **fields), expected)
