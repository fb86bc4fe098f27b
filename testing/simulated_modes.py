"""The torch modes that route operations to the simulated CUDA device."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from testing.simulated_tensor import DEVICE, SimulatedTensor

aten = torch.ops.aten

# Other composite operations are decomposed to expose their transfers and synchronizations. These have none.
_OPAQUE_OPS = {aten.linear, aten.matmul, aten.conv2d, aten.layer_norm, aten.scaled_dot_product_attention}
_COMPOSITE_KEY = torch.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    """Routes every ATen operation that has a device tensor or `device=DEVICE` to the simulated device."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    # The base class also saves and restores process-wide flags, which threads that outlive the simulation corrupt.

    def __enter__(self):
        _push_mode(self)

    def __exit__(self, *exception):
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled, and the default wrapper slows every operation.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        has_device_argument = kwargs.get("device") == DEVICE or (func is aten.to.device and args[1] == DEVICE)
        if SimulatedTensor not in types and not has_device_argument:
            return func(*args, **kwargs)
        if _is_decomposed(func):
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        return self._device.run_operation(func, args, kwargs)


class FunctionMode(TorchFunctionMode):
    """Handles the calls that read or write values without going through the dispatcher."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], SimulatedTensor)
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and not is_on_device:
            if kwargs.get("device") is not None and torch.device(kwargs["device"]) == DEVICE:
                return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        elif is_on_device and func in (functional.linear, torch.conv2d) and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            args = [value.to(dtype) if isinstance(value, Tensor) else value for value in args]
        elif is_on_device and func is Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(kwargs.get("device", DEVICE))
        elif is_on_device and func is Tensor.tolist:
            self._device.record_synchronization("tolist")
            return args[0].storage_tensor.tolist()
        elif is_on_device and func in (Tensor.__getitem__, Tensor.__setitem__):
            tensor, index, *values = args
            index = tuple(map(_convert_index, index)) if isinstance(index, tuple) else _convert_index(index)
            args = (
                tensor,
                index,
                *(v if isinstance(v, Tensor) else torch.tensor(v, dtype=tensor.dtype) for v in values),
            )
        return func(*args, **kwargs)


@cache
def _is_decomposed(func):
    # `func.has_kernel_for_dispatch_key` also counts Python decompositions, for which `_op_dk` segfaults.
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE_KEY)
    return is_composite and func.overloadpacket not in _OPAQUE_OPS


def _convert_index(index):
    """Convert a list to a host tensor. torch would create it on the meta device, which drops its values."""
    return torch.tensor(index) if isinstance(index, list) else index
