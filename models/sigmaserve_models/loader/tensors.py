"""`LazyTensor`: a tensor in a file, which can be sliced and reshaped before it is read."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sigmaserve_models.modules.quantized_weight import QuantizedWeight, WeightFormat
from sigmaserve_models.utils.errors import SetupError


class FileVersion(NamedTuple):
    """Identifies the contents of a file at the time when its header was read."""

    path: Path
    size: int
    mtime_ns: int

    @classmethod
    def from_path(cls, path: Path) -> "FileVersion":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def check_unchanged(self) -> None:
        if self != self.from_path(self.path):
            raise SetupError(f"{self.path} changed while it was loading; start again once it is complete")

    def read_bytes(self, offset: int, count: int) -> Tensor:
        """Return uint8 [count]. It is a copy, since a memory map would change when the file is overwritten."""
        buffer = torch.empty(count, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(offset, os.SEEK_SET)
            file.readinto(buffer.numpy().data)
        self.check_unchanged()
        return buffer


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Only `read` and `read_quantized` access the file. The other methods return a new `LazyTensor`."""

    file: FileVersion
    offset: int
    format: WeightFormat
    stored_shape: tuple[int, ...]  # In elements, before `rows` and `transforms` are applied.
    shape: tuple[int, ...]
    scale: "LazyTensor | None" = None  # One element, or one for each stored row.
    rows: Tensor | None = None  # The selected indices into the first dimension of `stored_shape`.
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()  # Views that only apply to dequantized values.

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def is_quantized(self) -> bool:
        is_fp8 = self.format.dtype.is_floating_point and self.format.dtype.itemsize == 1
        return is_fp8 or self.scale is not None or self.format.gguf_type is not None

    @property
    def dtype(self) -> torch.dtype:
        """The default dtype of `read`."""
        return torch.float32 if self.is_quantized else self.format.dtype

    @property
    def stored_bytes(self) -> int:
        """The size of the result of `read_quantized`, which has an fp32 scale for each row."""
        block_size, block_bytes = self.format.block_layout
        return math.prod(self.shape) * block_bytes // block_size + (4 * self.shape[0] if self.scale else 0)

    def reshape(self, shape: Sequence[int]) -> "LazyTensor":
        new_shape = tuple(torch.empty(self.shape, device="meta").reshape(tuple(shape)).shape)
        return replace(self, shape=new_shape)

    def select_rows(self, indices: Tensor) -> "LazyTensor":
        """Return `self[indices]`, for int64 `indices` [count] in any order."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[0]:
            raise IndexError(f"rows {indices.min()} to {indices.max()} are outside shape={self.shape}")
        shape = (len(indices), *self.shape[1:])
        if self.transforms or self.shape[0] != self._get_row_count():
            return self._transform(lambda tensor: tensor[indices], shape)
        return replace(self, shape=shape, rows=indices if self.rows is None else self.rows[indices])

    def transpose(self) -> "LazyTensor":
        row_count, column_count = self.shape
        return self._transform(torch.t, (column_count, row_count))

    def stack(self, others: Sequence["LazyTensor"], dim: int) -> "LazyTensor":
        """Return `torch.stack([self, *others], dim)`."""
        shape = (*self.shape[:dim], 1 + len(others), *self.shape[dim:])
        return self._transform(lambda first: torch.stack([first, *(t.read(first.dtype) for t in others)], dim), shape)

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dequantized values, in contiguous host memory that nothing else references."""
        tensor = self._read_rows().dequantize(dtype or self.dtype)
        for transform in self.transforms:
            tensor = transform(tensor)
        return tensor.reshape(self.shape).contiguous()

    def read_quantized(self) -> QuantizedWeight:
        """Return the values in their stored format. It requires that `transforms` is empty."""
        assert not self.transforms
        return replace(self._read_rows(), shape=self.shape)

    def _transform(self, function: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> "LazyTensor":
        input_shape = self.shape
        transforms = (*self.transforms, lambda tensor: function(tensor.reshape(input_shape)))
        return replace(self, shape=shape, transforms=transforms)

    def _get_stored_matrix_shape(self) -> tuple[int, int]:
        """Return the row count, and the elements per row. A GGUF block is a row if blocks span the tensor's rows."""
        block_size, _ = self.format.block_layout
        row_count, row_length = math.prod(self.stored_shape[:1]), math.prod(self.stored_shape[1:])
        return (
            (row_count * row_length // block_size, block_size) if row_length % block_size else (row_count, row_length)
        )

    def _get_row_count(self) -> int:
        return self._get_stored_matrix_shape()[0] if self.rows is None else len(self.rows)

    def _read_rows(self) -> QuantizedWeight:
        """Read the range of the file that contains the selected rows."""
        (row_count, row_length), (block_size, block_bytes) = self._get_stored_matrix_shape(), self.format.block_layout
        row_bytes = row_length // block_size * block_bytes
        rows = torch.arange(row_count) if self.rows is None else self.rows
        start, stop = (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0)
        data = self.file.read_bytes(self.offset + start * row_bytes, (stop - start) * row_bytes)
        data = data.view(stop - start, row_bytes)
        if not torch.equal(rows, torch.arange(start, stop)):
            data = data[rows - start]
        scale = self.scale.read(torch.float32).reshape(-1, 1).expand(row_count, 1)[rows] if self.scale else None
        return QuantizedWeight(data, scale, self.format, (len(rows), row_length))
