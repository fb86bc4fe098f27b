"""Winograd's F(2×2, 3×3) for a large network that was traced in bf16, at any input size.

It needs 4/9 of the multiplications, and amplifies rounding errors by 1.5, where F(4×4, 3×3) does by 5. The gather
indices that `winograd.convolve` holds as constants are computed in the graph here.
"""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from sigmaserve.runners.openvino.passes import winograd
from sigmaserve.runners.openvino.passes.graph import Value, get_weight, make_bf16_constant, matmul, read_constant

_TILE_SIZE, _PATCH_SIZE = 2, 4
_TRANSFORMS = winograd.build_transforms([0, 1, -1])
_MIN_CHANNELS = 512  # With fewer, the transforms cost as much as Winograd saves.
_MIN_TILES = 64  # With fewer, reading the expanded weights costs as much as Winograd saves.
_MAX_TRANSFORMED_BYTES = 2**30
_OUT_OF_RANGE = 2**29  # Gathering at this index yields zeros. The sum of two still fits in int32.


def rewrite_convolutions(graph: ov.Model, native_shape: Sequence[int]) -> None:
    """Replace the convolutions that gain most when the first input has `native_shape`."""
    nodes = {node.friendly_name: node for node in graph.get_ordered_ops() if _is_candidate(node)}
    if not nodes:
        return
    native = graph.clone()
    native.reshape({0: list(native_shape)})
    tile_counts = {node.friendly_name: _count_tiles(node) for node in native.get_ops() if node.friendly_name in nodes}
    total_bytes = 0
    for name in sorted(nodes, key=lambda name: -tile_counts[name]):
        total_bytes += get_weight(nodes[name]).get_byte_size() * _PATCH_SIZE**2 // 9
        if tile_counts[name] >= _MIN_TILES and total_bytes <= _MAX_TRANSFORMED_BYTES:
            nodes[name].output(0).replace(_build_convolution(nodes[name]).output(0))
    graph.validate_nodes_and_infer_types()


def _is_candidate(node: ov.Node) -> bool:
    if node.get_type_name() != "Convolution" or node.get_element_type() != ov.Type.bf16:
        return False
    weight = get_weight(node)
    is_same_3x3 = weight.get_type_name() == "Constant" and winograd.is_same_convolution(node, kernel_size=3)
    return is_same_3x3 and min(list(weight.shape)[:2]) >= _MIN_CHANNELS


def _count_tiles(node: ov.Node) -> int:
    return int(math.prod(node.output(0).partial_shape.get_min_shape()[axis] for axis in (2, 3)) // _TILE_SIZE**2)


def _build_convolution(node: ov.Node) -> Value:
    weight, patch_area = read_constant(get_weight(node)), _PATCH_SIZE**2
    out_channels, in_channels = weight.shape[:2]
    weight_transform, input_transform, output_transform = map(torch.from_numpy, _TRANSFORMS)
    transformed = (weight_transform @ weight.reshape(-1, 9).T).reshape(patch_area, out_channels, in_channels)

    x = node.input_value(0)
    batch_size, height, width = (ops.gather(ops.shape_of(x, "i32"), axis, 0) for axis in (0, 2, 3))
    pixels = _reshape(ops.transpose(x, [0, 2, 3, 1]), -1, in_channels)
    patches = ops.gather(pixels, _build_patch_indices(batch_size, height, width), 0)
    patches = matmul(make_bf16_constant(input_transform), _reshape(patches, patch_area, -1))
    products = ops.matmul(_reshape(patches, patch_area, -1, in_channels), make_bf16_constant(transformed), False, True)
    tiles = matmul(make_bf16_constant(output_transform), _reshape(products, patch_area, -1))
    output = ops.gather(_reshape(tiles, -1, out_channels), _build_output_indices(batch_size, height, width), 0)
    return ops.transpose(output, [0, 3, 1, 2])


def _build_patch_indices(batch_size: Value, height: Value, width: Value) -> Value:
    """Return the input pixel of each [patch row, patch column, batch row, tile row, tile column], flattened."""

    def get_offsets(size: Value, stride: Value) -> Value:
        positions = _build_range(size, _TILE_SIZE) + np.arange(-1, _PATCH_SIZE - 1, dtype=np.int32)[:, None]
        in_bounds = ops.logical_and(ops.greater_equal(positions, np.int32(0)), ops.less(positions, size))
        return ops.select(in_bounds, ops.multiply(positions, stride), np.int32(_OUT_OF_RANGE))

    rows = _reshape(get_offsets(height, width), _PATCH_SIZE, 1, 1, -1, 1)
    columns = _reshape(get_offsets(width, np.int32(1)), _PATCH_SIZE, 1, 1, -1)
    return _reshape(rows + columns + _reshape(_build_range(batch_size) * height * width, -1, 1, 1), -1)


def _build_output_indices(batch_size: Value, height: Value, width: Value) -> Value:
    """Return [batch, height, width]: the index of each pixel among the flattened tiles."""
    tile_size = np.int32(_TILE_SIZE)
    row_count, column_count = (ops.divide(ops.add(size, tile_size - 1), tile_size) for size in (height, width))
    tile_count = batch_size * row_count * column_count
    y, x = _reshape(_build_range(height), -1, 1), _build_range(width)
    within_tile = ops.multiply(ops.mod(y, tile_size), tile_size) + ops.mod(x, tile_size)
    tile_row = _reshape(_build_range(batch_size), -1, 1, 1) * row_count + ops.divide(y, tile_size)
    return within_tile * tile_count + tile_row * column_count + ops.divide(x, tile_size)


def _build_range(stop: Value, step: int = 1) -> Value:
    return ops.range(np.int32(0), stop, np.int32(step), "i32")


def _reshape(value: Value, *shape: int) -> Value:
    return ops.reshape(value, np.array(shape), special_zero=False)
