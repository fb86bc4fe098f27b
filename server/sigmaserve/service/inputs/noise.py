"""The request fields that change the initial noise: `noise`, `blend_seed` and `blend`."""

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sigmaserve.errors import FieldError
from sigmaserve.protocol import NoiseBlend
from sigmaserve.service.inputs.schemas import GenerateRequest, NoiseData
from sigmaserve_models.info import ImageInputs, ModelInfo, Noise

_MAX_MAGNITUDE = 1000  # In standard deviations. Much larger values would overflow fp16.
_DEFAULT_BLEND = 0.5


def serialize_noise(noise: Noise) -> bytes:
    """Return a safetensors file that the `noise` field accepts."""
    return safetensors.numpy.save({"noise": noise})


def read_noise(data: NoiseData) -> Noise:
    """Return a validated float32 copy of an array, or of the tensor in a safetensors file."""
    try:
        noise = np.array(safetensors.numpy.load(data)["noise"] if isinstance(data, bytes) else data, np.float32)
    except (SafetensorError, KeyError, ValueError):
        message = "noise must be a safetensors file with a tensor named noise, as POST /invert returns."
        raise FieldError("noise", message) from None
    if noise.ndim != 3 or not noise.size or not (np.abs(noise) <= _MAX_MAGNITUDE).all():
        message = f"noise must have the shape [channels, height, width] and values within ±{_MAX_MAGNITUDE}."
        raise FieldError("noise", message)
    return np.ascontiguousarray(noise)


def check_noise_shape(noise: Noise, image_inputs: ImageInputs, info: ModelInfo) -> None:
    width, height = image_inputs.width, image_inputs.height
    expected = info.get_state_shape(width, height)
    if noise.shape != expected:
        message = f"noise has the shape {noise.shape}, but this model needs {expected} for a {width}×{height} image."
        raise FieldError("noise", message, "conflict")


def resolve_blend(request: GenerateRequest) -> NoiseBlend | None:
    if request.blend_seed is not None:
        return NoiseBlend(request.blend_seed, _DEFAULT_BLEND if request.blend is None else request.blend)
    if request.blend is not None:
        raise FieldError("blend", "blend requires blend_seed.", "conflict")
    return None
