"""Reads a ControlNet for a loaded model.

The model's config gives every size that the two must share, and the tensors give the depth. So a single file needs no
config, and a ControlNet whose tensors match can neither change a shape nor fail in a step.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sigmaserve_models.families.components import Config
from sigmaserve_models.info import ControlInput
from sigmaserve_models.loader.architectures import Tensors, find_key
from sigmaserve_models.loader.key_conversion import convert_keys
from sigmaserve_models.loader.materialize import Storage, get_tensor_sizes, materialize_module
from sigmaserve_models.loader.placement import get_free_memory
from sigmaserve_models.loader.skeletons import LazyModule, create_skeleton
from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.model import Model, Placement
from sigmaserve_models.modules.controlnet import ControlNet, ControlNetError, FluxControlNet, UNetControlNet
from sigmaserve_models.utils.errors import SetupError, get_first_line

_ORIGINAL_PREFIX = "control_model."
_MAX_KEY_LENGTH = 100  # In error messages.
# The width of the text embeddings identifies the family that a ControlNet was trained for.
_TEXT_WEIGHT = r".*\.attn2\.to_k\.weight|(context_embedder|txt_in)\.weight"
_FAMILY_NAMES = {768: "Stable Diffusion 1", 1024: "Stable Diffusion 2", 2048: "SDXL", 4096: "FLUX.1 or SD3"}

_SHARED_FLUX_KEYS = (
    *("in_channels", "attention_head_dim", "num_attention_heads", "joint_attention_dim", "pooled_projection_dim"),
    "axes_dims_rope",
)
_SHARED_UNET_KEYS = (
    *("block_out_channels", "layers_per_block", "downsample_padding", "cross_attention_dim", "use_linear_projection"),
    *("addition_embed_type", "addition_time_embed_dim", "projection_class_embeddings_input_dim"),
)
# No tensor's shape shows these. They default to the UNet's, of which a ControlNet is a trained copy.
_INHERITED_UNET_KEYS = (
    *("attention_head_dim", "num_attention_heads", "norm_num_groups", "norm_eps", "act_fn", "flip_sin_to_cos"),
    *("freq_shift", "mid_block_scale_factor", "upcast_attention"),
)
_OWN_UNET_KEYS = ("controlnet_conditioning_channel_order", "global_pool_conditions", "num_trans_head")
_NUMERIC_KEYS = ("norm_eps", "freq_shift", "mid_block_scale_factor")  # The constructor does not validate them.


class _MismatchError(Exception):
    """Its message completes "the ControlNet NAME"."""


def load_controlnet(control: ControlInput, model: Model, device: torch.device, dtype: torch.dtype) -> ControlNet:
    """Return a ControlNet whose parameters are in host memory. The layers of its `encode` are on `device`."""
    denoiser: Any = model.network.denoiser
    path, denoiser_config = Path(control.path), denoiser.config
    is_unet = "block_out_channels" in denoiser_config
    module_class = UNetControlNet if is_unet else FluxControlNet

    def check_finite(key: str, tensor: Tensor, rounding_dtype: torch.dtype | None) -> Tensor:
        if not (tensor := tensor.to(rounding_dtype or tensor.dtype)).isfinite().all():
            raise _MismatchError(f"has a NaN or an infinity in {key}")
        return tensor

    def get_device(key: str) -> str:
        return str(device) if key.partition(".")[0] in module_class.encoder_names else "cpu"

    try:
        tensors = _read_tensors(path)
        _check_family(tensors, denoiser_config, is_unet=is_unet)
        if is_unet:
            lazy = _match_unet(tensors, _read_config(path, control.name), denoiser_config, model)
        else:
            lazy = _match_flux(tensors, denoiser_config, model)
        size, free = sum(get_tensor_sizes(lazy, Storage(dtype)).values()), get_free_memory(Placement()).host_bytes
        if size > free:
            raise _MismatchError(f"needs {size / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB is free")
        return module_class(materialize_module(lazy, Storage(dtype), get_device, check_finite), denoiser_config)
    except _MismatchError as error:
        raise ControlNetError(control.name, str(error)) from None
    except SetupError as error:
        cause = re.sub(rf"{re.escape(str(path))}(/.*?\.safetensors)?", "its file", get_first_line(error))
        raise ControlNetError(control.name, f"cannot be read: {cause}") from None


def _read_tensors(path: Path) -> Tensors:
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    tensors = {key: tensor for shard in paths for key, tensor in read_tensor_file(shard).tensors.items()}
    if "difference" in tensors:
        raise _MismatchError("holds the difference from a base model, which is unsupported; use its full weights")
    # The first ControlNets were published inside a whole Stable Diffusion checkpoint.
    prefixed = {key.removeprefix(_ORIGINAL_PREFIX): tensors[key] for key in tensors if key.startswith(_ORIGINAL_PREFIX)}
    return prefixed or tensors


def _read_config(path: Path, name: str) -> Config:
    if not path.is_dir():  # Shuffle is the only published ControlNet that pools, and its tensors do not show that.
        return {"global_pool_conditions": "shuffle" in name.rpartition("/")[2].lower()}
    try:
        config = dict(json.loads((path / "config.json").read_bytes()))
    except (ValueError, TypeError):
        raise _MismatchError("has a config.json that is not a JSON object") from None
    if key := next((key for key in _NUMERIC_KEYS if not isinstance(config.get(key, 0), int | float)), None):
        raise _MismatchError(f"has a {key} in config.json that is not a number")
    return config


def _check_family(tensors: Tensors, denoiser_config: Any, *, is_unet: bool) -> None:
    if not find_key(tensors, r"(controlnet_(down_|single_)?blocks\.0|zero_convs\.0\.0)\.weight"):
        raise _MismatchError("is not a ControlNet: it has no controlnet_down_blocks, zero_convs or controlnet_blocks")
    expected_width = denoiser_config.cross_attention_dim if is_unet else denoiser_config.joint_attention_dim
    if (key := find_key(tensors, _TEXT_WEIGHT)) and (width := tensors[key].shape[-1]) != expected_width:
        family = _FAMILY_NAMES.get(width, "another family")
        raise _MismatchError(f"is for {family}: its text width is {width}, and this model's is {expected_width}")
    if find_key(tensors, r"double_blocks\..*"):
        raise _MismatchError("has FLUX.1's original key names, which are unsupported; use its diffusers version")


def _match_unet(tensors: Tensors, file_config: Config, unet_config: Any, model: Model) -> LazyModule:
    config = {key: unet_config[key] for key in (*_SHARED_UNET_KEYS, *_INHERITED_UNET_KEYS)}
    config |= {key: file_config[key] for key in (*_INHERITED_UNET_KEYS, *_OWN_UNET_KEYS) if key in file_config}
    config |= {"in_channels": model.info.latent_channels, "down_block_types": unet_config.down_block_types}
    if find_key(tensors, r"input_blocks\..*"):
        # diffusers' converter omits SDXL's embedding of the size and the pooled text.
        added = {
            f"add_embedding.linear_{1 + int(match[1]) // 2}.{match[2]}": tensor
            for key, tensor in tensors.items()
            if (match := re.fullmatch(r"label_emb\.0\.([02])\.(\w+)", key))
        }
        tensors = {**convert_keys(tensors, create_skeleton("diffusers", "ControlNetModel", config)), **added}

    # Distilled ControlNets for SDXL have fewer transformer blocks than their UNet, or none.
    attentions = [f"down_blocks.{level}.attentions" for level in range(len(unet_config.block_out_channels))]
    depths = [_count_layers(tensors, f"{name}.0.transformer_blocks") for name in attentions]
    middle_depth = _count_layers(tensors, "mid_block.attentions.0.transformer_blocks")
    # Each level of the control map's encoder halves its size.
    hint_level_count = model.info.latent_stride.bit_length()
    hint_layers = ["conv_in", *(f"blocks.{2 * level + 1}" for level in range(hint_level_count - 1))]
    hint_widths = [_get_row_count(tensors, f"controlnet_cond_embedding.{name}.weight") for name in hint_layers]
    config |= {
        "down_block_types": ["CrossAttn" * bool(_count_layers(tensors, name)) + "DownBlock2D" for name in attentions],
        "transformer_layers_per_block": [*depths[:-1], depths[-1] or middle_depth],
        "conditioning_embedding_out_channels": hint_widths,
    }
    if "task_embedding" not in tensors:
        config["mid_block_type"] = "UNetMidBlock2D" + "CrossAttn" * bool(_count_layers(tensors, "mid_block.attentions"))
        return _match_tensors(tensors, "ControlNetModel", config)
    if config["addition_time_embed_dim"] is None:
        raise _MismatchError("is a Union ControlNet, which requires SDXL")
    config |= {
        "num_control_type": _get_row_count(tensors, "task_embedding"),
        "num_trans_layer": _count_layers(tensors, "transformer_layes"),
        **dict.fromkeys(("num_trans_channel", "num_proj_channel"), unet_config.block_out_channels[0]),
    }
    return _match_tensors(tensors, "ControlNetUnionModel", config)


def _match_flux(tensors: Tensors, transformer_config: Any, model: Model) -> LazyModule:
    has_modes, has_hint_block = "controlnet_mode_embedder.weight" in tensors, find_key(tensors, r"input_hint_block\..*")
    config = {key: transformer_config[key] for key in _SHARED_FLUX_KEYS} | {
        "num_layers": _count_layers(tensors, "transformer_blocks"),
        "num_single_layers": _count_layers(tensors, "single_transformer_blocks"),
        "guidance_embeds": bool(find_key(tensors, r"time_text_embed\.guidance_embedder\..*")),
        "num_mode": _get_row_count(tensors, "controlnet_mode_embedder.weight") if has_modes else None,
        "conditioning_embedding_channels": model.info.latent_channels if has_hint_block else None,
    }
    return _match_tensors(tensors, "FluxControlNetModel", config)


def _match_tensors(tensors: Tensors, class_name: str, config: Config) -> LazyModule:
    """A linear layer may be stored as a convolution, so dimensions of size 1 are ignored."""
    skeleton = create_skeleton("diffusers", class_name, config)
    shapes = {key: tuple(tensor.shape) for key, tensor in skeleton.state_dict().items()}
    for key, shape in shapes.items():
        _get_row_count(tensors, key)
        if [size for size in tensors[key].shape if size != 1] != [size for size in shape if size != 1]:
            actual = list(tensors[key].shape)
            raise _MismatchError(f"does not fit this model: {key} has shape {actual}, expected {list(shape)}")
    if key := next((key for key in tensors if key not in shapes and key.endswith((".weight", ".bias"))), ""):
        raise _MismatchError(f"does not fit this model: {key[:_MAX_KEY_LENGTH]!r} names no layer of a {class_name}")
    return LazyModule(skeleton, {key: tensors[key].reshape(shape) for key, shape in shapes.items()})


def _count_layers(tensors: Tensors, prefix: str) -> int:
    return len({key.removeprefix(f"{prefix}.").partition(".")[0] for key in tensors if key.startswith(f"{prefix}.")})


def _get_row_count(tensors: Tensors, key: str) -> int:
    """Raise if the tensor is missing."""
    if key not in tensors:
        raise _MismatchError(f"does not fit this model: it has no {key}")
    return tensors[key].shape[0]
