"""Distributions over the noise level σ. Schedules take evenly spaced quantiles; training samples them."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol


class Distribution(Protocol):
    """A distribution of σ > 0."""

    def cdf(self, sigma: float) -> float:
        """Return P(σ ≤ `sigma`)."""

    def quantile(self, p: float) -> float:
        """Return the inverse of `cdf`, for 0 < p < 1."""


@dataclass(frozen=True)
class Cosine(Distribution):
    """Uniform in arctan(σ/shift): σ is half-Cauchy, and ln σ follows a hyperbolic secant."""

    shift: float = 1.0

    def cdf(self, sigma: float) -> float:
        return 2 / math.pi * math.atan(sigma / self.shift)

    def quantile(self, p: float) -> float:
        return self.shift * math.tan(math.pi * p / 2)


@dataclass(frozen=True)
class LogNormal(Distribution):
    """ln σ is normal. The defaults are P_mean and P_std of Karras et al. (2022)."""

    mean: float = -1.2
    std: float = 1.2

    def cdf(self, sigma: float) -> float:
        return NormalDist(self.mean, self.std).cdf(math.log(sigma))

    def quantile(self, p: float) -> float:
        return math.exp(NormalDist(self.mean, self.std).inv_cdf(p))


@dataclass(frozen=True)
class Karras(Distribution):
    """Uniform in σ^(1/ρ): equation 5 of Karras et al. (2022)."""

    sigma_min: float
    sigma_max: float
    rho: float = 7.0

    def cdf(self, sigma: float) -> float:
        min_root = self._get_root(self.sigma_min)
        return (self._get_root(sigma) - min_root) / (1 - min_root)

    def quantile(self, p: float) -> float:
        min_root = self._get_root(self.sigma_min)
        return self.sigma_max * math.pow(min_root + p * (1 - min_root), self.rho)

    def _get_root(self, sigma: float) -> float:
        return math.pow(sigma / self.sigma_max, 1 / self.rho)


@dataclass(frozen=True)
class LogUniform(Distribution):
    """Uniform in ln σ."""

    sigma_min: float
    sigma_max: float

    def cdf(self, sigma: float) -> float:
        return math.log(sigma / self.sigma_min) * (1 / math.log(self.sigma_max / self.sigma_min))

    def quantile(self, p: float) -> float:
        return self.sigma_min * math.pow(self.sigma_max / self.sigma_min, p)


@dataclass(frozen=True)
class FlowTime(Distribution):
    """Uniform in the flow time σ/(1 + σ), then shifted, which multiplies every σ by `shift`."""

    shift: float = 1.0

    def cdf(self, sigma: float) -> float:
        return sigma / (sigma + self.shift)

    def quantile(self, p: float) -> float:
        return self.shift * p / (1 - p)
