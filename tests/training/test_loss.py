"""The sigma distributions, the loss weights and the loss, against known values."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.initialization import init_from_scratch
from sigmaserve_models.training.loss import DenoisingLoss
from tests.support.densities import get_density

EDM = Preconditioner("edm", 0.002, 80)


@pytest.mark.parametrize(
    "config",
    [
        TrainingConfig(),
        TrainingConfig(log_mean=3.0, log_std=1.2),
        TrainingConfig(noise="cosine", shift=3.0),
        TrainingConfig(noise="karras", rho=3.0),
        TrainingConfig(noise="loguniform"),
    ],
)
def test_sampled_sigmas_follow_truncated_density(config):
    loss, rng = DenoisingLoss.from_config(config, EDM), np.random.default_rng(0)
    log_sigmas = np.log(np.concatenate([loss.sample_sigmas(7, rng) for _ in range(3000)]))
    edges = np.linspace(np.log(0.002), np.log(80), 25)
    distribution = loss.schedule.get_distribution()
    masses = np.array([integrate.quad(get_density, *ends, (distribution,))[0] for ends in itertools.pairwise(edges)])
    expected, counts = len(log_sigmas) * masses / masses.sum(), np.histogram(log_sigmas, edges)[0]
    assert counts.sum() == len(log_sigmas)
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    ("weighting", "preconditioner", "expected"),
    [
        ("karras", EDM, [104, 4.25]),
        ("karras", Preconditioner("epsilon", 0.002, 80), [100, 0.25]),
        ("x0", EDM, [1, 1]),
        ("epsilon", EDM, [25, 1 / 16]),
        ("min_snr", EDM, [5, 1 / 16]),
    ],
)
def test_loss_weights_match_documented_formulas(weighting, preconditioner, expected):
    loss = DenoisingLoss.from_config(TrainingConfig(weighting=weighting), preconditioner)
    assert loss.get_weights(np.array([0.1, 2])) == pytest.approx(expected)


def test_initial_loss_is_near_one_at_every_sigma():
    torch.manual_seed(0)
    x0, config = torch.rand(12, 3, 32, 32) * 1.4 - 0.5, TrainingConfig(network_width=16)
    model = init_from_scratch(config, (32, 32), 3, [])
    preconditioner = model.get_noise_config(config, data_rms=float(x0.square().mean().sqrt())).to_preconditioner()
    loss = DenoisingLoss.from_config(config, preconditioner)
    losses = loss.compute_losses(model.network, x0, np.geomspace(0.002, 80, len(x0)), {})
    assert losses.tolist() == pytest.approx([1] * len(x0), abs=0.1)
