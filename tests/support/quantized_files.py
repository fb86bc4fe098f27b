"""Writers of quantized files. Each returns the dequantized twin, computed without the loader's code."""

import functools
import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

SAFETENSORS_FORMATS = (
    "e4m3",
    "e5m2",
    "scaled_fp8",
    "comfy_fp8",
    "metadata_fp8",
    "int8_tensor",
    "int8_row",
    "int8_convrot",
)
_ROTATION_SIZE = 16
_HADAMARD_4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], dtype=torch.float64) / 2
_HADAMARD = torch.kron(_HADAMARD_4, _HADAMARD_4)


def save_quantized(tensors, path, format_name):
    """Save `tensors` as one of `SAFETENSORS_FORMATS` or as a GGUF type. Return the path and the twin's tensors."""
    is_gguf = format_name not in SAFETENSORS_FORMATS
    path = path.with_suffix(".gguf" if is_gguf else ".safetensors")
    return path, (_save_gguf if is_gguf else _save_safetensors)(tensors, path, format_name)


def encode_marker(marker):
    return torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _save_safetensors(tensors, path, format_name):
    stored, twin, declared = dict(tensors), dict(tensors), {}
    for key, weight in tensors.items():
        layer = key.removesuffix(".weight")
        if format_name in ("e4m3", "e5m2"):  # These files cast every tensor, including biases and norms.
            stored[key] = weight.to(torch.float8_e5m2 if format_name == "e5m2" else torch.float8_e4m3fn)
            twin[key] = stored[key].float()
        elif weight.ndim == 2 and key.endswith(".weight"):
            stored[key], scale, marker, twin[key] = _quantize_with_scale(weight, format_name)
            if format_name == "scaled_fp8":
                stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(0.3)}
                stored["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
            elif format_name == "metadata_fp8":
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(0.3)}
                declared[layer.removeprefix("model.diffusion_model.")] = marker
            else:
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": encode_marker(marker)}
    metadata = {"_quantization_metadata": json.dumps({"layers": declared})} if declared else None
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, metadata)
    return twin


def _quantize_with_scale(weight, format_name):
    """Return the stored values, their scale, their marker and the dequantized weight."""
    if "fp8" in format_name:
        scale = weight.abs().max() / 448
        values = (weight / scale).to(torch.float8_e4m3fn)
        return values, scale, {"format": "float8_e4m3fn"}, values.float() * scale
    marker, rotate = {"format": "int8_tensorwise"}, torch.Tensor.float
    if format_name == "int8_convrot" and weight.shape[1] % _ROTATION_SIZE == 0:
        marker, rotate = marker | {"convrot": True, "convrot_groupsize": _ROTATION_SIZE}, _rotate_columns
    rotated = rotate(weight)
    scale = (rotated.abs().max() if format_name == "int8_tensor" else rotated.abs().amax(1, keepdim=True)) / 127
    scale = scale.clamp(min=1e-30)
    values = (rotated / scale).round().to(torch.int8)
    return values, scale, marker, rotate(values.double() * scale.double())


def _rotate_columns(weight):
    return (weight.double().reshape(-1, _ROTATION_SIZE) @ _HADAMARD.T).reshape(weight.shape).float()


def _save_gguf(tensors, path, type_name):
    quant_type = gguf.GGMLQuantizationType[type_name]
    block_size, _ = gguf.GGML_QUANT_SIZES[quant_type]
    writer, twin = gguf.GGUFWriter(path, "flux"), dict(tensors)
    for key, tensor in tensors.items():
        array = tensor.contiguous().numpy()
        if tensor.ndim < 2 or tensor.numel() % block_size:
            writer.add_tensor(key, array)
            continue
        if tensor.shape[-1] % block_size:  # As ComfyUI-GGUF's converter does.
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
            array = array.reshape(-1, block_size)
        try:
            blocks = gguf.quantize(array, quant_type)
        except NotImplementedError:
            blocks = _sample_blocks(quant_type, array.size // block_size).reshape(*array.shape[:-1], -1)
        writer.add_tensor(key, blocks, raw_dtype=quant_type)
        twin[key] = torch.tensor(gguf.dequantize(blocks, quant_type)).reshape(tensor.shape)
    write_gguf(writer)
    return twin


@functools.cache
def _sample_blocks(quant_type, count):
    """The library decodes the K and IQ types but cannot encode them. Return random blocks whose values are small."""
    candidates = np.random.default_rng(0).integers(256, size=(8 * count, gguf.GGML_QUANT_SIZES[quant_type][1]))
    candidates = candidates.astype(np.uint8)
    with np.errstate(all="ignore"):
        return candidates[np.abs(gguf.dequantize(candidates, quant_type)).max(1) < 100][:count]
