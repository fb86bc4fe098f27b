"""One admission rule: connections, large images and unread responses are bounded, cancellable and drained."""

import contextlib
import io
import json
import resource
import signal
import socket

import numpy as np
import psutil
import pytest
from PIL import Image

from testing.images import image_to_base64, make_right_half_mask, make_smooth_image
from testing.server import get_error, get_pixels, is_running, wait_until
from tests.integration.test_clients import HEADERS, LONG_REQUEST, open_connection, send_request
from tests.support.faulty import start_faulty_server

REQUEST = {"class_label": "none", "seed": 1, "steps": 2}
LARGE_IMAGE = make_smooth_image(2000, 1100)  # Large enough for an image process.
LARGE_EDIT = REQUEST | {"image": image_to_base64(LARGE_IMAGE, "jpeg")}
HEALTH_CHECK = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--max-memory-mb", 64, "--max-wait", 1e6
    with start_faulty_server(tmp_path_factory.mktemp("faulty"), *options, descriptor_limits=(256, 1024)) as server:
        yield server.wait_until_ready()


def open_slow_connection(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def make_incompressible_edit():
    """Its response has 8 MB, which is more than the socket buffers hold."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1400, 1400, 3), np.uint8))
    return REQUEST | {"image": image_to_base64(noise, "bmp"), "strength": 0}


@contextlib.contextmanager
def suspend_image_processes(server):
    """Start both image processes and suspend them, so that every large edit stays in its decoding stage."""

    def start_processes():
        for future in [server.submit(**LARGE_EDIT) for _ in range(2)]:
            future.result().raise_for_status()
        return len(server.get_image_processes()) == 2

    wait_until(start_processes)
    processes = server.get_image_processes()
    for process in processes:
        process.suspend()
    try:
        yield processes
    finally:
        for process in filter(is_running, processes):
            process.resume()


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_soft_descriptor_limit_is_raised(server):
    assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)


def test_connections_beyond_the_descriptor_limit_get_429_and_a_worker_is_still_replaced(server):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
    (worker,) = server.get_workers()
    worker.suspend()
    with contextlib.ExitStack() as stack:
        connections = [send_request(stack.enter_context(open_connection(server)), REQUEST) for _ in range(1060)]
        with open_connection(server) as connection:
            connection.sendall(HEALTH_CHECK + b"\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"
        worker.kill()
        statuses = [connection.recv(12)[-3:] for connection in connections]
    assert set(statuses) == {b"200", b"429"}
    assert statuses.count(b"200") > 300


def test_idle_connections_make_room_for_new_ones(server):
    with contextlib.ExitStack() as stack:
        oldest, *_ = [stack.enter_context(open_connection(server)) for _ in range(460)]
        assert send_request(stack.enter_context(open_connection(server)), REQUEST).recv(12) == b"HTTP/1.1 200"
        headers, _, body = oldest.makefile("rb").read().partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 429")
    assert json.loads(body)["error"]["code"] == "too_many_connections"


@pytest.mark.parametrize(
    "data",
    [
        HEALTH_CHECK + b"a: b\r\n" * 1000 + b"\r\n",
        HEADERS + b"Transfer-Encoding: chunked\r\n\r\n0\r\n" + b"Trailer: b\r\n" * 1000,
        (HEALTH_CHECK + b"\r\n") * 100,
    ],
    ids=["headers", "trailers", "pipelined requests"],
)
def test_connection_state_is_bounded(server, data):
    with open_connection(server) as connection:
        connection.sendall(data)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_disconnect_aborts_a_request_that_has_another_pipelined_behind_it(server):
    body = json.dumps(LONG_REQUEST | {"n": 64}).encode()
    with open_connection(server) as connection:
        connection.sendall(HEADERS + b"Content-Length: %d\r\n\r\n%b%b\r\n" % (len(body), body, HEALTH_CHECK))
        wait_until(lambda: not server.is_idle())
    wait_until(server.is_idle)


@pytest.mark.parametrize("size", [{}, {"width": 8}], ids=["source size", "resized"])
def test_image_process_keeps_the_unmasked_pixels(server, size):
    mask = image_to_base64(make_right_half_mask(*LARGE_IMAGE.size))
    (pixels,) = get_pixels(server.generate(**REQUEST, **size, image=image_to_base64(LARGE_IMAGE), mask=mask))
    expected = np.asarray(LARGE_IMAGE.resize(pixels.shape[1::-1], Image.Resampling.LANCZOS))
    middle = pixels.shape[1] // 2
    assert np.array_equal(pixels[:, :middle], expected[:, :middle])
    assert not np.array_equal(pixels[:, middle:], expected[:, middle:])
    assert server.get_image_processes()


def test_error_in_an_image_process_names_its_field(server):
    error = get_error(server.generate(**REQUEST, image=LARGE_EDIT["image"][:10_000]), 422)
    assert (error["param"], error["message"]) == ("image", "image is corrupt or truncated.")


@pytest.mark.parametrize("path", ["/generate", "/resolve"])
def test_disconnect_kills_the_decoding_process_and_large_edits_delay_no_small_edit(server, path):
    with suspend_image_processes(server) as processes:
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                send_request(stack.enter_context(open_connection(server)), LARGE_EDIT, path)
            wait_until(lambda: server.get_metric("reserved_memory_bytes") > 3 * 8 * 2000 * 1100)
            assert get_error(server.generate(**LARGE_EDIT), 429)["code"] == "uploads_full"
            assert server.generate(**REQUEST, image=image_to_base64(make_smooth_image(8, 8))).status_code == 200
        wait_until(lambda: not any(map(is_running, processes)))
    wait_until(lambda: server.get_metric("reserved_memory_bytes") == 0)


def test_deadline_covers_an_image_process(server):
    with suspend_image_processes(server):
        assert get_error(server.generate(**LARGE_EDIT, timeout=0.3), 504)["code"] == "deadline_passed"
        wait_until(lambda: server.get_metric("reserved_memory_bytes") == 0)


def test_long_user_field_is_rejected(server):
    response = server.client.post("/v1/images/generations", json=REQUEST | {"user": "x" * 2**20})
    assert get_error(response, 400)["param"] == "user"


def test_unread_response_stays_in_the_memory_budget(server):
    edit = make_incompressible_edit()
    with send_request(open_slow_connection(server), edit) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert get_error(server.generate(**edit), 429)["code"] == "uploads_full"
    wait_until(lambda: server.generate(**edit).status_code == 200)


def test_reader_that_never_stalls_but_exceeds_client_timeout_is_disconnected(tmp_path):
    with start_faulty_server(tmp_path, "--client-timeout", 1) as server:
        with open_connection(server.wait_until_ready()) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            send_request(connection, make_incompressible_edit() | {"n": 4})
            received = io.BytesIO()
            with contextlib.suppress(ConnectionResetError):  # At one read for each poll, 31 MB take over 10 s.
                wait_until(lambda: not received.write(connection.recv(2**16)))
        assert received.tell() < 4 * 1400 * 1400 * 4


def test_drain_waits_for_image_processes_and_unread_responses(tmp_path):
    with start_faulty_server(tmp_path, "--drain-timeout", 600) as server:
        with send_request(open_slow_connection(server.wait_until_ready()), make_incompressible_edit()) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            with suspend_image_processes(server) as processes:
                reserved_bytes = server.get_metric("reserved_memory_bytes")
                futures = [server.submit(**LARGE_EDIT) for _ in range(3)]
                wait_until(lambda: server.get_metric("reserved_memory_bytes") > reserved_bytes + 3 * 8 * 2000 * 1100)
                for process in (server.process, *processes):
                    process.send_signal(signal.SIGTERM)
                wait_until(lambda: server.client.get("/health/ready").status_code == 503)
            assert [future.result().status_code for future in futures] == [200] * 3
            assert server.client.get("/health/live").status_code == 200
            assert json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])["images"]
        assert server.wait_for_exit() == 0
        wait_until(lambda: not any(map(is_running, processes)))


def test_stalled_upload_gets_503_when_the_drain_ends(tmp_path):
    with start_faulty_server(tmp_path, "--drain-timeout", 0) as server:
        with open_connection(server.wait_until_ready()) as connection:
            connection.sendall(HEADERS + b"Content-Length: 100\r\n\r\n{")
            wait_until(lambda: server.get_metric("reserved_memory_bytes"))
            server.process.terminate()
            assert connection.recv(12) == b"HTTP/1.1 503"
        assert server.wait_for_exit() == 0
