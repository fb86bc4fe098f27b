"""The CUDA path on a real GPU, with random weights, so that nothing is downloaded."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.weights import save_random_cifar_unet
from sigmaserve.config import ComputeConfig
from sigmaserve.runners.buckets import MIN_EAGER_STEPS
from sigmaserve.runners.factory import create_backend
from sigmaserve.runners.torch_runner import DTYPES
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement
from sigmaserve_models.sampling.plan import find_plans
from sigmaserve_models.spec import ModelSpec
from testing.engines import (
    MIXED_REQUESTS,
    create_engine,
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    make_request,
    run_batch,
    run_request,
    run_to_completion,
)
from testing.images import make_right_half_mask, make_smooth_image
from testing.tiny_pipelines import FAMILY_FACTORIES, make_safety_checker, make_stable_diffusion, save_pipeline
from tests.support.ordinary_network import OrdinaryNetwork

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def create_cuda_engine(spec, precision="bf16", **compute):
    model = load_model(spec, Placement("cuda:0", DTYPES[precision]))
    return create_engine(model, "cuda:0", precision=precision, **compute)


def get_max_batch_rmse(first_results, second_results):
    return max(get_max_rmse(*pair) for pair in zip(first_results, second_results, strict=True))


@pytest.mark.parametrize(("precision", "max_rmse"), [("fp32", 0.5), ("fp16", 2), ("bf16", 4)])
def test_cuda_graphs_match_cpu(tiny_model_directory, precision, max_rmse):
    requests = [*MIXED_REQUESTS, {"seed": 0, "width": 12, "n": 3}]
    expected = run_batch(create_fixed_profile_engine(load_model(str(tiny_model_directory))), requests)
    actual = run_batch(create_cuda_engine(str(tiny_model_directory), precision), requests)
    assert get_max_batch_rmse(actual, expected) <= max_rmse


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILY_FACTORIES)
def test_family_matches_cpu(family, precision, tmp_path, caplog, monkeypatch):
    """In bf16 the bound scales with the error that bf16 has on the CPU, with no fusion, compilation or capture."""
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    spec = ModelSpec(str(tmp_path), defaults={"width": 16, "height": 16})
    model = load_model(spec)
    fields = {"seed": 3, "steps": 4} | ({"prompt": "a red fox"} if model.info.prompt_limits else {})
    requests = [fields | {"n": 3}, fields | {"image": make_smooth_image(16, 16), "mask": make_right_half_mask(16, 16)}]
    if model.info.resizable:
        requests.append(fields | {"width": 24, "height": 8})
    expected = run_batch(create_fixed_profile_engine(model), requests)
    max_rmse = 0.5
    if precision == "bf16":
        monkeypatch.setattr("sigmaserve_models.loader.placement.MIN_HALF_PRECISION_PARAMETERS", 0)  # The VAE too.
        cpu_engine = create_fixed_profile_engine(load_model(spec, Placement("cpu", torch.bfloat16)), precision="bf16")
        max_rmse = 2 + 2 * get_max_batch_rmse(run_batch(cpu_engine, requests), expected)
    rmse = get_max_batch_rmse(run_batch(create_cuda_engine(spec, precision), requests), expected)
    print(f"{family} in {precision}: RMSE {rmse:.2f}, bound {max_rmse:.2f}")
    assert rmse <= max_rmse
    assert "Running without" not in caplog.text


@pytest.mark.parametrize("family", ["stable_diffusion", "flux", "qwen_image", "z_image"])
def test_other_shape_runs_compiled_and_its_graph_changes_no_pixel(family, tmp_path, caplog, monkeypatch):
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    engine = create_cuda_engine(ModelSpec(str(tmp_path), defaults={"width": 16, "height": 16}))
    set_stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda stance: set_stance("fail_on_recompile"))
    fields = {"seed": 3, "prompt": "a " * 100, "sampler": "euler", "steps": MIN_EAGER_STEPS, "width": 24, "height": 32}
    expected = run_request(engine, **fields)
    assert any(group.input_batch.graphs for group in engine._scheduler.groups.values())
    assert np.array_equal(run_request(engine, **fields), expected)
    assert "Running without" not in caplog.text


def test_captures_beside_encoders_and_decoders_change_no_pixel(tmp_path, caplog):
    save_pipeline(lambda: make_stable_diffusion(safety_checker=make_safety_checker(2)), tmp_path)
    engine = create_cuda_engine(ModelSpec(str(tmp_path), defaults={"width": 16, "height": 16}), deterministic=True)
    requests = [
        {"seed": index, "prompt": f"fox {index}", "steps": 1 + index, "width": 8 + index % 3 * 8} for index in range(24)
    ]
    for fields, images in zip(requests, run_batch(engine, requests), strict=True):
        assert np.array_equal(images, run_request(engine, **fields)), fields
    assert "Running without" not in caplog.text


@pytest.mark.parametrize("family", ["stable_diffusion", "sdxl"])
def test_auto_precision_is_fp16_for_stable_diffusion(family, tmp_path, caplog):
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    fields = {"seed": 3, "steps": 4, "prompt": "a red fox"}
    placement, create_runner = create_backend(("cuda:0",), 0, ComputeConfig())
    engine = create_engine_with_runner(load_model(str(tmp_path), placement), create_runner)
    assert engine.served_models["model"].precision == "fp16"
    expected = run_request(create_fixed_profile_engine(load_model(str(tmp_path))), **fields)
    assert get_max_rmse(run_request(engine, **fields), expected) <= 4
    assert "Running without" not in caplog.text


@pytest.mark.parametrize("synchronizes", [False, True])
def test_user_module_matches_cpu_and_invalid_capture_leaves_cuda_usable(tiny_model_directory, caplog, synchronizes):
    network, fields = OwnNetwork(OrdinaryNetwork(), prediction="edm", size=8), {"seed": 0, "n": 3, "steps": 4}
    reference, model = network.to_model(), network.to_model()
    if synchronizes:
        model.network.register_forward_hook(lambda module, inputs, output: output + 0 * output.max().item())
    engine = create_cuda_engine(str(tiny_model_directory))
    expected = run_request(engine, **fields)
    engine.load_model("own", model)
    images = run_request(engine, model="own", **fields)
    assert get_max_rmse(images, run_request(create_fixed_profile_engine(reference), **fields)) <= 2
    assert torch.randn(2, device="cuda:0").isfinite().all()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    engine.load_model("later", load_model(str(tiny_model_directory)))
    assert caplog.text.count("Running without") == synchronizes
    assert np.array_equal(run_request(engine, **fields), expected)


def test_graph_pool_is_freed_with_its_last_graph(tmp_path):
    engine = create_cuda_engine(str(save_random_cifar_unet(tmp_path)))
    reserved_bytes = engine.get_memory_bytes()
    engine.unload_model("model")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved_bytes - 2**28


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_engines_on_two_gpus_share_a_process(tiny_model_directory, caplog):
    engines = [create_engine(load_model(str(tiny_model_directory)), device) for device in ("cuda:0", "cuda:1")]
    assert get_max_rmse(*(run_request(engine, seed=0) for engine in engines)) <= 4
    assert "Running without" not in caplog.text


def test_plan_filters_match_cpu(tmp_path):
    directory = str(save_random_cifar_unet(tmp_path))
    results = []
    for engine in (create_fixed_profile_engine(load_model(directory)), create_cuda_engine(directory, "fp32")):
        served = engine.served_models["model"]
        plans = find_plans([tmp_path / "plans"], {"model": served.info})["model"]
        engine.served_models["model"] = replace(served, plans=plans)
        assert make_request(engine).table.noise_filters
        results.append(run_request(engine, seed=0, n=2))
    assert get_max_rmse(*results) <= 0.5


def test_deterministic_pixels_do_not_depend_on_other_requests(tmp_path):
    engine = create_cuda_engine(str(save_random_cifar_unet(tmp_path)), deterministic=True)
    requests = [*MIXED_REQUESTS, {"seed": 100, "n": 64}]
    for fields, images in zip(requests, run_batch(engine, requests), strict=True):
        assert np.array_equal(images, run_request(engine, **fields)), fields


def test_steps_do_not_synchronize(tiny_model_directory):
    engine = create_cuda_engine(str(tiny_model_directory))
    for fields in MIXED_REQUESTS:
        engine.add_request(make_request(engine, **fields))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(len(engine.step().batch_sizes) for _ in range(8)) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_unload_frees_device_memory_and_other_graphs_stay_valid(tiny_model_directory, tmp_path):
    engine, large_model_directory = create_cuda_engine(str(tiny_model_directory)), save_random_cifar_unet(tmp_path)
    expected = run_request(engine, seed=0, steps=50)
    engine.add_request(request := make_request(engine, seed=0, steps=50))
    engine.step()
    allocated_bytes = torch.cuda.memory_allocated()
    engine.load_model("large", load_model(str(large_model_directory)))
    model_bytes = torch.cuda.memory_allocated() - allocated_bytes
    engine.unload_model("large")
    assert torch.cuda.memory_allocated() - allocated_bytes < model_bytes / 10
    assert np.array_equal(run_to_completion(engine)[request.id], expected)

    engine.unload_model("model")
    engine.load_model("model", load_model(str(tiny_model_directory)))
    assert get_max_rmse(run_request(engine, seed=0, steps=50), expected) <= 4
