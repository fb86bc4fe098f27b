"""Separates an image file's pixel data from its metadata.

Pillow parses metadata while it opens a file, and rejects the file if that is invalid or large. Its only remedies are
process-wide settings. So Pillow gets the pixel data alone, and the metadata that affects the display is read here.
"""

import contextlib
import io
import itertools
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import ExifTags, TiffImagePlugin

from sigmaserve_models.utils.exif import read_ifd

Info = dict[str, Any]  # With the keys of Pillow's `Image.info`, and "cicp" and "nclx" for H.273 code points.

_MAX_CHUNK_COUNT = 2**17  # Each chunk, segment or strip costs a Python loop iteration, here and in Pillow.
_MAX_METADATA_BYTES = 2**24  # Of one PNG chunk, before and after decompression.

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA_TYPES = (b"iCCP", b"cICP", b"sRGB", b"gAMA", b"cHRM", b"eXIf")
_PNG_TEXT_TYPES = (b"tEXt", b"zTXt", b"iTXt")
_PNG_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp", b"sigmaserve")
_PNG_COLOR_KEY_SIZES = {b"\0": 2, b"\2": 6}  # The size of tRNS, by color type.

_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]")  # Those that have a length field.
_MAX_JPEG_JUNK_BYTES = 2**20  # Between segments. Decoders skip it, but the search holds the GIL.
_JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
# The application segments that determine the color space, by marker: the prefix and the minimum size.
_JPEG_COLOR_SEGMENTS = {0xE0: (b"JFIF", 14), 0xE2: (b"ICC_PROFILE\0", 14), 0xEE: (b"Adobe", 12)}

_WEBP_METADATA_KEYS = {b"ICCP": "icc_profile", b"EXIF": "exif", b"XMP ": "xmp"}

# The size, sample layout, compression, strips, tiles, palette, JPEG tables and YCbCr parameters.
_TIFF_PIXEL_TAGS = {
    *(256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 332, 338, 339),
    *(347, *range(512, 522), *range(529, 533)),
}


class ChunkCountError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"has more than {_MAX_CHUNK_COUNT} chunks")


class SplitFile(NamedTuple):
    pixel_data: bytes  # A file of the same format.
    info: Info
    # If the first frame of an APNG does not fill its canvas: the canvas size, and the frame's offset.
    canvas: tuple[tuple[int, int], tuple[int, int]] | None = None


def split_metadata(data: bytes) -> SplitFile:
    """Remove the metadata of a PNG, JPEG, WebP, GIF, TIFF, AVIF or HEIF file. Other data is returned unchanged."""
    if data.startswith(_PNG_SIGNATURE):
        return _split_png(data)
    if data.startswith(b"\xff\xd8\xff"):
        return _split_jpeg(data)
    if data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X":  # Only the extended format has metadata.
        return _split_webp(data)
    if data.startswith((b"GIF87a", b"GIF89a")):
        return _split_gif(data)
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _split_tiff(data)
    if data[4:8] == b"ftyp":
        return _split_heif(data)
    return SplitFile(data, {})


class _PngChunk(NamedTuple):
    type: bytes
    body: memoryview
    stored: memoryview  # With the length, the type and the checksum.

    @property
    def has_valid_checksum(self) -> bool:
        return zlib.crc32(self.stored[4:-4]).to_bytes(4) == self.stored[-4:]


def _iter_png_chunks(data: bytes) -> Iterator[_PngChunk]:
    view, start = memoryview(data), len(_PNG_SIGNATURE)
    for _ in range(_MAX_CHUNK_COUNT):
        chunk_type, end = data[start + 4 : start + 8], start + 12 + int.from_bytes(data[start : start + 4])
        if not chunk_type.isalpha() or chunk_type == b"IEND":
            return
        yield _PngChunk(chunk_type, view[start + 8 : end - 4], view[start:end])
        start = end
    raise ChunkCountError


def _encode_png_chunk(chunk_type: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + chunk_type + body + zlib.crc32(chunk_type + body).to_bytes(4)


def _extract_first_frame(chunks: list[_PngChunk]) -> tuple[bytes, bytes] | None:
    """Return the size and offset fields and an IDAT chunk of an APNG's first frame, if its IDAT is only a fallback.

    `chunks` are the acTL, IDAT, fcTL and fdAT chunks. The fallback stands in for an invalid animation.
    """
    types = [chunk.type for chunk in chunks]
    if types[:2] != [b"acTL", b"IDAT"] or types.count(b"acTL") > 1:
        return None
    frames = [chunk for chunk in chunks if chunk.type in (b"fcTL", b"fdAT")]
    is_valid = (
        [(chunk.type, len(chunk.body)) for chunk in frames[:1]] == [(b"fcTL", 26)]
        and types.count(b"fcTL") == int.from_bytes(chunks[0].body[:4])
        and all(int.from_bytes(chunk.body[:4]) == index for index, chunk in enumerate(frames))
    )
    parts = itertools.takewhile(lambda chunk: chunk.type == b"fdAT", frames[1:])
    if is_valid and (pixels := b"".join(chunk.body[4:] for chunk in parts)):
        return bytes(frames[0].body[4:20]), _encode_png_chunk(b"IDAT", pixels)
    return None


def _split_png(data: bytes) -> SplitFile:
    """Keep the first frame, and the header, palette and transparency that it needs."""
    tables: dict[bytes, memoryview] = {}
    metadata: dict[bytes, _PngChunk] = {}  # The first valid chunk of each type or keyword.
    image_chunks = []
    for chunk in _iter_png_chunks(data):
        if chunk.type in (b"acTL", b"IDAT", b"fcTL", b"fdAT"):
            image_chunks.append(chunk)
        elif chunk.type in (b"IHDR", b"PLTE") or (chunk.type == b"tRNS" and chunk.has_valid_checksum):
            tables.setdefault(chunk.type, chunk.stored)
        elif chunk.type in (*_PNG_METADATA_TYPES, *_PNG_TEXT_TYPES) and chunk.has_valid_checksum:
            keyword = bytes(chunk.body[:80]).partition(b"\0")[0]
            if chunk.type in _PNG_METADATA_TYPES or keyword in _PNG_KEYWORDS:
                metadata.setdefault(chunk.type if chunk.type in _PNG_METADATA_TYPES else keyword, chunk)

    header, canvas = bytes(tables.pop(b"IHDR", b"")), None
    if len(tables.get(b"tRNS", b"")) < 12 + _PNG_COLOR_KEY_SIZES.get(header[17:18], 0):
        tables.pop(b"tRNS", None)
    pixels: list[bytes | memoryview] = [chunk.stored for chunk in image_chunks if chunk.type == b"IDAT"]
    if first_frame := _extract_first_frame(image_chunks):
        region, pixels = first_frame[0], [first_frame[1]]
        if region[:8] != header[8:16]:
            canvas = struct.unpack(">II", header[8:16]), struct.unpack(">II", region[8:])
            header = _encode_png_chunk(b"IHDR", region[:8] + header[16:21])
    info: Info = {}
    for key, chunk in metadata.items():
        with contextlib.suppress(ValueError, struct.error, zlib.error):
            info |= _parse_png_metadata(key, chunk.type, bytes(chunk.body[:_MAX_METADATA_BYTES]))
    return SplitFile(b"".join([_PNG_SIGNATURE, header, *tables.values(), *pixels]), info, canvas)


def _parse_png_metadata(key: bytes, chunk_type: bytes, body: bytes) -> Info:
    value = body.partition(b"\0")[2]  # After the keyword or the profile name.
    match chunk_type:
        case b"iCCP":
            return {"icc_profile": _inflate(value[1:])}
        case b"cICP":
            return {"cicp": struct.unpack("BBxB", body)}
        case b"sRGB":
            return {"srgb": True}
        case b"gAMA":
            return {"gamma": struct.unpack(">I", body)[0] / 1e5}
        case b"cHRM":
            return {"chromaticity": tuple(number / 1e5 for number in struct.unpack(">8I", body))}
        case b"eXIf":
            return {"exif": body}
        case b"zTXt":
            value = _inflate(value[1:])
        case b"iTXt":
            _, _, text = value[2:].split(b"\0", 2)  # After the language tag and the translated keyword.
            value = text if value.startswith(b"\0") else _inflate(text)
    if key == b"exif":  # Usually a user's text, which must not replace an eXIf chunk.
        return {"exif": value} if read_ifd(value.removeprefix(b"Exif\0\0")).entries else {}
    return {key.decode(): value.decode(errors="replace")}


def _inflate(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_METADATA_BYTES)


def _split_jpeg(data: bytes) -> SplitFile:
    output, exif, start = io.BytesIO(), io.BytesIO(), 2
    output.write(data[:start])
    info: Info = {}
    search_budget = _MAX_JPEG_JUNK_BYTES
    for _ in range(_MAX_CHUNK_COUNT):
        match = _JPEG_MARKER.search(data, start, start + search_budget)
        if match is None or match[0] == b"\xff\xda":  # The first scan ends the header.
            output.write(memoryview(data)[match.start() :] if match else b"")
            return SplitFile(output.getvalue(), info | {"exif": exif.getvalue()})
        search_budget -= match.start() - start
        marker, start = match[0][1], match.end() + max(2, int.from_bytes(data[match.end() : match.end() + 2]))
        body = data[match.end() + 2 : start]
        if marker == 0xE1 and body.startswith(b"Exif\0\0"):
            exif.write(body[6:])
        elif marker == 0xE1 and body.startswith(_JPEG_XMP_PREFIX):
            info["xmp"] = body
        elif marker in _JPEG_COLOR_SEGMENTS:
            prefix, min_size = _JPEG_COLOR_SEGMENTS[marker]
            if body.startswith(prefix) and len(body) >= min_size:
                output.write(data[match.start() : start])
        elif marker < 0xE0:
            output.write(data[match.start() : start])
    raise ChunkCountError


def _split_webp(data: bytes) -> SplitFile:
    chunks, start, file_end = io.BytesIO(), 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    info: Info = {}
    for _ in range(_MAX_CHUNK_COUNT):
        if start + 8 > file_end:
            return SplitFile(
                b"".join([b"RIFF", struct.pack("<I", 4 + chunks.tell()), b"WEBP", chunks.getbuffer()]), info
            )
        chunk_type, size = struct.unpack_from("<4sI", data, start)
        end = start + 8 + size + size % 2
        if chunk_type in _WEBP_METADATA_KEYS:
            info.setdefault(_WEBP_METADATA_KEYS[chunk_type], data[start + 8 : start + 8 + size])
        else:
            chunks.write(memoryview(data)[start:end])
        start = end
    raise ChunkCountError


def _split_gif(data: bytes) -> SplitFile:
    """Before the first frame, keep only the graphic control extension, which holds the transparent index."""
    flags = int.from_bytes(data[10:11])
    start = header_end = 13 + (6 << (flags & 7) if flags & 0x80 else 0)  # After the global color table.
    control, is_in_extension = b"", False
    for _ in range(_MAX_CHUNK_COUNT):
        byte = data[start : start + 1]
        if is_in_extension and byte:  # The size of a sub-block. Size 0 ends the extension.
            start, is_in_extension = start + 1 + byte[0], bool(byte[0])
        elif byte in (b",", b";", b""):
            return SplitFile(b"".join([data[:header_end], control, memoryview(data)[start:]]), {})
        elif byte == b"!":
            control = data[start : start + 7] + b"\0" if data.startswith(b"\xf9\4", start + 1) else control
            start, is_in_extension = start + 2, True
        else:
            start += 1
    raise ChunkCountError


def _split_tiff(data: bytes) -> SplitFile:
    """Overwrite the first directory with its pixel tags. Values stay where they are, so their offsets hold."""
    offset, count_format, entries = read_ifd(data)
    pixel_entries = [entries[tag] for tag in sorted(entries.keys() & _TIFF_PIXEL_TAGS)]
    if any(entry.value_count > _MAX_CHUNK_COUNT for entry in pixel_entries):
        raise ChunkCountError
    records = [entry.record for entry in pixel_entries]
    next_offset = bytes(8 if count_format.endswith("Q") else 4)
    directory = b"".join([struct.pack(count_format, len(records)), *records, next_offset])
    tags = {"icc_profile": ExifTags.Base.InterColorProfile, "xmp": ExifTags.Base.XMLPacket}
    info = {key: bytes(entries[tag].value) for key, tag in tags.items() if tag in entries}
    view = memoryview(data)
    return SplitFile(b"".join([view[:offset], directory, view[offset + len(directory) :]]), info | {"exif": data})


def _split_heif(data: bytes) -> SplitFile:
    """Rename the `cdsc` references, which attach metadata to an image. The orientation is a property, so it stays.

    pi-heif crashes the process on an attached item whose type is not UTF-8, so only `mdat` boxes are left unsearched.
    """
    output, start = io.BytesIO(), 0
    info: Info = {}
    for _ in range(_MAX_CHUNK_COUNT):
        if start >= len(data):
            return SplitFile(output.getvalue(), info)
        size = int.from_bytes(data[start : start + 4])
        size = int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        end = start + size if size >= 8 else len(data)
        if data.startswith(b"mdat", start + 4):
            output.write(memoryview(data)[start:end])
        else:
            box = data[start:end]
            output.write(box.replace(b"cdsc", b"skip"))
            offset = box.find(b"colrnclx")
            if 0 <= offset <= len(box) - 12:  # The decoder applies the matrix and the range.
                info.setdefault("nclx", (*struct.unpack_from(">HH", box, offset + 8), 1))
        start = end
    raise ChunkCountError
