"""Per-request LoRAs in the OpenVINO runner. Rows without one keep the plain graph, and so their pixels.

A small network has a second graph for the common case, low ranks on linear layers, which batches like the plain one.
Every other adapter runs in the general graph, one row for each call. The choice depends only on the adapter, so an
image does not depend on its batch.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import openvino as ov
import torch
from torch import Tensor

from sigmaserve.runners.base import Batch, split_inputs
from sigmaserve.runners.lora import Adapter, LoraLoader, get_packed_rank, join_networks
from sigmaserve.runners.openvino.conversion import cast_input
from sigmaserve.runners.openvino.passes import lora as passes
from sigmaserve.runners.openvino.passes.graph import get_weight, read_constant
from sigmaserve.runners.openvino.passes.lora import PACKED_INPUT, PACKED_RANK
from sigmaserve_models.loader.lora.file import LoraFile
from sigmaserve_models.loader.lora.names import LayerId
from sigmaserve_models.model import Model, NetworkInputs
from sigmaserve_models.modules.lora_delta import Dense, LayerDelta
from sigmaserve_models.sampling.step import Network


@dataclass(eq=False)
class PackedAdapter(Adapter):
    factors: Tensor  # One row of the packed graph's input.


@dataclass(eq=False)
class GeneralAdapter(Adapter):
    tensors: list[ov.Tensor]  # The inputs that `add_general_branches` adds.


class OpenVinoLoraLoader(LoraLoader):
    def __init__(self, model: Model, graph: ov.Model, *, has_packed_graph: bool) -> None:
        super().__init__(model, torch.device("cpu"))
        self._weights = {name: get_weight(nodes[0]) for name, nodes in passes.find_layers(graph).items()}
        self._has_folded_weights = passes.has_folded_weights(graph)
        self.shapes = {name: tuple(self._weights[name].shape) for name in self.denoiser_layers if name in self._weights}
        self.packed_shapes = {
            name: shape for name, shape in self.shapes.items() if has_packed_graph and len(shape) == 2
        }

    def add_example_factors(self, inputs: NetworkInputs) -> NetworkInputs:
        """Return `inputs` for the packed graph, with a random adapter in each row."""
        element_count = PACKED_RANK * sum(map(sum, self.packed_shapes.values()))
        factors = torch.randn(len(inputs["x"]), element_count, generator=torch.Generator().manual_seed(0))
        return inputs | {PACKED_INPUT: 0.02 * factors}

    def _create_adapter(self, deltas: dict[str, LayerDelta]) -> Adapter:
        deltas = {name: delta for name, delta in deltas.items() if name in self.shapes}  # The others have no effect.
        is_packable = (name in self.packed_shapes and get_packed_rank(deltas[name]) <= PACKED_RANK for name in deltas)
        if self.packed_shapes and all(is_packable):
            return self._create_packed_adapter(deltas)
        return self.create_general_adapter(deltas)

    def create_general_adapter(self, deltas: dict[str, LayerDelta]) -> GeneralAdapter:
        """A layer with no delta gets zeros of rank 1."""
        vectors, factors = [], []
        for name, shape in self.shapes.items():
            delta = self._separate_gains(name, deltas.get(name, LayerDelta(shape)))
            for vector, size, neutral_value in (
                (delta.input_gain, shape[1], 1),
                (delta.output_gain, shape[0], 1),
                (delta.bias, shape[0], 0),
            ):
                vectors.append(np.full(size, neutral_value, np.float32) + (0 if vector is None else vector.numpy()))
            down, up = delta.to_factors() or (torch.zeros(1, *shape[1:]), torch.zeros(shape[0], 1))
            factors += [down.movedim(1, -1).reshape(-1, shape[1]).numpy(), up.T.numpy()]
        arrays = [np.ascontiguousarray(array[None]) for array in (np.concatenate(vectors), *factors)]
        tensors = [ov.Tensor(array, shared_memory=True) for array in arrays]
        return GeneralAdapter(sum(array.nbytes for array in arrays), False, 0.0, tensors)

    def _create_packed_adapter(self, deltas: dict[str, LayerDelta]) -> PackedAdapter:
        packed, offset = torch.zeros(PACKED_RANK * sum(map(sum, self.packed_shapes.values()))), 0
        for name, (rows, columns) in self.packed_shapes.items():
            if factors := name in deltas and deltas[name].to_factors():
                down, up = factors
                packed[offset:][: down.numel()] = down.flatten()
                packed[offset + PACKED_RANK * columns :][: up.numel()] = up.T.flatten()
            offset += PACKED_RANK * (rows + columns)
        return PackedAdapter(packed.nbytes, True, 0.0, packed)

    def _separate_gains(self, name: str, delta: LayerDelta) -> LayerDelta:
        """The graph multiplies the two gains, but deltas add. With both, the input gain becomes a dense term."""
        if delta.input_gain is None or delta.output_gain is None:
            return delta
        weight = self._read_weight(LayerId(self._denoiser_name, name))
        term = Dense((weight.movedim(1, -1) * delta.input_gain).movedim(-1, 1).flatten(1))
        return delta._replace(terms=(*delta.terms, term), input_gain=None)

    def _supports_layer(self, layer_id: LayerId) -> bool:
        is_missing = layer_id.component == self._denoiser_name and layer_id.name not in self.shapes
        return super()._supports_layer(layer_id) and not (is_missing and self._has_folded_weights)

    def _count_elements(self, lora: LoraFile, layer_id: LayerId) -> int:
        if layer_id.component != self._denoiser_name:
            return super()._count_elements(lora, layer_id)
        rows, *column_sizes = self._index.layers[layer_id].weight_shape
        return lora.get_rank(layer_id) * (rows + math.prod(column_sizes))

    def _read_weight(self, layer_id: LayerId) -> Tensor:
        """The denoiser's torch weights are freed, so read the graph's. A layer with no effect gets any weight."""
        if layer_id.component != self._denoiser_name:
            return super()._read_weight(layer_id)
        if layer_id.name not in self._weights:
            return torch.ones(self._index.layers[layer_id].weight_shape)
        return read_constant(self._weights[layer_id.name])


class GeneralNetwork:
    """The compiled general graph. Its streams run one row each, and read that row's adapter in place."""

    def __init__(self, model: ov.CompiledModel, input_names: Sequence[str], stream_count: int) -> None:
        self._input_names = input_names  # Of the network itself.
        self._requests = [model.create_infer_request() for _ in range(stream_count)]

    def __call__(self, adapters: Sequence[GeneralAdapter], x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        rows = zip(split_inputs({"x": x, "c_noise": c_noise, **condition}, 1), adapters, strict=True)
        outputs = []
        while calls := list(zip(self._requests, rows, strict=False)):
            for request, (inputs, adapter) in calls:
                tensors = [ov.Tensor(cast_input(inputs[name]).numpy()) for name in self._input_names]
                request.set_input_tensors(dict(enumerate(tensors + adapter.tensors)))
                request.start_async()
            for request, _ in calls:
                request.wait()
                outputs.append(torch.tensor(request.get_output_tensor().data))
        return torch.cat(outputs)


@dataclass
class OpenVinoLoraSteps:
    batch: Batch
    plain_network: Network
    # Returns this shape's packed network for True, and its `GeneralNetwork` for False. It compiles each only once.
    get_network: Callable[[bool], Future[Any]]

    def prepare(self, adapter: Adapter) -> Future[Any]:
        return self.get_network(adapter.is_packed)

    def run(self, step_inputs: Tensor, adapters: Sequence[Adapter | None]) -> None:
        segments = (list(rows) for _, rows in groupby(adapters, type))
        self.batch.run_eagerly(join_networks((self._bind(rows), len(rows)) for rows in segments), step_inputs)

    def _bind(self, adapters: list[Any]) -> Network:
        if adapters[0] is None:
            return self.plain_network
        network = self.prepare(adapters[0]).result()
        if adapters[0].is_packed:
            return partial(network, **{PACKED_INPUT: torch.stack([adapter.factors for adapter in adapters])})
        return partial(network, adapters)
