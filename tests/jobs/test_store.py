"""The job store's transactions. tests/integration/test_jobs.py runs `TestStore` on PostgreSQL too."""

import contextlib
import os
import stat
from dataclasses import replace

import pytest
import sqlalchemy as sql

from sigmaserve.config import JobConfig
from sigmaserve.errors import FieldError, JobStoreError, OverloadedError
from sigmaserve.jobs.job import CHUNK_BYTES, JobRequest, JobResult
from sigmaserve.jobs.store import JobStore
from sigmaserve.tenant import DEFAULT_TENANT, Tenant
from sigmaserve_models.utils.errors import SetupError

EXPIRED = -1  # As `lease` or `ttl`.


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path}/store/jobs.sqlite"


def open_store(url, **options):
    return contextlib.closing(JobStore(JobConfig(url, **options), 1))


def add_job(store, tenant=DEFAULT_TENANT, n=1, files=None, output_bytes=0, prompt="a"):
    sizes = {name: len(data) for name, data in (files or {}).items()}
    description = {"parameters": {"n": n, "prompt": prompt}}
    request = JobRequest(description=description, timeout=None, input_sizes=sizes, has_data_urls=False)
    return store.add_job(tenant, request, files or {}, output_bytes)


def claim_jobs(store, image_count=1, is_idle=True):
    return store.claim_jobs(DEFAULT_TENANT.name, image_count, is_idle=is_idle)[0]


def claim_ids(store, image_count):
    return [job.id for job in claim_jobs(store, image_count)]


def finish_job(store, job, data=b"image"):
    return store.end_job(job, "succeeded", JobResult(outputs=["0.png"]), {"0.png": data})


class TestStore:
    def test_text_and_files_are_unchanged(self, store_url):
        prompt = "'; -- \0 \ud800 %s :name 猫"
        files = {"image": os.urandom(2 * CHUNK_BYTES), "mask": os.urandom(CHUNK_BYTES + 1), "noise": b""}
        with open_store(store_url) as store:
            job_id = add_job(store, files=files, prompt=prompt).id
        with open_store(store_url) as store:
            assert store.find_job("default", job_id).request.parameters["prompt"] == prompt
            assert store.read_files(job_id) == files
            assert finish_job(store, *claim_jobs(store))
            assert store.read_files(job_id) == {"0.png": b"image"}

    def test_claim_takes_the_oldest_jobs_up_to_an_image_count(self, store_url):
        with open_store(store_url) as store:
            job_ids = [add_job(store, n=n).id for n in (1, 3, 1, 1)]
            assert [claim_ids(store, 3) for _ in range(3)] == [job_ids[:2], job_ids[2:], []]
            assert (store.list_waiting_tenants(), store.count_waiting_jobs()) == ([], 0)

    def test_stale_lease_cannot_renew_release_or_finish(self, store_url):
        with open_store(store_url, lease=EXPIRED) as store:
            add_job(store)
            (stale,) = claim_jobs(store)
            store.requeue_abandoned_jobs()
            (current,) = claim_jobs(store)
            store.release_jobs([stale])
            assert store.renew_leases({stale.id: 1}, {stale.lease}) == set()
            assert not finish_job(store, stale, b"stale")
            assert finish_job(store, current, b"current")
            assert not finish_job(store, current, b"again")
            assert not store.end_job(current, "canceled", JobResult(), {})
            assert store.read_files(current.id) == {"0.png": b"current"}

    def test_unexpired_lease_is_kept_and_release_counts_no_crash(self, store_url):
        with open_store(store_url) as store:
            add_job(store)
            (job,) = claim_jobs(store)
            store.requeue_abandoned_jobs()
            assert store.renew_leases({job.id: 7}, {job.lease}) == {(job.id, job.lease)}
            assert store.find_job("default", job.id).progress == 7
            store.release_jobs([job])
            assert [(each.id, each.crash_count) for each in claim_jobs(store)] == [(job.id, 0)]

    def test_rejected_job_is_skipped_during_its_delay(self, store_url):
        with open_store(store_url) as store:
            job_ids = [add_job(store).id for _ in range(2)]
            for job, delay_seconds in zip(claim_jobs(store, 2), (3600, EXPIRED), strict=True):
                store.reject_job(job, delay_seconds)
            assert claim_ids(store, 1) == job_ids[1:]

    def test_job_is_isolated_after_two_crashes(self, store_url):
        with open_store(store_url, lease=EXPIRED) as store:
            job_ids = [add_job(store).id for _ in range(2)]
            for _ in range(2):
                assert claim_ids(store, 8) == job_ids
                store.requeue_abandoned_jobs()
            assert store.claim_jobs("default", 8, is_idle=False) == ([], True)
            assert claim_ids(store, 8) == job_ids[:1]

    def test_pending_bound_is_freed_by_cancellation(self, store_url):
        tenant = Tenant("acme", max_pending_images=3)
        with open_store(store_url) as store:
            job = add_job(store, tenant, n=2)
            with pytest.raises(OverloadedError, match="max_pending_images=3"):
                add_job(store, tenant, n=2)
            add_job(store, tenant)
            assert store.end_job(job, "canceled", JobResult(), {})
            add_job(store, tenant, n=2)
            assert len(store.list_jobs("acme", None, 10)) == 3

    def test_sweep_frees_a_full_store(self, store_url):
        with open_store(store_url, max_mb=1, ttl=EXPIRED) as store:
            job = add_job(store, output_bytes=600_000)
            assert not store.delete_expired_jobs()
            assert finish_job(store, *claim_jobs(store), bytes(500_000))
            with pytest.raises(OverloadedError, match="job_store_mb=1 is full"):
                add_job(store, output_bytes=600_000)
            assert store.find_job("default", job.id) is None
            store.delete_expired_jobs()
            assert store.read_files(job.id) == {}
            add_job(store, output_bytes=1_000_000)
            with pytest.raises(FieldError, match="exceeds job_store_mb=1"):
                add_job(store, output_bytes=2**20)

    def test_one_tenant_cannot_fill_a_shared_store(self, store_url):
        tenant = Tenant("acme", has_peers=True)
        with open_store(store_url, max_mb=1) as store:
            add_job(store, tenant, output_bytes=500_000)
            with pytest.raises(OverloadedError, match="your share"):
                add_job(store, tenant, output_bytes=100_000)
            add_job(store, replace(tenant, name="other"), output_bytes=200_000)

    def test_newer_schema_is_rejected(self, store_url):
        JobStore(JobConfig(store_url), 1).close()
        with sql.create_engine(store_url, poolclass=sql.NullPool).begin() as connection:
            connection.exec_driver_sql("UPDATE sigmaserve_schema SET version = 2")
        for _ in range(2):  # The first attempt must not keep the lock.
            with pytest.raises(JobStoreError, match="schema version 2"):
                JobStore(JobConfig(store_url), 1)


def test_sqlite_files_are_private_and_keep_nothing_after_a_sweep(store_url, tmp_path):
    with open_store(store_url, ttl=EXPIRED) as store:
        add_job(store, prompt="a private prompt")
        finish_job(store, *claim_jobs(store), bytes(2**20))
        paths = [tmp_path / "store", *(tmp_path / "store").iterdir()]
        assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700] + [0o600] * 4
        store.delete_expired_jobs()
    content = (tmp_path / "store/jobs.sqlite").read_bytes()
    assert len(content) < 2**17
    assert b"private" not in content


@pytest.mark.parametrize(
    "url", ["jobs.db", "sqlite://", "sqlite:///:memory:", "mysql://u:secret@db/x", "postgresql://u:a@secret@db/x"]
)
def test_invalid_url_is_rejected_without_quoting_it(url):
    with pytest.raises(SetupError, match="--job-store must be") as error:
        JobConfig(url)
    assert "secret" not in str(error.value)
