"""Decoding images as a viewer displays them: with EXIF orientation applied, in sRGB, at 8 bits per channel."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pi_heif
from PIL import Image, ImageChops, ImageOps, UnidentifiedImageError

from sigmaserve_models.info import Pixels
from sigmaserve_models.utils.color import convert_to_srgb
from sigmaserve_models.utils.exif import read_orientation
from sigmaserve_models.utils.image_containers import ChunkCountError, SplitFile, split_metadata

# The contents of an image file, or a PIL image, which is never modified.
ImageSource = bytes | Image.Image

MAX_PIXELS = 64_000_000
MAX_SIDE = 16383  # WebP's limit, the lowest among the output formats.
# An allowlist, because Pillow decodes some other formats by running external programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By channel count.
_MAX_VALUE_BY_MODE = {"I": 65535, "F": 1}
_MAX_MASK_CHROMA = 32  # Between the channels of one pixel. Lossy codecs leave less than this in a gray image.
_TRANSPOSE_BY_ORIENTATION: dict[int | None, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()


class InvalidImageError(ValueError):
    """The message is a predicate, such as "is corrupt". The caller prepends the field or file name."""


class UnsupportedFormatError(InvalidImageError):
    """The data is in none of FORMATS."""


class ImageTooLargeError(InvalidImageError):
    """The image exceeds MAX_PIXELS or MAX_SIDE."""


def read_image_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and height before EXIF rotation, and check the limits. No pixel is decoded."""
    with _translate_errors():
        image, split_file = _open_image(source)
    return split_file.canvas[0] if split_file.canvas else image.size


def read_image_info(source: ImageSource) -> dict[Any, Any]:
    """Return the metadata, with the keys of Pillow's `Image.info`. No pixel is decoded."""
    with _translate_errors():
        image, split_file = _open_image(source)
    return image.info | split_file.info


def read_image(source: ImageSource, mode: str) -> Image.Image:
    """Decode into `mode`: L, RGB or RGBA. For L and RGB, transparent pixels are composited over white."""
    image = convert_to_srgb(_decode_image(source))
    image = (image if mode == "RGBA" else flatten_alpha(image, "white")).convert(mode)
    image.info = {}  # Otherwise saving would copy the stale ICC profile and the GPS metadata.
    return image


def read_control_map(source: ImageSource) -> Image.Image:
    """Decode into RGB over black, which means no edge, pose or depth. Values are data, so no ICC profile is applied."""
    image = _decode_image(source)
    return flatten_alpha(convert_to_srgb(image) if image.mode == "LAB" else image, "black").convert("RGB")


def read_mask(source: ImageSource) -> Image.Image:
    """Return the luminance over black, in mode L. Mask values are weights, so no ICC profile is applied.

    A binary mask of 0 and 1 is scaled to 0 and 255.
    """
    image = _decode_image(source, is_mask=True)
    if image.mode == "LAB":
        raise InvalidImageError("is in the Lab color space. Save it as grayscale")
    opaque = flatten_alpha(image, "black")
    if Image.getmodebase(opaque.mode) != "L":
        red, green, blue = opaque.convert("RGB").split()
        differences = (ImageChops.difference(*pair) for pair in ((red, green), (green, blue), (blue, red)))
        if any(any(difference.histogram()[_MAX_MASK_CHROMA:]) for difference in differences):
            raise InvalidImageError("has colored pixels. Mark the region to repaint in white, and the rest in black")
    mask = opaque.convert("L")
    if not mask.getbbox() and _get_alpha_mask(image):
        raise InvalidImageError("has only black and transparent pixels. Mark the region to repaint in white")
    return mask.point([0] + [255] * 255) if mask.getextrema()[1] == 1 else mask


def read_alpha_mask(source: ImageSource) -> Image.Image | None:
    """Return the inverted alpha channel in mode L, or None if the image is fully opaque."""
    return _get_alpha_mask(_decode_image(source))


def pixels_to_image(pixels: Pixels) -> Image.Image:
    height, width, channels = pixels.shape
    return Image.frombytes(MODES[channels], (width, height), pixels.tobytes())


def flatten_alpha(image: Image.Image, background: str) -> Image.Image:
    """Composite `image` over the color `background`. An image without transparency is returned as it is."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def _get_alpha_mask(image: Image.Image) -> Image.Image | None:
    mask = ImageOps.invert(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    return mask if mask and mask.getbbox() else None


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise every error as an `InvalidImageError`."""
    try:
        yield
    except InvalidImageError:
        raise
    except ChunkCountError as error:
        raise InvalidImageError(str(error)) from None
    except Image.DecompressionBombError:  # Pillow's own limit is higher, but it is checked first.
        raise ImageTooLargeError(f"exceeds {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UnsupportedFormatError(f"is not an image in a supported format ({', '.join(FORMATS)})") from None
    except Exception:  # Each decoder raises its own exception types.
        raise InvalidImageError("is corrupt or truncated") from None


def _open_image(source: ImageSource) -> tuple[Image.Image, SplitFile]:
    """Parse the header and check the size. The image of a file is not loaded yet."""
    if isinstance(source, Image.Image):
        image, split_file = source, SplitFile(b"", {})
    else:
        split_file = split_metadata(source)
        image = Image.open(io.BytesIO(split_file.pixel_data), formats=FORMATS)
    for width, height in (image.size, split_file.canvas[0] if split_file.canvas else image.size):
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            limits = f"{MAX_PIXELS // 10**6} megapixels or {MAX_SIDE} pixels per side"
            raise ImageTooLargeError(f"is {width}×{height}, which exceeds {limits}")
        if not width * height:
            raise InvalidImageError(f"is {width}×{height}, so it has no pixels")
    return image, split_file


def _decode_image(source: ImageSource, *, is_mask: bool = False) -> Image.Image:
    """Return a new 8-bit image with its EXIF orientation applied. The size is checked before pixels are decoded."""
    with _translate_errors():
        image, split_file = _open_image(source)
        image.load()
        info = {key: value for key, value in image.info.items() if key != "transparency"} | split_file.info
        if image is source:  # RGBA normalizes the in-memory modes that no file has, such as premultiplied alpha.
            image = image.convert("RGBA") if image.has_transparency_data else image.copy()
        image = _convert_to_8_bits(image, is_mask)
        if split_file.canvas:
            frame, image = image, Image.new("RGBA", split_file.canvas[0])
            image.paste(frame.convert("RGBA"), split_file.canvas[1])
        if (method := _TRANSPOSE_BY_ORIENTATION.get(read_orientation(info))) is not None:
            image = image.transpose(method)
        image.info |= info
        return image


def _convert_to_8_bits(image: Image.Image, is_mask: bool) -> Image.Image:
    """Rescale 16-bit and float grayscale, which `convert` would clip. Pillow rescales color images as it decodes."""
    max_value = _MAX_VALUE_BY_MODE.get(image.mode[0])
    if max_value is None:
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    if not (is_mask and image.mode != "F" and values.max() <= 255):  # Such a mask is 8-bit data in a wider array.
        values *= 255 / max_value
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
