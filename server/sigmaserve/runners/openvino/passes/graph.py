"""Helpers that build OpenVINO graphs of static shape and convert between channels-first and channels-last layouts."""

import math
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from numpy.typing import NDArray
from torch import Tensor

Value = Any  # An `ov.Node` or one of its outputs.


def get_shape(value: Value) -> list[int]:
    return list(value.shape)


def get_constant(value: ov.Output) -> NDArray[Any] | None:
    """Return the data of `value`, or None if it is not a constant."""
    node = value.get_node()
    return node.data if node.get_type_name() == "Constant" else None


def get_weight(node: ov.Node) -> Value:
    """Return the operand of a matmul or a convolution that holds its weight, before any conversion to fp32."""
    weight = node.input_value(1).get_node()
    return weight.input_value(0).get_node() if weight.get_type_name() == "Convert" else weight


def follow_inputs(value: Value, *op_types: str) -> Value | None:
    """Follow each node's first input through `op_types`. Return None if a node has another type."""
    for op_type in op_types:
        if value.get_node().get_type_name() != op_type:
            return None
        value = value.get_node().input_value(0)
    return value


def read_constant(constant: Value) -> Tensor:
    """Return a copy in fp32. NumPy has no bf16, so OpenVINO labels those bits as fp16."""
    tensor = torch.tensor(constant.data)
    return (tensor.view(torch.bfloat16) if constant.get_element_type() == ov.Type.bf16 else tensor).float()


def make_bf16_constant(tensor: Tensor) -> Value:
    bits = tensor.bfloat16().contiguous().view(torch.float16).numpy()
    return ov.op.Constant(ov.Tensor(bits, ov.Shape(bits.shape), ov.Type.bf16), shared_memory=False)


def reshape(value: Value, *shape: int) -> Value:
    """Reshape `value`. Consecutive reshapes collapse into one or none, so that the adjacent operations can fuse."""
    node = value.get_node() if isinstance(value, ov.Output) else value
    source = node.input_value(0) if node.get_type_name() == "Reshape" else value
    return source if get_shape(source) == list(shape) else ops.reshape(source, np.array(shape), special_zero=False)


def flatten_pixels(image: Value) -> Value:
    """Reshape [batch, *size, channels] to [batch, pixels, channels].

    OpenVINO assumes that axis 1 of a four-dimensional tensor holds the channels, and would insert a reorder.
    """
    batch_size, *size, channels = get_shape(image)
    return reshape(image, batch_size, math.prod(size), channels)


def matmul(left: Value, right: Value) -> Value:
    return ops.matmul(left, right, transpose_a=False, transpose_b=False)


def gather_pixels(image: Value, indices: NDArray[np.int64]) -> Value:
    """Gather pixels of a channels-last `image` by flat index. An index out of range yields zeros."""
    return ops.gather(
        reshape(image, -1, get_shape(image)[-1]), ops.constant(indices.astype(np.int32)), axis=np.array(0)
    )


def to_channels_first(value: Value) -> Value:
    return ops.transpose(value, np.array(_get_channels_first_order(len(value.shape))))


def to_channels_last(value: ov.Output) -> Value:
    if has_channels_last_source(value):
        return value.get_node().input_value(0)
    return ops.transpose(value, np.argsort(_get_channels_first_order(len(value.shape))))


def has_channels_last_source(value: ov.Output) -> bool:
    """Return whether `value` is the result of `to_channels_first`."""
    node = value.get_node()
    order = get_constant(node.input_value(1)) if node.get_type_name() == "Transpose" else None
    return order is not None and list(order) == _get_channels_first_order(len(order))


def _get_channels_first_order(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]
