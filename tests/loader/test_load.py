"""Loading diffusers directories: scheduler configs, UNet variants, invalid checkpoints and placement."""

import json
import shutil

import diffusers
import pytest
import torch

from sigmaserve.settings_file import resolve_model_specs
from sigmaserve_models.loader.hashing import compute_weights_hash
from sigmaserve_models.loader.load import fetch_model, load_model
from sigmaserve_models.loader.placement import MIN_HALF_PRECISION_PARAMETERS, select_placement
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.engines import create_engine, create_fixed_profile_engine, get_max_rmse, run_request, to_pixels
from testing.server import ROOT
from testing.tiny_pipelines import (
    make_latent_unet,
    make_safety_checker,
    make_sdxl,
    make_stable_diffusion,
    save_pipeline,
    save_tiny_unet,
)

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
UNET_CONFIG, SCHEDULER_CONFIG = "unet/config.json", "scheduler/scheduler_config.json"


@pytest.fixture
def directory(tiny_model_directory, tmp_path):
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def generate(directory, **fields):
    return run_request(create_fixed_profile_engine(load_model(str(directory))), seed=0, **fields)


def test_default_model_info_matches_its_config(real_model):
    info = real_model.info
    assert (info.width, info.height, info.stride, info.clip_sample) == (32, 32, 8, True)
    assert (info.preconditioner.prediction, info.preconditioner.num_train_timesteps) == ("epsilon", 1000)
    assert info.preconditioner.sigma_max == pytest.approx(157.407, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "sampler"),
    [
        (diffusers.DDIMScheduler(prediction_type="sample", clip_sample=False), "ddim"),
        (
            diffusers.DDIMScheduler(
                prediction_type="v_prediction", beta_schedule="squaredcos_cap_v2", clip_sample=False
            ),
            "ddim",
        ),
        (diffusers.EDMEulerScheduler(), "euler"),
        (diffusers.EDMEulerScheduler(prediction_type="v_prediction", sigma_data=1.0), "euler"),
        (diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), "euler"),
    ],
    ids=["x0", "v", "edm", "edm_v", "flow"],
)
@torch.inference_mode()
def test_prediction_type_matches_diffusers_scheduler(tmp_path, scheduler, sampler):
    unet = save_tiny_unet(tmp_path, scheduler, num_class_embeds=3)
    model = load_model(str(tmp_path))
    scheduler.set_timesteps(5)
    x = torch.randn((1, 3, 8, 8), generator=torch.Generator().manual_seed(1))
    request = {"seed": 1, "sampler": sampler}
    if sampler == "ddim":
        request |= {"steps": 5, "schedule": "leading"}
    elif model.info.preconditioner.prediction == "flow":
        request["sigmas"] = (scheduler.sigmas / (1 - scheduler.sigmas)).clamp(max=4096).tolist()
    else:
        request["steps"], x = 5, x * 80
    for timestep in scheduler.timesteps:
        scaled = scheduler.scale_model_input(x, timestep) if hasattr(scheduler, "scale_model_input") else x
        x = scheduler.step(unet(scaled, timestep, torch.tensor([2])).sample, timestep, x).prev_sample

    engine = create_engine(model, precision="fp32")
    assert engine.served_models["model"].runner == "openvino"
    assert get_max_rmse(run_request(engine, class_label=2, **request), to_pixels(x)) <= 0.5
    assert get_max_rmse(run_request(engine, class_label=1, **request), to_pixels(x)) > 2


def test_unnamed_last_class_is_the_null_class(tmp_path):
    save_tiny_unet(tmp_path, num_class_embeds=3)
    assert load_model(str(tmp_path)).info.guidance_mode == "none"
    update_json(tmp_path / "model_index.json", id2label={"0": "cat", "1": "dog"})
    model = load_model(str(tmp_path))
    assert (model.info.labels, model.info.guidance_mode) == (("cat", "dog"), "cfg")
    engine = create_fixed_profile_engine(model)
    cat, dog = (run_request(engine, seed=0, class_label=label, guidance=0) for label in ("cat", "dog"))
    assert get_max_rmse(cat, dog) == 0
    assert get_max_rmse(cat, run_request(engine, seed=0, class_label="cat", guidance=2)) > 2


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"in_channels": 1, "out_channels": 1}, (8, 8, 1)),
        ({"out_channels": 6}, (8, 8, 3)),
        ({"sample_size": (4, 8)}, (4, 8, 3)),
        ({"time_embedding_type": "learned", "num_train_timesteps": 1000}, (8, 8, 3)),
    ],
    ids=str,
)
def test_unet_variant_generates_expected_shape(tmp_path, config, shape):
    save_tiny_unet(tmp_path, **config)
    assert generate(tmp_path).shape == (1, *shape)


@pytest.mark.parametrize("save_options", [{"max_shard_size": "100KB"}, {"variant": "fp16"}], ids=str)
def test_sharded_and_fp16_only_weights_load(directory, save_options):
    expected = generate(directory)
    unet = save_tiny_unet(directory)
    (directory / WEIGHTS).unlink()
    (unet.half() if "variant" in save_options else unet).save_pretrained(directory / "unet", **save_options)
    assert get_max_rmse(generate(directory), expected) < 1


def pickle_weights(directory):
    (directory / WEIGHTS).unlink()
    unet = diffusers.UNet2DModel.from_config(json.loads((directory / UNET_CONFIG).read_text()))
    unet.save_pretrained(directory / "unet", safe_serialization=False)


def truncate_weights(directory):
    (directory / WEIGHTS).write_bytes((directory / WEIGHTS).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (pickle_weights, "Pickle files .* are rejected"),
        (truncate_weights, "truncated or corrupt"),
        (lambda root: update_json(root / UNET_CONFIG, layers_per_block=2), "do not match config.json"),
        (lambda root: update_json(root / UNET_CONFIG, add_attention=False), "unexpected"),
        (lambda root: update_json(root / UNET_CONFIG, time_embedding_dim=32), "mismatched"),
        (lambda root: update_json(root / UNET_CONFIG, auto_map={"AutoModel": "custom.Net"}), "custom code"),
        (lambda root: update_json(root / "model_index.json", unet=["custom", "UNet2DModel"]), "custom code"),
        (lambda root: update_json(root / "model_index.json", _class_name=["custom", "Pipeline"]), "custom code"),
        (lambda root: update_json(root / UNET_CONFIG, _class_name="UNet1DModel"), "names UNet1DModel"),
        (lambda root: update_json(root / UNET_CONFIG, sample_size=None), "no sample_size"),
        (lambda root: update_json(root / SCHEDULER_CONFIG, _class_name="ScoreSdeVeScheduler"), "ScoreSdeVe"),
        (lambda root: update_json(root / SCHEDULER_CONFIG, prediction_type="score"), "prediction_type='score'"),
        (lambda root: (root / UNET_CONFIG).write_text("{"), "not valid JSON"),
        (lambda root: shutil.rmtree(root / "scheduler"), "no scheduler_config.json"),
        (shutil.rmtree, "neither a directory nor a Hugging Face id"),
    ],
)
def test_invalid_checkpoint_raises_one_line_error(directory, corrupt, message):
    corrupt(directory)
    with pytest.raises(SetupError, match=message) as caught:
        load_model(str(directory))
    assert "\n" not in str(caught.value)


def test_fetch_model_rejects_truncated_weights(directory):
    fetch_model(ModelSpec(str(directory)))
    truncate_weights(directory)
    with pytest.raises(SetupError, match="truncated or corrupt"):
        fetch_model(ModelSpec(str(directory)))


def test_served_names_contain_no_path(tiny_model_directory):
    specs = resolve_model_specs(
        [f"{tiny_model_directory}/", f"custom={tiny_model_directory}", "google/ddpm-cifar10-32"]
    )
    assert list(specs) == ["tiny", "custom", "google/ddpm-cifar10-32"]
    with pytest.raises(SetupError, match="Two models are named"):
        resolve_model_specs(["a=x", "A=y"])


def test_early_stable_diffusion_sample_size_is_corrected(tmp_path):
    save_pipeline(make_stable_diffusion, tmp_path)
    update_json(tmp_path / UNET_CONFIG, sample_size=32, _diffusers_version="0.6.0")
    assert load_model(str(tmp_path)).info.width == 64 * 2


def test_vqvae_without_scaling_factor_is_unscaled(tmp_path):
    save_pipeline(make_latent_unet, tmp_path)
    update_json(config := tmp_path / "vqvae/config.json", scaling_factor=1)
    expected = generate(tmp_path, steps=2)
    config.write_text(config.read_text().replace('"scaling_factor"', '"_unused"'))
    assert get_max_rmse(generate(tmp_path, steps=2), expected) == 0


@pytest.mark.parametrize(
    ("component", "config", "requested", "is_large", "expected_dtype"),
    [
        ("unet", {}, Placement("cpu", torch.bfloat16), False, torch.float32),
        ("unet", {}, Placement("cpu", torch.bfloat16), True, torch.bfloat16),
        ("unet", {}, Placement("cuda:1", torch.float16), False, torch.float16),
        ("vae", {}, Placement("cuda:1", torch.float16), True, torch.float32),
        ("vae", {"force_upcast": False}, Placement("cuda:1", torch.float16), True, torch.float16),
        ("vae", {}, Placement("cuda:1", torch.bfloat16), True, torch.bfloat16),
    ],
)
def test_placement_is_selected_per_component(component, config, requested, is_large, expected_dtype):
    parameter_count = MIN_HALF_PRECISION_PARAMETERS if is_large else 1000
    placement = select_placement(component, config, requested, parameter_count)
    assert (placement.device, placement.dtype) == (requested.device, expected_dtype)


def test_sdxl_vae_is_loaded_in_fp32_beside_fp16_unet(tmp_path, monkeypatch):
    monkeypatch.setattr("sigmaserve_models.loader.placement.MIN_HALF_PRECISION_PARAMETERS", 0)
    save_pipeline(make_sdxl, tmp_path)
    model = load_model(str(tmp_path), Placement("cpu", torch.float16))
    assert (model.network.denoiser.dtype, model.components["vae"].dtype) == (torch.float16, torch.float32)


def test_memory_check_uses_cgroup_limit(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("sigmaserve_models.loader.placement._CGROUP_MEMORY_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    load_model(str(tiny_model_directory))
    limit.write_text("1000\n")
    with pytest.raises(SetupError, match="the weights need"):
        load_model(str(tiny_model_directory))


def test_hub_kernels_are_disabled(tmp_path):
    save_pipeline(lambda: make_stable_diffusion(safety_checker=make_safety_checker(2)), tmp_path)
    components = load_model(str(tmp_path)).components
    assert not components["text_encoder"].use_kernels
    assert not components["safety_checker"].use_kernels


def test_overwriting_weights_files_does_not_change_loaded_model(tmp_path):
    save_pipeline(make_stable_diffusion, tmp_path)
    model = load_model(str(tmp_path))
    tensors = [tensor for module in (model.network, *model.components.values()) for tensor in module.parameters()]
    expected = [tensor.clone() for tensor in tensors]
    for path in tmp_path.glob("*/*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert all(map(torch.equal, tensors, expected))


def test_overwriting_trained_file_does_not_change_loaded_model(tmp_path):
    path = shutil.copy(ROOT / "tests/formats/trained-1.safetensors", tmp_path / "trained.safetensors")
    tensors = list(load_model(str(path)).network.parameters())
    expected = [tensor.clone() for tensor in tensors]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("is_trained", [False, True])
def test_weights_replaced_during_loading_are_not_served_under_the_new_hash(directory, monkeypatch, is_trained):
    source, path = directory, next(directory.rglob("*.safetensors"))
    if is_trained:
        source = path = shutil.copy(ROOT / "tests/formats/trained-1.safetensors", directory / "trained.safetensors")

    def replace_and_hash(*arguments):
        replacement = path.with_suffix(".new")
        replacement.write_bytes(path.read_bytes()[:-4] + b"\1\1\1\1")
        replacement.replace(path)
        return compute_weights_hash(*arguments)

    monkeypatch.setattr("sigmaserve_models.loader.components.compute_weights_hash", replace_and_hash)
    with pytest.raises(SetupError, match=f"{path.name} changed while"):
        load_model(str(source))
