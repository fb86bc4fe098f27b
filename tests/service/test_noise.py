"""The initial noise: seed blending, explicit noise and inversion."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from sigmaserve.config import Limits
from sigmaserve.engine.noise import slerp
from sigmaserve.library import Studio
from sigmaserve.service.inputs.inversion import process_inversion
from sigmaserve.service.inputs.noise import serialize_noise
from sigmaserve.service.inputs.schemas import GenerateRequest
from testing.engines import create_fixed_profile_engine, get_max_rmse, make_request, run_request
from testing.images import make_smooth_image
from tests.support.mixture import MixtureModel


@pytest.fixture(scope="module")
def engine():
    return create_fixed_profile_engine(MixtureModel(labels=("only",)))


def test_slerp_has_constant_angular_speed():
    start, end = torch.eye(2) * 3
    assert torch.allclose(slerp(start, end, 1 / 3), 3 * torch.tensor([math.sqrt(3) / 2, 0.5]))
    assert torch.equal(slerp(start, start, 0.7), start)


def test_blend_interpolates_between_images_of_two_seeds(engine):
    first, second = (run_request(engine, seed=seed) for seed in (1, 2))
    blends = [run_request(engine, seed=1, blend_seed=2, blend=fraction) for fraction in (0, 0.25, 0.5, 1)]
    assert np.array_equal(blends[0], first)
    assert np.array_equal(blends[-1], second)
    assert 0 < get_max_rmse(blends[1], first) < get_max_rmse(blends[2], first) < get_max_rmse(second, first)


def test_noise_array_is_copied_and_matches_its_safetensors_file(engine):
    noise = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)
    from_file = make_request(engine, noise=serialize_noise(noise)).initial_noise
    for array in (noise, np.asfortranarray(noise, np.float64)):
        from_array = make_request(engine, noise=array).initial_noise
        assert (from_array.dtype, from_array.flags.c_contiguous) == (np.float32, True)
        assert np.array_equal(from_array, from_file)
        assert not np.shares_memory(from_array, array)


def test_inversion_has_noise_output_type(engine):
    request = GenerateRequest(image=make_smooth_image(8, 8), sigmas=[9, 3, 1])
    inversion = process_inversion(request, engine.served_models, Limits(), "id").engine_request
    assert inversion.output_type == "noise"
    assert [step.sigma for step in inversion.table.steps] == [1, 1, 3]
    assert make_request(engine, image=request.image).output_type == "image"


@pytest.mark.slow
def test_inversion_error_decreases_with_steps_on_real_weights():
    studio = Studio(device="cpu")
    (image,) = studio.generate(seed=7)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    reconstructions = [studio.generate(**studio.invert(image, steps=steps))[0] for steps in (10, 30, 100)]
    errors = [get_max_rmse(np.asarray(result)[None], np.asarray(image)[None]) for result in reconstructions]
    assert errors[0] > 1.5 * errors[1] > 1.5**2 * errors[2]
    assert errors[2] < 6
