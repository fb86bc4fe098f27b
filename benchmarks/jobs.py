"""Jobs under replica kills and a database crash, and the latency of polling by the number of stored jobs."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import sqlalchemy as sql

from benchmarks.report import measure_medians, print_table
from sigmaserve.jobs.database import chunks, jobs
from testing.job_failover import run_failover
from testing.postgresql import PostgreSql
from testing.server import Server
from testing.tiny_pipelines import save_tiny_unet

_REQUESTS_PER_ROUND = 30


@contextlib.contextmanager
def create_store(kind: str) -> Iterator[tuple[str, PostgreSql | None]]:
    """Yield the URL of an empty store, and its server if it has one."""
    with PostgreSql() if kind == "postgresql" else tempfile.TemporaryDirectory() as store:
        yield (store.url, store) if kind == "postgresql" else (f"sqlite:///{store}/jobs.sqlite", None)


def measure_failover(model: Path, kind: str, options: argparse.Namespace) -> list[object]:
    with create_store(kind) as (url, database):
        counts = {"replica_count": 3 if database else 1, "job_count": options.jobs, "kill_count": options.kills}
        result = run_failover(partial(Server, model), url, database, fields={"steps": options.steps}, **counts)
    return [kind, counts["replica_count"], options.kills, *result]


def copy_job(url: str, job_id: str, count: int) -> None:
    """Add copies of a finished job and its image, under older ids."""
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    with engine.begin() as connection:
        for key in (jobs.c.id, chunks.c.job_id):
            row = connection.execute(key.table.select().where(key == job_id)).one()._asdict()
            connection.execute(key.table.insert(), [row | {key.name: f"{index:032x}"} for index in range(count)])


def measure_latency(server: Server, method: str, path: str, **options: object) -> float:
    """Return the median in milliseconds."""
    latencies = []
    for _ in range(_REQUESTS_PER_ROUND):
        start = time.perf_counter()
        server.client.request(method, path, **options).raise_for_status()
        latencies.append((time.perf_counter() - start) * 1e3)
    return statistics.median(latencies)


def measure_polling(model: Path, kind: str, options: argparse.Namespace) -> list[list[object]]:
    """One server for each size of the store, so that their measurements can be interleaved."""
    measurements, sizes = {}, (100, options.stored_jobs)
    with contextlib.ExitStack() as stack:
        for size in sizes:
            url, _ = stack.enter_context(create_store(kind))
            server = stack.enter_context(Server(model, "--job-store", url)).wait_until_ready()
            job = server.client.post("/v1/predictions", json={}, headers={"Prefer": "wait"}).json()
            copy_job(url, job["id"], size - 1)
            paths = {"Poll": job["urls"]["get"], "Download": job["output"][0], "List": "/v1/predictions"}
            measurements |= {f"{name} {size}": partial(measure_latency, server, "GET", paths[name]) for name in paths}
            options_to_run = {"json": {"input": {"steps": 1}}, "headers": {"Prefer": "wait"}}
            measurements[f"Run {size}"] = partial(measure_latency, server, "POST", "/v1/predictions", **options_to_run)
        latencies = measure_medians(measurements, options.rounds)
    return [[kind, name, *(f"{latencies[f'{name} {size}']:.2f}" for size in sizes)] for name in (*paths, "Run")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["failover", "polling"])
    parser.add_argument("--stores", nargs="+", choices=["postgresql", "sqlite"], default=["postgresql", "sqlite"])
    parser.add_argument("--jobs", type=int, default=2000, help="for failover")
    parser.add_argument("--kills", type=int, default=10, help="for failover")
    parser.add_argument("--steps", type=int, default=20, help="for failover")
    parser.add_argument("--stored-jobs", type=int, default=100_000, help="for polling")
    parser.add_argument("--rounds", type=int, default=5, help="for polling")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_tiny_unet(model := Path(directory, "tiny"))
        if options.benchmark == "failover":
            header = "Store", "Replicas", "Kills", "Ended once, with the solo pixels", "Not acknowledged", "Interrupted"
            print_table(header, (measure_failover(model, kind, options) for kind in options.stores))
        else:
            rows = [row for kind in options.stores for row in measure_polling(model, kind, options)]
            print_table(("Store", "Request", "ms with 100 jobs", f"ms with {options.stored_jobs:,}"), rows)


if __name__ == "__main__":
    main()
