"""Published diffusers configs and tokenizers, with narrow random weights."""

import json
import shutil

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from testing.tiny_pipelines import amplify_conditioning

_CLIP_L_WIDTH, _OPEN_CLIP_WIDTH, _TEXT_WIDTH = 16, 24, 48
_LAYERS = {"num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
_LANGUAGE_MODEL = _LAYERS | {"hidden_size": 16, "num_key_value_heads": 1}
_DEEP_LANGUAGE_MODEL = _LANGUAGE_MODEL | {"num_hidden_layers": 36, "head_dim": 8, "initializer_range": 0.2}
_ROPE_AXES = [4, 6, 6]


def _narrow_clip(config):
    width = _CLIP_L_WIDTH if config["hidden_size"] == 768 else _OPEN_CLIP_WIDTH
    return _LAYERS | {"hidden_size": width, "projection_dim": width}


def _narrow_unet(config):
    """The depth stays, since the original key layout numbers all blocks consecutively."""
    text_widths = {768: _CLIP_L_WIDTH, 1024: _OPEN_CLIP_WIDTH, 2048: _CLIP_L_WIDTH + _OPEN_CLIP_WIDTH}
    changes = {
        "block_out_channels": [width // 20 for width in config["block_out_channels"]],
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": text_widths[config["cross_attention_dim"]],
    }
    if config.get("addition_embed_type"):
        changes |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 6 * 8 + _OPEN_CLIP_WIDTH}
        changes["transformer_layers_per_block"] = [1, 1, 2]
    return changes


def _narrow_qwen_vl(config):
    text = _LANGUAGE_MODEL | {"rope_scaling": config["rope_scaling"] | {"mrope_section": [1, 1, 2]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    text_config = config["text_config"] | text | {"layer_types": config["text_config"]["layer_types"][:3]}
    return text | {"text_config": text_config, "vision_config": config["vision_config"] | vision}


def _narrow_qwen3_vl(config):
    rope = config["text_config"]["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    text_config = config["text_config"] | _DEEP_LANGUAGE_MODEL | {"rope_parameters": rope}
    return {"text_config": text_config, "vision_config": config["vision_config"] | vision}


def _narrow_safety_checker(config):
    sizes = _LAYERS | {"hidden_size": 16}
    return {key: config[key] | sizes for key in ("vision_config", "vision_config_dict")}


_JOINT_ATTENTION = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
# By class, a function from the published config to the values that replace its sizes.
_NARROWING = {
    "CLIPTextModel": _narrow_clip,
    "CLIPTextModelWithProjection": _narrow_clip,
    "T5EncoderModel": lambda _: {"d_model": _TEXT_WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "Qwen2_5_VLForConditionalGeneration": _narrow_qwen_vl,
    "Qwen3Model": lambda _: _LANGUAGE_MODEL | {"head_dim": 8},
    # These two keep their depth, since the denoiser reads hidden states by layer index.
    "Qwen3ForCausalLM": lambda _: _DEEP_LANGUAGE_MODEL,
    "Qwen3VLModel": _narrow_qwen3_vl,
    "AutoencoderKLFlux2": lambda _: {"block_out_channels": [8, 16, 16, 16], "norm_num_groups": 4},
    "Flux2Transformer2DModel": lambda _: (
        _JOINT_ATTENTION | {"num_single_layers": 2, "joint_attention_dim": 3 * 16, "axes_dims_rope": [4] * 4}
    ),
    "Krea2Transformer2DModel": lambda _: (
        _JOINT_ATTENTION
        | {"num_key_value_heads": 1, "intermediate_size": 32, "axes_dims_rope": _ROPE_AXES, "text_hidden_dim": 16}
        | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 32}
    ),
    "StableDiffusionSafetyChecker": _narrow_safety_checker,
    "AutoencoderKL": lambda _: {"block_out_channels": [8, 16, 16, 16], "norm_num_groups": 4},
    "AutoencoderKLQwenImage": lambda _: {"base_dim": 4},
    "UNet2DConditionModel": _narrow_unet,
    "SD3Transformer2DModel": lambda _: (
        _JOINT_ATTENTION
        | {
            "caption_projection_dim": 32,
            "joint_attention_dim": _TEXT_WIDTH,
            "pooled_projection_dim": _CLIP_L_WIDTH + _OPEN_CLIP_WIDTH,
        }
    ),
    "FluxTransformer2DModel": lambda _: (
        _JOINT_ATTENTION
        | {
            "num_single_layers": 2,
            "joint_attention_dim": _TEXT_WIDTH,
            "pooled_projection_dim": _CLIP_L_WIDTH,
            "axes_dims_rope": _ROPE_AXES,
        }
    ),
    "QwenImageTransformer2DModel": lambda _: (
        _JOINT_ATTENTION | {"joint_attention_dim": 16, "axes_dims_rope": _ROPE_AXES}
    ),
    "ZImageTransformer2DModel": lambda _: (
        {"dim": 32, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2} | {"cap_feat_dim": 16, "axes_dims": _ROPE_AXES}
    ),
}


def _create_module(library, class_name, config_directory):
    if library == "diffusers":
        module_class = getattr(diffusers, class_name)
        return module_class.from_config(module_class.load_config(config_directory))
    module_class = getattr(transformers, class_name) if library == "transformers" else StableDiffusionSafetyChecker
    return module_class(module_class.config_class.from_pretrained(config_directory))


def _adjust_weights(name, module):
    """Give random weights the properties of the published ones that loading or the comparison depends on."""
    if name in ("unet", "transformer"):
        amplify_conditioning(module)
    for key, weight in module.named_parameters():
        if key.endswith(("pad_token", "scale_shift_table")):  # They are uninitialized, or zero.
            weight.data.normal_()
        if key == "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias":  # It identifies SD 2's v models.
            weight.data.normal_(std=0.2)
        if (name, key) == ("text_encoder", "text_projection.weight"):  # SD 3 does not project CLIP-L's output.
            torch.nn.init.eye_(weight)


def save_narrow_checkpoint(config_directory, directory):
    """Copy a config set, changing only the sizes in its configs, and add random weights."""
    torch.manual_seed(0)
    shutil.copytree(config_directory, directory, ignore=shutil.ignore_patterns("*.index.*"))
    for name, value in json.loads((directory / "model_index.json").read_text()).items():
        if isinstance(value, list) and value[1] in _NARROWING:
            path = directory / name / "config.json"
            config = json.loads(path.read_text())
            path.write_text(text := json.dumps(config | _NARROWING[value[1]](config)))
            module = _create_module(*value, path.parent)
            _adjust_weights(name, module)
            module.save_pretrained(path.parent)
            path.write_text(text)  # `save_pretrained` has added today's defaults.
    return directory
