"""The lifecycle of one request: acquire its resources, process its inputs, queue it, and encode its outputs."""

import asyncio
import contextlib
import itertools
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from sigmaserve.errors import ApiError, DeadlineExceededError, ModelChangedError, OverloadedError
from sigmaserve.executor.base import Executor
from sigmaserve.executor.request_state import RequestState
from sigmaserve.protocol import SampleFinished, SampleProgress
from sigmaserve.service.admission import AdmissionController, Reservation
from sigmaserve.service.inputs.editing import SourceImage, read_size
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import GenerateRequest, ImageData
from sigmaserve.service.memory import (
    estimate_decode_bytes,
    estimate_edit_bytes,
    estimate_field_bytes,
    estimate_processed_bytes,
)
from sigmaserve.service.outputs.encoding import encode_output
from sigmaserve.tenant import Tenant
from sigmaserve_models.info import Noise

Result = TypeVar("Result")
# Waits for something that a request needs, such as its model or LoRAs, and registers its release in `handle.resources`.
# It returns the request to process. An abort cancels it.
Acquirer = Callable[["RequestHandle", GenerateRequest], Awaitable[GenerateRequest]]
Process = Callable[[GenerateRequest], ProcessedRequest]

_MAX_INLINE_PIXELS = 2**12  # Encoding this many pixels takes less time than a handoff to a thread.
_MAX_INLINE_STEPS = 100  # The time to build a sampler table grows with its steps.
_MAX_PIXELS_PER_CALL = 2**17  # More are encoded in several calls, between which other requests get the threads.
_CPU_COUNT = min(os.cpu_count() or 1, 16)  # The default thread pool is larger, so other requests find a free thread.
_LARGE_IMAGE_PIXELS = 2**21
_LARGE_FILE_BYTES = 2**23
# A request must leave as much memory free as it takes, up to this fraction of the budget. So smaller ones still fit.
_MAX_HEADROOM_FRACTION = 1 / 8


class EncodedImage(NamedTuple):
    seed: int
    data: bytes | None  # An image file, or None if the safety checker flagged the image.


class RequestHandle(Reservation):
    """A submitted request. It runs whether or not a caller awaits it, and holds its resources until `close`.

    `async with handle` waits until the request is processed and queued, and closes the handle on exit.
    With `dry_run`, the request is only processed.
    """

    processed: ProcessedRequest  # Set once the request is processed.

    def __init__(self, admission: AdmissionController, executor: Executor, tenant: Tenant, *, dry_run: bool) -> None:
        super().__init__(admission, tenant, admission.thread_pools.default)
        self.resources = contextlib.ExitStack()  # Closed once the request has ended in the workers, or on release.
        self._executor = executor
        self._dry_run = dry_run
        self._field_bytes = self._reserved_bytes = 0
        self._processing: asyncio.Task[None] | None = None
        self._state: RequestState | None = None
        admission.reservations.add(self)

    async def __aenter__(self) -> Self:
        try:
            await self.wait_until_processed()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def start(
        self,
        request: GenerateRequest,
        process: Process,
        body_bytes: int,
        started_at: float,
        acquirers: Sequence[Acquirer] = (),
    ) -> None:
        """Start the deadline, await each of `acquirers`, call `process` and queue its result. For `Service` only."""
        self._field_bytes = estimate_field_bytes(request, body_bytes)
        self._reserve_memory(0)
        if (timeout := request.timeout) and not self._dry_run:
            delay = started_at + timeout - time.monotonic()
            timer = asyncio.get_running_loop().call_later(delay, lambda: self.abort(DeadlineExceededError(timeout)))
            self._aborted.add_done_callback(lambda _: timer.cancel())
        if acquirers or _needs_thread(request):
            self._processing = asyncio.create_task(self._prepare(request, process, acquirers, body_bytes > 0))
        else:
            self._enqueue(process(request))

    def abort(self, error: Exception | None = None) -> None:
        super().abort(error)
        if self._processing:
            self._processing.cancel()
        if self._state:
            self._executor.abort(self._state)

    def close(self) -> None:
        super().close()
        self._processing = None  # The traceback of its cancellation refers to this handle.
        if self._state:
            self._state.error = None  # Its traceback refers to this handle.

    @property
    def timings(self) -> dict[str, float]:
        queue, compute = (self._state.queue_seconds, self._state.compute_seconds) if self._state else (0.0, 0.0)
        return {"queue_ms": round(queue * 1e3, 1), "compute_ms": round(compute * 1e3, 1)}

    def get_summary(self) -> dict[str, Any]:
        """Return the response fields other than the outputs."""
        request = self.processed.engine_request
        return {"id": request.id, "model": request.model, **self.processed.describe(), "timings": self.timings}

    async def wait_until_processed(self) -> None:
        """Raise the error that rejected the request, if any."""
        if self._processing and not self._processing.done():
            await asyncio.wait([self._processing])
        self._raise_if_aborted()

    async def get_images(self) -> list[EncodedImage]:
        """Wait for all images, and encode them in seed order."""
        state = await self._wait_until_finished()
        n, images_per_call = state.request.n, max(1, _MAX_PIXELS_PER_CALL // math.prod(self.processed.output_size))
        batches = [range(n)[start : start + images_per_call] for start in range(0, n, images_per_call)]
        if len(batches) == 1:
            return await self._encode_samples(state, batches[0])
        # The codecs release the GIL. An edit's thread pool has too few threads to give one request several.
        thread_count = 1 if self.processed.source_image else _CPU_COUNT
        images: list[EncodedImage] = []
        for start in range(0, len(batches), thread_count):
            calls = (self._encode_samples(state, indices) for indices in batches[start : start + thread_count])
            images += itertools.chain(*await asyncio.gather(*calls))
        return images

    def count_evaluations(self) -> tuple[int, int]:
        """Return the finished and the total evaluations. Running images count only if the request has previews."""
        if not (state := self._state):
            return 0, 0
        step_count, running = len(state.request.table.steps), list(state.progress.values())
        return len(state.samples) * step_count + sum(each.evaluations for each in running), state.request.n * step_count

    async def get_samples(self) -> list[SampleFinished]:
        """Wait for all images, and return them in seed order as the workers sent them."""
        state = await self._wait_until_finished()
        return [state.samples[index] for index in range(state.request.n)]

    async def get_noise(self) -> Noise:
        """Wait for the result of an inversion."""
        noise = (await self.get_samples())[0].array
        assert noise is not None
        return noise

    async def stream_outputs(self) -> AsyncIterator[EncodedImage | SampleProgress]:
        """Yield every image as it finishes. A slow consumer gets only the latest progress of each image."""
        state, yielded_count = await self._wait_until_queued(), 0
        while True:
            self._raise_if_aborted()
            state.changed.clear()
            if yielded_count < len(state.samples):
                yield await self.run_encoder(partial(self._encode_sample, state, [*state.samples][yielded_count]))
                yielded_count += 1
            elif state.ended.is_set():
                await self._wait_until_finished()
                return
            elif state.progress:
                yield state.progress.pop(next(iter(state.progress)))
            else:
                await state.changed.wait()

    async def run_encoder(self, function: Callable[[], Result], image_count: int = 1) -> Result:
        """Call `function`, which encodes `image_count` outputs, in a thread unless they are small."""
        size = self.processed.engine_request.image_inputs
        if image_count * size.width * size.height <= _MAX_INLINE_PIXELS and not self.processed.source_image:
            return function()
        return await self.run_in_thread(function)

    async def _prepare(
        self, request: GenerateRequest, process: Process, acquirers: Sequence[Acquirer], is_upload: bool
    ) -> None:
        try:
            for acquire in acquirers:
                request = await acquire(self, request)
            if _needs_thread(request):
                await self._process_in_thread(request, process, is_upload)
            else:
                self._enqueue(process(request))
        except Exception as error:
            self.abort(error)

    async def _process_in_thread(self, request: GenerateRequest, process: Process, is_upload: bool) -> None:
        pools = self._admission.thread_pools
        if request.has_images:
            self._thread_pool = pools.image
            # The headers alone decide on admission, so a rejected request decodes nothing.
            source_count, other_count = await self.run_in_thread(partial(_read_pixel_counts, request))
            self._reserve_memory(estimate_edit_bytes(source_count, request.n or 1) + estimate_decode_bytes(other_count))
            pixel_count = source_count + other_count
            # A caller in this process has no other client to protect, and may pass a PIL image.
            if is_upload and (pixel_count > _LARGE_IMAGE_PIXELS or request.upload_bytes > _LARGE_FILE_BYTES):
                self._thread_pool = pools.large_image
        self._enqueue(await self.run_in_thread(partial(process, request)))
        if isinstance(self.processed.source_image, SourceImage):  # It is decoded, and at the output size.
            self._thread_pool = pools.image
        elif self.processed.source_image is None:
            self._thread_pool = pools.default

    def _enqueue(self, processed: ProcessedRequest) -> None:
        self.processed = processed
        if self._dry_run:
            return
        model_name = processed.engine_request.model
        if processed.served_model is not self._executor.models.get(model_name):  # Reloaded in the meantime.
            raise ModelChangedError(model_name)
        self._reserve_memory(estimate_processed_bytes(processed))
        self._state = self._executor.submit(processed.engine_request, self.tenant)
        self._state.on_ended = self.resources.close  # A slow client must not keep its model loaded.

    def _reserve_memory(self, byte_count: int) -> None:
        """Set the reservation to the request's fields plus `byte_count`, or raise `OverloadedError`."""
        budget_mb = self._admission.limits.max_memory_mb
        budget = budget_mb * 2**20
        max_headroom = int(budget * _MAX_HEADROOM_FRACTION)
        needed = self._field_bytes + byte_count
        # The cap lets an idle server accept a request that exceeds the budget, which could otherwise never run.
        added = min(needed, budget - max_headroom) - self._reserved_bytes
        usage = self._admission.request_bytes
        # This request counts once in the load, like the amount that it adds.
        load = usage.get_load(self.tenant) - self.tenant.has_peers * self._reserved_bytes
        if added > 0 and load + added + min(added, max_headroom) > budget:
            held = "this tenant's share" if self.tenant.has_peers else f"{usage.total / 2**20:.0f} MB"
            reason = f"open requests hold {held} of max_memory_mb={budget_mb}"
            raise OverloadedError("uploads_full", f"The request needs {needed / 2**20:.1f} MB, but {reason}.", 1)
        self._reserved_bytes += added
        usage.add(self.tenant, added)

    def _release_resources(self) -> None:
        self._admission.request_bytes.add(self.tenant, -self._reserved_bytes)
        self._reserved_bytes = 0
        self.resources.close()

    async def _wait_until_queued(self) -> RequestState:
        await self.wait_until_processed()
        assert self._state
        return self._state

    async def _wait_until_finished(self) -> RequestState:
        state = await self._wait_until_queued()
        await state.ended.wait()
        self._raise_if_aborted()
        if state.error:
            raise state.error
        return state

    async def _encode_samples(self, state: RequestState, indices: range) -> list[EncodedImage]:
        return await self.run_encoder(lambda: [self._encode_sample(state, index) for index in indices], len(indices))

    def _encode_sample(self, state: RequestState, index: int) -> EncodedImage:
        data = encode_output(self.processed, index, state.samples[index].pixels)
        return EncodedImage(state.request.seed + index, data)


def _read_pixel_counts(request: GenerateRequest) -> tuple[int, int]:
    """Return the pixel count of the larger of the source image and its mask, and the total of the other images."""
    source_count = max(map(_read_pixel_count, (request.image, request.mask)))
    return source_count, sum(map(_read_pixel_count, request.condition_images))


def _read_pixel_count(data: ImageData | None) -> int:
    with contextlib.suppress(ApiError):  # The processor reports an unreadable file, after the other fields.
        return 0 if data is None else math.prod(read_size("image", data))
    return 0


def _needs_thread(request: GenerateRequest) -> bool:
    """Return whether the processing time grows with the request, so that it could block the event loop."""
    step_count = max(request.steps or 0, len(request.sigmas or ()))
    return bool(request.upload_bytes or request.prompt or request.negative_prompt or step_count > _MAX_INLINE_STEPS)
