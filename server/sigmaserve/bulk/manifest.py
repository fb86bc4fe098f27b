"""The manifest of an output directory: the settings of its images, and which changes a resumed run may make."""

import hashlib
from base64 import b64encode
from collections.abc import Container
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, model_validator

from sigmaserve.service.inputs.condition_images import serialize_pixels
from sigmaserve.service.inputs.conditioning import depends_on_syntax
from sigmaserve.service.inputs.noise import serialize_noise
from sigmaserve.service.inputs.schemas import RequestControlNet, RequestLora
from sigmaserve_models.sampling.params import SAMPLING_FIELDS
from sigmaserve_models.utils.errors import SetupError, check_settings_unchanged

LORA_HASHES = "lora_hashes"
ADAPTER_HASHES = {LORA_HASHES: "LoRA", "controlnet_hashes": "ControlNet"}  # Each key, and what it identifies.
HASH_SETTINGS = (*ADAPTER_HASHES, "image_hashes")  # Responses have these, and requests do not.
_STRUCTURED_SETTINGS = {"loras", "controlnets", *HASH_SETTINGS}
_FORMAT_3_SETTINGS = {
    *_STRUCTURED_SETTINGS,
    "prompt_syntax",
    "clip_skip",
    "guidance_rescale",
    "guidance_interval",
    "step_cache",
}
# The settings whose defaults can change with the release, the loaded plans or the settings file.
_DEFAULTED_SETTINGS = (
    *SAMPLING_FIELDS,
    *("width", "height", "strength", "format", "file_quality", "metadata", "negative_prompt", "clip_skip"),
    *("guidance", "guidance_rescale", "guidance_interval", "step_cache"),
)


class _StructuredSettings(BaseModel):
    loras: list[RequestLora] | None = None
    controlnets: list[RequestControlNet] | None = None
    lora_hashes: dict[str, str] | None = None
    controlnet_hashes: dict[str, str] | None = None
    image_hashes: dict[str, list[str]] | None = None


class Manifest(BaseModel):
    """Format 1 has no `row_settings`. Format 3 adds `_FORMAT_3_SETTINGS`, and is written only if it has one."""

    format: Literal[1, 2, 3] = 2
    model: str  # May change between runs: `settings` identifies the model by its weights hash.
    settings: dict[str, Any]
    prompts: dict[int, str] | None  # By line number.
    # By line number, the resolved settings that differ from `settings`. None marks one that does not apply.
    row_settings: dict[int, dict[str, Any]] = {}

    @model_validator(mode="after")
    def _validate_structure(self) -> Self:
        for row in self._rows:
            _StructuredSettings.model_validate(row)
        return self

    @property
    def _rows(self) -> list[dict[str, Any]]:
        return [self.settings, *self.row_settings.values()]

    def get_line_settings(self, line_number: int | None) -> dict[str, Any]:
        return self.settings if line_number is None else self.settings | self.row_settings.get(line_number, {})

    def migrate(self) -> Self:
        """Before format 3, every prompt was literal."""
        return self.apply_format("literal" if self.format < 3 else "weighted")

    def apply_format(self, default_syntax: str = "weighted") -> Self:
        """Record `prompt_syntax` if a prompt depends on it, and select the lowest format that has all settings."""
        rows = [*self._rows, *({"prompt": prompt} for prompt in (self.prompts or {}).values())]
        settings = self.settings
        if "prompt_syntax" not in settings and any(map(depends_on_syntax, rows)):
            settings = settings | {"prompt_syntax": default_syntax}
        is_format_3 = any(_FORMAT_3_SETTINGS & row.keys() for row in (settings, *self.row_settings.values()))
        return self.model_copy(update={"format": 3 if is_format_3 else 2, "settings": settings})

    def check_adapter_versions(self, subject: str) -> None:
        """Raise `SetupError` if two lines have different versions of one LoRA or ControlNet."""
        _check_adapter_versions(self._rows, subject)


def hash_input(data: bytes | Image.Image | np.ndarray) -> str:
    """Return the manifest's hash of an image, mask or noise. It hashes the base64 text of the file."""
    if isinstance(data, Image.Image):
        data = serialize_pixels(data)
    elif isinstance(data, np.ndarray):
        data = serialize_noise(np.ascontiguousarray(data, np.float32))
    return hashlib.sha256(b64encode(data)).hexdigest()


def merge_manifests(
    stored: Manifest, current: Manifest, started_lines: Container[int | None], subject: str
) -> Manifest:
    """Allow new lines, and changes to lines that have no image yet. Raise `SetupError` for any other change."""
    started_rows = {line: row for line, row in stored.row_settings.items() if line in started_lines}
    rows = [stored.settings, *started_rows.values(), current.settings, *current.row_settings.values()]
    _check_adapter_versions(rows, subject)
    check_settings_unchanged(_describe_settings(stored.settings), _describe_settings(current.settings), subject)
    if stored.prompts is None or current.prompts is None:
        sources = [{"--prompts": manifest.prompts and "a file"} for manifest in (stored, current)]
        check_settings_unchanged(sources[0], sources[1], subject)
        return current
    for line in filter(started_lines.__contains__, sorted(stored.prompts.keys() & current.prompts.keys())):
        check_settings_unchanged(_describe_line(stored, line), _describe_line(current, line), subject)
    # A removed line is kept, unless it has no image and its LoRA may have changed.
    kept_prompts = {
        line: prompt
        for line, prompt in stored.prompts.items()
        if line not in current.prompts
        and (line in started_lines or LORA_HASHES not in stored.row_settings.get(line, ()))
    }
    kept_settings = {line: row for line, row in stored.row_settings.items() if line in kept_prompts}
    prompts = dict(sorted((kept_prompts | current.prompts).items()))
    row_settings = dict(sorted((kept_settings | current.row_settings).items()))
    return current.model_copy(update={"prompts": prompts, "row_settings": row_settings})


def get_defaulted_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a resumed run takes from the manifest, unless it sets them."""
    return {name: settings[name] for name in _DEFAULTED_SETTINGS if settings.get(name) is not None}


def get_adapter_hashes(settings: dict[str, Any]) -> dict[str, str]:
    """Return the hashes in settings or in a response, under names such as "LoRA ink"."""
    labeled = ((label, settings.get(key) or {}) for key, label in ADAPTER_HASHES.items())
    return {f"{label} {name}": sha256 for label, hashes in labeled for name, sha256 in hashes.items()}


def _check_adapter_versions(rows: list[dict[str, Any]], subject: str) -> None:
    hashes: dict[str, str] = {}
    for name, sha256 in (item for row in rows for item in get_adapter_hashes(row).items()):
        if (first := hashes.setdefault(name, sha256)) != sha256:
            message = f"{subject} was started with another version of {name}"
            raise SetupError(f"{message} (sha256 was {first[:12]}, now {sha256[:12]}). Restore it or change --out")


def _describe_settings(settings: dict[str, Any]) -> dict[str, object]:
    """Return the settings to compare. `prompt_syntax` is among them only where a prompt depends on it."""
    scales = {f"the scale of LoRA {lora['name']}": lora.get("scale") for lora in settings.get("loras") or ()}
    order = {"the order of loras": [lora["name"] for lora in settings["loras"]]} if len(scales) > 1 else {}
    controlnets = enumerate(settings.get("controlnets") or ())
    entries = {f"controlnets[{index}].{key}": value for index, entry in controlnets for key, value in entry.items()}
    for field, hashes in (settings.get("image_hashes") or {}).items():
        entries |= {f"the image of {field}[{index}]": sha256 for index, sha256 in enumerate(hashes)}
    syntax = (settings.get("prompt_syntax") or "weighted") if depends_on_syntax(settings) else None
    scalars = {name: value for name, value in settings.items() if name not in _STRUCTURED_SETTINGS}
    return scalars | scales | order | entries | {"prompt_syntax": syntax}


def _describe_line(manifest: Manifest, line_number: int) -> dict[str, object]:
    """Return the prompt and the settings of a line, under names for an error message."""
    prompt, settings = (manifest.prompts or {})[line_number], manifest.get_line_settings(line_number)
    described = _describe_settings(settings | {"prompt": prompt})
    named = {f"{name} of line {line_number}": value for name, value in described.items() if name != "prompt"}
    return {f"line {line_number}": prompt} | named
