"""Exceeds each limit of a server whose memory is capped, and requires the rejection within a second."""

import contextlib
import json
import socket
import struct
import tempfile
import time
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from PIL import Image

from benchmarks.health_monitor import MAX_HEALTH_SECONDS, HealthMonitor
from testing.images import image_to_base64, image_to_bytes, make_smooth_image
from testing.server import Server, wait_until
from testing.tiny_pipelines import make_stable_diffusion, save_pipeline, save_tiny_unet

MEBIBYTE = 2**20
MEMORY_HEADROOM_MB = 400
MAX_REJECTION_SECONDS = 1.0
CLIENT_TIMEOUT, DRAIN_TIMEOUT, MAX_CONNECTIONS = 5, 1, 64
OPTIONS = {
    "--max-queue": 200,
    "--max-wait": 0.5,
    "--max-memory-mb": 64,
    "--max-connections": MAX_CONNECTIONS,
    "--client-timeout": CLIENT_TIMEOUT,
    "--drain-timeout": DRAIN_TIMEOUT,
    "--hang-timeout": 600,  # The worker is suspended, so that accepted requests stay queued.
}
HEADERS = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


class Case(NamedTuple):
    title: str
    send: Callable[[], tuple[int, str]]  # Returns the status and the body.
    expected_status: int
    expected_text: str
    allowed_seconds: float = 0  # The limit itself, if it is a timeout.


def post(server: Server, path: str = "/generate", **options: Any) -> tuple[int, str]:
    headers = {} if "files" in options else {"Content-Type": "application/json"}
    response = server.client.post(path, headers=headers, **options)
    return response.status_code, response.text


def open_connection(server: Server, data: bytes) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def read_response(connection: socket.socket) -> tuple[int, str]:
    response = b""
    with connection:
        while not response.partition(b"\r\n\r\n")[2] and (data := connection.recv(2**16)):
            response += data
    return int(response[9:12]), response.decode()


def encode_request(**fields: Any) -> bytes:
    body = json.dumps(fields).encode()
    return HEADERS + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def make_png_header(width: int, height: int) -> str:
    """Return a 1×1 PNG whose header declares another size, in base64. Decoding it would give another error."""
    file = bytearray(image_to_bytes(Image.new("RGB", (1, 1))))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return b64encode(file).decode()


def generate_request_cases(server: Server) -> Iterator[Case]:
    """The limits on one request."""
    for title, fields, status, text in [
        ("--max-steps", {"steps": 10**9}, 422, "max_steps"),
        ("--max-steps, as sigmas", {"sigmas": [1 + i / 1e4 for i in range(90_000, 0, -1)]}, 422, "max_steps"),
        ("--max-images", {"n": 10**9}, 422, "max_images"),
        ("Width and height", {"width": 10**9, "height": 10**9}, 422, "width="),
        ("Prompt tokens", {"model": "text", "prompt": "a " * 10_000}, 422, "max_prompt_tokens"),
        ("Prompt characters", {"model": "text", "prompt": "a" * 200_000}, 422, "20000 characters"),
        ("Image pixels", {"image": make_png_header(10_000, 10_000)}, 413, "picture_too_large"),
        ("Image side", {"image": make_png_header(16_384, 1)}, 413, "picture_too_large"),
        ("Mask pixels", {"image": make_png_header(8, 8), "mask": make_png_header(9000, 9000)}, 413, "mask"),
        ("Output pixels of an edit", {"image": make_png_header(8000, 6000), "n": 2}, 422, "n=2"),
    ]:
        yield Case(title, partial(post, server, json=fields), status, text)
    for title, prefix, unit, suffix, text in [
        ("JSON values", b'{"sigmas": [', b"1,", b"1]}", "values"),
        ("JSON nested lists", b'{"sigmas": [', b"[" * 500 + b"]" * 500 + b",", b"1]}", "values"),
        ("JSON depth", b"", b"[", b"", "values"),
        ("JSON repeated keys", b"{", b'"seed": 1,', b'"n": 1}', "strings"),
        ("JSON number length", b'{"seed": ', b"9", b"}", "characters"),
        ("JSON string length", b'{"sampler": "', b"x", b'"}', "characters"),
        ("A file that is no image", b'{"image": "', b"QUJD", b'"}', "not an image"),
    ]:
        body = prefix + unit * (60 * MEBIBYTE // len(unit)) + suffix
        yield Case(f"{title}, 60 MB", partial(post, server, content=body), 422, text)
    body = b'{"user": "' + b"x" * 60 * MEBIBYTE + b'"}'
    yield Case("`user`, 60 MB", partial(post, server, "/v1/images/generations", content=body), 400, "user")
    post_form = partial(post, server, "/v1/images/edits")
    yield Case("Form fields", partial(post_form, files=[("n", (None, "1"))] * 5000), 400, "fields")
    yield Case("Form text, 60 MB", partial(post_form, files={"user": (None, b"x" * 60 * MEBIBYTE)}), 400, "user")
    yield Case("--max-body-mb", partial(post, server, content=b" " * 65 * MEBIBYTE), 413, "max_body_mb")
    chunks = (b" " * MEBIBYTE for _ in range(80))
    yield Case("--max-body-mb, chunked", partial(post, server, content=chunks), 413, "max_body_mb")


def generate_connection_cases(server: Server) -> Iterator[Case]:
    def send_raw(data: bytes) -> tuple[int, str]:
        return read_response(open_connection(server, data))

    yield Case("Header bytes", partial(send_raw, HEADERS + b"X: " + b"x" * 70_000), 400, "")
    yield Case("Header count", partial(send_raw, HEADERS + b"X: x\r\n" * 1000), 400, "")
    yield Case("Pipelined requests", partial(send_raw, encode_request() * 100), 400, "")
    yield Case("--client-timeout", partial(send_raw, encode_request()[:-1]), 408, "slow_upload", CLIENT_TIMEOUT)


def generate_capacity_cases(server: Server) -> Iterator[Case]:
    """The limits on all requests together. The worker must be suspended."""

    @contextlib.contextmanager
    def hold_requests(requests: list[bytes], is_full: Callable[[], bool]) -> Iterator[None]:
        wait_until(lambda: server.get_metric("reserved_memory_bytes") == 0, timeout=30)
        with contextlib.ExitStack() as stack:
            for request in requests:
                stack.enter_context(open_connection(server, request))
                time.sleep(0.005)  # A health check would queue behind a burst of connections.
            wait_until(is_full, timeout=30)
            yield

    def is_reserved(megabytes: float) -> Callable[[], bool]:
        return lambda: server.get_metric("reserved_memory_bytes") >= megabytes * MEBIBYTE

    yield Case("`timeout`", partial(post, server, json={"timeout": 0.2}), 504, "deadline_passed", 0.2)
    with hold_requests([encode_request(n=64, steps=1)] * 3, lambda: server.get_metric("queue_depth") > 128):
        yield Case("--max-queue", partial(post, server, json={"n": 64, "steps": 1}), 429, "max_queue")
    with hold_requests([encode_request(n=64, steps=1000)], lambda: not server.is_idle()):
        yield Case("--max-wait", partial(post, server, json={"n": 64, "steps": 1000}), 429, "max_wait")
    edit = encode_request(image=image_to_base64(make_smooth_image(1400, 1400), "jpeg"), steps=1)
    with hold_requests([edit] * 2, is_reserved(29)):
        yield Case("--max-memory-mb", partial(post, server, json={"image": make_png_header(8000, 8000)}), 429, "memory")
    upload = HEADERS + b"Content-Length: %d\r\n\r\n" % (64 * MEBIBYTE) + b" " * 63 * MEBIBYTE
    with hold_requests([upload] * 4, is_reserved(4 * 63)):
        yield Case("All uploads together", partial(post, server, content=b" " * 8 * MEBIBYTE), 429, "uploads_full")
    rejection_count = server.get_metric("requests_total", status="429")
    requests = [encode_request(steps=1)] * MAX_CONNECTIONS
    with hold_requests(requests, lambda: server.get_metric("requests_total", status="429") > rejection_count):
        yield Case("--max-connections", partial(post, server, json={}), 429, "too_many_connections")


def build_drain_case(server: Server) -> Case:
    wait_until(server.is_idle)
    connection = open_connection(server, encode_request())
    wait_until(lambda: not server.is_idle())

    def drain() -> tuple[int, str]:
        server.process.terminate()
        return read_response(connection)

    return Case("--drain-timeout", drain, 503, "draining", DRAIN_TIMEOUT)


def measure_limits() -> Iterator[tuple[str, str]]:
    """Yield a row for each limit. After the last, raise if a rejection or a health check was too slow."""
    slow_titles = []

    def run_case(case: Case) -> tuple[str, str]:
        start = time.perf_counter()
        status, text = case.send()
        seconds = time.perf_counter() - start - case.allowed_seconds
        assert (status, case.expected_text in text) == (case.expected_status, True), (case.title, status, text)
        if seconds > MAX_REJECTION_SECONDS:
            slow_titles.append(case.title)
        return f"Limit: {case.title}", f"{status} in {seconds * 1e3:.0f} ms" + " after it expires" * bool(
            case.allowed_seconds
        )

    with tempfile.TemporaryDirectory() as directory:
        models = Path(directory, "tiny"), Path(directory, "text")
        save_tiny_unet(models[0])
        save_pipeline(make_stable_diffusion, models[1])
        with Server(*models, "--cache-dir", directory, *(item for pair in OPTIONS.items() for item in pair)) as server:
            (worker,) = server.wait_until_ready(timeout=300).get_workers()
            api_process = psutil.Process(server.process.pid)
            # Linux only. RLIMIT_AS would also count the address space that each thread reserves and never uses.
            memory_cap = api_process.memory_info().data + MEMORY_HEADROOM_MB * MEBIBYTE
            api_process.rlimit(psutil.RLIMIT_DATA, (memory_cap, memory_cap))
            monitor = HealthMonitor(server)
            worker.suspend()
            try:
                for generate_cases in (generate_request_cases, generate_connection_cases, generate_capacity_cases):
                    yield from map(run_case, generate_cases(server))
                health = monitor.stop()
                yield run_case(build_drain_case(server))
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
    yield f"Maximum latency of {health.probe_count} health checks meanwhile", f"{health.max_seconds * 1e3:.0f} ms"
    yield f"Peak RSS, capped at {MEMORY_HEADROOM_MB} MB above idle", f"{health.peak_rss_bytes / MEBIBYTE:.0f} MB"
    assert not slow_titles, f"rejected too slowly: {slow_titles}"
    assert (health.failure_count, health.max_seconds <= MAX_HEALTH_SECONDS) == (0, True), health
