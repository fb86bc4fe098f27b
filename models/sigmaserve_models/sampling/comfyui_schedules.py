"""The schedules that ComfyUI defines. All but `align_your_steps` select from a grid of the model's training sigmas."""

from functools import cache
from typing import Literal

import numpy as np

from sigmaserve_models.sampling.preconditioning import FloatArray, Preconditioner

ComfyUIScheduleName = Literal["normal", "simple", "sgm_uniform", "beta", "align_your_steps"]

# The ten-step schedules of Align Your Steps (Sabour et al. 2024), with sigma_min in place of the final 0.
_SD1_ALIGNED_SIGMAS = (
    *(14.6146412293, 6.4745760956, 3.8636745985, 2.6946151520, 1.8841921177, 1.3943805092),
    *(0.9642583904, 0.6523686016, 0.3977456272, 0.1515232662, 0.0291671582),
)
SDXL_ALIGNED_SIGMAS = (
    *(14.6146412293, 6.3184485287, 3.7681790315, 2.1811480769, 1.3405244945, 0.8620721141),
    *(0.5550693289, 0.3798540708, 0.2332364134, 0.1114188177, 0.0291671582),
)
_BETA_SHAPE = 0.6  # Both parameters of the beta distribution (Lee et al. 2024).


def get_comfyui_sigmas(name: ComfyUIScheduleName, steps: int, preconditioner: Preconditioner) -> FloatArray:
    """Return `steps` sigmas that never increase, without the final 0."""
    if name == "align_your_steps":
        return _get_aligned_sigmas(steps, preconditioner)
    # ComfyUI's grid is finer for the flow models whose shift depends on the image size.
    grid_size = preconditioner.num_train_timesteps or (10_000 if preconditioner.shift_growth else 1000)
    match name:
        case "simple":
            indices = grid_size - 1 - np.floor(np.arange(steps) * (grid_size / steps))
        case "beta":  # The index nearest to each quantile is the number of midpoints below that quantile.
            probabilities = 1 - np.linspace(0, 1, steps, endpoint=False)
            indices = np.searchsorted(_get_midpoint_beta_cdf(grid_size), probabilities, side="right").astype(float)
        case _:
            # 0, but a flow model ends at its lowest shifted time, which the grid then shifts again.
            shift = preconditioner.flow_shift
            last_index = grid_size * shift / (shift + grid_size - 1) - 1
            indices = np.linspace(grid_size - 1, last_index, steps, endpoint=name == "normal")
    return _get_grid_sigmas(indices, grid_size, preconditioner)


def _get_grid_sigmas(indices: FloatArray, grid_size: int, preconditioner: Preconditioner) -> FloatArray:
    """Return σ at fractional `indices`. The grid is the timesteps, or even in flow time, or even in ln σ."""
    if preconditioner.num_train_timesteps:
        return preconditioner.t_to_sigma(indices)
    if preconditioner.prediction == "flow":
        with np.errstate(divide="ignore"):  # The last index is pure noise.
            sigmas = preconditioner.flow_shift * (indices + 1) / (grid_size - 1 - indices)
        return np.minimum(sigmas, preconditioner.sigma_max)
    ratio = preconditioner.sigma_min / preconditioner.sigma_max
    return preconditioner.sigma_max * ratio ** (1 - indices / (grid_size - 1))


def _get_aligned_sigmas(steps: int, preconditioner: Preconditioner) -> FloatArray:
    """Interpolate the published sigmas in ln σ."""
    knots = np.log(preconditioner.aligned_sigmas or _SD1_ALIGNED_SIGMAS)
    sigmas: FloatArray = np.exp(np.interp(np.arange(steps) / steps, np.linspace(0, 1, len(knots)), knots))
    if preconditioner.prediction == "flow":  # Its initial state is valid only at flow time 1.
        sigmas[0] = preconditioner.sigma_max
    return np.minimum(sigmas, preconditioner.sigma_max)


@cache
def _get_midpoint_beta_cdf(grid_size: int) -> FloatArray:
    """Return the beta CDF between consecutive points of an even grid on [0, 1]."""
    midpoints = (np.arange(grid_size - 1) + 0.5) / (grid_size - 1)
    # Integrate the binomial series of the density up to x ≤ 1/2, where each term is below half of the previous one.
    x = np.append(np.minimum(midpoints, 1 - midpoints), 0.5)
    integrals, term = np.zeros_like(x), x**_BETA_SHAPE
    for power in range(50):
        integrals += term / (power + _BETA_SHAPE)
        term *= x * (power + 1 - _BETA_SHAPE) / (power + 1)
    tails = integrals[:-1] / (2 * integrals[-1])  # The distribution is symmetric.
    return np.asarray(np.where(midpoints <= 0.5, tails, 1 - tails))
