"""Reads text files that users write."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from pathlib import Path

from sigmaserve_models.utils.errors import SetupError

# The first match applies: UTF-32's little-endian byte order mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "UTF-32": (BOM_UTF32_LE, BOM_UTF32_BE),
    "UTF-16": (BOM_UTF16_LE, BOM_UTF16_BE),
    "UTF-8": (BOM_UTF8,),
}


class TextDecodeError(SetupError):
    """The message names the line and the byte. The caller appends the fix."""


def read_text(path: Path, max_bytes: int, encoding: str | None = None) -> str:
    """Decode strictly: as the byte order mark declares, else as `encoding`, else as UTF-8. Line endings are kept."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise SetupError(f"{path} exceeds {max_bytes / 2**20:g} MB")
    encoding = next((name for name, bom in _BYTE_ORDER_MARKS.items() if content.startswith(bom)), encoding or "UTF-8")
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = len(re.findall(r"\r\n?|\n", content[: error.start].decode(encoding, errors="replace"))) + 1
        message = f"Line {line_number} of {path} is not {encoding}: it has the byte 0x{error.object[error.start]:02x}"
        raise TextDecodeError(message) from None
