"""Translates requests to OpenAI's Images API into `GenerateRequest`s."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from sigmaserve.api.form import FormFields
from sigmaserve.config import Limits
from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.executor.model_registry import ServedModels
from sigmaserve.service.inputs import processor
from sigmaserve.service.inputs.aliases import normalize_name
from sigmaserve.service.inputs.conditioning import adapt_required_prompt
from sigmaserve.service.inputs.lora_syntax import parse_lora_list
from sigmaserve.service.inputs.parser import decode_base64_fields, load_json_pairs, parse_fields, validate_model
from sigmaserve.service.inputs.schemas import MAX_REFERENCE_IMAGES, GenerateRequest
from sigmaserve_models.info import ModelInfo

_EntryField = tuple[str | None, str | None, str | bytes]  # The index, key and value of `name[index][key]` in a form.
Quality = Literal["auto", "low", "medium", "standard", "high", "hd", "xhigh", "max"]

# Each multiplies the request's default step count.
_STEP_MULTIPLIERS: dict[Quality, float] = {"low": 0.75, "high": 2, "hd": 2, "xhigh": 3, "max": 4}
_OPENAI_MODEL_PREFIXES = ("dall-e-", "gpt-image-", "chatgpt-image-")
_IGNORED_DESCRIPTION = "Accepted and ignored."
_MAX_MODEL_ALIAS_LENGTH = 100
_SIZE_PATTERN = re.compile(r"\s*([1-9]\d{0,8})\s*[x×]\s*([1-9]\d{0,8})\s*", re.ASCII)


class OpenAiOptions(BaseModel):
    """OpenAI's request fields that `GenerateRequest` lacks."""

    size: str = Field(
        "auto", max_length=100, description="`WIDTHxHEIGHT`, or `auto` for the native resolution or the image's size."
    )
    quality: Quality = Field("auto", description="Multiplies the steps: `low` by 0.75, `high` by 2, `max` by 4.")
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="`url` returns a `data:` URL.")
    output_compression: int | None = Field(None, ge=0, le=100, description="The JPEG or WebP quality.")
    background: Literal["auto", "opaque", "transparent"] = Field("auto", description="Must match the model's channels.")
    partial_images: int = Field(0, ge=0, le=3, description="The number of previews per image if `stream` is set.")
    moderation: Literal["auto", "low"] = Field("auto", description=_IGNORED_DESCRIPTION)
    style: Literal["vivid", "natural"] | None = Field(None, description=_IGNORED_DESCRIPTION)
    input_fidelity: Literal["high", "low"] | None = Field(None, description=_IGNORED_DESCRIPTION)
    complexity: Literal["low", "medium", "high"] | None = Field(None, description=_IGNORED_DESCRIPTION)
    store: bool | None = Field(None, description="Accepted and ignored: the server stores nothing.")
    user: str | None = Field(None, description=_IGNORED_DESCRIPTION)
    safety_identifier: str | None = Field(None, description=_IGNORED_DESCRIPTION)

    # The number of OpenAI's images. The request has the first in `image`, and any others in `reference_images`.
    _image_count: int = 0

    @field_validator("user", "safety_identifier")
    @classmethod
    def _discard_identifier(cls, value: str | None) -> None:
        """Keep no client text of unbounded length while the request waits."""

    def process_request(
        self,
        request: GenerateRequest,
        models: ServedModels,
        limits: Limits,
        request_id: str,
        *,
        use_alpha_mask: bool,
        use_references: bool = False,
    ) -> processor.ProcessedRequest:
        """Apply these options to `request`, and pass it to the default processor.

        Args:
            use_references: Send the images as references, if the model takes them.
        """
        name = processor.resolve_model_name(request.model, models)
        info = models[name].info
        if self.background == ("opaque" if info.channels == 4 else "transparent"):
            message = f"background={self.background} is unsupported: {name} generates {info.channels} channels."
            raise FieldError("background", message)
        updates: dict[str, Any] = {"model": name, **adapt_required_prompt(request, info)}
        updates |= self._get_size_updates(request, info) | self._get_compression_updates(request)
        updates |= self._get_image_updates(request, use_references and info.max_reference_images > 0)
        step_multiplier = self._get_step_multiplier(request)
        request = request.model_copy(update=updates)
        try:
            processed = processor.process_request(
                request, models, limits, request_id, step_multiplier=step_multiplier, use_alpha_mask=use_alpha_mask
            )
        except FieldError as error:
            if error.param == "class_label" and "class_label" in updates:
                raise FieldError("prompt", f"{name} uses prompt as its class_label. {error}") from None
            if error.param == "reference_images" and "reference_images" in updates:
                raise FieldError("image", f"{name} uses image as its reference_images. {error}", error.code) from None
            raise
        previews = processed.engine_request.previews and self.partial_images > 0
        return replace(processed, engine_request=replace(processed.engine_request, previews=previews))

    def _get_image_updates(self, request: GenerateRequest, use_references: bool) -> dict[str, Any]:
        """With `mask` or `strength`, the first reference is also the source image."""
        if self._image_count > 1 and not use_references:
            message = f"The request has {self._image_count} source images, but only one image is supported."
            raise FieldError("image", f"{message} Several need an edit, on a model that takes reference images.")
        if not use_references or (self._image_count == 1 and request.reference_images):
            return {}
        references = [request.image, *(request.reference_images or ())]
        is_source = request.mask is not None or request.strength is not None
        return {"reference_images": references, "image": request.image if is_source else None}

    def _get_size_updates(self, request: GenerateRequest, info: ModelInfo) -> dict[str, int]:
        if self.size.strip() == "auto":
            return {}
        if request.width or request.height:
            raise FieldError("size", "size conflicts with width and height. Set only one of them.", "conflict")
        widths, heights = processor.get_supported_sides(info)
        match = _SIZE_PATTERN.fullmatch(self.size)
        if match and int(match[1]) in widths and int(match[2]) in heights:
            return {"width": int(match[1]), "height": int(match[2])}
        supported = f"auto, or {info.width}x{info.height}"
        if info.resizable:
            supported += f", or any WIDTHxHEIGHT in multiples of {info.stride} up to {widths[-1]}x{heights[-1]}"
        raise FieldError("size", f"size={sanitize_text(self.size)} is unsupported by this model. Use {supported}.")

    def _get_compression_updates(self, request: GenerateRequest) -> dict[str, int]:
        compression = self.output_compression
        if compression is None or request.format not in ("jpeg", "webp"):
            return {}
        if request.file_quality not in (None, compression):
            message = f"output_compression={compression} conflicts with file_quality={request.file_quality}. Set one."
            raise FieldError("output_compression", message, "conflict")
        return {"file_quality": compression}

    def _get_step_multiplier(self, request: GenerateRequest) -> float:
        multiplier = _STEP_MULTIPLIERS.get(self.quality, 1)
        if multiplier != 1 and (request.steps or request.sigmas or request.plan):
            message = f"quality={self.quality} sets the step count, so it conflicts with steps, sigmas and plan."
            raise FieldError("quality", message, "conflict")
        return multiplier


_OPTIONS_BY_KEY = {normalize_name(name): name for name in OpenAiOptions.model_fields}


def parse_openai_json(body: bytes | bytearray) -> tuple[GenerateRequest, OpenAiOptions]:
    return _parse_pairs(load_json_pairs(body))


def parse_openai_form(form: FormFields) -> tuple[GenerateRequest, OpenAiOptions]:
    """Parse an edit's form. OpenAI's clients send a list as one field per item, with [] appended to the name."""
    pairs: list[tuple[str, Any]] = []
    lists: dict[str, list[Any]] = {}
    entry_fields: dict[str, list[_EntryField]] = {}
    for key, value in form:
        if value == "":
            continue
        if reference := re.fullmatch(r"(images\[\d*\]|mask)\[(image_url|file_id)\]", key):
            pairs.append((reference[1].partition("[")[0], {reference[2]: value}))
        elif match := re.fullmatch(r"(sigmas|guidance_interval|reference_images)(?:\[\d*\])?", key):
            lists.setdefault(match[1], []).append(value)
        elif match := re.fullmatch(r"(loras|controlnets)(?:\[(\d*)\](?:\[(\w+)\])?)?", key):
            entry_fields.setdefault(match[1], []).append((match[2], match[3], value))
        else:
            pairs.append((re.sub(r"\[\d*\]$", "", key), value))
    lists |= {name: _group_entry_fields(name, fields) for name, fields in entry_fields.items()}
    return _parse_pairs([*pairs, *lists.items()])


def is_model_alias(name: str | None) -> bool:
    """Return whether `name` looks like one of OpenAI's own model names."""
    return bool(name and len(name) <= _MAX_MODEL_ALIAS_LENGTH and name.lower().startswith(_OPENAI_MODEL_PREFIXES))


def _group_entry_fields(name: str, fields: list[_EntryField]) -> list[Any]:
    """Return the entries of `loras` or `controlnets`. A plain `loras` may list them as text."""
    entries: list[Any] = []
    by_index: dict[str, dict[str, str | bytes]] = {}
    # Clients send empty brackets, some of them grouped by key. So the nth value of each key belongs to the nth item.
    counts = Counter[str]()
    for index, key, value in fields:
        if isinstance(value, bytes) and key != "image":
            raise FieldError(name, f"{name} takes names from GET /{name}, not an uploaded file.")
        if key is None:
            if name != "loras":
                raise FieldError(name, f"A form has one field for each key, as in {name}[0][name].")
            entries += parse_lora_list(str(value))
            continue
        if not index:
            index = str(counts[key])
            counts[key] += 1
        if by_index.setdefault(index, {}).setdefault(key, value) != value:
            raise FieldError(name, sanitize_text(f"{name}[{index}][{key}]") + " is set twice. Set it once.", "conflict")
    if len(set(counts.values())) > 1:
        key = sanitize_text(counts.most_common()[-1][0])
        raise FieldError(name, f"A form cannot show which of {name} has a {key}. Set {key} in all of them, or in none.")
    return [*entries, *by_index.values()]


def _parse_pairs(pairs: Iterable[tuple[str, Any]]) -> tuple[GenerateRequest, OpenAiOptions]:
    request_pairs = []
    values: dict[str, Any] = {}
    for key, value in _expand_image_references(pair for pair in pairs if pair[1] is not None):
        name = _OPTIONS_BY_KEY.get(normalize_name(key))
        if name is None:
            request_pairs.append((key, value))
        elif name in values and (isinstance(value, list | tuple | dict) or values[name] != value):
            raise FieldError(name, f"{name} is set twice, with different values. Set it once.", "conflict")
        else:
            values[name] = value
    images = [value for key, value in request_pairs if key == "image"]
    if len(images) > MAX_REFERENCE_IMAGES:
        message = f"The request has {len(images)} images, which exceeds the limit of {MAX_REFERENCE_IMAGES}."
        raise FieldError("image", message, "limit")
    if len(images) > 1:  # They stay in the request, so that its memory reservation covers them.
        request_pairs = [pair for pair in request_pairs if pair[0] != "image"]
        request_pairs += [("image", images[0]), ("reference_images", images[1:])]
    options = validate_model(OpenAiOptions, {k: v.lower() if isinstance(v, str) else v for k, v in values.items()})
    options._image_count = len(images)
    return parse_fields(decode_base64_fields(request_pairs)), options


def _expand_image_references(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Replace `images` by one `image` for each item, and an object in `mask` by its data."""
    for key, value in pairs:
        if key == "images":
            yield from (("image", _get_data_url(key, item)) for item in (value if isinstance(value, list) else [value]))
        else:
            yield key, _get_data_url(key, value) if key == "mask" and isinstance(value, tuple | dict) else value


def _get_data_url(field: str, reference: object) -> str | bytes:
    """Return the `image_url` of an object. The JSON parser has already decoded a long one to bytes."""
    url = dict(reference).get("image_url") if isinstance(reference, tuple | dict) else None
    if isinstance(url, bytes) or (isinstance(url, str) and url[:5].lower() == "data:"):
        return url
    message = f'{field} takes objects such as {{"image_url": "data:image/png;base64,..."}}.'
    raise FieldError(field, f"{message} The server fetches no URL, and stores no file_id.")
