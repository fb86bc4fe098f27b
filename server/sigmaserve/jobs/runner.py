"""The background work of one replica: it claims jobs, renews their leases, and cleans up the store."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from sigmaserve.errors import UnavailableError
from sigmaserve.jobs.execution import JobExecution
from sigmaserve.jobs.job import Job
from sigmaserve.jobs.threaded_store import ThreadedStore
from sigmaserve.service.service import Service

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SWEEP_SECONDS = 2
_HAND_BACK_SECONDS = 2
# With this many tenants running, or one for each image of its capacity, a replica leaves further ones to others.
_MIN_TENANT_COUNT = 8


class JobRunner:
    def __init__(self, service: Service, store: ThreadedStore, on_job_ended: Callable[[str], None]) -> None:
        self._service = service
        self._store = store
        self._on_job_ended = on_job_ended
        self._tasks: dict[JobExecution, asyncio.Task[None]] = {}
        self._claim_requested = asyncio.Event()
        self._claim_lock = asyncio.Lock()
        self._share = 1  # Of each tenant at the last claim, in images.
        self._claimed_at: dict[str, float] = {}  # By tenant.

    async def run(self) -> None:
        """Run until cancelled, and then hand back the unfinished jobs."""
        loops = [
            asyncio.create_task(_repeat(self._claim_jobs, self._claim_requested)),
            asyncio.create_task(_repeat(self._maintain_leases)),
            asyncio.create_task(_repeat(self._sweep_store)),
        ]
        try:
            await asyncio.wait(loops)
        finally:
            with contextlib.suppress(TimeoutError, UnavailableError):  # The leases expire instead.
                async with asyncio.timeout(_HAND_BACK_SECONDS):
                    await self._hand_back_jobs(loops)

    def announce_job(self, tenant: str) -> None:
        """Claim a new job at once, unless it must wait for one of its tenant's to end."""
        if self._count_running_images()[tenant] < self._share:
            self._claim_requested.set()

    def cancel_job(self, job_id: str) -> None:
        for execution, task in self._tasks.items():
            if execution.job.id == job_id:
                task.cancel()

    async def _claim_jobs(self) -> None:
        """Fill two batches for each worker, divided equally among the tenants that have jobs."""
        service = self._service
        service.check_ready()
        capacity = 2 * max(map(service.get_full_batch_size, service.models), default=1)
        tenants = await self._store.call("runner", lambda store: store.list_waiting_tenants())
        self._share = share = max(1, capacity // len({*tenants, *self._count_running_images()} or [""]))
        for tenant in sorted(tenants, key=lambda name: self._claimed_at.get(name, 0.0)):
            if any(execution.job.is_isolated for execution in self._tasks):
                return
            running = self._count_running_images()
            if running[tenant] < share and (tenant in running or len(running) < max(capacity, _MIN_TENANT_COUNT)):
                async with self._claim_lock:
                    if not await self._claim_share(tenant, share - running[tenant]):
                        return

    async def _claim_share(self, tenant: str, image_count: int) -> bool:
        """Return False if an isolated job waits for an idle replica. This one then claims nothing until it is idle."""
        is_idle = not self._tasks
        jobs, is_blocked = await self._store.call(
            "runner", lambda store: store.claim_jobs(tenant, image_count, is_idle=is_idle)
        )
        for job in jobs:
            self._claimed_at[tenant] = time.monotonic()
            self._start_job(job)
        return not is_blocked

    def _count_running_images(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for execution in self._tasks:
            counts[execution.job.tenant] += execution.unfinished_count
        return counts

    def _start_job(self, job: Job) -> None:
        execution = JobExecution(job, self._service, self._store)
        self._tasks[execution] = task = asyncio.create_task(execution.run())
        task.add_done_callback(partial(self._remove_execution, execution))

    def _remove_execution(self, execution: JobExecution, task: asyncio.Task[None]) -> None:
        del self._tasks[execution]
        self._on_job_ended(execution.job.id)
        self._claim_requested.set()

    async def _maintain_leases(self) -> None:
        """Renew this replica's leases, stop the jobs that it has lost, and requeue those of dead replicas."""
        if tasks := dict(self._tasks):
            progress = {execution.job.id: execution.progress for execution in tasks}
            leases = {execution.job.lease for execution in tasks}
            held = await self._store.call("lease", lambda store: store.renew_leases(progress, leases))
            for execution, task in tasks.items():
                if (execution.job.id, execution.job.lease) not in held:
                    task.cancel()
        # No replica could renew its leases during an outage, so each first gets the time to reconnect.
        if time.monotonic() - self._store.available_since >= self._service.config.jobs.lease / 4:
            await self._store.call("lease", lambda store: store.requeue_abandoned_jobs())

    async def _sweep_store(self) -> None:
        self._service.metrics.waiting_jobs.set(await self._store.call("read", lambda store: store.count_waiting_jobs()))
        while await self._store.call("write", lambda store: store.delete_expired_jobs()):
            pass
        await asyncio.sleep(min(_SWEEP_SECONDS, self._service.config.jobs.ttl / 10))

    async def _hand_back_jobs(self, loops: list[asyncio.Task[None]]) -> None:
        try:
            await self._claim_lock.acquire()  # A claim in flight would otherwise leave its jobs leased.
        finally:
            jobs = [execution.job for execution in self._tasks]
            for task in (*loops, *self._tasks.values()):
                task.cancel()
        if jobs:
            await self._store.call("lease", lambda store: store.release_jobs(jobs))


async def _repeat(function: Callable[[], Awaitable[None]], requested: asyncio.Event | None = None) -> None:
    """Call `function` after each interval, or as soon as it is requested."""
    requested = requested or asyncio.Event()
    while True:
        requested.clear()
        try:
            await function()
        except UnavailableError:
            await asyncio.sleep(_POLL_SECONDS)
        except Exception:
            logger.exception("Unexpected error")
        await wait_for_next_poll(requested)


async def wait_for_next_poll(event: asyncio.Event, interval_count: int = 1) -> None:
    """`event` signals a change on this replica. A change by another is found only by polling."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_POLL_SECONDS * interval_count):
            await event.wait()
