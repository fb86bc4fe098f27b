"""Writes the PNG file that `Image.save` writes. For a small image, that method costs more than the compression."""

import struct
import zlib

from PIL import Image

# Generated images barely compress, so a higher level costs time and saves almost nothing.
COMPRESS_LEVEL = 1
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOR_TYPE_BY_MODE = {"L": 0, "RGB": 2, "RGBA": 6}
_MAX_IDAT_BYTES = 2**16


def encode_png(image: Image.Image, text: dict[str, str]) -> bytes:
    """Return the file of an image in mode L, RGB or RGBA, with a tEXt chunk for each item of `text`, which is ASCII."""
    data = image.tobytes("zip", image.mode, False, COMPRESS_LEVEL)  # Pillow's PNG codec: row filters, then zlib.
    chunks = [
        b"IHDR" + struct.pack("!IIBB3x", *image.size, 8, _COLOR_TYPE_BY_MODE[image.mode]),
        *[f"tEXt{key}\0{value}".encode("ascii") for key, value in text.items()],
        *[b"IDAT" + data[start : start + _MAX_IDAT_BYTES] for start in range(0, len(data), _MAX_IDAT_BYTES)],
        b"IEND",
    ]
    framed = [(len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks]
    return b"".join([_SIGNATURE, *framed])
