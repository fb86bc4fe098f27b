"""The request lifecycle: admission, the deadline, cancellation, memory accounting and the drain."""

import asyncio
import contextlib
import functools
import gc
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from sigmaserve.config import Limits, ServerConfig
from sigmaserve.errors import (
    ApiError,
    DeadlineExceededError,
    FieldError,
    ModelChangedError,
    OverloadedError,
    UnavailableError,
)
from sigmaserve.executor.base import Executor
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.protocol import BatchProfile, EngineOutput, RequestFailed, SampleFinished, SampleProgress, ServedModel
from sigmaserve.service.cancellation import raise_if_cancelled
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.service import Service
from sigmaserve_models.spec import ModelSpec
from testing.images import image_to_bytes, make_smooth_image
from tests.support.mixture import MixtureModel

MODELS = {"model": ServedModel(MixtureModel(labels=()).info, "torch", "fp32", BatchProfile(2, 2, 0.001))}
PIXELS = np.zeros((8, 8, 3), np.uint8)
IMAGE_FILE = image_to_bytes(make_smooth_image(8, 8))
MEGABYTE = 2**20


class ManualExecutor(Executor):
    """An executor whose one worker produces only the outputs that the test emits."""

    async def run(self, prepare_models):
        self.worker = WorkerState(lambda message: None, MODELS)
        self.dispatcher.workers.append(self.worker)
        self._mark_loaded(("cpu",), prepare_models(MODELS))
        await asyncio.Event().wait()

    def emit_output(self, **fields):
        self._process_output(self.worker, EngineOutput(**fields))

    def finish_assigned_images(self):
        assigned = [(state.request.id, index) for state, indices in self.worker.assigned.items() for index in indices]
        self.emit_output(events=[SampleFinished(request_id, index, PIXELS, 0.0) for request_id, index in assigned])


class BlockingCall:
    """Wraps a function so that it blocks its thread until the `with` block exits."""

    def __init__(self, function=process_request):
        self.function = function
        self.call_count = 0
        self._unblocked = threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._unblocked.set()

    def __call__(self, *arguments):
        self.call_count += 1
        assert self._unblocked.wait(60)
        return self.function(*arguments)


def run_async(test):
    @functools.wraps(test)
    def run_test(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 60))

    return run_test


@contextlib.asynccontextmanager
async def start_service(**limits):
    """Also check that the test leaves no reservation, memory or queued request behind."""
    config = ServerConfig({"model": ModelSpec("model")}, plan_dir=Path("/nonexistent"), limits=Limits(**limits))
    async with Service(config, ManualExecutor).start() as service:
        yield service
        await wait_until(lambda: not service.admission.reservations)
        assert (service.admission.upload_bytes.total, service.admission.request_bytes.total) == (0, 0)
        assert not service.executor.dispatcher.requests


async def wait_until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


async def start_drain(service):
    task = asyncio.create_task(service.drain())
    await wait_until(lambda: service.admission.is_draining)
    return task


async def assert_pending(task):
    for _ in range(10):
        await asyncio.sleep(0)
    assert not task.done()


@run_async
async def test_plain_request_uses_no_thread_and_runs_without_a_waiter():
    threads_before = set(threading.enumerate())
    async with start_service() as service:
        handle = service.submit(GenerateRequest(n=2, seed=5))
        service.executor.finish_assigned_images()
        async with handle:
            assert [image.seed for image in await handle.get_images()] == [5, 6]
        assert set(threading.enumerate()) <= threads_before


@run_async
async def test_cancelling_a_waiter_does_not_cancel_the_request():
    async with start_service() as service, service.submit(GenerateRequest()) as handle:
        waiter = asyncio.create_task(handle.get_images())
        await assert_pending(waiter)
        waiter.cancel()
        service.executor.finish_assigned_images()
        assert len(await handle.get_images()) == 1


@run_async
async def test_close_frees_the_worker_and_wakes_waiters():
    async with start_service() as service:
        handle = service.submit(GenerateRequest(n=9))
        waiter = asyncio.create_task(handle.get_images())
        await assert_pending(waiter)
        assert service.executor.worker.assigned
        handle.close()
        handle.close()
        assert not service.executor.worker.assigned
        with pytest.raises(ApiError, match="cancelled"):
            await waiter


@pytest.mark.parametrize("fields", [{"n": 65}, {"image": b"not an image"}], ids=["inline", "in thread"])
@run_async
async def test_invalid_request_releases_its_reservation(fields):
    async with start_service() as service:
        with pytest.raises(FieldError) as rejection:
            async with service.submit(GenerateRequest(**fields)):
                pass
        assert rejection.value.param in fields
        with pytest.raises(FieldError):
            await service.resolve(GenerateRequest(**fields))


@run_async
async def test_zero_strength_needs_no_worker_even_if_the_queue_is_full():
    async with start_service(max_queue=0) as service, service.submit(GenerateRequest(n=2)):
        async with service.submit(GenerateRequest(image=IMAGE_FILE, strength=0, n=2)) as handle:
            assert [bool(image.data) for image in await handle.get_images()] == [True, True]
        assert len(service.executor.dispatcher.requests) == 1


@run_async
async def test_full_queue_rejects_before_decoding():
    async with start_service(max_queue=0) as service, service.submit(GenerateRequest(n=2)):
        with BlockingCall() as processor, pytest.raises(OverloadedError, match="max_queue=0"):
            service.submit(GenerateRequest(image=IMAGE_FILE), processor=processor)
        assert processor.call_count == 0


@run_async
async def test_deadline_covers_decoding():
    async with start_service() as service:
        with BlockingCall() as processor:
            handle = service.submit(GenerateRequest(image=IMAGE_FILE, timeout=0.01), processor=processor)
            with pytest.raises(DeadlineExceededError, match=r"timeout=0\.01 s"):
                async with handle:
                    pass


@run_async
async def test_deadline_covers_the_queue_and_encoding():
    async with start_service() as service:
        async with service.submit(GenerateRequest(timeout=0.01)) as handle:
            with pytest.raises(DeadlineExceededError):
                await handle.get_images()
            assert not service.executor.worker.assigned
        async with service.submit(GenerateRequest(timeout=0.01)) as handle:
            service.executor.finish_assigned_images()
            with BlockingCall(bytes) as encode, pytest.raises(DeadlineExceededError):
                await handle.run_in_thread(encode)


@run_async
async def test_abort_cancels_pending_decoding_and_counts_running_decoding():
    async with start_service() as service:
        with BlockingCall() as processor:
            handles = [service.submit(GenerateRequest(image=IMAGE_FILE), processor=processor) for _ in range(3)]
            await wait_until(lambda: processor.call_count == 2)  # Both image threads are busy.
            for handle in handles:
                handle.abort(ConnectionResetError())
                with pytest.raises(ConnectionResetError):
                    async with handle:
                        pass
            await wait_until(lambda: len(service.admission.reservations) == 2)
            assert service.admission.request_bytes.total == 2 * (len(IMAGE_FILE) + 8 * 8 * 8)
    assert processor.call_count == 2


@run_async
async def test_memory_budget_is_held_until_close_and_rejects_before_decoding():
    request = GenerateRequest(image=image_to_bytes(make_smooth_image(256, 256)))  # 0.5 MB with its output.
    async with start_service(max_memory_mb=1) as service:
        async with service.submit(request) as handle:
            service.executor.finish_assigned_images()
            await handle.get_images()
            processor = Mock()
            with pytest.raises(OverloadedError, match="max_memory_mb=1") as rejection:
                async with service.submit(request, processor=processor):
                    pass
            assert (rejection.value.code, processor.call_count) == ("uploads_full", 0)
            service.submit(GenerateRequest()).close()
        async with service.submit(request):
            pass


@run_async
async def test_request_beyond_the_memory_budget_runs_alone_and_leaves_room_for_small_requests():
    request = GenerateRequest(image=image_to_bytes(make_smooth_image(512, 512)))
    async with start_service(max_memory_mb=1) as service, service.submit(request), service.submit(GenerateRequest()):
        with pytest.raises(OverloadedError):
            async with service.submit(request):
                pass


@run_async
async def test_body_text_and_future_outputs_are_reserved():
    async with start_service() as service:
        with service.track_upload() as upload:
            upload.add_bytes(MEGABYTE)
            async with service.submit(GenerateRequest(n=64, width=16, height=16), upload=upload):
                assert service.admission.request_bytes.total > 4 * MEGABYTE + 2 * 64 * 16 * 16 * 3


@pytest.mark.parametrize("fields", [{"n": 17}, {"steps": 1001}])
@run_async
async def test_edit_beyond_a_limit_is_rejected_before_decoding(fields):
    truncated_file = image_to_bytes(Image.new("L", (2000, 2000)))[:1000]
    async with start_service() as service:
        with pytest.raises(FieldError, match="exceeds"):
            await service.resolve(GenerateRequest(image=truncated_file, **fields))


@run_async
async def test_deadline_counts_from_the_start_of_the_upload():
    async with start_service() as service:
        with service.track_upload() as upload:
            upload.started_at -= 3600
            async with service.submit(GenerateRequest(timeout=3600), upload=upload) as handle:
                with pytest.raises(DeadlineExceededError):
                    await handle.get_images()


@run_async
async def test_request_for_a_model_that_is_reloaded_during_processing_is_rejected():
    def process_and_reload(*arguments):
        processed = process_request(*arguments)
        service.models["model"] = replace(MODELS["model"])
        return processed

    async with start_service() as service:
        with pytest.raises(ModelChangedError):
            async with service.submit(GenerateRequest(image=IMAGE_FILE), processor=process_and_reload):
                pass


@run_async
async def test_aborted_parsing_stops_and_is_counted_until_then():
    def parse_until_cancelled():
        started.set()
        while True:
            raise_if_cancelled()

    started = threading.Event()
    async with start_service() as service:
        with service.track_upload() as upload:
            upload.add_bytes(MEGABYTE)
            parsing = asyncio.create_task(upload.run_in_thread(parse_until_cancelled))
            await wait_until(started.is_set)
        assert service.admission.upload_bytes.total == MEGABYTE
        with pytest.raises(ApiError, match="cancelled"):
            await parsing


@pytest.mark.parametrize("outcome", ["finished", "failed", "aborted", "invalid"])
@run_async
async def test_closed_request_is_freed_without_garbage_collection(outcome):
    async def run_request(service):
        request = GenerateRequest(image=IMAGE_FILE, width=7 if outcome == "invalid" else 8, timeout=60)
        handle = service.submit(request, "id")
        with contextlib.suppress(ApiError):
            async with handle:
                if outcome == "failed":
                    service.executor.emit_output(events=[RequestFailed("id", "out_of_memory", "")])
                elif outcome == "aborted":
                    handle.abort(ApiError("client_left", ""))
                service.executor.finish_assigned_images()
                await handle.get_images()
        return weakref.ref(request), weakref.ref(handle)

    gc.disable()
    try:
        async with start_service() as service:
            references = await run_request(service)
            await asyncio.wait_for(wait_until(lambda: all(reference() is None for reference in references)), 10)
    finally:
        gc.enable()


@run_async
async def test_stream_keeps_every_image_but_only_the_latest_progress():
    async with start_service() as service, service.submit(GenerateRequest(n=2, seed=0), "id") as handle:
        outputs = handle.stream_outputs()
        service.executor.emit_output(progress=[SampleProgress("id", 0, count, None) for count in (1, 2)])
        assert (await anext(outputs)).evaluations == 2
        service.executor.emit_output(events=[SampleFinished("id", 1, PIXELS, 0.0), RequestFailed("id", "code", "oom")])
        assert (await anext(outputs)).seed == 1
        with pytest.raises(ApiError, match="oom"):
            await anext(outputs)


@run_async
async def test_upload_limits():
    async with start_service(max_body_mb=1) as service:
        with contextlib.ExitStack() as stack:
            uploads = [stack.enter_context(service.track_upload()) for _ in range(6)]
            for upload in uploads[:4]:
                upload.add_bytes(MEGABYTE)
            uploads[4].add_bytes(2**16)  # A small body is exempt from the budget.
            with pytest.raises(OverloadedError, match="budget of 4 MB"):
                uploads[5].add_bytes(2**16 + 1)
            with pytest.raises(ApiError, match="max_body_mb=1"):
                uploads[0].add_bytes(1)


@run_async
async def test_drain_covers_a_request_from_upload_to_close():
    async with start_service() as service:
        with service.track_upload() as upload:
            drain = await start_drain(service)
            with service.track_upload() as late_upload, pytest.raises(UnavailableError, match="shutting down"):
                service.submit(GenerateRequest(), upload=late_upload)
            await assert_pending(drain)
            upload.add_bytes(len(IMAGE_FILE))
            handle = service.submit(GenerateRequest(image=IMAGE_FILE), upload=upload)
            assert service.admission.upload_bytes.total == 0
        async with handle:
            service.executor.finish_assigned_images()
            await handle.get_images()
            await assert_pending(drain)
        await drain


@pytest.mark.parametrize("cause", ["timeout", "cancellation"])
@run_async
async def test_end_of_drain_aborts_open_requests(cause):
    async with start_service(drain_timeout=0 if cause == "timeout" else 60) as service:
        with service.track_upload() as upload:
            async with service.submit(GenerateRequest()) as handle:
                drain = await start_drain(service)
                if cause == "cancellation":
                    drain.cancel()
                with pytest.raises(UnavailableError) as failure:
                    await handle.get_images()
            assert failure.value.code == "draining"
            with pytest.raises(UnavailableError):
                upload.add_bytes(1)
            with pytest.raises(UnavailableError):
                service.submit(GenerateRequest(), upload=upload)
