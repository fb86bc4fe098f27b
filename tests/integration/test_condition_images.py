"""Reference images and ControlNets, through every interface of one server."""

# ruff: noqa: F811  The fixtures are imported.

import base64
import json

import numpy as np
import openai
import pytest
from playwright.sync_api import expect

from sigmaserve.library import Studio
from testing.images import base64_to_image, image_to_base64, image_to_bytes, make_smooth_image
from testing.server import API_KEY, Server
from testing.tiny_controlnets import save_controlnet
from testing.tiny_pipelines import make_flux2_klein, make_stable_diffusion, save_pipeline
from tests.integration.test_bulk import start_generate, wait_for_success
from tests.support.playground import (  # noqa: F401
    browser,
    click_button,
    click_generate,
    drop_file,
    fill_fields,
    generate_through_api,
    open_page,
    run_snippet,
)

IMAGES = {"wide.png": make_smooth_image(32, 16), "tall.png": make_smooth_image(16, 24)}
WIDE, TALL = map(image_to_base64, IMAGES.values())
EDIT = {"model": "edit", "prompt": "red", "seed": 1, "steps": 2}
TEXT = EDIT | {"model": "text", "prompt": "((fox))", "prompt_syntax": "a1111", "clip_skip": 2, "guidance_rescale": 0.5}
TEXT |= {"guidance_interval": [5, 20]}
CONTROL = {"name": "edges", "image": WIDE, "scale": 0.5}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("condition_images")
    save_pipeline(make_stable_diffusion, root / "text")
    save_pipeline(make_flux2_klein, root / "edit")
    save_controlnet(make_stable_diffusion(), root / "controlnets/edges")
    save_controlnet(make_stable_diffusion(), root / "controlnets/other", cross_attention_dim=24)
    for name, image in IMAGES.items():
        (root / name).write_bytes(image_to_bytes(image))
    return root


@pytest.fixture(scope="module")
def server(root):
    options = "--controlnet-dir", root / "controlnets", "--device", "cpu", "--precision", "fp32"
    with Server(root / "text", root / "edit", *options, api_key=API_KEY) as server:
        yield server.wait_until_ready(timeout=300)


@pytest.fixture(scope="module")
def expected(server):
    """The base64 file of one request for each model."""
    (edited,) = generate_through_api(server, **EDIT, reference_images=[WIDE, TALL])
    (controlled,) = generate_through_api(server, **TEXT, controlnets=[CONTROL])
    return {"edit": edited, "text": controlled}


def get_max_difference(first, second):
    return np.abs(np.asarray(base64_to_image(first), int) - np.asarray(base64_to_image(second), int)).max()


def test_each_field_changes_the_image(server, expected):
    size = {"width": 32, "height": 16}
    (swapped,) = generate_through_api(server, **EDIT | size, reference_images=[TALL, WIDE])
    assert get_max_difference(swapped, expected["edit"]) > 0
    for name in ("controlnets", "prompt_syntax", "clip_skip", "guidance_rescale", "guidance_interval"):
        (image,) = generate_through_api(server, **TEXT | size | {"controlnets": [CONTROL]} | {name: None})
        assert get_max_difference(image, expected["text"]) > 0, name


def test_stream_and_openai_routes_give_the_same_images(server, expected):
    events = dict(server.stream_events(**TEXT, controlnets=[CONTROL]))
    assert (events["image"]["b64"], list(events["queued"]["controlnet_hashes"])) == (expected["text"], ["edges"])
    files = [image_to_bytes(image) for image in IMAGES.values()]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        assert client.images.edit(image=files, prompt="red", extra_body=EDIT).data[0].b64_json == expected["edit"]
        fields = TEXT | {"controlnets": [CONTROL]}
        assert client.images.generate(prompt="", extra_body=fields).data[0].b64_json == expected["text"]
        edited = client.images.edit(image=files[0], prompt="", extra_body=fields)
        assert [edited.data[0].b64_json] == generate_through_api(server, **fields, image=WIDE)


def test_large_reference_is_decoded_in_image_process(server):
    photo = image_to_base64(IMAGES["wide.png"].resize((2400, 1200)))
    fields = EDIT | {"reference_images": [photo], "width": 32}
    assert server.client.post("/resolve", json=fields).json()["parameters"]["height"] == 16
    truncated = photo[: len(photo) // 8 * 4]
    error = server.client.post("/resolve", json=fields | {"reference_images": [photo, truncated]}).json()["error"]
    assert (error["param"], error["message"]) == ("reference_images", "reference_images[1] is corrupt or truncated.")


def test_listing_and_errors(server):
    assert [entry["name"] for entry in server.client.get("/controlnets").json()["controlnets"]] == ["edges", "other"]
    for fields, status, code in (
        ({"controlnets": [CONTROL | {"name": "other"}]}, 422, "invalid_controlnet"),
        ({"controlnets": [CONTROL | {"name": "unknown"}]}, 404, "controlnet_not_found"),
        ({"model": "edit", "controlnets": [CONTROL | {"name": "unknown"}]}, 422, "unsupported_field"),
    ):
        response = server.client.post("/generate", json=fields)
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (status, code, "controlnets")


def test_command_sends_files_to_server(server, root, expected, tmp_path):
    arguments = {
        "edit": ["--reference-images", root / "wide.png", "--reference-images", root / "tall.png"],
        "text": ["--controlnets", f"name=edges,image={root / 'wide.png'},scale=0.5"],
    }
    for fields in (EDIT, TEXT):
        model = fields["model"]
        options = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items() if name != "model"]
        options += ["--server", server.url, "--api-key", API_KEY, *arguments[model]]
        wait_for_success(start_generate(tmp_path / model, model, *options))
        assert (tmp_path / model / "images/1.png").read_bytes() == base64.b64decode(expected[model])


@pytest.mark.usefixtures("server")  # It has converted the networks.
def test_library_takes_paths_and_images(root, expected, tmp_path):
    studio = Studio(root / "text", device="cpu", precision="fp32", controlnet_dir=root / "controlnets")
    (image,) = studio.generate(**TEXT, controlnets=[CONTROL | {"image": IMAGES["wide.png"]}])
    assert get_max_difference(image_to_base64(image), expected["text"]) <= 1
    studio.fill(tmp_path, 1, steps=1, controlnets=[CONTROL | {"image": root / "wide.png"}])
    assert list(json.loads((tmp_path / "manifest.json").read_text())["settings"]["controlnet_hashes"]) == ["edges"]


@pytest.fixture
def page(browser, server):
    with open_page(browser, server) as page:
        page.add_init_script(f"sessionStorage.setItem('sigmaserve-key', '{API_KEY}')")
        page.goto(server.url)
        expect(page.locator("#output")).to_contain_text("Output")
        yield page


def test_playground_edits_with_references(page, root, expected):
    expect(page.locator("#references")).to_be_hidden()
    fill_fields(page, **EDIT)
    expect(page.locator("#controlnets")).to_be_hidden()
    drop_file(page, (root / "wide.png").read_bytes(), "wide.png")
    expect(page.locator("#output")).to_contain_text("32×16 · References: 1")
    page.get_by_label("Add reference images").set_input_files(root / "tall.png")
    click_button(page, "Remove reference 2")
    click_button(page, "Undo removal")
    assert click_generate(page) == [expected["edit"]]

    click_button(page, "Code")
    for language, filename in (("curl", "wide-edited.png"), ("Python", "wide-edited-1.png")):
        run_snippet(page, language, root)
        assert (root / filename).read_bytes() == base64.b64decode(expected["edit"])
    page.keyboard.press("Escape")
    page.locator("#gallery .tile button").click()
    page.locator("#viewer").get_by_text("Edit it").click()
    expect(page.locator("#references li")).to_contain_text(["Image 1: 1.png"])
    expect(page.locator("#output")).to_contain_text("References: 1")


def test_playground_applies_and_restores_controlnet(page, root, expected):
    page.expected_statuses = [422]
    page.get_by_text("More", exact=True).click()
    fill_fields(page, **TEXT)
    page.get_by_label("Add a control image").set_input_files(root / "wide.png")
    page.get_by_label("Scale of ControlNet 1").fill("11")
    expect(page.locator("#output")).to_have_text("The scale of ControlNet 1 must be at most 10.")
    page.get_by_label("Scale of ControlNet 1").fill("0,5")
    assert click_generate(page) == [expected["text"]]

    click_button(page, "Remove ControlNet 1")
    fill_fields(page, prompt_syntax="", clip_skip="", guidance_rescale="", guidance_interval="")
    drop_file(page, base64.b64decode(expected["text"]))
    page.locator("#dropped").get_by_text("Use its settings").click()
    expect(page.locator("#status")).to_contain_text("Missing from the file: its control images")
    expect(page.locator("#output")).to_have_text("ControlNet 1 needs a control image.")
    page.get_by_label("Image of ControlNet 1").set_input_files(root / "wide.png")
    expect(page.locator("#output")).to_contain_text("ControlNets: edges:0.5")
    assert click_generate(page) == [expected["text"]]
