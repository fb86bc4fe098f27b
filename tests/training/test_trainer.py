"""The optimizer loop: convergence to a known denoiser, and exact restoring of its state."""

from typing import get_args

import numpy as np
import pytest
import torch

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.training.config import TrainedPrediction, TrainingConfig
from sigmaserve_models.training.initialization import init_from_scratch
from sigmaserve_models.training.loss import DenoisingLoss
from sigmaserve_models.training.trainer import Trainer
from tests.support.mixture import MEANS, STD, WEIGHTS, exact_denoiser


class RbfNetwork(torch.nn.Module):
    """An elementwise network. Radial basis features let it learn sharp transitions in few steps."""

    def __init__(self):
        super().__init__()
        self.mlp = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.SiLU(), torch.nn.Linear(32, 18))

    def forward(self, x, c_noise):
        x, c_noise = x[..., None], c_noise[:, None, None]
        features = torch.cat([(3 * x - torch.linspace(-5, 5, 17)).square().neg().exp(), x], dim=-1)
        weights = self.mlp((8 * c_noise - torch.linspace(-4.6, 1.4, 8)).square().neg().exp())
        return (weights * features).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize("prediction", get_args(TrainedPrediction))
def test_training_converges_to_exact_denoiser(prediction):
    torch.manual_seed(0)
    preconditioner, rng, total_steps = Preconditioner(prediction, 0.1, 2), np.random.default_rng(0), 1500

    def sample_data():
        return torch.tensor(rng.choice(MEANS, (32, 256), p=WEIGHTS)).float() + STD * torch.randn(32, 256)

    def measure_rmse(network):
        sigmas = np.geomspace(0.1, 2, 32)
        columns = torch.tensor(np.array([*preconditioner.get_scalings(sigmas), sigmas])).float()
        c_in, c_skip, c_out, c_noise, sigma = columns[..., None]
        x = sample_data() + sigma * torch.randn(32, 256)
        denoised = c_skip * x + c_out * network(c_in * x, c_noise[:, 0])
        return (denoised - exact_denoiser(x, sigma)).square().mean().sqrt()

    loss = DenoisingLoss.from_config(TrainingConfig(noise="loguniform"), preconditioner)
    trainer = Trainer(RbfNetwork(), loss, 0.01, total_steps, use_bf16=False)
    assert measure_rmse(trainer.ema_model) > 0.04
    for _ in range(total_steps):
        trainer.compute_gradients(sample_data(), loss.sample_sigmas(32, rng), {})
        trainer.optimizer_step()
    assert measure_rmse(trainer.ema_model) < 0.012


def test_state_dict_round_trip_continues_bit_identically():
    config = TrainingConfig(network_width=16)
    loss = DenoisingLoss.from_config(config, Preconditioner("edm", 0.002, 80))

    def create_trainer():
        return Trainer(init_from_scratch(config, (4, 4), 3, []).network, loss, 0.01, 6, use_bf16=False)

    def train_until(trainer, last_step):
        for step in range(trainer.step, last_step):
            torch.manual_seed(step)
            trainer.compute_gradients(torch.randn(2, 3, 4, 4), np.array([0.5, 2.0]), {})
            trainer.optimizer_step()

    original, restored = create_trainer(), create_trainer()
    train_until(original, 3)
    # A checkpoint's tensors are contiguous, unlike the channels-last parameters.
    restored.load_state_dict({name: tensor.contiguous() for name, tensor in original.state_dict().items()}, step=3)
    assert restored.step == 3
    train_until(original, 6)
    train_until(restored, 6)
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), rtol=0, atol=0)
