"""Telling an editing model's single file from its base model's, which has the same keys."""

import re

from sigmaserve_models.loader.architectures import Architecture, Tensors
from sigmaserve_models.loader.release_names import split_words

_MARKER_2511 = "__index_timestep_zero__"  # ComfyUI's marker of `zero_cond_t`.
_KONTEXT = "black-forest-labs/FLUX.1-Kontext-dev"
_QWEN_EDIT = "Qwen/Qwen-Image-Edit"
# The first release has no number, so only its publisher's name, followed by a precision or the suffix, identifies it.
_FIRST_QWEN_EDIT_NAME = re.compile(r"qwen ?image ?edit (b?f|fp|int|q|safetensors|sft|gguf)\b.*")


def recognize_variant(base: Architecture, tensors: Tensors, file_name: str, title: str) -> Architecture:
    """Return `base`, or the editing model that a marker or the file name declares. The `title` is only a hint."""
    name, title_words = split_words(file_name), split_words(title).split()
    words = name.split()
    if base.name == "FLUX.1 dev":
        if "kontext" in words:
            return Architecture("FLUX.1 Kontext dev", f"{base.reason}, and 'kontext' in its name", _KONTEXT)
        if "kontext" in title_words:
            return _require_parts(base, f"its title {title!r} suggests Kontext", _KONTEXT)
    if base.name == "Qwen-Image":
        releases = {word: f"{word!r} in its name" for word in ("2509", "2511") if word in words}
        if _MARKER_2511 in tensors:
            releases["2511"] = f"the marker {_MARKER_2511}"
        sources = _QWEN_EDIT, f"{_QWEN_EDIT}-2509", f"{_QWEN_EDIT}-2511"
        if len(releases) > 1:
            return _require_parts(base, f"it has both {' and '.join(releases.values())}", *sources)
        if releases and ("edit" in words or _MARKER_2511 in tensors):
            ((release, evidence),) = releases.items()
            reason = f"{base.reason}, and {evidence}"
            return Architecture(f"Qwen-Image-Edit-{release}", reason, f"{_QWEN_EDIT}-{release}")
        if _FIRST_QWEN_EDIT_NAME.fullmatch(name):
            return Architecture("Qwen-Image-Edit", f"{base.reason}, and that model's name", _QWEN_EDIT)
        if releases or "edit" in words + title_words:
            return _require_parts(base, "its name or title suggests some release of Qwen-Image-Edit", *sources)
    return base


def _require_parts(base: Architecture, hint: str, *sources: str) -> Architecture:
    advice = f"In --settings, set `parts` to {', '.join(sources)} or {base.config_source}"
    return Architecture(base.name, f"it has the keys of {base.name}, but {hint}. {advice}", kind="ambiguous")
