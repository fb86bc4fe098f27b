"""Reads a prompts file: plain lines, a CSV or TSV table, or JSON Lines."""

import contextlib
import io
import json
import re
from pathlib import Path

from sigmaserve.bulk.rows import Cells, LineError, RowFields, is_prompt_column, parse_rows
from sigmaserve.bulk.tables import parse_table
from sigmaserve.errors import sanitize_text
from sigmaserve.service.inputs.json_reader import JsonObject
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.text import TextDecodeError, read_text

_MAX_FILE_BYTES = 2**28
# Objects become tuples of pairs, since a dict would drop duplicate keys. NaN is how pandas writes a missing value.
_JSON_DECODER = json.JSONDecoder(
    object_pairs_hook=JsonObject, parse_constant=lambda name: None if name == "NaN" else name
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A Markdown fence around pasted text, or Excel's delimiter declaration. Each is read as an empty line.
_MARKUP_LINE = re.compile(r"(```\w*|sep=.?) *\n?")
_ENCODING_HINT = "Save the file as UTF-8 text, or name its encoding with --encoding, such as cp1252 or gbk"


def read_prompts(path: Path, encoding: str | None = None) -> dict[int, RowFields]:
    """Return the request fields of each row that has a prompt, by line number from 1. Raise `SetupError`."""
    try:
        text = read_text(path, _MAX_FILE_BYTES, encoding)
    except TextDecodeError as error:
        raise SetupError(f"{error}. {_ENCODING_HINT}") from None
    except (LookupError, UnicodeError):
        raise SetupError(f"--encoding {sanitize_text(str(encoding))} is not a text encoding, such as cp1252") from None
    try:
        rows = parse_prompts(text, path.suffix.lower())
    except LineError as error:
        raise SetupError(f"{path}, {error}") from None
    if not rows:
        raise SetupError(f"{path} contains no prompts")
    return rows


def parse_prompts(text: str, suffix: str) -> dict[int, RowFields]:
    """Parse the text of a prompts file whose name ends in `suffix`. Raise `LineError`."""
    # Concatenated files have several byte order marks. `str.splitlines` would also split inside a JSON string.
    lines = io.StringIO(text.replace("\ufeff", ""), newline=None).readlines()
    for line_number, line in enumerate(lines, 1):
        if "\0" in line or line.startswith("{\\rtf"):
            raise LineError(line_number, f"this is not plain text. {_ENCODING_HINT}")
    lines = ["\n" if _MARKUP_LINE.fullmatch(line) else line for line in lines]
    is_json = suffix in _JSON_SUFFIXES or _starts_with_json_row(lines)
    return parse_rows(_parse_json_lines(lines) if is_json else parse_table(lines, suffix))


def _starts_with_json_row(lines: list[str]) -> bool:
    """Recognize JSON Lines under any file name. A JSON object without a prompt key may itself be a prompt."""
    first_line = next(filter(None, map(str.strip, lines)), "")
    with contextlib.suppress(ValueError, RecursionError):
        return first_line.startswith("{") and any(map(is_prompt_column, json.loads(first_line)))
    return False


def _parse_json_lines(lines: list[str]) -> dict[int, Cells]:
    rows: dict[int, Cells] = {}
    for line_number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            value = _JSON_DECODER.decode(line.strip())
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise LineError(line_number, f"invalid JSON ({reason}). Write one complete object on each line") from None
        if not isinstance(value, tuple | str):
            raise LineError(line_number, 'expected a JSON object, such as {"prompt": "a fox"}')
        rows[line_number] = [("prompt", value)] if isinstance(value, str) else value
    return rows
