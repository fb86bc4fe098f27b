"""Latents as sequences of 2×2 patches, and their rotary position embeddings (RoPE).

Sizes are read only from tensor shapes, so that a traced network stays valid at every resolution.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def pack_latents(x: Tensor) -> Tensor:
    """Convert [batch, channels, height, width] to [batch, patches, 4·channels], channel-major within a patch."""
    return nn.functional.pixel_unshuffle(x, 2).flatten(2).transpose(1, 2)


def unpack_latents(patches: Tensor, shape: Sequence[int]) -> Tensor:
    """Invert `pack_latents`, given the original shape."""
    batch_size, channels, height, width = shape
    grid = patches.transpose(1, 2).reshape(batch_size, channels * 4, height // 2, width // 2)
    return nn.functional.pixel_shuffle(grid, 2)


def get_patch_positions(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each patch of x: two tensors of shape [patches]."""
    column_count = x.shape[3] // 2
    index = torch.arange(x.shape[2] // 2 * column_count, device=x.device)
    return index // column_count, index % column_count


def join_positions(positions: Sequence[Tensor], reference_positions: Tensor) -> tuple[Tensor, ...]:
    """Append each row's `reference_positions` [batch, tokens, axes] to `positions`, which all rows share."""
    shared = torch.stack(list(positions), dim=-1).expand(reference_positions.shape[0], -1, -1)
    return torch.cat([shared, reference_positions], dim=1).unbind(-1)


def get_rope_angles(positions: Sequence[Tensor], axis_dims: Sequence[int], theta: float) -> Tensor:
    """Return fp32 angles [..., sum(axis_dims) / 2], given one tensor of positions [...] for each axis."""
    angles = []
    for position, dim in zip(positions, axis_dims, strict=True):
        frequencies = theta ** (torch.arange(0, dim, 2, device=position.device).float() / -dim)
        angles.append(position.float()[..., None] * frequencies)
    return torch.cat(angles, dim=-1)


class _BatchedTable:
    """A table [tokens, width] or [batch, tokens, width] for diffusers' blocks, which expect only the former.

    It ignores the index with which they add the batch and head dimensions.
    """

    def __init__(self, table: Tensor) -> None:
        self._table = table[None, :, None, :] if table.dim() == 2 else table[:, :, None, :]

    def __getitem__(self, index: object) -> Tensor:
        return self._table

    unsqueeze = __getitem__


def to_cos_sin(angles: Tensor) -> tuple[_BatchedTable, _BatchedTable]:
    """Return a block's `image_rotary_emb` for angles [tokens, width], or [batch, tokens, width] if the rows differ."""
    angles = torch.stack([angles, angles], dim=-1).flatten(-2)
    return _BatchedTable(angles.cos()), _BatchedTable(angles.sin())


def to_rotation(angles: Tensor) -> Tensor:
    """Return the table of `apply_rotation`, [..., tokens, 1, 2·width], for angles [..., tokens, width]."""
    return torch.cat([angles.cos(), angles.sin()], dim=-1).unsqueeze(-2)


def apply_rotation(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate each pair of channels of x: [batch, tokens, heads, width]. Inductor cannot fuse complex arithmetic."""
    (real, imaginary), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), rotation.chunk(2, dim=-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(-2).to(x.dtype)


def mark_dynamic(value: object) -> None:
    """Keep `torch.compile` from specializing a block's inputs to a batch size or to a number of tokens."""
    if isinstance(value, tuple):
        for item in value:
            mark_dynamic(item)
    elif isinstance(value, _BatchedTable):
        mark_dynamic(value[...])
    elif isinstance(value, Tensor):  # Only a mask has tokens, and not channels, as its last dimension.
        torch._dynamo.maybe_mark_dynamic(value, list(range(value.dim() - value.is_floating_point())))
