"""Server-sent events (SSE) and previews on POST /generate."""

import contextlib
import json
import socket

import pytest

from testing.images import base64_to_image
from testing.server import get_error, wait_until
from tests.support.faulty import start_faulty_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_faulty_server(tmp_path_factory.mktemp("faulty"), "--client-timeout", 2) as server:
        yield server.wait_until_ready()


@contextlib.contextmanager
def start_server_with_stalled_reader(directory, client_timeout):
    """Request a stream of 32 images of 512×512, far more than the socket buffers hold, and never read it."""
    (directory / "large").touch()
    with start_faulty_server(directory, "--client-timeout", client_timeout) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.wait_until_ready().port))
        body = json.dumps({"stream": True, "n": 32, "steps": 4, "class_label": 0})
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /generate HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        yield server


def test_stream_has_progress_events_and_the_same_images_as_json(server):
    request = {"seed": 3, "n": 2, "steps": 8, "class_label": "slow"}
    (first_name, queued), *events, (last_name, done) = server.stream_events(**request)
    expected = server.generate(**request).json()
    assert (first_name, last_name) == ("queued", "done")
    assert queued["parameters"] == done["parameters"] == expected["parameters"]
    assert [data for name, data in events if name == "image"] == expected["images"]
    *progress, _ = [data for _, data in events if data["seed"] == 3]
    steps = [data["step"] for data in progress]
    assert len(steps) > 1
    assert steps == sorted(set(steps))
    assert {(data["total"], base64_to_image(data["preview"]).size) for data in progress} == {(8, (8, 8))}


def test_stream_headers_disable_caching_and_proxy_buffering(server):
    headers = server.generate(stream=True, steps=1, class_label=0).headers
    expected = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}
    assert {name: headers[name] for name in expected} == expected


def test_latent_model_has_low_resolution_previews_unless_it_has_a_safety_checker(multi_model_server):
    def get_previews(model):
        events = multi_model_server.stream_events(model=model, steps=30)
        return [data["preview"] for name, data in events if name == "progress"]

    width = multi_model_server.generate(model="text").json()["parameters"]["width"]
    assert {base64_to_image(preview).size for preview in get_previews("text")} == {(width // 2, width // 2)}
    assert set(get_previews("filtered")) == {None}


def test_rejection_before_the_stream_starts_keeps_its_status(server):
    assert get_error(server.generate(stream=True, eta=2), 422)["param"] == "eta"
    assert get_error(server.generate(stream=True, image="AAAA"), 422)["param"] == "image"  # Decoded in a thread.
    response = server.client.post("/generate", json={"stream": True}, headers={"Accept": "image/png"})
    assert get_error(response, 422)["param"] == "stream"


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"class_label": "nan"}, "not_finite"), ({"class_label": 0, "steps": 1000, "timeout": 0.2}, "deadline_passed")],
)
def test_failure_after_the_stream_starts_is_an_error_event(server, fields, code):
    *_, (name, data) = server.stream_events(**fields)
    assert (name, data["error"]["code"]) == ("error", code)
    server.wait_for_log(f'"error": "{code}"')


def test_disconnect_aborts_the_request(server):
    events = server.stream_events(steps=1000, n=64, class_label="slow")
    assert [next(events)[0], next(events)[0]] == ["queued", "progress"]
    events.close()
    wait_until(server.is_idle)
    server.wait_for_log('"error": "client_left"')


def test_stalled_reader_does_not_block_the_worker(tmp_path):
    with start_server_with_stalled_reader(tmp_path, client_timeout=600) as server:
        wait_until(lambda: server.get_metric("images_total") == 32)
        assert server.is_idle()
        assert server.get_metric("requests_total", route="/generate") == 0, "the stream is not stalled"


def test_stalled_reader_is_disconnected_after_client_timeout(tmp_path):
    with start_server_with_stalled_reader(tmp_path, client_timeout=1) as server:
        wait_until(lambda: server.get_metric("requests_total", route="/generate", status="200") == 1)
        assert server.is_idle()
