"""End-to-end refinement of a table with the Levenberg-Marquardt method.

A table has a few dozen parameters and an image has thousands of values, so finite differences give a good Jacobian
from few samples. They need only forward passes, which run on the optimized network that is used for serving.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmaserve_models.calibration.regression import Fit, Teacher, fit_output_filter, to_filter_weights
from sigmaserve_models.sampling.filters import NOISE_BLUR_STDS
from sigmaserve_models.sampling.samplers import SamplerStep, SamplerTable
from sigmaserve_models.sampling.step import HISTORY_LENGTH

_JACOBIAN_SAMPLE_COUNT = 8
_DAMPING_ATTEMPTS = 2
_INITIAL_DAMPING, _MAX_DAMPING = 0.01, 0.3
_MODEL_SIGMA, _A, _B0 = (SamplerStep._fields.index(name) for name in ("model_sigma", "a", "b0"))


class _Perturbation(NamedTuple):
    """One finite-difference direction in the space of tables."""

    steps: np.ndarray  # [steps, fields of SamplerStep]
    noise_filters: np.ndarray  # [steps + 1, features, channels]
    unchanged_evaluations: int  # The number of leading network evaluations that it does not affect.


def refine_table(fit: Fit, teacher: Teacher, evaluation_budget: int) -> SamplerTable:
    """Run as many iterations as `evaluation_budget` allows. An update is accepted only if it lowers the mean RMSE.

    Jacobians are expensive and change slowly, so an iteration recomputes those of a few samples and reuses the rest.
    """
    step_count, sample_count = len(fit.table.steps), len(teacher.samples)
    jacobian_cost = sum(step_count - delta.unchanged_evaluations for delta in _get_perturbations(fit.table))
    iteration_cost = _JACOBIAN_SAMPLE_COUNT * jacobian_cost + step_count * sample_count
    jacobians: dict[int, Tensor] = {}
    damping = _INITIAL_DAMPING
    for iteration in range(evaluation_budget // iteration_cost):
        perturbations = list(_get_perturbations(fit.table))
        indices = (torch.arange(_JACOBIAN_SAMPLE_COUNT) + iteration * _JACOBIAN_SAMPLE_COUNT) % sample_count
        jacobians |= zip(indices.tolist(), _compute_jacobians(fit, perturbations, teacher, indices), strict=True)
        hessian, gradient = _build_normal_equations(jacobians, fit.trajectory.output - teacher.states[-1])
        for _ in range(_DAMPING_ATTEMPTS):
            damped_hessian = hessian + damping * hessian.diag().diag()
            table = _perturb_table(fit.table, perturbations, (-torch.linalg.pinv(damped_hessian) @ gradient).tolist())
            is_valid = all(step.model_sigma > 0 for step in table.steps)
            if is_valid and (candidate := fit_output_filter(teacher, table)).error < fit.error:
                fit, damping = candidate, damping / 3
                break
            damping = min(5 * damping, _MAX_DAMPING)
    return fit.table


def _compute_jacobians(fit: Fit, perturbations: list[_Perturbation], teacher: Teacher, indices: Tensor) -> Tensor:
    """Return [len(indices), len(perturbations), values per sample]."""
    samples, network_outputs = teacher.samples[indices], [output[indices] for output in fit.trajectory.network_outputs]
    differences = []
    for perturbation in perturbations:
        table = _perturb_table(fit.table, [perturbation], [1])
        output = samples.sample_trajectory(table, network_outputs[: perturbation.unchanged_evaluations]).output
        differences.append((output - fit.trajectory.output[indices]).flatten(1))
    return torch.stack(differences, dim=1)


def _build_normal_equations(jacobians: dict[int, Tensor], residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return JᵀJ and Jᵀr with each sample weighted by 1/|r|, so that the objective is the mean RMSE."""
    hessians, gradients = [], []
    for index, jacobian in jacobians.items():
        residual = residuals[index].flatten().double()
        weighted = jacobian.double() / residual.norm().clamp(min=1e-6)
        hessians.append(weighted @ jacobian.double().T)
        gradients.append(weighted @ residual)
    return torch.stack(hessians).sum(0), torch.stack(gradients).sum(0)


def _get_perturbations(table: SamplerTable) -> Iterator[_Perturbation]:
    steps, filters = np.array(table.steps), np.array(table.noise_filters)
    channels = filters.shape[-1]
    unblurred, blurred = slice(channels), slice(channels, channels * len(NOISE_BLUR_STDS))
    for index in range(len(table.steps)):
        for features, fraction in ((unblurred, 0.005), (blurred, 0.02)):
            delta = np.zeros_like(filters)
            delta[index, features] = fraction * filters[index, features]
            if delta.any():
                yield _Perturbation(0 * steps, delta, index)

    def perturb_step(index: int, unchanged_evaluations: int, delta_by_field: dict[int, float]) -> _Perturbation:
        delta = np.zeros_like(steps)
        delta[index, list(delta_by_field)] = list(delta_by_field.values())
        return _Perturbation(delta, 0 * filters, unchanged_evaluations)

    for index, step in enumerate(table.steps):
        yield perturb_step(index, index, {_MODEL_SIGMA: 0.01 * step.model_sigma})
        yield perturb_step(index, index + 1, {_A: 0.002})
        yield perturb_step(index, index + 1, {_B0: 0.005})
        # Consecutive denoised samples are nearly collinear, so perturb the weights of their differences.
        for lag in range(min(index, HISTORY_LENGTH)):
            yield perturb_step(index, index + 1, {_B0 + lag: 0.01, _B0 + lag + 1: -0.01})


def _perturb_table(table: SamplerTable, perturbations: list[_Perturbation], scales: list[float]) -> SamplerTable:
    steps, filters = np.array(table.steps), np.array(table.noise_filters)
    for perturbation, scale in zip(perturbations, scales, strict=True):
        steps, filters = steps + scale * perturbation.steps, filters + scale * perturbation.noise_filters
    return table._replace(
        steps=tuple(SamplerStep(*values) for values in steps.tolist()),
        noise_filters=tuple(map(to_filter_weights, filters)),
    )
