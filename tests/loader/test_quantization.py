"""Whole models from quantized files, with `quantization`, and with weights that stay in their stored dtype."""

import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.load import load_model, plan_model
from sigmaserve_models.loader.materialize import Storage, get_tensor_sizes, materialize_module
from sigmaserve_models.loader.skeletons import read_lazy_modules
from sigmaserve_models.model import Placement
from sigmaserve_models.modules.quantized import QuantizedLayer, has_quantized_layers
from sigmaserve_models.modules.quantized_weight import quantize_weight
from sigmaserve_models.spec import Lora, ModelSpec
from testing.engines import create_engine, create_fixed_profile_engine, create_torch_engine, get_max_rmse, run_request
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline
from tests.support.original_layout import save_single_file, save_tensors
from tests.support.quantized_files import SAFETENSORS_FORMATS, save_quantized

TEXT_FAMILIES = ("stable_diffusion", "sdxl", "sd3", "flux", "qwen_image", "z_image")
SIZE = {"width": 16, "height": 16}
REQUEST = {"prompt": "a fox", "seed": 0, "steps": 2, "sampler": "euler"}
# The layer `transformer_blocks.0.attn.to_v` of FLUX, whose weight is a third of a fused tensor in a single file.
LORA_LAYER = "transformer_blocks.0.attn.to_v"


@pytest.fixture(scope="module")
def get_pipeline(tmp_path_factory):
    """Return a family's directory, and the tensors of its single file."""
    root, cache = tmp_path_factory.mktemp("pipelines"), {}

    def get(family):
        if family not in cache:
            pipeline = save_pipeline(FAMILY_FACTORIES[family], root / family)
            cache[family] = str(root / family), load_file(save_single_file(pipeline, root / f"{family}.safetensors"))
        return cache[family]

    return get


@pytest.fixture
def save_twins(get_pipeline, tmp_path):
    """Return the specs of a quantized single file and of its dequantized twin."""

    def save(family, format_name):
        directory, tensors = get_pipeline(family)
        path, twin = save_quantized(tensors, tmp_path / "quantized", format_name)
        sources = str(path), save_tensors(twin, tmp_path / "twin.safetensors")
        return [ModelSpec(source, parts=directory, defaults=SIZE) for source in sources]

    return save


@pytest.fixture
def lora(tmp_path):
    """A LoRA for FLUX's `LORA_LAYER`, and its delta."""
    torch.manual_seed(1)
    down, up = torch.randn(2, 32), torch.randn(32, 2)
    tensors = {f"transformer.{LORA_LAYER}.lora_A.weight": down, f"transformer.{LORA_LAYER}.lora_B.weight": up}
    save_file(tensors, tmp_path / "style.safetensors")
    return Lora(str(tmp_path / "style.safetensors")), up @ down


def generate(model):
    pixels = run_request(create_fixed_profile_engine(model), **REQUEST)
    assert pixels.std() > 1
    return pixels


def count_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@pytest.mark.parametrize(
    ("family", "format_name"),
    [
        *(("flux", name) for name in (*SAFETENSORS_FORMATS, "Q8_0", "Q4_0")),
        *((family, name) for family in TEXT_FAMILIES if family != "flux" for name in ("scaled_fp8", "Q8_0")),
    ],
)
def test_quantized_file_stays_quantized_and_gives_pixels_of_twin(save_twins, family, format_name):
    model, twin = map(load_model, save_twins(family, format_name))
    assert has_quantized_layers(model.components["text_encoder"])
    assert count_bytes(model.network) < 0.85 * count_bytes(twin.network)
    np.testing.assert_array_equal(generate(model), generate(twin))


@pytest.mark.slow
def test_cpu_backend_does_not_expand_quantized_network(save_twins):
    model, twin = map(load_model, save_twins("flux", "comfy_fp8"))
    engine = create_engine(model, precision="fp32")
    assert engine.served_models["model"].runner == "torch"
    assert get_max_rmse(run_request(engine, **REQUEST), generate(twin)) < 0.5
    assert count_bytes(model.network) < 0.5 * count_bytes(twin.network)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "format_name"), [("flux", "Q4_0"), ("stable_diffusion", "e4m3")])
def test_quantized_file_runs_on_simulated_device_without_synchronizing(save_twins, family, format_name, caplog):
    pytest.importorskip("triton")
    from testing.simulated_cuda import SimulatedCudaDevice

    spec, twin_spec = save_twins(family, format_name)
    expected = generate(load_model(twin_spec))
    with SimulatedCudaDevice() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sigmaserve.runners.torch_runner._MAX_BATCH_SIZE", 2)
        engine = create_torch_engine(load_model(spec, Placement(str(device.torch))), device)
        device.synchronizations.clear()
        pixels = run_request(engine, **REQUEST)
    assert get_max_rmse(pixels, expected) < 0.5
    assert threading.current_thread().name not in dict(device.synchronizations)
    assert "Running without" not in caplog.text


def test_lora_on_quantized_file_equals_lora_on_twin(save_twins, lora):
    spec, twin_spec = save_twins("flux", "comfy_fp8")
    model, twin = (load_model(replace(each, loras=lora[:1])) for each in (spec, twin_spec))
    assert isinstance(model.network.denoiser.get_submodule(LORA_LAYER).base, QuantizedLayer)
    assert (
        get_max_rmse(generate(model), generate(twin)) < 0.5 < get_max_rmse(generate(model), generate(load_model(spec)))
    )


@pytest.mark.parametrize(("quantization", "dtype"), [("fp8", torch.float8_e4m3fn), ("int8", torch.int8)])
def test_quantization_applies_to_blocks_of_denoiser_after_loras(get_pipeline, lora, quantization, dtype):
    spec = ModelSpec(get_pipeline("flux")[0], defaults=SIZE)
    base = load_model(spec)
    model = load_model(replace(spec, loras=lora[:1], quantization=quantization))
    denoiser = model.network.denoiser
    merged = base.network.denoiser.get_submodule(LORA_LAYER).weight + lora[1]
    expected = quantize_weight(merged, dtype).dequantize(torch.float32)
    torch.testing.assert_close(denoiser.get_submodule(LORA_LAYER).dequantize(), expected)
    quantized_children = [name for name, child in denoiser.named_children() if has_quantized_layers(child)]
    assert quantized_children == ["transformer_blocks", "single_transformer_blocks"]
    assert not any(map(has_quantized_layers, (base.network, *model.components.values())))


@pytest.mark.parametrize("family", ["sdxl", "flux", "z_image"])
def test_quantization_changes_hash_and_adds_small_error(get_pipeline, family):
    spec = ModelSpec(get_pipeline(family)[0], defaults=SIZE)
    models = [load_model(replace(spec, quantization=name)) for name in ("none", "int8", "fp8")]
    assert len({model.info.weights_hash for model in models}) == 3
    expected, int8_pixels, fp8_pixels = map(generate, models)
    assert get_max_rmse(int8_pixels, expected) < get_max_rmse(fp8_pixels, expected) < 8


def test_quantization_leaves_layers_of_quantized_file_unchanged(save_twins):
    spec, _ = save_twins("flux", "comfy_fp8")
    np.testing.assert_array_equal(generate(load_model(replace(spec, quantization="int8"))), generate(load_model(spec)))


def test_trained_file_accepts_quantization():
    spec = ModelSpec(str(Path(__file__).parents[1] / "formats/trained-1.safetensors"))
    model = load_model(replace(spec, quantization="int8"))
    assert has_quantized_layers(model.network)
    assert model.info.weights_hash != load_model(spec).info.weights_hash


def test_weights_that_exceed_cpu_budget_stay_in_stored_dtype(get_pipeline, tmp_path):
    directory = shutil.copytree(get_pipeline("flux")[0], tmp_path / "flux")
    for path in directory.rglob("*.safetensors"):
        save_file({key: tensor.bfloat16() for key, tensor in load_file(path).items()}, path)
    spec = ModelSpec(str(directory), defaults=SIZE)
    budget = int(0.9 * sum(plan.weight_bytes for plan in plan_model(spec, Placement()).components.values()))
    model = load_model(spec, Placement(memory_budget=budget))
    assert sum(map(count_bytes, (model.network, *model.components.values()))) <= budget
    np.testing.assert_array_equal(generate(model), generate(load_model(spec)))


@pytest.mark.parametrize("format_name", ["int8_row", "Q4_0", "BF16"])
@pytest.mark.parametrize("storage", [Storage(torch.float16, "fp8"), Storage(torch.float32, keep_stored_dtype=True)])
def test_planned_sizes_equal_resident_sizes(save_twins, format_name, storage):
    for name, lazy in read_lazy_modules(locate_files(save_twins("flux", format_name)[0])).items():
        expected = sum(get_tensor_sizes(lazy, storage).values())
        assert count_bytes(materialize_module(lazy, storage, lambda _: "cpu")) == expected, name


@pytest.mark.parametrize("family", ["sd3", "z_image"])  # Tied weights, fp32 layers, and computed buffers.
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_equal_those_of_from_pretrained(get_pipeline, family, dtype):
    directory, _ = get_pipeline(family)
    for name, lazy in read_lazy_modules(locate_files(ModelSpec(directory))).items():
        module = materialize_module(lazy, Storage(dtype), lambda _: "cpu")
        expected = type(module).from_pretrained(f"{directory}/{name}", dtype=dtype)
        tensors = [dict(each.named_parameters()) | dict(each.named_buffers()) for each in (module, expected)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
