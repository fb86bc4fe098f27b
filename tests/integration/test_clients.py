"""Clients that disconnect, stall, overload the server, or send requests that must fail."""

import contextlib
import json
import socket
from concurrent.futures import as_completed

import numpy as np
import psutil
import pytest
from PIL import Image

from testing.images import image_to_base64
from testing.server import get_error, get_pixels, wait_until
from tests.support.faulty import start_faulty_server

REQUEST = {"class_label": "none", "seed": 1, "eta": 1, "steps": 100}
LONG_REQUEST = {"class_label": "slow", "steps": 1000}  # At least 50 s per image.
HEADERS = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    limits = ("--max-queue", 100, "--max-wait", 1e6, "--client-timeout", 2, "--max-body-mb", 1)
    with start_faulty_server(tmp_path_factory.mktemp("faulty"), *limits) as server:
        yield server.wait_until_ready()


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(shared_server.is_idle)
    assert shared_server.get_metric("worker_restarts_total") == 0


def open_connection(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def send_request(connection, fields, path="/generate"):
    body = json.dumps(fields).encode()
    connection.sendall(
        HEADERS.replace(b"/generate", path.encode()) + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    return connection


def assert_worker_is_idle(server):
    """Assert that the worker runs no aborted request, whose evaluations would be counted with a new request's."""
    # A worker's outputs arrive in order, so after this request every step from before an abort has been counted.
    assert server.generate(class_label="none", steps=1).status_code == 200
    evaluations = server.get_metric("evaluations_total")
    assert server.generate(class_label="none", steps=50).status_code == 200
    assert server.get_metric("evaluations_total") - evaluations == 50


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
def test_upgrade_header_is_ignored_and_the_body_is_read(server, connection, is_chunked):
    fields = REQUEST | {"steps": 2}
    expected = get_pixels(server.generate(**fields))
    headers = {"Content-Type": "application/json", "Connection": connection, "Upgrade": "h2c"}
    for padding in (0, 2**19):
        body = json.dumps(fields).encode() + b" " * padding
        response = server.client.post("/generate", content=iter([body]) if is_chunked else body, headers=headers)
        assert np.array_equal(get_pixels(response), expected)
    assert server.client.get("/health/live", headers=headers).status_code == 200


def test_upgrade_request_that_arrives_with_its_body_is_read(server):
    body = json.dumps(REQUEST | {"steps": 2}).encode()
    with open_connection(server) as connection:
        upgrade_headers = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
        connection.sendall(HEADERS + upgrade_headers + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_timeout_returns_504_and_frees_the_worker(server):
    expected = get_pixels(server.generate(**REQUEST))
    future = server.submit(**REQUEST)
    assert get_error(server.generate(**LONG_REQUEST, n=64, timeout=0.3), 504)["param"] == "timeout"
    assert np.array_equal(get_pixels(future.result()), expected)
    assert_worker_is_idle(server)


def test_disconnects_free_the_worker_and_the_queue(server):
    disconnect_count = server.get_metric("requests_total", status="499")
    with contextlib.ExitStack() as connections:
        for _ in range(90):  # More than a worker holds, so some requests are still queued.
            send_request(connections.enter_context(open_connection(server)), LONG_REQUEST)
        wait_until(lambda: server.get_metric("queue_depth") >= 70)
    wait_until(lambda: server.get_metric("requests_total", status="499") == disconnect_count + 90)
    assert server.is_idle()
    assert_worker_is_idle(server)


def test_full_queue_returns_429_while_health_checks_and_short_requests_succeed(server):
    with send_request(open_connection(server), LONG_REQUEST | {"n": 64}):
        wait_until(lambda: server.get_metric("queue_depth"))
        response = server.generate(n=64)
        assert get_error(response, 429)["type"] == "rate_limit_error"
        assert 1 <= int(response.headers["retry-after"]) <= 60
        assert server.client.get("/health/ready").status_code == 200
        assert server.generate(class_label="none", steps=3).status_code == 200


@pytest.mark.parametrize(("fault", "code"), [("nan", "not_finite"), ("out_of_memory", "out_of_memory")])
def test_failed_request_does_not_affect_other_requests(server, fault, code):
    expected = get_pixels(server.generate(**REQUEST))
    future = server.submit(**REQUEST)
    response = server.generate(class_label=fault, n=20)
    assert (get_error(response, 500)["code"], response.headers["x-should-retry"]) == (code, "false")
    assert np.array_equal(get_pixels(future.result()), expected)
    assert np.array_equal(get_pixels(server.generate(**REQUEST)), expected)


def test_oversized_content_length_is_rejected_before_the_body_is_sent(server):
    with open_connection(server) as connection:
        connection.sendall(HEADERS + b"Content-Length: 99999999999\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_oversized_chunked_body_is_rejected(server):
    with open_connection(server) as connection:
        connection.sendall(HEADERS + b"Transfer-Encoding: chunked\r\n\r\n")
        for _ in range(20):
            connection.sendall(b"10000\r\n" + b" " * 0x10000 + b"\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_large_uploads_share_a_memory_budget_that_exempts_small_requests(server):
    with contextlib.ExitStack() as connections:
        uploads = [connections.enter_context(open_connection(server)) for _ in range(6)]
        for upload in uploads:  # Each is one byte short, so it holds its memory until the client timeout.
            upload.sendall(HEADERS + b"Content-Length: 1000001\r\n\r\n" + b" " * 1_000_000)
        assert server.generate(class_label="none", steps=1).status_code == 200
        statuses = [upload.recv(12)[-3:] for upload in uploads]
    assert statuses.count(b"429") >= 2
    assert set(statuses) == {b"429", b"408"}


def test_oversized_headers_are_rejected(server):
    with open_connection(server) as connection:
        connection.sendall(HEADERS + b"X-Padding: " + b"x" * 70_000)
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("data", [b"", HEADERS], ids=["no data", "incomplete headers"])
def test_client_that_stops_sending_is_disconnected(server, data):
    with open_connection(server) as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(data)
        assert connection.recv(4096) == b""


def test_request_may_run_longer_than_client_timeout(server):
    assert server.generate(class_label="slow", steps=75).status_code == 200


def test_client_that_never_reads_is_disconnected_and_blocks_no_other(tmp_path):
    (tmp_path / "large").touch()
    with start_faulty_server(tmp_path, "--client-timeout", 2) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.wait_until_ready().port))
        send_request(connection, {"class_label": "none", "n": 24, "steps": 4})
        wait_until(lambda: server.get_metric("requests_total", route="/generate", status="200"))
        assert server.generate(class_label="none", steps=1).status_code == 200
        process, address = psutil.Process(server.process.pid), connection.getsockname()
        wait_until(lambda: all(tuple(entry.raddr) != address for entry in process.net_connections()), timeout=30)


def test_repeated_requests_leak_no_file_descriptors_or_metric_series(server):
    def send_requests_and_count_metric_lines(indices):
        disconnect_count = server.get_metric("requests_total", status="499")
        for index in indices:
            send_request(open_connection(server), LONG_REQUEST).close()
            server.client.get(f"/no-such-page-{index}")
            server.generate(model=f"no-such-model-{index}")
        wait_until(lambda: server.get_metric("requests_total", status="499") == disconnect_count + len(indices))
        assert server.is_idle()
        assert_worker_is_idle(server)
        return len(server.client.get("/metrics").text.splitlines())

    process = psutil.Process(server.process.pid)
    line_count, descriptor_count = send_requests_and_count_metric_lines(range(5)), process.num_fds()
    assert send_requests_and_count_metric_lines(range(5, 200)) == line_count
    wait_until(lambda: process.num_fds() <= descriptor_count)


def test_metrics_count_images_evaluations_and_requests(server):
    names = ("images_total", "evaluations_total", "compute_seconds_count", "queue_seconds_count")
    assert_worker_is_idle(server)
    before = [server.get_metric(name) for name in names]
    server.generate(class_label="none", n=3, steps=5)
    assert [server.get_metric(name) - value for name, value in zip(names, before, strict=True)] == [3, 15, 1, 1]
    assert server.get_metric("device_memory_bytes", worker="0") > 10**7


def test_input_images_of_queued_requests_share_a_memory_budget(tmp_path):
    request = LONG_REQUEST | {"image": image_to_base64(Image.new("1", (8000, 8000))), "timeout": 200}
    with start_faulty_server(tmp_path, "--max-wait", 1000) as server:
        server.wait_until_ready()
        futures = [server.submit(**request) for _ in range(4)]
        assert get_error(next(as_completed(futures)).result(), 429)["code"] == "uploads_full"
        assert server.generate(class_label="none", steps=1).status_code == 200


def test_disconnect_ends_the_wait_for_a_job_but_not_the_job(server):
    body = json.dumps({"input": LONG_REQUEST | {"n": 8}}).encode()
    with open_connection(server) as connection:
        headers = HEADERS.replace(b"/generate", b"/v1/predictions") + b"Prefer: wait\r\n"
        connection.sendall(headers + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        (job,) = wait_until(lambda: server.client.get("/v1/predictions").json()["results"])
    wait_until(lambda: server.get_metric("requests_total", route="/v1/predictions", status="499"))
    assert server.client.get(f"/v1/predictions/{job['id']}").json()["status"] in ("starting", "processing")
    assert server.client.post(f"/v1/predictions/{job['id']}/cancel").json()["status"] == "canceled"
