"""Parses a multipart form in short steps, so that a thread that does so never holds the GIL for long."""

import io
import logging
from collections.abc import Iterable

from python_multipart.exceptions import DecodeError, FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.cancellation import raise_if_cancelled
from sigmaserve.service.inputs.json_reader import MAX_STRING_LENGTH, MAX_TEXT_LENGTH, decode_base64, split_into_chunks
from sigmaserve.service.inputs.parser import resolve_file_field

FormFields = list[tuple[str, str | bytes]]  # In order. A file's value is its content.

_MAX_PART_COUNT = 1120  # A list has one part for each item, and `sigmas` may have a thousand.

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its messages quote client text.


def parse_form(content_type: str, chunks: Iterable[bytes]) -> FormFields:
    """Return the fields. A text field longer than `MAX_STRING_LENGTH` must be a base64 file, and is decoded."""
    parts: list[Field | File] = []
    is_complete = False

    def add_part(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > _MAX_PART_COUNT:
            raise _create_form_error(f"has more than {_MAX_PART_COUNT} fields")

    def mark_complete() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        config = {"MAX_MEMORY_FILE_SIZE": None}  # Uploaded files are never written to disk.
        parser = FormParser("multipart/form-data", add_part, add_part, mark_complete, boundary, config=config)
        for chunk in chunks:
            raise_if_cancelled()
            parser.write(chunk)
        if not is_complete:
            raise _create_form_error("ends before its closing boundary")
        fields = [_read_part(part) for part in parts if isinstance(part, Field) or part.file_name or part.size]
    except (FormParserError, DecodeError) as error:
        raise _create_form_error(f"is malformed: {sanitize_text(str(error))}") from None
    finally:
        parts.clear()  # The parser's callbacks form a cycle, which would keep the files in memory.
    if sum(len(name) + len(value) for name, value in fields if isinstance(value, str)) > MAX_TEXT_LENGTH:
        raise _create_form_error(f"has more than {MAX_TEXT_LENGTH} characters apart from its files")
    return fields


def _read_part(part: Field | File) -> tuple[str, str | bytes]:
    name = (part.field_name or b"").decode(errors="replace")
    if isinstance(part, File):
        with part.file_object as file:
            assert isinstance(file, io.BytesIO)
            return name, file.getvalue()
    value = part.value or b""
    part.set_none()
    if len(value) > MAX_STRING_LENGTH:
        field = resolve_file_field(name.rstrip("[]0123456789").rpartition("[")[2])  # As in images[][image_url].
        return name, decode_base64(field, (chunk.decode("latin-1") for chunk in split_into_chunks(value)))
    try:
        return name, value.decode()
    except UnicodeDecodeError:
        raise FieldError(sanitize_text(name), f"{sanitize_text(name)} is not valid UTF-8.", "invalid_form") from None


def _create_form_error(predicate: str) -> FieldError:
    return FieldError(None, f"The multipart form {predicate}.", "invalid_form")
