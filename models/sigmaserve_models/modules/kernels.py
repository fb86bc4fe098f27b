"""Triton kernels for the operations between convolutions, on [batch, channels, *size] tensors stored channels last.

torch's GroupNorm converts to channels first and back, whereas these kernels make the minimum number of passes over
memory. They use no atomics, and a row's reduction order depends only on its size, so they are batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE_SIZE = tl.constexpr(64)  # Along both the pixel and the channel axis.
_MIN_CHUNK_PIXELS = 256  # A chunk is the range of pixels in one partial sum.
_MAX_CHUNKS = 256


def group_norm(norm: nn.GroupNorm, x: Tensor, shift: Tensor | None = None, *, silu: bool = False) -> Tensor:
    """Return `norm(x + shift)`, followed by SiLU if `silu` is set. shift: [batch, channels], channel stride 1."""
    x = x.movedim(1, -1).contiguous()
    batch_size, channels = len(x), x.shape[-1]
    num_pixels = x.numel() // (batch_size * channels)
    chunk_pixels = max(_MIN_CHUNK_PIXELS, triton.next_power_of_2(num_pixels) // _MAX_CHUNKS)
    num_chunks = -(-num_pixels // chunk_pixels)
    channel_tiles, pixel_tiles = _count_tiles(channels), _count_tiles(num_pixels)
    group_size = channels // norm.num_groups
    sums = x.new_empty(batch_size, num_chunks, 2, channels, dtype=torch.float32)
    affine = x.new_empty(batch_size, 2, channels, dtype=torch.float32)
    output = torch.empty_like(x)
    with torch.cuda.device_of(x):  # A background thread may have another current device.
        _sum_chunks[channel_tiles * num_chunks, batch_size](x, sums, num_pixels, chunk_pixels, num_chunks, channels)
        _compute_affine[norm.num_groups, batch_size](
            *(x, sums, shift, norm.weight, norm.bias, affine, num_pixels, num_chunks, channels, group_size, norm.eps),
            *(0 if shift is None else shift.stride(0), triton.next_power_of_2(group_size)),
        )
        _apply_affine[channel_tiles * pixel_tiles, batch_size](x, affine, output, num_pixels, channels, silu)
    return output.movedim(-1, 1)


def add_bias(x: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    """Return `x + bias + residual`, where bias is [channels]. This overwrites `x` if it is stored channels last."""
    x = x.movedim(1, -1).contiguous()
    residual = None if residual is None else residual.movedim(1, -1).contiguous()
    batch_size, channels = len(x), x.shape[-1]
    num_pixels = x.numel() // (batch_size * channels)
    with torch.cuda.device_of(x):
        _add_bias[_count_tiles(channels) * _count_tiles(num_pixels), batch_size](
            x, bias, residual, num_pixels, channels
        )
    return x.movedim(-1, 1)


def _count_tiles(length: int) -> int:
    return -(-length // int(_TILE_SIZE.value))


@triton.jit
def _get_program_indices(channels):
    """Return this program's batch row, its index along the pixel axis, and its channel indices."""
    channel_tiles = tl.cdiv(channels, _TILE_SIZE)
    channel = tl.program_id(0) % channel_tiles * _TILE_SIZE + tl.arange(0, _TILE_SIZE)
    return tl.program_id(1).to(tl.int64), tl.program_id(0) // channel_tiles, channel


@triton.jit
def _get_tile_offsets(row, first_pixel, channel, num_pixels, channels):
    """Return the offsets of one [pixels, channels] tile, and its bounds mask."""
    pixel = first_pixel + tl.arange(0, _TILE_SIZE)[:, None]
    mask = (pixel < num_pixels) & (channel[None, :] < channels)
    return (row * num_pixels + pixel) * channels + channel[None, :], mask


# Without `do_not_specialize`, some new image sizes would trigger a compilation in the middle of a step.
@triton.jit(do_not_specialize=["num_pixels", "chunk_pixels", "num_chunks"])
def _sum_chunks(x, sums, num_pixels, chunk_pixels, num_chunks, channels):
    """Sum each channel's deviations from its first pixel, and their squares. This avoids catastrophic cancellation."""
    row, chunk, channel = _get_program_indices(channels)
    pivot = tl.load(x + row * num_pixels * channels + channel, channel < channels).to(tl.float32)
    total, squares = tl.zeros((_TILE_SIZE, _TILE_SIZE), tl.float32), tl.zeros((_TILE_SIZE, _TILE_SIZE), tl.float32)
    for first_pixel in range(chunk * chunk_pixels, tl.minimum((chunk + 1) * chunk_pixels, num_pixels), _TILE_SIZE):
        offsets, mask = _get_tile_offsets(row, first_pixel, channel, num_pixels, channels)
        deviation = tl.where(mask, tl.load(x + offsets, mask).to(tl.float32) - pivot[None, :], 0)
        total += deviation
        squares += deviation * deviation
    sums += (row * num_chunks + chunk) * 2 * channels + channel
    tl.store(sums, tl.sum(total, 0), channel < channels)
    tl.store(sums + channels, tl.sum(squares, 0), channel < channels)


@triton.jit(do_not_specialize=["num_pixels", "num_chunks", "group_size", "stride"])
def _compute_affine(
    x, sums, shift, weight, bias, affine, num_pixels, num_chunks, channels, group_size, eps, stride, block: tl.constexpr
):
    """Compute the scale and offset that normalize each channel of one group of one row.

    `stride` is the row stride of `shift`, and `block` is `group_size` rounded up to a power of two.
    """
    row, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * group_size + tl.arange(0, block)
    in_group = tl.arange(0, block) < group_size
    total, squares = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    for first_chunk in range(0, num_chunks, 16):
        chunk = first_chunk + tl.arange(0, 16)[:, None]
        offsets = (row * num_chunks + chunk) * 2 * channels + channel[None, :]
        mask = (chunk < num_chunks) & in_group[None, :]
        total += tl.sum(tl.load(sums + offsets, mask, 0), 0)
        squares += tl.sum(tl.load(sums + offsets + channels, mask, 0), 0)
    channel_shift = tl.zeros((block,), tl.float32)
    if shift is not None:
        channel_shift += tl.load(shift + row * stride + channel, in_group, 0).to(tl.float32)
    deviation = total / num_pixels
    means = tl.load(x + row * num_pixels * channels + channel, in_group, 0).to(tl.float32) + deviation + channel_shift
    group_mean = tl.sum(means) / group_size
    variances = squares / num_pixels - deviation * deviation + (means - group_mean) * (means - group_mean)
    group_variance = tl.sum(tl.where(in_group, variances, 0)) / group_size
    scale = tl.load(weight + channel, in_group).to(tl.float32) / tl.sqrt(group_variance + eps)
    offset = tl.load(bias + channel, in_group).to(tl.float32) + (channel_shift - group_mean) * scale
    affine += row * 2 * channels + channel
    tl.store(affine, scale, in_group)
    tl.store(affine + channels, offset, in_group)


@triton.jit(do_not_specialize=["num_pixels"])
def _apply_affine(x, affine, output, num_pixels, channels, silu: tl.constexpr):
    row, pixel_tile, channel = _get_program_indices(channels)
    offsets, mask = _get_tile_offsets(row, pixel_tile * _TILE_SIZE, channel, num_pixels, channels)
    affine += row * 2 * channels + channel
    scale, offset = tl.load(affine, channel < channels), tl.load(affine + channels, channel < channels)
    y = tl.load(x + offsets, mask).to(tl.float32) * scale[None, :] + offset[None, :]
    if silu:
        y *= tl.sigmoid(y)
    tl.store(output + offsets, y, mask)


@triton.jit(do_not_specialize=["num_pixels"])
def _add_bias(x, bias, residual, num_pixels, channels):
    row, pixel_tile, channel = _get_program_indices(channels)
    offsets, mask = _get_tile_offsets(row, pixel_tile * _TILE_SIZE, channel, num_pixels, channels)
    y = tl.load(x + offsets, mask).to(tl.float32) + tl.load(bias + channel, channel < channels).to(tl.float32)[None, :]
    if residual is not None:
        y += tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(x + offsets, y, mask)
