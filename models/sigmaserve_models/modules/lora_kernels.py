"""The Triton kernel behind `batched_lora`. Importing this module defines the operator `sigmaserve::add_lora`.

One launch does both matmuls of a layer, for every row. It reads each row's rank on the device, so its cost follows the
ranks in use. It uses no atomics, and no row depends on another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_PIXELS = tl.constexpr(32)
_ALIGNMENT = tl.constexpr(16)
_MIN_SPAN = 512

# `torch.library.custom_op` would add tens of microseconds to each eager call.
torch.library.define(
    "sigmaserve::add_lora",
    "(Tensor(a!) output, Tensor x, Tensor factors, Tensor table, Tensor row_slots, int[] geometry) -> ()",
)


def launch_kernel(
    output: Tensor, x: Tensor, factors: Tensor, table: Tensor, row_slots: Tensor, geometry: list[int]
) -> None:
    """Add up(down(x)) to `output`, whose channels are those of the layers in `table`, concatenated.

    Args:
        output, x: [batch, height, width, channels], contiguous. With a 1×1 kernel, they may have any middle axes.
        geometry: The kernel size, the stride and the padding as height and width, then 1 if `x` is to be upsampled.
    """
    layer_count, slot_count, _ = table.shape
    in_channels, out_channels = x.shape[-1], output.shape[-1] // layer_count
    in_pixels, out_pixels = (tensor.numel() // (len(tensor) * tensor.shape[-1]) for tensor in (x, output))
    in_width, out_width = (x.shape[2], output.shape[2]) if x.dim() == 4 else (in_pixels, out_pixels)
    # The programs for one tile each repeat the first matmul. This many output channels each keeps that cheap.
    span = triton.cdiv(max(in_channels * geometry[0] * geometry[1], _MIN_SPAN), _MIN_SPAN) * _MIN_SPAN
    grid = triton.cdiv(out_pixels, _TILE_PIXELS.value), triton.cdiv(out_channels, span) * layer_count, len(x)
    with torch.cuda.device_of(x):
        _add_lora[grid](
            *(output, x, factors, table, row_slots, in_channels, out_channels, span, layer_count, slot_count),
            *(in_pixels // in_width, in_width, out_pixels, out_width, *geometry),
        )


torch.library.impl("sigmaserve::add_lora", "cuda", launch_kernel)


# Without `do_not_specialize`, some new image sizes would trigger a compilation in the middle of a step.
@triton.jit(
    do_not_specialize=[
        *("layer_count", "slot_count", "in_height", "in_width", "out_pixels", "out_width"),
        *("kernel_height", "kernel_width", "stride_y", "stride_x", "padding_y", "padding_x", "shift"),
    ]
)
def _add_lora(
    output, x, factors, table, row_slots, in_channels, out_channels, span, layer_count, slot_count,
    in_height, in_width, out_pixels, out_width,
    kernel_height, kernel_width, stride_y, stride_x, padding_y, padding_x, shift,
):  # fmt: skip
    row, layer = tl.program_id(2).to(tl.int64), tl.program_id(1) % layer_count
    entry = table + (layer * slot_count + tl.load(row_slots + row)) * 2
    rank = tl.load(entry)
    if rank > 0:
        down = factors + tl.load(entry + 1) // _ALIGNMENT * _ALIGNMENT  # The compiler cannot know that it is aligned.
        pixel = tl.program_id(0) * _TILE_PIXELS + tl.arange(0, _TILE_PIXELS)
        first_channel = tl.program_id(1) // layer_count * span
        source = (x + row * in_height * in_width * in_channels, in_channels, in_height, in_width, shift)
        top, left = pixel // out_width * stride_y - padding_y, pixel % out_width * stride_x - padding_x
        window = (top, left, kernel_height, kernel_width)
        outputs = output + ((row * out_pixels + pixel) * layer_count + layer) * out_channels
        end_channel = tl.minimum(first_channel + span, out_channels)
        target = (outputs, pixel < out_pixels, out_channels, first_channel, end_channel)
        if rank <= 16:
            _add_rank_blocks(source, window, target, down, rank, 16, 128)
        else:
            _add_rank_blocks(source, window, target, down, rank, 64, 64)


@triton.jit
def _add_rank_blocks(source, window, target, down, rank, rank_block: tl.constexpr, channel_block: tl.constexpr):
    """Update one tile of pixels. `window` is each pixel's receptive field, and `target` its range of channels."""
    x, in_channels, in_height, in_width, shift = source
    top, left, kernel_height, kernel_width = window
    output, is_pixel, out_channels, first_channel, end_channel = target
    tap_count = kernel_height * kernel_width
    up = down + rank * tap_count * in_channels
    for first_rank in range(0, rank, rank_block):
        ranks = first_rank + tl.arange(0, rank_block)
        hidden = tl.zeros((_TILE_PIXELS, rank_block), tl.float32)
        for tap in range(tap_count):
            row, column = (top + tap // kernel_width) >> shift, (left + tap % kernel_width) >> shift
            is_inside = is_pixel & (row >= 0) & (row < in_height) & (column >= 0) & (column < in_width)
            pixels = x + (row * in_width + column) * in_channels
            weights = down + (ranks * tap_count + tap) * in_channels
            for start in range(0, in_channels, channel_block):
                channel = start + tl.arange(0, channel_block)
                is_channel = channel < in_channels
                values = tl.load(pixels[:, None] + channel[None, :], is_inside[:, None] & is_channel[None, :], 0)
                factor = tl.load(weights[None, :] + channel[:, None], (ranks < rank)[None, :] & is_channel[:, None], 0)
                hidden = tl.dot(values.to(factor.dtype), factor, hidden, input_precision="ieee")
        rounded = hidden.to(down.dtype.element_ty)
        for start in range(first_channel, end_channel, channel_block):
            channels = (start + tl.arange(0, channel_block))[None, :]
            is_output = channels < out_channels
            up_factor = tl.load(up + ranks[:, None] * out_channels + channels, (ranks < rank)[:, None] & is_output, 0)
            pointers, mask = output[:, None] + channels, is_pixel[:, None] & is_output
            total = tl.load(pointers, mask, 0).to(tl.float32)
            tl.store(pointers, tl.dot(rounded, up_factor, total, input_precision="ieee"), mask)
        tl.debug_barrier()  # The next block of ranks reads these stores, possibly in other threads.
