"""Kills replicas and the database under a stream of jobs, and verifies every job that was acknowledged."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import sqlalchemy as sql

from sigmaserve.config import JobConfig
from sigmaserve.jobs.store import JobStore
from testing.server import wait_until

# The database itself records each write of a final status, so that no kill can hide a second one.
_CREATE_AUDIT_TABLE = "CREATE TABLE job_ends (id TEXT)"
_CREATE_AUDIT_TRIGGER = {
    "sqlite": "CREATE TRIGGER audit AFTER UPDATE ON sigmaserve_jobs WHEN NEW.completed_at IS NOT NULL "
    "BEGIN INSERT INTO job_ends VALUES (NEW.id); END",
    "postgresql": "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql "
    "AS 'BEGIN INSERT INTO job_ends VALUES (NEW.id); RETURN NULL; END'; "
    "CREATE TRIGGER audit AFTER UPDATE ON sigmaserve_jobs FOR EACH ROW WHEN (NEW.completed_at IS NOT NULL) "
    "EXECUTE FUNCTION audit()",
}
_TIMEOUT_SECONDS = 1200


class FailoverResult(NamedTuple):
    acknowledged_count: int
    unacknowledged_count: int  # Committed, but the response was lost.
    interrupted_count: int  # Running on a replica when it was killed.


def run_failover(start_server, url, database, *, replica_count, job_count, kill_count, fields):
    """Create `job_count` jobs with random seeds, in one burst for each kill and one for a crash of `database`.

    Args:
        start_server: Takes further arguments, and returns a `Server`.
        database: The `PostgreSql` at `url`, or None for SQLite.
    """
    JobStore(JobConfig(url), 1).close()
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql(_CREATE_AUDIT_TABLE)
        connection.exec_driver_sql(_CREATE_AUDIT_TRIGGER[engine.name])

    def query_column(statement):
        with engine.connect() as connection:
            return connection.exec_driver_sql(statement).scalars().all()

    with contextlib.ExitStack() as stack:
        thread_pool, turns = ThreadPoolExecutor(8), itertools.count()
        stack.callback(thread_pool.shutdown, wait=False, cancel_futures=True)

        def start_replica():
            return stack.enter_context(start_server("--job-store", url, "--job-lease", 4, "--job-ttl", 86400))

        def create_job():
            """Try the next replica, as a load balancer would. Return None unless it acknowledges the job."""
            with contextlib.suppress(httpx.TransportError):
                response = replicas[next(turns) % replica_count].client.post("/v1/predictions", json={"input": fields})
                assert response.status_code in (201, 503), response.text
                return response.json() if response.status_code == 201 else None

        replicas = [start_replica() for _ in range(replica_count)]
        for replica in replicas:
            replica.wait_until_ready(timeout=_TIMEOUT_SECONDS)
        futures, burst_count = [], kill_count + bool(database)
        for burst in range(burst_count):
            burst_size = len(range(burst, job_count, burst_count))
            futures += [thread_pool.submit(wait_until, create_job, _TIMEOUT_SECONDS) for _ in range(burst_size)]
            futures[-burst_size // 2].result()
            victim = replicas[burst % replica_count]
            wait_until(lambda victim=victim: not victim.is_idle())
            if database and burst == burst_count // 2:
                database.crash()
                assert victim.client.post("/v1/predictions", json={}).status_code == 503
                assert victim.generate(**fields).status_code == 200
                database.start()
            else:
                victim.process.kill()
                victim.wait_for_exit()
                replicas[burst % replica_count] = start_replica().wait_until_ready(timeout=_TIMEOUT_SECONDS)
        jobs = [future.result() for future in futures]

        pending_query = "SELECT id FROM sigmaserve_jobs WHERE completed_at IS NULL LIMIT 1"
        wait_until(lambda: not query_column(pending_query), _TIMEOUT_SECONDS)
        stored_ids = query_column("SELECT id FROM sigmaserve_jobs")
        assert sorted(query_column("SELECT id FROM job_ends")) == sorted(stored_ids)
        assert query_column("SELECT pending_images FROM sigmaserve_usage") == [0]
        for job, replica in zip(jobs, itertools.cycle(replicas)):
            _check_against_solo_run(job, replica, replicas[0], fields)
        interrupted_ids = query_column("SELECT id FROM sigmaserve_jobs WHERE crash_count > 0")
    return FailoverResult(len(jobs), len(stored_ids) - len(jobs), len(interrupted_ids))


def _check_against_solo_run(acknowledged, replica, solo_replica, fields):
    job = replica.client.get(f"/v1/predictions/{acknowledged['id']}").json()
    assert job["status"] == "succeeded", job
    request = fields | {"seed": acknowledged["input"]["seed"]}
    expected = solo_replica.client.post("/generate", json=request, headers={"Accept": "image/png"})
    (url,) = job["output"]
    assert replica.client.get(url).content == expected.raise_for_status().content, job
