"""Which files are downloaded from the Hub, and which of those in the cache are used."""

import copy
import shutil

import pytest
import torch

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.load import fetch_model, load_model, plan_model
from sigmaserve_models.loader.skeletons import read_lazy_modules
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec
from testing.tiny_pipelines import make_unet
from tests.support.original_layout import convert_denoiser, save_tensors

REPO_ID = "someone/model"
SPEC = ModelSpec(REPO_ID)
TEXT_ENCODER, UNET, VAE = DEFAULT_FILES = [
    "text_encoder/model.safetensors",
    "unet/diffusion_pytorch_model.safetensors",
    "vae/diffusion_pytorch_model.safetensors",
]
# This VAE has force_upcast, so it may run in fp32 at any precision.
FP16_FILES = ["text_encoder/model.fp16.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", VAE]


@pytest.fixture(scope="module")
def repository(get_saved_pipeline, tmp_path_factory):
    """Stable Diffusion with default and fp16 variants."""
    source, pipeline = get_saved_pipeline("stable_diffusion")
    directory = shutil.copytree(source, tmp_path_factory.mktemp("repository") / "model")
    for name in ("text_encoder", "unet", "vae"):
        copy.deepcopy(getattr(pipeline, name)).half().save_pretrained(
            scratch := directory.parent / name, variant="fp16"
        )
        shutil.move(next(scratch.glob("*.safetensors")), directory / name)
    return directory


@pytest.fixture(autouse=True)
def publish_repository(hub, repository):
    hub.repositories[REPO_ID] = repository


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.float32, DEFAULT_FILES), (torch.float16, FP16_FILES), (torch.bfloat16, FP16_FILES)]
)
def test_only_the_variant_for_the_precision_is_downloaded(hub, dtype, expected):
    plan_model(SPEC, Placement("cpu", dtype))
    assert hub.get_downloaded_weights() == expected


def test_default_files_are_downloaded_if_there_is_no_fp16_variant(hub, get_saved_pipeline):
    hub.repositories[REPO_ID] = get_saved_pipeline("stable_diffusion")[0]
    fetch_model(SPEC, prefer_fp16=True)
    assert hub.get_downloaded_weights() == DEFAULT_FILES


@pytest.mark.parametrize("prefer_fp16", [False, True])
def test_downloaded_files_serve_any_precision_without_a_request(hub, repository, prefer_fp16):
    fetch_model(SPEC, prefer_fp16=prefer_fp16)
    request_count = hub.request_count
    hashes = {load_model(SPEC, Placement("cpu", dtype)).info.weights_hash for dtype in (torch.float32, torch.float16)}
    assert (len(hashes), hub.request_count) == (1, request_count)
    assert (load_model(str(repository)).info.weights_hash in hashes) != prefer_fp16


@pytest.mark.parametrize("has_new_revision", [False, True])
def test_resumed_download_keeps_the_variant_of_complete_components(hub, has_new_revision):
    locate_files(SPEC).weights["vae"].paths[0].unlink()
    hub.revision = "b" * 40 if has_new_revision else hub.revision
    hub.downloads.clear()
    paths = locate_files(SPEC, prefer_fp16=True).get_weight_paths()
    assert hub.get_downloaded_weights() == [VAE]
    assert sorted(f"{path.parent.name}/{path.name}" for path in paths) == DEFAULT_FILES


def test_sharded_fp16_variant_is_downloaded(hub, get_saved_pipeline, tmp_path):
    source, pipeline = get_saved_pipeline("stable_diffusion")
    hub.repositories[REPO_ID] = directory = shutil.copytree(source, tmp_path / "model")
    copy.deepcopy(pipeline.unet).half().save_pretrained(directory / "unet", variant="fp16", max_shard_size="200KB")
    fetch_model(SPEC, prefer_fp16=True)
    shards = [path for path in hub.get_downloaded_weights() if path.startswith("unet")]
    assert len(shards) > 1
    assert all("fp16" in path for path in shards)


def test_supplied_components_are_not_downloaded(hub, repository):
    fetch_model(ModelSpec(REPO_ID, vae=str(repository / VAE), text_encoders=(str(repository / TEXT_ENCODER),)))
    assert hub.get_downloaded_weights() == [UNET]


def test_skeletons_need_no_weights(hub, get_saved_pipeline):
    lazy_modules = read_lazy_modules(locate_files(SPEC, download_weights=False))
    assert (hub.get_downloaded_weights(), lazy_modules["unet"].tensors) == ([], {})
    assert (
        lazy_modules["unet"].skeleton.num_parameters()
        == get_saved_pipeline("stable_diffusion")[1].unet.num_parameters()
    )
    fetch_model(SPEC)
    assert locate_files(SPEC, download_weights=False).weights["unet"].paths


@pytest.mark.parametrize("owner", ["sd2-community", "stabilityai"])
def test_sd2_file_uses_the_mirror_unless_the_original_is_cached(hub, repository, tmp_path, owner):
    hub.repositories = {(repo_id := f"{owner}/stable-diffusion-2-1"): repository}
    if owner == "stabilityai":
        fetch_model(ModelSpec(repo_id))
    file = save_tensors(convert_denoiser(make_unet(cross_attention_dim=1024)), tmp_path / "model.safetensors")
    files = locate_files(ModelSpec(file))
    assert (files.config_origins["unet"], files.weights["unet"].origin) == (repo_id, file)
    assert (files.config_origins["vae"], files.weights["vae"].origin) == (repo_id, repo_id)
