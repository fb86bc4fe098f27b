"""Any torch module with tensor arguments as an OpenVINO graph, and the compilations of that graph."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import openvino as ov
import torch
from torch import Tensor

from sigmaserve.config import Precision
from sigmaserve.runners.openvino.compiled import CompiledNetwork
from sigmaserve.runners.openvino.conversion import compile_graph, get_core, get_input_names, get_workaround_config
from sigmaserve.runners.openvino.passes.precision import keep_angles_in_fp32
from sigmaserve.runners.openvino.passes.rewrite import WinogradRewriter
from sigmaserve.runners.openvino.passes.rotary import replace_pair_rotations
from sigmaserve.runners.openvino.passes.transformer import pad_attention_values, split_gated_projections
from sigmaserve_models.model import NetworkInputs

ELEMENT_TYPES: dict[Precision, str] = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}

GraphPass = Callable[[ov.Model], None]


class CompileOptions(NamedTuple):
    precision: Precision
    thread_count: int | None  # None uses all cores.

    @property
    def max_stream_count(self) -> int:
        return 1 if (self.thread_count or get_available_threads()) % 2 else 2

    @property
    def supports_winograd(self) -> bool:
        """False on Arm, where OpenVINO has its own Winograd, and for bf16 on AMX, where direct matmuls are faster."""
        capabilities = torch.cpu.get_capabilities()
        if capabilities["architecture"] != "x86_64":
            return False
        return self.precision == "fp32" or (self.precision == "bf16" and not capabilities["amx_bf16"])


def get_native_precisions() -> list[Precision]:
    capabilities = get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [precision for precision in ELEMENT_TYPES if precision.upper() in capabilities]


def get_available_threads() -> int:
    return int(get_core().get_property("CPU", "RANGE_FOR_STREAMS")[1])


class OpenVinoModule:
    """Calls a graph from `load_graph` like its torch module. Only one thread may call it at a time.

    Static and dynamic compilations round differently, so the choice between them depends on the input shapes alone.

    Args:
        native_inputs: Calls that match these shapes, in the inputs that both have, use a static compilation. All other
            calls share a slower one with dynamic shapes. Each compilation holds a copy of the weights.
        rewriter: Applied to each static compilation.
        dynamic_pass: Applied once, to a clone of the graph that the static and the dynamic compilations share.
    """

    def __init__(
        self,
        graph: ov.Model,
        options: CompileOptions,
        native_inputs: NetworkInputs | None = None,
        rewriter: WinogradRewriter | None = None,
        dynamic_pass: GraphPass | None = None,
    ) -> None:
        keep_angles_in_fp32(graph)
        self.graph, self.rewriter, self._dynamic_pass = graph, rewriter, dynamic_pass
        self._native_shapes = {name: tensor.shape for name, tensor in (native_inputs or {}).items()}
        self._native_network: CompiledNetwork | None = None
        self._config = {
            "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[options.precision],  # The default varies by CPU.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "ENABLE_CPU_PINNING": False,
            **({"INFERENCE_NUM_THREADS": options.thread_count} if options.thread_count else {}),
        }
        self._config |= get_workaround_config(graph, self._config)  # A rewrite may hide the pattern.

    def __call__(self, **inputs: Tensor) -> Tensor:
        """Compile on the first call with such shapes."""
        return self.get_network(inputs)(inputs)

    def get_network(self, inputs: NetworkInputs) -> CompiledNetwork:
        names = self._native_shapes.keys() & inputs.keys()
        if not names or any(inputs[name].shape != self._native_shapes[name] for name in names):
            return self.dynamic_network
        self._native_network = self._native_network or self.compile_static(inputs)
        return self._native_network

    @cached_property
    def dynamic_network(self) -> CompiledNetwork:
        compiled = self.compile_graph(self._optimized_graph.clone())
        return CompiledNetwork(compiled, get_input_names(self.graph), stream_count=1)

    def compile_static(
        self, inputs: NetworkInputs, stream_count: int = 1, graph_pass: GraphPass | None = None
    ) -> CompiledNetwork:
        """Compile the shapes of `inputs`, with their rows split evenly among `stream_count` streams."""
        shard = {name: tensor.chunk(stream_count)[0] for name, tensor in inputs.items()}
        graph = reshape_graph(self._optimized_graph, shard)
        if graph_pass:
            graph_pass(graph)
        if self.rewriter:
            self.rewriter.rewrite(graph)
        return CompiledNetwork(self.compile_graph(graph, stream_count), get_input_names(graph), stream_count)

    def compile_graph(self, graph: ov.Model, stream_count: int = 1) -> ov.CompiledModel:
        """Compile a clone of `self.graph`, which this modifies."""
        split_gated_projections(graph)  # Last, because the LoRA passes find a layer by the name of its weight.
        return compile_graph(graph, self._config | {"NUM_STREAMS": stream_count})

    @cached_property
    def _optimized_graph(self) -> ov.Model:
        graph = self.graph.clone()  # The LoRA passes need the original layers.
        replace_pair_rotations(graph)
        pad_attention_values(graph)
        if self._dynamic_pass:
            self._dynamic_pass(graph)
        return graph


def reshape_graph(graph: ov.Model, inputs: NetworkInputs) -> ov.Model:
    """Return a clone of `graph` with the static shapes of `inputs`."""
    clone = graph.clone()
    clone.reshape({index: list(inputs[name].shape) for index, name in enumerate(get_input_names(graph))})
    return clone
