"""Name matching that ignores case and separators, and the aliases that other tools use."""

import re
import string
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from sigmaserve.errors import sanitize_text

FIELD_ALIASES = {
    "num_inference_steps": "steps",
    "num_steps": "steps",
    "cfg_scale": "true_cfg_scale",
    "cfg": "true_cfg_scale",
    "num_images": "n",
    "num_images_per_prompt": "n",
    "batch_size": "n",
    "sampler_name": "sampler",
    "scheduler": "schedule",
    "ddim_eta": "eta",
    "clip_sample": "clip",
    "output_format": "format",
    "label": "class_label",
    "init_image": "image",
    "mask_image": "mask",
    "denoising_strength": "strength",
    "reference_image": "reference_images",
}

VALUE_ALIASES = {
    "sampler": {
        **{f"dpm++ {name}": f"dpmpp_{name}" for name in ("2m", "sde", "2m_sde", "3m_sde")},
        "uni_pc_bh2": "unipc",
    },
    "schedule": {"loguniform": "exponential", "automatic": "auto"},
    "variance": {"fixed_small": "small", "fixed_large": "large"},
    "format": {"jpg": "jpeg"},
}

_EULER_ANCESTRAL = {"sampler": "ddim", "eta": 1.0, "clip": False}
_FULL_WIDTH_TO_ASCII = {ord(char) + 0xFEE0: char for char in string.ascii_letters + string.digits}
_MAX_NAME_LENGTH = 200
_MAX_LISTED_CHOICES = 40


def normalize_name(name: str) -> str:
    """Drop case, separators and the width of letters. An overlong name is unchanged, so no prefix of it matches."""
    if len(name) > _MAX_NAME_LENGTH:
        return name
    return re.sub(r"[-_\s]", "", name.translate(_FULL_WIDTH_TO_ASCII).casefold())


def find_name(name: str, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str | None:
    """Return the choice that `name` matches, directly or through `aliases`. An exact match takes precedence."""
    canonical = {**{choice: choice for choice in choices}, **(aliases or {})}
    if name in canonical:
        return canonical[name]
    normalized = normalize_name(name)
    return next((choice for alias, choice in canonical.items() if normalize_name(alias) == normalized), None)


def expand_sampler_name(name: str) -> dict[str, Any]:
    """Return the request fields that a compound name such as "DPM++ 2M Karras" implies, or {} for any other name."""
    normalized = normalize_name(name)
    for schedule in ("karras", "exponential"):
        if (sampler := normalized.removesuffix(schedule)) and sampler != normalized:
            return {"sampler": sampler, **expand_sampler_name(sampler), "schedule": schedule}
    return dict(_EULER_ANCESTRAL) if normalized in ("eulera", "eulerancestral") else {}


def suggest_choices(name: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the closest match to `name`, if any, and the valid choices."""
    choices = list(choices)
    matches = get_close_matches(sanitize_text(name).lower(), choices, n=1, cutoff=0.7)
    listing = ", ".join(choices[:_MAX_LISTED_CHOICES]) + (", …" if len(choices) > _MAX_LISTED_CHOICES else "")
    return (f"Did you mean {matches[0]}? " if matches else "") + f"Use one of: {listing}."
