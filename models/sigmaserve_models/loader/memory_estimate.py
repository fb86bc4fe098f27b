"""Upper estimates of the memory that a model needs beside its weights, from its skeletons' configs."""

import math
from typing import Any

from sigmaserve_models.families.base import PROMPT_CACHE_SIZE
from sigmaserve_models.sampling.step import HISTORY_LENGTH

# Each peak is a multiple of one tensor's size, with a margin for workspaces and fragmentation.
_DENOISER_TENSORS = 24  # Of one row's hidden states.
# FLUX.2's single blocks project to nine times their width at once. Krea 2 has narrow keys and values.
_DENOISER_TENSORS_BY_CLASS = {
    "Flux2Transformer2DModel": 32,
    "Krea2Transformer2DModel": 20,
    "QwenImage21Transformer2DModel": 28,  # Each block copies its part of a reference's KV cache.
}
_ENCODER_TENSORS = 24  # Of the hidden states, beside those that are returned for each layer.
_VISION_TENSORS = 32  # Of a reference's states in the vision tower. Its tokens in the language model are no larger.
_ATTENTION_TENSORS = 4  # Of an encoder's attention scores, in fp32.
_POSITION_TENSORS = 4  # Of T5's relative positions, in int64.
_VAE_TENSORS = 3.75  # Of the widest activation at full resolution, with fused blocks.
_VIDEO_VAE_TENSORS = 14.0  # Its causal convolutions pad one frame to three.
_RGBA_VAE_TENSORS = 11.5  # Qwen-Image-2.1's, of which the simulated device measures 10.7.
# On a CPU, each compiled shape holds a copy of the weights. So a large network is compiled only for one row at its
# native resolution and, with slower dynamic shapes, for all other sizes. A huge network has only the latter.
LARGE_NETWORK_BYTES = 2**28
MAX_STATIC_COMPILE_BYTES = 2**32
_WINOGRAD_BYTES = 13 * 10**8  # What a large UNet's transformed kernels add, measured on SD 1.5.
COMPILED_VAE_BYTES = 15 * 10**8
_MIN_COMPILED_VAE_PARAMETERS = 2**24  # A smaller VAE takes longer to compile than that saves.

_MAX_TEXT_TOKENS = 512
_MAX_VISION_AREA = 1024**2
# The native side in latents, for the denoisers whose config lacks it.
SAMPLE_SIZES = {
    "FluxTransformer2DModel": 128,
    "Flux2Transformer2DModel": 128,
    "Krea2Transformer2DModel": 128,
    "QwenImageTransformer2DModel": 166,
    "QwenImage21Transformer2DModel": 128,  # Each of its 64×64 latents is counted as a 2×2 patch.
    "ZImageTransformer2DModel": 128,
}
_TEXT_WIDTH_KEYS = ("cross_attention_dim", "joint_attention_dim", "cap_feat_dim", "context_in_dim")
# The engine has two slots for each batch row, and overflow slots: 128 MiB of them, but between 8 and 64.
_OVERFLOW_BYTES, _MIN_OVERFLOW_SLOTS, _MAX_OVERFLOW_SLOTS = 2**27, 8, 64


def get_native_area(denoiser: Any) -> int:
    """Return the native resolution's area, in latents or pixels."""
    size = SAMPLE_SIZES.get(type(denoiser).__name__) or denoiser.config.get("sample_size") or 1
    return size**2 if isinstance(size, int) else math.prod(size)


def estimate_row_bytes(denoiser: Any, itemsize: int) -> int:
    """Return the memory of one batch row at the native resolution: its activations and its two slots."""
    config, area = denoiser.config, get_native_area(denoiser)
    if "block_out_channels" in config:
        element_count = area * config.block_out_channels[0]
    else:  # Patches are 2×2 latents. FLUX.1 packs them itself, and declares a size of 1.
        patch_count = area // max(2, config.get("patch_size", 2)) ** 2
        width = config.get("dim") or config.num_attention_heads * config.attention_head_dim
        element_count = (patch_count + _MAX_TEXT_TOKENS * bool(_get_text_width(denoiser))) * width
    tensor_count = _DENOISER_TENSORS_BY_CLASS.get(type(denoiser).__name__, _DENOISER_TENSORS)
    return int(tensor_count * element_count * itemsize + 2 * _get_slot_bytes(denoiser, itemsize))


def estimate_cache_bytes(denoiser: Any, itemsize: int) -> int:
    """Return the memory of the overflow slots and of the cached prompt embeddings."""
    slot_bytes = _get_slot_bytes(denoiser, itemsize)
    overflow_count = min(max(_OVERFLOW_BYTES // slot_bytes, _MIN_OVERFLOW_SLOTS), _MAX_OVERFLOW_SLOTS)
    return (1 + overflow_count) * slot_bytes + PROMPT_CACHE_SIZE * _get_embedding_bytes(denoiser, itemsize)


def estimate_prefill_bytes(denoiser: Any, itemsize: int) -> int:
    """Return the KV cache of one reference of the native size, or 0 if the denoiser has none."""
    if not denoiser.config.get("causal_condition"):
        return 0
    return int(get_native_area(denoiser) // 4 * denoiser.config.num_layers * 2 * denoiser.inner_dim * itemsize)


def estimate_encoder_bytes(encoder: Any, itemsize: int, *, has_vision_tower: bool) -> int:
    """Return the activations of a text encoder for the longest prompt and, with a vision tower, one reference."""
    config = encoder.config.get_text_config()
    state_bytes = (_ENCODER_TENSORS + config.num_hidden_layers) * _MAX_TEXT_TOKENS * config.hidden_size * itemsize
    if has_vision_tower:
        vision = encoder.config.vision_config
        state_bytes += _VISION_TENSORS * _MAX_VISION_AREA // vision.patch_size**2 * vision.hidden_size * itemsize
    pair_bytes = _ATTENTION_TENSORS * config.num_attention_heads * 4 + _POSITION_TENSORS * 8
    return int(state_bytes + pair_bytes * _MAX_TEXT_TOKENS**2)


def estimate_cpu_compilation_bytes(denoiser: Any, weight_bytes: int) -> int:
    """Return what the CPU runner holds for a large denoiser beside one copy of its `weight_bytes`."""
    if weight_bytes <= LARGE_NETWORK_BYTES:
        return 0
    second_copy_bytes = weight_bytes if weight_bytes <= MAX_STATIC_COMPILE_BYTES else 0
    return second_copy_bytes + _WINOGRAD_BYTES * ("block_out_channels" in denoiser.config)


def is_vae_compiled_on_cpu(vae: Any) -> bool:
    """Return whether the CPU runner may compile `vae`, which then holds up to `COMPILED_VAE_BYTES` more."""
    is_2d = type(vae).__name__ in ("AutoencoderKL", "AutoencoderKLFlux2")
    return is_2d and sum(weight.numel() for weight in vae.parameters()) >= _MIN_COMPILED_VAE_PARAMETERS


def estimate_vae_bytes(vae: Any, denoiser: Any, itemsize: int, max_untiled_area: int) -> int:
    """Return the VAE's activations for the largest image that a request may have it process in one piece."""
    config = vae.config
    if "decoder_base_dim" in config:
        widths, tensor_count = [config.decoder_base_dim * factor for factor in config.dim_mult], _RGBA_VAE_TENSORS
    elif "dim_mult" in config:
        widths, tensor_count = [config.base_dim * factor for factor in config.dim_mult], _VIDEO_VAE_TENSORS
    else:
        widths, tensor_count = config.block_out_channels, _VAE_TENSORS
    max_area = 4 * get_native_area(denoiser) * 4 ** (len(widths) - 1)  # A side may be twice the native side.
    # The last upsampler's output has the width of the second level.
    return int(tensor_count * max(widths[:2]) * itemsize * min(max_area, max_untiled_area))


def _get_slot_bytes(denoiser: Any, itemsize: int) -> int:
    config = denoiser.config
    is_packed = type(denoiser).__name__ in SAMPLE_SIZES and config.in_channels > 16  # It counts a 2×2 patch.
    channels = config.in_channels // 4 if is_packed else config.in_channels
    state_bytes = 4 * (4 + HISTORY_LENGTH) * channels * get_native_area(denoiser)
    return int(state_bytes + 2 * _get_embedding_bytes(denoiser, itemsize))


def _get_embedding_bytes(denoiser: Any, itemsize: int) -> int:
    return _MAX_TEXT_TOKENS * _get_text_width(denoiser) * itemsize


def _get_text_width(denoiser: Any) -> int:
    if "num_text_layers" in denoiser.config:
        return int(denoiser.config.num_text_layers * denoiser.config.text_hidden_dim)
    widths = (denoiser.config.get(key) for key in _TEXT_WIDTH_KEYS)
    return next((width for width in widths if isinstance(width, int)), 0)
