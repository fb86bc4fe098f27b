"""Encodes pixels as image files."""

import io
from functools import partial
from typing import Any

from PIL import Image

from sigmaserve.service.image_process import call_in_image_process
from sigmaserve.service.inputs.editing import DeferredSourceImage, SourceImage
from sigmaserve.service.inputs.processor import OutputParams, ProcessedRequest
from sigmaserve.service.inputs.schemas import ImageFormat
from sigmaserve.service.outputs.metadata import METADATA_KEY, build_exif, build_metadata
from sigmaserve.service.outputs.png import COMPRESS_LEVEL, encode_png
from sigmaserve_models.info import Pixels
from sigmaserve_models.utils.images import flatten_alpha, pixels_to_image

_DEFAULT_SAVE_OPTIONS: dict[ImageFormat, dict[str, Any]] = {
    "png": {"compress_level": COMPRESS_LEVEL},
    "jpeg": {"quality": 95, "subsampling": 0},
    "webp": {"lossless": True, "exact": True, "quality": 0, "method": 1},
}


def encode_output(processed: ProcessedRequest, index: int, pixels: Pixels | None) -> bytes | None:
    """Return the file of image `index` with its metadata, or None if the safety checker flagged it."""
    if pixels is None and processed.served_model.info.has_safety_checker:
        return None
    generated = pixels if processed.engine_request.table.steps else None  # strength=0 returns the source image.
    metadata = build_metadata(processed, index)
    return call_in_image_process(partial(_encode_file, processed.source_image, generated, processed.output, metadata))


def encode_resized(pixels: Pixels, size: tuple[int, int], image_format: ImageFormat) -> bytes:
    """Return the file of a preview at the output size."""
    return call_in_image_process(partial(_resize_and_encode, pixels, size, image_format))


def encode_image(image: Image.Image, image_format: ImageFormat, **save_options: Any) -> bytes:
    if image_format == "jpeg" and image.mode == "RGBA":
        image = flatten_alpha(image, "white").convert("RGB")
    buffer = io.BytesIO()
    image.save(buffer, image_format, **_DEFAULT_SAVE_OPTIONS[image_format] | save_options)
    return buffer.getvalue()


def _encode_file(
    source: SourceImage | DeferredSourceImage | None, pixels: Pixels | None, output: OutputParams, metadata: str | None
) -> bytes:
    if pixels is None:
        assert source
        image = source.load().image
    else:
        image = source.load().composite(pixels_to_image(pixels)) if source else pixels_to_image(pixels)
    if output.format == "png":
        return encode_png(image, {METADATA_KEY: metadata} if metadata else {})
    options: dict[str, Any] = {"exif": build_exif(metadata)} if metadata else {}
    if output.quality is not None:
        options |= {"quality": output.quality, "lossless": False}
    return encode_image(image, output.format, **options)


def _resize_and_encode(pixels: Pixels, size: tuple[int, int], image_format: ImageFormat) -> bytes:
    return encode_image(pixels_to_image(pixels).resize(size, Image.Resampling.BICUBIC), image_format)
