"""Upper bounds on the memory that a request holds until its response has been sent."""

import math

from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve_models.utils.images import MAX_PIXELS

_SOURCE_BYTES_PER_PIXEL = 5  # Pillow stores 4 bytes per color pixel, and 1 for the mask.
_FILE_BYTES_PER_PIXEL = 3  # An RGB file that does not compress.
_BYTES_PER_TEXT_BYTE = 4  # One emoji makes Python store a whole string in UCS-4.
_BYTES_PER_SIGMA = 64
_BYTES_PER_STEP = 512


def estimate_field_bytes(request: GenerateRequest, body_bytes: int) -> int:
    """Return the memory of the parsed body, including fields that only a route keeps, such as OpenAI's `user`."""
    text_bytes = max(0, body_bytes - request.upload_bytes)
    return request.upload_bytes + _BYTES_PER_TEXT_BYTE * text_bytes + _BYTES_PER_SIGMA * len(request.sigmas or ())


def estimate_edit_bytes(pixel_count: int, image_count: int) -> int:
    """Return the memory of a source image that is not decoded yet, and of `image_count` output files of its size."""
    return _SOURCE_BYTES_PER_PIXEL * pixel_count + _FILE_BYTES_PER_PIXEL * min(image_count * pixel_count, MAX_PIXELS)


def estimate_decode_bytes(pixel_count: int) -> int:
    """Return the memory of reference or control images that are not decoded yet."""
    return _SOURCE_BYTES_PER_PIXEL * pixel_count


def estimate_processed_bytes(processed: ProcessedRequest) -> int:
    """Return the memory of the decoded inputs, the worker's outputs and their files."""
    request, info = processed.engine_request, processed.served_model.info
    inputs, output_pixel_count = request.image_inputs, math.prod(processed.output_size)
    control_images = (control.image for control in inputs.controls)
    arrays = (inputs.image, inputs.mask, request.initial_noise, *inputs.references, *control_images)
    input_bytes = sum(array.nbytes for array in arrays if array is not None)
    input_bytes += _BYTES_PER_STEP * len(request.table.steps)
    if processed.source_image:
        input_bytes += _SOURCE_BYTES_PER_PIXEL * output_pixel_count
    if request.output_type == "noise":  # A float32 array, and its file.
        return input_bytes + 2 * 4 * math.prod(info.get_state_shape(inputs.width, inputs.height))
    return input_bytes + request.n * info.channels * (inputs.width * inputs.height + output_pixel_count)
