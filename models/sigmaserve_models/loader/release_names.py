"""What the whole words of a checkpoint's or a LoRA's name say about it. This module does not import torch."""

import re
from pathlib import Path
from typing import NamedTuple

from sigmaserve_models.spec import Distillation

# Splits at punctuation, digits and camel case: "juggernautXL_v9Lightning" is "juggernaut xl v 9 lightning".
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# The names under which the authors of each method publish their checkpoints and LoRAs.
_OFFICIAL_NAMES: dict[Distillation, str] = {
    "turbo": r"(sd ?(xl)?|flux 1) ?turbo",
    "lightning": r"(sd ?xl|qwen ?image) ?lightning",
    "lcm": r"lcm ?lora",
}
_TURBO_RELEASE_NAMES: dict[Distillation, str] = {"turbo": r"\w*turbo\w*|zit"}  # "ZIT" abbreviates Z-Image-Turbo.
_NEGATED_METHOD = re.compile(r"\b(de|non?|not) ?(turbo|lightning|lcm|hyper|dmd)")
_SEPARATED_METHOD = re.compile(r"[-_ ](turbo|lightning|lora)", re.IGNORECASE)
# Neither a version nor kohya's training step is a count: "style_v2-step00001000" has none.
_STEP_COUNT = r"(?<!\bv )([1-9]\d?) (steps|step(?! \d{3}))"
# Hyper-SD is sampled like SDXL-Lightning. DMD2 adds noise in each step, like SDXL Turbo.
_METHOD_WORDS: dict[str, Distillation] = {
    "turbo": "turbo",
    "lightning": "lightning",
    "lcm": "lcm",
    "hyper": "lightning",
    "dmd": "turbo",
}
_FORMAT_WORDS = r"\d+|[a-z]|b?fp?|nvfp|mxfp|int|fn|iq|xl|scaled|mixed|safetensors|sft|gguf"  # As in "Q4_K_M.gguf".
_DEFINITE_WORDS = {"turbo", "lightning", "lcm"}  # In a checkpoint's name. A LoRA's may name its subject instead.


class ReleaseName(NamedTuple):
    text: str
    methods: dict[Distillation, str]  # Each distillation method that it names, and the words that do.
    is_official: bool
    is_definite: bool  # If False, `methods` are only a hint.
    steps: int | None
    mentions_v: bool
    mentions_x0: bool
    # For the models that have a base and a distilled release with the same keys. None if the name tells neither.
    is_distilled_release: bool | None
    is_klein_kv: bool


def split_words(text: str) -> str:
    """Return the words of a name in lower case, separated by single spaces."""
    return " ".join(_WORD.findall(text)).lower()


def parse_release_name(text: str, *, is_lora: bool = False, has_turbo_release: bool = False) -> ReleaseName:
    """With `has_turbo_release`, the checkpoint's family has an official Turbo model, so part of a word suffices."""
    words = _NEGATED_METHOD.sub("undistilled", split_words(text))

    def search(pattern: str) -> re.Match[str] | None:
        return re.search(rf"\b(?:{pattern})\b", words)

    patterns = _OFFICIAL_NAMES | _TURBO_RELEASE_NAMES if has_turbo_release else _OFFICIAL_NAMES
    official = {method: match[0] for method, pattern in patterns.items() if (match := search(pattern))}
    # Civitai joins the words of a merge's version, as in "pixelwave_sdxlTurbo". Publishers separate them.
    is_merge = not (is_lora or words.startswith(tuple(official.values())) or _SEPARATED_METHOD.search(text))
    found = [word for word in _METHOD_WORDS if search(word)]
    steps = int(match[1]) if (match := search(_STEP_COUNT)) else None
    is_base = bool(search(r"klein( [49] b)? base|krea 2 raw|^raw safetensors|undistilled"))
    # The name of the distilled klein is that of the base without "base". More words would suggest a fine-tune.
    is_distilled = bool(search(rf"distilled|turbo|^flux 2 klein [49] b( ({_FORMAT_WORDS}))*$"))
    return ReleaseName(
        text,
        methods=official or {_METHOD_WORDS[word]: word for word in found},
        is_official=bool(official) and not is_merge,
        is_definite=bool(official or steps or (not is_lora and _DEFINITE_WORDS.intersection(found))),
        steps=steps,
        mentions_v=bool(search(r"v ?pred(iction)?")),
        mentions_x0=bool(official and search("x 0")),
        is_distilled_release=None if is_base == is_distilled else is_distilled,
        is_klein_kv=bool(search("klein") and search("kv")),
    )


def get_release_name(source: str) -> str:
    """diffusers and PEFT save every LoRA under the same few file names, so the directory identifies those."""
    path = Path(source)
    if path.stem not in ("pytorch_lora_weights", "diffusion_pytorch_model", "adapter_model"):
        return path.name
    # The Hub cache keeps a file in models--OWNER--NAME/snapshots/REVISION.
    return next((part for part in path.parts if part.startswith("models--")), path.absolute().parent.name)
