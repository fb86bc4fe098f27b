"""What the routes do with jobs. Every method acts for one tenant, and sees only that tenant's jobs."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import AsyncIterator

from sigmaserve.errors import JobNotFoundError, JobStoreError, UnavailableError
from sigmaserve.jobs.execution import record_end
from sigmaserve.jobs.job import CHUNK_BYTES, JOB_ID_PATTERN, Job, JobRequest, JobResult
from sigmaserve.jobs.pinning import estimate_output_bytes, extract_files
from sigmaserve.jobs.runner import JobRunner, wait_for_next_poll
from sigmaserve.jobs.threaded_store import ThreadedStore
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.service import Service
from sigmaserve.tenant import Tenant


class JobManager:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = ThreadedStore(service.config.jobs)
        self._runner = JobRunner(service, self._store, self._wake_waiter)
        self._waiters: dict[str, asyncio.Event] = {}  # By job id.
        self._is_stopped = False

    async def run(self) -> None:
        """Run jobs until cancelled, and then hand back the unfinished ones."""
        config = self._service.config.jobs
        try:
            await self._service.executor.loaded.wait()  # So that importing SQLAlchemy does not delay the start.
            if config.sqlite_path and await self._store.exists():
                # Only once: a second server must not take over the file while its owner restarts.
                with contextlib.suppress(JobStoreError):
                    await self._store.call("runner", lambda store: None)
            if config.sqlite_path or not config.is_enabled:
                await self._store.opened.wait()
            await self._runner.run()
        finally:
            self._is_stopped = True
            for event in self._waiters.values():
                event.set()
            self._store.close()

    async def create_job(
        self, tenant: Tenant, fields: GenerateRequest, processed: ProcessedRequest, *, has_data_urls: bool = False
    ) -> Job:
        """Commit the request that `fields` resolved to, with its seed and every default."""
        files, max_output_bytes = extract_files(fields), estimate_output_bytes(processed)
        input_sizes = {name: len(data) for name, data in files.items()}
        request = JobRequest(
            description=processed.describe(),
            timeout=fields.timeout,
            input_sizes=input_sizes,
            has_data_urls=has_data_urls,
        )
        job = await self._store.call("write", lambda store: store.add_job(tenant, request, files, max_output_bytes))
        self._runner.announce_job(tenant.name)
        return job

    async def get_job(self, tenant: Tenant, job_id: str) -> Job:
        is_possible = re.fullmatch(JOB_ID_PATTERN, job_id) and await self._store.exists()
        if is_possible and (job := await self._store.call("read", lambda store: store.find_job(tenant.name, job_id))):
            return job
        raise JobNotFoundError(
            f"Unknown job. One that has ended is kept for job_ttl={self._service.config.jobs.ttl:g} s."
        )

    async def list_jobs(self, tenant: Tenant, before_id: str | None, limit: int) -> list[Job]:
        if not await self._store.exists():
            return []
        return await self._store.call("read", lambda store: store.list_jobs(tenant.name, before_id, limit))

    async def cancel_job(self, tenant: Tenant, job_id: str) -> Job:
        """A job that has ended is unchanged. Another replica stops the job when it next renews its lease."""
        job = await self.get_job(tenant, job_id)
        if await self._store.call("write", lambda store: store.end_job(job, "canceled", JobResult(), {})):
            record_end(self._service, job, "canceled")
            self._runner.cancel_job(job_id)
            self._wake_waiter(job_id)
        return await self.get_job(tenant, job_id)

    async def wait_until_ended(self, tenant: Tenant, job: Job, wait_seconds: float) -> Job:
        """Return the ended job, or `job` itself after `wait_seconds` or at shutdown."""
        event = self._waiters[job.id] = asyncio.Event()
        interval_count = 10 if self._service.config.jobs.sqlite_path else 1  # SQLite has no other replica.
        try:
            async with asyncio.timeout(wait_seconds):
                while not self._is_stopped:
                    await wait_for_next_poll(event, interval_count)
                    event.clear()
                    with contextlib.suppress(UnavailableError, JobNotFoundError):
                        if not self._is_stopped and not (current := await self.get_job(tenant, job.id)).is_pending:
                            return current
        except TimeoutError:
            pass
        finally:
            del self._waiters[job.id]
        return job

    async def read_output(self, job: Job, name: str) -> AsyncIterator[bytes]:
        """Yield the chunks of one of `job.result.outputs`."""
        for chunk_index in itertools.count():
            chunk = await self._read_chunk(job.id, name, chunk_index)
            yield chunk
            if len(chunk) < CHUNK_BYTES:
                return

    async def _read_chunk(self, job_id: str, name: str, chunk_index: int) -> bytes:
        chunk = await self._store.call("read", lambda store: store.read_chunk(job_id, name, chunk_index))
        if chunk is None:
            raise JobNotFoundError("The job has expired.")
        return chunk

    def _wake_waiter(self, job_id: str) -> None:
        if event := self._waiters.get(job_id):
            event.set()
