"""Per-request LoRAs and models that load on first use, through every interface of one server."""

# ruff: noqa: F811  The fixtures are imported.

import base64
import hashlib
import shutil

import numpy as np
import openai
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from sigmaserve.library import SetupError, Studio, settings_of
from testing.images import image_to_base64, image_to_bytes, make_smooth_image
from testing.server import API_KEY, Server, get_error, get_pixels, wait_until
from testing.tiny_pipelines import make_stable_diffusion, save_pipeline
from tests.integration.test_bulk import start_generate, wait_for_success
from tests.integration.test_playground import select_axes, start_comparison
from tests.support.playground import (  # noqa: F401
    browser,
    click_button,
    click_generate,
    drop_file,
    fill_fields,
    generate_through_api,
    get_base64_files,
    open_page,
    run_snippet,
)

LORAS = [{"name": "ink", "scale": 0.5}, {"name": "styles/Oil &amp paint", "scale": -1}]


def write_lora(path, seed, layer="mid_block.attentions.0.to_v", width=32):
    generator = np.random.default_rng(seed)
    shapes = {"lora_A": (2, width), "lora_B": (width, 2)}
    tensors = {f"unet.{layer}.{role}.weight": generator.normal(size=shape) for role, shape in shapes.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({key: tensor.astype(np.float32) for key, tensor in tensors.items()}, path)
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("request_loras")
    for seed, name in enumerate([*(lora["name"] for lora in LORAS), *(f"customers/{index}" for index in range(300))]):
        write_lora(root / f"loras/{name}.safetensors", seed)
    write_lora(root / "loras/words.safetensors", 0, "mid_block.attentions.0.transformer_blocks.0.attn1.to_v")
    save_pipeline(make_stable_diffusion, root / "models/text")
    (root / "models/broken.safetensors").write_bytes(b"not a model")
    return root


@pytest.fixture(scope="module")
def server(root, tiny_model_directory):
    options = "--model-dir", root / "models", "--lora-dir", root / "loras", "--device", "cpu", "--precision", "fp32"
    with Server(tiny_model_directory, *options, api_key=API_KEY) as server:
        yield server.wait_until_ready(timeout=300)


@pytest.fixture
def page(browser, server):
    with open_page(browser, server) as page:
        page.add_init_script(f"sessionStorage.setItem('sigmaserve-key', '{API_KEY}')")
        page.goto(server.url)
        expect(page.locator("#sigma-plot circle")).to_have_count(12)
        yield page


def add_lora(page, query, name, scale):
    page.get_by_label("LoRAs", exact=True).fill(query)
    page.keyboard.press("Enter")
    page.get_by_label(f"Scale of {name}").fill(str(scale))


def test_every_route_gives_the_same_image(server):
    fields = {"seed": 1, "steps": 3, "loras": LORAS}
    body = server.generate(**fields).json()
    expected = body["images"][0]["b64"]
    assert not np.array_equal(get_pixels(server.generate(**fields)), get_pixels(server.generate(seed=1, steps=3)))
    assert generate_through_api(server, **body["parameters"]) == [expected]
    assert server.client.post("/resolve", json=fields).json()["lora_hashes"] == body["lora_hashes"]
    events = dict(server.stream_events(**fields))
    assert (events["image"]["b64"], events["queued"]["lora_hashes"]) == (expected, body["lora_hashes"])
    image = make_smooth_image(8, 8)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        assert client.images.generate(prompt="ignored", extra_body=fields).data[0].b64_json == expected
        tagged = client.images.generate(prompt="ignored <lora:INK:0.5>", extra_body={"seed": 1})
        assert [tagged.data[0].b64_json] == generate_through_api(server, seed=1, loras=LORAS[:1])
        edited = client.images.edit(prompt="", image=image_to_bytes(image), extra_body=fields)
        assert [edited.data[0].b64_json] == generate_through_api(server, image=image_to_base64(image), **fields)


def test_errors_name_the_lora_and_no_path(server, root):
    assert server.client.get("/loras", headers={"Authorization": ""}).status_code == 401
    write_lora(root / "loras/foreign.safetensors", 0, width=7)
    (root / "loras/partial.safetensors").write_bytes((root / "loras/ink.safetensors").read_bytes()[:-4])
    for name, status, code in [("foreign", 422, "invalid_lora"), ("partial", 422, "invalid_lora"), ("x", 404, None)]:
        response = server.generate(loras=[{"name": name}])
        error = get_error(response, status)
        assert (error["code"], error["param"]) == (code or "lora_not_found", "loras")
        assert f"LoRA {name}" in error["message"].replace("'", "")
        assert str(root.parent) not in response.text
        assert "retry-after" not in response.headers
    card = {"name": "partial", "size_bytes": (root / "loras/partial.safetensors").stat().st_size}
    assert card in server.client.get("/loras").json()["loras"]


def test_overwritten_file_does_not_change_request_across_worker_restart(server, root):
    sha256 = write_lora(path := root / "loras/changing.safetensors", 1)
    fields = {"seed": 0, "steps": 3, "loras": [{"name": "changing"}]}
    expected = generate_through_api(server, **fields)
    (worker,) = server.get_workers()
    worker.suspend()
    events = server.stream_events(**fields)
    assert next(events)[1]["lora_hashes"] == {"changing": sha256}
    write_lora(other := root / "other.safetensors", 2)
    path.write_bytes(other.read_bytes())
    worker.kill()
    assert [dict(events)["image"]["b64"]] == expected
    assert generate_through_api(server, **fields) != expected


def test_generate_command_combines_option_and_tags(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("<lora:7:2>\n")
    options = "--prompts", tmp_path / "prompts.txt", "--loras", "ink:0.5", "--loras", f"{LORAS[1]['name']}:-1"
    wait_for_success(start_generate(tmp_path / "out", "--server", server.url, *options))
    (expected,) = generate_through_api(server, seed=0, loras=[*LORAS, {"name": "customers/7", "scale": 2}])
    assert (tmp_path / "out/images/1-0.png").read_bytes() == base64.b64decode(expected)


def test_library_matches_server_and_deletes_its_snapshots(server, root, tiny_model_directory, cache_dir):
    existing = set(cache_dir.glob("loras/*/"))
    studio = Studio(tiny_model_directory, device="cpu", precision="fp32", lora_dir=root / "loras")
    (image,) = studio.generate(seed=1, loras="ink:0.5")
    assert np.array_equal(image, get_pixels(server.generate(**settings_of(image)))[0])
    assert settings_of(image)["loras"] == LORAS[:1]
    assert set(cache_dir.glob("loras/*/")) > existing
    del studio
    wait_until(lambda: set(cache_dir.glob("loras/*/")) == existing)
    for arguments in ({"lora_dir": root / "missing"}, {"offload": "cpu"}, {"quantization": "fp4"}):
        with pytest.raises(SetupError, match=next(iter(arguments))):
            Studio(tiny_model_directory, **arguments)


def test_picker_searches_and_its_loras_reach_code_and_restore(page, server, tmp_path):
    page.get_by_label("LoRAs", exact=True).click()
    expect(page.locator("#lora-options li")).to_have_count(50)
    add_lora(page, "INK", "ink", 0.5)
    add_lora(page, "paint oil", LORAS[1]["name"], -1)
    fill_fields(page, seed=3)
    expected = generate_through_api(server, seed=3, loras=LORAS)
    assert click_generate(page) == expected
    click_button(page, "Code")
    for language, filename in [("curl", "image.png"), ("Python", "3.png")]:
        run_snippet(page, language, tmp_path)
        assert (tmp_path / filename).read_bytes() == base64.b64decode(expected[0])
    page.keyboard.press("Escape")
    click_button(page, "Remove ink")
    drop_file(page, base64.b64decode(expected[0]))
    click_button(page, "Use its settings")
    expect(page.locator("#status")).to_have_text("Settings restored.")
    assert click_generate(page) == expected
    click_button(page, "Undo restore")
    expect(page.locator(".lora-row")).to_have_count(1)


def test_restore_reports_replaced_lora_and_invalid_scale_is_shown(page, server, root):
    page.expected_statuses.append(422)
    write_lora(root / "loras/new.safetensors", 1)
    (file,) = generate_through_api(server, loras=[{"name": "new"}])
    shutil.copy(root / "loras/ink.safetensors", root / "loras/new.safetensors")
    drop_file(page, base64.b64decode(file))
    click_button(page, "Use its settings")
    expect(page.locator("#status")).to_contain_text("another version of the LoRA new")
    page.get_by_label("Scale of new").fill("high")
    expect(page.locator("#error-loras")).to_have_text("The scale of LoRA 1 must be a number.")


def test_comparison_varies_lora_and_scale(page, server):
    fill_fields(page, seed=4)
    select_axes(page, "lora", "lora_scale")
    start_comparison(page, f"(none), {LORAS[1]['name']}", "0.5 1")
    expect(page.locator("#status")).to_have_text("Compared at seed 4")
    cells = [None, None, *([{"name": LORAS[1]["name"], "scale": scale}] for scale in (0.5, 1))]
    expected = [generate_through_api(server, seed=4, loras=loras)[0] for loras in cells]
    assert get_base64_files(page.locator("td img")) == expected


def test_model_list_shows_states_and_generate_loads_model(page, server):
    page.expected_statuses.append(500)
    options = page.locator("#field-model option")
    expect(options).to_have_text(["tiny · loaded", "broken · unloaded", "text · unloaded"])
    fill_fields(page, model="broken")
    click_button(page, "Load model")
    expect(options.nth(1)).to_have_text("broken · failed")
    fill_fields(page, model="text", prompt="a fox <lora:words>", seed=2)
    expect(page.locator("#output")).to_contain_text("loads on first use")
    assert server.client.get("/models").json()["models"][2]["state"] == "unloaded"
    assert click_generate(page) == generate_through_api(server, model="text", prompt="a fox <lora:words>", seed=2)
    expect(options.nth(2)).to_have_text("text · loaded")
    expect(page.locator("#field-negative_prompt")).to_be_visible()
