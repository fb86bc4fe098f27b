"""The application in this process, with a service that has no workers."""

import asyncio
import gc
import hmac
import re
import weakref

import httpx
import pytest

from sigmaserve import errors
from sigmaserve.api.app import create_app
from sigmaserve.config import ServerConfig
from sigmaserve.service.service import Service
from sigmaserve_models.spec import ModelSpec
from testing.engines import create_fixed_profile_engine
from testing.images import image_to_base64, make_smooth_image
from testing.server import API_KEY, get_error, wait_until
from tests.support.mixture import MixtureModel


@pytest.fixture
def app():
    return create_app(Service(ServerConfig({"model": ModelSpec("model")}, api_key=API_KEY)))


def send_request(app, path, body=None):
    """GET `path`, or POST `body` to it."""

    async def call_app():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            headers = {"Authorization": f"bearer {API_KEY}"}
            return await client.request("POST" if body else "GET", path, json=body, headers=headers)

    return asyncio.run(call_app())


def fail_requests(monkeypatch, error):
    def raise_error(service):
        raise error

    monkeypatch.setattr(Service, "check_accepting", raise_error)


@pytest.mark.parametrize(
    ("error", "status", "error_type", "headers"),
    [
        (errors.ModelNotFoundError("message"), 404, "invalid_request_error", {}),
        (errors.TooLargeError("body_too_large", "message"), 413, "invalid_request_error", {}),
        (errors.FieldError("n", "message"), 422, "invalid_request_error", {}),
        (errors.FlaggedError(7), 422, "invalid_request_error", {"x-seed": "7"}),
        (errors.OverloadedError("queue_full", "message", 9), 429, "rate_limit_error", {"retry-after": "9"}),
        (errors.RequestFailedError("not_finite", "message"), 500, "server_error", {"x-should-retry": "false"}),
        (errors.UnavailableError("loading", "message"), 503, "server_error", {"retry-after": "2"}),
        (errors.DeadlineExceededError(1), 504, "server_error", {}),
    ],
)
def test_error_class_determines_status_and_headers(app, monkeypatch, error, status, error_type, headers):
    fail_requests(monkeypatch, error)
    response = send_request(app, "/models")
    expected = {"message": str(error), "type": error_type, "param": error.param, "code": error.code}
    assert get_error(response, status) == expected
    optional_headers = {"x-seed", "retry-after", "x-should-retry"}
    assert {name: value for name, value in response.headers.items() if name in optional_headers} == headers
    assert send_request(app, "/v1/models").status_code == (400 if status == 422 else status)


def test_unexpected_error_is_logged_and_hidden_from_the_client(app, monkeypatch, caplog):
    fail_requests(monkeypatch, KeyError("private detail"))
    response = send_request(app, "/models")
    assert get_error(response, 500)["code"] == "internal_error"
    assert "private" not in response.text
    assert "private detail" in caplog.text


def test_api_key_is_compared_in_constant_time(app, monkeypatch):
    assert send_request(app, "/metrics").status_code == 200
    monkeypatch.setattr(hmac, "compare_digest", lambda first, second: False)
    assert send_request(app, "/metrics").status_code == 401


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"strength": 0}, 200), ({"timeout": 0.5}, 504), ({"timeout": 0.5, "stream": True}, 200), ({"n": 10**6}, 422)],
    ids=["success", "timeout", "stream timeout", "rejection"],
)
def test_input_image_is_freed_without_the_cycle_collector(app, monkeypatch, request, fields, status):
    service = app.state.service
    service.executor._mark_loaded(("cpu",), create_fixed_profile_engine(MixtureModel()).served_models)
    references, submit = [], service.submit

    def record_and_submit(generate_request, *arguments, **options):
        handle = submit(generate_request, *arguments, **options)
        references.extend(map(weakref.ref, (generate_request, handle)))
        return handle

    monkeypatch.setattr(service, "submit", record_and_submit)
    request.addfinalizer(gc.enable)
    gc.disable()
    response = send_request(app, "/generate", {"image": image_to_base64(make_smooth_image(8, 8)), **fields})
    assert response.status_code == status
    assert len(references) == 2
    wait_until(lambda: not any(reference() for reference in references), timeout=10)


def test_operation_ids_are_stable(app):
    """Generated clients derive their method names from these."""
    operations = [operation for methods in app.openapi()["paths"].values() for operation in methods.values()]
    assert {operation["operationId"] for operation in operations} == {
        "generate_generate_post",
        "resolve_resolve_post",
        "invert_invert_post",
        "generations_v1_images_generations_post",
        "edits_v1_images_edits_post",
        "variations_v1_images_variations_post",
        "list_models_v1_models_get",
        "retrieve_model_v1_models__name__get",
        "create_prediction_v1_predictions_post",
        "create_model_prediction_v1_models__owner___name__predictions_post",
        "list_predictions_v1_predictions_get",
        "get_prediction_v1_predictions__job_id__get",
        "cancel_prediction_v1_predictions__job_id__cancel_post",
        "get_prediction_output_v1_predictions__job_id__outputs__name__get",
        "create_file_v1_files_post",
        "txt2img_sdapi_v1_txt2img_post",
        "img2img_sdapi_v1_img2img_post",
        "get_options_sdapi_v1_options_get",
        "set_options_sdapi_v1_options_post",
        "get_progress_sdapi_v1_progress_get",
        "interrupt_generation_sdapi_v1_interrupt_post",
        "list_checkpoints_sdapi_v1_sd_models_get",
        "list_lora_names_sdapi_v1_loras_get",
        "list_samplers_sdapi_v1_samplers_get",
        "list_schedulers_sdapi_v1_schedulers_get",
        "list_upscalers_sdapi_v1_upscalers_get",
        "sd_vae_sdapi_v1_sd_vae_get",
        "latent_upscale_modes_sdapi_v1_latent_upscale_modes_get",
        "list_scripts_sdapi_v1_scripts_get",
        "models_models_get",
        "load_model_models_load_post",
        "unload_model_models_unload_post",
        "loras_loras_get",
        "controlnets_controlnets_get",
        "metrics_metrics_get",
        "live_health_live_get",
        "ready_health_ready_get",
        "health_health_get",
    }


def test_docs_page_uses_urls_relative_to_proxy_prefix(app):
    page_url = httpx.URL("http://localhost/sd/docs")
    references = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", send_request(app, "/docs").text)
    paths = [page_url.join(reference).path for reference in references]
    assert all(path.startswith("/sd/") for path in paths)
    assert [send_request(app, path.removeprefix("/sd")).status_code for path in paths] == [200] * 4
    assert page_url.join(app.openapi()["servers"][0]["url"]).path == "/sd/"


@pytest.mark.parametrize("path", ["/", "/static/playground/main.js"])
def test_playground_files_are_revalidated(app, path):
    response = send_request(app, path)
    assert (response.status_code, response.headers["cache-control"]) == (200, "no-cache")
