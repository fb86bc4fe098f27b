"""Explicit noise, /invert, /resolve and image metadata, on a running server."""

import json
from base64 import b64decode, b64encode

import numpy as np
import pytest
import torch

from sigmaserve.library import settings_of
from sigmaserve.service.inputs.noise import serialize_noise
from sigmaserve.service.outputs.metadata import read_metadata
from testing.images import base64_to_image, image_to_base64, make_smooth_image
from testing.server import get_error, get_pixels

SPECIAL_CHARACTERS = 'é \U0001f98a "}} \\ <b>\r\n\x00'


@pytest.fixture
def server(multi_model_server):
    return multi_model_server


def noise_to_base64(noise):
    return b64encode(serialize_noise(np.asarray(noise, np.float32))).decode()


def test_initial_noise_of_seed_reproduces_its_image(server):
    noise = noise_to_base64(torch.randn((3, 8, 12), generator=torch.Generator().manual_seed(5)).numpy())
    expected = get_pixels(server.generate(seed=5, width=12, eta=0.7))
    assert np.array_equal(get_pixels(server.generate(seed=5, noise=noise, eta=0.7)), expected)
    assert not np.array_equal(get_pixels(server.generate(seed=6, noise=noise, eta=0.7)), expected)
    assert np.array_equal(*get_pixels(server.generate(noise=noise, n=2)))


@pytest.mark.parametrize("fields", [{}, {"model": "pets"}, {"model": "text", "prompt": "a fox"}])
def test_inversion_response_forms_deterministic_request(server, fields):
    image = image_to_base64(make_smooth_image(16, 12))
    body = server.client.post("/invert", json={"image": image, "steps": 6, **fields}).json()
    assert body["evaluations"] == 6
    first, second = (get_pixels(server.generate(**body["parameters"], noise=body["noise"])) for _ in range(2))
    assert first.shape == (1, 12, 16, 3)
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("/generate", {"blend": 0.5}, "blend"),
        ("/generate", {"noise": "AAAA"}, "noise"),
        ("/generate", {"noise": noise_to_base64(np.full((3, 8, 8), np.nan))}, "noise"),
        ("/generate", {"noise": noise_to_base64(np.zeros((4, 8, 8)))}, "noise"),
        ("/generate", {"noise": noise_to_base64(np.zeros((3, 8, 8))), "width": 12}, "noise"),
        ("/generate", {"file_quality": 50}, "file_quality"),
        ("/generate", {"model": "text", "prompt": "\u3000" * 15000, "format": "jpeg", "metadata": "all"}, "metadata"),
        ("/generate", {"\ud800": 1}, "\ufffd"),
        ("/invert", {}, "image"),
        ("/invert", {"image": "AAAA", "eta": 1}, "eta"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_field_returns_422_with_param(server, route, fields, param):
    response = server.client.post(route, content=json.dumps(fields), headers={"Content-Type": "application/json"})
    assert get_error(response, 422)["param"] == param


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_metadata_reproduces_one_image_of_batch(server, image_format):
    third = server.generate(model="pets", n=4, eta=0.5, blend_seed=1, format=image_format).json()["images"][2]
    assert server.generate(**settings_of(base64_to_image(third["b64"]))).json()["images"] == [third]


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_metadata_has_prompts_only_in_mode_all(server, image_format):
    prompt = f"secret {SPECIAL_CHARACTERS}"

    def generate_file(**fields):
        request = {"model": "text", "prompt": prompt, "negative_prompt": "secret", "format": image_format}
        return server.generate(**request | fields).json()["images"][0]["b64"]

    default_file, full_file = generate_file(), generate_file(metadata="all")
    assert b"secret" not in b64decode(default_file)
    assert read_metadata(base64_to_image(default_file))["needs"] == ["prompt", "negative_prompt"]
    assert generate_file(**settings_of(base64_to_image(default_file))) == default_file
    assert settings_of(base64_to_image(full_file))["prompt"] == prompt
    assert server.generate(**settings_of(base64_to_image(full_file))).json()["images"][0]["b64"] == full_file
    assert settings_of(base64_to_image(generate_file(metadata="none"))) is None


def test_resolve_matches_generate(server):
    request = {"seed": 1, "sampler": "heun", "sigmas": [9, 3, 1]}
    resolved = server.client.post("/resolve", json=request).json()
    assert resolved.pop("levels") == [9, 3, 3, 1, 1]
    assert resolved.items() < server.generate(**request).json().items()
