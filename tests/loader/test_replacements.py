"""A replacement VAE, and ComfyUI's split files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from sigmaserve_models.loader.files import locate_files
from sigmaserve_models.loader.load import fetch_model, load_model
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.engines import get_max_rmse
from testing.tiny_pipelines import make_clip, make_sdxl, make_vae, save_pipeline
from tests.support.loading import assert_weights_match, copy_configs, generate, read_weights
from tests.support.original_layout import (
    convert_denoiser,
    convert_text_encoder,
    convert_vae,
    rename_keys,
    save_gguf,
    save_single_file,
    save_tensors,
)

LLAMA_CPP_T5_RULES = {
    "^shared": "token_embd",
    "^encoder.final_layer_norm": "enc.output_norm",
    "^encoder.block": "enc.blk",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.SelfAttention.": "attn_",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi(_1)?": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
}
LLAMA_CPP_QWEN_RULES = {
    "^model.embed_tokens": "token_embd",
    "^model.norm": "output_norm",
    "^lm_head": "output",
    "^model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.([qkv])(_proj)?": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
}


def save_split_files(pipeline, directory):
    """Return the spec of a pipeline in split files, with its text encoders in reverse order."""
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    names = sorted((name for name in pipeline.components if name.startswith("text_encoder")), reverse=True)
    encoders = [convert_text_encoder(getattr(pipeline, name)) for name in names]
    encoders[-1].pop("text_projection.weight", None)  # clip_l.safetensors has none.
    return ModelSpec(
        save_tensors(convert_denoiser(denoiser), directory / "model.safetensors"),
        vae=save_tensors(convert_vae(pipeline.vae), directory / "ae.safetensors"),
        text_encoders=tuple(save_tensors(state, directory / f"{i}.safetensors") for i, state in enumerate(encoders)),
    )


@pytest.mark.parametrize(
    "family", ["stable_diffusion", "sdxl", "sd3", "flux", "qwen_image", "z_image", "flux2_klein", "krea2"]
)
def test_split_files_match_directory(get_saved_pipeline, tmp_path, family):
    directory, pipeline = get_saved_pipeline(family)
    spec = replace(save_split_files(pipeline, tmp_path), parts=copy_configs(directory, tmp_path / "parts"))
    assert_weights_match(spec, pipeline)
    reordered = replace(spec, text_encoders=spec.text_encoders[::-1])
    assert locate_files(reordered).get_weight_paths() == locate_files(spec).get_weight_paths()
    if family == "sd3":
        assert np.array_equal(generate(spec), generate(ModelSpec(str(directory))))


@pytest.mark.parametrize(
    ("family", "component", "rules"),
    [
        ("flux", "text_encoder_2", LLAMA_CPP_T5_RULES),
        ("qwen_image", "text_encoder", LLAMA_CPP_QWEN_RULES),
        ("z_image", "text_encoder", LLAMA_CPP_QWEN_RULES),
    ],
)
def test_gguf_text_encoder_replaces_that_of_a_directory(get_saved_pipeline, tmp_path, family, component, rules):
    directory, pipeline = get_saved_pipeline(family)
    tensors = rename_keys(convert_text_encoder(getattr(pipeline, component)), rules)
    file = save_gguf({key: tensor for key, tensor in tensors.items() if "visual" not in key}, tmp_path / "a.gguf")
    spec = ModelSpec(str(directory), text_encoders=(file,))
    assert locate_files(spec).weights[component].origin == file
    assert_weights_match(spec, pipeline)


def test_gated_t5_in_gguf_has_its_projections_in_order(get_saved_pipeline, tmp_path):
    directory, _ = get_saved_pipeline("flux")
    sizes = {"vocab_size": 30, "d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    encoder = transformers.T5EncoderModel(config := transformers.T5Config(**sizes, feed_forward_proj="gated-gelu"))
    config.save_pretrained(shutil.copytree(directory, tmp_path / "model") / "text_encoder_2")
    file = save_gguf(rename_keys(convert_text_encoder(encoder), LLAMA_CPP_T5_RULES), tmp_path / "t5.gguf")
    weights = read_weights(ModelSpec(str(tmp_path / "model"), text_encoders=(file,)), "text_encoder_2")
    torch.testing.assert_close(weights, {key: value.data for key, value in encoder.named_parameters()}, rtol=0, atol=0)


def test_sd3_ignores_projection_in_clip_l_file(get_saved_pipeline, tmp_path):
    """Fine-tunes of CLIP-L keep OpenAI's projection, which Stable Diffusion 3 was trained without."""
    directory, pipeline = get_saved_pipeline("sd3")
    tensors = convert_text_encoder(pipeline.text_encoder) | {"text_projection.weight": torch.ones(16, 16)}
    spec = ModelSpec(str(directory), text_encoders=(save_tensors(tensors, tmp_path / "clip_l.safetensors"),))
    assert np.array_equal(generate(spec), generate(ModelSpec(str(directory))))


def test_text_encoder_file_replaces_that_of_a_whole_model(get_saved_pipeline, tmp_path):
    directory, pipeline = get_saved_pipeline("stable_diffusion")
    encoder = make_clip()
    file = save_tensors(convert_text_encoder(encoder), tmp_path / "clip.safetensors")
    spec = ModelSpec(save_single_file(pipeline, tmp_path / "a.safetensors"), str(directory), text_encoders=(file,))
    torch.testing.assert_close(read_weights(spec, "text_encoder"), dict(encoder.state_dict()), rtol=0, atol=0)


@pytest.fixture(scope="module")
def other_vae(get_saved_pipeline, tmp_path_factory):
    """A VAE for the tiny SDXL, its directory, and the pixels of that model with this VAE."""
    root = tmp_path_factory.mktemp("other_vae")
    torch.manual_seed(1)
    vae = make_vae(force_upcast=False)
    vae.save_pretrained(root / "vae")
    vae.save_pretrained(shutil.copytree(get_saved_pipeline("sdxl")[0], root / "model") / "vae")
    return vae, root, generate(ModelSpec(str(root / "model")))


@pytest.mark.parametrize("form", ["original", "diffusers", "whole-model", "directory", "pipeline", "hub"])
def test_replacement_vae_is_used(get_saved_pipeline, other_vae, hub, tmp_path, form):
    (directory, pipeline), (vae, root, expected) = get_saved_pipeline("sdxl"), other_vae
    hub.repositories["someone/vae"] = root / "vae"
    baked = {f"first_stage_model.{key}": tensor for key, tensor in convert_vae(vae).items()}
    files = {"original": convert_vae(vae), "diffusers": vae.state_dict(), "whole-model": baked}
    sources = {"directory": str(root / "vae"), "pipeline": str(root / "model"), "hub": "someone/vae"}
    source = sources.get(form) or save_tensors(files[form], tmp_path / "vae.safetensors")
    spec = ModelSpec(save_single_file(pipeline, tmp_path / "model.safetensors"), str(directory), vae=source)
    assert np.array_equal(generate(spec), expected)
    assert locate_files(spec).configs["vae"]["force_upcast"] == (form in files)


def test_replacement_vae_changes_pixels_and_weights_hash(get_saved_pipeline, other_vae):
    spec = ModelSpec(str(get_saved_pipeline("sdxl")[0]))
    assert get_max_rmse(generate(spec), other_vae[2]) > 2
    assert (
        load_model(replace(spec, vae=str(other_vae[1] / "vae"))).info.weights_hash != load_model(spec).info.weights_hash
    )


def test_replacement_vae_keeps_the_latent_normalization_of_the_model(other_vae, tmp_path):
    normalization = {"latents_mean": [1, 2, 3, 4], "latents_std": [4, 3, 2, 1], "scaling_factor": 0.5}
    save_pipeline(lambda: make_sdxl(**normalization), tmp_path)
    config = locate_files(ModelSpec(str(tmp_path), vae=str(other_vae[1] / "vae"))).configs["vae"]
    assert config.items() >= (normalization | {"force_upcast": False}).items()


def test_baked_vae_does_not_inherit_fp16_support_from_inferred_configs(get_saved_pipeline, other_vae, hub, tmp_path):
    hub.repositories["stabilityai/stable-diffusion-xl-base-1.0"] = other_vae[1] / "model"
    spec = ModelSpec(save_single_file(get_saved_pipeline("sdxl")[1], tmp_path / "model.safetensors"))
    assert locate_files(spec).configs["vae"]["force_upcast"]
    assert not locate_files(replace(spec, parts=str(other_vae[1] / "model"))).configs["vae"]["force_upcast"]


def test_vae_with_only_pickled_weights_can_be_replaced(get_saved_pipeline, tmp_path):
    directory, pipeline = get_saved_pipeline("dit")
    shutil.rmtree(shutil.copytree(directory, tmp_path / "dit") / "vae")
    pipeline.vae.save_pretrained(tmp_path / "dit/vae", safe_serialization=False)
    with pytest.raises(SetupError, match=r"Set `vae` in --settings .* stabilityai/sd-vae-ft-ema"):
        fetch_model(ModelSpec(str(tmp_path / "dit")))
    assert_weights_match(ModelSpec(str(tmp_path / "dit"), vae=str(directory / "vae")), pipeline)


@pytest.mark.parametrize("changes", [{"scaling_factor": 0.18215}, {"latent_channels": 16}, {"_class_name": "VQModel"}])
def test_vae_of_another_model_is_rejected(get_saved_pipeline, other_vae, tmp_path, changes):
    path = shutil.copytree(other_vae[1] / "vae", tmp_path / "vae") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    ((key, value),) = changes.items()
    with pytest.raises(SetupError, match=f"is for another model: it has {key}={value}, expected"):
        fetch_model(ModelSpec(str(get_saved_pipeline("sdxl")[0]), vae=str(path.parent)))


@pytest.mark.parametrize(
    ("family", "vae", "text_encoders", "message"),
    [
        ("flux", "clip", [], "is not a VAE .*CLIP encoder of width 16"),
        ("flux", "missing", [], "missing.safetensors does not exist"),
        ("qwen_image", "vae", [], "lacks some vae weights"),
        ("latent_unet", "vae", [], "requires a model with a VAE"),
        ("flux", None, ["vae"], "not a text encoder .VAE"),
        ("flux", None, ["clip", "clip"], "both a CLIP encoder of width 16"),
        ("flux", None, ["clip_g"], "width 24; the model takes a CLIP encoder of width 16 and a T5 encoder of width 24"),
        ("dit", None, ["clip"], "the model takes no text encoder"),
        ("flux", None, ["directory"], "which is not a .safetensors or .gguf file"),
    ],
)
def test_invalid_replacement_raises_one_line_error(get_saved_pipeline, tmp_path, family, vae, text_encoders, message):
    directory, _ = get_saved_pipeline("sdxl")
    paths = {
        "vae": directory / "vae/diffusion_pytorch_model.safetensors",
        "clip": directory / "text_encoder/model.safetensors",
        "clip_g": directory / "text_encoder_2/model.safetensors",
        "directory": directory / "text_encoder",
        "missing": tmp_path / "missing.safetensors",
    }
    fields = {"vae": vae and str(paths[vae]), "text_encoders": tuple(str(paths[name]) for name in text_encoders)}
    with pytest.raises(SetupError, match=message) as caught:
        load_model(ModelSpec(str(get_saved_pipeline(family)[0]), **fields))
    assert "\n" not in str(caught.value)
