"""The tensor and the captured graph of the simulated CUDA device."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

# The index distinguishes it from the plain meta device, on which libraries build modules before loading weights.
DEVICE = torch.device("meta", 0)


class DeviceMismatchError(RuntimeError):
    """An operation received both host and device tensors."""


class SimulatedTensor(Tensor):
    """A tensor on the simulated device. `storage_tensor` is the CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch._C._InferenceMode(False):  # A view of a normal tensor needs a version counter in inference mode.
            tensor = Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.storage_tensor = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} received a simulated tensor outside `with SimulatedCudaDevice()`")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, tensor):  # `Module.to` assigns it.
        Tensor.data.__set__(self, tensor)
        self.storage_tensor = tensor.storage_tensor

    def __repr__(self):
        return f"SimulatedTensor({self.storage_tensor!r})"


class _GraphValue(NamedTuple):
    """Refers to a tensor that a captured operation produces."""

    graph_id: object
    index: int


class CapturedGraph:
    """The operations of one capture. Like a CUDA graph, it refers to tensors from outside the capture by address."""

    def __init__(self):
        self._id = object()
        self._operations = []
        self._value_count = 0

    def record(self, func, args, kwargs, result):
        self._operations.append((func, *map_leaves(self._to_reference, (args, kwargs))))
        for tensor in iterate_tensors([result]):
            tensor.graph_value = _GraphValue(self._id, self._value_count)
            self._value_count += 1

    def replay(self):
        values = []
        resolve = partial(map_leaves, lambda leaf: values[leaf.index] if isinstance(leaf, _GraphValue) else leaf)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for func, args, kwargs in self._operations:
                values += iterate_tensors([func(*resolve(args), **resolve(kwargs))])

    def _to_reference(self, leaf):
        value = getattr(leaf, "graph_value", None)
        return value if value and value.graph_id is self._id else unwrap_tensor(leaf)


def unwrap_tensor(value):
    return value.storage_tensor if isinstance(value, SimulatedTensor) else value


def map_leaves(function, value):
    """A faster `tree_map`, for the containers that ATen operations use."""
    if type(value) in (tuple, list):
        return type(value)([map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def iterate_tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from iterate_tensors(value)
