"""Reads the header of a safetensors or GGUF file into `LazyTensor`s."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from sigmaserve_models.loader.quantized_files import attach_scales
from sigmaserve_models.loader.tensors import FileVersion, LazyTensor
from sigmaserve_models.modules.quantized_weight import WeightFormat
from sigmaserve_models.utils.errors import SetupError, get_first_line

# By their names in safetensors. GGUF has the same names for those that it supports.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorFile(NamedTuple):
    tensors: dict[str, LazyTensor]  # A quantized weight includes its scale and marker, which have no key here.
    metadata: dict[str, str]


def read_tensor_file(path: Path) -> TensorFile:
    """Read no weight. A truncated file or an unsupported quantization raises SetupError."""
    file = FileVersion.from_path(path)
    tensors, metadata = _read_gguf(file) if path.suffix.lower() == ".gguf" else _read_safetensors(file)
    # The file's size bounds no dimension of an empty tensor, and reading allocates an index for each row.
    tensors |= {key: replace(t, stored_shape=(0,), shape=(0,)) for key, t in tensors.items() if 0 in t.shape}
    return TensorFile(attach_scales(path, tensors, metadata), metadata)


def _read_safetensors(file: FileVersion) -> TensorFile:
    try:
        # The library validates the header against the file size, but it does not expose the offsets.
        with safe_open(file.path, "np"), file.path.open("rb") as stream:
            header_size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(header_size))
    except SafetensorError as error:
        raise _make_corruption_error(file.path, error) from None
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise SetupError(f"{name} in {file.path} has the unsupported dtype {entry['dtype']}")
        offset, shape = 8 + header_size + entry["data_offsets"][0], tuple(entry["shape"])
        tensors[name] = LazyTensor(file, offset, WeightFormat(_DTYPES[entry["dtype"]]), shape, shape)
    return TensorFile(tensors, metadata)


def _read_gguf(file: FileVersion) -> TensorFile:
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    from sigmaserve_models.loader.gguf_reader import GgufReader

    try:
        reader = GgufReader(file.path)
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise _make_corruption_error(file.path, error) from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise SetupError(f"{file.path} is a big-endian GGUF file, which is unsupported")
    tensors = {}
    for tensor in reader.tensors:
        type_name = tensor.tensor_type.name
        if type_name not in _DTYPES and tensor.tensor_type not in SUPPORTED_GGUF_QUANT_TYPES:
            supported = ", ".join(sorted(quant_type.name for quant_type in SUPPORTED_GGUF_QUANT_TYPES))
            raise SetupError(f"{file.path} has the unsupported GGUF type {type_name}; supported: {supported}")
        weight_format = (
            WeightFormat(_DTYPES[type_name]) if type_name in _DTYPES else WeightFormat(torch.uint8, type_name)
        )
        # GGUF lists dimensions in reverse. ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks.
        original_shape = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(original_shape.contents() if original_shape else reversed(tensor.shape.tolist()))
        if torch.Size(shape).numel() != tensor.n_elements:
            raise SetupError(f"{tensor.name} in {file.path} has {tensor.n_elements} elements, but orig_shape={shape}")
        tensors[tensor.name] = LazyTensor(file, int(tensor.data_offset), weight_format, shape, shape)
    scalar_fields = (field for field in reader.fields.values() if len(field.types) == 1)
    return TensorFile(tensors, {field.name: str(field.contents()) for field in scalar_fields})


def _make_corruption_error(path: Path, error: Exception) -> SetupError:
    return SetupError(f"{path} is truncated or corrupt ({get_first_line(error)}); delete it and download it again")
