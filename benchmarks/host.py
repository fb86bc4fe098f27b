"""CPU time outside the worker, with a network that costs nothing: HTTP against a bare FastAPI route, and `generate`."""

import argparse
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks.load_generator import run_load
from benchmarks.report import measure_medians, print_table
from testing.server import wait_until

_REQUEST_COUNTS = {1: 2000, 64: 120}  # By n, for each round. The OS counts CPU time in units of 10 ms.
# At 8×8 no plan applies and encoding costs little, so the overhead shows most.
_SIZES = {"32×32": {}, "8×8": {"width": 8, "height": 8}}


@contextlib.contextmanager
def start_server(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    """Run `python -m *arguments PORT` with its log in a file. Yield its URL and its process once it generates."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-m", *arguments, str(port)]

    def is_ready() -> bool:
        assert process.poll() is None, Path(log_file.name).read_text()
        with contextlib.suppress(httpx.ConnectError):
            return httpx.post(f"{url}/generate", json={"n": 1, "seed": 0}, timeout=60, trust_env=False).is_success
        return False

    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log_file:
        environment = os.environ | {"SIGMASERVE_JOB_STORE": f"sqlite:///{directory}/jobs.sqlite"}
        process = psutil.Popen(command, stderr=log_file, env=environment)
        try:
            wait_until(is_ready)
            yield url, process
        finally:
            process.kill()
            process.wait()


def get_cpu_seconds(server: psutil.Process) -> dict[int, float]:
    """Return the user and system time of all threads, by process id, for each process but the worker."""
    processes = (process for process in (server, *server.children()) if "worker" not in process.cmdline())
    return {process.pid: sum(process.cpu_times()[:2]) for process in processes}


def measure_microseconds(url: str, server: psutil.Process, size: str, n: int, client_count: int) -> float:
    """Return the CPU time of the busiest process for one image."""
    requests = [{"n": n, "seed": index * n, **_SIZES[size]} for index in range(_REQUEST_COUNTS[n])]
    before = get_cpu_seconds(server)
    result = run_load(url, requests, client_count)
    assert all(len(response.body["images"]) == n for response in result.responses)
    seconds = max(after - before.get(pid, 0) for pid, after in get_cpu_seconds(server).items())
    return seconds / (len(requests) * n) * 1e6


def print_http_table(round_count: int) -> None:
    rows = []
    with (
        start_server("benchmarks.free_network", "serve", "--port") as server,
        start_server("benchmarks.bare_route") as bare_route,
    ):
        for load in itertools.product(_SIZES, _REQUEST_COUNTS, (16, 1)):
            measurements = {"sigmaserve": server, "bare route": bare_route}
            measurements = {name: partial(measure_microseconds, *side, *load) for name, side in measurements.items()}
            server_time, bare_time = measure_medians(measurements, round_count).values()
            rows.append((*load, f"{server_time:.0f}", f"{bare_time:.0f}", f"{server_time / bare_time:.2f}×"))
    print_table(("Size", "n", "Clients", "sigmaserve, µs an image", "Bare route, µs an image", "Ratio"), rows)


def measure_generate_command(image_count: int, *arguments: str) -> tuple[str, str]:
    """Return the seconds from start to exit, and the CPU seconds of the command's own process."""
    with tempfile.TemporaryDirectory() as directory:
        options = "--out", directory, "--seeds", f"0-{image_count - 1}", *arguments
        start = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, "-m", "benchmarks.free_network", "generate", *options], stdout=subprocess.DEVNULL
        )
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # A process that is not reaped keeps its times.
        seconds, cpu_seconds = time.perf_counter() - start, sum(process.cpu_times()[:2])
        assert process.wait() == 0
        assert len(list(Path(directory, "images").iterdir())) == image_count
    return f"{seconds:.1f}", f"{cpu_seconds:.1f}"


def print_generate_table(image_count: int) -> None:
    with start_server("benchmarks.free_network", "serve", "--port") as (url, _):
        cases = {"`--no-npz`": ["--no-npz"], "With the .npz": [], "`--no-npz --server`": ["--no-npz", "--server", url]}
        rows = [(title, *measure_generate_command(image_count, *arguments)) for title, arguments in cases.items()]
    print_table((f"`generate`, {image_count:,} files", "Seconds", "CPU seconds of the command"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the HTTP table")
    parser.add_argument("--files", type=int, default=50_000, help="0 skips the `generate` table")
    options = parser.parse_args()
    if options.rounds:
        print_http_table(options.rounds)
    if options.files:
        print_generate_table(options.files)


if __name__ == "__main__":
    main()
