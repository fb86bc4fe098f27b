"""Sampler tables, against reference loops and against a distribution with a closed-form solution."""

import math
from itertools import product

import numpy as np
import pytest
import torch

from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS, Sampler
from sigmaserve_models.sampling.schedules import COMFYUI_SCHEDULES, Schedule
from sigmaserve_models.sampling.step import sample_loop
from tests.support import mixture, textbook
from tests.support.mixture import PRECONDITIONERS, exact_denoiser, make_exact_network, make_noise_sampler

EDM = PRECONDITIONERS["edm"]
CHURN_OPTIONS = {"s_churn": 3.0, "s_tmin": 0.05, "s_tmax": 30.0, "s_noise": 1.01}
SAMPLER_CASES = [
    *[("ddim", {"eta": eta}) for eta in (0.0, 0.3, 1.0)],
    *[("ddpm", {"variance": variance}) for variance in ("small", "large")],
    *[(name, churn) for name in ("euler", "heun") for churn in ({}, CHURN_OPTIONS, {"s_churn": 100.0})],
    *[("dpmpp_2m_sde", {"eta": eta}) for eta in (0.4, 1.0)],
    *[(name, {"eta": eta}) for name in ("dpmpp_sde", "dpmpp_3m_sde") for eta in (0.0, 0.4, 1.0)],
    *[(name, {}) for name in ("dpmpp_2m", "unipc", "lcm")],
]


def get_karras_sigmas(steps, **options):
    return Schedule.for_model("karras", EDM, **options).get_sigmas(steps, EDM)


def run_table(table, x, sample_noise=None, preconditioner=EDM):
    """Sample from the initial state `x` with the exact network."""
    if table.initial_churn:
        x = x + table.initial_churn * sample_noise()
    network = make_exact_network(preconditioner)
    return sample_loop(network, x, table, preconditioner, sample_noise=lambda index: sample_noise())


def test_every_sampler_has_a_reference_case():
    assert {name for name, _ in SAMPLER_CASES} == set(SAMPLER_OPTIONS)


@pytest.mark.parametrize("steps", [1, 2, 3, 11])
@pytest.mark.parametrize(("name", "options"), SAMPLER_CASES, ids=str)
def test_table_matches_reference_loop(name, options, steps):
    sigmas = get_karras_sigmas(steps, sigma_min=0.03)
    x = sigmas[0] * make_noise_sampler(0, (1, 64))()
    table_noise, reference_noise = make_noise_sampler(1, x.shape), make_noise_sampler(1, x.shape)
    actual = run_table(Sampler(name, **options).build_table(sigmas), x, table_noise)
    expected = getattr(textbook, name)(exact_denoiser, x, sigmas, reference_noise, **options)
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
    assert torch.equal(table_noise(), reference_noise()), "the samplers consumed different amounts of noise"


@pytest.mark.parametrize("name", ["heun", "dpmpp_sde"])
def test_two_stage_sampler_takes_2n_minus_1_evaluations(name):
    assert len(Sampler(name).build_table(get_karras_sigmas(18)).steps) == 35


def test_heun_is_first_order_from_pure_noise():
    steps = Sampler("heun").build_table([PURE_NOISE_SIGMA, 10.0, 1.0, 0.0]).steps
    assert len(steps) == 4
    assert max(abs(step.b0) for step in steps) < 5


@pytest.mark.parametrize(
    ("name", "order"), [("euler", 1), ("heun", 2), ("dpmpp_2m", 2), ("dpmpp_sde", 2), ("dpmpp_3m_sde", 2), ("unipc", 3)]
)
def test_order_of_convergence(name, order):
    """In one dimension the probability flow ODE preserves each point's CDF value, which gives the exact error."""

    def compute_cdf(x, sigma):
        std = math.hypot(mixture.STD, sigma)
        components = zip(mixture.WEIGHTS, mixture.MEANS, strict=True)
        return sum(weight * torch.special.ndtr((x - mean) / std) for weight, mean in components)

    x = 10 * make_noise_sampler(0, (1, 256))()
    errors = []
    for steps in (200, 400):
        sigmas = get_karras_sigmas(steps, sigma_min=0.02, sigma_max=10)[:-1]
        x_final = run_table(Sampler(name).build_table(sigmas), x)
        errors.append((compute_cdf(x_final, 0.02) - compute_cdf(x, 10)).abs().mean())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("name", "order"), [("ddim", 1), ("dpmpp_2m_sde", 2), ("dpmpp_sde", 2), ("dpmpp_3m_sde", 2)])
def test_weak_order_of_convergence(name, order):
    """On Gaussian data a sampler is linear in its noise, so one-hot noise gives the exact variance of its output."""

    def denoise_gaussian(scaled_x, c_noise):
        return 0 * scaled_x  # EDM's c_skip·x is the exact denoiser of data with the standard deviation sigma_data.

    errors = []
    for steps in (200, 400):
        table = Sampler(name, eta=1).build_table(get_karras_sigmas(steps, sigma_min=0.02, sigma_max=10)[:-1])
        basis = torch.eye(len(table.steps) + 1, dtype=torch.float64)[:, None]
        x = math.hypot(10, EDM.sigma_data) * basis[-1]
        x_final = sample_loop(denoise_gaussian, x, table, EDM, sample_noise=basis.__getitem__)
        errors.append(abs(x_final.square().sum() - EDM.sigma_data**2 - 0.02**2))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("prediction", ["epsilon", "edm", "flow"])
@pytest.mark.parametrize(
    ("name", "schedule"),
    # As published, dpmpp_3m_sde overshoots on the long last step of `normal`: see docs/samplers.md.
    [pair for pair in product(("dpmpp_sde", "dpmpp_3m_sde"), COMFYUI_SCHEDULES) if pair != ("dpmpp_3m_sde", "normal")],
)
def test_sde_sampler_on_comfyui_schedule_matches_data_mean_and_variance(name, prediction, schedule):
    preconditioner, sample_noise = PRECONDITIONERS[prediction], make_noise_sampler(0, (1, 4000))
    table = SamplingParams(steps=60, sampler=name, schedule=schedule).build_table(preconditioner)
    x = preconditioner.get_init_noise_sigma(table.initial_sigma) * sample_noise()
    samples = run_table(table, x, sample_noise, preconditioner)
    assert samples.mean().item() == pytest.approx(mixture.MEAN, abs=0.02)
    assert samples.var().item() == pytest.approx(mixture.VARIANCE, rel=0.1)


@pytest.mark.parametrize(
    "sampler",
    [
        Sampler("ddim", eta=0.5),
        Sampler("ddpm"),
        Sampler("ddpm", variance="large"),
        Sampler("euler", s_churn=20),
        Sampler("heun", s_churn=60),
        Sampler("dpmpp_2m_sde", eta=1),
    ],
    ids=lambda sampler: f"{sampler.name}-{sampler.variance}",
)
def test_stochastic_sampler_matches_data_mean_and_variance(sampler):
    sample_noise = make_noise_sampler(0, (1, 20_000))
    samples = run_table(sampler.build_table(get_karras_sigmas(800)), 80 * sample_noise(), sample_noise)
    assert samples.mean().item() == pytest.approx(mixture.MEAN, abs=0.01)
    assert samples.var().item() == pytest.approx(mixture.VARIANCE, rel=0.03)


@pytest.mark.parametrize("prediction", PRECONDITIONERS)
def test_prediction_type_does_not_change_output(prediction):
    sigmas = get_karras_sigmas(12, sigma_min=0.02)
    x = 80 * make_noise_sampler(0, (1, 3, 8, 8))()
    actual = run_table(Sampler("dpmpp_2m").build_table(sigmas), x, None, PRECONDITIONERS[prediction])
    torch.testing.assert_close(actual, textbook.dpmpp_2m(exact_denoiser, x, sigmas, None), atol=1e-8, rtol=0)


@pytest.mark.parametrize("sigma", [0.002, 0.1, 0.5, 3, 80])
def test_edm_input_and_target_have_unit_variance(sigma):
    x0, noise = np.random.default_rng(0).standard_normal((2, 200_000))
    x0 *= EDM.sigma_data
    x = x0 + sigma * noise
    c_in, c_skip, c_out, _ = EDM.get_scalings(sigma)
    assert np.var(c_in * x) == pytest.approx(1, abs=0.02)
    assert np.var((x0 - c_skip * x) / c_out) == pytest.approx(1, abs=0.02)


def test_init_noise_sigma_matches_prediction_type():
    scales = {name: PRECONDITIONERS[name].get_init_noise_sigma(3.0) for name in ("epsilon", "v", "x0", "edm", "flow")}
    assert scales == pytest.approx({"epsilon": 10**0.5, "v": 10**0.5, "x0": 10**0.5, "edm": 3, "flow": 4})
