"""`step_cache` in the OpenVINO runner: two more graphs, which are derived when the first request needs them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import openvino as ov
import torch
from torch import Tensor

from sigmaserve.runners.openvino.module import OpenVinoModule, reshape_graph
from sigmaserve.runners.openvino.passes.step_cache import build_cached_graph
from sigmaserve_models.loader.placement import get_free_memory
from sigmaserve_models.model import Model, NetworkInputs, Placement
from sigmaserve_models.modules.step_cache import TAIL_RESIDUAL
from sigmaserve_models.sampling.step import Network

# Returns example inputs for a batch size. Their names select the plain graph or the one for packed LoRAs.
InputFactory = Callable[[int], NetworkInputs]
CompileModule = Callable[[OpenVinoModule, InputFactory], Network]


class StepCacheCompiler:
    def __init__(self, model: Model, traced: ov.Model, create_module: Callable[[ov.Model], OpenVinoModule]) -> None:
        self._model = model
        self._traced = traced
        self._create_module = create_module

    def compile_network(
        self, compile_module: CompileModule, plain: OpenVinoModule, make_inputs: InputFactory
    ) -> Network:
        """Return a network that selects its graph by `tail_residual`, as `DenoiserWrapper` selects its path."""
        computing, reusing = self._modules
        inputs = make_inputs(1)
        element_count = (reshape_graph(computing.graph, inputs).output().shape[1] - inputs["x"].numel()) // 2
        compute = compile_module(computing, make_inputs)
        reuse = compile_module(
            reusing, lambda size: make_inputs(size) | {TAIL_RESIDUAL: torch.zeros(size, element_count)}
        )
        prefill = compile_module(plain, make_inputs) if self._model.has_prefill else None

        def run_network(*arguments: Any, **inputs: Tensor) -> Tensor:
            if prefill and TAIL_RESIDUAL not in inputs:
                return prefill(*arguments, **inputs)
            return (reuse if inputs[TAIL_RESIDUAL].numel() else compute)(*arguments, **inputs)

        return run_network

    @cached_property
    def _modules(self) -> list[OpenVinoModule]:
        """Compiling them copies the weights, outside the memory plan. The kernel would kill a worker with no room."""
        weight_bytes = sum(weight.nbytes for weight in self._model.network.parameters())
        if weight_bytes > (free_bytes := get_free_memory(Placement()).host_bytes):
            raise MemoryError(f"step_cache needs {weight_bytes} bytes for a copy of the weights; {free_bytes} are free")
        has_leading_text = bool(self._model.network.has_leading_text)
        return [
            self._create_module(build_cached_graph(self._traced, has_leading_text=has_leading_text, is_reusing=each))
            for each in (False, True)
        ]
