"""The prediction type and the distillation that a checkpoint's evidence implies."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sigmaserve_models.families.base import BaseAdapter
from sigmaserve_models.loader.detection import detect_settings
from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.hashing import compute_weights_hash
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.prediction_probe import measure_prediction
from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.sampling.defaults import apply_defaults
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_pipelines import FAMILY_FACTORIES, make_ddim_scheduler, make_stable_diffusion, save_pipeline
from tests.support.original_layout import save_single_file

SD2_BIAS = "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"
V_MARKER = {"v_pred": torch.empty(0)}
FACTORIES = FAMILY_FACTORIES | {
    "sd2": lambda: make_stable_diffusion(
        make_ddim_scheduler(prediction_type="v_prediction"), use_linear_projection=True, sample_size=96
    )
}


@pytest.fixture(scope="module")
def save_family(tmp_path_factory):
    """Returns a function that saves a family once, and returns its directory and its single file."""
    root = tmp_path_factory.mktemp("detection")

    def save(family):
        if not (root / family).exists():
            save_single_file(save_pipeline(FACTORIES[family], root / family), root / f"{family}.safetensors")
        return root / family, root / f"{family}.safetensors"

    return save


@pytest.fixture
def make_spec(save_family, tmp_path):
    def make(name, family="sdxl", markers=None, metadata=None, **settings):
        directory, file = save_family(family)
        save_file(load_file(file) | (markers or {}), path := tmp_path / f"{name}.safetensors", metadata)
        return ModelSpec(str(path), parts=str(directory), **settings)

    return make


def detect(spec):
    return detect_settings(spec, locate_files(replace(spec, loras=())))


def get_prediction(spec):
    return read_preconditioner(detect(spec).scheduler_config).prediction


def get_default_timesteps(info):
    params = apply_defaults(SamplingParams(), info, is_inpainting=False, max_steps=1000)
    preconditioner = info.get_preconditioner(info.width, info.height)
    return preconditioner.get_scalings([step.sigma for step in params.build_table(preconditioner).steps]).c_noise


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("sd_xl_turbo_1.0_fp16", {}, ("turbo", None, True)),
        ("sdxl_lightning_8step", {}, ("lightning", 8, True)),
        ("juggernautXL_v9Lightning", {}, ("lightning", 8, False)),
        ("dreamshaperXL_TurboDPMSDE", {}, ("turbo", 8, False)),
        ("realvis_6steps_LCM", {}, ("lcm", 6, False)),
        ("hyperrealisticTurbocharger", {}, ("none", None, False)),
        ("merge", {"distillation": "turbo"}, ("turbo", None, False)),
        ("sdxl-turbo", {"distillation": "none"}, ("none", None, False)),
        ("merge", {"loras": (Lora("sd_turbocharger_style.safetensors"),)}, ("none", None, False)),
        ("merge", {"loras": (Lora("sdxl-turbo/other.safetensors"),)}, ("none", None, False)),
        ("merge", {"loras": (Lora("lcm-lora-sdxl/pytorch_lora_weights.safetensors"),)}, ("lcm", None, True)),
        ("merge", {"loras": (Lora("lcm-lora-sdxl.safetensors", 0),)}, ("none", None, False)),
        ("merge", {"loras": (Lora("Hyper-SDXL-8steps-lora.safetensors"),)}, ("lightning", 8, False)),
        ("merge", {"loras": (Lora("dmd2_sdxl_4step_lora_fp16.safetensors"),)}, ("turbo", 4, False)),
        ("pixelwave_sdxlTurbo03", {}, ("turbo", 8, False)),
        ("stabilityai--sdxl-turbo", {}, ("turbo", None, True)),
        ("realitiesEdgeXL_v7NonTurbo", {}, ("none", None, False)),
        ("mixLightning_v2-step00001000", {}, ("lightning", 8, False)),
    ],
)
def test_distillation_is_detected_by_whole_words(make_spec, name, settings, expected):
    detection = detect(make_spec(name, **settings))
    assert detection.distillation == expected
    assert bool(read_preconditioner(detection.scheduler_config).consistency) == (expected[0] == "lcm")


@pytest.mark.parametrize(
    ("name", "arguments", "message", "remedy"),
    [
        ("noobaiXL_vPred10", {}, "name suggests v prediction", {"prediction": "v"}),
        (
            "a",
            {"markers": V_MARKER, "metadata": {"modelspec.prediction_type": "epsilon"}},
            "v by the marker v_pred and epsilon by modelspec",
            {"prediction": "v"},
        ),
        ("realisticVision_v51HyperVAE", {}, "'hyper' in .* set distillation", {"distillation": "lightning"}),
        ("mixTurboLCM", {}, "set distillation to turbo, lcm or none", {"distillation": "lcm"}),
        ("a", {"loras": (Lora("Lightning_Farron.safetensors"),)}, "Lightning_Farron", {"distillation": "none"}),
        ("a", {"loras": (Lora("hyper_car_v2-step00001000.safetensors"),)}, "hyper_car", {"distillation": "none"}),
        (
            "z_image_bf16",
            {"family": "z_image", "loras": (Lora("pixel_art_style_z_image_turbo.safetensors"),)},
            "pixel_art_style",
            {"distillation": "none"},
        ),
        ("a", {"metadata": {"modelspec.title": "Some Turbo"}}, "Some Turbo", {"distillation": "none"}),
    ],
)
def test_hint_or_conflict_requires_the_setting(make_spec, name, arguments, message, remedy):
    spec = make_spec(name, **arguments)
    with pytest.raises(SetupError, match=message):
        detect(spec)
    assert any("by the settings" in reason for reason in detect(replace(spec, **remedy)).reasons)


@pytest.mark.parametrize(
    ("family", "name", "loras", "method"),
    [
        ("z_image", "zimageturbofp8", (), "turbo"),
        ("z_image", "jibMixZIT_v10", (), "turbo"),
        ("z_image", "z_image_turbo_hyperReal", (), "turbo"),
        ("z_image", "z_image_de_turbo_v1_bf16", (), "none"),
        ("sd3", "sd35mturbo", (), "turbo"),
        ("flux", "a", (Lora("FLUX.1-Turbo-Alpha/diffusion_pytorch_model.safetensors"),), "turbo"),
    ],
)
def test_flow_model_names(make_spec, family, name, loras, method):
    assert detect(make_spec(name, family, loras=loras)).distillation.method == method


@pytest.mark.parametrize(
    ("family", "name", "other_name"),
    [
        ("z_image", "z_image", "z_image_turbo"),
        ("qwen_image", "qwen_image_lightning", "qwen_image"),
    ],
)
def test_detected_shift_is_part_of_weights_hash(make_spec, family, name, other_name):
    """The resolved request fields omit the model's shift, so only the hash can stop a resumed run."""
    spec, other_spec = make_spec(name, family), make_spec(other_name, family)
    file_hash = compute_weights_hash([Path(spec.source)])
    assert load_model(other_spec).info.weights_hash == file_hash != load_model(spec).info.weights_hash


def test_declared_predictions(make_spec):
    assert get_prediction(make_spec("noobaiXL_vPred10", markers=V_MARKER)) == "v"
    assert get_prediction(make_spec("a", metadata={"modelspec.prediction_type": "v"})) == "v"
    assert get_prediction(make_spec("sdxl_lightning_1step_x0")) == "x0"


@pytest.mark.parametrize(("deviation", "prediction", "side"), [(0.08, "epsilon", 512), (0.1, "v", None)])
def test_sd2_prediction_follows_weight_statistic(make_spec, deviation, prediction, side):
    spec = make_spec("a", "sd2", markers={SD2_BIAS: 1 + torch.tensor([-deviation, deviation])})
    assert (get_prediction(spec), detect(spec).defaults.get("width")) == (prediction, side)
    assert bool(detect(spec).hash_modifiers) == (prediction == "epsilon")
    assert not detect(replace(spec, prediction=prediction)).hash_modifiers


@pytest.mark.parametrize(
    ("name", "distillation", "steps", "guidance", "sample_size"),
    [
        ("sd-turbo", None, 4, 1, 64),
        ("merge", "turbo", 4, 1, 96),
        ("mergeLightning", None, 8, 2, 96),
        ("sdxl_lightning_8step", None, 8, 1, 96),
        ("lcm-lora-merge", None, 4, 1, 96),
        ("sd-turbo", "none", 20, 7.5, 96),
    ],
)
def test_distillation_sets_defaults(save_family, tmp_path, name, distillation, steps, guidance, sample_size):
    (tmp_path / name).symlink_to(save_family("sd2")[0])
    info = load_model(ModelSpec(str(tmp_path / name), distillation=distillation)).info
    assert (info.defaults["steps"], info.defaults["guidance"]) == (steps, guidance)
    assert info.width // info.latent_stride == sample_size


@pytest.mark.parametrize(
    ("family", "name", "settings", "steps", "guidance", "timesteps"),
    [
        ("qwen_image", "a", {"distillation": "lightning"}, 4, 1, [1000, 900, 750, 500]),
        ("qwen_image", "Qwen-Image-Lightning-2steps", {}, 2, 1, [1000, 750]),
        ("flux", "a", {"distillation": "turbo"}, 8, 3.5, [1000]),
        ("z_image", "zimageturbo_bf16", {}, 8, 0, [1000, 1000 * 21 / 22]),
        ("z_image", "z_image_bf16", {}, 30, 4, [1000, 1000 * 174 / 175]),
        ("sd3", "sd3.5_large_turbo", {}, 4, 1, [1000, 857.69, 602.15, 8.93]),
    ],
)
def test_flow_model_defaults(make_spec, family, name, settings, steps, guidance, timesteps):
    info = load_model(make_spec(name, family, **settings)).info
    assert (info.defaults["steps"], info.defaults["guidance"]) == (steps, guidance)
    assert get_default_timesteps(info)[: len(timesteps)] == pytest.approx(timesteps, abs=0.02)


class VNetwork(torch.nn.Module):
    """The v network that is equivalent to an ε network, except at σ > 20, where that conversion amplifies errors."""

    def __init__(self, model):
        super().__init__()
        self.network, self.to_sigma = model.network, model.info.preconditioner.t_to_sigma

    def forward(self, x, c_noise):
        sigma = min(float(self.to_sigma(float(c_noise))), 20)
        timestep = torch.minimum(c_noise, torch.tensor(770.0))
        return (1 + sigma**2) ** 0.5 * self.network(x, timestep) - sigma * x


def test_probe_tells_predictions_apart_on_real_weights(real_model, tiny_model_directory):
    assert measure_prediction(real_model, "cpu") == "epsilon"
    assert measure_prediction(BaseAdapter(VNetwork(real_model), real_model.info, None), "cpu") == "v"
    assert measure_prediction(load_model(str(tiny_model_directory)), "cpu") is None


def test_network_that_contradicts_its_files_requires_the_setting(make_spec, monkeypatch):
    def predict_epsilon(self, x, c_noise, **condition):
        return x

    monkeypatch.setattr("sigmaserve_models.families.stable_diffusion._Network.forward", predict_epsilon)
    load = partial(make_spec, "a", markers=V_MARKER)
    with pytest.raises(SetupError, match="its network predicts epsilon, but its files imply v"):
        load_model(load())
    assert load_model(load(prediction="v")).info.preconditioner.prediction == "v"
    assert load_model(load(markers={})).info.preconditioner.prediction == "epsilon"
