"""A soak test of mixed requests, large edits, abandoned uploads and connection floods, with worker kills and a drain.

It fails on a lost request, a wrong image, a slow health check, a leak, or memory beyond the documented bound.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.health_monitor import MAX_HEALTH_SECONDS, HealthMonitor, HealthReport
from benchmarks.load_generator import create_session, run_load
from benchmarks.report import print_table
from testing.engines import MIXED_REQUESTS
from testing.images import image_to_base64, make_smooth_image
from testing.server import Server, wait_until
from testing.tiny_pipelines import save_tiny_unet

CLIENT_COUNT = 24
DESCRIPTOR_LIMIT = 1024
FLOOD_CONNECTION_COUNT = 1060
FLOOD_CONNECTIONS_PER_SECOND = 200  # A fifth of what the event loop can accept and answer.
KILLS_PER_FLOOD = 7
MAX_MEMORY_MB, MAX_BODY_MB = 1024, 16
MAX_RSS_GROWTH_MB = 30  # Over the second half. The heap fragments by about that much during the first flood.
RESPONSE_TIMEOUT_SECONDS = 120
SIZES = [(width, height) for width in (4, 10, 12, 16) for height in (6, 8, 14)]


class Case(NamedTuple):
    fields: dict[str, Any]
    expected_images: list[dict[str, Any]]  # The result of the request in isolation.


def build_workload() -> dict[str, tuple[float, list[dict[str, Any]]]]:
    """Return the weight and the requests of each kind."""

    def build_edit(width: int, height: int) -> list[dict[str, Any]]:
        image = image_to_base64(make_smooth_image(width, height), "jpeg", quality=100)
        return [{"image": image, "seed": 0, "steps": 3, "format": "jpeg"}]

    return {
        "fast model": (94.6, [{**fields, "seed": seed} for fields in MIXED_REQUESTS for seed in range(8)]),
        "other size": (2, [{"width": width, "height": height, "seed": 0, "steps": 3} for width, height in SIZES]),
        "slow model": (1, [{"model": "slow", "seed": seed, "steps": 2} for seed in range(4)]),
        "small edit": (1, build_edit(640, 480)),
        "12 MP edit": (0.35, build_edit(4000, 3000)),
        "48 MP edit": (0.05, build_edit(8000, 6000)),
        "abandoned upload": (1, []),
    }


def get_memory_bound_mb(connection_count: int) -> int:
    """The formula in docs/operations.md."""
    return 300 + MAX_MEMORY_MB + 8 * MAX_BODY_MB + connection_count


class SoakTest:
    """Compares each response with the images that its request gives in isolation, and counts the outcomes."""

    def __init__(self, server: Server, request_count: int, kill_count: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.extra_outcomes: Counter[str] = Counter()  # Of retries, floods and the drain.
        self._server, self._url, self._port = server, server.url, server.port
        self._request_count, self._kill_count = request_count, kill_count
        self._rng = random.Random(0)
        workload = build_workload()
        self._weights = [weight for weight, _ in workload.values()]
        self._cases: dict[str, list[Case]] = {}
        for kind, (_, requests) in workload.items():
            responses = run_load(self._url, requests, 1).responses
            self._cases[kind] = [
                Case(r, response.body["images"]) for r, response in zip(requests, responses, strict=True)
            ]

    async def run_half(self, half_index: int) -> None:
        """Send the first or the second half of the requests, with half of the kills."""
        request_count = (self._request_count + half_index) // 2
        kill_numbers = range(1, self._kill_count + 1)
        kill_numbers = kill_numbers[self._kill_count // 2 :] if half_index else kill_numbers[: self._kill_count // 2]
        pending = iter(self._rng.choices(list(self._cases), self._weights, k=request_count))

        async def run_client() -> None:
            for kind in pending:
                outcome = await (self._send_random_request(kind) if self._cases[kind] else self._abandon_upload())
                self.outcomes[outcome] += 1

        await asyncio.gather(
            self._kill_workers(kill_numbers, request_count), *(run_client() for _ in range(CLIENT_COUNT))
        )

    async def run_drain(self, monitor: HealthMonitor) -> HealthReport:
        """Send SIGTERM while every kind of request is unfinished. A last upload holds the drain open for `monitor`."""
        cases = [cases[0] for cases in self._cases.values() if cases] + self._cases["fast model"][:CLIENT_COUNT]
        body = json.dumps(cases[0].fields).encode()
        reader, writer = await self._start_upload(body, 1)
        (worker,) = self._server.get_workers()
        worker.suspend()
        async with create_session(self._url) as session:
            # A stream's headers show that its request has been accepted.
            streams = await asyncio.gather(
                *(session.post("/generate", json=c.fields | {"stream": True}) for c in cases)
            )
            self._server.process.terminate()
            worker.resume()
            for case, stream in zip(cases, streams, strict=True):
                events = [event.partition(b"\ndata: ") for event in (await stream.read()).split(b"\n\n")]
                images = [json.loads(data) for name, _, data in events if name == b"event: image"]
                is_correct = sorted(images, key=lambda image: image["seed"]) == case.expected_images
                self.extra_outcomes["correct during the drain" if is_correct else "FAILED: lost in the drain"] += 1
        report = monitor.stop()
        writer.write(body[1:])
        is_served = (await reader.readline()).startswith(b"HTTP/1.1 200")
        self.extra_outcomes["correct during the drain" if is_served else "FAILED: upload lost in the drain"] += 1
        writer.close()
        return report

    async def _send_random_request(self, kind: str) -> str:
        """Return the outcome. 10% of requests have a short deadline, and another 10% disconnect early."""
        case, fault_selector = self._rng.choice(self._cases[kind]), self._rng.random()
        has_deadline, disconnects = fault_selector < 0.1, fault_selector > 0.9
        short_timeout = self._rng.uniform(0.001, 0.2)
        case = case._replace(fields=case.fields | ({"timeout": short_timeout} if has_deadline else {}))
        try:
            async with asyncio.timeout(short_timeout if disconnects else RESPONSE_TIMEOUT_SECONDS):
                while (outcome := await self._send_request(case)).startswith("429"):
                    self.extra_outcomes[f"{outcome}, retried"] += 1
                    await asyncio.sleep(0.5)
        except TimeoutError:
            return "client disconnected" if disconnects else f"FAILED: no response, {kind}"
        return outcome if outcome == "deadline exceeded" else f"{outcome}: {kind}"

    async def _send_request(self, case: Case) -> str:
        """Each request has its own connection, since the server may close an idle one during a flood."""
        try:
            async with create_session(self._url) as session, session.post("/generate", json=case.fields) as response:
                body = await response.json()
        except aiohttp.ClientError as error:
            return f"FAILED: {type(error).__name__}"
        if response.status == 200:
            return "correct" if body["images"] == case.expected_images else "FAILED: image mismatch"
        if response.status == 504 and "timeout" in case.fields:
            return "deadline exceeded"
        return f"{'429' if response.status == 429 else 'FAILED:'} {body['error']['code']}"

    async def _abandon_upload(self) -> str:
        """Disconnect in the middle of a large edit's body, or shortly after its end."""
        body = json.dumps(self._cases[self._rng.choice(["12 MP edit", "48 MP edit"])][0].fields).encode()
        _, writer = await self._start_upload(body, self._rng.choice([len(body), self._rng.randrange(len(body))]))
        with contextlib.suppress(ConnectionError):
            await writer.drain()
        await asyncio.sleep(self._rng.uniform(0, 0.1))
        writer.close()
        return "upload abandoned"

    async def _start_upload(self, body: bytes, byte_count: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        headers = b"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: %d" % len(body)
        writer.write(b"POST /generate HTTP/1.1\r\n%b\r\n\r\n%b" % (headers, body[:byte_count]))
        return reader, writer

    async def _kill_workers(self, kill_numbers: range, request_count: int) -> None:
        """Spread the kills evenly over the next `request_count` requests."""
        initial_count = self.outcomes.total()
        for index, kill_number in enumerate(kill_numbers, 1):
            due_count = initial_count + index * request_count / (len(kill_numbers) + 1)
            while self.outcomes.total() < due_count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await asyncio.to_thread(self._server.wait_until_ready)
            (worker,) = self._server.get_workers()
            if kill_number % KILLS_PER_FLOOD == 1:
                await self._kill_during_flood(worker)
            else:
                worker.kill()
            await asyncio.to_thread(self._wait_for_restart, kill_number)

    async def _kill_during_flood(self, worker: psutil.Process) -> None:
        """Hold more connections than the descriptor limit allows, each with a request, and then kill `worker`."""
        case = self._cases["fast model"][-1]
        body = json.dumps(case.fields).encode()
        worker.suspend()
        connections = []
        for _ in range(FLOOD_CONNECTION_COUNT):
            connections.append(await self._start_upload(body, len(body)))
            await asyncio.sleep(1 / FLOOD_CONNECTIONS_PER_SECOND)
        worker.kill()
        for reader, writer in connections:
            status = (await asyncio.wait_for(reader.readline(), RESPONSE_TIMEOUT_SECONDS))[9:12].decode()
            self.extra_outcomes[f"{'' if status in ('200', '429') else 'FAILED: '}status {status} in a flood"] += 1
            writer.close()

    def _wait_for_restart(self, restart_count: int) -> None:
        wait_until(lambda: self._server.get_metric("worker_restarts_total") >= restart_count)


def measure_idle_state(server: Server) -> tuple[float, int]:
    """Return the API process's RSS in MB, and its descriptors apart from the sockets of image processes."""
    wait_until(lambda: server.wait_until_ready().is_idle() and server.get_metric("reserved_memory_bytes") == 0)
    api_process = psutil.Process(server.process.pid)
    return api_process.memory_info().rss / 2**20, api_process.num_fds() - len(server.get_image_processes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * DESCRIPTOR_LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    with tempfile.TemporaryDirectory() as directory:
        models = Path(directory, "fast"), Path(directory, "slow")
        save_tiny_unet(models[0])
        save_tiny_unet(models[1], sample_size=32, block_out_channels=(64, 128))
        limits = "--max-memory-mb", MAX_MEMORY_MB, "--max-body-mb", MAX_BODY_MB
        arguments = *models, *limits, "--deterministic", "--cache-dir", directory
        with Server(*arguments, descriptor_limits=(DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT)) as server:
            soak = SoakTest(server.wait_until_ready(), options.requests, options.kills)
            _, initial_descriptors = measure_idle_state(server)
            start, monitor = time.perf_counter(), HealthMonitor(server)
            uvloop.run(soak.run_half(0))
            middle_rss, _ = measure_idle_state(server)
            uvloop.run(soak.run_half(1))
            # The monitor's probe may hold one more descriptor.
            wait_until(lambda: measure_idle_state(server)[1] <= initial_descriptors + 1, timeout=30)
            final_rss, final_descriptors = measure_idle_state(server)
            restart_count = server.get_metric("worker_restarts_total")
            health = uvloop.run(soak.run_drain(monitor))
            exit_code, has_traceback = server.wait_for_exit(), "Traceback" in server.log
    peak_rss, memory_bound = health.peak_rss_bytes / 2**20, get_memory_bound_mb(health.peak_descriptor_count)
    outcomes = soak.outcomes + soak.extra_outcomes
    rows = [
        ("worker restarts", f"{restart_count:.0f}"),
        (f"slowest of {health.probe_count} health checks", f"{health.max_seconds * 1e3:.0f} ms"),
        ("API process RSS at its peak, and the bound", f"{peak_rss:.0f} MB, {memory_bound} MB"),
        ("API process RSS when idle, halfway and at the end", f"{middle_rss:.0f} MB, {final_rss:.0f} MB"),
        (
            "descriptors before, at the peak and after",
            f"{initial_descriptors}, {health.peak_descriptor_count}, {final_descriptors}",
        ),
        ("duration", f"{time.perf_counter() - start:.0f} s"),
    ]
    print_table(("Outcome", "Count"), [*outcomes.most_common(), *rows])
    assert not any(outcome.startswith("FAILED") for outcome in outcomes), "a request was lost"
    assert (soak.outcomes.total(), restart_count) == (options.requests, options.kills)
    assert (exit_code, has_traceback, health.failure_count) == (0, False, 0)
    assert peak_rss <= memory_bound, "the API process exceeded its memory bound"
    assert health.max_seconds <= MAX_HEALTH_SECONDS, "a health check was too slow"
    assert final_rss - middle_rss < MAX_RSS_GROWTH_MB, "the API process leaks memory"


if __name__ == "__main__":
    main()
