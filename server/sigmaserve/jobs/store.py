"""The transactions on jobs. The database's row locks are the only coordination between replicas.

A transaction locks jobs before usage rows, and those in order of their tenant, so transactions cannot deadlock on them.
"""

import contextlib
import dataclasses
import json
import logging
import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sql

from sigmaserve.config import JobConfig
from sigmaserve.errors import FieldError, JobStoreError, OverloadedError
from sigmaserve.jobs.database import Database, chunks, jobs, usage
from sigmaserve.jobs.job import (
    CHUNK_BYTES,
    ISOLATION_CRASH_COUNT,
    PENDING_STATUSES,
    Files,
    Job,
    JobRequest,
    JobResult,
    Status,
    create_job_id,
)
from sigmaserve.tenant import Tenant

logger = logging.getLogger(__name__)

_JOB_COLUMNS = [jobs.c[field.name] for field in dataclasses.fields(Job)]
_ROW_OVERHEAD_BYTES = 1024  # Index entries and the result.
_SWEEP_BATCH_SIZE = 100
_RETRY_AFTER_SECONDS = 5
_NO_LEASE = {"lease": None, "lease_expires_at": None}
_REQUEUED = {"status": "starting", "progress": 0, "started_at": None, **_NO_LEASE}
# SQLAlchemy's own upsert differs by dialect, although the SQL does not.
_ADD_USAGE = sql.text(
    "INSERT INTO sigmaserve_usage VALUES (:tenant, :image_count, :byte_count) ON CONFLICT (tenant) DO UPDATE SET "
    "pending_images = sigmaserve_usage.pending_images + excluded.pending_images, "
    "byte_count = sigmaserve_usage.byte_count + excluded.byte_count RETURNING pending_images, byte_count"
)


class JobStore:
    """Every method blocks, is thread-safe, and raises `JobStoreError` if the database fails."""

    def __init__(self, config: JobConfig, connection_count: int) -> None:
        self._config = config
        self._database = database = Database(config, connection_count)
        self._now = database.now
        self._expired_before = database.now - config.ttl
        is_kept = jobs.c.completed_at.is_(None) | (jobs.c.completed_at > self._expired_before)
        self._select_jobs = sql.select(*_JOB_COLUMNS).where(is_kept)
        if config.sqlite_path:  # The file's lock proves that the holder of every lease is dead.
            with contextlib.suppress(JobStoreError):  # They expire instead.
                self.requeue_abandoned_jobs(include_unexpired=True)

    def close(self) -> None:
        self._database.close()

    def add_job(self, tenant: Tenant, request: JobRequest, files: Files, max_output_bytes: int) -> Job:
        """Commit a job, with room for its outputs. Raise `OverloadedError` if the store or the tenant is full."""
        image_count = request.parameters["n"]
        byte_count = _count_bytes(request, files) + max_output_bytes
        values = {"id": create_job_id(), "tenant": tenant.name, "image_count": image_count, "byte_count": byte_count}
        insert = jobs.insert().values(status="starting", created_at=self._now).returning(*_JOB_COLUMNS)
        with self._database.begin() as connection:
            job = _to_job(connection.execute(insert, values | {"request": request.model_dump()}).one())
            pending_images, tenant_bytes = _add_usage(connection, tenant.name, image_count, byte_count)
            if (limit := tenant.max_pending_images) and pending_images > limit:
                message = f"Your jobs would have {pending_images} pending images, above max_pending_images={limit}."
                raise OverloadedError("queue_full", message, _RETRY_AFTER_SECONDS)
            total_bytes = connection.execute(sql.select(sql.func.sum(usage.c.byte_count))).scalar_one()
            self._check_size(byte_count, int(total_bytes), tenant_bytes, tenant.has_peers)
            _write_files(connection, job.id, files)
        return job

    def find_job(self, tenant: str, job_id: str) -> Job | None:
        rows = self._database.read(self._select_jobs.where(jobs.c.id == job_id))
        return _to_job(rows[0]) if rows and rows[0].tenant == tenant else None

    def list_jobs(self, tenant: str, before_id: str | None, limit: int) -> list[Job]:
        """Return the tenant's newest jobs."""
        query = self._select_jobs.where(jobs.c.tenant == tenant).order_by(jobs.c.id.desc()).limit(limit)
        return list(map(_to_job, self._database.read(query.where(jobs.c.id < before_id) if before_id else query)))

    def read_chunk(self, job_id: str, name: str, chunk_index: int) -> bytes | None:
        """Return None if the file was deleted. A file's last chunk is shorter than `CHUNK_BYTES`."""
        key = chunks.c.job_id == job_id, chunks.c.name == name, chunks.c.chunk_index == chunk_index
        return next((row.data for row in self._database.read(sql.select(chunks.c.data).where(*key))), None)

    def read_files(self, job_id: str) -> Files:
        query = sql.select(chunks.c.name, chunks.c.data).where(chunks.c.job_id == job_id)
        pieces: dict[str, list[bytes]] = {}
        for name, data in self._database.read(query.order_by(chunks.c.chunk_index)):
            pieces.setdefault(name, []).append(data)
        return {name: b"".join(file_pieces) for name, file_pieces in pieces.items()}

    def count_waiting_jobs(self) -> int:
        return int(self._database.read(sql.select(sql.func.count()).where(jobs.c.status == "starting"))[0][0])

    def list_waiting_tenants(self) -> list[str]:
        has_waiting_job = sql.exists().where(jobs.c.status == "starting", jobs.c.tenant == usage.c.tenant)
        query = sql.select(usage.c.tenant).where(usage.c.pending_images > 0, has_waiting_job)
        return [row.tenant for row in self._database.read(query)]

    def claim_jobs(self, tenant: str, image_count: int, *, is_idle: bool) -> tuple[list[Job], bool]:
        """Lease the tenant's oldest waiting jobs, until they have `image_count` images.

        An isolated job is leased alone, and only if `is_idle`. Also return whether one is still waiting for that.
        """
        oldest = sql.select(jobs.c.id, jobs.c.image_count, jobs.c.crash_count).order_by(jobs.c.id).limit(image_count)
        oldest = oldest.where(jobs.c.status == "starting", jobs.c.tenant == tenant, jobs.c.available_at <= self._now)
        job_ids: list[str] = []
        with self._database.begin() as connection:
            for row in connection.execute(oldest.with_for_update(skip_locked=True)).all():
                if row.crash_count >= ISOLATION_CRASH_COUNT:
                    if not is_idle:
                        return [], True
                    job_ids = [row.id]
                    break
                if image_count > 0:
                    job_ids.append(row.id)
                    image_count -= row.image_count
            lease = {"lease": uuid.uuid4().hex, "lease_expires_at": self._now + self._config.lease}
            update = jobs.update().values(status="processing", started_at=self._now, **lease)
            rows = connection.execute(update.where(jobs.c.id.in_(job_ids)).returning(*_JOB_COLUMNS))
            return sorted(map(_to_job, rows), key=lambda job: job.id), False

    def renew_leases(self, progress: Mapping[str, int], leases: Collection[str | None]) -> set[tuple[str, str]]:
        """Extend `leases`, and record `progress` by job id. Return the (job id, lease) pairs that are still held."""
        update = jobs.update().where(jobs.c.id.in_(progress), jobs.c.lease.in_(leases))
        update = update.values(
            lease_expires_at=self._now + self._config.lease, progress=sql.case(dict(progress), value=jobs.c.id)
        )
        with self._database.begin() as connection:
            return {(row.id, row.lease) for row in connection.execute(update.returning(jobs.c.id, jobs.c.lease))}

    def release_jobs(self, held_jobs: Collection[Job]) -> None:
        """Requeue jobs that this replica will not finish, with no blame."""
        is_held = jobs.c.id.in_([job.id for job in held_jobs]), jobs.c.lease.in_({job.lease for job in held_jobs})
        with self._database.begin() as connection:
            connection.execute(jobs.update().where(*is_held).values(**_REQUEUED))

    def reject_job(self, job: Job, delay_seconds: float) -> None:
        """Requeue a job that this replica cannot run, since another may."""
        values = {"rejection_count": job.rejection_count + 1, "available_at": self._now + delay_seconds, **_REQUEUED}
        with self._database.begin() as connection:
            connection.execute(jobs.update().where(jobs.c.id == job.id, jobs.c.lease == job.lease).values(values))

    def requeue_abandoned_jobs(self, *, include_unexpired: bool = False) -> None:
        """Requeue the jobs whose replica died."""
        update = jobs.update().where(jobs.c.status == "processing")
        if not include_unexpired:
            update = update.where(jobs.c.lease_expires_at < self._now)
        with self._database.begin() as connection:
            job_count = connection.execute(update.values(crash_count=jobs.c.crash_count + 1, **_REQUEUED)).rowcount
        if job_count:
            logger.warning("Requeued %d jobs whose server died", job_count)

    def end_job(self, job: Job, status: Status, result: JobResult, files: Files) -> bool:
        """Replace the job's inputs by its result. Return False if it has ended, or if `job.lease` was lost.

        A cancellation needs no lease.
        """
        condition = jobs.c.status.in_(PENDING_STATUSES) if status == "canceled" else jobs.c.lease == job.lease
        byte_count = _count_bytes(job.request, files)
        with self._database.begin() as connection:
            query = sql.select(jobs.c.byte_count).where(jobs.c.id == job.id, condition).with_for_update()
            if (reserved_bytes := connection.scalar(query)) is None:
                return False
            values = {"status": status, "result": result.model_dump(), "byte_count": byte_count, **_NO_LEASE}
            connection.execute(jobs.update().where(jobs.c.id == job.id).values(completed_at=self._now), values)
            if job.request.input_sizes:
                connection.execute(chunks.delete().where(chunks.c.job_id == job.id))
            _write_files(connection, job.id, files)
            _add_usage(connection, job.tenant, -job.image_count, byte_count - reserved_bytes)
        return True

    def delete_expired_jobs(self) -> bool:
        """Delete one batch of the jobs that ended more than `ttl` ago. Return whether more may remain."""
        query = sql.select(jobs.c.id, jobs.c.tenant, jobs.c.byte_count).limit(_SWEEP_BATCH_SIZE)
        query = query.where(jobs.c.completed_at <= self._expired_before).order_by(jobs.c.completed_at)
        with self._database.begin() as connection:
            if rows := connection.execute(query.with_for_update(skip_locked=True)).all():
                job_ids = [row.id for row in rows]
                connection.execute(chunks.delete().where(chunks.c.job_id.in_(job_ids)))
                connection.execute(jobs.delete().where(jobs.c.id.in_(job_ids)))
            freed_bytes: Counter[str] = Counter()
            for row in rows:
                freed_bytes[row.tenant] += row.byte_count
            for tenant, byte_count in sorted(freed_bytes.items()):
                _add_usage(connection, tenant, 0, -byte_count)
        return len(rows) == _SWEEP_BATCH_SIZE

    def _check_size(self, job_bytes: int, total_bytes: int, tenant_bytes: int, is_shared: bool) -> None:
        """In a shared store, a tenant must leave as much free as it holds. So none can lock the others out."""
        max_bytes, limit = self._config.max_mb * 2**20, f"job_store_mb={self._config.max_mb}"
        needed = f"The job needs up to {job_bytes / 2**20:.1f} MB"
        if job_bytes * (1 + is_shared) > max_bytes:
            raise FieldError("n", f"{needed}, which exceeds {'half of ' * is_shared}{limit}.", "limit")
        if total_bytes + tenant_bytes * is_shared > max_bytes:
            message = f"{needed}, but {'your share of ' * is_shared}{limit} is full until older jobs expire."
            raise OverloadedError("job_store_full", message, _RETRY_AFTER_SECONDS)


def _to_job(row: sql.Row[*tuple[Any, ...]]) -> Job:
    documents: dict[str, Any] = {"request": JobRequest(**row.request), "result": JobResult(**row.result)}
    return Job(**row._asdict() | documents)


def _count_bytes(request: JobRequest, files: Files) -> int:
    return _ROW_OVERHEAD_BYTES + len(json.dumps(request.description)) + sum(map(len, files.values()))


def _add_usage(connection: sql.Connection, tenant: str, image_count: int, byte_count: int) -> sql.Row[*tuple[Any, ...]]:
    """Lock the tenant's totals, add to them, and return them."""
    values = {"tenant": tenant, "image_count": image_count, "byte_count": byte_count}
    return connection.execute(_ADD_USAGE, values).one()


def _write_files(connection: sql.Connection, job_id: str, files: Files) -> None:
    for name, data in files.items():
        for chunk_index, start in enumerate(range(0, len(data) + 1, CHUNK_BYTES)):
            key = {"job_id": job_id, "name": name, "chunk_index": chunk_index}
            connection.execute(chunks.insert(), key | {"data": data[start : start + CHUNK_BYTES]})
