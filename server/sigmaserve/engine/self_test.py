"""Serves a tiny model with a backend's optimizations, and compares its images with those of plain torch."""

import contextlib
import logging
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import NamedTuple

import numpy as np
import torch

from sigmaserve.engine.engine import Engine
from sigmaserve.protocol import EngineRequest, RequestFailed, ServedModel
from sigmaserve.runners.factory import Backend
from sigmaserve_models.info import Conditioning, ImageInputs, Pixels
from sigmaserve_models.loader.tiny import create_tiny_model
from sigmaserve_models.model import Model, Placement, make_example_inputs, tensor_to_pixels
from sigmaserve_models.sampling.samplers import Sampler
from sigmaserve_models.sampling.step import sample_loop
from sigmaserve_models.utils.errors import SetupError

_SIGMAS = [10.0, 3.0, 1.0, 0.3, 0.0]
_IMAGE_COUNT = 3  # Not a bucket size, so that the batch is padded.
_MAX_RMSE = {"fp32": 0.5, "fp16": 2.0, "bf16": 4.0}  # In 8-bit units.


class SelfTestResult(NamedTuple):
    served: ServedModel
    fallbacks: list[str]  # The log line of each optimization that was dropped.
    rmse: float
    max_rmse: float


def run_self_test(name: str, backend: Backend) -> SelfTestResult:
    """Test the model `name` of `TINY_MODELS`."""
    engine, model = Engine(backend.create_runner), create_tiny_model(name, backend.placement)
    with _record_runner_warnings() as records:
        served = engine.load_model(name, model)
    size, table = ImageInputs(model.info.width, model.info.height), Sampler("euler").build_table(_SIGMAS)
    request = EngineRequest("self-test", name, table, 0, size, (Conditioning(),) * _IMAGE_COUNT)
    actual = _generate_images(engine, request).astype(float)
    rmse = np.sqrt(np.mean((actual - _generate_reference(create_tiny_model(name, Placement()), request)) ** 2))
    return SelfTestResult(served, [record.getMessage() for record in records], float(rmse), _MAX_RMSE[served.precision])


def _generate_images(engine: Engine, request: EngineRequest) -> Pixels:
    engine.add_request(request)
    images = {}
    while engine.has_unfinished_requests:
        for event in engine.step().events:
            if isinstance(event, RequestFailed):
                raise SetupError(event.message)
            images[event.index] = event.pixels
    return np.array([images[index] for index in range(request.n)])


@torch.inference_mode()
def _generate_reference(model: Model, request: EngineRequest) -> Pixels:
    """Sample with no engine and no runner. The example inputs hold the initial noise of the seeds from 0."""
    info, table = model.info, request.table
    condition = model.encode_conditioning(request.conditionings[0], request.image_inputs).conditional
    inputs = make_example_inputs(model, info.get_state_shape(info.width, info.height), condition, request.n)
    x = inputs["x"] * info.preconditioner.get_init_noise_sigma(table.initial_sigma)
    x = sample_loop(model.network, x, table, info.preconditioner, {name: inputs[name] for name in condition})
    return tensor_to_pixels(model.decode(x)).numpy()


@contextlib.contextmanager
def _record_runner_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("sigmaserve.runners"), BufferingHandler(capacity=2**16)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
