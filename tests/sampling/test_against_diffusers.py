"""The default model in fp32, through the engine and OpenVINO, against diffusers' schedulers."""

import diffusers
import pytest
import torch

from sigmaserve.config import DEFAULT_MODEL
from sigmaserve_models.loader.checkpoint import Checkpoint
from sigmaserve_models.loader.load import load_model
from testing.engines import create_engine, get_max_rmse, run_request, to_pixels

pytestmark = pytest.mark.slow

SEED, STEPS = 3, 10


@pytest.fixture(scope="module")
def engine():
    return create_engine(load_model(DEFAULT_MODEL), precision="fp32")


@pytest.fixture(scope="module")
def sample_with_diffusers(real_model):
    """A function that returns the pixels and the scheduler. `real_model` puts the checkpoint in the cache."""
    directory = Checkpoint.from_cache(DEFAULT_MODEL).directory
    unet = diffusers.UNet2DModel.from_pretrained(directory, use_safetensors=True)

    @torch.inference_mode()
    def sample_image(scheduler_name, config, step_options):
        scheduler = getattr(diffusers, scheduler_name).from_pretrained(directory, **config)
        scheduler.set_timesteps(STEPS)
        generator = torch.Generator().manual_seed(SEED)
        x = torch.randn((1, 3, 32, 32), generator=generator) * scheduler.init_noise_sigma
        if not scheduler_name.startswith("UniPC"):
            step_options = {"generator": generator, **step_options}
        for timestep in scheduler.timesteps:
            output = unet(scheduler.scale_model_input(x, timestep), timestep).sample
            x = scheduler.step(output, timestep, x, **step_options).prev_sample
        return to_pixels(x), scheduler

    return sample_image


TRAILING = {"timestep_spacing": "trailing"}
CLIPPED = {"use_clipped_model_output": True}


@pytest.mark.parametrize(
    ("fields", "scheduler_name", "config", "step_options"),
    [
        *[({"eta": eta}, "DDIMScheduler", TRAILING, {"eta": eta, **CLIPPED}) for eta in (0, 0.5, 1)],
        ({"eta": 0, "clip": False, "schedule": "leading"}, "DDIMScheduler", {"clip_sample": False}, {}),
        ({"sampler": "ddpm", "schedule": "leading"}, "DDPMScheduler", {"variance_type": "fixed_small"}, {}),
        ({"variance": "large", "schedule": "leading"}, "DDPMScheduler", {}, {}),
        (
            {"sampler": "euler", "schedule": "leading"},
            "EulerDiscreteScheduler",
            {"timestep_spacing": "leading"},
            {},
        ),
    ],
    ids=str,
)
def test_single_step_sampler_matches_diffusers(
    engine, sample_with_diffusers, fields, scheduler_name, config, step_options
):
    expected, _ = sample_with_diffusers(scheduler_name, config, step_options)
    assert get_max_rmse(run_request(engine, seed=SEED, steps=STEPS, **fields), expected) <= 0.5


@pytest.mark.parametrize(
    ("sampler", "scheduler_name", "config"),
    [
        ("dpmpp_2m", "DPMSolverMultistepScheduler", {}),
        ("dpmpp_2m_sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("unipc", "UniPCMultistepScheduler", {}),
    ],
)
def test_multistep_sampler_matches_diffusers_on_its_sigmas(
    engine, sample_with_diffusers, sampler, scheduler_name, config
):
    config = {"variance_type": None, **config} if "DPM" in scheduler_name else config
    expected, scheduler = sample_with_diffusers(scheduler_name, config, {})
    fields = {"seed": SEED, "sigmas": scheduler.sigmas.tolist()}
    assert get_max_rmse(run_request(engine, sampler=sampler, **fields), expected) <= 0.5
    assert get_max_rmse(run_request(engine, sampler="euler", **fields), expected) > 2  # The negative control.


def test_default_precision_is_close_to_fp32(engine):
    fields = {"seed": 0, "n": 4, "steps": 12, "sampler": "ddim"}
    pixels = run_request(create_engine(load_model(DEFAULT_MODEL)), **fields)
    assert get_max_rmse(pixels, run_request(engine, **fields)) <= 2
