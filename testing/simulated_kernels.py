"""Torch equivalents of the Triton kernels, for the simulated CUDA device."""

from torch.nn import functional

from testing.simulated_tensor import DeviceMismatchError, SimulatedTensor, iterate_tensors


def group_norm(norm, x, shift=None, *, silu=False):
    """Compute `kernels.group_norm`, and check what its raw pointer arithmetic assumes."""
    _check_kernel_arguments(x, [norm.weight, norm.bias], shift)
    if shift is not None:
        assert shift.shape == x.shape[:2], f"shift has shape {shift.shape}, expected {x.shape[:2]}"
        assert shift.stride(1) == 1, f"shift has channel stride {shift.stride(1)}, expected 1"
    values = x.float() if shift is None else x.float() + shift.view(*shift.shape, *[1] * (x.dim() - 2))
    output = functional.group_norm(values, norm.num_groups, norm.weight.float(), norm.bias.float(), norm.eps)
    return (functional.silu(output) if silu else output).to(x.dtype).movedim(1, -1).contiguous().movedim(-1, 1)


def add_bias(x, bias, residual=None):
    """Compute `kernels.add_bias`, which overwrites a channels-last `x`."""
    _check_kernel_arguments(x, [bias], residual)
    x = x.movedim(1, -1).contiguous()
    total = x.float() + bias
    if residual is not None:
        assert residual.movedim(1, -1).shape == x.shape, f"residual has shape {residual.shape}, and cannot broadcast"
        total += residual.movedim(1, -1)
    return x.copy_(total).movedim(-1, 1)


def _check_kernel_arguments(x, channel_vectors, optional_tensor):
    for tensor in iterate_tensors((x, channel_vectors, optional_tensor)):
        if not isinstance(tensor, SimulatedTensor):
            raise DeviceMismatchError(f"a Triton kernel mixes devices: shape {list(tensor.shape)} is on the host")
    for vector in channel_vectors:
        assert vector.shape == x.shape[1:2], f"a channel vector has shape {vector.shape}, expected {x.shape[1:2]}"
        assert vector.is_contiguous(), f"a channel vector has stride {vector.stride()}, expected (1,)"
