"""A weight in its storage format, and the arithmetic that converts it from and to floating point.

Dequantization computes in fp32 and rounds once, so it gives the same values on every device.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Converting this many elements at a time bounds the fp32 intermediates, and on a CPU keeps them in its cache.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 2**20, 2**23
_thread_state = threading.local()


@dataclass(frozen=True)
class WeightFormat:
    """How the bytes of a tensor encode its values."""

    dtype: torch.dtype  # Of the stored elements. It is uint8 for GGUF blocks.
    gguf_type: str | None = None  # Such as "Q4_K".
    rotation_size: int = 0  # ComfyUI's ConvRot: each group of this many columns is rotated by a Hadamard matrix.
    allow_fp8_matmul: bool = True  # False if the file requires unquantized activations for this layer.

    @property
    def name(self) -> str:
        return self.gguf_type or str(self.dtype).removeprefix("torch.") + ("_convrot" if self.rotation_size else "")

    @property
    def block_layout(self) -> tuple[int, int]:
        """The element count and the byte count of the smallest unit that can be decoded."""
        if not self.gguf_type:
            return 1, self.dtype.itemsize
        import gguf

        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.gguf_type]]
        return block_size, block_bytes


@dataclass(frozen=True)
class QuantizedWeight:
    data: Tensor  # uint8 [rows, bytes per row]. A row is one GGUF block if blocks span the weight's rows.
    scale: Tensor | None  # fp32 [rows, 1]
    format: WeightFormat
    shape: tuple[int, ...]

    def dequantize(self, dtype: torch.dtype, *, is_temporary: bool = False) -> Tensor:
        """Return the values, which share memory with `data` if they need no conversion.

        With `is_temporary`, this thread's next such call may overwrite them.
        """
        block_size, block_bytes = self.format.block_layout
        row_count, row_length = self.data.shape[0], self.data.shape[1] // block_bytes * block_size
        is_stored_as_dtype = dtype == self.format.dtype and self.scale is None
        if is_stored_as_dtype or torch.compiler.is_compiling():  # A compiled kernel has no intermediates.
            return self._decode_rows(slice(None), dtype).to(dtype).reshape(self.shape)
        if is_temporary and self.data.is_cpu:
            output = (
                _get_scratch_buffer(row_count * row_length * dtype.itemsize).view(dtype).view(row_count, row_length)
            )
        else:
            output = self.data.new_empty((row_count, row_length), dtype=dtype)
        for rows in _split_rows(output):
            output[rows] = self._decode_rows(rows, dtype)
        return output.reshape(self.shape)

    def _decode_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        data = self.data[rows]
        if self.format.gguf_type:
            return _decode_gguf(data, self.format)
        values = data.view(self.format.dtype)
        if values.dtype == torch.float8_e4m3fn and dtype != values.dtype:
            values = _decode_e4m3(data)
        if size := self.format.rotation_size:  # Before the scale, since sums of int8 values are exact.
            values = (values.reshape(-1, size).float() @ _make_hadamard(size, data.device)).reshape(data.shape[0], -1)
        return values if self.scale is None else values.to(torch.float32, copy=True).mul_(self.scale[rows])


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize `matrix` [rows, columns] symmetrically to fp8 or int8. Return the values, and fp32 scales [rows, 1]."""
    limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scale = (matrix.abs().amax(1, keepdim=True).float() / limit).clamp(min=torch.finfo(torch.float32).tiny)
    values = matrix / scale
    return (values if dtype.is_floating_point else values.round_()).to(dtype), scale


def quantize_weight(weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    """Quantize `weight` [out_features, in_features] with one scale for each output feature."""
    data = weight.new_empty(weight.shape, dtype=dtype)
    scale = weight.new_empty((len(weight), 1), dtype=torch.float32)
    for rows in _split_rows(data):
        data[rows], scale[rows] = quantize_rows(weight[rows], dtype)
    return QuantizedWeight(data.view(torch.uint8), scale, WeightFormat(dtype), tuple(weight.shape))


def _get_scratch_buffer(byte_count: int) -> Tensor:
    """The CPU has no caching allocator, and the page faults of a new buffer take longer than dequantizing."""
    buffer: Tensor | None = getattr(_thread_state, "buffer", None)
    if buffer is None or len(buffer) < byte_count:
        with torch.inference_mode(False):
            buffer = _thread_state.buffer = torch.empty(byte_count, dtype=torch.uint8)
    return buffer[:byte_count]


def _split_rows(matrix: Tensor) -> list[slice]:
    row_count, row_length = matrix.shape
    step = max(1, (_CPU_CHUNK_SIZE if matrix.is_cpu else _GPU_CHUNK_SIZE) // max(1, row_length))
    return [slice(start, start + step) for start in range(0, row_count, step)] if row_length else []


def _decode_e4m3(data: Tensor) -> Tensor:
    """Return the fp16 values of the bytes `data`.

    torch's own cast is several times slower on a CPU, and Triton has none before compute capability 8.9.
    """
    if data.is_cuda and not torch.compiler.is_compiling():
        return data.view(torch.float8_e4m3fn).half()
    # Align the fields with fp16's, clear the second copy of the sign bit, and correct the exponent bias.
    bits = data.view(torch.int8).short().mul_(2**7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).mul_(256)


def _make_hadamard(size: int, device: torch.device) -> Tensor:
    """Return the regular Hadamard matrix [size, size], normalized so that it is its own inverse."""
    matrix = factor = 0.5 - torch.eye(4, dtype=torch.float32, device=device).flip(0)
    while matrix.shape[0] < size:
        matrix = torch.kron(matrix, factor)
    return matrix


def _decode_gguf(data: Tensor, weight_format: WeightFormat) -> Tensor:
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    decode = dequantize_functions[gguf.GGMLQuantizationType[str(weight_format.gguf_type)]]
    block_size, block_bytes = weight_format.block_layout
    with contextlib.nullcontext() if torch.compiler.is_compiling() else _CachedConstants():
        values: Tensor = decode(data.reshape(-1, block_bytes), block_size, block_bytes, torch.float32)
    return values.reshape(data.shape[0], -1)


class _CachedConstants(TorchFunctionMode):
    """diffusers' decoders call `torch.tensor(list)`, whose upload synchronizes and cannot be in a CUDA graph."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tensor:
            return _get_constant(tuple(args[0]), **kwargs)
        return function(*args, **kwargs or {})


@functools.cache
def _get_constant(values: tuple[int, ...], **options: Any) -> Tensor:
    return torch.tensor(values, **options)
