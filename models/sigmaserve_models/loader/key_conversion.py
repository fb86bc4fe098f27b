"""Renaming stored tensors to a module's own names. No tensor is read."""

import bisect
import itertools
import re
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from sigmaserve_models.loader.architectures import Tensors, find_key
from sigmaserve_models.loader.vision_tower import convert_vision_tower

# By class: a pattern for keys that only the original layout has, and diffusers' converter. Qwen-Image needs none.
_CONVERTERS = {
    "UNet2DConditionModel": (r"input_blocks\..*", "convert_ldm_unet_checkpoint"),
    "ControlNetModel": (r"input_blocks\..*", "convert_controlnet_checkpoint"),
    "SD3Transformer2DModel": (r"joint_blocks\..*", "convert_sd3_transformer_checkpoint_to_diffusers"),
    "FluxTransformer2DModel": (r"double_blocks\..*", "convert_flux_transformer_checkpoint_to_diffusers"),
    "Flux2Transformer2DModel": (r"double_blocks\..*", "convert_flux2_transformer_checkpoint_to_diffusers"),
    "Krea2Transformer2DModel": (r"txtfusion\..*", "convert_krea2_transformer_checkpoint_to_diffusers"),
    "ZImageTransformer2DModel": (r"x_embedder\..*", "convert_z_image_transformer_checkpoint_to_diffusers"),
    "QwenImage21Transformer2DModel": (r".*\.gate_up\..*", "convert_qwen_image21_transformer_checkpoint_to_diffusers"),
    "AutoencoderKL": (r"decoder\.mid\..*", "convert_ldm_vae_checkpoint"),
    "AutoencoderKLFlux2": (r"decoder\.mid\..*", "convert_ldm_vae_checkpoint"),
    "AutoencoderKLQwenImage": (r"decoder\.middle\..*", "convert_wan_vae_to_diffusers"),
}
# ComfyUI stores Qwen-Image-2.1's VAE in the layout of Wan 2.2, for which diffusers has no converter.
_WAN_22_VAE_RULES = {
    r"^conv1": "quant_conv",
    r"^conv2": "post_quant_conv",
    r"coder\.conv1": "coder.conv_in",
    r"head\.0": "norm_out",
    r"head\.2": "conv_out",
    r"middle\.1": "mid_block.attentions.0",
    r"middle\.([02])": lambda match: f"mid_block.resnets.{int(match[1]) // 2}",
    r"(down|up)samples\.(\d+)\.\w+\.\d+\.(?=resample|time_conv)": r"\1_blocks.\2.\1sampler.",
    r"(down|up)samples\.(\d+)\.\w+": r"\1_blocks.\2.resnets",
    r"residual\.([0236])": lambda match: {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}[match[1]],
    r"shortcut": "conv_shortcut",
}
# FLUX's converter requires this row count of `linear1`, at any model width: q, k, v and an MLP of four times the width.
_FLUX_LINEAR1_ROWS = 7 * 3072
# By `model_type`.
_GGUF_ARCHITECTURES = {
    "t5": "T5ENCODER",
    "qwen2_5_vl": "QWEN2VL",
    "qwen3": "QWEN3",
    "qwen3_vl": "QWEN3VL",
    "mistral3": "LLAMA",
}
# Where a multimodal model keeps its language model depends on its class and on the tool that saved it.
_LANGUAGE_MODEL_PREFIX = re.compile(r"^(model\.|language_model\.)+(?=layers\.|embed_tokens\.|norm\.)")


def convert_keys(tensors: Tensors, skeleton: Any) -> Tensors:
    """Return `tensors` under the names of `skeleton`. A key that an original layout lacks may raise KeyError."""
    if not isinstance(skeleton, resolve_name("diffusers:ModelMixin")):  # Deferred: the import takes seconds.
        return _convert_transformers_keys(tensors, skeleton)
    class_name = type(skeleton).__name__
    if class_name == "AutoencoderKLQwenImage21" and find_key(tensors, r"decoder\.middle\..*"):
        return {_rename_key(key, _WAN_22_VAE_RULES): tensor for key, tensor in tensors.items()}
    if class_name not in _CONVERTERS or not find_key(tensors, _CONVERTERS[class_name][0]):
        # Old checkpoints name the projections of attention blocks query, key, value and proj_attn.
        return dict(skeleton._fix_state_dict_keys_on_load(dict(tensors)))
    if class_name == "UNet2DConditionModel":  # Its converter ignores keys without the prefix.
        tensors = {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    elif class_name == "FluxTransformer2DModel":  # ComfyUI saves the query and key norms as `weight`.
        tensors = {re.sub(r"(?<=_norm\.)weight$", "scale", key): tensor for key, tensor in tensors.items()}
    converter = partial(_import_converter(_CONVERTERS[class_name][1]), config=skeleton.config)
    if class_name == "AutoencoderKLFlux2":  # It has a batch norm, and each half holds its own 1×1 convolution.
        tensors = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", key): tensors[key] for key in tensors}
        return {**_run_converter(converter, tensors), **{key: tensors[key] for key in tensors if key.startswith("bn.")}}
    if class_name == "Krea2Transformer2DModel":
        # Some fp8 copies have two more matrices, which no implementation reads. The modulation tables are flat.
        used = {key: tensors[key] for key in tensors if key not in ("last.up.weight", "last.down.weight")}
        return {
            key: tensor.reshape((-1, skeleton.hidden_size)) if key.endswith("scale_shift_table") else tensor
            for key, tensor in _run_converter(converter, used).items()
        }
    return _run_converter(converter, tensors)


def _rename_key(key: str, rules: dict[str, Any]) -> str:
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key


def _import_converter(name: str) -> Any:
    """The import takes seconds, so it waits until a module is built."""
    return resolve_name(f"diffusers.loaders.single_file_utils:{name}")


def _run_converter(converter: Callable[[dict[str, Tensor]], dict[str, Tensor]], tensors: Tensors) -> Tensors:
    """Apply one of diffusers' converters, which only rename tensors and select their rows.

    It runs on stand-ins of shape [rows, 1, ...] that hold a unique index for each row in `tensors`, so each result
    identifies its source and its rows. A stand-in is stretched by repeating rows.
    """
    keys = [key for key, tensor in tensors.items() if tensor.shape and tensor.shape[0]]
    starts = [0, *itertools.accumulate(tensors[key].shape[0] for key in keys)]
    stand_ins = {}
    for key, start in zip(keys, starts, strict=False):
        row_count, *other_sizes = tensors[key].shape
        stretched_count = _FLUX_LINEAR1_ROWS if re.match(r"single_blocks\.\d+\.linear1\.", key) else row_count
        indices = start + torch.arange(stretched_count) * row_count // stretched_count
        stand_ins[key] = indices.view(stretched_count, *[1] * len(other_sizes))
    converted = {}
    for name, stand_in in converter(stand_ins).items():
        # A converter returns None for some missing keys, and no rows for a split of too small a tensor.
        if stand_in is not None and len(indices := stand_in.flatten().unique_consecutive()):
            source_index = bisect.bisect_right(starts, int(indices[0])) - 1
            source, rows = tensors[keys[source_index]], indices - starts[source_index]
            converted[name] = source if torch.equal(rows, torch.arange(source.shape[0])) else source.select_rows(rows)
    return converted


def _convert_transformers_keys(tensors: Tensors, skeleton: Any) -> Tensors:
    """Apply the renamings of `from_pretrained`, after those of other tools' layouts."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    if skeleton.config.model_type == "clip_text_model":
        tensors = _convert_clip(tensors, skeleton)
    elif "token_embd.weight" in tensors:
        tensors = {**_convert_llama_cpp(tensors, skeleton), **convert_vision_tower(tensors, skeleton)}
    elif skeleton.config.model_type in ("mistral3", "qwen3_vl"):
        path = next(name for name, _ in skeleton.named_modules() if name.endswith("language_model"))
        tensors = {_LANGUAGE_MODEL_PREFIX.sub(f"{path}.", key): tensor for key, tensor in tensors.items()}
    renamings = [entry for entry in get_model_conversion_mapping(skeleton) if isinstance(entry, WeightRenaming)]
    state_dict, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    return {
        key if key in state_dict else rename_source_key(key, renamings, [], prefix, state_dict)[0]: tensor
        for key, tensor in tensors.items()
    }


def _convert_clip(tensors: Tensors, skeleton: Any) -> Tensors:
    """Return the keys with `text_model.`, which some Stable Diffusion 1 files omit."""
    projection = {key: tensor for key, tensor in tensors.items() if key == "text_projection.weight"}
    if "text_projection" in tensors:  # OpenCLIP multiplies from the right.
        projection["text_projection.weight"] = tensors["text_projection"].transpose()
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("text_projection")}
    if "positional_embedding" in tensors:
        converter = _import_converter("convert_open_clip_checkpoint")
        tensors = _run_converter(partial(converter, skeleton, prefix=""), tensors)
    return projection | {"text_model." + key.removeprefix("text_model."): tensor for key, tensor in tensors.items()}


def _convert_llama_cpp(tensors: Tensors, skeleton: Any) -> Tensors:
    import gguf

    config = skeleton.config
    architecture = gguf.MODEL_ARCH[_GGUF_ARCHITECTURES[config.model_type]]
    name_map = gguf.get_tensor_name_map(architecture, config.get_text_config().num_hidden_layers)
    converted = {}
    for name in skeleton.state_dict():
        # The map has a language model's names as in a causal model without a vision tower.
        causal_name = name if config.model_type == "t5" else "model." + _LANGUAGE_MODEL_PREFIX.sub("", name)
        if (key := name_map.get_name(causal_name, try_suffixes=(".weight", ".bias"))) and key in tensors:
            converted[name] = tensors[key]
            if architecture == gguf.MODEL_ARCH.LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp interleaves the two halves of each head.
                rows = torch.arange(tensors[key].shape[0]).view(-1, config.get_text_config().head_dim // 2, 2)
                converted[name] = tensors[key].select_rows(rows.transpose(1, 2).flatten())
    return converted
