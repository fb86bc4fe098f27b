"""A1111's routes on a real server: the `webuiapi` client, and the requests that three other clients' sources build."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import webuiapi
from PIL import Image

from testing.images import base64_to_image, image_to_base64, make_right_half_mask, make_smooth_image
from testing.server import API_KEY, get_error, get_pixels, wait_until

CREDENTIALS = f"user:{API_KEY}"
SIZE = {"width": 16, "height": 16}
EULER_A = {"model": "text", "sampler": "ddim", "eta": 1, "clip": False, "schedule": "normal", "prompt_syntax": "a1111"}


@pytest.fixture
def server(multi_model_server):
    """Selects the text model, and restores the default afterwards."""
    default = call_route(multi_model_server, "options").json()["sd_model_checkpoint"]
    call_route(multi_model_server, "options", {"sd_model_checkpoint": "text"}).raise_for_status()
    yield multi_model_server
    call_route(multi_model_server, "options", {"sd_model_checkpoint": default}).raise_for_status()


@pytest.fixture
def client(server):
    client = webuiapi.WebUIApi(port=server.port, username="user", password=API_KEY, steps=4)
    client.session.trust_env = False
    return client


def call_route(server, route, body=None):
    headers = {"Authorization": f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}"}
    return server.client.request("GET" if body is None else "POST", f"/sdapi/v1/{route}", json=body, headers=headers)


def get_images(response):
    assert response.status_code == 200, response.text
    return np.stack([base64_to_image(image) for image in response.json()["images"]])


def test_webuiapi_txt2img_equals_generate(server, client):
    fields = {"prompt": "a ((red)) fox", "negative_prompt": "[blur]", "seed": 3, **SIZE}
    result = client.txt2img(**fields, batch_size=2, n_iter=2)
    assert np.array_equal(result.images, get_pixels(server.generate(**EULER_A | fields, n=4, steps=4, guidance=7)))
    assert result.info["all_seeds"] == [3, 4, 5, 6]
    assert result.parameters["batch_size"] == 2

    result = client.txt2img(**fields | {"seed": -1}, sampler_name="DPM++ 2M Karras")
    assert np.array_equal(result.images, get_pixels(server.generate(**result.info["sigmaserve"]["parameters"])))


def test_webuiapi_img2img_equals_generate(server, client):
    image, mask = make_smooth_image(**SIZE), make_right_half_mask(**SIZE)
    fields = {"prompt": "fox", "seed": 3, **SIZE}
    native = EULER_A | fields | {"steps": 4, "guidance": 7, "strength": 0.75, "image": image_to_base64(image)}
    result = client.img2img([image], **fields, denoising_strength=0.5)
    assert np.array_equal(result.images, get_pixels(server.generate(**native)))
    inpainting = {"mask_image": mask, "mask_blur": 0, "inpainting_fill": 1, "inpaint_full_res": False}
    result = client.img2img([image], **fields, **inpainting, denoising_strength=0.5)
    assert np.array_equal(result.images, get_pixels(server.generate(**native, mask=image_to_base64(mask))))


def test_webuiapi_inpaints_a_region_of_a_photo(client):
    photo, mask = make_smooth_image(2000, 1200), Image.new("L", (2000, 1200))
    mask.paste(255, (100, 100, 200, 200))
    (result,) = client.img2img([photo], mask_image=mask, prompt="fox", **SIZE).images
    is_changed = (np.asarray(result) != np.asarray(photo)).any(axis=2)
    assert is_changed[100:200, 100:200].mean() > 0.9
    assert is_changed.sum() == is_changed[85:215, 85:215].sum()


def test_webuiapi_lists_and_switches_models(server, client):
    assert {"text", "pets"} < set(client.util_get_model_names())
    assert "Euler a" in client.util_get_sampler_names()
    assert "sgm_uniform" in client.util_get_scheduler_names()
    assert (client.get_loras(), client.get_sd_vae(), client.get_latent_upscale_modes()) == ([], [], [])
    client.util_set_model("pets")
    client.util_wait_for_ready()
    result = client.txt2img(prompt="dog", seed=1, cfg_scale=1, width=8, height=8)
    expected = server.generate(**result.info["sigmaserve"]["parameters"] | {"model": "pets", "class_label": "dog"})
    assert np.array_equal(result.images, get_pixels(expected))


def test_open_webui_switches_the_model_and_generates(server):
    models = call_route(server, "sd-models").json()
    assert models[0]["title"] == models[0]["model_name"] != "text"
    options = call_route(server, "options").json()
    call_route(server, "options", options | {"sd_model_checkpoint": models[0]["title"]}).raise_for_status()
    response = call_route(server, "txt2img", {"prompt": "a fox", "batch_size": 2, "width": 8, "height": 8, "steps": 5})
    seed = json.loads(response.json()["info"])["seed"]
    assert np.array_equal(get_images(response), get_pixels(server.generate(n=2, width=8, height=8, steps=5, seed=seed)))


def test_librechat_reads_the_infotext(server):
    fields = {"prompt": "a fox,\nred", "negative_prompt": "blur", "steps": 22, **SIZE}
    response = call_route(server, "txt2img", fields | {"cfg_scale": 4.5})
    info = json.loads(response.json()["info"])
    assert (info["width"], info["height"]) == (16, 16)
    assert info["infotexts"][0].startswith("a fox,\nred\nNegative prompt: blur\nSteps: 22, ")
    assert f"CFG scale: 4.5, Seed: {info['seed']}, Size: 16x16, Model: text" in info["infotexts"][0].split("\n")[-1]
    expected = server.generate(model="text", **fields, guidance=4.5, seed=info["seed"])
    assert np.array_equal(get_images(response), get_pixels(expected))


def test_sillytavern_generates_and_its_password_is_not_kept(server):
    assert [upscaler["name"] for upscaler in call_route(server, "upscalers").json()] == ["None"]
    progress = call_route(server, "progress").json()
    assert (progress["progress"], progress["state"]["job_count"]) == (0, 0)
    fields = {"prompt": "a fox", "negative_prompt": "blur", "steps": 4, "seed": 2, "clip_skip": 2, **SIZE}
    body = fields | {
        "url": "http://private-url",
        "auth": CREDENTIALS,
        "sampler_name": "DDIM",
        "scheduler": "normal",
        "cfg_scale": 7,
        "restore_faces": False,
        "enable_hr": False,
        "hr_upscaler": "Latent",
        "hr_scale": 1.0,
        "hr_additional_modules": [],
        "denoising_strength": 0.7,
        "hr_second_pass_steps": 0,
        "override_settings": {"CLIP_stop_at_last_layers": 2},
        "override_settings_restore_afterwards": True,
        "save_images": True,
        "send_images": True,
        "do_not_save_grid": False,
        "do_not_save_samples": False,
    }
    response = call_route(server, "txt2img", body)
    expected = server.generate(model="text", **fields, guidance=7, sampler="ddim", schedule="leading", clip=False)
    assert np.array_equal(get_images(response), get_pixels(expected))
    rejection = call_route(server, "txt2img", body | {"enable_hr": True})
    assert get_error(rejection, 422)["param"] == "enable_hr"
    server.wait_for_log(rejection.headers["x-request-id"])
    for text in (response.text, rejection.text, server.log):
        assert API_KEY not in text
        assert "private-url" not in text


def test_override_settings_persist_only_if_asked(server):
    body = {"steps": 1, "override_settings": {"sd_model_checkpoint": "pets [0123456789]"}}
    for should_restore, expected in ((True, "text"), (False, "pets")):
        response = call_route(server, "txt2img", body | {"override_settings_restore_afterwards": should_restore})
        assert json.loads(response.json()["info"])["sd_model_name"] == "pets"
        assert call_route(server, "options").json()["sd_model_checkpoint"] == expected
    assert get_error(call_route(server, "options", {"sd_model_checkpoint": "absent"}), 404)["code"] == "model_not_found"


def test_flagged_images_are_withheld(server):
    body = {"prompt": "fox", "override_settings": {"sd_model_checkpoint": "filtered"}}
    assert get_error(call_route(server, "txt2img", body), 422)["code"] == "flagged"


def test_interrupt_stops_only_the_oldest_request(server):
    def get_progress():
        return call_route(server, "progress").json()

    body = {"prompt": "fox", "steps": 1000, "sampler_name": "Heun", "batch_size": 16}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call_route, server, "txt2img", body)
        wait_until(lambda: get_progress()["current_image"])
        second = pool.submit(call_route, server, "txt2img", body)
        wait_until(lambda: get_progress()["state"]["job_count"] == 2)
        assert 0 < get_progress()["progress"] < 1
        call_route(server, "interrupt", {})
        assert get_error(first.result(), 409)["code"] == "interrupted"
        assert get_progress()["state"]["job_count"] == 1
        call_route(server, "interrupt", {})
        assert second.result().status_code == 409
    wait_until(server.is_idle)
    assert get_progress()["progress"] == 0
