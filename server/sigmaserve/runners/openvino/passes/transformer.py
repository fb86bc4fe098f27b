"""Equivalent forms of two transformer layers that OpenVINO runs slowly. They apply to a network traced in bf16."""

import openvino as ov
import openvino.opset13 as ops

from sigmaserve.runners.openvino.passes.graph import Value, follow_inputs, make_bf16_constant, read_constant

_VECTOR_LANES = 16
_MAX_SPLIT_BYTES = 2**23  # The halves are copies. A UNet's wider layers have too few tokens to gain from that.


def pad_attention_values(graph: ov.Model) -> None:
    """Pad each head's values to whole vectors. At SD 1's 40 channels, the masked tail costs a sixth of attention."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "ScaledDotProductAttention" or node.get_element_type() != ov.Type.bf16:
            continue
        values, consumers = node.input_value(2), node.output(0).get_target_inputs()
        *other_axes, width = values.partial_shape
        if width.is_static and (padding := -width.get_length() % _VECTOR_LANES):
            pads_begin, pads_end = ([0] * len(other_axes) + [count] for count in (0, padding))
            node.input(2).replace_source_output(ops.pad(values, pads_begin, pads_end, "constant").output(0))
            node.validate_and_infer_types()
            unpadded = ops.slice(node, [0], [width.get_length()], [1], [-1])
            for consumer in consumers:
                consumer.replace_source_output(unpadded.output(0))


def split_gated_projections(graph: ov.Model) -> None:
    """Compute each half of a GEGLU with its own matmul. That saves a copy, and the GELU fuses into the matmul."""
    for node in graph.get_ordered_ops():
        if operands := _match_gated_projection(node):
            x, weight, bias = operands
            halves = zip(read_constant(weight).chunk(2), read_constant(bias).chunk(2, dim=-1), strict=True)
            for output, (half_weight, half_bias) in zip(node.input_value(0).get_node().outputs(), halves, strict=True):
                product = ops.matmul(x, make_bf16_constant(half_weight), transpose_a=False, transpose_b=True)
                output.replace(ops.add(product, make_bf16_constant(half_bias)).output(0))


def _match_gated_projection(node: ov.Node) -> tuple[Value, Value, Value] | None:
    """Return the input, weight and bias if `node` is the GELU of one half of a linear layer's output."""
    if not (x := follow_inputs(node.output(0), "Gelu", "VariadicSplit", "Add", "MatMul")):
        return None
    split = node.input_value(0).get_node()
    add = split.input_value(0).get_node()
    product = add.input_value(0).get_node()
    weight, bias = product.input_value(1).get_node(), add.input_value(1).get_node()
    if {weight.get_type_name(), bias.get_type_name()} != {"Constant"} or weight.get_element_type() != ov.Type.bf16:
        return None
    is_linear = product.get_attributes() == {"transpose_a": False, "transpose_b": True}
    is_halved = [2 * half.partial_shape.get_min_shape()[-1] for half in split.outputs()] == [weight.shape[0]] * 2
    return (x, weight, bias) if is_linear and is_halved and weight.get_byte_size() <= _MAX_SPLIT_BYTES else None
