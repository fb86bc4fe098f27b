"""Decodes final states on the device, and downloads the pixels to the host."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sigmaserve.engine.background import BackgroundExecutor
from sigmaserve.engine.memory import MemoryArbiter
from sigmaserve.engine.request import SampleState, to_request_failure
from sigmaserve.protocol import EngineRequest, RequestFailed, SampleFinished
from sigmaserve.runners.base import Batch, Download, is_out_of_memory
from sigmaserve_models.model import tensor_to_pixels


class _Decoded(NamedTuple):
    checks: Download  # [images, 2]: whether an image is finite, and whether the safety checker flags it.
    output: Download  # Pixels or floats, by `output_type`. It completes after `checks`.


class _DecodeCall(NamedTuple):
    samples: Sequence[SampleState]
    states: Tensor
    batch: Batch
    future: Future[_Decoded]


class Decoder:
    def __init__(self, memory: MemoryArbiter) -> None:
        self.executor = BackgroundExecutor("decode", memory)
        self.pending: list[_DecodeCall] = []

    def submit(self, samples: Sequence[SampleState], states: Tensor, batch: Batch, chunk_size: int) -> None:
        """Start decoding `states`, [len(samples), *shape]. The samples share `output_type` and `noise_scale`."""
        request, has_vae = samples[0].request, batch.model.has_auxiliary_networks
        size = 1 if has_vae else chunk_size
        for start in range(0, len(samples), size):
            chunk, inline = states[start : start + size], not has_vae or request.output_type == "noise"
            future = self.executor.submit(
                partial(_decode, batch, chunk, request), batch.device, samples[start].request.tenant, inline=inline
            )
            self.pending.append(_DecodeCall(samples[start : start + size], chunk, batch, future))

    def autotune(self, batch: Batch) -> None:
        """Benchmark the VAE's kernels at the shape of `batch`, on the decoder's thread: cuDNN caches them by thread."""

        def decode_example() -> None:
            with batch.device.autotune():
                batch.model.decode(batch.device.upload(batch.make_example_inputs(1)["x"]))

        if batch.device.supports_graphs and batch.model.has_auxiliary_networks:
            self.executor.submit(decode_example, batch.device, "", inline=False).result()

    def abort_request(self, request_id: str) -> None:
        for call in self.pending:
            if all(sample.request.id == request_id for sample in call.samples):
                call.future.cancel()
        self.pending = [call for call in self.pending if not call.future.cancelled()]

    def wait_for_download(self) -> bool:
        """Wait for the oldest download. Return False if none is in progress."""
        for call in self.pending:
            if call.future.done() and not call.future.exception():
                call.future.result().output.wait()
                return True
        return False

    def collect(self) -> list[SampleFinished | RequestFailed]:
        """Return the events of all completed calls, without blocking."""
        events: list[SampleFinished | RequestFailed] = []
        calls, self.pending = self.pending, []
        for call in calls:
            is_done = call.future.done()
            if is_done and (error := call.future.exception()):
                events += self._retry_or_fail(call, error)
            elif is_done and call.future.result().output.is_done():
                events += _make_events(call.samples, call.future.result())
            else:
                self.pending.append(call)
        return events

    def _retry_or_fail(self, call: _DecodeCall, error: BaseException) -> list[RequestFailed]:
        if len(call.samples) == 1 or not is_out_of_memory(error):
            return [to_request_failure(error, call.samples[0].request)]
        self.submit(call.samples, call.states, call.batch, len(call.samples) // 2)
        return []


def _decode(batch: Batch, states: Tensor, request: EngineRequest) -> _Decoded:
    model, device = batch.model, batch.device
    device.set_current()
    if request.output_type == "noise":
        values = output = states / request.noise_scale
        is_flagged = states.new_zeros(len(states), dtype=torch.bool)
    else:
        values = model.decode(states)
        is_flagged = model.check_safety(values)
        output = values.float() if request.output_type == "array" else tensor_to_pixels(values)
    checks = torch.stack([values.isfinite().flatten(1).all(1), is_flagged], dim=1)
    return _Decoded(device.download(checks), device.download(output))


def _make_events(samples: Sequence[SampleState], decoded: _Decoded) -> Iterator[SampleFinished | RequestFailed]:
    now = time.monotonic()
    results = zip(samples, decoded.checks.tensor.tolist(), decoded.output.tensor.numpy().copy(), strict=True)
    for sample, (is_finite, is_flagged), output in results:
        request = sample.request
        if is_finite:
            array = None if is_flagged else output
            pixels, array = (array, None) if request.output_type == "image" else (None, array)
            trajectory = torch.stack(sample.trajectory).numpy() if sample.trajectory else None
            yield SampleFinished(request.id, sample.index, pixels, now - sample.start_time, array, trajectory)
        else:
            hint = "Change the sampling parameters, or serve with --precision fp32."
            message = f"seed={request.seed + sample.index} produced NaN or infinity. {hint}"
            yield RequestFailed(request.id, "not_finite", message)
