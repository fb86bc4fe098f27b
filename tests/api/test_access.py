"""Credentials, origins and the root path, in an application with no workers."""

import asyncio
from base64 import b64encode

import httpx
import pytest

from sigmaserve.api.app import create_app
from sigmaserve.config import Limits, ServerConfig, parse_origin, parse_root_path
from sigmaserve.service.service import Service
from sigmaserve_models.utils.errors import SetupError

ALLOWED_ORIGIN = "https://app.test"
ACME = {"Authorization": "Bearer acme-key"}


def encode_basic(credentials):
    return f"Basic {b64encode(credentials.encode()).decode()}"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    path = tmp_path_factory.mktemp("access") / "keys.toml"
    path.write_text('[acme]\nkey = "acme-key"\n[globex]\nkey = "user:password"')
    options = {"api_keys": path, "cors_origins": (ALLOWED_ORIGIN,), "root_path": "/images"}
    return create_app(Service(ServerConfig({}, limits=Limits(max_connections=16), **options)))


def create_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def send_request(app, method, path, headers):
    return asyncio.run(create_client(app).request(method, path, headers=headers))


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        ("Token acme-key", 200),
        (encode_basic("anyone:acme-key"), 200),
        (encode_basic("acme-key:"), 200),
        (encode_basic("acme-key"), 200),
        (encode_basic("user:password"), 200),
        (encode_basic("other:password"), 401),
        (encode_basic("acme-key:wrong"), 401),
        (encode_basic(":"), 401),
        ("Basic é".encode(), 401),
        ("Digest acme-key", 401),
    ],
)
def test_key_is_accepted_in_each_clients_scheme(app, authorization, status):
    assert send_request(app, "GET", "/loras", {"Authorization": authorization}).status_code == status


def test_preflight_needs_no_key_and_passes_only_for_an_allowed_origin(app):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, prefer"}
    response = send_request(app, "OPTIONS", "/generate", headers | {"Origin": ALLOWED_ORIGIN})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ALLOWED_ORIGIN)
    assert response.headers["access-control-allow-headers"] == "authorization, prefer"
    response = send_request(app, "OPTIONS", "/generate", headers | {"Origin": f"{ALLOWED_ORIGIN}.other.test"})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("path", "headers", "status"), [("/loras", {}, 401), ("/absent", ACME, 404), ("/models", ACME, 503)]
)
def test_error_is_readable_from_an_allowed_origin(app, path, headers, status):
    response = send_request(app, "GET", path, headers | {"Origin": ALLOWED_ORIGIN})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, ALLOWED_ORIGIN)
    assert "Retry-After" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Content-Type": "text/plain; application/json"}, 403),
        ({"Origin": ALLOWED_ORIGIN}, 200),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "https://proxy.test", "X-Forwarded-Host": "proxy.test"}, 200),
        ({"Origin": "https://proxy.test", "Content-Type": "application/json"}, 200),
    ],
)
def test_post_with_no_preflight_needs_an_allowed_origin(app, headers, status):
    assert send_request(app, "POST", "/sdapi/v1/interrupt", ACME | headers).status_code == status


def test_root_path_is_optional_and_makes_no_route_public(app):
    for prefix in ("", "/images"):
        statuses = [send_request(app, "GET", prefix + path, {}).status_code for path in ("/health/live", "/loras")]
        assert statuses == [200, 401]
    assert send_request(app, "GET", "/imagesloras", ACME).status_code == 404
    assert send_request(app, "GET", "/images", {}).headers["location"] == "/images/"
    with pytest.raises(SetupError, match="--root-path /v1 is a prefix of the route /v1/"):
        create_app(Service(ServerConfig({}, root_path="/v1")))


def test_open_requests_leave_connections_for_another_tenant(app):
    async def send_requests():
        client, released, open_bodies = create_client(app), asyncio.Event(), asyncio.Queue()

        async def generate_body():
            open_bodies.put_nowait(None)
            await released.wait()
            yield b"{}"

        headers, tasks = ACME | {"Content-Type": "application/json"}, []
        for _ in range(7):
            tasks.append(asyncio.create_task(client.post("/generate", content=generate_body(), headers=headers)))
            await asyncio.wait_for(open_bodies.get(), 60)
        responses = [await client.get("/loras", auth=auth) for auth in (("", "acme-key"), ("user", "password"))]
        released.set()
        await asyncio.gather(*tasks)
        return [response.status_code for response in (*responses, await client.get("/loras", headers=ACME))]

    assert asyncio.run(send_requests()) == [429, 200, 200]


def test_options_are_normalized_or_rejected():
    origins = ["HTTPS://App.test:443/", "http://app.test:8080", "http://[::1]:80", "tauri://localhost", "*"]
    assert list(map(parse_origin, origins)) == ["https://app.test", origins[1], "http://[::1]", *origins[3:]]
    assert list(map(parse_root_path, ["", "/", "a/b/", "/a"])) == ["", "", "/a/b", "/a"]
    for text in ("app.test", "null", "https://app.test/page", "https://*.test"):
        with pytest.raises(SetupError, match="--cors-origin"):
            parse_origin(text)
    for text in ("https://app.test/a", "/a/../b", "/a b", "/a?b"):
        with pytest.raises(SetupError, match="--root-path"):
            parse_root_path(text)
