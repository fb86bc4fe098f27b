"""What a LoRA adds to one layer, in the form that its algorithm stores. All tensors are fp32, on the CPU.

A term is a matrix [rows, columns] in factored form. A convolution's columns are its input channels and its kernel.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor


class Dense(NamedTuple):
    matrix: Tensor

    @property
    def rank(self) -> float:
        return math.inf

    def to_dense(self) -> Tensor:
        return self.matrix

    def to_low_rank(self) -> "LowRank":
        """Pair the matrix with the smaller identity."""
        rows, columns = self.matrix.shape
        return LowRank(self.matrix, torch.eye(rows)) if rows <= columns else LowRank(torch.eye(columns), self.matrix)

    def scale(self, row_scale: Tensor | float) -> "Dense":
        """Multiply by a number, or by a tensor [rows, 1]."""
        return Dense(self.matrix * row_scale)

    def scale_columns(self, column_scale: Tensor) -> "Dense":
        return Dense(self.matrix * column_scale)

    def select_rows(self, rows: Tensor) -> "Dense":
        return Dense(self.matrix[rows])


class LowRank(NamedTuple):
    """LoRA: up @ down."""

    down: Tensor  # [rank, columns]
    up: Tensor  # [rows, rank]

    @property
    def rank(self) -> float:
        return len(self.down)

    def to_dense(self) -> Tensor:
        return self.up @ self.down

    def to_low_rank(self) -> "LowRank":
        return self

    def scale(self, row_scale: Tensor | float) -> "LowRank":
        return LowRank(self.down, self.up * row_scale)

    def scale_columns(self, column_scale: Tensor) -> "LowRank":
        return LowRank(self.down * column_scale, self.up)

    def select_rows(self, rows: Tensor) -> "LowRank":
        return LowRank(self.down, self.up[rows])


class Hadamard(NamedTuple):
    """LoHa: the elementwise product of two low-rank matrices."""

    first: LowRank
    second: LowRank

    @property
    def rank(self) -> float:
        return self.first.rank * self.second.rank

    def to_dense(self) -> Tensor:
        return self.first.to_dense() * self.second.to_dense()

    def to_low_rank(self) -> LowRank:
        """Return the Khatri-Rao products of the factors."""
        down = (self.first.down[:, None] * self.second.down).flatten(0, 1)
        return LowRank(down, (self.first.up[:, :, None] * self.second.up[:, None]).flatten(1))

    def scale(self, row_scale: Tensor | float) -> "Hadamard":
        return Hadamard(self.first.scale(row_scale), self.second)

    def scale_columns(self, column_scale: Tensor) -> "Hadamard":
        return Hadamard(self.first.scale_columns(column_scale), self.second)

    def select_rows(self, rows: Tensor) -> "Hadamard":
        return Hadamard(self.first.select_rows(rows), self.second.select_rows(rows))


class Kronecker(NamedTuple):
    """LoKr: some rows of the Kronecker product of `left` and `right`."""

    left: Tensor
    right: Dense | LowRank
    rows: Tensor

    @property
    def rank(self) -> float:
        return len(self.left) * self.right.rank

    def to_dense(self) -> Tensor:
        return _compute_kronecker_rows(self.left, self.right.to_dense(), self.rows)

    def to_low_rank(self) -> LowRank:
        down, up = self.right.to_low_rank()
        down = _compute_kronecker_rows(self.left, down, torch.arange(len(self.left) * len(down)))
        return LowRank(down, _compute_kronecker_rows(torch.eye(len(self.left)), up, self.rows))

    def scale(self, row_scale: Tensor | float) -> "Term":
        return (
            self._expand().scale(row_scale)
            if isinstance(row_scale, Tensor)
            else self._replace(left=self.left * row_scale)
        )

    def scale_columns(self, column_scale: Tensor) -> "Term":
        return self._expand().scale_columns(column_scale)

    def select_rows(self, rows: Tensor) -> "Kronecker":
        """Keep only the rows of `left` that the selection uses."""
        rows, block_size = self.rows[rows], len(self.right[-1])
        blocks, positions = (rows // block_size).unique(return_inverse=True)
        return Kronecker(self.left[blocks], self.right, positions * block_size + rows % block_size)

    def _expand(self) -> Dense | LowRank:
        return self.to_low_rank() if self.rank < len(self.rows) else Dense(self.to_dense())


Term = Dense | LowRank | Hadamard | Kronecker


class LayerDelta(NamedTuple):
    """The weight W becomes W + sum(terms) + output_gain[:, None] * W + W * input_gain, and `bias` is added to the bias.

    The gains express DoRA without changing W, so deltas can be scaled and added.
    """

    weight_shape: tuple[int, ...]
    terms: tuple[Term, ...] = ()
    output_gain: Tensor | None = None  # [output channels]
    input_gain: Tensor | None = None  # [input channels]
    bias: Tensor | None = None  # [output channels]

    @property
    def dense(self) -> Tensor | None:
        """The sum of the terms, in the weight's shape."""
        matrices = [term.to_dense() for term in self.terms]
        return functools.reduce(torch.add, matrices).reshape(self.weight_shape) if matrices else None

    def to_factors(self) -> tuple[Tensor, Tensor] | None:
        """Return the sum of the terms as exact factors: down [rank, *weight_shape[1:]] and up [rows, rank]."""
        if not self.terms:
            return None
        rows, *column_sizes = self.weight_shape
        terms = self.terms
        if sum(term.rank for term in terms) > min(rows, math.prod(column_sizes)):
            terms = (Dense(functools.reduce(torch.add, (term.to_dense() for term in terms))),)
        downs, ups = zip(*(term.to_low_rank() for term in terms), strict=True)
        down, up = (downs[0], ups[0]) if len(terms) == 1 else (torch.cat(downs), torch.cat(ups, 1))
        return down.reshape(-1, *column_sizes), up

    def apply(self, weight: Tensor) -> Tensor:
        """Return the changed weight. It may reuse the memory of `weight`, which is fp32."""
        matrix = weight.reshape(len(weight), -1)
        if self.output_gain is not None or self.input_gain is not None:
            row_gain = 0 if self.output_gain is None else self.output_gain[:, None]
            column_gain = 0 if self.input_gain is None else self._expand_to_columns(self.input_gain)
            matrix.mul_(1 + row_gain + column_gain)
        for term in self.terms:
            matrix.addmm_(term.up, term.down) if isinstance(term, LowRank) else matrix.add_(term.to_dense())
        return matrix.view(weight.shape)

    def apply_gain(self, gain: Tensor, axis: int) -> "LayerDelta":
        """Return the delta that also multiplies each channel of the changed weight along `axis` by 1 + `gain`."""
        if axis == 0:
            return self._replace(terms=tuple(term.scale(1 + gain[:, None]) for term in self.terms), output_gain=gain)
        column_scale = 1 + self._expand_to_columns(gain)
        return self._replace(terms=tuple(term.scale_columns(column_scale) for term in self.terms), input_gain=gain)

    def scale(self, scale: float) -> "LayerDelta":
        vectors = (None if vector is None else vector * scale for vector in self._get_vectors())
        return LayerDelta(self.weight_shape, tuple(term.scale(scale) for term in self.terms), *vectors)

    def add(self, other: "LayerDelta") -> "LayerDelta":
        pairs = zip(self._get_vectors(), other._get_vectors(), strict=True)
        vectors = (second if first is None else first if second is None else first + second for first, second in pairs)
        return LayerDelta(self.weight_shape, self.terms + other.terms, *vectors)

    def select_rows(self, rows: Tensor) -> "LayerDelta":
        output_gain, bias = (None if vector is None else vector[rows] for vector in (self.output_gain, self.bias))
        terms = tuple(term.select_rows(rows) for term in self.terms)
        return LayerDelta((len(rows), *self.weight_shape[1:]), terms, output_gain, self.input_gain, bias)

    def is_close(self, other: "LayerDelta") -> bool:
        """Return whether the deltas are equal, but for half-precision rounding of their factors."""
        pairs = zip((self.dense, *self._get_vectors()), (other.dense, *other._get_vectors()), strict=True)
        return all(a is b if a is None or b is None else (a - b).norm() <= 0.01 * a.norm() for a, b in pairs)

    def _get_vectors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.output_gain, self.input_gain, self.bias

    def _expand_to_columns(self, channel_values: Tensor) -> Tensor:
        return channel_values.repeat_interleave(math.prod(self.weight_shape[2:]))


def _compute_kronecker_rows(left: Tensor, right: Tensor, rows: Tensor) -> Tensor:
    return (left[rows // len(right), :, None] * right[rows % len(right), None]).flatten(1)
