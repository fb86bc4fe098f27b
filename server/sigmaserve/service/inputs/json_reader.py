"""Reads a JSON body of any size in short steps.

`json.loads` and `b64decode` hold the GIL until they return, so one call on a large body would block the event loop
even from a thread. Only an embedded file can be large. It is cut out and decoded in chunks, and `json.loads` gets
the remaining text, whose size is limited.
"""

import codecs
import itertools
import json
import re
import string
import uuid
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

from sigmaserve.errors import FieldError
from sigmaserve.service.cancellation import raise_if_cancelled

MAX_TEXT_LENGTH = 2**21  # Of a body, apart from its files.
MAX_STRING_LENGTH = 2**18  # The longest prompt fits, even with every character escaped as a surrogate pair.
_MAX_STRING_COUNT = 10_000
_MAX_VALUE_COUNT = 100_000  # Two bytes of JSON can become a 56-byte Python object.
_CHUNK_BYTES = 2**16
_MAX_ESCAPE_LENGTH = len(r"\u0000")

_VALUE_SEPARATOR = re.compile(r"\s*+:\s*+(\[?)\s*+")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NON_BASE64_BYTES = bytes(byte for byte in range(128) if chr(byte) not in f"{string.ascii_letters}{string.digits}+/-_")


class JsonObject(tuple[tuple[str, Any], ...]):
    """The (key, value) pairs of a JSON object. A dict would silently drop duplicate keys."""


_SHORT_BODY_DECODER = json.JSONDecoder(object_pairs_hook=JsonObject)


def load_json(body: bytes, resolve_file_field: Callable[[str, bool], str]) -> Any:
    """Parse `body`. A string longer than `MAX_STRING_LENGTH` must be a base64 file, and is returned as bytes.

    Args:
        resolve_file_field: Takes the key of such a string, and whether the string is an item of that key's list.
            Returns the field, or raises if it takes no such file.
    """

    def restore_file(value: Any) -> Any:
        return files.get(value, value) if isinstance(value, str) else value

    def build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        return JsonObject(
            (key, list(map(restore_file, value)) if files and isinstance(value, list) else restore_file(value))
            for key, value in pairs
        )

    try:
        if len(body) <= _MAX_STRING_COUNT and body.strip():  # So short a body can exceed no limit.
            return _SHORT_BODY_DECODER.decode(body.decode(json.detect_encoding(body), "surrogatepass"))
        text, files = _extract_files(body, resolve_file_field)
        if not text or text.isspace():
            raise _create_json_error("is empty. Send a JSON object; {} gives the defaults")
        # A long integer is slow to parse, and a Python callback lets other threads take the GIL.
        return json.loads(text, object_pairs_hook=build_object, parse_int=lambda digits: int(digits))
    except json.JSONDecodeError as error:
        raise _create_json_error(f"is not valid JSON: {error}") from None
    except UnicodeError:
        raise _create_json_error("is not valid JSON: it is not UTF-8, UTF-16 or UTF-32") from None
    except (ValueError, RecursionError):
        raise _create_json_error("is nested too deeply, or has too long a number") from None


def decode_base64(field: str, pieces: Iterable[str]) -> bytes:
    """Decode the concatenation of `pieces`. Accepts a `data:` URI, line breaks, both alphabets and no padding."""
    chunks: list[bytes] = []
    remainder = b""
    message = f"{field} is not base64. Send the file's bytes in base64, not a path or URL."
    for piece in pieces:
        _, comma, text = piece.rpartition(",")
        if comma:
            chunks, remainder = [], b""
        if not text.isascii():
            raise FieldError(field, message)
        data = remainder + text.encode().translate(_URL_SAFE_TO_STANDARD, _NON_BASE64_BYTES)
        end = len(data) // 4 * 4
        chunks.append(b64decode(data[:end]))
        remainder = data[end:]
    if len(remainder) == 1:
        raise FieldError(field, message)
    return b"".join([*chunks, b64decode(remainder + b"==")])  # Joining large bytes objects releases the GIL.


def split_into_chunks(data: bytes) -> Iterator[bytes]:
    """Yield `data` in chunks, until the request is cancelled."""
    for start in range(0, len(data), _CHUNK_BYTES):
        raise_if_cancelled()
        yield data[start : start + _CHUNK_BYTES]


def _extract_files(body: bytes, resolve_file_field: Callable[[str, bool], str]) -> tuple[str, dict[str, bytes]]:
    """Return the text of `body` with a unique marker in place of each long string, and the files by marker."""
    segments: list[str] = []  # The text between quotes. Those at odd indices are the contents of strings.
    files: dict[str, bytes] = {}
    text_length = value_count = 0
    key, is_in_list = "", False  # The key of the next string, or of the list of strings that it continues.
    for index, group in itertools.groupby(_split_at_quotes(body), itemgetter(0)):
        is_string, pieces, segment = index % 2, map(itemgetter(1), group), ""
        for piece in pieces:
            segment += piece
            if not is_string:
                value_count += sum(map(piece.count, ",[{"))
            elif len(segment) > MAX_STRING_LENGTH:
                field = resolve_file_field(_unescape(key), is_in_list)
                file = decode_base64(field, map(_unescape, itertools.chain([segment], pieces)))
                segment = uuid.uuid4().hex
                files[segment] = file
            if value_count > _MAX_VALUE_COUNT or index > 2 * _MAX_STRING_COUNT:
                raise _create_json_error(f"has more than {_MAX_VALUE_COUNT} values or {_MAX_STRING_COUNT} strings")
            if text_length + len(segment) > MAX_TEXT_LENGTH:
                raise _create_json_error(f"has more than {MAX_TEXT_LENGTH} characters apart from its files")
        if not is_string and not (is_in_list and segment.strip() == ","):
            separator = _VALUE_SEPARATOR.fullmatch(segment) if segments else None
            key, is_in_list = (segments[-1], bool(separator[1])) if separator else ("", False)
        segments.append(segment)
        text_length += len(segment)
    return '"'.join(segments), files


def _split_at_quotes(body: bytes) -> Iterator[tuple[int, str]]:
    """Yield (the number of preceding unescaped quotes, a piece of text). No piece ends inside an escape sequence."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(body))("surrogatepass")
    quote_count, remainder = 0, ""
    for chunk in itertools.chain(split_into_chunks(body), [b""]):
        text = remainder + decoder.decode(chunk, final=not chunk)
        # In `masked`, every quote is a delimiter and every backslash starts an escape sequence.
        masked = text.replace("\\\\", "__").replace('\\"', "__") if "\\" in text else text
        last_escape = masked.rfind("\\", 1 - _MAX_ESCAPE_LENGTH) if chunk else -1
        end = len(text) if last_escape < 0 else last_escape
        start = 0
        while (quote := masked.find('"', start, end)) >= 0:
            yield quote_count, text[start:quote]
            quote_count, start = quote_count + 1, quote + 1
        yield quote_count, text[start:end]
        remainder = text[end:]


def _unescape(piece: str) -> str:
    try:
        return str(json.loads(f'"{piece}"')) if "\\" in piece else piece
    except json.JSONDecodeError as error:
        raise _create_json_error(f"is not valid JSON: {error.msg.removesuffix(' at')} in a string") from None


def _create_json_error(predicate: str) -> FieldError:
    return FieldError(None, f"The body {predicate}.", "invalid_json")
