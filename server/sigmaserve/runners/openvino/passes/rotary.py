"""Replaces the (a, b) → (−b, a) of rotary embeddings with an exact matmul: OpenVINO splits and stacks pairs slowly."""

import openvino as ov
import openvino.opset13 as ops
import torch

from sigmaserve.runners.openvino.passes.graph import (
    Value,
    follow_inputs,
    get_weight,
    make_bf16_constant,
    matmul,
    read_constant,
)


def replace_pair_rotations(graph: ov.Model) -> None:
    """This applies only to a network that was traced in bf16."""
    for node in graph.get_ordered_ops():
        if pairs := _match_rotation(node):
            rotation = torch.kron(torch.eye(pairs.partial_shape[3].get_length()), torch.tensor([[0.0, 1], [-1, 0]]))
            rotated = matmul(pairs.get_node().input_value(0), make_bf16_constant(rotation))
            node.output(0).replace(ops.reshape(rotated, ops.shape_of(pairs), special_zero=False).output(0))


def _match_rotation(node: ov.Node) -> Value | None:
    """Return `pairs` if `node` stacks (−pairs[..., 1], pairs[..., 0]), for pairs [batch, tokens, heads, n, 2]."""
    if node.get_type_name() != "Concat" or node.get_input_size() != 2 or node.get_element_type() != ov.Type.bf16:
        return None
    second = follow_inputs(node.input_value(0), "Unsqueeze", "Multiply", "Squeeze")
    first = follow_inputs(node.input_value(1), "Unsqueeze", "Squeeze")
    if not (first and second and first.get_node().outputs() == [first, second]):
        return None
    factor = get_weight(node.input_value(0).get_node().input_value(0).get_node())
    x = follow_inputs(first, "Split", "Reshape")
    if not (x and factor.get_type_name() == "Constant" and (read_constant(factor) == -1).all()):
        return None
    pairs = first.get_node().input_value(0)
    shape = list(pairs.partial_shape)
    is_last_axis = list(node.output(0).partial_shape) == shape and list(first.partial_shape) == [*shape[:4], 1]
    return (
        pairs
        if is_last_axis and shape[3].is_static and list(x.partial_shape)[3:] == [2 * shape[3].get_length()]
        else None
    )
