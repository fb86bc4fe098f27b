"""The memory planner, on full-size skeletons and on tiny checkpoints."""

from functools import cache, partial

import pytest
import torch

from benchmarks.offload import create_skeleton_pipeline, plan_skeleton_pipeline
from sigmaserve_models.loader import memory_estimate
from sigmaserve_models.loader.load import load_model, plan_model
from sigmaserve_models.loader.memory_plan import InsufficientMemoryError
from sigmaserve_models.loader.placement import FreeMemory
from sigmaserve_models.model import MAX_UNTILED_AREA, AutoPlacement, MemoryUsage, Placement
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.spec import ModelSpec
from testing.engines import create_engine, create_fixed_profile_engine, get_max_rmse, run_request
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline

GB = 10**9
GPU = AutoPlacement("cuda", torch.bfloat16)

get_skeleton_pipeline = cache(create_skeleton_pipeline)


def plan_full_size(family, gigabytes, host_gigabytes=1000, quantization="none", **placement_fields):
    free = FreeMemory(int(gigabytes * GB), host_gigabytes * GB)
    return plan_skeleton_pipeline(*get_skeleton_pipeline(family), GPU._replace(**placement_fields), free, quantization)


def get_denoiser(plan):
    return next(iter(plan.components.values()))


@pytest.mark.slow
@pytest.mark.parametrize("has_request_loras", [False, True])
@pytest.mark.parametrize(
    ("family", "budget", "weight_gigabytes"), [("sdxl", 8, 6.9), ("flux", 12, 33.7), ("qwen_image", 24, 57.7)]
)
def test_full_size_model_fits_budget_without_tiling(family, budget, weight_gigabytes, has_request_loras):
    plan = plan_full_size(family, budget, has_request_loras=has_request_loras)
    usage, weight_bytes = plan.usage, sum(component.weight_bytes for component in plan.components.values())
    assert weight_bytes == pytest.approx(weight_gigabytes * GB, rel=0.01)
    assert weight_bytes - usage.host_bytes < usage.device_bytes
    assert usage.max_untiled_area == MAX_UNTILED_AREA
    # No further block would fit.
    assert 0 <= budget * GB - usage.total_bytes < 2 * max(get_denoiser(plan).get_offloaded_sizes(), default=GB)


@pytest.mark.slow
def test_encoders_are_offloaded_before_blocks_and_tiling_is_last():
    plans = [plan_full_size("flux", gigabytes) for gigabytes in (48, 36, 24, 12, 6)]
    offloaded = [{name for name, component in plan.components.items() if component.offloaded} for plan in plans]
    assert offloaded[:3] == [set(), {"text_encoder_2"}, {"transformer", "text_encoder", "text_encoder_2"}]
    assert [plan.is_offloaded for plan in plans] == [False, True, True, True, True]
    assert [plan.usage.max_untiled_area < MAX_UNTILED_AREA for plan in plans] == [False, False, False, False, True]
    assert plans[1].usage.host_bytes < plans[2].usage.host_bytes < plans[3].usage.host_bytes
    assert plan_full_size("flux", 36 + plans[1].missing_bytes / GB + 1e-6).usage.host_bytes == 0
    assert "the VAE tiles images of more than" in plans[-1].describe()[-2]


@pytest.mark.slow
def test_quantization_frees_memory_and_request_loras_take_it():
    def get_host_bytes(**options):
        return get_denoiser(plan_full_size("flux", 24, **options)).host_bytes

    assert 0 == get_host_bytes(quantization="fp8") < get_host_bytes() < get_host_bytes(has_request_loras=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gigabytes": 3}, r"need \d\.\d GB even with offloading, and cuda has 3.0 GB free; use a smaller model"),
        ({"gigabytes": 24, "allows_offload": False}, r"need 3\d\.\d GB, and cuda has 24.0 GB free; use --offload auto"),
        ({"gigabytes": 80, "memory_budget": 2 * GB}, "2.0 GB free with --max-device-memory 2; use a larger --max-dev"),
        ({"gigabytes": 12, "host_gigabytes": 16}, r"need \d\d\.\d GB of host memory, and 16.0 GB is free; use --quant"),
    ],
)
def test_model_that_cannot_fit_gets_sizes_and_remedies(options, message):
    with pytest.raises(InsufficientMemoryError, match=message):
        plan_full_size("flux", **options)


@pytest.mark.slow
def test_loaded_models_take_budget_but_never_change_tiling():
    plan_beside = partial(plan_full_size, "sdxl", 80, memory_budget=24 * GB)
    first = plan_beside().usage
    assert not plan_beside(loaded=(first,)).is_offloaded, "the two models share the VAE's reserve"
    assert plan_beside(loaded=(first, first)).is_offloaded
    assert plan_full_size("sdxl", 4).usage.max_untiled_area < MAX_UNTILED_AREA
    with pytest.raises(InsufficientMemoryError, match="beside 1 loaded model"):
        plan_beside(loaded=(MemoryUsage(device_bytes=20 * GB),))
    free = FreeMemory(4 * GB, 100 * GB, reserved_bytes=20 * GB)  # The loaded model's graphs exceed its plan.
    with pytest.raises(InsufficientMemoryError, match="beside 1 loaded model"):
        plan_skeleton_pipeline(*get_skeleton_pipeline("sdxl"), GPU._replace(loaded=(MemoryUsage(GB),)), free)


@pytest.mark.parametrize("family", ["flux", "qwen_image", "z_image", "flux2_klein", "krea2"])
def test_assumed_sample_size_is_native_resolution_of_adapter(tmp_path, family):
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    model = load_model(str(tmp_path))
    _, height, width = model.info.get_state_shape(model.info.width, model.info.height)
    latents_per_position = 4 if family == "flux2_klein" else 1  # Its state holds 2×2 patches.
    assert memory_estimate.get_native_area(model.network.denoiser) == latents_per_position * height * width


def test_cpu_keeps_stored_dtype_only_if_compute_dtype_exceeds_budget(tmp_path):
    save_pipeline(FAMILY_FACTORIES["stable_diffusion"], tmp_path).to(torch.bfloat16).save_pretrained(tmp_path)
    spec, fields = ModelSpec(str(tmp_path)), {"seed": 0, "steps": 2, "prompt": "a fox"}
    resident = load_model(spec)
    assert not has_quantized_layers(resident.network)
    weight_bytes = sum(component.weight_bytes for component in plan_model(spec, Placement()).components.values())

    model = load_model(spec, Placement(memory_budget=int(0.7 * weight_bytes)))
    modules = model.network, *model.components.values()
    assert sum(tensor.nbytes for module in modules for tensor in module.parameters()) <= 0.7 * weight_bytes
    engine = create_engine(model, precision="fp32")
    assert engine.served_models["model"].runner == "torch"
    expected = run_request(create_fixed_profile_engine(resident), **fields)
    assert get_max_rmse(run_request(engine, **fields), expected) < 0.5
    with pytest.raises(InsufficientMemoryError, match=r"the weights need .* --offload auto"):
        load_model(spec, Placement(memory_budget=int(0.7 * weight_bytes), allows_offload=False))


@pytest.mark.slow
def test_compiled_copies_on_cpu_require_eviction_but_change_no_component():
    def plan_sd15(gigabytes):
        free = FreeMemory(int(gigabytes * GB), int(gigabytes * GB))
        return plan_skeleton_pipeline(*get_skeleton_pipeline("sd15"), Placement("cpu", torch.bfloat16), free, "none")

    tight, ample = plan_sd15(7), plan_sd15(11)  # Serving two sizes takes about 8 GB beside the interpreters.
    assert (tight.is_offloaded, ample.is_offloaded) == (True, False)
    assert tight.usage.total_bytes < 7 * GB
    assert (tight.components, tight.usage) == (ample.components, ample.usage)
