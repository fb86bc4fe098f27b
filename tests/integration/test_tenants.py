"""One server with several tenants: their isolation on every route, pages on other origins, and a proxy's prefix."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from playwright.sync_api import expect

from benchmarks.replicas import find_free_ports, start_haproxy
from sigmaserve.api.app import create_app
from sigmaserve.config import ServerConfig
from sigmaserve.service.service import Service
from testing.images import image_to_base64, make_smooth_image
from testing.server import API_KEY, get_error, wait_until
from tests.integration.test_haproxy import HAPROXY
from tests.service.test_lora_store import serialize_lora
from tests.support.faulty import start_faulty_server
from tests.support.playground import browser, click_generate  # noqa: F401

KEYS = """
[acme]
key = "first-key"
models = ["faulty", "acme-*"]
loras = ["acme-*"]
controlnets = ["acme-*"]

[globex]
key = "second-key"
models = ["globex-*"]
loras = ["globex-*"]
controlnets = []

[operator]
key = "third-key"
models = ["globex-*"]
admin = true
"""
IMAGE = image_to_base64(make_smooth_image(8, 8))
PROXY_CONFIG = """
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen proxy
    bind "$LISTEN"
    http-request deny unless { path /images } || { path_beg /images/ }
    RULES
    server replica "$REPLICA_1"
"""
STRIPPING_RULES = """http-request replace-path /images/(.*) /\\1
    http-request set-header X-Forwarded-Host %[req.hdr(host)]
    http-request set-header Host localhost"""


@pytest.fixture(scope="module")
def page_port(tmp_path_factory):
    """Serves an empty page. `localhost` is the allowed origin, and `127.0.0.1` another one."""
    directory = tmp_path_factory.mktemp("page")
    (directory / "index.html").write_text("<title>app</title>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server.server_port
        http_server.shutdown()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("tenants")


@pytest.fixture(scope="module")
def server(root, page_port):
    for name in ("models/acme-model", "models/acme-unused", "models/globex-model", "adapters"):
        (root / name).mkdir(parents=True)
        (root / name / "model_index.json").write_text("{}")
        (root / name / "no_classes").touch()
    (root / "no_classes").touch()
    for name in ("acme-style", "globex-style"):
        (root / f"adapters/{name}.safetensors").write_bytes(serialize_lora(0))
    (root / "keys.toml").write_text(KEYS)
    options = {
        "--api-keys": root / "keys.toml",
        "--model-dir": root / "models",
        "--lora-dir": root / "adapters",
        "--controlnet-dir": root / "adapters",
        "--cors-origin": f"http://localhost:{page_port}",
        "--root-path": "/images",
    }
    with start_faulty_server(root, *(word for pair in options.items() for word in pair), api_key=API_KEY) as server:
        yield server.wait_until_ready()


@pytest.fixture
def create_client(server):
    with contextlib.ExitStack() as stack:
        yield lambda key, url=server.url: stack.enter_context(
            httpx.Client(base_url=url, auth=("user", key), timeout=120, trust_env=False)
        )


def list_routes():
    """Return the method and the path template of every route, including those that /docs omits."""
    routes = iter_route_contexts(create_app(Service(ServerConfig({}))).routes)
    return [(method, route.path_format) for route in routes for method in getattr(route, "methods", None) or ()]


def build_bodies(model, adapter):
    """Return a body for each way in which some route takes a name."""
    fields = [
        {"model": model},
        {"model": model.upper() + ".safetensors"},
        {"loras": [{"name": adapter}]},
        {"loras": [{"name": adapter.upper()}]},
        {"prompt": f"<lora:{adapter}:0.5>"},
        # A loaded model would reject the field before the name is looked up.
        {"controlnets": [{"name": adapter, "image": IMAGE}], "model": model},
    ]
    options = {"sd_model_checkpoint": model}
    return [
        *fields,
        *(each | {"image": IMAGE} for each in fields),
        *({"input": each} for each in fields),
        {"version": model, "input": {}},
        options,
        {"override_settings": options},
        {"override_settings": options, "init_images": [IMAGE]},
        {"prompt": f"<lora:{adapter}:0.5>", "init_images": [IMAGE]},
    ]


def walk_routes(client, routes, model, adapter, job_id, name):
    """Yield (description, response) for each body on each route. A new path parameter raises `KeyError`."""
    for method, template in routes:
        path = template.format(job_id=job_id, name=name if "outputs" in template else model, owner="owner")
        for index, body in enumerate(build_bodies(model, adapter) if method == "POST" else [None]):
            if path.endswith("2img"):  # These ignore an unknown field, and then generate.
                body = body | {"steps": 1, "width": 8, "height": 8}
            yield f"{method} {template} {index}", client.request(method, path, json=body, params={"cursor": job_id})


def describe_error(response):
    return response.status_code, None if response.is_success else response.json()["error"]


def test_no_route_shows_or_changes_anything_of_another_tenant(server, create_client):
    acme, globex, routes = create_client("first-key"), create_client("second-key"), list_routes()
    assert {("POST", "/sdapi/v1/interrupt"), ("GET", "/v1/predictions/{job_id}/outputs/{name}"), ("GET", "/")} < {
        *routes
    }
    options = {"sd_model_checkpoint": "acme-model", "CLIP_stop_at_last_layers": 2}
    acme.post("/sdapi/v1/options", json=options).raise_for_status()
    finished_job = acme.post(
        "/v1/predictions", json={"version": "acme-model", "input": {}}, headers={"Prefer": "wait"}
    ).json()
    assert acme.get(finished_job["output"][0]).headers["content-type"] == "image/png"
    long_input = {"model": "acme-model", "n": 64, "steps": 1000, "sampler": "euler"}
    running_job = acme.post("/v1/predictions", json={"input": long_input}).json()
    with ThreadPoolExecutor() as thread_pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(acme.post, "/sdapi/v1/interrupt")
        cleanup.callback(acme.post, running_job["urls"]["cancel"])
        long_body = {"batch_size": 64, "steps": 1000, "sampler_name": "Euler", "width": 8, "height": 8}
        generation = thread_pool.submit(acme.post, "/sdapi/v1/txt2img", json=long_body)
        wait_until(lambda: generation.done() or acme.get("/sdapi/v1/progress").json()["current_image"])
        assert not generation.done(), generation.result().text
        secrets = re.compile(
            f"acme-model|acme-unused|acme-style|\\bacme\\W*$|faulty|{finished_job['id']}|{running_job['id']}", re.I
        )
        for path in ("/models", "/loras", "/controlnets", "/metrics", "/v1/predictions", "/sdapi/v1/options"):
            assert secrets.search(acme.get(path).text), path

        # Names that do not exist, and are close enough to the hidden ones for a suggestion.
        absent_job_id = finished_job["id"][:-1] + "01"[finished_job["id"][-1] == "0"]
        absent_names = "acme-mode1", "acme-sty1e", absent_job_id, "0.png"
        expected = {}
        for description, response in walk_routes(globex, routes, *absent_names):
            assert not secrets.search(response.text + str(response.headers)), description
            expected[description] = repr(describe_error(response))
        assert sum("404" in each and "_not_found" in each for each in expected.values()) > 50

        # A hidden name gets the same response as an absent one.
        for description, response in walk_routes(
            globex, routes, "acme-model", "acme-style", finished_job["id"], "0.png"
        ):
            actual = repr(describe_error(response))
            for hidden, absent in (("model", "mode1"), ("style", "sty1e")):
                actual = actual.replace(f"acme-{hidden}", f"acme-{absent}").replace(
                    f"ACME-{hidden.upper()}", f"ACME-{absent.upper()}"
                )
            assert actual == expected[description], description
            assert not (response.is_success and secrets.search(response.text)), description

        assert globex.post(running_job["urls"]["cancel"]).status_code == 404
        assert globex.get("/v1/predictions").json()["results"] == []
        assert "acme" not in globex.get("/metrics").text
        assert globex.get("/sdapi/v1/options").json()["CLIP_stop_at_last_layers"] != 2
        progress = globex.get("/sdapi/v1/progress").json()
        assert (progress["progress"], progress["state"]["job_count"], progress["current_image"]) == (0, 0, None)

        assert acme.get("/sdapi/v1/progress").json()["state"]["job_count"] == 1
        assert acme.get(running_job["urls"]["get"]).json()["status"] in ("starting", "processing")
        assert options.items() <= acme.get("/sdapi/v1/options").json().items()
        states = {model["name"]: model["state"] for model in acme.get("/models").json()["models"]}
        assert states == {"faulty": "loaded", "acme-model": "loaded", "acme-unused": "unloaded"}
    wait_until(server.is_idle)


def test_only_an_admin_loads_and_unloads(create_client):
    globex, operator = create_client("second-key"), create_client("third-key")
    for path, state in (("/models/unload", "unloaded"), ("/models/load", "loaded")):
        assert get_error(globex.post(path, json={"model": "globex-model"}), 403)["code"] == "not_admin"
        assert operator.post(path, json={"model": "globex-model"}).json()["state"] == state
        assert operator.post(path, json={"model": "acme-model"}).status_code == 404


def test_key_works_only_while_it_is_in_the_file_and_is_never_recorded(server, root, create_client):
    client = create_client("added-key")
    (root / "keys.toml").write_text(KEYS + '[initech]\nkey = "added-key"')
    request_id = client.post("/generate", json={"n": 2}).raise_for_status().headers["x-request-id"]
    client.get("/v1/predictions/absent")
    (root / "keys.toml").write_text(KEYS + '[initech]\nkey = "added-key')
    assert (client.get("/models").status_code, server.get_metric("api_keys_valid")) == (200, 0)
    (root / "keys.toml").write_text(KEYS)
    assert (client.get("/models").status_code, server.get_metric("api_keys_valid")) == (401, 1)
    assert server.get_metric("tenant_images_total", tenant="initech", model="faulty") == 2
    assert server.get_metric("tenant_requests_total", tenant="initech", status="404") == 1
    assert server.get_metric("requests_total", route="/v1/predictions/{job_id}", status="404") >= 1
    assert [record["tenant"] for record in server.get_log_records() if record.get("id") == request_id] == ["initech"]
    assert not re.search(f"(added|first|second|third)-key|{API_KEY}", server.log + server.client.get("/metrics").text)


FETCH_SCRIPT = """async ([url, options]) => {
    try {
        const response = await fetch(url, { method: "POST", ...options });
        return { status: response.status, text: await response.text(), id: response.headers.get("x-request-id") };
    } catch (error) {
        return { error: error.name };
    }
}"""


def test_only_a_page_on_an_allowed_origin_generates(server, page_port, browser):  # noqa: F811
    def post_from_page(body, key="first-key"):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return page.evaluate(FETCH_SCRIPT, [f"{server.url}/generate", {"headers": headers, "body": body}])

    with browser.new_page() as page:
        page.goto(f"http://localhost:{page_port}")
        response = post_from_page("{}")
        assert (response["status"], '"b64"' in response["text"], bool(response["id"])) == (200, True, True)
        events = re.findall(r"^event: (\w+)", post_from_page('{"stream": true}')["text"], re.MULTILINE)
        assert list(dict.fromkeys(events)) == ["queued", "progress", "image", "done"]
        assert (post_from_page('{"n": 0}')["status"], post_from_page("{}", "wrong")["status"]) == (422, 401)

        page.goto(f"http://127.0.0.1:{page_port}")
        image_count, rejection_count = (
            server.get_metric("images_total"),
            server.get_metric("requests_total", status="403"),
        )
        assert post_from_page("{}") == post_from_page('{"stream": true}') == {"error": "TypeError"}
        # These need no preflight, so they arrive. A 403, not a 401, shows that a server with no key rejects them too.
        paths = [path for method, path in list_routes() if method == "POST"]
        for path in paths:
            page.evaluate(FETCH_SCRIPT, [server.url + path, {"mode": "no-cors", "body": "{}"}])
        wait_until(lambda: server.get_metric("requests_total", status="403") == rejection_count + len(paths), 30)
        assert server.get_metric("images_total") == image_count


@pytest.mark.skipif(not HAPROXY, reason="needs HAProxy")
@pytest.mark.parametrize("rules", ["", STRIPPING_RULES], ids=["prefix kept", "prefix stripped"])
def test_pages_and_urls_work_behind_a_proxy(server, create_client, browser, tmp_path, rules):  # noqa: F811
    (tmp_path / "haproxy.cfg").write_text(PROXY_CONFIG.replace("RULES", rules))
    ports = [*find_free_ports(1), server.port, server.port]
    with start_haproxy(HAPROXY, tmp_path / "haproxy.cfg", ports, tmp_path / "log") as url, browser.new_page() as page:
        client = create_client("third-key", f"{url}/images")
        job = client.post("/v1/predictions", json={"input": {}}, headers={"Prefer": "wait"}).json()
        for job_url in (job["urls"]["get"], *job["output"]):
            assert job_url.startswith(f"{url}/images/v1/predictions/")
            assert client.get(job_url).status_code == 200
        response = client.get(job["urls"]["get"], headers={"X-Forwarded-Proto": "https"})
        assert response.json()["output"][0].startswith("https://127.0.0.1:")

        page.set_default_timeout(120_000)
        page.add_init_script("sessionStorage.setItem('sigmaserve-key', 'third-key')")
        page.goto(f"{url}/images")
        expect(page.locator("#sigma-plot circle").first).to_be_attached()
        assert click_generate(page)
        with page.expect_response(f"{url}/images/openapi.json") as response_info:  # Swagger UI's script requests it.
            page.goto(f"{url}/images/docs", wait_until="commit")
        assert response_info.value.status == 200
