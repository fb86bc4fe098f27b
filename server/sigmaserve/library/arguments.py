"""Converts the keyword arguments of `Studio`'s methods into requests."""

from pathlib import Path
from typing import Any

import numpy as np

from sigmaserve.errors import FieldError
from sigmaserve.service.inputs.lora_syntax import parse_lora_list
from sigmaserve.service.inputs.parser import decode_base64_fields, map_files, parse_fields
from sigmaserve.service.inputs.schemas import RANDOM_SEED, GenerateRequest


def parse_request(fields: dict[str, Any]) -> GenerateRequest:
    request = parse_fields(decode_base64_fields((name, _convert_value(name, value)) for name, value in fields.items()))
    for name in ("stream", "timeout"):
        if getattr(request, name):
            raise FieldError(name, f"{name} is supported only by the server. Omit it.", "unsupported_field")
    return request


def split_noise_batch(request: GenerateRequest) -> list[GenerateRequest]:
    """Return one request for each row of a `noise` of [n, channels, height, width]. Any other request stays whole."""
    noise, seed = request.noise, request.seed
    if not isinstance(noise, np.ndarray) or noise.ndim != 4 or not len(noise):
        return [request]
    if request.n not in (None, len(noise)):
        raise FieldError("n", f"n={request.n} conflicts with noise, which has {len(noise)} rows. Omit n.", "conflict")
    has_seed = seed not in (None, RANDOM_SEED)
    return [
        request.model_copy(update={"noise": row, "n": 1, "seed": (seed or 0) + index if has_seed else None})
        for index, row in enumerate(noise)
    ]


def _convert_value(name: str, value: Any) -> Any:
    """Read an image's path, and convert NumPy and torch values to the types of `GenerateRequest`."""
    if name in ("image", "mask", "reference_images", "reference_image", "controlnets"):
        value = map_files(name, value, _read_path)
    if name == "loras" and isinstance(value, str):
        return parse_lora_list(value)
    if name == "noise" and hasattr(value, "shape"):
        is_tensor = hasattr(value, "detach")  # It may be on a GPU, in bf16, or have a gradient.
        return np.ascontiguousarray(value.detach().float().cpu() if is_tensor else value, np.float32)
    return value.tolist() if hasattr(value, "tolist") else value


def _read_path(field: str, value: object) -> object:
    try:
        return Path(value).expanduser().read_bytes() if isinstance(value, str | Path) else value
    except OSError as error:
        raise FieldError(field, f"{field} must be a PIL image or a readable path: {error.strerror}.") from None
