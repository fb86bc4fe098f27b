"""Noise distributions and schedules, against SciPy and diffusers."""

import math
from itertools import pairwise

import diffusers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.sampling.distributions import Cosine, FlowTime, Karras, LogNormal, LogUniform
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS, Schedule, get_supported_schedules
from tests.support.densities import get_density
from tests.support.mixture import PRECONDITIONERS

DISCRETE = PRECONDITIONERS["epsilon"]
DISTRIBUTIONS = [Cosine(), Cosine(4), LogNormal(), Karras(0.002, 80), LogUniform(0.002, 80), FlowTime(3)]


def get_sigmas(name, steps, preconditioner=DISCRETE, **options):
    return Schedule.for_model(name, preconditioner, **options).get_sigmas(steps, preconditioner)


def get_timesteps(name, steps, preconditioner=DISCRETE):
    return preconditioner.sigma_to_t(get_sigmas(name, steps, preconditioner)[:-1])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=repr)
def test_density_cdf_and_quantile_are_consistent(distribution):
    low, high = distribution.quantile(0.1), distribution.quantile(0.75)
    mass, _ = integrate.quad(get_density, math.log(low), math.log(high), args=(distribution,))
    assert mass == pytest.approx(0.65)
    assert (distribution.cdf(low), distribution.cdf(high)) == pytest.approx((0.1, 0.75))


def test_quantiles_match_scipy():
    assert Cosine(4).quantile(0.3) == pytest.approx(stats.halfcauchy(scale=4).ppf(0.3))
    assert LogNormal().quantile(0.3) == pytest.approx(stats.lognorm(1.2, scale=math.exp(-1.2)).ppf(0.3))
    assert LogUniform(0.1, 50).quantile(0.3) == pytest.approx(stats.loguniform(0.1, 50).ppf(0.3))


@pytest.mark.parametrize(
    ("name", "options", "transform"),
    [
        ("karras", {}, lambda sigma: sigma ** (1 / 7)),
        ("karras", {"rho": 0.5}, np.square),
        ("exponential", {}, np.log),
        ("cosine", {"shift": 2}, lambda sigma: np.arctan(sigma / 2)),
        ("lognormal", {}, lambda sigma: stats.norm(-1.2, 1.2).cdf(np.log(sigma))),
        ("flow", {"shift": 3}, lambda sigma: (sigma / 3) / (1 + sigma / 3)),
    ],
)
def test_sigmas_are_uniform_under_schedule_transform(name, options, transform):
    *nonzero, last = get_sigmas(name, 9, sigma_min=0.05, sigma_max=60, **options)
    assert last == 0
    assert transform(np.array(nonzero)) == pytest.approx(np.linspace(transform(60), transform(0.05), 9))


def test_timestep_schedules():
    assert get_timesteps("leading", 4) == pytest.approx([750, 500, 250, 0])
    assert get_timesteps("trailing", 3) == pytest.approx([999, 666, 332])
    assert get_timesteps("linspace", 3) == pytest.approx([999, 499.5, 0])
    assert get_timesteps("quadratic", 4) == pytest.approx([800, 355, 88, 0])
    assert len(get_timesteps("trailing", 61)) == 61


def test_steps_offset_stays_within_training_timesteps():
    preconditioner = read_preconditioner({"_class_name": "DDIMScheduler", "steps_offset": 1})
    assert get_timesteps("leading", 4, preconditioner) == pytest.approx([751, 501, 251, 1])
    assert get_timesteps("leading", 1000, preconditioner) == pytest.approx(np.arange(999, 0, -1))


@pytest.mark.parametrize("name", SCHEDULE_OPTIONS)
def test_single_step_starts_at_sigma_max(name):
    assert get_sigmas(name, 1) == [DISCRETE.sigma_max, 0]


@given(st.data(), st.sampled_from(list(PRECONDITIONERS.values())), st.integers(1, 1200))
def test_sigmas_strictly_decrease_to_zero(data, preconditioner, steps):
    name = data.draw(st.sampled_from(get_supported_schedules(preconditioner)))
    ranges = {"rho": (0.1, 100), "shift": (0.001, 1000), "log_mean": (-10, 10), "log_std": (0.1, 100)}
    options = {key: data.draw(st.floats(*ranges[key])) for key in SCHEDULE_OPTIONS[name] if key in ranges}
    sigmas = get_sigmas(name, steps, preconditioner, **options)
    assert 2 <= len(sigmas) <= steps + 1
    assert sigmas[0] <= preconditioner.sigma_max * (1 + 1e-12)
    assert sigmas[-1] == 0
    assert all(high > low for high, low in pairwise(sigmas))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
        {"beta_schedule": "squaredcos_cap_v2"},
        {"beta_schedule": "sigmoid", "num_train_timesteps": 400},
        {"trained_betas": [0.01, 0.1, 0.5]},
        {"rescale_betas_zero_snr": True},
    ],
)
def test_alphas_cumprod_matches_diffusers(config):
    expected = diffusers.DDPMScheduler(**config).alphas_cumprod.numpy()
    preconditioner = read_preconditioner({"_class_name": "DDPMScheduler", **config})
    assert 1 / (1 + np.exp(2 * preconditioner.log_sigmas)) == pytest.approx(expected, rel=1e-3, abs=1e-7)
