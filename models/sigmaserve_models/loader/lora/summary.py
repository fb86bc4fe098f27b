"""What a LoRA's header says about the file, without a model. This module does not import torch."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from sigmaserve_models.loader.lora.header import Adapter, LoraHeader, read_lora_header
from sigmaserve_models.loader.lora.keys import DENOISER, flatten_name

# In both tables the first pattern that matches any key or layer decides.
_LAYOUTS = {
    "XLabs": r"_blocks\.\d+\.processor\.",
    "OneTrainer": r"^lora_transformer_|^(transformer|unet)\..*\.lora_down\.",
    "kohya": r"^lora_(unet|te\d?)_",
    "LyCORIS": r"^lycoris_",
    "ComfyUI": r"^(diffusion_model|text_encoders)\.",
    "PEFT": r"^base_model\.model\.|\.lora_A\.\w+\.weight$",
    "older diffusers": r"(lora|lora_linear_layer)\.down\.weight$",
    "diffusers": r"^(unet|transformer|text_encoder(_\d)?)\.",
}
_TRANSFORMER_FAMILIES = {
    "FLUX.2": r"stream_modulation|_attn_to_qkv_mlp_proj$|_ff(_context)?_linear_(in|out)$",
    "Krea 2": r"^(txtfusion|text_fusion)_|^blocks_\d+_(attn_w[qkvo]|mlp_gate)$|_(attn_to|ff)_gate$",
    "FLUX.1": r"^(double_blocks|single_blocks|single_transformer_blocks)_\d|^blocks_\d+_attn_[ab]_to_",
    "Qwen-Image": r"^transformer_blocks_(\d+_(img|txt)_(mlp|mod)|(3[89]|[45]\d)_)",
    "Z-Image": r"^(layers|noise_refiner|context_refiner)_\d+_(attention|feed_forward|adaLN)",
    "Stable Diffusion 3": r"^joint_blocks_\d|^transformer_blocks_(19|2\d|3[0-7])_attn_",
    "DiT": r"^transformer_blocks_\d+_attn1_",
}
_CROSS_ATTENTION_KEY = re.compile(r"_attn2_(processor_)?to_[kv]$")
_FLUX_FUSED_KEY, _FLUX2_FUSED_RATIO = re.compile(r"single_blocks_\d+_linear1$"), 9
_FAMILIES_BY_TEXT_WIDTH = {768: "Stable Diffusion 1", 1024: "Stable Diffusion 2", 2048: "SDXL"}


@dataclass(frozen=True)
class LoraSummary:
    algorithms: tuple[str, ...]
    layout: str
    min_rank: int | None  # None if no layer has low-rank factors.
    max_rank: int | None
    layer_counts: dict[str, int]  # By component. A fused projection counts once.
    family: str | None  # A guess from names and shapes, which nothing depends on.
    skipped_keys: tuple[str, ...]


def describe_lora(path: Path, label: str | None = None) -> LoraSummary:
    """Summarize the header. An invalid file raises `LoraError`."""
    header = read_lora_header(path, label)
    adapters = header.adapters
    ranks = [adapter.delta_shape.rank for adapter in adapters if adapter.delta_shape and adapter.delta_shape.rank]
    return LoraSummary(
        algorithms=tuple(sorted({name for adapter in adapters for name in _get_algorithm_names(adapter)})),
        layout=_find_first_match(_LAYOUTS, [adapter.key for adapter in adapters]) or "unprefixed",
        min_rank=min(ranks, default=None),
        max_rank=max(ranks, default=None),
        layer_counts=dict(Counter(adapter.component for adapter in adapters)),
        family=guess_family(header),
        skipped_keys=tuple(header.skipped_keys),
    )


def guess_family(header: LoraHeader) -> str | None:
    """Return the family that the denoiser's layers belong to, or None if they do not tell."""
    adapters = {flatten_name(adapter.layer): adapter for adapter in header.adapters if adapter.component == DENOISER}
    for name, adapter in adapters.items():
        if adapter.delta_shape and _CROSS_ATTENTION_KEY.search(name) and not name.startswith("transformer_blocks"):
            return _FAMILIES_BY_TEXT_WIDTH.get(adapter.delta_shape.columns)
        # The two generations of FLUX share their original layer names, but FLUX.2's MLP is gated.
        shape = adapter.delta_shape
        if shape and _FLUX_FUSED_KEY.match(name) and shape.rows == _FLUX2_FUSED_RATIO * shape.columns:
            return "FLUX.2"
    return _find_first_match(_TRANSFORMER_FAMILIES, list(adapters))


def _get_algorithm_names(adapter: Adapter) -> list[str]:
    if not adapter.magnitude_role:
        return [adapter.algorithm]
    return ["DoRA"] if adapter.algorithm == "LoRA" else ["DoRA", adapter.algorithm]


def _find_first_match(patterns: dict[str, str], texts: list[str]) -> str | None:
    return next((name for name, pattern in patterns.items() if any(map(re.compile(pattern).search, texts))), None)
