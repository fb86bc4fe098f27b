"""One run of a leased job through the service."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sigmaserve.config import Limits
from sigmaserve.errors import (
    ApiError,
    FlaggedError,
    JobStoreError,
    OverloadedError,
    RequestFailedError,
    UnavailableError,
)
from sigmaserve.jobs.job import MAX_CRASH_COUNT, Files, Job, JobResult, Status
from sigmaserve.jobs.pinning import check_unchanged, restore_request
from sigmaserve.jobs.threaded_store import ThreadedStore
from sigmaserve.logs import build_log_fields
from sigmaserve.protocol import ServedModel
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.request_handle import EncodedImage, RequestHandle
from sigmaserve.service.service import Service

if TYPE_CHECKING:
    from sigmaserve.jobs.store import JobStore

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
# Replicas differ while a new model, LoRA or key rolls out, so one that cannot resolve a job leaves it to the others.
_MAX_REJECTION_COUNT = 12
_REJECTION_DELAY_SECONDS = 10


class JobExecution:
    def __init__(self, job: Job, service: Service, store: ThreadedStore) -> None:
        self.job = job
        self.unfinished_count = job.image_count
        self._service = service
        self._store = store
        self._evaluations: dict[int, int] = {}  # By image index.
        self._was_queued = False

    @property
    def progress(self) -> int:
        return sum(self._evaluations.values())

    async def run(self) -> None:
        """End the job in the store, or hand it back if this replica is stopping."""
        try:
            await self._generate_with_retry()
        except UnavailableError:
            with contextlib.suppress(JobStoreError):  # Its lease expires instead.
                await self._store.call("runner", lambda store: store.release_jobs([self.job]))
        except ApiError as error:
            if self._may_run_elsewhere(error):
                with contextlib.suppress(JobStoreError):
                    await self._store.call("runner", lambda store: store.reject_job(self.job, _REJECTION_DELAY_SECONDS))
            else:
                await self._end("failed", JobResult(error=str(error), error_code=error.code), {})
        except Exception:
            logger.exception("Unexpected error", extra=build_log_fields(job=self.job.id))
            message = "Internal error. Search the server log for this job's id."
            await self._end("failed", JobResult(error=message, error_code="internal_error"), {})

    def _may_run_elsewhere(self, error: ApiError) -> bool:
        """Some replica accepted the job, so a validation error shows that this one differs."""
        is_rejected = not self._was_queued and error.code not in ("replica_crashed", "deadline_passed")
        is_shared = not self._service.config.jobs.sqlite_path
        return is_rejected and is_shared and self.job.rejection_count < _MAX_REJECTION_COUNT

    async def _generate_with_retry(self) -> None:
        if self.job.crash_count >= MAX_CRASH_COUNT:
            message = f"{self.job.crash_count} replicas died while running this job, the last with no other job."
            raise RequestFailedError("replica_crashed", message)
        while True:
            with contextlib.suppress(OverloadedError, UnavailableError):
                async with await self._submit() as handle:  # Until the commit, so that the drain waits for it.
                    self._was_queued = True
                    return await self._store_images(handle)
            self._service.check_accepting()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _submit(self) -> RequestHandle:
        job, tenant = self.job, self._service.tenants.find_by_name(self.job.tenant)
        if tenant is None:
            raise RequestFailedError("tenant_removed", "The job's tenant was removed before it ran.")
        with self._service.track_upload(tenant) as upload:
            upload.add_bytes(sum(job.request.input_sizes.values()))
            request = restore_request(job.request, await self._read_inputs() if job.request.input_sizes else {})
            return self._service.submit(request, None, self._process, upload, tenant=tenant)

    async def _read_inputs(self) -> Files:
        files = await self._store.call("runner", lambda store: store.read_files(self.job.id))
        if files.keys() != self.job.request.input_sizes.keys():  # The next renewal of its lease stops this run.
            raise JobStoreError("job_ended", "The job has ended, which deleted its inputs.")
        return files

    def _process(
        self, request: GenerateRequest, models: Mapping[str, ServedModel], limits: Limits, request_id: str
    ) -> ProcessedRequest:
        processed = process_request(request, models, limits, request_id)
        check_unchanged(self.job.request, processed)
        return processed

    async def _store_images(self, handle: RequestHandle) -> None:
        request, image_format = handle.processed.engine_request, handle.processed.output.format
        outputs: list[str | None] = [None] * request.n
        files: Files = {}
        self._evaluations, self.unfinished_count = {}, request.n
        async for output in handle.stream_outputs():
            if not isinstance(output, EncodedImage):
                self._evaluations[output.index] = output.evaluations
                continue
            index = output.seed - request.seed
            self._evaluations[index] = len(request.table.steps)
            self.unfinished_count -= 1
            if output.data is not None:
                outputs[index] = name = f"{index}.{image_format}"
                files[name] = output.data
        if not files:
            raise FlaggedError(request.seed)
        await self._end("succeeded", JobResult(outputs=outputs), files)

    async def _end(self, status: Status, result: JobResult, files: Files) -> None:
        """Keep the result until the store is available. It is dropped if the lease has been lost."""

        def end_job(store: "JobStore") -> None:
            # On the thread, since the commit releases the lease, and its next renewal then cancels this task.
            if store.end_job(self.job, status, result, files):
                record_end(self._service, self.job, status, result.error_code)

        while True:
            with contextlib.suppress(JobStoreError):
                return await self._store.call("runner", end_job)
            await asyncio.sleep(_RETRY_SECONDS)


def record_end(service: Service, job: Job, status: Status, error_code: str | None = None) -> None:
    service.metrics.jobs.labels(job.tenant, status).inc()
    logger.info("Job %s", status, extra=build_log_fields(job=job.id, tenant=job.tenant, error=error_code))
