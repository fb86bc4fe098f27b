"""Reading Qwen's vision towers from llama.cpp's "mmproj" files, which complement a GGUF language model."""

import re
from typing import Any

from sigmaserve_models.loader.architectures import Tensors
from sigmaserve_models.loader.tensors import LazyTensor

_PREFIX = "model.visual."
# From transformers' names to llama.cpp's, for Qwen2.5-VL and Qwen3-VL.
_RULES = {
    r"^patch_embed\.proj": "v.patch_embd",
    r"^pos_embed": "v.position_embd",
    r"^blocks": "v.blk",
    r"\.norm([12])": r".ln\1",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"^merger\.(ln_q|norm)": "v.post_ln",
    r"^merger\.(mlp\.0|linear_fc1)": "mm.0",
    r"^merger\.(mlp\.2|linear_fc2)": "mm.2",
    r"linear_fc": "fc",
}


def convert_vision_tower(tensors: Tensors, skeleton: Any) -> Tensors:
    """Return the vision tower's tensors that `tensors` has, under the names of `skeleton`."""
    converted: dict[str, LazyTensor] = {}
    for name in (name for name in skeleton.state_dict() if name.startswith(_PREFIX)):
        key = _get_key(name.removeprefix(_PREFIX), skeleton.config.vision_config)
        projections = [key.replace("attn_qkv", f"attn_{kind}") for kind in "qkv"]
        if f"{key}.1" in tensors:  # The patch embedding is one 2D kernel for each frame.
            converted[name] = tensors[key].stack([tensors[f"{key}.1"]], dim=2)
        elif key in tensors:
            converted[name] = tensors[key]
        elif projections[0] in tensors:
            stacked = tensors[projections[0]].stack([tensors[part] for part in projections[1:]], dim=0)
            converted[name] = stacked.reshape((-1, *stacked.shape[2:]))
    return converted


def _get_key(name: str, vision_config: Any) -> str:
    if match := re.fullmatch(r"deepstack_merger_list\.(\d+)(.*)", name):  # llama.cpp numbers these by their block.
        name = f"v.deepstack.{vision_config.deepstack_visual_indexes[int(match[1])]}{match[2]}"
    for pattern, replacement in _RULES.items():
        name = re.sub(pattern, replacement, name)
    return name
