"""Per-request ControlNets in the OpenVINO runner. Each is a graph of its own, converted on first use."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import openvino as ov
import torch
from torch import Tensor

from sigmaserve.runners.base import Batch, is_out_of_memory, make_done_future, run_in_chunks
from sigmaserve.runners.controlnet import ControlNetLoader, PrepareFunction
from sigmaserve.runners.openvino.conversion import cast_network, free_weights, get_tracing_size, load_graph
from sigmaserve_models.model import NetworkInputs, make_example_inputs
from sigmaserve_models.modules.controlnet import ControlNet
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.utils.errors import get_first_line

log = logging.getLogger(__name__)


class OpenVinoControlNetLoader(ControlNetLoader):
    def __init__(
        self, native_batch: Batch, cache_dir: Path, create_compiler: Callable[[ov.Model], PrepareFunction]
    ) -> None:
        model = native_batch.model
        super().__init__(model, torch.device("cpu"), next(model.network.parameters()).dtype)
        self._example_condition = native_batch.example_condition
        self._cache_dir = cache_dir
        self._create_compiler = create_compiler

    def _optimize(self, module: ControlNet, sha256: str, byte_count: int) -> PrepareFunction:
        if graph := self._load_graph(module, sha256):
            free_weights(module)
            return self._create_compiler(graph)
        network = partial(run_in_chunks, cast_network(module), 1)
        return lambda make_inputs: make_done_future(network)

    def _load_graph(self, module: ControlNet, sha256: str) -> ov.Model | None:
        """Return None if the ControlNet must run in torch."""
        if has_quantized_layers(module):  # The conversion would expand the weights.
            return None
        config = sorted((key, value) for key, value in module.layers.config.items() if not key.startswith("_"))
        fingerprint = f"{self._model.fingerprint} {sha256} {config}"
        try:
            return load_graph(cast_network(module), partial(self._make_inputs, module), fingerprint, self._cache_dir)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.warning("OpenVINO cannot convert a ControlNet, so it runs in torch: %s", get_first_line(error))
            return None

    def _make_inputs(self, module: ControlNet) -> NetworkInputs:
        model = self._model
        width, height = get_tracing_size(model.info)
        shape = model.info.get_state_shape(width, height)

        def encode_image(image: Tensor) -> Tensor:
            return torch.zeros(shape)

        control = module.encode(torch.zeros(3, height, width), 0 if module.mode_count else None, encode_image)
        condition = module.select_inputs(self._example_condition) | control
        return make_example_inputs(model, shape, condition, batch_size=2)
