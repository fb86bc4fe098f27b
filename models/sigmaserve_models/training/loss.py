"""The denoising loss w(σ)·|D(x0 + σ·ε, σ) − x0|², and the distribution of σ."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sigmaserve_models.model import Condition
from sigmaserve_models.sampling.preconditioning import FloatArray, Preconditioner
from sigmaserve_models.sampling.samplers import SamplerStep, SamplerTable
from sigmaserve_models.sampling.schedules import Schedule, ScheduleName
from sigmaserve_models.sampling.step import Coefficients, Network, build_coefficient_matrix, denoise
from sigmaserve_models.training.config import TrainingConfig, Weighting

# An image's layout and color are decided at high σ. With the −1.2 and 1.2 of Karras et al. (2022), 1 sample in 500
# is above σ = 10, and a short run learns the wrong proportions of the data's modes.
_LOGNORMAL_DEFAULTS = {"log_mean": -0.4, "log_std": 1.6}
_MIN_SNR_GAMMA = 5  # Hang et al. (2023).


@dataclass(frozen=True)
class DenoisingLoss:
    preconditioner: Preconditioner
    schedule: Schedule  # Training samples σ from the distribution whose quantiles this schedule takes.
    weighting: Weighting

    @classmethod
    def from_config(cls, config: TrainingConfig, preconditioner: Preconditioner) -> Self:
        name: ScheduleName = "exponential" if config.noise == "loguniform" else config.noise
        parameters = (_LOGNORMAL_DEFAULTS if name == "lognormal" else {}) | config.noise_parameters
        return cls(preconditioner, Schedule.for_model(name, preconditioner, **parameters), config.weighting)

    def sample_sigmas(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Sample one σ from each of `count` equally likely strata, which reduces the gradient's variance."""
        distribution = self.schedule.get_distribution()
        sigma_range = self.schedule.sigma_min, self.schedule.sigma_max
        low, high = map(distribution.cdf, sigma_range)
        probabilities = low + (high - low) * (np.arange(count) + rng.random(count)) / count
        return np.clip([distribution.quantile(p) for p in probabilities.clip(1e-15, 1 - 1e-15)], *sigma_range)

    def get_weights(self, sigmas: FloatArray) -> FloatArray:
        """Return w(σ)."""
        snr = (self.preconditioner.sigma_data / sigmas) ** 2
        match self.weighting:
            case "karras":  # Weights the error of the network's raw output equally at every σ.
                return self.preconditioner.get_scalings(sigmas).c_out ** -2
            case "x0":
                return np.ones_like(sigmas)
            case "epsilon":
                return snr
            case "min_snr":
                return np.minimum(snr, _MIN_SNR_GAMMA)

    def compute_losses(self, network: Network, x0: Tensor, sigmas: FloatArray, condition: Condition) -> Tensor:
        """Return each image's loss, averaged over its elements.

        Args:
            x0: [batch, ...]
            sigmas: [batch]
        """
        # A table with one step for each image yields the same coefficients that sampling uses at its σ.
        table = SamplerTable(0, 0, tuple(SamplerStep(sigma, sigma, 0, 0) for sigma in sigmas))
        matrix = build_coefficient_matrix(table, self.preconditioner)
        columns = torch.column_stack([torch.from_numpy(sigmas), torch.from_numpy(self.get_weights(sigmas)), matrix])
        sigma, weight, *coefficients = columns.to(x0).T.reshape(-1, len(x0), *[1] * (x0.ndim - 1))
        denoised = denoise(network, x0 + sigma * torch.randn_like(x0), Coefficients(*coefficients), condition)
        return torch.mean((weight * (denoised - x0).square()).flatten(1), dim=1)
