"""The initial table: each step is fitted to a teacher trajectory by least squares, on sigmas found by a search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sigmaserve_models.calibration.correction_training import train_correction
from sigmaserve_models.calibration.trajectories import SampleSet, Trajectory
from sigmaserve_models.sampling.filters import apply_filter, apply_output_filter, compute_output_features
from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.sampling.samplers import FilterWeights, OutputFilter, SamplerStep, SamplerTable
from sigmaserve_models.sampling.schedules import Schedule, deduplicate_sigmas

MIN_TEACHER_STEPS = 40
_TEACHER_SIGMA_MAX = 160  # The signal is negligible above this σ, so one step covers the rest of the range.
_MAX_SHORTENED_STEPS = 20  # A longer plan may start at sigma_max, where its initial state has no error.
_HALF_CONTRAST_FRACTION = 0.5  # Of the last σ. Residual noise is visible in regions with less contrast.
_FILTER_DECIMALS = 7  # More digits would only enlarge the plan file.


def get_teacher_sigmas(preconditioner: Preconditioner, steps: int = MIN_TEACHER_STEPS) -> list[float]:
    schedule = Schedule("karras", preconditioner.sigma_min, min(preconditioner.sigma_max, _TEACHER_SIGMA_MAX))
    return deduplicate_sigmas([preconditioner.sigma_max, *schedule.get_sigmas(steps, preconditioner)])


@dataclass(frozen=True)
class Teacher:
    """Trajectories with enough steps to serve as the exact solution of the ODE."""

    samples: SampleSet
    sigmas: list[float]
    states: Tensor  # [len(sigmas), samples, channels, height, width]

    @classmethod
    def sample_trajectories(cls, samples: SampleSet, table: SamplerTable) -> Self:
        trajectory = samples.sample_trajectory(table)
        states = torch.stack([*(state.x for state in trajectory.states[:-1]), trajectory.output])
        return cls(samples, [*(step.sigma for step in table.steps), 0.0], states)

    def __getitem__(self, indices: slice | Tensor) -> Self:
        return replace(self, samples=self.samples[indices], states=self.states[:, indices])

    def interpolate_state(self, sigma: float) -> Tensor:
        """Return x at `sigma`, from the cubic in σ through the four nearest states."""
        index = next(index for index in range(1, len(self.sigmas)) if self.sigmas[index] <= sigma)
        nearest = slice(max(0, index - 2), index + 2)
        nodes = self.sigmas[nearest]
        weights = [math.prod((sigma - other) / (node - other) for other in nodes if other != node) for node in nodes]
        return torch.einsum("n,n...->...", torch.tensor(weights), self.states[nearest])


class Fit(NamedTuple):
    """A table, with its trajectory and mean RMSE on the teacher's samples."""

    table: SamplerTable
    trajectory: Trajectory
    error: float


def fit_table(teacher: Teacher, sigmas: Sequence[float], *, has_corrections: bool = False) -> Fit:
    """Fit one step for each of `sigmas` (no trailing 0), from the student's state to the teacher's at the next σ."""
    features = teacher.samples.noise_features
    table = SamplerTable(sigmas[0], 0.0, (), (_fit_filter(features, teacher.interpolate_state(sigmas[0])),))
    network_outputs: list[Tensor] = []

    def append_correction(table: SamplerTable, sigma: float) -> SamplerTable:
        if not has_corrections:
            return table
        state = teacher.samples.sample_trajectory(table, network_outputs).states[-1]
        correction = train_correction(state, teacher.interpolate_state(sigma))
        return table._replace(corrections=(*table.corrections, correction))

    for sigma, sigma_next in pairwise([*sigmas, 0.0]):
        table = append_correction(table, sigma)
        # With a = 0 and b0 = 1, the appended step returns the denoised sample at `sigma`.
        probe_table = table._replace(steps=(*table.steps, SamplerStep(sigma, sigma, a=0.0, b0=1.0)))
        states, network_outputs, denoised = teacher.samples.sample_trajectory(probe_table, network_outputs)
        x, history = states[-2]
        weights, noise_filter = _fit_step(features, [x, denoised, *history], teacher.interpolate_state(sigma_next))
        step = SamplerStep(sigma, sigma, *weights)._replace(c=1.0)
        table = table._replace(steps=(*table.steps, step), noise_filters=(*table.noise_filters, noise_filter))
    return fit_output_filter(teacher, append_correction(table, 0.0), network_outputs)


def fit_output_filter(teacher: Teacher, table: SamplerTable, cached_outputs: Sequence[Tensor] = ()) -> Fit:
    """Replace the table's output filter with a newly fitted one. `cached_outputs` is as in `sample_trajectory`."""
    trajectory = teacher.samples.sample_trajectory(table._replace(output_filter=None), cached_outputs)
    x, history = trajectory.states[-1]
    features = (teacher.samples.mask_features(compute_output_features(state, history), 3) for state in (x, 0 * x))
    textured, flat = (_fit_filter(each, teacher.states[-1]) for each in features)
    half_contrast = round(_HALF_CONTRAST_FRACTION * table.steps[-1].sigma, _FILTER_DECIMALS)
    # A flat region of latents need not decode to flat pixels, so a latent model uses `textured` alone.
    output_filter = OutputFilter(textured, flat, 0.0 if teacher.samples.model.info.is_latent else half_contrast)
    trajectory = trajectory._replace(output=apply_output_filter(output_filter, x, history))
    error = (trajectory.output - teacher.states[-1]).square().flatten(1).mean(1).sqrt().mean()
    return Fit(table._replace(output_filter=output_filter), trajectory, float(error))


def search_sigmas(teacher: Teacher, steps: int, trial_count: int) -> list[float]:
    """Pattern search, with `trial_count` fits, over the first ln σ, the last ln σ and the curvature between them."""
    sigma_min, sigma_max = teacher.sigmas[-2], teacher.sigmas[0]

    def get_sigmas(point: np.ndarray) -> list[float]:
        first, last, curvature = point
        u = np.linspace(0, 1, steps)
        log_sigmas = first + (last - first) * u + curvature * u * (1 - u)
        return [float(sigma) for sigma in np.exp(log_sigmas).clip(sigma_min, sigma_max)]

    # With many steps, the error of the fitted initial state dominates, so the first σ grows with `steps`.
    first_limit = sigma_max / 2 if steps <= _MAX_SHORTENED_STEPS else sigma_max
    best = np.log([min(max(2.5 * steps, steps**2 / 4), first_limit), max(1.2 / steps, sigma_min), 1])
    if trial_count < 2:
        return get_sigmas(best)
    best_error, step_sizes = fit_table(teacher, get_sigmas(best)).error, np.array([0.4, 0.3, 0.6])
    for trial in range(trial_count - 1):
        axis = trial % len(best)
        candidate = best + step_sizes * (np.arange(len(best)) == axis)
        if (error := fit_table(teacher, get_sigmas(candidate)).error) < best_error:
            best, best_error = candidate, error
        else:
            step_sizes[axis] *= -0.8
    return get_sigmas(best)


def to_filter_weights(weights: np.ndarray) -> FilterWeights:
    """Round [features, channels] to the precision that a plan stores."""
    return tuple(map(tuple, weights.round(_FILTER_DECIMALS).tolist()))


def _fit_step(features: Tensor, terms: list[Tensor], target: Tensor) -> tuple[list[float], FilterWeights]:
    """Fit target ≈ Σ weight·term + filter(features), and return the weights and the filter.

    The weights are fitted with the features projected out. The filter is then fitted to the remaining residual.
    """
    residuals = [tensor - apply_filter(_fit_filter(features, tensor), features) for tensor in (*terms, target)]
    columns = torch.stack(residuals, dim=-1).flatten(0, -2)
    weights = _solve_least_squares(columns[:, :-1], columns[:, -1:]).flatten().float()
    return weights.tolist(), _fit_filter(features, target - torch.stack(terms, dim=-1) @ weights)


def _fit_filter(features: Tensor, targets: Tensor) -> FilterWeights:
    weights = _solve_least_squares(*(tensor.movedim(1, -1).flatten(0, -2) for tensor in (features, targets)))
    return to_filter_weights(weights.numpy())


def _solve_least_squares(columns: Tensor, targets: Tensor) -> Tensor:
    """Return the minimum-norm solution, so that a zero column, such as empty history, gets weight 0."""
    columns = columns.double()
    return torch.matmul(torch.linalg.pinv(columns.T @ columns, rtol=1e-10), columns.T @ targets.double())
