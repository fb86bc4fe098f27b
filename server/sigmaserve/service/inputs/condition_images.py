"""The images that condition a network beside the prompt: reference images, and the control images of ControlNets."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from sigmaserve.errors import ApiError, FieldError, TooLargeError
from sigmaserve.service.cancellation import raise_if_cancelled
from sigmaserve.service.image_process import call_in_image_process
from sigmaserve.service.inputs.editing import get_sampling_size, read_field
from sigmaserve.service.inputs.schemas import GenerateRequest, ImageData, PinnedControlNet, RequestControlNet
from sigmaserve_models.info import ControlInput, ImageInputs, ModelInfo, Pixels
from sigmaserve_models.references import ReferenceRule, Size
from sigmaserve_models.utils import images

Result = TypeVar("Result")
RequestedSize = tuple[int | None, int | None]

# A larger reference is reduced here, so that a photo's pixels are neither held nor sent to each worker.
_MAX_REFERENCE_PIXELS = 2**21


def check_condition_images(request: GenerateRequest, info: ModelInfo) -> None:
    """Validate everything that needs no more than the files' headers."""
    references = request.reference_images or []
    if len(references) > info.max_reference_images:
        limit = f"max_reference_images={info.max_reference_images}"
        message = f"reference_images has {len(references)} images, which exceeds {limit}."
        raise FieldError("reference_images", message, "limit")
    for index, data in enumerate(references):
        assert info.reference_rule
        _read_item("reference_images", index, data, partial(_check_reference_size, info.reference_rule))
    for index, entry in enumerate(_get_pinned_controlnets(request)):
        if entry.start >= entry.end:
            message = f"controlnets[{index}].start={entry.start:g} must be less than its end={entry.end:g}."
            raise FieldError("controlnets", message, "conflict")
        _read_item("controlnets", index, entry.image, images.read_image_size)


def prepare_condition_images(request: GenerateRequest, requested_size: RequestedSize, info: ModelInfo) -> ImageInputs:
    """Decode the images. An unset side follows the references, else the first control image, else the native size."""
    info = replace(info, prompt_limits=())  # The tokenizers would add megabytes to each call of an image process.
    width, height = requested_size
    references = tuple(
        _decode_item("reference_images", index, data, partial(_decode_reference, info))
        for index, data in enumerate(request.reference_images or ())
    )
    if references:
        width, height = _get_output_size(references, requested_size, info)
    controls = []
    for index, entry in enumerate(_get_pinned_controlnets(request)):
        pixels = _decode_item("controlnets", index, entry.image, partial(_decode_control, (width, height), info))
        height, width, _ = pixels.shape
        options = (entry.scale, entry.start, entry.end, entry.mode)
        if entry.scale:
            controls.append(ControlInput(entry.name, entry.sha256, entry.path, pixels, *options))
    return ImageInputs(width or info.width, height or info.height, controls=tuple(controls), references=references)


def check_controls_apply(controls: Sequence[ControlInput], step_count: int) -> None:
    """Reject a ControlNet that would be ignored. With strength=0 there are no steps, and nothing applies."""
    for control in controls:
        if step_count and not any(control.get_step_scale(index, step_count) for index in range(step_count)):
            interval = f"start={control.start:g} to end={control.end:g}"
            message = f"In controlnets, {interval} of {control.name} contains none of the {step_count} steps."
            raise FieldError("controlnets", f"{message} Widen it, or increase steps.", "conflict")


def describe_controlnets(request: GenerateRequest) -> list[dict[str, Any]]:
    """Return the resolved entries of `controlnets`, without their images."""
    keys = RequestControlNet.model_fields.keys() - {"image"}
    return [entry.model_dump(include=keys, exclude_none=True) for entry in request.controlnets or ()]


def get_condition_hashes(request: GenerateRequest) -> dict[str, Any]:
    """Return `controlnet_hashes` by name and `image_hashes` by field, each unless it is empty."""
    controlnets = _get_pinned_controlnets(request)
    files: dict[str, Sequence[Any]] = {
        "reference_images": request.reference_images or (),
        "controlnets": [entry.image for entry in controlnets],
    }
    hashes = {
        "controlnet_hashes": {entry.name: entry.sha256 for entry in controlnets},
        "image_hashes": {field: list(map(_hash_image, items)) for field, items in files.items() if items},
    }
    return {key: value for key, value in hashes.items() if value}


def serialize_pixels(image: Image.Image) -> bytes:
    """Return the bytes that identify a PIL image. An encoder's output may change between Pillow versions."""
    return repr(image.size).encode() + images.read_image(image, "RGBA").tobytes()


def _hash_image(data: ImageData) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else serialize_pixels(data)).hexdigest()


def _get_pinned_controlnets(request: GenerateRequest) -> list[PinnedControlNet]:
    pinned = [entry for entry in request.controlnets or () if isinstance(entry, PinnedControlNet)]
    assert len(pinned) == len(request.controlnets or ()), "ControlNetStore.acquire must run before the processor"
    return pinned


def _check_reference_size(rule: ReferenceRule, data: ImageData) -> None:
    size = images.read_image_size(data)
    subject = "is {}×{}".format(*size)
    if min(size) < rule.min_side:
        raise images.InvalidImageError(f"{subject}, but each side must have at least {rule.min_side} pixels")
    if max(size) > rule.max_aspect_ratio * min(size):
        raise images.InvalidImageError(f"{subject}, which exceeds the aspect ratio of {rule.max_aspect_ratio:g}:1")


def _decode_reference(info: ModelInfo, data: ImageData) -> Pixels:
    """The family applies its rule to the result, so a large image gets that rule only if a second use is a no-op."""
    image, rule = images.read_image(data, images.MODES[info.channels]), info.reference_rule
    assert rule
    if (pixel_count := math.prod(image.size)) > _MAX_REFERENCE_PIXELS:
        if rule.get_size(*(size := rule.get_size(*image.size))) == size:
            return rule.resize(np.asarray(image))
        scale = math.sqrt(_MAX_REFERENCE_PIXELS / pixel_count)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    return np.asarray(image)


def _decode_control(requested_size: RequestedSize, info: ModelInfo, data: ImageData) -> Pixels:
    image = images.read_control_map(data)
    return np.asarray(image.resize(get_sampling_size(image.size, *requested_size, info), Image.Resampling.LANCZOS))


def _get_output_size(references: Sequence[Pixels], requested_size: RequestedSize, info: ModelInfo) -> Size:
    """Return the family's default size, reduced to `info.max_size` or scaled to the requested sides."""
    assert info.reference_rule
    size = info.reference_rule.get_output_size([(pixels.shape[1], pixels.shape[0]) for pixels in references])
    if any(requested_size):
        return get_sampling_size(size, *requested_size, info)
    scale = min(1, *(max_side / side for max_side, side in zip(info.max_size, size, strict=True)))
    width, height = (max(1, round(side * scale) // info.stride) * info.stride for side in size)
    return width, height


def _decode_item(field: str, index: int, data: ImageData | None, decode: Callable[[ImageData], Pixels]) -> Pixels:
    raise_if_cancelled()
    return call_in_image_process(partial(_read_item, field, index, data, decode))


def _read_item(field: str, index: int, data: ImageData | None, read: Callable[[ImageData], Result]) -> Result:
    """Raise every error as a `FieldError` of `field`, whose message has the index."""
    assert data is not None
    try:
        return read_field(f"{field}[{index}]" + ".image" * (field == "controlnets"), data, read)
    except ApiError as error:
        raise FieldError(field, str(error), "limit" if isinstance(error, TooLargeError) else error.code) from None
