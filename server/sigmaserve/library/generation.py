"""One call of `Studio.generate`."""

import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sigmaserve.config import Limits
from sigmaserve.errors import FieldError, FlaggedError
from sigmaserve.protocol import ServedModel
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.request_handle import RequestHandle
from sigmaserve.service.service import Service
from sigmaserve_models.utils.images import MODES

Output = Literal["pil", "array"]
Array = NDArray[np.float32]


class Trajectory(NamedTuple):
    """The input and the output of each evaluation of D(x, σ). A latent model's are latents."""

    sigmas: NDArray[np.float64]  # [evaluations]
    states: Array  # x = x0 + σ·ε: [n, evaluations, channels, height, width]
    denoised: Array  # After guidance and clipping, with the same shape.


@dataclass
class Generation:
    requests: list[GenerateRequest]  # They differ only in their noise and seed.
    output: Output
    has_trajectory: bool
    has_progress: bool
    _handles: list[RequestHandle] = field(default_factory=list)
    _reported_count: int = -1

    async def run(self, service: Service) -> tuple[list[Image.Image] | Array, Trajectory | None]:
        async with contextlib.AsyncExitStack() as stack:
            submit = (service.submit(request, processor=self._process_request) for request in self.requests)
            self._handles = [await stack.enter_async_context(handle) for handle in submit]
            outputs = await (self._collect_arrays() if self.output == "array" else self._collect_images())
            return outputs, await self._collect_trajectory() if self.has_trajectory else None

    def report_progress(self, callback: Callable[[int, int], object]) -> None:
        """Call `callback` if more evaluations have finished. Any thread may call this."""
        counts = [handle.count_evaluations() for handle in self._handles]
        # An image that finishes meanwhile may count twice, so `min` limits each count to its total.
        if counts and (finished_count := sum(map(min, counts))) > self._reported_count:
            self._reported_count = finished_count
            callback(finished_count, sum(total for _, total in counts))

    def _process_request(
        self, request: GenerateRequest, models: Mapping[str, ServedModel], limits: Limits, request_id: str
    ) -> ProcessedRequest:
        processed = process_request(request, models, limits, request_id)
        if self.output == "pil" and (channels := processed.served_model.info.channels) not in MODES:
            raise FieldError("output", f'An image cannot have {channels} channels. Use output="array".')
        if not processed.engine_request.table.steps and (self.output == "array" or self.has_trajectory):
            raise FieldError("strength", "strength=0 evaluates nothing, so it has no array or trajectory.", "conflict")
        engine_request = replace(
            processed.engine_request,
            output_type="array" if self.output == "array" else "image",
            has_trajectory=self.has_trajectory,
            previews=self.has_progress,
        )
        return replace(processed, engine_request=engine_request)

    async def _collect_images(self) -> list[Image.Image]:
        images = [image for handle in self._handles for image in await handle.get_images()]
        if flagged_seeds := [seed for seed, data in images if data is None]:
            raise FlaggedError(flagged_seeds[0])
        return [Image.open(io.BytesIO(data)) for _, data in images if data]

    async def _collect_arrays(self) -> Array:
        arrays = []
        for handle in self._handles:
            for sample in await handle.get_samples():
                if sample.array is None:
                    raise FlaggedError(handle.processed.engine_request.seed + sample.index)
                arrays.append(sample.array)
        return np.stack(arrays)

    async def _collect_trajectory(self) -> Trajectory:
        rows = np.array([sample.trajectory for handle in self._handles for sample in await handle.get_samples()])
        sigmas = np.array([step.sigma for step in self._handles[0].processed.engine_request.table.steps])
        return Trajectory(sigmas, rows[:, :-1, 0], rows[:, 1:, 1])
