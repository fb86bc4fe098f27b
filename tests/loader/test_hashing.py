"""The weights hash, which plans and manifests store, and the fingerprint, which keys the OpenVINO cache."""

import hashlib
import inspect
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.loader import hashing
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import CastNetwork
from sigmaserve_models.modules.patches import pack_latents
from sigmaserve_models.spec import Lora, ModelSpec
from testing.tiny_pipelines import make_safety_checker, make_sd3, make_stable_diffusion, save_pipeline, save_tiny_unet
from tests.support.original_layout import save_lora, save_single_file


def compute_sha256(*paths):
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()


def list_weight_files(directory, *components):
    paths = [path for component in components for path in sorted((directory / component).glob("*.safetensors"))]
    assert len(paths) >= len(components)
    return paths


@pytest.mark.parametrize(
    ("factory", "components"),
    [
        (lambda: make_stable_diffusion(safety_checker=make_safety_checker(2)), ("unet", "vae", "text_encoder")),
        (make_sd3, ("transformer", "vae", "text_encoder", "text_encoder_2", "text_encoder_3")),
    ],
    ids=["without-safety-checker", "sd3"],
)
def test_directory_hash_covers_components_in_order(tmp_path, factory, components):
    save_pipeline(factory, tmp_path)
    assert load_model(str(tmp_path)).info.weights_hash == compute_sha256(*list_weight_files(tmp_path, *components))


def test_shards_are_hashed_in_name_order(tmp_path):
    unet = save_tiny_unet(tmp_path)
    shutil.rmtree(tmp_path / "unet")
    unet.save_pretrained(tmp_path / "unet", max_shard_size="100KB")
    shards = list_weight_files(tmp_path, "unet")
    assert len(shards) > 1
    assert load_model(str(tmp_path)).info.weights_hash == compute_sha256(*shards)


def test_single_file_is_hashed_before_components_from_parts(tmp_path):
    file = save_single_file(save_pipeline(make_stable_diffusion, tmp_path), tmp_path / "whole.safetensors")
    assert load_model(ModelSpec(file, parts=str(tmp_path))).info.weights_hash == compute_sha256(file)
    tensors = {key: tensor for key, tensor in load_file(file).items() if "first_stage" not in key}
    save_file(tensors, file := str(tmp_path / "no-vae.safetensors"))
    expected = compute_sha256(file, *list_weight_files(tmp_path, "vae"))
    assert load_model(ModelSpec(file, parts=str(tmp_path))).info.weights_hash == expected


def test_lora_and_scale_change_hash_and_fingerprint(tmp_path):
    save_lora(save_pipeline(make_stable_diffusion, tmp_path), "peft", file := str(tmp_path / "lora.safetensors"))
    models = [load_model(ModelSpec(str(tmp_path), loras=loras)) for loras in [(), (Lora(file),), (Lora(file, 0.5),)]]
    assert len({model.info.weights_hash for model in models}) == len({model.fingerprint for model in models}) == 3
    chained = f"{models[0].info.weights_hash} {compute_sha256(file)} 0.5"
    assert models[2].info.weights_hash == hashlib.sha256(chained.encode()).hexdigest()


# The expected values were computed by release 0.1.0.
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prediction": "edm"}, "c0d107c0aa8c6988c8fa934e41980cf3787d4988999878d4c3e147514a51891c"),
        ({"prediction": "flow"}, "b0396d37372dd7d01d534ce66f45ce738d46dbb96779b91c9337fbf46de56503"),
        (
            {"prediction": "v", "sigma_range": (1, 20), "sigma_data": 1},
            "b60e6581308146a597580ddd62cb3fe2b4970580ffec93e6cce467f6004b203a",
        ),
        (
            {"prediction": "epsilon", "betas": [0.5], "sigma_range": (0.5, 2.0)},
            "c14a4132f409a0de3aa0766c1d5525ce4df900ba3c128d33076d1a39a16b624a",
        ),
    ],
    ids=["edm", "flow", "sigma_range", "betas"],
)
def test_own_network_hash_is_stable(options, expected):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([0.5]))
            self.register_buffer("offset", torch.tensor([2.0]))

        def forward(self, x, c_noise):
            return self.weight * x + self.offset

    assert OwnNetwork(Network(), size=2, **options).to_model().info.weights_hash == expected


def test_fingerprint_covers_all_network_code(tiny_model_directory, tmp_path, monkeypatch):
    package, model = hashing._PACKAGE_DIRECTORY, load_model(str(tiny_model_directory))
    paths = [path for name in ("families", "modules", "loader") for path in (package / name).rglob("*.py")]
    paths.append(package / "model.py")
    definitions = type(model.network), CastNetwork, pack_latents, load_model
    assert {Path(inspect.getfile(definition)) for definition in definitions} <= set(paths)

    copy = shutil.copytree(package, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(hashing, "_PACKAGE_DIRECTORY", copy)
    assert load_model(str(tiny_model_directory)).fingerprint == model.fingerprint
    fingerprints = {hashing.compute_fingerprint("", {}, torch.float32)}
    for path in paths:
        with (copy / path.relative_to(package)).open("a") as file:
            file.write("# Changed.\n")
        fingerprints.add(hashing.compute_fingerprint("", {}, torch.float32))
    assert len(fingerprints) == 1 + len(paths)
    assert load_model(str(tiny_model_directory)).fingerprint != model.fingerprint
