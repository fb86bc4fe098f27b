"""ComfyUI's schedules, against their definitions in ComfyUI's own unit: σ, or for a flow model the shifted time."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.sampling.comfyui_schedules import SDXL_ALIGNED_SIGMAS
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, ShiftGrowth
from sigmaserve_models.sampling.schedules import Schedule
from tests.support.mixture import PRECONDITIONERS

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SD = read_preconditioner({"_class_name": "DDIMScheduler", **BETAS})
FLOW = PRECONDITIONERS["flow"]
FLUX = replace(FLOW, flow_shift=math.exp(1.15), shift_growth=ShiftGrowth(1.15, 0))


def get_sigmas(name, steps, preconditioner):
    *sigmas, last = Schedule.for_model(name, preconditioner).get_sigmas(steps, preconditioner)
    assert last == 0
    return np.array(sigmas)


def get_definition(preconditioner):
    """Return the ascending training sigmas, the timesteps of its two ends, and the function from a timestep to σ."""
    if preconditioner is SD:
        alphas_cumprod = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)
        grid = np.sqrt(1 / alphas_cumprod - 1)
        return grid, (999, 0), lambda timesteps: np.exp(np.interp(timesteps, range(1000), np.log(grid)))
    if preconditioner.prediction == "edm":
        return np.geomspace(0.002, 80, 1000), np.log([80, 0.002]) / 4, lambda timesteps: np.exp(4 * timesteps)

    def shift_time(time):
        return preconditioner.flow_shift * time / (1 + (preconditioner.flow_shift - 1) * time)

    count = 10_000 if preconditioner is FLUX else 1000
    grid = shift_time(np.arange(1, count + 1) / count)
    return grid, (grid[-1], grid[0]), shift_time


@pytest.mark.parametrize("steps", [2, 7, 20, 61])
@pytest.mark.parametrize("preconditioner", [SD, PRECONDITIONERS["edm"], FLOW, FLUX], ids=["sd", "edm", "sd3", "flux"])
def test_grid_schedules_match_definitions(preconditioner, steps):
    grid, ends, to_sigma = get_definition(preconditioner)
    quantiles = stats.beta(0.6, 0.6).ppf(1 - np.arange(steps) / steps).round(12)  # The median is exactly 1/2.
    expected_sigmas = {
        "normal": to_sigma(np.linspace(*ends, steps)),
        "sgm_uniform": to_sigma(np.linspace(*ends, steps + 1)[:-1]),
        "simple": grid[[-1 - index * len(grid) // steps for index in range(steps)]],
        "beta": grid[np.unique(np.rint(quantiles * (len(grid) - 1)).astype(int))[::-1]],
    }
    for name, expected in expected_sigmas.items():
        sigmas = get_sigmas(name, steps, preconditioner)
        if preconditioner.prediction == "flow":
            sigmas = np.where(sigmas < PURE_NOISE_SIGMA, sigmas / (1 + sigmas), 1)
        assert sigmas == pytest.approx(expected, rel=1e-9), name


@pytest.mark.parametrize(
    ("preconditioner", "published"),
    [
        (SD, [14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152]),
        (
            replace(SD, aligned_sigmas=SDXL_ALIGNED_SIGMAS),
            [14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113],
        ),
    ],
)
def test_align_your_steps_interpolates_published_sigmas(preconditioner, published):
    """The paper's table and ComfyUI's values differ in the third decimal."""
    ten, twenty = (get_sigmas("align_your_steps", steps, preconditioner) for steps in (10, 20))
    assert ten == pytest.approx(published, abs=0.004)
    assert twenty[::2] == pytest.approx(ten)
    assert twenty[1::2] == pytest.approx(np.sqrt(ten * [*ten[1:], SD.sigma_min]), rel=1e-4)


def test_align_your_steps_starts_a_flow_model_at_pure_noise():
    expected = [PURE_NOISE_SIGMA, *get_sigmas("align_your_steps", 10, SD)[1:]]
    assert get_sigmas("align_your_steps", 10, FLOW) == pytest.approx(expected)
