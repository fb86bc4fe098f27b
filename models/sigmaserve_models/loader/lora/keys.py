"""The grammar of a LoRA's keys: a prefix names the component, then comes a layer, and a suffix gives the tensor's role.

This module does not import torch.
"""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

DENOISER = "denoiser"  # Stands for the model's "unet" or "transformer".

_ADAPTER_NAME = r"(?:\.\w+)?"  # PEFT's in-memory keys have one, usually "default".
_ROLE_SUFFIXES = {
    "down": rf"\.lora_A(?:{_ADAPTER_NAME}\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)down\.weight",
    "up": rf"\.lora_B(?:{_ADAPTER_NAME}\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)up\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": rf"\.lora_B{_ADAPTER_NAME}\.bias|\.lora_up\.bias",
    "embedding_A": rf"\.lora_embedding_A{_ADAPTER_NAME}",
    "embedding_B": rf"\.lora_embedding_B{_ADAPTER_NAME}",
    "alpha": r"\.alpha",
    "scalar": r"\.scalar",  # A trained multiplier, in ai-toolkit's LoCon.
    "dora_scale": r"\.dora_scale",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?|\.magnitude",
    **{f"hada_{name}": rf"\.hada_{name}{_ADAPTER_NAME}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": rf"\.lokr_{name}{_ADAPTER_NAME}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
    "diff": r"(?:\.scale)?\.diff|\.w_norm",  # FLUX's original norms have `scale` for `weight`.
    "diff_b": r"\.diff_b|\.b_norm",
    "replacement": r"\.set_weight|(?:\.base_layer)?\.weight|\.scale",
}
_ANY_SUFFIX = "|".join(f"(?P<{role}>{suffix})" for role, suffix in _ROLE_SUFFIXES.items())
_SUFFIX = re.compile(rf"(?=\.|_lora\.)(?:{_ANY_SUFFIX})$")  # The lookahead makes the search several times faster.
# XLabs numbers the image and text streams after "_lora", in the suffix.
_XLABS_STREAM = re.compile(r"_lora([12])(?=\.(?:down|up)\.weight$)")

_UNSUPPORTED_ALGORITHMS = {
    "OFT": r"oft_\w+|boft_\w+",
    "GLoRA": r"[ab][12]\.weight",
    "IA3": r"on_input|ia3_l",
    "T-LoRA": r"lambda_layer|[pq]_layer\.weight",
    "AdaLoRA": r"lora_E",
}
_UNSUPPORTED = re.compile(r"\.(?:" + "|".join(f"({part})" for part in _UNSUPPORTED_ALGORITHMS.values()) + r")(?:\.|$)")

# kohya's lora_te3 and ComfyUI's t5xxl are T5, which `LayerIndex` finds in FLUX's text_encoder_2.
_COMPONENT_PREFIXES = {
    "text_encoder_3": r"lora_te3[._]|text_encoder_3\.|text_encoders\.t5xxl\.transformer\.|t5\.",
    "text_encoder_2": r"lora_te2[._]|text_encoder_2\.|text_encoders\.clip_g\.transformer\.|clip_g\.",
    "text_encoder": r"lora_te1?[._]|text_encoder\.|text_encoders\.(?:\w+\.)?transformer\.|clip_l\.|(?=text_model\.)",
    "vae": r"lora_vae[._]|vae\.",
    DENOISER: r"lora_(?:unet|transformer)[._]|lycoris_|(?:unet|transformer|(?:model\.)?diffusion_model|pipe\.dit)\.|",
}
_WRAPPERS = r"(?:base_model\.model\.|_orig_mod\.|module\.)*"  # Of PEFT, torch.compile and DistributedDataParallel.
_PREFIX = re.compile(
    _WRAPPERS
    + "(?:"
    + "|".join(f"(?P<{name}>{prefix})" for name, prefix in _COMPONENT_PREFIXES.items())
    + ")"
    + _WRAPPERS
)


class ParsedKey(NamedTuple):
    component: str
    layer: str  # As the file spells it, with dots or underscores.
    role: str  # A key of `_ROLE_SUFFIXES`.


def parse_key(key: str) -> ParsedKey | None:
    """Return None if `key` has no known suffix."""
    key = _XLABS_STREAM.sub(r"\1_lora", key)
    if not (suffix := _SUFFIX.search(key)):
        return None
    prefix = _PREFIX.match(key)
    assert prefix, "the denoiser's prefix may be empty"
    return ParsedKey(str(prefix.lastgroup), key[prefix.end() : suffix.start()], str(suffix.lastgroup))


def flatten_name(layer: str) -> str:
    """Return the spelling that all layouts share. kohya replaces dots with underscores, which cannot be undone."""
    return layer.replace(".", "_")


def is_bundled_embedding(key: str) -> bool:
    """Return whether `key` is a textual inversion embedding, which changes no layer."""
    return key.startswith(("bundle_emb.", "emb_params")) or key in ("clip_l", "clip_g")


def get_unsupported_algorithm(key: str) -> str | None:
    match = _UNSUPPORTED.search(key)
    return list(_UNSUPPORTED_ALGORITHMS)[int(match.lastindex or 0) - 1] if match else None


def is_lora(keys: Collection[str]) -> bool:
    """Return whether most keys belong to adapters, so that a checkpoint with a few stray ones is not a LoRA."""
    layer_keys = [key for key in keys if not is_bundled_embedding(key)]
    adapter_keys = filter(_is_adapter_key, layer_keys)
    return any(itertools.islice(adapter_keys, len(layer_keys) // 2, None))


def _is_adapter_key(key: str) -> bool:
    parsed = parse_key(key)
    is_plain_tensor = parsed and parsed.role == "replacement" and not key.endswith(".set_weight")
    return bool((parsed and not is_plain_tensor) or get_unsupported_algorithm(key))
