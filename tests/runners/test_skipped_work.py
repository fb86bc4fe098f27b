"""`guidance_interval` and `step_cache`: the images of plain loops, in any batch, from less work."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.runners.openvino.runner import OpenVinoRunner
from sigmaserve_models.loader import placement
from testing.engines import (
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    load_small_model,
    make_request,
    run_batch,
    run_request,
    to_pixels,
)
from testing.images import make_smooth_image
from testing.simulated_cuda import SimulatedCudaDevice
from testing.tiny_editing_pipelines import EDITING_FACTORIES, shrink_references
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline
from tests.support import textbook
from tests.support.mixture import MixtureModel, make_noise_sampler
from tests.support.request_loras import LoraCase, create_lora_engine, run_requests
from tests.support.skipping import run_reference_loop

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")

TRANSFORMERS = ["dit", "sd3", "flux", "qwen_image", "z_image", "flux2_klein", "krea2"]
EDITORS = ["flux_kontext", "qwen_image21"]
FIELDS = {"seed": 1, "sampler": "euler", "steps": 8}


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @cache
    def save_model(family):
        save_pipeline((FAMILY_FACTORIES | EDITING_FACTORIES)[family], directory := tmp_path_factory.mktemp(family))
        return directory

    return save_model


@pytest.fixture(scope="module")
def lora_case(tmp_path_factory):
    return LoraCase("dit", tmp_path_factory.mktemp("loras"))


def replace_conditioning(request, **fields):
    return replace(request, conditionings=tuple(replace(each, **fields) for each in request.conditionings))


def check_step_cache(engine, model, **fields):
    """Compare `engine` with the plain loop on `model`, at a threshold that some steps meet and others do not."""
    optional = {"prompt": "fox", "class_label": 1, "guidance": 3}
    fields |= {name: value for name, value in optional.items() if name in model.info.accepted_inputs}
    request = make_request(engine, **FIELDS | fields)
    plain = run_reference_loop(model, request)
    threshold = 1.1 * float(np.median(plain.distances[1:]))
    request = replace_conditioning(request, step_cache=threshold)
    expected = run_reference_loop(model, request)
    assert 0 < sum(distance < threshold for distance in expected.distances) < FIELDS["steps"] - 1
    error = get_max_rmse(run_requests(engine, [request])[0], expected.pixels)
    assert error < min(0.2, get_max_rmse(plain.pixels, expected.pixels) / 2)


def make_mixed_requests(case, engine):
    """Return requests that differ in their LoRAs, thresholds, rows and steps."""
    variants = [
        ({}, {"step_cache": 0.3}),
        ({"linear": 1}, {"step_cache": 1, "n": 2, "eta": 0.5}),
        ({"every_algorithm": 0.7}, {"step_cache": 0.5, "guidance_interval": [1, 8]}),
        ({"linear": -1}, {"step_cache": 0.1, "guidance": 1, "steps": 5}),
        ({}, {}),
    ]
    return [case.make_request(engine, scales, **{"steps": 8} | fields) for scales, fields in variants]


def check_loras_in_shared_batch(case, engine):
    results = run_requests(engine, make_mixed_requests(case, engine))
    for request, pixels in zip(make_mixed_requests(case, engine), results, strict=True):
        assert np.array_equal(run_requests(engine, [request])[0], pixels)
    batch, fields = [{"linear": 1}, {}, {"every_algorithm": 0.7}], {"step_cache": 0.5, "steps": 8}
    case.assert_matches_merged(batch, case.run_batch(engine, batch, **fields), **fields)
    assert get_max_rmse(case.get_expected_pixels({}, **fields), case.get_expected_pixels({}, steps=8)) > 0.5


@pytest.mark.parametrize("sampler", ["heun", "unipc"])
def test_guidance_interval_matches_textbook_sampler_with_fewer_rows(sampler):
    model, sigmas = MixtureModel(), [20, 6, 2, 0.7, 0.2, 0]
    engine, preconditioner = create_fixed_profile_engine(model), model.info.preconditioner
    fields = {"seed": 5, "sampler": sampler, "sigmas": sigmas, "class_label": 1, "guidance": 3}
    model.network.calls.clear()
    actual = run_request(engine, **fields, guidance_interval=[0.7, 6])
    row_counts = [len(call) for call in model.network.calls]
    assert row_counts == ([1, 2, 2, 2, 1] if sampler == "unipc" else [1, 2, 2, 2, 2, 2, 2, 1, 1])

    def denoise(x, sigma):
        c_in, c_skip, c_out, c_noise = (float(each[0]) for each in preconditioner.get_scalings([sigma]))
        run = partial(model.network, c_in * x, torch.tensor([c_noise]))
        conditional, unconditional = (run(class_labels=torch.tensor([label])) for label in (1, 0))
        output = unconditional + 3 * (conditional - unconditional) if 0.7 <= sigma <= 6 else conditional
        return c_skip * x + c_out * output

    sample_noise = make_noise_sampler(5, (1, 3, 8, 8), torch.float32)
    x = preconditioner.get_init_noise_sigma(20) * sample_noise()
    assert get_max_rmse(actual, to_pixels(getattr(textbook, sampler)(denoise, x, sigmas, sample_noise))) < 0.2
    assert get_max_rmse(actual, run_request(engine, **fields)) > 1


def test_guidance_interval_is_independent_of_batch_and_lowers_estimate():
    engine = create_fixed_profile_engine(MixtureModel(), max_batch_size=5)
    fields = {"seed": 1, "class_label": 1, "guidance": 3, "sigmas": [20, 6, 2, 0.7], "eta": 1, "guidance_rescale": 0.5}
    requests = [fields | {"guidance_interval": each, "n": 2} for each in ([1, 10], [0, 3], [30, 40], None)]
    assert all(map(np.array_equal, run_batch(engine, requests), (run_request(engine, **each) for each in requests)))
    estimate = engine.served_models["model"].estimate_image_seconds
    assert [estimate(make_request(engine, **each)) for each in requests] == pytest.approx([6e-3, 6e-3, 4e-3, 8e-3])


@pytest.mark.slow
@pytest.mark.parametrize("family", TRANSFORMERS + EDITORS)
def test_step_cache_matches_reference_loop(get_directory, family, monkeypatch):
    shrink_references(monkeypatch)
    model = load_small_model(get_directory(family))
    fields = {"reference_images": [make_smooth_image(48, 48)], "width": 64, "height": 64} if family in EDITORS else {}
    model.info = replace(model.info, width=32, height=32) if fields else model.info
    check_step_cache(create_fixed_profile_engine(model), model, **fields)


def test_step_cache_skips_later_blocks_and_recomputes_when_guidance_starts(get_directory):
    model, row_counts = load_small_model(get_directory("dit")), []
    engine = create_fixed_profile_engine(model)
    check_step_cache(engine, model, guidance_interval=[1, 8])
    model.network.denoiser.transformer_blocks[1].register_forward_hook(lambda *call: row_counts.append(len(call[2])))
    fields = {"sigmas": [9, 8.9, 8.8, 8.7, 8.6], "guidance_interval": [8.7, 8.8], "step_cache": 1}
    run_request(engine, **fields, sampler="euler")
    assert row_counts == [1, 2]


def test_step_that_runs_out_of_memory_is_retried_with_equal_pixels(get_directory, monkeypatch):
    model = load_small_model(get_directory("dit"))
    engine = create_fixed_profile_engine(model, deterministic=True)
    requests = [FIELDS | {"step_cache": threshold} for threshold in (0.2, 0.5, 1)]
    expected, execute_step, calls = run_batch(engine, requests), InputBatch.execute_step, []

    def fail_every_fifth_call(*arguments):
        calls.append(None)
        if len(calls) % 5 == 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        execute_step(*arguments)

    monkeypatch.setattr(InputBatch, "execute_step", fail_every_fifth_call)
    assert all(map(np.array_equal, run_batch(engine, requests), expected))


@pytest.mark.slow
def test_step_cache_with_loras_in_torch(lora_case):
    check_loras_in_shared_batch(lora_case, create_lora_engine(load_small_model(lora_case.directory)))


@pytest.mark.slow
def test_step_cache_with_loras_in_openvino(lora_case, tmp_path, monkeypatch):
    create_runner = partial(
        OpenVinoRunner, precision="fp32", thread_count=1, cache_dir=tmp_path, has_request_loras=True
    )
    engine = create_engine_with_runner(load_small_model(lora_case.directory), create_runner)
    assert engine.served_models["model"].runner == "openvino"
    with monkeypatch.context() as patch:
        patch.setattr(placement, "_get_free_host_memory", lambda: 1000)  # No room for a copy of the weights.
        failure = run_request(engine, **FIELDS, step_cache=0.5)
    assert (failure.code, "step_cache=0.5" in failure.message) == ("out_of_memory", True)
    check_step_cache(engine, load_small_model(lora_case.directory))
    check_loras_in_shared_batch(lora_case, engine)


@pytest.mark.slow
def test_step_cache_with_loras_on_simulated_cuda(lora_case):
    pytest.importorskip("triton")
    batch, fields = [{"linear": 1}, {}, {"every_algorithm": 0.7}], {"step_cache": 0.5, "steps": 8}
    with SimulatedCudaDevice() as device:
        engine = create_lora_engine(load_small_model(lora_case.directory, device.torch), device, deterministic=False)
        results = lora_case.run_batch(engine, batch, **fields)
    lora_case.assert_matches_merged(batch, results, **fields)
