"""ControlNets on each runner, in traffic that mixes them with LoRAs and plain requests."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sigmaserve.config import ComputeConfig
from sigmaserve.engine import Engine
from sigmaserve.runners import buckets, torch_runner
from sigmaserve.runners.base import Device
from sigmaserve.runners.factory import create_gpu_backend
from sigmaserve.runners.openvino import runner as openvino_runner
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.spec import ModelSpec
from testing.engines import (
    NATIVE_SIDE,
    create_engine,
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    load_small_model,
    make_request,
)
from testing.images import make_smooth_image
from testing.tiny_pipelines import make_flux2_klein, save_pipeline
from tests.support.controlnets import Control, run_together
from tests.support.offloading import create_planner, find_streaming_budget, plan_for_small_images
from tests.support.request_loras import create_lora_engine

NATIVE_SIZE = {"width": NATIVE_SIDE, "height": NATIVE_SIDE}


@pytest.fixture(autouse=True)
def small_batches(fixed_batch_profile, monkeypatch):
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 2)


def make_mixed_batch(case, first, second):
    batch = [
        {"controls": [first], "n": 2},
        {},
        {"controls": [second._replace(start=0.5), first._replace(image_seed=1), second._replace(scale=0.3)]},
        {"loras": [case.lora]},
        {"controls": [first._replace(end=0.5), second], "loras": [case.lora], "guidance": 1},
    ]
    return [options | {"steps": 2} for options in batch]


@pytest.mark.slow
def test_openvino_matches_torch_in_any_batch(get_controlnet_case, monkeypatch, caplog):
    """The tiny model has the graphs of a full-size one: static at the native size, and otherwise dynamic."""
    monkeypatch.setattr(openvino_runner, "LARGE_NETWORK_BYTES", 0)
    case, control = get_controlnet_case("stable_diffusion"), Control("canny")
    directories = {"lora_dir": case.root, "controlnet_dir": case.root}
    engine = create_engine(load_small_model(case.directory), precision="fp32", **directories)
    batch = [options | NATIVE_SIZE for options in make_mixed_batch(case, control, control._replace(image_seed=2))]
    batch.append({"controls": [control], "steps": 2})
    results, reference = case.run_batch(engine, batch), create_lora_engine(load_small_model(case.directory))
    assert "runs in torch" not in caplog.text
    assert max(map(get_max_rmse, results, case.run_batch(reference, batch))) <= 0.5
    for options, pixels in zip(batch, results, strict=True):
        assert np.array_equal(case.run_batch(engine, [options])[0], pixels), options


def test_controlnet_runs_only_on_its_rows_and_steps(get_controlnet_case, monkeypatch):
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 32)
    case = get_controlnet_case("stable_diffusion")
    engine = create_fixed_profile_engine(load_small_model(case.directory), max_batch_size=32)
    case.generate([Control("canny")], engine)
    ((module, *_),), row_counts, embedded = engine._controlnets._cache.values(), [], []
    module.register_forward_hook(lambda _, inputs, output: row_counts.append(len(output)))
    module._encoder.controlnet_cond_embedding.register_forward_hook(lambda *_: embedded.append(True))
    controls = [[Control("canny", end=0.5)], [Control("canny", end=0.25)], [Control("depth")], [Control("canny", 0, 0)]]
    case.run_batch(engine, [{}, *({"controls": each} for each in controls)])
    assert row_counts == [4, 2]  # CFG has two rows for each image.
    assert len(embedded) == 3


@pytest.mark.parametrize("is_simulated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pixels_do_not_depend_on_references_controlnets_or_loras_of_other_requests(
    get_controlnet_case, tmp_path, request, monkeypatch, is_simulated
):
    """On the simulated device, the graphs of the other shapes arrive during the test."""
    monkeypatch.setattr(buckets, "MIN_EAGER_STEPS", 2)
    case = get_controlnet_case("sdxl")
    batch = make_mixed_batch(case, Control("union", mode=1), Control("small"))
    save_pipeline(make_flux2_klein, tmp_path)
    device = request.getfixturevalue("device") if is_simulated else Device()
    options = {"precision": "fp32", "deterministic": True, "has_request_loras": True}
    engine = Engine(partial(torch_runner.TorchRunner, device=device, **options))
    for name, directory in (("model", case.directory), ("editor", tmp_path)):
        engine.load_model(name, load_small_model(directory, device.torch))
    requests = [case.make_request(engine, model="model", **options) for options in batch]
    for seeds in ([0], [1], [0, 1]):
        plain = make_request(engine, model="editor", prompt="a fox", seed=0, steps=2)
        references = tuple(np.asarray(make_smooth_image(16, 24, seed)) for seed in seeds)
        requests.append(replace(plain, image_inputs=replace(plain.image_inputs, references=references)))
    results = run_together(engine, requests)
    assert len({pixels.tobytes() for pixels in results}) == len(requests)
    for each, pixels in zip(requests, results, strict=True):
        assert np.array_equal(run_together(engine, [each])[0], pixels)
    captured = {
        (key.model, key.has_controls) for key, group in engine._scheduler.groups.items() if group.input_batch.graphs
    }
    assert ("model", True) not in captured
    assert (("editor", False) in captured) == is_simulated


def run_on_simulated_device(case, device, engine, batch):
    device.capture = None
    device.synchronizations.clear()
    results = case.run_batch(engine, batch)
    assert device.synchronizations == []
    reference = create_lora_engine(load_small_model(case.directory))
    assert max(map(get_max_rmse, results, case.run_batch(reference, batch))) <= 0.5
    return results


@pytest.mark.slow
def test_simulated_device_evicts_weights_beyond_its_reserve(get_controlnet_case, device, caplog):
    """The reserve holds either ControlNet, but not both."""
    case, first, second = get_controlnet_case("sdxl"), Control("union", mode=1), Control("small")
    model = load_small_model(case.directory, device.torch)
    union_bytes = sum(weight.nbytes for weight in case.get_controlnet("union").parameters())
    model.memory = model.memory._replace(controlnet_bytes=union_bytes)
    engine = create_lora_engine(model, device)
    batch = [{"controls": [first, second], "guidance": 1}, {"controls": [first], "loras": [case.lora]}]
    results = run_on_simulated_device(case, device, engine, [options | {"steps": 1} for options in batch])
    assert np.array_equal(case.generate(**batch[0], engine=engine, steps=1), results[0])
    assert len(engine._models.loaded["model"][1].controlnet_loader._device_weights) == 1
    assert "Running without" not in caplog.text


@pytest.mark.slow
def test_offloaded_model_streams_its_controlnet(get_controlnet_case, device, monkeypatch):
    plan_for_small_images(monkeypatch)
    case = get_controlnet_case("flux")
    spec, compute = ModelSpec(str(case.directory)), ComputeConfig(precision="fp32", controlnet_dir=case.root)
    (placement, create_runner), create_plan = create_gpu_backend(device, compute, has_bf16=True), create_planner(spec)
    usage, plain_usage = (create_plan(placement._replace(has_controlnets=flag)).usage for flag in (True, False))
    assert 0 == plain_usage.controlnet_bytes < usage.controlnet_bytes < usage.device_bytes - plain_usage.device_bytes
    budget = find_streaming_budget(lambda budget: create_plan(placement, budget))
    model = load_model(spec, placement._replace(memory_budget=budget))
    assert model.memory.total_bytes <= budget
    model.info = replace(model.info, **NATIVE_SIZE)
    engine = create_engine_with_runner(model, create_runner)
    run_on_simulated_device(case, device, engine, [{"controls": [Control("flux_union", mode=1)], "steps": 2}])
    assert not engine._models.loaded["model"][1].controlnet_loader._device_weights


def test_quantized_model_takes_a_controlnet(get_controlnet_case):
    case, controls = get_controlnet_case("stable_diffusion"), [Control("canny")]
    model = load_model(ModelSpec(str(case.directory), quantization="int8"))
    model.info = replace(model.info, **NATIVE_SIZE)
    assert has_quantized_layers(model.network)
    engine = create_engine(model, precision="fp32", controlnet_dir=case.root)
    quantization_error = get_max_rmse(case.generate([], engine), case.generate([]))
    assert get_max_rmse(case.generate(controls, engine), case.generate(controls)) <= 0.5 + 2 * quantization_error
