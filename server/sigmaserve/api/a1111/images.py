"""A1111's img2img geometry: its resize modes, its masks, and inpainting only the masked region."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps, ImageStat

from sigmaserve.service.image_process import call_in_image_process, has_image_process
from sigmaserve.service.inputs.editing import DeferredSourceImage, SourceImage, get_sampling_size, read_field
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.utils import images

Size = tuple[int, int]
Box = tuple[int, int, int, int]

_CROP, _PAD = 1, 2  # Values of `resize_mode`.
_FILL_BLOCK_SIZES = (256, 64, 16, 4)
_THRESHOLD_TABLE = [0] * 129 + [255] * 127
_DOUBLING_TABLE = [min(255, 2 * value) for value in range(256)]


class EditOptions(NamedTuple):
    requested_size: tuple[int | None, int | None]
    resize_mode: int
    mask_blur: tuple[int, int]
    should_invert_mask: bool
    should_fill: bool
    region_padding: int | None  # None repaints within the whole image.


@dataclass(frozen=True)
class RegionSourceImage(SourceImage):
    """A source image of which the model repaints only `box`."""

    box: Box

    def composite(self, generated: Image.Image) -> Image.Image:
        region = self.image.crop(self.box)
        canvas = self.image.copy()
        canvas.paste(_resize(generated, region.size, _CROP), self.box)
        return super().composite(canvas)


def prepare_edit(
    image_data: bytes, mask_data: bytes | None, options: EditOptions, info: ModelInfo
) -> tuple[SourceImage, SourceImage | DeferredSourceImage]:
    """Return the model's inputs, and the source image into which its outputs are composited."""
    arguments = (image_data, mask_data, options, info)
    inputs, source = call_in_image_process(partial(_load_inputs, *arguments, should_defer=has_image_process()))
    if isinstance(source, SourceImage):
        return inputs, source
    return inputs, DeferredSourceImage(source, partial(_load_source, *arguments))


def _load_inputs(
    image_data: bytes, mask_data: bytes | None, options: EditOptions, info: ModelInfo, *, should_defer: bool
) -> tuple[SourceImage, SourceImage | Size]:
    image, mask, source = _load_edit(image_data, mask_data, options, info)
    if mask and options.should_fill:
        image = _fill_masked(image, mask)
    inputs = SourceImage(image, mask and mask.point(_THRESHOLD_TABLE))
    return inputs, source.size if should_defer and isinstance(source, RegionSourceImage) else source


def _load_source(image_data: bytes, mask_data: bytes | None, options: EditOptions, info: ModelInfo) -> SourceImage:
    return _load_edit(image_data, mask_data, options, info)[2]


def _load_edit(
    image_data: bytes, mask_data: bytes | None, options: EditOptions, info: ModelInfo
) -> tuple[Image.Image, Image.Image | None, SourceImage]:
    """Return the image and its blurred mask at the size at which the model runs, and the source at the output size."""
    image = read_field("init_images", image_data, partial(images.read_image, mode=images.MODES[info.channels]))
    size = get_sampling_size(image.size, *options.requested_size, info)
    mask = _read_mask(mask_data, options) if mask_data else None
    if mask and options.region_padding is not None:
        mask = mask.resize(image.size, Image.Resampling.BILINEAR)
        if bounds := mask.getbbox():
            box = _expand_box(bounds, options.region_padding, size, image.size)
            region, region_mask = (_resize(each.crop(box), size, _PAD) for each in (image, mask))
            return region, region_mask, RegionSourceImage(image, mask, box)
        mask = None  # With a blank mask, A1111 runs img2img.
    image, mask = _resize(image, size, options.resize_mode), mask and _resize(mask, size, options.resize_mode)
    return image, mask, SourceImage(image, mask and mask.point(_DOUBLING_TABLE))


def _read_mask(data: bytes, options: EditOptions) -> Image.Image:
    if transparency := read_field("mask", data, images.read_alpha_mask):
        mask = ImageChops.invert(transparency).point(_THRESHOLD_TABLE)
    else:
        mask = read_field("mask", data, images.read_control_map).convert("L")
    mask = ImageChops.invert(mask) if options.should_invert_mask else mask
    return mask.filter(ImageFilter.GaussianBlur(options.mask_blur))


def _expand_box(bounds: Box, padding: int, size: Size, image_size: Size) -> Box:
    """Pad `bounds`, and grow it around its center to the aspect ratio of `size`, as far as the image allows."""
    starts = [max(0, start - padding) for start in bounds[:2]]
    lengths = [min(image_size[axis], bounds[2 + axis] + padding) - starts[axis] for axis in (0, 1)]
    spans = []
    for axis, other in ((0, 1), (1, 0)):
        length = min(max(lengths[axis], lengths[other] * size[axis] // size[other]), image_size[axis])
        start = min(max(0, starts[axis] - (length - lengths[axis]) // 2), image_size[axis] - length)
        spans.append((start, start + length))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def _resize(image: Image.Image, size: Size, mode: int) -> Image.Image:
    """Stretch, crop at the center, or pad with the edge pixels."""
    if mode == _CROP:
        return ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    if mode != _PAD:
        return image.resize(size, Image.Resampling.LANCZOS)
    width, height = size
    scale = min(width / image.width, height / image.height)
    inner_width, inner_height = (max(1, round(side * scale)) for side in image.size)
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    pixels = np.asarray(image.resize((inner_width, inner_height), Image.Resampling.LANCZOS))
    margins = [(top, height - inner_height - top), (left, width - inner_width - left), (0, 0)]
    return Image.fromarray(np.pad(pixels, margins[: pixels.ndim], "edge"))


def _fill_masked(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Replace the masked pixels by averages of the unmasked ones, over ever smaller blocks."""
    kept, weights = image.convert("RGB"), ImageChops.invert(mask)
    mean = ImageStat.Stat(kept, weights).mean
    filled = Image.new("RGB", image.size, tuple(map(round, mean)))
    kept.putalpha(weights)  # Pillow resamples RGBA with premultiplied alpha.
    for block_size in _FILL_BLOCK_SIZES:
        layer = kept.reduce(block_size).resize(image.size, Image.Resampling.BILINEAR)
        filled.paste(layer, mask=layer)
    return Image.composite(filled.convert(image.mode), image, mask)
