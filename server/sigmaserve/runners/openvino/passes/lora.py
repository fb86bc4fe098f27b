"""Adds a low-rank branch to the layers of a graph. The factors are inputs, so one compilation serves every LoRA."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from sigmaserve.runners.openvino.passes.graph import Value, get_weight, matmul

PACKED_INPUT = "lora_packed"
PACKED_RANK = 16

# A layer that holds an unmerged LoRA has its weight in a child named `base`.
_WEIGHT_NAME = re.compile(r"self\.network\.network\.denoiser\.(.+?)(\.base)?\.weight")

Shapes = Mapping[str, tuple[int, ...]]  # The weight's shape, by layer name.


def find_layers(graph: ov.Model) -> dict[str, list[ov.Node]]:
    """Return the matmuls and convolutions of each layer. The conversion drops a layer that has no effect."""
    layers: dict[str, list[ov.Node]] = {}
    for node, weight in _iterate_weighted_nodes(graph):
        if match := _WEIGHT_NAME.fullmatch(weight.friendly_name):
            layers.setdefault(match[1], []).append(node)
    return layers


def has_folded_weights(graph: ov.Model) -> bool:
    """Return whether the conversion folded another operation into a weight, which `find_layers` then misses."""
    return any(not weight.friendly_name.startswith("self.") for _, weight in _iterate_weighted_nodes(graph))


def add_packed_branches(graph: ov.Model, shapes: Shapes) -> None:
    """Give the linear layers in `shapes` a branch of rank `PACKED_RANK`, with different factors in each batch row.

    The new input is [batch, elements]: for each layer, down [rank, in] and then up [rank, out].
    """
    layers, widths = find_layers(graph), [width for shape in shapes.values() for width in shape[::-1]]
    batch_size = graph.get_parameters()[0].shape[0]
    parts = _add_packed_input(graph, batch_size, [PACKED_RANK * width for width in widths])
    factors = (_reshape(part, [0, PACKED_RANK, width]) for part, width in zip(parts, widths, strict=True))
    for name in shapes:
        down, up = next(factors), next(factors)
        for node in layers.get(name, ()):  # A graph for `step_cache` lacks the later blocks.
            output = _skip_bias(node)  # The bias then stays fused with the matmul.
            consumers = output.output(0).get_target_inputs()
            _redirect(consumers, ops.add(output, _build_linear_branch(node, down, up, shapes[name])))
    graph.validate_nodes_and_infer_types()


def add_general_branches(graph: ov.Model, shapes: Shapes, *, is_channels_last: bool) -> None:
    """Make each layer in `shapes` compute output_scale·layer(input_scale·x) + up(down(x)) + shift, for one row.

    The first new input is [1, elements]: each layer's input_scale, output_scale and shift. Each layer then has two
    inputs, down [1, rank·taps, in] and up [1, rank, out], which have rank 1 until `make_ranks_dynamic` is called.
    `is_channels_last` is the layout that later passes leave between convolutions. The branches then need no transpose.
    """
    layers, widths = find_layers(graph), [width for shape in shapes.values() for width in (shape[1], *shape[:1] * 2)]
    vectors = iter(_add_packed_input(graph, 1, widths))
    for name, shape in shapes.items():
        down = _add_input(graph, f"{name}.lora_down", [1, math.prod(shape[2:]), shape[1]])
        up = _add_input(graph, f"{name}.lora_up", [1, 1, shape[0]])
        input_scale, output_scale, shift = next(vectors), next(vectors), next(vectors)
        for node in layers.get(name, ()):
            consumers, is_convolution = node.output(0).get_target_inputs(), len(shape) > 2
            if is_convolution:
                branch = _build_convolution_branch(node, down, up, shape, is_channels_last)
            else:
                branch = _build_linear_branch(node, down, up, shape)
            axis = 1 if is_convolution else len(node.output(0).partial_shape) - 1
            input_axis = axis - node.get_attributes().get("transpose_a", False)
            scaled_input = ops.multiply(node.input_value(0), _align_vector(input_scale, node, input_axis))
            node.input(0).replace_source_output(scaled_input.output(0))
            output = ops.add(ops.multiply(node, _align_vector(output_scale, node, axis)), branch)
            _redirect(consumers, ops.add(output, _align_vector(shift, node, axis)))
    graph.validate_nodes_and_infer_types()


def make_ranks_dynamic(graph: ov.Model) -> None:
    """Call this after the passes that need static shapes. Only the shapes inside the branches become dynamic."""
    for parameter in graph.get_parameters():
        if parameter.friendly_name.endswith((".lora_down", ".lora_up")):
            parameter.set_partial_shape(ov.PartialShape([1, -1, parameter.partial_shape[2]]))
    graph.validate_nodes_and_infer_types()


def _iterate_weighted_nodes(graph: ov.Model) -> Iterator[tuple[ov.Node, Value]]:
    for node in graph.get_ordered_ops():
        if node.get_type_name() in ("MatMul", "Convolution") and get_weight(node).get_type_name() == "Constant":
            yield node, get_weight(node)


def _skip_bias(node: ov.Node) -> ov.Node:
    """Return the node that adds the layer's bias to `node`, or else `node`."""
    scope = node.friendly_name.rpartition("/")[0]
    consumers = (target.get_node() for target in node.output(0).get_target_inputs())
    return next((each for each in consumers if each.friendly_name.startswith(f"{scope}/Add")), node)


def _add_input(graph: ov.Model, name: str, shape: list[int]) -> Value:
    parameter = ops.parameter(shape, np.float32)
    parameter.friendly_name = name
    graph.add_parameters([parameter])
    return parameter


def _add_packed_input(graph: ov.Model, batch_size: int, lengths: list[int]) -> list[Value]:
    """Add one input and return its parts, since each input of a graph has a cost in every call."""
    packed = _add_input(graph, PACKED_INPUT, [batch_size, sum(lengths)])
    return list(ops.variadic_split(packed, np.array(1), np.array(lengths)).outputs())


def _build_linear_branch(node: ov.Node, down: Value, up: Value, shape: tuple[int, ...]) -> Value:
    x, is_transposed = node.input_value(0), node.get_attributes()["transpose_a"]
    tokens = x if len(x.partial_shape) == 3 else _reshape(x, [0, -1, shape[1]])
    hidden = ops.matmul(tokens, _convert_like(down, node), transpose_a=is_transposed, transpose_b=True)
    return ops.reshape(matmul(hidden, _convert_like(up, node)), ops.shape_of(node), special_zero=False)


def _build_convolution_branch(
    node: ov.Node, down: Value, up: Value, shape: tuple[int, ...], is_channels_last: bool
) -> Value:
    """A convolution's weight cannot have a dynamic shape. So a matmul applies every tap to every pixel, and a
    convolution with a constant one-hot kernel, over a batch of `rank` images, shifts and sums the taps.
    """
    x, tap_count = node.input_value(0), math.prod(shape[2:])
    if is_channels_last:
        pixels = _reshape(ops.transpose(x, np.array([0, 2, 3, 1])), [1, -1, shape[1]])
    else:
        pixels = _reshape(x, [1, shape[1], -1])
    hidden = ops.matmul(_convert_like(down, node), pixels, transpose_a=False, transpose_b=is_channels_last)
    attributes = node.get_attributes()
    if tap_count > 1 or attributes["strides"] != [1, 1] or any(attributes["pads_begin"] + attributes["pads_end"]):
        taps = ops.reshape(hidden, _concat_shape([-1, tap_count], x, [2, 3]), special_zero=False)
        kernel = _convert_like(np.eye(tap_count, dtype=np.float32).reshape(1, tap_count, *shape[2:]), node)
        hidden = ops.unsqueeze(_reshape(ops.convolution(taps, kernel, **attributes), [0, -1]), np.array(0))
    if not is_channels_last:
        output = ops.matmul(_convert_like(up, node), hidden, transpose_a=True, transpose_b=False)
        return ops.reshape(output, ops.shape_of(node), special_zero=False)
    output = ops.matmul(hidden, _convert_like(up, node), transpose_a=True, transpose_b=False)
    image = ops.reshape(output, _concat_shape([1], node, [2, 3, 1]), special_zero=False)
    return ops.transpose(image, np.array([0, 3, 1, 2]))


def _concat_shape(leading_sizes: list[int], value: Value, axes: list[int]) -> Value:
    sizes = ops.gather(ops.shape_of(value), np.array(axes), np.array(0))
    return ops.concat([ops.constant(np.array(leading_sizes)), sizes], axis=0)


def _align_vector(vector: Value, node: ov.Node, axis: int) -> Value:
    """Make `vector` broadcast along `axis` of the node's input or output."""
    shape = [-1 if index == axis else 1 for index in range(len(node.output(0).partial_shape))]
    return _reshape(_convert_like(vector, node), shape)


def _convert_like(value: Value, node: ov.Node) -> Value:
    """The inputs are fp32, but a large network is traced in half precision."""
    return value if node.get_element_type() == ov.Type.f32 else ops.convert(value, node.get_element_type())


def _reshape(value: Value, shape: list[int]) -> Value:
    """Unlike `graph.reshape`, this accepts dynamic shapes. A 0 in `shape` keeps that dimension."""
    return ops.reshape(value, np.array(shape), special_zero=True)


def _redirect(consumers: Iterable[ov.Input], source: ov.Node) -> None:
    for consumer in consumers:
        consumer.replace_source_output(source.output(0))
