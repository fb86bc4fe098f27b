"""What FLUX.2 and Krea 2 add to loading: releases with equal keys, and text encoders in part."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sigmaserve_models.loader.detection import detect_settings
from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.lora.summary import describe_lora
from sigmaserve_models.loader.single_file import SingleFile
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_pipelines import make_flux2_dev, save_pipeline
from tests.loader.test_replacements import LLAMA_CPP_QWEN_RULES, save_split_files
from tests.support.loading import assert_weights_match, copy_configs, generate
from tests.support.lora_files import get_layouts, get_writer
from tests.support.original_layout import convert_denoiser, convert_text_encoder, rename_keys, save_gguf, save_tensors

REPOSITORIES = {"flux2_klein": "black-forest-labs/FLUX.2-klein-4B", "krea2": "krea/Krea-2-Raw"}


@pytest.fixture
def detect(get_saved_pipeline, hub, tmp_path):
    """A function that returns the detection for a denoiser in a file of the given name, with configs from the Hub."""

    def detect(family, name, **settings):
        hub.repositories[REPOSITORIES[family]], pipeline = get_saved_pipeline(family)
        spec = ModelSpec(save_tensors(convert_denoiser(pipeline.transformer), tmp_path / f"{name}.safetensors"))
        return detect_settings(replace(spec, **settings), locate_files(spec, download_weights=False))

    return detect


@pytest.fixture(scope="module")
def saved_dev(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dev") / "model"
    return directory, save_pipeline(make_flux2_dev, directory)


@pytest.mark.parametrize(
    ("family", "name", "settings", "method"),
    [
        ("flux2_klein", "flux-2-klein-4b", {}, "turbo"),
        ("flux2_klein", "flux-2-klein-9b-Q4_K_M", {}, "turbo"),
        ("flux2_klein", "flux2_klein_4b_fp8_e4m3fn", {}, "turbo"),
        ("flux2_klein", "flux-2-klein-base-4b-fp8", {}, "none"),
        ("flux2_klein", "flux-2-klein-base-4b", {"loras": (Lora("klein_turbo_8steps.safetensors"),)}, "turbo"),
        ("flux2_klein", "flux-2-klein-4b", {"loras": (Lora("Lightning_Farron.safetensors"),)}, "turbo"),
        ("flux2_klein", "portraitMix", {"distillation": "none"}, "none"),
        ("krea2", "raw", {}, "none"),
        ("krea2", "krea2_turbo_bf16", {}, "turbo"),
    ],
)
def test_release_of_a_file_is_detected_by_its_name(detect, family, name, settings, method):
    assert detect(family, name, **settings).distillation.method == method


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("flux2_klein", "flux-2-klein-4b-portrait", "set distillation to turbo"),
        ("krea2", "rawPhotoMix", "set distillation to turbo"),
        ("flux2_klein", "flux-2-klein-9b-kv-fp8", "klein KV, which is unsupported"),
    ],
)
def test_unknown_or_unsupported_release_is_rejected(detect, family, name, message):
    with pytest.raises(SetupError, match=message):
        detect(family, name)


def test_dev_loads_from_split_files_with_a_pruned_text_encoder(saved_dev, tmp_path):
    directory, pipeline = saved_dev
    tensors = convert_text_encoder(pipeline.text_encoder)
    pruned = {key: tensors[key] for key in tensors if not re.match(r"model\.(layers\.30|norm)|lm_head|vision", key)}
    assert len(pruned) < len(tensors)
    spec = replace(save_split_files(pipeline, tmp_path), parts=copy_configs(directory, tmp_path / "parts"))
    spec = replace(spec, text_encoders=(save_tensors(pruned, tmp_path / "pruned.safetensors"),))
    assert SingleFile(Path(spec.source)).architecture.name == "FLUX.2 dev"
    assert np.array_equal(generate(spec), generate(ModelSpec(str(directory))))


def test_mistral_in_gguf_has_its_query_and_key_rows_restored(saved_dev, tmp_path):
    directory, pipeline = saved_dev
    tensors = rename_keys(convert_text_encoder(pipeline.text_encoder), LLAMA_CPP_QWEN_RULES)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(("vision", "multi"))}
    for key in filter(re.compile(r"attn_[qk]\.").search, list(tensors)):
        tensors[key] = tensors[key][[0, 4, 1, 5, 2, 6, 3, 7]]
    assert_weights_match(ModelSpec(str(directory), text_encoders=(save_gguf(tensors, tmp_path / "a.gguf"),)), pipeline)


@pytest.mark.parametrize(("family", "other_family"), [("krea2", "z_image"), ("z_image", "krea2")])
def test_qwen3_and_qwen3_vl_of_equal_width_are_distinguished(get_saved_pipeline, tmp_path, family, other_family):
    tensors = convert_text_encoder(get_saved_pipeline(other_family)[1].text_encoder)
    file = save_tensors(tensors, tmp_path / "a.safetensors")
    with pytest.raises(SetupError, match="a Qwen3-VL encoder of width 16"):
        locate_files(ModelSpec(str(get_saved_pipeline(family)[0]), text_encoders=(file,)))


@pytest.mark.parametrize("layout", ["diffusers", "kohya"])
@pytest.mark.parametrize(("family", "expected"), [("flux2_klein", "FLUX.2"), ("krea2", "Krea 2")])
def test_family_of_a_lora_is_guessed(tmp_path, family, expected, layout):
    lora = get_writer(family).create(get_layouts(family)[layout], pattern=r"^(single_|transformer_)*blocks")
    assert describe_lora(Path(lora.save(tmp_path))).family == expected
