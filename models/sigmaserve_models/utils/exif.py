"""Reads the first image file directory (IFD) of a TIFF file or of EXIF data, which has the same layout.

Pillow's reader copies every value, and stops at the first invalid entry. This one copies none, and skips such entries.
"""

import contextlib
import re
import struct
from typing import Any, NamedTuple

from PIL import ExifTags

# In bytes, by field type.
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8}
_INTEGER_FORMATS = {3: "H", 4: "I", 8: "h", 9: "i"}
_MAX_ENTRY_COUNT = 4096  # libtiff's limit.


class IfdEntry(NamedTuple):
    record: memoryview  # The entry as it is stored.
    value: memoryview
    value_count: int
    integer: int | None  # The first value, if the type is a short or a long.


class Ifd(NamedTuple):
    offset: int
    count_format: str  # The `struct` format of the entry count at `offset`.
    entries: dict[int, IfdEntry]  # By tag.


def read_ifd(data: bytes) -> Ifd:
    """Return the valid entries. If `data` is not a TIFF structure, there are none."""
    byte_order, is_big_tiff = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    word = "Q" if is_big_tiff else "I"
    count_format, entry_format = byte_order + ("Q" if is_big_tiff else "H"), f"{byte_order}HH{word}{word}"
    word_size, entry_size = struct.calcsize(byte_order + word), struct.calcsize(entry_format)
    view, offset, entries = memoryview(data), 0, {}
    with contextlib.suppress(struct.error, OverflowError):
        (offset,) = struct.unpack_from(byte_order + word, data, word_size)
        (entry_count,) = struct.unpack_from(count_format, data, offset)
        for index in range(min(entry_count, _MAX_ENTRY_COUNT)):
            start = offset + struct.calcsize(count_format) + index * entry_size
            record = view[start : start + entry_size]
            tag, field_type, count, value_offset = struct.unpack(entry_format, record)
            size = count * _TYPE_SIZES.get(field_type, 0)
            value = (record[-word_size:] if size <= word_size else view[value_offset:])[:size]
            if 0 < size == len(value):
                code = _INTEGER_FORMATS.get(field_type)
                integer = struct.unpack_from(byte_order + code, value)[0] if code else None
                entries[tag] = IfdEntry(record, value, count, integer)
    return Ifd(offset, count_format, entries)


def read_exif_entry(info: dict[Any, Any], tag: int) -> IfdEntry | None:
    """Return an entry of the EXIF data in a Pillow `info` dictionary. Invalid data counts as absent."""
    exif = info.get("exif")
    if exif is None:  # ImageMagick writes three header lines, then hexadecimal digits.
        with contextlib.suppress(ValueError):
            exif = bytes.fromhex(str(info.get("Raw profile type exif", "")).split("\n", 3)[-1])
    if not isinstance(exif, bytes):
        return None
    return read_ifd(exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")).entries.get(tag)  # Some repeat it.


def read_orientation(info: dict[Any, Any]) -> int | None:
    """Return the orientation from the EXIF data in a Pillow `info` dictionary, or else from its XMP data."""
    if entry := read_exif_entry(info, ExifTags.Base.Orientation):
        return entry.integer
    xmp = info.get("XML:com.adobe.xmp") or info.get("xmp")
    match = re.search(r'tiff:Orientation(?:="|>)([0-9])', xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp))
    return int(match[1]) if match else None
