"""LoRAs written as text: A1111's `<lora:name:scale>` tags in a prompt, and lists in an option or a table cell."""

import json
import re
import unicodedata
from typing import Any

from pydantic import ValidationError

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.inputs.json_reader import JsonObject
from sigmaserve.service.inputs.schemas import MAX_LORA_SCALE, RequestLora

LITERAL_HINT = "set prompt_syntax=literal to keep it as text"

# `lyco` is A1111's alias. The closing bracket is optional, so that matching never backtracks and an unclosed tag is
# reported. Chinese and Japanese keyboards type the full-width punctuation.
_TAG = re.compile(r"[<\uff1c]\s*+(?:lora|lyco)\s*+[:\uff1a]([^<>\uff1c\uff1e]*+)([>\uff1e]?)", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(?:\d++[.,]?\d*+|[.,]\d++)(?:e[-+]?\d++)?", re.ASCII)
_LIST_SEPARATOR = re.compile(r"[;|\n]|(?<![\d:]),|,(?!\d++\s*+(?:[,;|\n]|$))")  # Not a decimal comma.
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")


def find_tags(text: str | None) -> list[str]:
    """Return the text of each tag, including malformed ones."""
    return [match[0] for match in _TAG.finditer(text or "")]


def extract_tags(text: str, field: str = "prompt") -> tuple[str, list[RequestLora]]:
    """Return `text` without its tags and the extra spaces that they leave, and their LoRAs."""
    remainder, *groups = _TAG.split(text)
    pieces, loras = [remainder], []
    for body, closing_bracket, following in zip(groups[::3], groups[1::3], groups[2::3], strict=True):
        subject = f"<lora:{sanitize_text(body)}{closing_bracket}"
        if not closing_bracket:
            raise FieldError(field, f"{subject} in {field} has no closing >. Add it, or {LITERAL_HINT}.")
        loras.append(_parse_lora(body, subject, field))
        if piece := following.lstrip(" ") if pieces[-1][-1:].isspace() else following:
            pieces.append(piece)
    return "".join(pieces).strip() if loras else text, loras


def parse_lora_list(text: str) -> list[Any]:
    """Return the value of `loras` for `style:0.8, detail`, for a sequence of tags, or for JSON."""
    if re.match(r"\s*+(\[\s*+[]{\"']|\{)", text):  # A name may start with a bracket, as in `[SDXL] style`.
        try:
            value = json.loads(text, object_pairs_hook=JsonObject)
        except (ValueError, RecursionError):
            message = f"loras={sanitize_text(text)} is not valid JSON. Use double quotes, or write style:0.8, detail."
            raise FieldError("loras", message) from None
        return value if isinstance(value, list) else [value]
    remainder, loras = extract_tags(text, "loras")
    items = filter(None, map(str.strip, _LIST_SEPARATOR.split(remainder)))
    return loras + [_parse_lora(item, sanitize_text(item), "loras") for item in items]


def _parse_lora(body: str, subject: str, field: str) -> RequestLora:
    """Parse NAME[:SCALE]. A1111's NAME:TEXT_ENCODER_SCALE:DENOISER_SCALE is accepted if the two are equal."""
    name, *arguments = re.split("[:\uff1a]", body)
    texts = [unicodedata.normalize("NFKC", argument).translate(_MINUS_SIGNS).strip().lower() for argument in arguments]
    if not name.strip() or not all(_NUMBER.fullmatch(text) for text in texts if text):
        raise FieldError(field, f"{subject} in {field} must be a name and an optional number, as in <lora:style:0.8>.")
    scales = {float(text.replace(",", ".")) for text in texts if text} or {1.0}
    if len(scales) > 1 or any(texts[2:]):
        message = f"{subject} in {field} has several values, but one scale applies to the denoiser and text encoders."
        raise FieldError(field, f"{message} Keep one.")
    try:
        return RequestLora(name=name.strip(), scale=scales.pop())
    except ValidationError as error:
        is_scale = error.errors()[0]["loc"] == ("scale",)
        reason = f"a scale outside −{MAX_LORA_SCALE} to {MAX_LORA_SCALE}" if is_scale else "an invalid name"
        raise FieldError(field, f"{subject} in {field} has {reason}.") from None
