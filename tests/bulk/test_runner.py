"""Bulk runs in this process: retries against a mock transport, and in-memory inputs."""

import asyncio
import contextlib
import json
import re
from base64 import b64encode
from collections import Counter
from unittest import mock

import httpx
import pytest
from PIL import Image

from sigmaserve.bulk import http_client, runner
from sigmaserve.bulk.config import BulkConfig
from sigmaserve.bulk.http_client import HttpClient
from sigmaserve.bulk.runner import run_bulk
from sigmaserve.library import Studio
from sigmaserve.service.outputs.encoding import encode_image
from sigmaserve_models.utils.errors import SetupError
from testing.images import make_smooth_image
from testing.server import ROOT

DESCRIPTION = {
    "parameters": {"model": "mock", "format": "png"},
    "evaluations": 1,
    **dict.fromkeys(("weights_hash", "preconditioning", "precision"), "mock"),
}
IMAGE_BASE64 = b64encode(encode_image(Image.new("RGB", (4, 4)), "png")).decode()


class MockServers:
    """Servers on ports 1, 2, ... Subclasses override the two hooks, which may return a response or raise."""

    def __init__(self):
        self.request_counts = Counter()  # By port and path.

    async def on_probe(self, port):
        return None

    async def on_generate(self, port):
        return None

    async def handle_request(self, request):
        port, path = request.url.port, request.url.path
        self.request_counts[port, path] += 1
        if path == "/health/live":
            return await self.on_probe(port) or httpx.Response(200)
        if path == "/generate":
            images = [{"seed": json.loads(request.content)["seed"], "b64": IMAGE_BASE64}]
            return await self.on_generate(port) or httpx.Response(200, json=DESCRIPTION | {"images": images})
        card = {"name": "mock", "full_batch": 8, "limits": {"max_images": 1}}
        return httpx.Response(200, json=DESCRIPTION | {"models": [card]})

    async def wait_for_probes(self, port, probe_count):
        target_count = self.request_counts[port, "/health/live"] + probe_count
        while self.request_counts[port, "/health/live"] < target_count:  # noqa: ASYNC110
            await asyncio.sleep(0)

    def run_bulk(self, config, server_count=1):
        @contextlib.asynccontextmanager
        async def open_client():
            http = httpx.AsyncClient(transport=httpx.MockTransport(self.handle_request))
            client = HttpClient(http, [f"http://127.0.0.1:{port + 1}" for port in range(server_count)])
            async with client.monitor_servers():
                yield client

        asyncio.run(asyncio.wait_for(run_bulk(config, open_client()), 60))
        assert len(list(config.output_directory.glob("images/*.png"))) == config.image_count


@pytest.fixture
def short_delays(monkeypatch):
    monkeypatch.setattr(http_client, "_PROBE_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(http_client, "_DEFAULT_BACKOFF_SECONDS", 0.01)


def make_haproxy_response(status):
    body = re.search(rf"http-error status {status} .*'(.*)'", (ROOT / "docker/haproxy.cfg").read_text())[1]
    return httpx.Response(status, text=body, headers={"Retry-After": "0"})


def make_error_response(status, message):
    return httpx.Response(status, json={"error": {"code": "test", "message": message}}, headers={"Retry-After": "0"})


def run_with_responses(directory, responses, server_count=1):
    """Run against mock servers with a short retry timeout. Each request pops the first of `responses`."""
    http = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: responses.pop(0)))
    client = HttpClient(http, [f"http://user:secret@127.0.0.1:{port + 1}" for port in range(server_count)])
    asyncio.run(run_bulk(BulkConfig({}, [range(1)], directory, retry_timeout=0.5), contextlib.nullcontext(client)))


def test_unloaded_model_is_loaded_before_its_capacity_is_read(tmp_path, short_delays):
    loaded = {"name": "mock", "full_batch": 8, "limits": {"max_images": 1}}
    bodies = [DESCRIPTION, {"models": [{"name": "mock", "state": "unloaded"}]}, DESCRIPTION, {"models": [loaded]}]
    bodies.append(DESCRIPTION | {"images": [{"seed": 0, "b64": IMAGE_BASE64}]})
    run_with_responses(tmp_path, [httpx.Response(200, json=body) for body in bodies])
    assert (tmp_path / "images/0.png").exists()


def test_busy_and_loading_servers_are_retried_until_a_final_error(tmp_path):
    responses = [make_error_response(status, f"status {status}") for status in (429, 503, 429, 422)]
    with pytest.raises(SetupError, match="status 422"):
        run_with_responses(tmp_path, responses)


def test_unreachable_server_fails_after_timeout_without_credentials_in_message(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot reach http://127\.0\.0\.1:1: a proxy returned status 502"):
        run_with_responses(tmp_path, [httpx.Response(502), httpx.Response(502)])


def test_one_unreachable_replica_does_not_end_the_run(tmp_path):
    with pytest.raises(SetupError, match="from the second replica"):
        run_with_responses(tmp_path, [httpx.Response(502), make_error_response(422, "from the second replica")], 2)


@pytest.mark.parametrize("status", [502, 503])
def test_haproxy_error_is_retried_until_the_retry_timeout(tmp_path, short_delays, monkeypatch, status):
    monkeypatch.setattr(runner, "_FIRST_CONTACT_TIMEOUT", 0)  # A proxy that responds is no mistyped address.
    with pytest.raises(SetupError, match="final error"):
        run_with_responses(tmp_path, [make_haproxy_response(status), make_error_response(422, "final error")])
    with pytest.raises(SetupError, match=f"Cannot reach .* a proxy returned status {status}"):
        run_with_responses(tmp_path, [make_haproxy_response(status)] * 1000)


def test_retry_timeout_starts_at_the_first_failure_of_a_long_request(tmp_path, short_delays):
    class Servers(MockServers):
        async def on_generate(self, port):
            if self.request_counts[port, "/generate"] == 1:
                await self.wait_for_probes(port, 100)  # At least 0.1 s.
                raise httpx.ReadError("connection reset")

    Servers().run_bulk(BulkConfig({}, [range(1)], tmp_path, retry_timeout=0.05))


@pytest.mark.parametrize("is_draining", [False, True])
def test_frozen_server_is_abandoned_and_slow_server_is_not(tmp_path, short_delays, is_draining):
    class Servers(MockServers):
        async def on_probe(self, port):
            if port == 1 and self.request_counts[port, "/generate"]:
                raise httpx.ReadTimeout("frozen")
            if is_draining:
                raise httpx.ConnectError("refused")

        async def on_generate(self, port):
            await (asyncio.Future() if port == 1 else self.wait_for_probes(port, 10))

    servers = Servers()
    servers.run_bulk(BulkConfig({}, [range(200)], tmp_path), server_count=2)
    assert 0 < servers.request_counts[1, "/generate"] <= 32  # Half of the first 64, and none after that.
    assert servers.request_counts[2, "/generate"] == 200


def test_only_server_frozen_fails_after_the_retry_timeout(tmp_path, short_delays):
    class Servers(MockServers):
        async def on_probe(self, port):
            raise httpx.ReadTimeout("frozen")

        async def on_generate(self, port):
            await asyncio.Future()

    with pytest.raises(SetupError, match="health check timed out"):
        Servers().run_bulk(BulkConfig({}, [range(1)], tmp_path, retry_timeout=0.05))


def test_large_edit_adapts_to_server_capacity_and_encodes_its_image_once(tmp_path, short_delays):
    class Servers(MockServers):
        running_count = max_running_count = 0

        async def on_generate(self, port):
            if self.running_count == 3:
                return httpx.Response(429, json={"error": {"code": "uploads_full", "message": "full"}})
            self.running_count += 1
            self.max_running_count = max(self.max_running_count, self.running_count)
            await self.wait_for_probes(port, 5)
            self.running_count -= 1
            return None

    servers = Servers()
    with mock.patch.object(http_client, "b64encode", wraps=b64encode) as encode:
        servers.run_bulk(BulkConfig({"image": bytes(2**21)}, [range(40)], tmp_path))
    assert encode.call_count == 1
    assert servers.max_running_count == 3
    assert servers.request_counts[1, "/generate"] <= 40 + 6


@pytest.mark.slow
def test_run_with_pil_image_resumes_only_with_same_pixels(tiny_model_directory, tmp_path):
    studio = Studio(tiny_model_directory, device="cpu", precision="fp32")
    studio.fill(tmp_path, seeds=0, image=make_smooth_image(30, 20), steps=2)
    studio.fill(tmp_path, seeds="0-1", image=make_smooth_image(30, 20), steps=2)
    with Image.open(tmp_path / "images/1.png") as image:
        assert image.size == (30, 20)
    with pytest.raises(SetupError, match="image was"):
        studio.fill(tmp_path, seeds="0-2", image=make_smooth_image(30, 20, seed=1), steps=2)
