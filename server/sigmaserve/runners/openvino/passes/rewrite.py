"""Rewrites a graph of static shape to an equivalent one with Winograd convolutions in the channels-last layout.

Each rewritten node ends in a transpose back to channels first, which the next rewritten node bypasses.
"""

import math
import threading

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray
from openvino.passes import ConstantFolding

from sigmaserve.runners.openvino.passes import winograd
from sigmaserve.runners.openvino.passes.graph import (
    Value,
    flatten_pixels,
    gather_pixels,
    get_constant,
    get_shape,
    has_channels_last_source,
    matmul,
    reshape,
    to_channels_first,
    to_channels_last,
)
from sigmaserve.runners.openvino.passes.precision import lower_constant_matmuls, split_high_low

_MIN_CHANNELS = 64  # With fewer, the transforms cost more than Winograd saves.
_MIN_TILES = 16  # With fewer, reading the expanded weights costs more than Winograd saves.
# A sum over pixels is split into this many partial sums, so that their half-precision rounding errors average out.
_PARTIAL_SUMS = 8
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_ELEMENTWISE_OPS = {"Add": ops.add, "Multiply": ops.multiply, "Divide": ops.divide, "Swish": ops.swish}


class WinogradRewriter:
    """Rewrites the clones of one graph, which share the transformed weights.

    Args:
        budget_bytes: The limit on the transformed weights. Each compiled clone holds one more copy of them.
        use_half: Whether the graph will be compiled for a 16-bit type.
        min_channels: A convolution with fewer input or output channels stays direct.
    """

    def __init__(self, budget_bytes: int, *, use_half: bool = False, min_channels: int = _MIN_CHANNELS) -> None:
        self._min_channels = min_channels
        self._budget_bytes = budget_bytes
        self._use_half = use_half
        self._weights: dict[str, NDArray[np.float32]] = {}
        self._lock = threading.Lock()

    def is_applicable(self, graph: ov.Model) -> bool:
        """Return whether `rewrite` would replace any convolution. This does not depend on the batch size."""
        return bool(_select_convolutions(graph, self._budget_bytes, self._min_channels))

    def rewrite(self, graph: ov.Model) -> None:
        selected = _select_convolutions(graph, self._budget_bytes, self._min_channels)
        for node in graph.get_ordered_ops() if selected else ():
            replacement = self._build_convolution(node) if node in selected else _build_channels_last(node)
            if replacement is not None:
                node.output(0).replace(to_channels_first(replacement).output(0))
        if selected and self._use_half:
            lower_constant_matmuls(graph)

    def _build_convolution(self, node: ov.Node) -> Value:
        weight = node.input_value(1).get_node()
        with self._lock:
            if weight.friendly_name not in self._weights:
                self._weights[weight.friendly_name] = winograd.transform_weight(weight.data)
        return winograd.convolve(to_channels_last(node.input_value(0)), self._weights[weight.friendly_name])


def _select_convolutions(graph: ov.Model, budget_bytes: int, min_channels: int) -> list[ov.Node]:
    """Select convolutions within `budget_bytes`, largest feature map first: those save the most time per byte."""

    def count_tiles(node: ov.Node) -> int:
        return math.prod(winograd.get_tile_grid(*get_shape(node)[2:]))

    ConstantFolding().run_on_model(graph)
    if graph.is_dynamic():
        return []
    selected, total_bytes = [], 0
    candidates = (node for node in graph.get_ordered_ops() if _is_wide_3x3_convolution(node, min_channels))
    for node in sorted(candidates, key=count_tiles, reverse=True):
        total_bytes += node.input_value(1).get_node().get_byte_size() * winograd.WEIGHT_EXPANSION
        if count_tiles(node) >= _MIN_TILES and total_bytes <= budget_bytes:
            selected.append(node)
    return selected


def _is_wide_3x3_convolution(node: ov.Node, min_channels: int) -> bool:
    weight = _match_weight(node, kernel_size=3) if node.get_type_name() == "Convolution" else None
    return weight is not None and min(weight.shape[:2]) >= min_channels


def _match_weight(convolution: ov.Node, kernel_size: int) -> NDArray[np.float32] | None:
    return get_constant(convolution.input_value(1)) if winograd.is_same_convolution(convolution, kernel_size) else None


def _is_nearest_2x_upsample(node: ov.Node) -> bool:
    batch_size, channels, *size = get_shape(node.input_value(0))
    is_2x = len(size) == 2 and get_shape(node) == [batch_size, channels, *(2 * side for side in size)]
    return is_2x and _NEAREST.items() <= node.get_attributes().items()


def _build_channels_last(node: ov.Node) -> Value | None:
    """Return the channels-last equivalent of `node`, or None to leave it unchanged."""
    op_type, inputs = node.get_type_name(), node.input_values()
    if op_type == "GroupNormalization":
        return _build_group_norm(to_channels_last(inputs[0]), *inputs[1:], **node.get_attributes())
    if not any(map(has_channels_last_source, inputs)):
        return None
    shape = get_shape(node.output(0))
    size = shape[2:]
    if op_type in _ELEMENTWISE_OPS and all(get_shape(value)[2:] in (size, [1] * len(size)) for value in inputs):
        result = _ELEMENTWISE_OPS[op_type](*(flatten_pixels(to_channels_last(value)) for value in inputs))
    elif op_type == "Convolution" and (weight := _match_weight(node, kernel_size=1)) is not None:
        pixels = flatten_pixels(to_channels_last(inputs[0]))
        result = ops.matmul(pixels, weight[:, :, 0, 0], transpose_a=False, transpose_b=True)
    elif op_type == "Concat" and node.get_attributes()["axis"] == 1:
        # Concatenate matrices: with more dimensions, OpenVINO assumes channels first and inserts reorders.
        result = ops.concat([reshape(to_channels_last(value), -1, get_shape(value)[1]) for value in inputs], axis=1)
    elif op_type == "Reshape" and size and get_shape(inputs[0])[:2] == shape[:2]:
        result = to_channels_last(inputs[0])
    elif op_type == "Interpolate" and _is_nearest_2x_upsample(node):
        row, y, x = np.indices((shape[0], *size))
        return gather_pixels(to_channels_last(inputs[0]), (row * size[0] + y) // 2 * (size[1] // 2) + x // 2)
    else:
        return None
    return reshape(result, shape[0], *size, shape[1])


def _build_group_norm(x: Value, weight: Value, bias: Value, num_groups: int, epsilon: float) -> Value:
    """Build a channels-last GroupNorm. OpenVINO's needs channels first, and its rounding varies with thread count."""
    batch_size, pixel_count, channels = get_shape(flatten_pixels(x))
    group_size = channels // num_groups
    grouped_shape = (batch_size, _PARTIAL_SUMS, num_groups, group_size)
    # Subtracting an approximate mean first avoids catastrophic cancellation in the variance.
    samples = ops.gather(flatten_pixels(x), np.linspace(0, pixel_count - 1, _PARTIAL_SUMS, dtype=np.int32), np.array(1))
    pivot = ops.reduce_mean(reshape(samples, *grouped_shape), np.array([1, 3]))
    centered = ops.subtract(flatten_pixels(x), ops.gather(pivot, np.arange(channels)[None] // group_size, np.array(1)))
    partition = ops.constant(
        np.tile(np.eye(_PARTIAL_SUMS, dtype=np.float32), pixel_count // _PARTIAL_SUMS + 1)[:, :pixel_count]
    )

    def reduce_group_mean(terms: Value) -> Value:
        sums = reshape(matmul(partition, terms), *grouped_shape)
        return ops.divide(ops.reduce_sum(sums, np.array([1, 3]), keep_dims=True), np.float32(pixel_count * group_size))

    mean, mean_square = reduce_group_mean(centered), reduce_group_mean(ops.multiply(centered, centered))
    variance = ops.relu(ops.subtract(mean_square, ops.multiply(mean, mean)))
    scale = ops.divide(reshape(weight, num_groups, group_size), ops.sqrt(ops.add(variance, np.float32(epsilon))))
    offset = ops.subtract(reshape(bias, num_groups, group_size), ops.multiply(mean, scale))
    affine = reshape(ops.concat([scale, offset], axis=1), batch_size, 2, channels)
    parts = (ops.split(part, np.array(1), 2).outputs() for part in split_high_low(affine))
    terms = (ops.add(ops.multiply(centered, part_scale), part_offset) for part_scale, part_offset in parts)
    return reshape(ops.add(*terms), *get_shape(x))
