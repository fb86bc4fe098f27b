"""Authentication, cross-origin and DNS rebinding protection, and what the log and the workers must not receive."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from testing.server import API_KEY, Server, get_error
from tests.support.faulty import start_faulty_server

HEALTH_PATHS = {"/health", "/health/live", "/health/ready"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faulty")
    env = {"SIGMASERVE_API_KEY": f"{API_KEY}\n"}  # A key that was read from a file ends in a newline.
    with start_faulty_server(directory, "--allow-host", "proxy.test", api_key=API_KEY, env=env) as server:
        yield server.wait_until_ready()


@pytest.fixture
def anonymous_client(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


def test_default_host_is_loopback(server):
    assert "Listening at http://127.0.0.1:" in server.log


@pytest.mark.parametrize("env", [{}, {"SIGMASERVE_API_KEY": " "}])
def test_non_loopback_host_requires_an_api_key(env):
    with Server("--host", "0.0.0.0", env=env) as server:
        assert server.wait_for_exit() == 1
        assert "needs a key" in server.log


def test_every_route_requires_the_api_key_except_health_and_static_pages(anonymous_client):
    paths = anonymous_client.get("/openapi.json").json()["paths"]
    assert {"/generate", "/models", "/metrics", *HEALTH_PATHS} < paths.keys()
    for path, methods in {**paths, "/not-a-route": ["get"], "/health/../models": ["get"]}.items():
        for method in methods:
            response = anonymous_client.request(method, path)
            if path in HEALTH_PATHS:
                assert response.status_code == 200
            else:
                assert get_error(response, 401)["type"] == "authentication_error"
    for path in ("/", "/docs", "/static/playground/main.js"):
        assert anonymous_client.get(path).status_code == 200


@pytest.mark.parametrize(
    "authorization",
    [API_KEY, f"Basic {API_KEY}", f"Bearer {API_KEY}x", f"Bearer {API_KEY[:-1]}", "Bearer", "Bearer é"],
)
def test_wrong_authorization_header_is_rejected(anonymous_client, authorization):
    assert anonymous_client.get("/models", headers={"Authorization": authorization.encode()}).status_code == 401


def test_worker_environment_lacks_the_api_key(server):
    assert API_KEY not in str(server.get_workers()[0].environ())


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:1", 200), ("Proxy.Test", 200), ("other.test", 403), ("127.0.0.1.other.test", 403)],
)
def test_host_header_must_be_loopback_or_allowed(server, host, status):
    assert server.client.get("/models", headers={"Host": host}).status_code == status


def test_cross_origin_request_gets_no_cors_headers(server):
    headers = {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    for method, path in [("OPTIONS", "/generate"), ("GET", "/models")]:
        response = server.client.request(method, path, headers=headers)
        assert not any(name.startswith("access-control") for name in response.headers)


@pytest.mark.parametrize(
    ("content_type", "status"),
    [
        ("text/plain", 415),
        ("application/x-www-form-urlencoded", 415),
        ("", 415),
        ("Application/JSON; charset=utf-8", 200),
    ],
)
def test_content_type_must_be_json(server, content_type, status):
    body = b'{"class_label": 0, "steps": 1}'
    assert server.client.post("/generate", content=body, headers={"Content-Type": content_type}).status_code == status


def test_path_in_a_request_field_is_never_opened(server, tmp_path):
    os.mkfifo(tmp_path / "pipe")  # Opening a FIFO with no writer blocks indefinitely.
    for field in ("model", "class_label", "sampler", "prompt", "image"):
        assert server.generate(**{field: str(tmp_path / "pipe")}).status_code in (404, 422)


def test_each_request_has_one_log_line_with_its_id_and_no_client_text(server):
    secret = "SECRET\n\x1b[31m"
    responses = [
        server.generate(class_label="none", steps=2),
        server.generate(prompt=secret),
        server.generate(model=secret),
        server.generate(**{secret: 1}),
        server.client.get("/SECRET%0A?key=SECRET", headers={"X-Request-Id": "SECRET"}),
        server.client.get("/models", headers={"Authorization": "Bearer SECRET"}),
    ]
    for response in responses:
        server.wait_for_log(response.headers["x-request-id"])
    log = server.log
    records = [json.loads(line) for line in log.splitlines()]  # Every line is JSON if stderr is not a terminal.
    for response in responses:
        (record,) = [record for record in records if record.get("id") == response.headers["x-request-id"]]
        assert record["status"] == response.status_code
    assert "SECRET" not in log + responses[1].text + responses[-1].text
    assert API_KEY not in log
    assert responses[0].json()["images"][0]["b64"] not in log


def test_request_log_line_has_the_parameters_and_timings(server):
    body = server.generate(class_label="none", n=2, steps=3, sampler="ddim").json()
    server.wait_for_log(body["id"])
    (record,) = [record for record in server.get_log_records() if record.get("id") == body["id"]]
    expected = {"model": "faulty", "n": 2, "sampler": "ddim", "steps": 3, "width": 8, "height": 8, **body["timings"]}
    assert expected.items() <= record.items()


def test_telemetry_is_disabled_before_dependencies_are_imported():
    # This assertion runs before OpenVINO is imported, so a failing test sends no telemetry.
    guard = "import os, sigmaserve; assert os.environ['OPENVINO_TELEMETRY_OPTOUT'] == '1';"
    script = (
        "import sigmaserve.runners.openvino.runner, huggingface_hub.constants as hub;"
        "print(hub.HF_HUB_DISABLE_TELEMETRY, os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    )
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", guard + script], env=env, text=True) == "True 1\n"
