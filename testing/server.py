"""Launches `sigmaserve serve` as a subprocess on loopback, and decodes its responses."""

import base64
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
SIGMASERVE = str(Path(sys.executable).with_name("sigmaserve"))
API_KEY = "a-key-for-tests"

_LISTENING_LINE = re.compile(r"Listening at http://\S+:(\d+);")  # Logged by sigmaserve.api.server.


def get_environment():
    """Return the environment of a subprocess that imports this checkout and the tests' `sitecustomize`."""
    paths = ROOT / "tests/support/inject", ROOT, ROOT / "server", ROOT / "models"
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def wait_until(condition, timeout=120):
    """Poll `condition` and return its first truthy result. `timeout`, in seconds, only ends a failing test."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after timeout={timeout} s"
        time.sleep(0.02)
    return result


def get_pixels(response):
    """Assert that a /generate response is a 200, and return its images as [n, height, width, channels]."""
    assert response.status_code == 200, response.text
    return decode_images(response.json())


def decode_images(body):
    files = (base64.b64decode(image["b64"]) for image in body["images"])
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])


def get_error(response, status):
    """Assert that `response` has `status` and the standard error body, and return the body's `error` object."""
    assert response.status_code == status, response.text
    assert response.json().keys() - {"detail"} == {"error"}  # The prediction routes repeat the message.
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"]
    assert "Traceback" not in response.text
    return response.json()["error"]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """A server process, started with `arguments` and killed when the `with` block exits."""

    def __init__(self, *arguments, env=None, api_key=None, port=0, descriptor_limits=None):
        """`descriptor_limits` is the soft and the hard limit on open files."""
        script = descriptor_limits and 'ulimit -Sn {} && ulimit -Hn {} && exec "$@"'.format(*descriptor_limits)
        self._log_file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._job_directory = tempfile.TemporaryDirectory()  # Never the user's own job store.
        env = {"SIGMASERVE_JOB_STORE": f"sqlite:///{self._job_directory.name}/jobs.sqlite"} | (env or {})
        self.process = subprocess.Popen(
            [
                *(["sh", "-c", script, "sh"] if script else []),
                SIGMASERVE,
                "serve",
                "--port",
                str(port),
                *map(str, arguments),
            ],
            env=get_environment() | ({"SIGMASERVE_API_KEY": api_key} if api_key else {}) | env,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._thread_pool = ThreadPoolExecutor(64)
        self._client = None

    def __enter__(self):
        return self

    def __exit__(self, error_type, error, traceback):
        if error_type:
            print(self.log[-2500:])
        self.process.kill()
        self.process.wait()
        self._thread_pool.shutdown(cancel_futures=True)
        if self._client:
            self._client.close()
        self._log_file.close()
        self._job_directory.cleanup()

    @property
    def log(self):
        """The server's stdout and stderr so far."""
        return Path(self._log_file.name).read_text(errors="replace")

    @property
    def port(self):
        return int(self._wait_while_running(lambda: _LISTENING_LINE.search(self.log))[1])

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def client(self):
        if self._client is None:
            # Idle connections expire before the minimum --client-timeout, so the server never closes one being reused.
            limits = httpx.Limits(keepalive_expiry=0.5)
            self._client = httpx.Client(
                base_url=self.url, headers=self._headers, timeout=300, limits=limits, trust_env=False
            )
        return self._client

    def generate(self, **fields):
        return self.client.post("/generate", json=fields)

    def stream_events(self, **fields):
        """Yield (name, data) for each server-sent event of a streamed request."""
        with self.client.stream("POST", "/generate", json=fields | {"stream": True}) as response:
            assert response.headers["content-type"] == "text/event-stream", response.read()
            lines = (line for line in response.iter_lines() if line and not line.startswith(":"))
            for name, data in zip(lines, lines, strict=True):
                yield name.removeprefix("event: "), json.loads(data.removeprefix("data: "))

    def submit(self, **fields):
        """Call `generate` in a background thread, and return the future of its response."""
        return self._thread_pool.submit(self.generate, **fields)

    def submit_and_wait_until_running(self, **fields):
        """Wait until the server is idle, call `submit`, and return once a worker has run a step of the request."""
        wait_until(self.is_idle)
        # A worker's outputs arrive in order, so after this request no step of an aborted one is left to be counted.
        self.generate(**fields | {"n": 1, "steps": 1}).raise_for_status()
        evaluations = self.get_metric("evaluations_total")
        future = self.submit(**fields)
        wait_until(lambda: self.get_metric("evaluations_total") > evaluations)
        return future

    def get_metric(self, name, **labels):
        """Return the sum of the samples of `sigmaserve_<name>` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"sigmaserve_{name}" and labels.items() <= sample.labels.items()
        )

    def get_log_records(self):
        """Parse the JSON log lines. A last line that is still being written is skipped."""
        return [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]

    def get_workers(self):
        return self._get_children("sigmaserve.worker")

    def get_image_processes(self):
        return self._get_children("sigmaserve.service.image_process")

    def is_idle(self):
        return self.get_metric("waiting_work_seconds") == 0

    def wait_until_ready(self, workers=1, timeout=120):
        """Wait until exactly `workers` workers are ready, and return `self`."""
        self._wait_while_running(lambda: self.get_metric("workers_ready") == workers, timeout)
        return self

    def wait_for_log(self, text):
        """Wait until the log contains `text`. A request's line is written after its response is sent."""
        wait_until(lambda: text in self.log)

    def wait_for_exit(self):
        """Wait until the process exits, and return its exit code."""
        return self.process.wait(120)

    def _get_children(self, module):
        children = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # Also raised for a zombie.
                if module in child.cmdline():
                    children.append(child)
        return children

    def _wait_while_running(self, condition, timeout=120):
        def check_condition():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(check_condition, timeout)
