"""The CPU implementation of the operator `sigmaserve::add_lora`, for tests that have no GPU."""

import torch
from torch.nn import functional

from sigmaserve_models.modules import lora_kernels  # noqa: F401  It defines the operator.


def compute_hidden(x, down, stride, padding, shift):
    """Apply down [rank, in, *kernel] to one row, [..., in]. Return [height, width, rank]."""
    image = (x if x.dim() == 3 else x.reshape(1, -1, x.shape[-1])).movedim(-1, 0)[None]
    upsampled = functional.interpolate(image, scale_factor=2**shift)
    return functional.conv2d(upsampled, down, None, stride, padding)[0].movedim(0, -1)


@torch.library.impl("sigmaserve::add_lora", "cpu")
def add_lora(output, x, factors, table, row_slots, geometry):
    """Compute `lora_kernels.launch_kernel`, and check what its raw pointer arithmetic assumes."""
    assert output.is_contiguous(), f"output has stride {output.stride()}"
    assert x.is_contiguous(), f"x has stride {x.stride()}"
    kernel_size, stride, padding, shift = geometry[:2], geometry[2:4], geometry[4:6], geometry[6]
    for entries, layer_output in zip(table, output.chunk(len(table), dim=-1), strict=True):
        for row, (rank, offset) in enumerate(entries[row_slots[: len(x)]].tolist()):
            if not rank:
                continue
            down_shape = (rank, *kernel_size, x.shape[-1])
            down = factors[offset:][: torch.Size(down_shape).numel()].view(down_shape).movedim(-1, 1)
            up = factors[offset + down.numel() :][: rank * layer_output.shape[-1]].view(rank, -1)
            hidden = compute_hidden(x[row], down, stride, padding, shift)
            layer_output[row] += (hidden @ up).reshape(layer_output.shape[1:])
