"""Derives the graphs of `step_cache.run_with_cache` from a denoiser's graph, so that nothing is traced twice.

The traced graph has the outputs of `step_cache.record_states` after its own.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from sigmaserve.runners.openvino.passes.graph import Value
from sigmaserve_models.modules.step_cache import TAIL_RESIDUAL


def build_plain_graph(traced: ov.Model) -> ov.Model:
    graph = traced.clone()
    for result in graph.get_results()[1:]:
        graph.remove_result(result)
    return graph.clone()  # A removed node remains a consumer of its input until it is freed.


def build_cached_graph(traced: ov.Model, *, has_leading_text: bool, is_reusing: bool) -> ov.Model:
    """If `is_reusing`, the graph has the tail residual as its last input, and none of the later blocks."""
    graph = traced.clone()
    output, h0, h1, h_last = (result.input_value(0) for result in graph.get_results())
    parameters = graph.get_parameters()
    if is_reusing:
        parameters.append(ops.parameter([-1, -1], np.float32))
        parameters[-1].friendly_name = TAIL_RESIDUAL
    count = _get_size(parameters[-1] if is_reusing else _flatten(h_last), 1)
    start, stop = (ops.negative(count), [2**62]) if has_leading_text else ([0], count)
    before, after = (ops.slice(_flatten(state), start, stop, [1], [1]) for state in (h0, h1))
    parts = [_flatten(output), ops.subtract(after, before)]
    if is_reusing:
        shape = ops.concat([ops.constant(np.array([0, -1])), _get_size(h1, 2)], axis=0)
        replacement = ops.convert(ops.reshape(ops.add(after, parameters[-1]), shape, True), h_last.get_element_type())
        for consumer in h_last.get_target_inputs():
            consumer.replace_source_output(replacement.output(0))
        _remove_prefill_channels(output.get_node())
    else:
        parts.append(ops.subtract(_flatten(h_last), after))
    return ov.Model([ops.concat(parts, axis=1)], parameters).clone()


def _remove_prefill_channels(node: ov.Node) -> None:
    """A network with a prefill appends channels from every block to its output. They are empty in a step."""
    while node.get_type_name() in ("Reshape", "Transpose", "Convert"):
        node = node.input_value(0).get_node()
    if node.get_type_name() == "Concat":
        node.output(0).replace(node.input_value(0))


def _flatten(value: Value) -> Value:
    """Return [batch, elements] in fp32. A large network is traced in half precision."""
    return ops.reshape(ops.convert(value, ov.Type.f32), np.array([0, -1]), special_zero=True)


def _get_size(value: Value, axis: int) -> Value:
    return ops.gather(ops.shape_of(value), np.array([axis]), np.array(0))
