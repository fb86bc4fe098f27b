"""Splits the lines of a text, CSV or TSV prompts file into cells. A quoted cell of several lines counts as one line."""

import csv
import logging
from collections.abc import Iterator
from typing import NamedTuple

from sigmaserve.bulk.rows import Cells, LineError, find_column_field, is_prompt_column

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 10  # A table may have a title above its header.
_MAX_RECORD_LINES = 200  # Bounds the search for a closing quote.
_HEADER_HINT = (
    "Start the file with a header that names the column prompt, or rename it to .txt if each line is a prompt"
)


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    start: int  # The index of its first line.
    stop: int


def parse_table(lines: list[str], suffix: str) -> dict[int, Cells]:
    """Return the cells of each row by line number. Without a header of several columns, a whole line is a prompt."""
    lines = [line.rstrip(" \n") + "\n" for line in lines]  # A space after a closing quote is an error in strict mode.
    is_table = suffix in (".csv", ".tsv")
    header = _find_header(lines, is_table)
    if header is None and is_table:
        _check_single_column(lines, is_tsv=suffix == ".tsv")
    if header and any(map(str.strip, lines[: header.start])):
        logger.warning("The prompts file has its header on line %d; ignoring the lines above it", header.start + 1)
    first_line_number, body = (header.start + 2, lines[header.stop :]) if header else (1, lines)
    if header is None or len(header.names) == 1:
        prompts = enumerate(_read_single_column(body, is_table), first_line_number)
        return {line_number: [("prompt", _collapse_whitespace(prompt))] for line_number, prompt in prompts}
    records = enumerate(_read_records(body, header.delimiter), first_line_number)
    return {line_number: _name_cells(line_number, cells, header.names) for line_number, cells in records}


def _find_header(lines: list[str], is_table: bool) -> _Header | None:
    for start in range(min(len(lines), _MAX_HEADER_LINE)):
        records = [(*_read_record(lines, start, delimiter), delimiter) for delimiter in _DELIMITERS]
        candidates = [_Header(names, delimiter, start, stop) for names, stop, delimiter in records if names]
        candidates = [header for header in candidates if any(map(is_prompt_column, header.names))]
        header = max(candidates, key=lambda header: len(header.names), default=None)
        if header and _is_header(header, lines, is_table):
            return header
    return None


def _is_header(header: _Header, lines: list[str], is_table: bool) -> bool:
    """Tell a header from a prompt such as `a poster, caption, red`. Raise `LineError` if it could be either."""
    names = [name for name in header.names if name]
    known_count = sum(find_column_field(name) is not None or name.lower() == "id" for name in names)
    is_first_row = not "".join(lines[: header.start]).strip(f"{_DELIMITERS} \n")
    names_prompt = any("prompt" in name.lower() for name in filter(is_prompt_column, names))
    if is_first_row and (known_count == len(names) or (names_prompt and known_count > 1)):
        return True
    if not is_table and (header.delimiter != "\t" or len(names) == 1):
        return False
    if _is_prose(lines[header.start], header.delimiter):
        is_plausible = names_prompt or (is_first_row and known_count > 1)
        return is_plausible and (_has_matching_rows(header, lines) or (names_prompt and known_count > 1))
    if len(names) == 1:  # `caption` or `text` is also a possible prompt, unless a title is set apart above it.
        previous_line, next_line = lines[header.start - 1], "".join(lines[header.stop : header.stop + 1])
        is_header = names_prompt or bool(next_line.strip() and previous_line.lstrip(' ,;\t"')[0] in "#\n")
    else:
        is_header = known_count > 1 or (names_prompt and is_first_row) or _has_matching_rows(header, lines)
    if not is_header:
        raise LineError(header.start + 1, f"this could be a header or a prompt. {_HEADER_HINT}")
    return True


def _is_prose(line: str, delimiter: str) -> bool:
    """People write a space after a comma, and programs do not."""
    return delimiter != "\t" and f"{delimiter} " in line


def _has_matching_rows(header: _Header, lines: list[str]) -> bool:
    """Return whether there are rows below the header, each with a cell for every named column and no text beyond."""
    rows = [cells for cells in _read_records(lines[header.stop :], header.delimiter) if cells and any(cells)]
    name_count = sum(map(bool, header.names))
    return bool(rows) and all(len(cells) >= name_count and not any(cells[len(header.names) :]) for cells in rows)


def _check_single_column(lines: list[str], *, is_tsv: bool) -> None:
    """Reject a table without a prompt column. Prompts contain commas too, but not as many in every row."""
    first_line = next(filter(str.strip, lines), "")
    for delimiter in _DELIMITERS:
        rows = [list(filter(None, cells)) for cells in _read_records(lines, delimiter) if cells and any(cells)]
        cell_counts = set(map(len, rows))
        if max(cell_counts, default=0) < 2:
            continue
        has_header = len(rows[0]) > 1 and any(map(find_column_field, rows[0])) and not _is_prose(first_line, delimiter)
        if has_header or (len(rows) > 1 and len(cell_counts) == 1) or (is_tsv and delimiter == "\t"):
            raise LineError(1, f"the table has several columns, and none is named prompt. {_HEADER_HINT}")


def _read_record(lines: list[str], start: int, delimiter: str) -> tuple[list[str] | None, int]:
    """Return the cells of the record at `lines[start]`, or None if its quotes are invalid, and the next index."""
    remaining_lines = (lines[index] for index in range(start, min(len(lines), start + _MAX_RECORD_LINES)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return list(map(_collapse_whitespace, next(reader))), start + reader.line_num
    except csv.Error:
        # Many programs write TSV without quoting, so a quote is then part of the text.
        return list(map(_collapse_whitespace, lines[start].split("\t"))) if delimiter == "\t" else None, start + 1


def _read_records(lines: list[str], delimiter: str) -> Iterator[list[str] | None]:
    index = 0
    while index < len(lines):
        cells, index = _read_record(lines, index, delimiter)
        yield cells


def _read_single_column(lines: list[str], is_table: bool) -> Iterator[str]:
    """Yield whole lines. Spreadsheets quote a cell that has commas, and append delimiters for empty cells."""
    lines = [line.strip() + "\n" for line in lines]
    index = 0
    while index < len(lines):
        prompt, next_index = lines[index].rstrip(",;\t\n" if is_table else "\n"), index + 1
        for delimiter in ",;" if prompt.startswith('"') else "":
            cells, stop = _read_record(lines, index, delimiter)
            if cells and not any(cells[1:]) and (is_table or stop == index + 1):
                prompt, next_index = cells[0], stop
        index = next_index
        yield prompt


def _name_cells(line_number: int, cells: list[str] | None, names: list[str]) -> Cells:
    """Pair each non-empty cell with its column's name. Empty prompt cells stay, so that no other column applies."""
    if cells is None:
        raise LineError(line_number, 'a quote is unbalanced. Quote the whole cell, and write each " in it as ""')
    if any(cells[len(names) :]):
        raise LineError(line_number, f"the row has more cells than the header's {len(names)}; quote its prompt")
    columns = enumerate(zip(names, cells, strict=False), 1)
    return [(name or f"(column {number})", cell) for number, (name, cell) in columns if cell or is_prompt_column(name)]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
