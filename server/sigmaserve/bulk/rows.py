"""The request fields that a row of a prompts file sets, and how they combine with those of the run."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from sigmaserve.errors import ApiError, FieldError, sanitize_text
from sigmaserve.service.inputs.aliases import normalize_name
from sigmaserve.service.inputs.lora_syntax import parse_lora_list
from sigmaserve.service.inputs.parser import find_field, parse_fields
from sigmaserve.service.inputs.schemas import PROMPT_FIELDS, SIGMA_LIST_FIELDS
from sigmaserve_models.sampling.params import SAMPLER_OPTION_FIELDS, SAMPLING_FIELDS, SCHEDULE_OPTION_FIELDS
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS

logger = logging.getLogger(__name__)

Cells = Sequence[tuple[str, Any]]  # The (column name, value) pairs of one row.
RowFields = dict[str, Any]  # Validated request fields, which always include `prompt`.

# Normalized names. If a row has several, the first is its prompt.
_PROMPT_COLUMNS = ("prompt", "prompts", "positiveprompt", "positive", "caption", "text")
_COLUMN_ALIASES = dict.fromkeys(_PROMPT_COLUMNS, "prompt") | {
    "negative": "negative_prompt",
    "negativeprompts": "negative_prompt",
    "size": "size",
    "lora": "loras",
}
_SIZE_FIELDS = ("width", "height", "size")
_GUIDANCE_FIELDS = ("guidance", "guidance_scale", "true_cfg_scale")
_ROW_FIELDS = {
    *(*PROMPT_FIELDS, *_SIZE_FIELDS, *_GUIDANCE_FIELDS, *SAMPLING_FIELDS),
    *("strength", "loras", "prompt_syntax", "clip_skip", "guidance_rescale", "guidance_interval", "step_cache"),
}
_RUN_OPTIONS = {"seed": "--seeds", "n": "--seeds", "model": "the MODEL argument", "format": "--format"}
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")  # As R, pandas and spreadsheets write them.
_MAX_LISTED_ITEMS = 20


class LineError(Exception):
    """A line of a prompts file is invalid."""

    def __init__(self, line_number: int, reason: str) -> None:
        super().__init__(f"line {line_number}: {reason}")


@lru_cache(maxsize=1024)
def find_column_field(name: str) -> str | None:
    """Return the request field that a column's name stands for, or `size` for both width and height."""
    return _COLUMN_ALIASES.get(normalize_name(name)) or find_field(name)


def is_prompt_column(name: str) -> bool:
    return find_column_field(name) == "prompt"


def parse_rows(rows: Mapping[int, Cells]) -> dict[int, RowFields]:
    """Validate the rows, by line number. Log the ignored columns, and the rows that have no prompt, once each."""
    columns = {name: find_column_field(name) for cells in rows.values() for name, _ in cells}
    # A dataset's table gives the size of its own images.
    allowed_fields = _ROW_FIELDS - set(_SIZE_FIELDS) if "image" in columns.values() else _ROW_FIELDS
    used_columns = {name: field for name, field in columns.items() if field in allowed_fields}
    for cells in rows.values():  # Beside `prompt`, a `caption` or `text` column is metadata.
        names = [name for name, _ in cells if columns[name] == "prompt"]
        best_rank = min(map(_get_prompt_rank, names), default=0)
        for name in names:
            if _get_prompt_rank(name) > best_rank:
                used_columns.pop(name, None)
    parsed_rows, skipped_lines = {}, []
    for line_number, cells in rows.items():
        try:
            fields = _parse_row(cells, used_columns)
        except ApiError as error:
            raise LineError(line_number, str(error)) from None
        if fields:
            parsed_rows[line_number] = fields
        elif any(str(value).strip() for _, value in cells):
            skipped_lines.append(str(line_number))
    if ignored_columns := [name for name in columns if name not in used_columns]:
        logger.warning("Ignoring these columns of the prompts file: %s", _format_list(ignored_columns))
    if skipped_lines:
        logger.warning(
            "Skipping these lines of the prompts file, which have no prompt: %s", _format_list(skipped_lines)
        )
    return parsed_rows


def merge_row_fields(run_fields: Mapping[str, Any], row: RowFields) -> dict[str, Any]:
    """Return the fields of the run overridden by `row`, without those that the row's own choices rule out."""
    replaced: set[str] = set()
    if row.keys() & _GUIDANCE_FIELDS:
        replaced.update(_GUIDANCE_FIELDS)
    if row.keys() & SAMPLING_FIELDS:
        replaced.update(SAMPLING_FIELDS if "plan" in row else ["plan"])
    if "sampler" in row:
        replaced.update(set(SAMPLER_OPTION_FIELDS).difference(SAMPLER_OPTIONS.get(row["sampler"], ())))
    if "schedule" in row:
        replaced.update(set(SCHEDULE_OPTION_FIELDS).difference(SCHEDULE_OPTIONS.get(row["schedule"], ())))
    schedule_fields = {"steps", "schedule", *SCHEDULE_OPTION_FIELDS}
    if "sigmas" in row:
        replaced.update(schedule_fields)
    elif row.keys() & schedule_fields:
        replaced.add("sigmas")
    return {name: value for name, value in run_fields.items() if name not in replaced} | row


def split_sigmas(text: str) -> list[str]:
    """Split a list such as `[40, 5, 0.5]` or `40 5 0.5`."""
    return text.strip("[]() ").replace(",", " ").split()


@lru_cache(maxsize=1024)
def _get_prompt_rank(name: str) -> int:
    return _PROMPT_COLUMNS.index(normalize_name(name))


def _parse_row(cells: Cells, used_columns: Mapping[str, str]) -> RowFields | None:
    """Return None if the row has no prompt."""
    for name, value in cells:
        if value is not None and (option := _RUN_OPTIONS.get(find_column_field(name) or "")):
            reason = f"the column {sanitize_text(name)} cannot vary between rows. Remove or rename it, and use {option}"
            raise FieldError(name, reason)
    pairs = [(used_columns[name], value) for name, value in cells if name in used_columns and value is not None]
    if not any(field == "prompt" and str(value).strip() for field, value in pairs):
        return None
    pairs = [pair for field, value in pairs for pair in _convert_cell(field, value)]
    try:
        return parse_fields(pairs).get_set_fields()
    except FieldError as error:  # The request parser does not quote strings, and every cell of a table is one.
        if isinstance(value := dict(pairs).get(error.param or ""), str) and value not in str(error):
            raise FieldError(error.param, f"{sanitize_text(value)!r} is invalid: {error}") from None
        raise


def _convert_cell(field: str, value: Any) -> Iterable[tuple[str, Any]]:
    """Return the request fields of one cell, with numbers as a spreadsheet formats them converted."""
    if field == "size" and not isinstance(value, str):
        raise FieldError(field, 'size must be a string, such as "512x768"')
    if field in PROMPT_FIELDS or not isinstance(value, str):
        return [(field, value)]
    text = unicodedata.normalize("NFKC", value).strip().replace("−", "-")
    if text.lower() in _MISSING_VALUES:
        return []
    if field == "size":
        if size := re.fullmatch(r"(\d+) ?[xX×] ?(\d+)", text):
            return [("width", size[1]), ("height", size[2])]
        raise FieldError(field, f"size must be WIDTHxHEIGHT, such as 512x768; got {sanitize_text(text)}")
    if field == "loras":
        return [(field, parse_lora_list(value))]
    if field in SIGMA_LIST_FIELDS:
        if re.search(r"\d,\d", text) and re.search(r"\d[; ]+\d", text):
            raise FieldError(field, f"{field}={sanitize_text(text)} has decimal commas. Write it as 40 5 0.5")
        return [(field, split_sigmas(text))]
    return [(field, _normalize_number(field, text))]


def _normalize_number(field: str, text: str) -> str:
    """Remove an integer's thousands separator, and replace a decimal comma. Other text is unchanged."""
    is_integer = field in ("steps", "width", "height")
    if re.fullmatch(r"1[.,]000" if is_integer else r"[1-9]\d{0,2},\d{3}", text):
        raise FieldError(field, f"{field}={text} is ambiguous. Write it with no thousands separator, as 1000 or 1.5")
    if is_integer and (groups := re.fullmatch(r"([1-9])(?:[ ']|[.,](?!000))(\d{3})", text)):
        return groups[1] + groups[2]
    return re.sub(r"^(-?\d*),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", text)


def _format_list(items: list[str]) -> str:
    remainder = f", and {len(items) - _MAX_LISTED_ITEMS:,} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return ", ".join(map(sanitize_text, items[:_MAX_LISTED_ITEMS])) + remainder
