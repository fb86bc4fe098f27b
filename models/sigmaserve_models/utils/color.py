"""Converts an image to sRGB from the color space that its metadata declares."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageCms

Chromaticity = tuple[float, ...]  # x and y of white, red, green and blue.
TransferFunction = Callable[[np.ndarray], np.ndarray]  # From a signal in [0, 1] to linear light, where white is 1.

_SRGB_CHROMATICITY = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_HDR_WHITE_NITS = 203  # ITU-R BT.2408.
_STRIP_HEIGHT = 32  # Rows that are converted at once, which bounds the memory of the float arrays.
_LINEAR_MAX = 2**16 - 1


def _decode_srgb(signal: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    relative = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return np.asarray(relative * 10_000 / _HDR_WHITE_NITS)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(scene**1.2 * 1000 / _HDR_WHITE_NITS)


# By the code points of ITU-T H.273. 2 is unspecified.
_CHROMATICITIES: dict[int, Chromaticity] = {
    **dict.fromkeys((1, 2), _SRGB_CHROMATICITY),
    5: (0.3127, 0.329, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # BT.601, 625 lines
    6: (0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, 525 lines
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
_TRANSFER_FUNCTIONS: dict[int, TransferFunction] = {
    **dict.fromkeys((1, 2, 4, 6, 13, 14, 15), _decode_srgb),  # The curves of SDR video and gamma 2.2 count as sRGB.
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: _decode_pq,
    17: lambda signal: signal**2.6,
    18: _decode_hlg,
}


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the first valid one of: a PNG's cICP, an ICC profile, a HEIF's nclx, and a PNG's sRGB, gAMA and cHRM."""
    if image.mode == "LAB":
        return image.convert("RGB")
    for convert in (_convert_by_cicp, _convert_by_profile, _convert_by_nclx, _convert_by_gamma):
        # Metadata that is absent or invalid is ignored, as viewers do.
        with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, ImageCms.PyCMSError):
            srgb = convert(image)
            if srgb is not image and image.has_transparency_data:
                srgb.putalpha(image.convert("RGBA").getchannel("A"))
            return srgb
    return image


def _convert_by_profile(image: Image.Image) -> Image.Image:
    profile = io.BytesIO(image.info["icc_profile"])
    opaque = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    srgb = ImageCms.profileToProfile(opaque, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert srgb is not None
    return srgb


def _convert_by_cicp(image: Image.Image, key: str = "cicp") -> Image.Image:
    primaries, transfer, is_full_range = image.info[key]
    return _convert_pixels(image, _CHROMATICITIES[primaries], _TRANSFER_FUNCTIONS[transfer], bool(is_full_range))


def _convert_by_nclx(image: Image.Image) -> Image.Image:
    return _convert_by_cicp(image, "nclx")


def _convert_by_gamma(image: Image.Image) -> Image.Image:
    """Encoders write a gamma of 1/2.2 to mean sRGB, so such a file keeps its pixel values."""
    info: dict[Any, Any] = {} if "srgb" in image.info else image.info
    exponent = 1 / info.get("gamma", 1 / 2.2)
    decode = (lambda signal: signal**exponent) if 0.1 <= exponent <= 10 and abs(exponent - 2.2) > 0.11 else _decode_srgb
    return _convert_pixels(image, info.get("chromaticity", _SRGB_CHROMATICITY), decode)


def _convert_pixels(
    image: Image.Image, chromaticity: Chromaticity, decode: TransferFunction, is_full_range: bool = True
) -> Image.Image:
    """Return an RGB image, or `image` itself if it is sRGB. Colors that sRGB lacks are clipped."""
    if decode is _decode_srgb and is_full_range and np.allclose(chromaticity, _SRGB_CHROMATICITY, atol=0.001):
        return image
    with np.errstate(all="raise"):
        matrix = np.linalg.solve(_get_cone_matrix(_SRGB_CHROMATICITY), _get_cone_matrix(chromaticity))
    values = np.arange(256)
    decoding_table = decode(values / 255 if is_full_range else ((values - 16) / 219).clip(0, 1)) * _LINEAR_MAX
    thresholds = _decode_srgb((values[:-1] + 0.5) / 255) * _LINEAR_MAX
    encoding_table = np.searchsorted(thresholds, np.arange(_LINEAR_MAX + 1)).astype(np.uint8)
    srgb = Image.new("RGB", image.size)
    for top in range(0, image.height, _STRIP_HEIGHT):
        strip = image.crop((0, top, image.width, min(top + _STRIP_HEIGHT, image.height))).convert("RGB")
        linear = decoding_table[np.asarray(strip)] @ matrix.T
        srgb.paste(Image.fromarray(encoding_table[linear.clip(0, _LINEAR_MAX).round().astype(np.uint16)]), (0, top))
    return srgb


def _get_cone_matrix(chromaticity: Chromaticity) -> np.ndarray:
    """Return the [3, 3] matrix from linear RGB to Bradford's cone responses, relative to those of white."""
    x, y = np.reshape(chromaticity, (4, 2)).T
    if not ((y > 0) & (x + y <= 1.001)).all():
        raise ValueError(f"chromaticity={chromaticity} is outside the xy plane's unit triangle")
    cones = _BRADFORD @ np.stack([x, y, 1 - x - y])
    primaries = cones[:, 1:] / cones[:, :1]
    matrix: np.ndarray = primaries * np.linalg.solve(primaries, np.ones(3))
    return matrix
