"""Noise schedules: strictly decreasing sigmas that end in 0."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self, cast, get_args

import numpy as np

from sigmaserve_models.sampling.comfyui_schedules import ComfyUIScheduleName, get_comfyui_sigmas
from sigmaserve_models.sampling.distributions import Cosine, Distribution, FlowTime, Karras, LogNormal, LogUniform
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, FloatArray, Preconditioner

ScheduleName = Literal[
    "karras", "exponential", "cosine", "lognormal", "flow", "leading", "trailing", "linspace", "quadratic",
    ComfyUIScheduleName,
]  # fmt: skip
COMFYUI_SCHEDULES: tuple[ScheduleName, ...] = get_args(ComfyUIScheduleName)

_RANGE_OPTIONS = ("sigma_min", "sigma_max")
# The fields of `Schedule` that each schedule reads.
SCHEDULE_OPTIONS: dict[ScheduleName, tuple[str, ...]] = {
    "karras": ("rho", *_RANGE_OPTIONS),
    "exponential": _RANGE_OPTIONS,
    "cosine": ("shift", *_RANGE_OPTIONS),
    "lognormal": ("log_mean", "log_std", *_RANGE_OPTIONS),
    "flow": ("shift", *_RANGE_OPTIONS),
    "leading": (),
    "trailing": (),
    "linspace": (),
    "quadratic": (),
    **dict.fromkeys(COMFYUI_SCHEDULES, ()),
}
TIMESTEP_SCHEDULES: tuple[ScheduleName, ...] = ("leading", "trailing", "linspace", "quadratic")

# Consecutive sigmas with a ratio above this are duplicates. Multistep samplers divide by the step size.
_MAX_SIGMA_RATIO = 1 - 1e-6


@dataclass(frozen=True)
class Schedule:
    """A schedule and its options. `SCHEDULE_OPTIONS` lists the options that each schedule reads."""

    name: ScheduleName
    sigma_min: float
    sigma_max: float
    rho: float = 7.0
    shift: float = 1.0
    log_mean: float = -1.2
    log_std: float = 1.2

    @classmethod
    def for_model(cls, name: ScheduleName, preconditioner: Preconditioner, **options: float) -> Self:
        """Return the schedule with the model's σ range and flow shift, overridden by `options`."""
        defaults = {"sigma_min": preconditioner.sigma_min, "sigma_max": preconditioner.sigma_max}
        if name == "flow":
            defaults["shift"] = preconditioner.flow_shift
            if preconditioner.prediction == "flow":
                defaults["sigma_min"] = 0.0  # Makes the step to 0 as long in flow time as the others.
        return cls(name, **(defaults | options))

    def get_sigmas(self, steps: int, preconditioner: Preconditioner) -> list[float]:
        """Return at most `steps` strictly decreasing sigmas, followed by 0."""
        if steps == 1:
            return [self.sigma_max, 0.0]
        if self.name in COMFYUI_SCHEDULES:
            return deduplicate_sigmas(get_comfyui_sigmas(cast(ComfyUIScheduleName, self.name), steps, preconditioner))
        if self.name in TIMESTEP_SCHEDULES:
            return deduplicate_sigmas(preconditioner.t_to_sigma(self._get_timesteps(steps, preconditioner)))
        if self.sigma_min > 0:
            return deduplicate_sigmas([self.sigma_max, *self._get_interior_sigmas(steps), self.sigma_min])
        interior = self._get_interior_sigmas(steps + 1)
        if preconditioner.flow_times and self.sigma_max >= PURE_NOISE_SIGMA:
            knots = [*preconditioner.flow_times, 0]  # Other step counts interpolate between them.
            times = np.interp(np.arange(1, steps) / steps, np.linspace(0, 1, len(knots)), knots)
            interior = self.shift * times / (1 - times)
        if preconditioner.flow_terminal and self.sigma_max >= PURE_NOISE_SIGMA:
            # Rescale 1 − time = 1/(1 + σ) so that the last evaluation is at `flow_terminal`.
            interior = (1 + interior) / ((1 + interior[-1]) * (1 - preconditioner.flow_terminal)) - 1
        return deduplicate_sigmas([self.sigma_max, *interior])

    def _get_timesteps(self, steps: int, preconditioner: Preconditioner) -> FloatArray:
        total = preconditioner.num_train_timesteps
        match self.name:
            case "leading":
                return np.arange(steps, dtype=float)[::-1] * max(1, total // steps) + preconditioner.steps_offset
            case "trailing" if preconditioner.consistency:
                stride = preconditioner.consistency.timestep_stride
                return np.asarray(total - 1 - stride * np.floor(np.arange(steps) * (total // stride) / steps))
            case "trailing":
                return np.round(total - np.arange(steps) * total / steps) - 1
            case "linspace":
                return np.linspace(total - 1, 0, steps)
            case _:
                return np.floor(np.linspace(0, math.sqrt(0.8 * total), steps) ** 2)[::-1]

    def _get_interior_sigmas(self, steps: int) -> FloatArray:
        """Return `steps` evenly spaced quantiles from sigma_max to sigma_min, without those two endpoints."""
        if self.sigma_min > self.sigma_max * _MAX_SIGMA_RATIO:
            return np.empty(0)
        distribution = self.get_distribution()
        max_p = 1.0 if self.name == "flow" and self.sigma_max >= PURE_NOISE_SIGMA else distribution.cdf(self.sigma_max)
        probabilities = np.linspace(max_p, distribution.cdf(self.sigma_min), steps)[1:-1]
        # In the far tails the CDF rounds to 0 or 1, where the quantile is undefined.
        sigmas = [distribution.quantile(p) for p in probabilities if 0 < p < 1]
        return np.clip(sigmas, self.sigma_min, self.sigma_max)

    def get_distribution(self) -> Distribution:
        match self.name:
            case "karras":
                return Karras(self.sigma_min, self.sigma_max, self.rho)
            case "exponential":
                return LogUniform(self.sigma_min, self.sigma_max)
            case "cosine":
                return Cosine(self.shift)
            case "lognormal":
                return LogNormal(self.log_mean, self.log_std)
            case _:
                return FlowTime(self.shift)


def deduplicate_sigmas(sigmas: Iterable[float]) -> list[float]:
    """Return the positive `sigmas` that strictly decrease, followed by one 0."""
    unique: list[float] = []
    for sigma in sigmas:
        if sigma > 0 and (not unique or sigma < unique[-1] * _MAX_SIGMA_RATIO):
            unique.append(float(sigma))
    return [*unique, 0.0]


def truncate_sigmas(sigmas: list[float], strength: float) -> list[float]:
    """Return the tail of `sigmas` that img2img runs: the fraction `strength` of the steps, and at least one."""
    steps = math.floor((len(sigmas) - 1) * strength + 1e-9)  # 100 × 0.29 is just below 29.
    return sigmas[-1 - max(1, steps) :]


def get_supported_schedules(preconditioner: Preconditioner) -> list[ScheduleName]:
    """Return the schedules that a model supports, starting with the one that matches its training."""
    is_discrete = bool(preconditioner.num_train_timesteps)
    native = "trailing" if is_discrete else "flow" if preconditioner.prediction == "flow" else "karras"
    supported = [name for name in SCHEDULE_OPTIONS if is_discrete or name not in TIMESTEP_SCHEDULES]
    return sorted(supported, key=lambda name: name != native)
