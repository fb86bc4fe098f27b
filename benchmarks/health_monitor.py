"""Probes a server's health and memory from its own process, so that a busy load generator adds no latency."""

import http.client
import json
import select
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

MAX_HEALTH_SECONDS = 0.1
_INTERVAL_SECONDS = 0.02


class HealthReport(NamedTuple):
    probe_count: int
    failure_count: int
    max_seconds: float
    peak_rss_bytes: int  # Of the API process.
    peak_descriptor_count: int


class HealthMonitor:
    """Starts probing `server` at once, with a new connection each time."""

    def __init__(self, server) -> None:
        command = [sys.executable, "-P", __file__, str(server.port), str(server.process.pid)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def stop(self) -> HealthReport:
        return HealthReport(*json.loads(self._process.communicate()[0]))


def probe_health(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/health/live")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def main() -> None:
    port, api_process = int(sys.argv[1]), psutil.Process(int(sys.argv[2]))
    samples = []
    while not select.select([sys.stdin], [], [], _INTERVAL_SECONDS)[0]:
        start = time.perf_counter()
        is_healthy = probe_health(port)
        samples.append((is_healthy, time.perf_counter() - start, api_process.memory_info().rss, api_process.num_fds()))
    results, *measurements = zip(*samples, strict=True)
    print(json.dumps([len(results), results.count(False), *map(max, measurements)]))


if __name__ == "__main__":
    main()
