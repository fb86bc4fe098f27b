"""Passes that choose which operations run in half precision. By default OpenVINO rounds every intermediate value."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from sigmaserve.runners.openvino.passes.graph import Value, get_constant, get_shape, matmul

# This runtime attribute has no Python constructor, so it is read from a minimal graph in OpenVINO's IR format.
_FP32_ATTRIBUTE = "DisablePrecisionConversion"
_FP32_ATTRIBUTE_IR = f"""<net name="marked" version="11"><layers>
    <layer id="0" name="in" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
        <rt_info><attribute name="{_FP32_ATTRIBUTE}" version="0" value="dynamic:dynamic"/></rt_info>
        <output><port id="0" precision="FP32"/></output></layer>
    <layer id="1" name="out" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@cache
def _load_fp32_attribute() -> ov.OVAny:
    (parameter,) = ov.Core().read_model(_FP32_ATTRIBUTE_IR.encode()).get_parameters()
    return parameter.get_rt_info()[f"{_FP32_ATTRIBUTE}_0"]


def _keep_in_fp32(nodes: Iterable[ov.Node], stop_type: str) -> None:
    """Keep `nodes` and their ancestors in fp32. The traversal stops at nodes of `stop_type`."""
    stack, visited = list(nodes), set()
    while stack:
        node = stack.pop()
        # An integer node with the attribute would stay int64, while the plugin narrows its constants to int32.
        is_real = node.get_output_element_type(0).is_real()
        if is_real and node not in visited and node.get_type_name() not in (stop_type, "Constant"):
            visited.add(node)
            node.set_rt_info(_load_fp32_attribute(), f"{_FP32_ATTRIBUTE}_0")
            stack += (value.get_node() for value in node.input_values())


def keep_angles_in_fp32(graph: ov.Model) -> None:
    """Keep sinusoidal embeddings in fp32: their angles reach 1,000, where bf16 has an error of up to 2 radians."""
    _keep_in_fp32((node for node in graph.get_ops() if node.get_type_name() in ("Sin", "Cos")), stop_type="ShapeOf")


def split_high_low(value: Value) -> tuple[Value, Value]:
    """Compute `value` in fp32 from the preceding matmuls. Return its half-precision rounding and the remainder.

    OpenVINO propagates fp32 through every operation up to the next matmul, so each part ends in an identity matmul.
    """
    identity = np.eye(get_shape(value)[-2], dtype=np.float32)
    high = matmul(identity, value)
    low = ops.subtract(value, high)
    _keep_in_fp32([low], stop_type="MatMul")
    return high, matmul(identity, low)


def lower_constant_matmuls(graph: ov.Model) -> None:
    """Run matmuls with a constant left operand in half precision, by adding a zero that cannot be constant-folded."""
    source = min(graph.get_parameters()[:2], key=lambda parameter: len(parameter.shape))  # A denoiser's `c_noise`.
    zero = ops.minimum(ops.abs(ops.reduce_max(source, np.arange(len(source.shape)))), np.float32(0))
    operands: dict[tuple[tuple[int, ...], bytes], Value] = {}
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MatMul" and (left := get_constant(node.input_value(0))) is not None:
            key = left.shape, left.tobytes()
            operands.setdefault(key, ops.add(node.input_value(0), zero))
            node.input(0).replace_source_output(operands[key].output(0))
