"""Two replicas behind HAProxy under load: kills one, then does a rolling restart. Fails if a request is lost."""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.load_generator import create_session, run_load, send_request
from benchmarks.report import print_table
from testing.engines import MIXED_REQUESTS
from testing.server import ROOT, Server, wait_until
from testing.tiny_pipelines import save_tiny_unet

CLIENT_COUNT = 16
MAX_REQUESTS = 100_000
EVENT_TIMEOUT = 600
CORRECT = "correct"
# In an HAProxy log line, a plus sign before the retry count marks a redispatch to another replica.
REDISPATCH_PATTERN = re.compile(r" \d+/\d+/\d+/\d+/\+\d+ ")


class Replica:
    """A server that restarts on the same port."""

    def __init__(self, stack: contextlib.ExitStack, work_directory: Path, port: int) -> None:
        self._stack = stack
        self._arguments = (work_directory / "model", "--device", "cpu", "--cache-dir", work_directory)
        self._port = port
        self._start_server()

    def restart(self, stop_signal: signal.Signals) -> None:
        """Signal the server while it has requests in flight, and return once HAProxy routes to its replacement."""
        wait_until(lambda: self.server.get_metric("waiting_work_seconds") > 0)
        self.server.process.send_signal(stop_signal)
        exit_code = self.server.wait_for_exit()
        assert stop_signal == signal.SIGKILL or exit_code == 0, f"the drain ended with exit code {exit_code}"
        self._start_server()
        wait_until(lambda: self.server.get_metric("images_total") >= 10 * CLIENT_COUNT)

    def _start_server(self) -> None:
        self.server = self._stack.enter_context(Server(*self._arguments, port=self._port)).wait_until_ready()


class VerifyingLoad:
    """Clients that never retry, and compare each response with the images that its request gives in isolation."""

    def __init__(self, url: str, expected_images: list[list[dict]]) -> None:
        self._url = url
        cases = itertools.cycle(zip(MIXED_REQUESTS, expected_images, strict=True))
        self._pending = itertools.islice(cases, MAX_REQUESTS)

    async def run_until_done(self, event: asyncio.Future[None]) -> tuple[Counter[str], float]:
        """Send requests until `event` is done. Return the outcome counts and the maximum latency in seconds."""
        outcomes: Counter[str] = Counter()
        latencies = []

        async def run_client() -> None:
            while not event.done():
                fields, expected = next(self._pending, (None, None))
                assert fields, f"the events took longer than MAX_REQUESTS={MAX_REQUESTS} requests"
                start = time.perf_counter()
                outcome = await _get_outcome(session, fields, expected)
                outcomes[outcome] += 1
                latencies.append(time.perf_counter() - start)

        async with create_session(self._url) as session, asyncio.timeout(EVENT_TIMEOUT):
            await asyncio.gather(event, *(run_client() for _ in range(CLIENT_COUNT)))
        return outcomes, max(latencies)


async def _get_outcome(session: aiohttp.ClientSession, fields: dict, expected_images: list[dict]) -> str:
    try:
        response = await send_request(session, fields)
    except aiohttp.ClientError as error:
        return type(error).__name__
    if response.status != 200:
        return f"status {response.status}"
    return CORRECT if response.body["images"] == expected_images else "image mismatch"


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def start_haproxy(executable: str, config_path: Path, ports: list[int], log_path: Path) -> Iterator[str]:
    """Listen on `ports[0]`, balance over the other two, and yield the URL."""
    variables = ("LISTEN", "REPLICA_1", "REPLICA_2")
    addresses = {variable: f"127.0.0.1:{port}" for variable, port in zip(variables, ports, strict=True)}
    with log_path.open("w") as log:
        process = subprocess.Popen([executable, "-f", config_path], env=addresses, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(ports[0]))
        assert process.poll() is None, log_path.read_text()
        yield f"http://{addresses['LISTEN']}"
    finally:
        process.kill()
        process.wait()


async def inject_faults(load: VerifyingLoad, replicas: list[Replica], log_path: Path) -> tuple[list, Counter[str]]:
    """Return a table row for each event, and the counts of the failed requests' outcomes."""
    events = {
        "None": lambda: time.sleep(2),
        "SIGKILL to replica 1, then restart": lambda: replicas[0].restart(signal.SIGKILL),
        "SIGTERM to replica 2, then restart": lambda: replicas[1].restart(signal.SIGTERM),
        "SIGTERM to replica 1, then restart": lambda: replicas[0].restart(signal.SIGTERM),
    }
    rows, failures, total_redispatches = [], Counter(), 0
    for title, event in events.items():
        outcomes, max_latency = await load.run_until_done(asyncio.ensure_future(asyncio.to_thread(event)))
        redispatches = len(REDISPATCH_PATTERN.findall(await asyncio.to_thread(log_path.read_text))) - total_redispatches
        total_redispatches += redispatches
        request_count = outcomes.total()
        del outcomes[CORRECT]
        rows.append((title, request_count, redispatches, outcomes.total(), f"{max_latency:.2f}"))
        failures += outcomes
    return rows, failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "docker/haproxy.cfg")
    options = parser.parse_args()
    executable = shutil.which("haproxy", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if not executable:
        sys.exit("HAProxy is not installed. On Debian: apt-get install haproxy")

    with contextlib.ExitStack() as stack:
        work_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_tiny_unet(work_directory / "model")
        ports, log_path = find_free_ports(3), work_directory / "haproxy.log"
        replicas = [Replica(stack, work_directory, port) for port in ports[1:]]
        responses = run_load(replicas[0].server.url, MIXED_REQUESTS, 1).responses
        url = stack.enter_context(start_haproxy(executable, options.config, ports, log_path))
        load = VerifyingLoad(url, [response.body["images"] for response in responses])
        rows, failures = uvloop.run(inject_faults(load, replicas, log_path))

    print_table(("Event", "Requests", "Redispatched", "Failed or wrong", "Maximum latency, s"), rows)
    if failures:
        sys.exit(f"Failed requests by outcome: {dict(failures)}")


if __name__ == "__main__":
    main()
