"""One server with several models, most of them text-conditioned."""

import base64
import io
import os
import subprocess

import diffusers
import numpy as np
import pytest
from PIL import ExifTags, Image

from testing.images import image_to_base64, make_right_half_mask, make_smooth_image
from testing.server import SIGMASERVE, Server, get_error, get_pixels
from testing.tiny_pipelines import BETAS, make_flux, make_safety_checker, make_stable_diffusion, save_pipeline
from tests.support.original_layout import save_single_file

SETTINGS = """
[sd]
source = "sd"
defaults = { steps = 3 }

[merge]
source = "merge.safetensors"
parts = "sd"
prediction = "v"
[merge.defaults]
sampler = "Euler a"
negative_prompt = "blur"
cfg_scale = 3
steps = 2
width = 24

[filtered]
source = "filtered"
defaults = { steps = 1 }

[unchecked]
source = "filtered"
safety_checker = false
distillation = "lcm"

[schnell]
source = "schnell"
defaults = { width = 16, height = 16 }
"""
IMAGE = make_smooth_image(75, 50)
MIXED_MODEL_REQUESTS = [
    {"model": "tiny", "steps": 5},
    {"model": "tiny", "image": image_to_base64(IMAGE), "mask": image_to_base64(make_right_half_mask(75, 50))},
    {"model": "sd", "prompt": "a fox", "n": 2},
    {"model": "sd", "prompt": "x" * 100, "negative_prompt": ""},
    {"model": "sd", "prompt": "a fox", "guidance": 0},
    {"model": "sd", "prompt": "naïve 🦊 <b>", "guidance": 1, "width": 22, "height": 10},
    {"model": "sd", "prompt": "a lake", "image": image_to_base64(IMAGE), "width": 22},
    {"model": "merge", "prompt": "a fox"},
    {"model": "unchecked", "prompt": "a fox"},
    {"model": "schnell", "prompt": "a fox"},
    {"model": "schnell", "prompt": "the sea", "image": image_to_base64(IMAGE), "strength": 0.5},
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The checkpoints and the settings file. The safety checker of `sd` flags no image, and `filtered`'s flags all."""
    root = tmp_path_factory.mktemp("text")
    pipeline = save_pipeline(
        lambda: make_stable_diffusion(diffusers.PNDMScheduler(**BETAS, steps_offset=1), make_safety_checker(2)),
        root / "sd",
    )
    save_single_file(pipeline, root / "merge.safetensors")
    save_pipeline(lambda: make_stable_diffusion(safety_checker=make_safety_checker(-2)), root / "filtered")
    save_pipeline(lambda: make_flux(dev=False), root / "schnell")
    (root / "models.toml").write_text(SETTINGS, encoding="utf-8-sig", newline="\r\n")
    return root


@pytest.fixture(scope="module")
def server(directory, tiny_model_directory):
    env = {"TEST_RECORD_CONNECTIONS": str(directory / "connections")}
    with Server(tiny_model_directory, "--settings", directory / "models.toml", "--device", "cpu", env=env) as server:
        yield server.wait_until_ready(timeout=300)


def test_each_model_card_has_its_defaults_and_fields(server, directory):
    cards = {card["name"]: card for card in server.client.get("/models").json()["models"]}
    assert list(cards) == ["tiny", "sd", "merge", "filtered", "unchecked", "schnell"]
    expected = {"sampler": "ddim", "eta": 1, "guidance": 3, "negative_prompt": "blur", "steps": 2, "width": 24}
    assert expected.items() <= cards["merge"]["defaults"].items()
    assert (cards["merge"]["prediction"], cards["sd"]["prediction"]) == ("v", "epsilon")
    assert (cards["sd"]["defaults"]["guidance"], cards["sd"]["limits"]["max_prompt_tokens"]) == (7.5, 450)
    assert {"guidance", "negative_prompt", "prompt"} & set(cards["schnell"]["fields"]) == {"prompt"}
    assert list(cards["unchecked"]["samplers"]) == ["lcm"]
    assert not (directory / "connections").exists()


def test_explicit_sampler_does_not_inherit_the_default_sampler_options(server):
    parameters = server.generate(model="merge", sampler="dpmpp_2m").json()["parameters"]
    assert "eta" not in parameters
    assert (parameters["steps"], parameters["guidance"]) == (2, 3)


def test_concurrent_requests_to_several_models_are_reproducible_from_parameters(server):
    requests = MIXED_MODEL_REQUESTS * 2
    futures = [server.submit(**fields) for fields in requests]
    responses = [future.result() for future in futures]
    for fields, response in zip(requests, responses, strict=True):
        expected = get_pixels(response)
        images = {name: fields[name] for name in ("image", "mask") if name in fields}
        assert np.array_equal(get_pixels(server.generate(**response.json()["parameters"], **images)), expected)


@pytest.mark.parametrize("model", ["tiny", "sd", "schnell"])
def test_inpainting_keeps_unmasked_pixels_and_the_source_size(server, model):
    mask = make_right_half_mask(75, 50)
    mask.paste(128, (30, 0, 37, 50))
    (pixels,) = get_pixels(
        server.generate(model=model, seed=0, image=image_to_base64(IMAGE), mask=image_to_base64(mask))
    )
    difference = np.abs(pixels.astype(int) - np.asarray(IMAGE))
    assert difference[:, :30].max() == 0
    assert 1 < difference[:, 30:37].mean() < difference[:, 37:].mean()
    assert difference[:, 30:37].max() <= 128


def test_strength_0_returns_the_source_image_without_its_metadata(server):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "a private camera"
    response = server.generate(model="sd", image=image_to_base64(IMAGE, exif=exif), strength=0, n=2)
    assert np.array_equal(get_pixels(response), np.stack([IMAGE] * 2))
    assert response.json()["evaluations"] == 0
    file = base64.b64decode(response.json()["images"][0]["b64"])
    assert Image.open(io.BytesIO(file)).info.keys() == {"sigmaserve"}
    assert b"private" not in file


def test_strength_0_runs_the_safety_checker(server):
    response = server.generate(model="filtered", image=image_to_base64(IMAGE), strength=0, seed=4)
    assert response.json()["images"] == [{"b64": None, "seed": 4, "flagged": True}]


def test_flagged_image_is_reported_and_omitted(server):
    assert server.generate(model="filtered", seed=4).json()["images"] == [{"b64": None, "seed": 4, "flagged": True}]
    response = server.client.post("/generate", json={"model": "filtered", "seed": 4}, headers={"Accept": "image/png"})
    assert (get_error(response, 422)["code"], response.headers["x-seed"]) == ("flagged", "4")
    assert server.generate(model="sd").json()["images"][0]["flagged"] is False
    assert get_pixels(server.generate(model="unchecked", seed=4)).std() > 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "sd", "prompt": "x" * 451}, "451 tokens, which exceeds max_prompt_tokens=450"),
        ({"model": "sd", "negative_prompt": "x" * 451}, "451 tokens"),
        ({"model": "sd", "prompt": "x" * 10**6}, "at most 20000 characters"),
        ({"model": "schnell", "prompt": "x" * 255}, "256 tokens, which exceeds max_prompt_tokens=255"),
        ({"model": "sd", "guidance": 1, "negative_prompt": "blur"}, "has no effect"),
        ({"model": "schnell", "negative_prompt": "blur"}, "does not use classifier-free guidance"),
        ({"model": "schnell", "guidance": 3}, "not trained for guidance"),
        ({"model": "unchecked", "sampler": "euler"}, "only sampler=lcm"),
        ({"model": "schnell", "width": 18}, "16 and 20"),
        ({"model": "sd", "image": "AAAA"}, "not an image"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_field_that_the_model_does_not_support_is_rejected(server, fields, message):
    error = get_error(server.generate(**fields), 422)
    assert message in error["message"]
    assert error["param"] == list(fields)[-1]


@pytest.mark.parametrize(
    "prompt", ["s3cr3t" * 75, "\x00\u202e<|endoftext|>s3cr3t"], ids=["max length", "control codes"]
)
def test_prompt_is_echoed_in_parameters_and_never_logged(server, prompt):
    body = server.generate(model="sd", prompt=prompt).json()
    assert body["parameters"]["prompt"] == prompt
    server.wait_for_log(body["id"])
    assert "s3cr3t" not in server.log


def test_prompt_with_a_lone_surrogate_is_rejected(server):
    body = rb'{"model": "sd", "prompt": "\ud800"}'
    response = server.client.post("/generate", content=body, headers={"Content-Type": "application/json"})
    assert get_error(response, 422)["param"] == "prompt"


def test_fetch_covers_every_model_in_the_settings_file(directory):
    command = [SIGMASERVE, "fetch", "--settings", directory / "models.toml"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout.count("are on disk")) == (0, 5), result.stderr


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("stepz = 3", "stepz is not a field"),
        ("seed = 3", "seed can only be set in a request"),
        ("prompt = 'a'", "has no text encoder"),
    ],
)
def test_invalid_defaults_stop_the_server_without_a_traceback(tiny_model_directory, tmp_path, defaults, message):
    (tmp_path / "models.toml").write_text(f"[tiny.defaults]\n{defaults}")
    with Server(tiny_model_directory, "--settings", tmp_path / "models.toml") as server:
        assert server.wait_for_exit() == 1
        assert message in server.get_log_records()[-1]["message"]
        assert "Traceback" not in server.log
