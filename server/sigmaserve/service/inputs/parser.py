"""Parses a JSON body or (key, value) pairs into a `GenerateRequest`. Every function is thread-safe."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.inputs import aliases
from sigmaserve.service.inputs.json_reader import MAX_STRING_LENGTH, JsonObject, decode_base64, load_json
from sigmaserve.service.inputs.schemas import (
    BINARY_FIELDS,
    FILE_FIELDS,
    MAX_PROMPT_LENGTH,
    PROMPT_FIELDS,
    GenerateRequest,
    ImageFormat,
    MetadataMode,
    RequestControlNet,
    RequestLora,
)
from sigmaserve_models.info import PromptSyntax
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS, Variance
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS

Schema = TypeVar("Schema", bound=BaseModel)

_FIELDS = {name: name for name in GenerateRequest.model_fields}
_PLAIN_FIELDS = _FIELDS.keys() - BINARY_FIELDS
_FIELDS_BY_KEY = {aliases.normalize_name(key): name for key, name in (_FIELDS | aliases.FIELD_ALIASES).items()}
_CHOICES: dict[str, tuple[str, ...]] = {
    "sampler": ("auto", *SAMPLER_OPTIONS),
    "schedule": ("auto", *SCHEDULE_OPTIONS),
    "variance": get_args(Variance),
    "format": get_args(ImageFormat),
    "metadata": get_args(MetadataMode),
    "prompt_syntax": get_args(PromptSyntax),
}


class _EntryFormat(NamedTuple):
    schema: type[BaseModel]
    required_keys: set[str]
    example: str


_ENTRY_FORMATS = {
    "loras": _EntryFormat(RequestLora, {"name"}, '{"name": "style"} or {"name": "style", "scale": 0.8}'),
    "controlnets": _EntryFormat(
        RequestControlNet,
        {"name", "image"},
        '{"name": "canny", "image": BASE64}, optionally with the numbers scale, start, end and mode',
    ),
}


def parse_json(body: bytes | bytearray) -> GenerateRequest:
    """Parse a JSON body. The time grows with its size, so call this in a thread for a large one."""
    return parse_fields(decode_base64_fields(load_json_pairs(body)))


def load_json_pairs(body: bytes | bytearray) -> Iterable[tuple[str, Any]]:
    """Return the (key, value) pairs of a JSON object, including duplicate keys. A large file is already bytes."""
    document = load_json(bytes(body), resolve_file_field)
    if not isinstance(document, JsonObject):
        raise FieldError(None, 'The body must be a JSON object, such as {"steps": 20}.', "invalid_json")
    return document


def decode_base64_fields(pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Decode each file that is a string from base64 or a `data:` URI. Other pairs are unchanged."""
    return [(key, value if key in _PLAIN_FIELDS else map_files(key, value, _decode_base64)) for key, value in pairs]


def map_files(key: str, value: Any, convert: Callable[[str, Any], Any]) -> Any:
    """Return the unvalidated `value` of the field `key`, with each of its files replaced by `convert(field, file)`."""
    name = find_field(key)
    if value is None or name is None:
        return value
    if name == "reference_images":  # A lone image needs no list.
        return [convert(name, item) for item in (value if _is_list(value) else [value])]
    if name == "controlnets" and _is_list(value):
        return [
            JsonObject((k, convert(name, v) if k == "image" else v) for k, v in _get_pairs(item)) or item
            for item in value
        ]
    return convert(name, value) if name in FILE_FIELDS else value


def parse_fields(pairs: Iterable[tuple[str, Any]]) -> GenerateRequest:
    """Resolve aliases and validate types. Binary fields must hold bytes, a PIL image or an array, not base64."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if value is None:
            continue
        name = find_field(key)
        if name is None:
            message = f"{sanitize_text(key)} is not a field. {aliases.suggest_choices(key, _FIELDS)}"
            raise FieldError(sanitize_text(key), message, "unknown_field")
        if name in fields and not _are_equal_scalars(fields[name], value):
            raise FieldError(name, f"{name} is set twice, with different values. Set it once.", "conflict")
        fields[name] = value
    fields = _expand_sampler(fields)
    for name, value in fields.items():
        if name in _CHOICES:
            fields[name] = _parse_choice(name, value)
        elif name in _ENTRY_FORMATS:
            fields[name] = _parse_entries(name, value)
        elif name not in ("clip", "stream") and bool in map(type, value if isinstance(value, list) else [value]):
            raise FieldError(name, f"{name} cannot be true or false. {_describe_field(GenerateRequest, name)}")
    return validate_model(GenerateRequest, fields)


def find_field(key: str) -> str | None:
    """Return the request field that `key` names, in any case, with any separator, or by an alias."""
    return _FIELDS.get(key) or _FIELDS_BY_KEY.get(aliases.normalize_name(key))


def resolve_file_field(key: str, is_in_list: bool = False) -> str:
    """Return the field of a string that exceeds `MAX_STRING_LENGTH`. Raise unless that field takes a file."""
    name = find_field(key) or sanitize_text(key)
    if is_in_list and name != "reference_images":
        name = ""  # No other field is a list of strings.
    if name in PROMPT_FIELDS:
        raise FieldError(name, f"{name} should have at most {MAX_PROMPT_LENGTH} characters.")
    if name not in (*FILE_FIELDS, "reference_images", "image_url"):  # OpenAI's edits nest files under image_url.
        raise FieldError(name or None, f"{name or 'A string'} exceeds {MAX_STRING_LENGTH} characters.", "limit")
    return name


def validate_model(schema: type[Schema], fields: dict[str, Any]) -> Schema:
    """Validate with pydantic, and raise its first error as a `FieldError`."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        has_entries = name in (*_ENTRY_FORMATS, "reference_images")
        location = name + "".join(_format_key(key) for key in detail["loc"][1:] if has_entries)
        reason = detail["msg"].removeprefix("Input ").removeprefix("List ").removeprefix("String ")
        # Only a number is quoted, because a string may be a prompt.
        value = f"={sanitize_text(str(detail['input']))}" if isinstance(detail["input"], int | float) else ""
        raise FieldError(name, f"{location}{value} {reason}. {_describe_field(schema, name)}") from None


def _decode_base64(field: str, value: object) -> object:
    return decode_base64(field, [value]) if isinstance(value, str) else value


def _expand_sampler(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace a compound sampler name by the fields that it implies. Explicit fields take precedence."""
    if not isinstance(name := fields.get("sampler"), str):
        return fields
    implied = aliases.expand_sampler_name(name)
    schedule = implied.get("schedule")
    if schedule and _parse_choice("schedule", fields.get("schedule", schedule)) != schedule:
        message = f"sampler={sanitize_text(name)} implies schedule={schedule}. Remove schedule."
        raise FieldError("schedule", message, "conflict")
    return fields | implied | fields | {"sampler": implied.get("sampler", name)}


def _parse_choice(name: str, value: object) -> str:
    choices = _CHOICES[name]
    if not isinstance(value, str):
        raise FieldError(name, f"{name} must be a string. {aliases.suggest_choices('', choices)}")
    if choice := aliases.find_name(value, choices, aliases.VALUE_ALIASES.get(name)):
        return choice
    raise FieldError(name, f"Unknown {name} {sanitize_text(value)}. {aliases.suggest_choices(value, choices)}")


def _parse_entries(name: str, value: object) -> list[object]:
    """Return the entries of `loras` or `controlnets` with each object as a dict, for pydantic to validate."""
    if not _is_list(value):
        raise FieldError(name, f"{name} must be a list. {_describe_field(GenerateRequest, name)}")
    schema = _ENTRY_FORMATS[name].schema
    return [item if isinstance(item, schema) else _parse_entry(name, index, item) for index, item in enumerate(value)]


def _parse_entry(name: str, index: int, item: object) -> dict[str, Any]:
    schema, required_keys, example = _ENTRY_FORMATS[name]
    pairs = [(key, value) for key, value in _get_pairs(item) if value is not None]
    entry = dict(pairs)
    has_valid_keys = len(entry) == len(pairs) and required_keys <= entry.keys() <= schema.model_fields.keys()
    if not has_valid_keys or any(isinstance(value, bool) for value in entry.values()):
        keys = f" It has: {sanitize_text(', '.join(str(key) for key, _ in pairs))}." if pairs else ""
        raise FieldError(name, f"{name}[{index}] must be an object such as {example}.{keys}")
    return entry


def _get_pairs(item: object) -> Iterable[tuple[str, Any]]:
    """Return the pairs of an object, and none for any other value."""
    return item.items() if isinstance(item, dict) else item if isinstance(item, JsonObject) else ()


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) and not isinstance(value, JsonObject)


def _format_key(key: int | str) -> str:
    return f"[{key}]" if isinstance(key, int) else f".{key}"


def _are_equal_scalars(first: object, second: object) -> bool:
    return not any(isinstance(value, list | tuple | np.ndarray) for value in (first, second)) and first == second


def _describe_field(schema: type[BaseModel], name: str) -> str:
    return f"({name}: {schema.model_fields[name].description})"
