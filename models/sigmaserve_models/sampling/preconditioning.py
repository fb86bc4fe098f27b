"""Preconditioning, which wraps any network F as a denoiser D that predicts x0 (Karras et al. 2022):

D(x, σ) = c_skip·x + c_out·F(c_in·x, c_noise)        where x = x0 + σ·ε
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sigmaserve_models.spec import Prediction

FloatArray = NDArray[np.float64]

# The finite substitute for σ = ∞, where flow models and models with zero terminal SNR start.
# diffusers caps the latter at the same σ (ᾱ = 2⁻²⁴).
PURE_NOISE_SIGMA = 4096.0


class Scalings(NamedTuple):
    """The coefficients of D, each with the shape of the σ that they were computed for."""

    c_in: FloatArray
    c_skip: FloatArray
    c_out: FloatArray
    c_noise: FloatArray


class ShiftGrowth(NamedTuple):
    """Resolution-dependent flow shift: ln(shift) = log_shift + per_patch · patch_count."""

    log_shift: float
    per_patch: float

    def get_log_shift(self, patch_count: int, steps: int) -> float:
        return self.log_shift + self.per_patch * patch_count


@dataclass(frozen=True)
class EmpiricalShift:
    """FLUX.2's flow shift: its publisher's fits for 10 and for 200 steps, interpolated linearly in the step count."""

    def get_log_shift(self, patch_count: int, steps: int) -> float:
        at_10, at_200 = 1.89833333 + 8.73809524e-5 * patch_count, 0.45666666 + 1.6927e-4 * patch_count
        return at_200 if patch_count > 4300 else at_10 + (at_200 - at_10) * (steps - 10) / 190


class Consistency(NamedTuple):
    """A latent consistency model (Luo et al. 2023), which predicts the ODE's endpoint, not a posterior mean."""

    timestep_stride: int = 20  # The spacing of the timesteps that it was distilled on.
    timestep_scaling: float = 10.0


@dataclass(frozen=True)
class Preconditioner:
    """A network's prediction type and the range of σ that it was trained on."""

    prediction: Prediction
    sigma_min: float
    sigma_max: float
    # ln σ at each training timestep, ascending. Only ε, v and x0 models can have discrete timesteps.
    log_sigmas: FloatArray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    steps_offset: int = 0
    sigma_data: float = 0.5
    flow_shift: float = 1.0
    # A flow network's c_noise at flow time 1, which is pure noise.
    flow_time_scale: float = 1000.0
    shift_growth: ShiftGrowth | EmpiricalShift | None = None
    # The flow time of the last evaluation, if the checkpoint fixes it.
    flow_terminal: float | None = None
    consistency: Consistency | None = None
    # The descending flow times, from 1 and before the shift, if the checkpoint was distilled for unevenly spaced ones.
    flow_times: tuple[float, ...] = field(default=(), repr=False)
    # The sigmas that the `align_your_steps` schedule interpolates, if they are not those of Stable Diffusion 1.
    aligned_sigmas: tuple[float, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def from_alphas_cumprod(cls, prediction: Prediction, alphas_cumprod: FloatArray, steps_offset: int = 0) -> Self:
        """Return the preconditioner of a model trained on x_t = sqrt(ᾱ_t)·x0 + sqrt(1 − ᾱ_t)·ε."""
        alphas_cumprod = np.where(alphas_cumprod > 0, alphas_cumprod, 1 / (1 + PURE_NOISE_SIGMA**2))
        sigmas = np.sqrt((1 - alphas_cumprod) / alphas_cumprod)
        sigmas = np.maximum.accumulate(sigmas)  # Stay monotonic if a finite σ exceeds PURE_NOISE_SIGMA.
        return cls(prediction, float(sigmas[0]), float(sigmas[-1]), np.log(sigmas), steps_offset)

    @property
    def num_train_timesteps(self) -> int:
        """The number of discrete training timesteps, or 0 for a continuous-time model."""
        return len(self.log_sigmas)

    def t_to_sigma(self, timestep: ArrayLike) -> FloatArray:
        """Return σ at a fractional timestep, interpolating linearly in ln σ."""
        log_sigma = np.interp(np.asarray(timestep, float), np.arange(self.num_train_timesteps), self.log_sigmas)
        return np.asarray(np.exp(log_sigma))

    def sigma_to_t(self, sigma: ArrayLike) -> FloatArray:
        """Invert `t_to_sigma`. The timestep is not rounded."""
        return np.asarray(np.interp(np.log(sigma), self.log_sigmas, np.arange(self.num_train_timesteps)))

    def get_scalings(self, sigma: ArrayLike) -> Scalings:
        """Return c_in, c_skip, c_out and c_noise at each σ, in float64."""
        c_in, c_skip, c_out, c_noise = self._get_prediction_scalings(np.asarray(sigma, np.float64))
        if self.consistency:  # The boundary condition: at timestep 0, D returns the network's input.
            time = c_noise * self.consistency.timestep_scaling
            std = np.hypot(time, 0.5)
            c_skip, c_out = (0.5 / std) ** 2 * c_in + time / std * c_skip, time / std * c_out
        return Scalings(c_in, c_skip, c_out, c_noise)

    def _get_prediction_scalings(self, sigma: FloatArray) -> Scalings:
        r = np.hypot(1, sigma)
        c_noise = self.sigma_to_t(sigma) if self.num_train_timesteps else np.log(sigma) / 4
        match self.prediction:
            case "epsilon":
                return Scalings(1 / r, np.ones_like(sigma), -sigma, c_noise)
            case "v":
                return Scalings(1 / r, 1 / r**2, -sigma / r, c_noise)
            case "x0":
                return Scalings(1 / r, np.zeros_like(sigma), np.ones_like(sigma), c_noise)
            case "edm" | "edm_v":
                std = np.hypot(sigma, self.sigma_data)
                c_out = sigma * self.sigma_data / std * (1 if self.prediction == "edm" else -1)
                return Scalings(1 / std, (self.sigma_data / std) ** 2, c_out, c_noise)
            case "flow":
                time = np.where(sigma < PURE_NOISE_SIGMA, sigma / (1 + sigma), 1.0)
                return Scalings(1 / (1 + sigma), 1 / (1 + sigma), -time, time * self.flow_time_scale)

    def get_init_noise_sigma(self, sigma: float) -> float:
        """Return the factor that scales unit-variance noise to the initial state at `sigma`."""
        return sigma if self.prediction in ("edm", "edm_v") else float(1 / self.get_scalings(sigma).c_in)
