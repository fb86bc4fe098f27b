"""The quantization conventions of safetensors files: which scale and marker tensors belong to which weight."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sigmaserve_models.loader.tensors import LazyTensor
from sigmaserve_models.utils.errors import SetupError

Marker = dict[str, Any]  # ComfyUI's description of one quantized layer.

_DENOISER_PREFIX = "model.diffusion_model."
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)  # ComfyUI marks every layer of its first layout as e4m3.
_MARKER_DTYPES = {"float8_e4m3fn": _FP8_DTYPES, "float8_e5m2": _FP8_DTYPES, "int8_tensorwise": (torch.int8,)}
_SCALE_NAMES = ("weight_scale", "scale_weight")
# Static activation scales are unused: activations are either unquantized, or scaled per row.
_UNUSED_NAMES = ("comfy_quant", "scaled_fp8", "input_scale", "scale_input")
_UNSUPPORTED_SUFFIXES = {
    "bitsandbytes__nf4": "bitsandbytes nf4",
    "bitsandbytes__fp4": "bitsandbytes fp4",
    ".quant_map": "bitsandbytes nf4 or fp4",
    ".SCB": "bitsandbytes int8",
    ".weight_scale_2": "nvfp4",
    ".weight_scale_inv": "block-wise fp8",
    ".wscales": "Nunchaku SVDQuant",
    ".weight_zero_point": "zero points",
    ".weight_packed": "compressed-tensors",
    ".qweight": "GPTQ or AWQ",
    ".pre_quant_scale": "AWQ smoothing",
    ".weight._data": "Quanto",
    "._weight_qdata": "torchao's tensor subclasses",
}


def attach_scales(path: Path, tensors: dict[str, LazyTensor], metadata: dict[str, str]) -> dict[str, LazyTensor]:
    """Return `tensors` with each scale and marker moved into its weight. Any other quantization raises SetupError."""
    markers = _read_markers(path, tensors, metadata)
    for marker in markers.values():
        if str(marker.get("format")) not in _MARKER_DTYPES:
            raise _make_unsupported_error(path, marker.get("format") or "a comfy_quant marker that has no format")
    for suffix, format_name in _UNSUPPORTED_SUFFIXES.items():
        if any(key.endswith(suffix) for key in tensors):
            raise _make_unsupported_error(path, format_name)

    # In ComfyUI's first layout, a `scaled_fp8` tensor with two elements disables fp8 matmuls under its prefix.
    weight_only_prefixes = tuple(
        key.removesuffix("scaled_fp8") for key in tensors if key.endswith("scaled_fp8") and tensors[key].shape == (2,)
    )
    result = {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[2] not in _UNUSED_NAMES}
    for layer in [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]:
        weight, marker = tensors[f"{layer}.weight"], markers.get(layer, {})
        scale = next((result.pop(key) for name in _SCALE_NAMES if (key := f"{layer}.{name}") in result), None)
        if not (marker or weight.format.dtype.is_floating_point or weight.format.gguf_type):
            raise _make_unsupported_error(path, f"{weight.format.name} weights that have no comfy_quant marker")
        if marker or scale:
            if layer.startswith(weight_only_prefixes):
                marker = marker | {"full_precision_matrix_mult": True}
            result[f"{layer}.weight"] = _attach_scale(f"{layer} in {path}", weight, scale, marker)
    return result


def _read_markers(path: Path, tensors: dict[str, LazyTensor], metadata: dict[str, str]) -> dict[str, Marker]:
    try:
        declared = json.loads(metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        markers = {}
        for layer, marker in declared.items():
            # Converters disagree on whether the metadata has the prefix of the tensors' keys.
            names = (layer, _DENOISER_PREFIX + layer, layer.removeprefix(_DENOISER_PREFIX))
            markers[next((name for name in names if f"{name}.weight" in tensors), layer)] = marker
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant"):
                markers[key.removesuffix(".comfy_quant")] = json.loads(tensor.read().numpy().tobytes())
        return {
            layer: {"format": marker} if isinstance(marker, str) else marker.get("params", {}) | marker
            for layer, marker in markers.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} has an invalid comfy_quant marker or _quantization_metadata: {error!r}") from None


def _attach_scale(subject: str, weight: LazyTensor, scale: LazyTensor | None, marker: Marker) -> LazyTensor:
    if "format" in marker and weight.format.dtype not in _MARKER_DTYPES[marker["format"]]:
        raise SetupError(f"{subject} is marked as {marker['format']}, but its weight is {weight.format.name}")
    if scale is None:
        raise SetupError(f"{subject} is marked as {marker['format']}, but it has no weight_scale")
    if math.prod(scale.shape) != 1 and scale.shape != (*weight.shape[:1], *[1] * (len(scale.shape) - 1)):
        shapes = f"shape {list(scale.shape)} for a weight of shape {list(weight.shape)}"
        raise SetupError(f"{subject} has a scale of {shapes}; only one scale per tensor or per row is supported")
    rotation_size = marker.get("convrot_groupsize", 256) if marker.get("convrot") else 0
    valid_sizes = [4**power for power in range(1, 7) if weight.shape[-1] % 4**power == 0]
    if marker.get("convrot") and rotation_size not in valid_sizes:
        limit = f"a power of 4 that divides in_features={weight.shape[-1]}"
        raise SetupError(f"{subject} has convrot_groupsize={rotation_size!r}, which must be {limit}")
    allow_fp8_matmul = not marker.get("full_precision_matrix_mult")
    weight_format = replace(weight.format, rotation_size=int(rotation_size), allow_fp8_matmul=allow_fp8_matmul)
    return replace(weight, format=weight_format, scale=scale)


def _make_unsupported_error(path: Path, format_name: str) -> SetupError:
    supported = "use an fp16, bf16, fp8, ComfyUI int8 or GGUF file"
    return SetupError(f"{path} is quantized with {format_name}, which is unsupported; {supported}")
