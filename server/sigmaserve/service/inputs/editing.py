"""The source image and mask of img2img and inpainting: decoding, resizing for the model, and compositing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
from PIL import Image

from sigmaserve.errors import FieldError, TooLargeError
from sigmaserve.service.image_process import call_in_image_process, has_image_process
from sigmaserve.service.inputs.schemas import ImageData
from sigmaserve_models.info import ImageInputs, ModelInfo
from sigmaserve_models.utils import images

Result = TypeVar("Result")


@dataclass(frozen=True)
class SourceImage:
    """A decoded source image, and its mask at the same size."""

    image: Image.Image
    mask: Image.Image | None

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def load(self) -> "SourceImage":
        return self

    def resize(self, size: tuple[int, int]) -> "SourceImage":
        mask = self.mask and self.mask.resize(size, Image.Resampling.BOX)
        return SourceImage(self.image.resize(size, Image.Resampling.LANCZOS), mask)

    def to_image_inputs(self) -> ImageInputs:
        mask = np.asarray(self.mask) if self.mask else None
        return ImageInputs(*self.image.size, np.atleast_3d(np.asarray(self.image)), mask)

    def composite(self, generated: Image.Image) -> Image.Image:
        """Resize `generated` to the source size, and restore the unmasked pixels."""
        generated = generated.resize(self.image.size, Image.Resampling.LANCZOS)
        return Image.composite(generated, self.image, self.mask) if self.mask else generated


@dataclass(frozen=True)
class DeferredSourceImage:
    """A large source image whose pixels stay out of this process. An image process decodes it again for each output."""

    size: tuple[int, int]
    load: Callable[[], SourceImage]


def prepare_source_image(
    image_data: ImageData,
    mask_data: ImageData | None,
    requested_size: tuple[int | None, int | None],
    info: ModelInfo,
    use_alpha_mask: bool,
) -> tuple[ImageInputs, SourceImage | DeferredSourceImage]:
    """Return the inputs at the size at which the model runs, and the source image at the output size."""
    info = replace(info, prompt_limits=())  # The tokenizers would add megabytes to each call of an image process.
    load = partial(read_source_image, image_data, mask_data, info, use_alpha_mask=use_alpha_mask)
    should_defer = has_image_process() and not any(requested_size)
    inputs, source = call_in_image_process(partial(_load_and_resize, load, requested_size, info, should_defer))
    return inputs, source if isinstance(source, SourceImage) else DeferredSourceImage(source, load)


def read_size(field: str, data: ImageData) -> tuple[int, int]:
    """Return the size that the file's header declares, before EXIF rotation. No pixels are decoded."""
    return read_field(field, data, images.read_image_size)


def check_output_count(n: int, size: tuple[int, int]) -> None:
    """Limit the total pixel count of an edit's `n` outputs."""
    max_count = images.MAX_PIXELS // math.prod(size)
    if n > max_count:
        message = f"n={n} exceeds the limit of {max_count} at {size[0]}×{size[1]}. Set a smaller width and height."
        raise FieldError("n", message, "limit")


def read_source_image(
    image_data: ImageData, mask_data: ImageData | None, info: ModelInfo, *, use_alpha_mask: bool = False
) -> SourceImage:
    """Decode an image and its mask.

    With `use_alpha_mask`, OpenAI's convention applies: the transparent pixels of the mask are repainted, or those of
    the image if there is no mask.
    """
    image = read_field("image", image_data, lambda data: images.read_image(data, images.MODES[info.channels]))
    if mask_data is None:
        is_own_mask = use_alpha_mask and image.mode != "RGBA"
        return SourceImage(image, read_field("image", image_data, images.read_alpha_mask) if is_own_mask else None)
    mask = read_field("mask", mask_data, images.read_alpha_mask if use_alpha_mask else images.read_mask)
    if mask is None:
        raise FieldError("mask", "mask has no transparent pixels, which mark the region to repaint on this route.")
    scale = max(mask.size) / max(image.size)
    if max(abs(image.width * scale - mask.width), abs(image.height * scale - mask.height)) > max(1, scale):
        sizes = f"mask is {mask.width}×{mask.height}, but image is {image.width}×{image.height} after EXIF rotation"
        raise FieldError("mask", f"{sizes}. Their aspect ratios must match.")
    return SourceImage(image, mask.resize(image.size, Image.Resampling.BOX))


def get_sampling_size(
    source_size: tuple[int, int], width: int | None, height: int | None, info: ModelInfo
) -> tuple[int, int]:
    """Return the size at which the model runs. Unset sides follow the aspect ratio of the source.

    With neither side set, the source keeps its size if that is from half the native size to the maximum size.
    Otherwise it is scaled to the native area.
    """
    if not info.resizable:
        return width or info.width, height or info.height
    if width:
        scale = width / source_size[0]
    elif height:
        scale = height / source_size[1]
    else:
        native_scale = math.sqrt(info.width * info.height / math.prod(source_size))
        max_scale = min(max_side / side for max_side, side in zip(info.max_size, source_size, strict=True))
        scale = 1 if native_scale <= 2 and max_scale >= 1 else min(native_scale, max_scale)
    scaled_width, scaled_height = (
        min(max(1, round(side * scale / info.stride)), max_side // info.stride) * info.stride
        for side, max_side in zip(source_size, info.max_size, strict=True)
    )
    return width or scaled_width, height or scaled_height


def _load_and_resize(
    load: Callable[[], SourceImage], requested_size: tuple[int | None, int | None], info: ModelInfo, should_defer: bool
) -> tuple[ImageInputs, SourceImage | tuple[int, int]]:
    """Return the model's inputs and the source image at the output size, or with `should_defer` only that size."""
    source = load()
    resized = source.resize(get_sampling_size(source.size, *requested_size, info))
    output_source = resized if any(requested_size) else source
    return resized.to_image_inputs(), output_source.size if should_defer else output_source


def read_field(field: str, data: ImageData, read: Callable[[ImageData], Result]) -> Result:
    try:
        return read(data)
    except images.ImageTooLargeError as error:
        raise TooLargeError("picture_too_large", f"{field} {error}.", field) from None
    except images.InvalidImageError as error:
        # A path or URL often decodes as base64, and so fails only here.
        is_unidentified = isinstance(error, images.UnsupportedFormatError)
        hint = " Send the file's contents, not a path or URL." if is_unidentified else ""
        raise FieldError(field, f"{field} {error}.{hint}") from None
