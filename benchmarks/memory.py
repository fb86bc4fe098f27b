"""Measures the resident set size (RSS) of commands and servers."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Iterator

import psutil

from testing.server import Server


def measure_peak_megabytes(process: subprocess.Popen) -> tuple[float, float]:
    """Wait until `process` exits with code 0. Return its peak RSS, and the peak total RSS of its children."""
    parent_peak = children_peak = 0
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent_peak = max(parent_peak, parent.memory_info().rss)
            children_peak = max(children_peak, sum(child.memory_info().rss for child in parent.children()))
        time.sleep(0.05)
    assert process.returncode == 0, f"{process.args} exited with code {process.returncode}"
    return parent_peak / 1e6, children_peak / 1e6


def get_resident_gigabytes(server: Server) -> float:
    """Return the total RSS of the API process and its workers."""
    return sum(usage.rss for usage in _get_memory_usage(server)) / 1e9


@contextlib.contextmanager
def sample_private_gigabytes(server: Server) -> Iterator[list[float]]:
    """Yield a list that gains a sample every 0.1 s: the server's total RSS minus reclaimable file-backed pages."""
    samples, stop = [], threading.Event()

    def append_samples() -> None:
        while not stop.wait(0.1):
            with contextlib.suppress(psutil.NoSuchProcess):
                usages = _get_memory_usage(server)
                samples.append(sum(usage.rss - getattr(usage, "shared", 0) for usage in usages) / 1e9)

    threading.Thread(target=append_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def _get_memory_usage(server: Server) -> list:
    return [process.memory_info() for process in (psutil.Process(server.process.pid), *server.get_workers())]
