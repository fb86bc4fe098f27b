"""The default server with the real weights, over HTTP."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from sigmaserve.config import DEFAULT_MODEL
from testing.engines import MIXED_REQUESTS, get_max_rmse
from testing.server import Server, get_error, get_pixels


@pytest.fixture(scope="module")
def connection_log(tmp_path_factory):
    """The file in which the server's processes record any outbound connection attempt."""
    return tmp_path_factory.mktemp("audit") / "connections"


@pytest.fixture(scope="module")
def server(real_model, connection_log):
    # Hub access and the dependencies' telemetry stay enabled here: the server itself must disable them.
    env = {"TEST_RECORD_CONNECTIONS": str(connection_log), "CI": "", "FASTAPI_OTEL_AUTO_CONFIGURE": "true"}
    with Server("--device", "cpu", env=env) as server:
        yield server.wait_until_ready()


def test_empty_request_returns_one_image(server):
    response = server.generate()
    body = response.json()
    provenance = {"weights_hash", "preconditioning", "precision"}
    assert body.keys() == {"id", "model", "images", "parameters", "evaluations", "timings", *provenance}
    assert (body["id"], body["model"]) == (response.headers["x-request-id"], DEFAULT_MODEL)
    assert 0 <= body["images"][0]["seed"] == body["parameters"]["seed"] < 2**32
    assert body["timings"]["compute_ms"] > 0
    assert body["timings"]["queue_ms"] >= 0
    assert get_pixels(response).shape == (1, 32, 32, 3)


def test_default_sampler_is_close_to_converged_image(server):
    converged = get_pixels(server.generate(seed=0, n=24, sampler="unipc", schedule="karras", steps=40))
    images = get_pixels(server.generate(seed=0, n=24))
    rmses = [get_max_rmse(image[None], expected[None]) for image, expected in zip(images, converged, strict=True)]
    assert np.mean(rmses) < 6.4


def test_images_are_independent_of_batching_and_reproducible_from_parameters(server):
    requests = [*MIXED_REQUESTS, {"seed": 11, "width": 40, "height": 24, "n": 2, "steps": 3}]
    sequential = [server.generate(**fields) for fields in requests]
    steps_before, evaluations_before = server.get_metric("batch_size_count"), server.get_metric("evaluations_total")
    futures = [server.submit(**fields) for fields in requests]
    for fields, expected, future in zip(requests, sequential, futures, strict=True):
        assert np.array_equal(get_pixels(future.result()), get_pixels(expected)), fields
    step_count = server.get_metric("batch_size_count") - steps_before
    assert server.get_metric("evaluations_total") - evaluations_before > 1.5 * step_count, "requests were not batched"

    futures = [server.submit(**response.json()["parameters"]) for response in sequential]
    for expected, future in zip(sequential, futures, strict=True):
        assert future.result().json()["parameters"] == expected.json()["parameters"]
        assert future.result().json()["images"] == expected.json()["images"]


def test_image_of_a_seed_is_independent_of_n(server):
    images = get_pixels(server.generate(seed=0, n=8, eta=1, steps=3))
    assert np.array_equal(images[:2], get_pixels(server.generate(seed=0, n=2, eta=1, steps=3)))
    assert np.array_equal(images[5:6], get_pixels(server.generate(seed=5, eta=1, steps=3)))
    assert len(np.unique(images, axis=0)) == 8


def test_evaluations_count_denoiser_calls_per_image(server):
    assert server.generate(sampler="heun", steps=3, n=2).json()["evaluations"] == 5


@pytest.mark.parametrize(
    ("accept", "fields", "image_format"),
    [
        ("image/png", {}, "PNG"),
        ("image/webp", {}, "WEBP"),
        ("application/json;q=0.5, image/jpeg", {}, "JPEG"),
        ("*/*, image/*", {"format": "webp"}, "WEBP"),
    ],
)
def test_accept_header_selects_an_image_file_response(server, accept, fields, image_format):
    response = server.client.post("/generate", json={"steps": 4, **fields}, headers={"Accept": accept})
    image = Image.open(io.BytesIO(response.content))
    assert (image.format, response.headers["content-type"]) == (image_format, f"image/{image_format.lower()}")
    expected = get_pixels(server.generate(steps=4, seed=response.headers["x-seed"]))
    assert get_max_rmse(np.asarray(image)[None], expected) <= (5 if image_format == "JPEG" else 0)


@pytest.mark.parametrize(("fields", "param"), [({"n": 2}, "n"), ({"format": "jpeg"}, "format")])
def test_field_that_conflicts_with_accept_header_is_rejected(server, fields, param):
    response = server.client.post("/generate", json=fields, headers={"Accept": "image/png"})
    assert get_error(response, 422)["param"] == param


def test_invalid_request_does_not_affect_a_concurrent_request(server):
    expected = get_pixels(server.generate(seed=1, steps=12))
    future = server.submit(seed=1, steps=12)
    assert get_error(server.generate(sampler="heun", eta=1), 422)["param"] == "eta"
    assert DEFAULT_MODEL in get_error(server.generate(model="other"), 404)["message"]
    assert np.array_equal(get_pixels(future.result()), expected)


def test_routing_errors_have_the_standard_error_body(server):
    assert get_error(server.client.get("/missing"), 404)["code"] == "not_found"
    assert get_error(server.client.get("/static/docs/missing.js"), 404)["code"] == "not_found"
    response = server.client.get("/generate")
    assert (get_error(response, 405)["code"], response.headers["allow"]) == ("method_not_allowed", "POST")


def test_model_card_describes_the_model_and_its_defaults(server, real_model):
    (card,) = server.client.get("/models").json()["models"]
    assert (card["name"], card["weights_hash"]) == (DEFAULT_MODEL, real_model.info.weights_hash)
    assert (card["runner"], card["limits"]["max_width"]) == ("openvino", 64)
    assert "eta" in card["fields"]
    assert "prompt" not in card["fields"]
    assert card["defaults"] | {"seed": 0} == server.generate(seed=0).json()["parameters"]


@pytest.mark.parametrize("path", ["/health", "/health/live", "/health/ready"])
def test_health_checks_return_200(server, path):
    assert server.client.get(path).status_code == 200


def test_docs_page_loads_no_external_assets(server):
    assets = re.findall(r'(?:src|href)="([^"]+)"', server.client.get("/docs").text)
    assert "//" not in " ".join(assets)
    assert [server.client.get(asset).status_code for asset in assets] == [200] * 3
    operation = server.client.get("/openapi.json").json()["paths"]["/generate"]["post"]
    assert len(operation["requestBody"]["content"]["application/json"]["examples"]) > 3


def test_startup_log_names_the_url_and_the_model(server):
    server.wait_for_log(f"Ready at {server.url} on cpu")
    assert f"{DEFAULT_MODEL}: 32×32 images, no prompts" in server.log


def test_no_outbound_connection_is_opened_if_weights_are_cached(server, connection_log):
    assert server.generate(steps=1).status_code == 200
    assert not connection_log.exists(), connection_log.read_text()
