"""The default server under overload, with long and short requests mixed, after a worker crash, and at every limit."""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.limits import measure_limits
from benchmarks.load_generator import create_session, run_load, send_request
from benchmarks.report import print_table
from testing.server import Server, wait_until

REQUEST = {"sampler": "ddim", "steps": 10}
OVERLOAD_FACTOR = 10
WINDOW_SECONDS = 30
SHORT_REQUEST_COUNT = 15

Row = tuple[str, str]


class OverloadResult(NamedTuple):
    images_per_second: float
    rejection_latencies: list[float]
    health_latencies: list[float]
    rss_growth_bytes: int


async def run_open_loop_load(server: Server, requests_per_second: float) -> OverloadResult:
    """Send requests at a fixed rate. The measurement window starts at the first 429, when the queue is full."""
    rejection_latencies, health_latencies = [], []
    api_process = psutil.Process(server.process.pid)

    async def send_generate_request(session: aiohttp.ClientSession) -> None:
        response = await send_request(session, REQUEST)
        assert response.status in (200, 429), response
        if response.status == 429:
            rejection_latencies.append(response.seconds)

    async def check_health(session: aiohttp.ClientSession) -> None:
        start = time.perf_counter()
        async with session.get("/health/ready") as response:
            assert response.status == 200
        health_latencies.append(time.perf_counter() - start)

    def get_image_count() -> float:
        """Counts evaluations, because the images of a batch finish together, which would quantize the result."""
        return server.get_metric("evaluations_total") / REQUEST["steps"]

    gc.freeze()  # This process's garbage collection pauses would count as server latency.
    async with create_session(server.url) as session:
        tasks, window_start, initial_rss, initial_image_count = [], None, 0, 0.0
        load_start = time.perf_counter()
        for index in range(int(requests_per_second * 600)):
            await asyncio.sleep(load_start + index / requests_per_second - time.perf_counter())
            tasks.append(asyncio.create_task(send_generate_request(session)))
            if index % 5 == 0:
                tasks.append(asyncio.create_task(check_health(session)))
            if rejection_latencies and not window_start:
                initial_image_count = await asyncio.to_thread(get_image_count)
                window_start, initial_rss = time.perf_counter(), api_process.memory_info().rss
            if window_start and time.perf_counter() - window_start > WINDOW_SECONDS:
                break
        image_count = await asyncio.to_thread(get_image_count) - initial_image_count
        throughput = image_count / (time.perf_counter() - window_start)
        rss_growth = api_process.memory_info().rss - initial_rss
        for task in tasks:
            task.result() if task.done() else task.cancel()
        return OverloadResult(throughput, rejection_latencies, health_latencies, rss_growth)


def measure_overload(server: Server) -> Iterator[Row]:
    def measure_peak_throughput() -> float:
        wait_until(server.is_idle)
        return run_load(server.url, [REQUEST] * 64, 16).images_per_second

    initial_peak = measure_peak_throughput()
    throughput, rejections, health, rss_growth = uvloop.run(run_open_loop_load(server, OVERLOAD_FACTOR * initial_peak))
    mean_peak = statistics.mean([initial_peak, measure_peak_throughput()])
    yield f"Throughput at {OVERLOAD_FACTOR}× capacity, relative to the peak", f"{throughput / mean_peak:.0%}"
    yield f"Maximum latency of {len(health)} health checks during overload", f"{max(health) * 1e3:.0f} ms"
    yield f"Maximum latency of {len(rejections)} responses with status 429", f"{max(rejections) * 1e3:.0f} ms"
    yield f"RSS growth of the API process over {WINDOW_SECONDS} s with a full queue", f"{rss_growth / 1e6:.1f} MB"


def measure_fairness(server: Server) -> Iterator[Row]:
    def measure_median_latency() -> float:
        responses = run_load(server.url, [REQUEST] * SHORT_REQUEST_COUNT, 1).responses
        return statistics.median(response.seconds for response in responses)

    idle_latency = measure_median_latency()
    long_request = server.submit_and_wait_until_running(steps=1000, n=64, timeout=15)
    initial_evaluations = server.get_metric("evaluations_total")
    loaded_latency = measure_median_latency()
    short_evaluations = SHORT_REQUEST_COUNT * REQUEST["steps"]
    long_evaluations = server.get_metric("evaluations_total") - initial_evaluations - short_evaluations
    long_request.result()
    yield "Latency of 10 steps during 1,000 steps × 64 images, against idle", f"{loaded_latency / idle_latency:.1f}×"
    yield f"The long request's evaluations during the short requests' {short_evaluations}", f"{long_evaluations:.0f}"


def measure_worker_recovery(server: Server) -> Iterator[Row]:
    start = time.perf_counter()
    server.get_workers()[0].kill()
    wait_until(lambda: server.get_metric("workers_ready") == 0)
    yield "Time to detect a killed worker", f"{(time.perf_counter() - start) * 1e3:.0f} ms"
    server.wait_until_ready()
    yield "Time until its replacement is ready", f"{time.perf_counter() - start:.1f} s"


def measure_default_server() -> Iterator[Row]:
    with Server() as server:
        server.wait_until_ready()
        for measure in (measure_overload, measure_fairness, measure_worker_recovery):
            yield from measure(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits-only", action="store_true", help="only exceed each limit, on tiny models")
    load_rows = () if parser.parse_args().limits_only else measure_default_server()
    print_table(("Measurement", "Result"), chain(load_rows, measure_limits()))


if __name__ == "__main__":
    main()
