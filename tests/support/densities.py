"""Reference densities of ln σ, against which the distributions' CDFs and quantiles are tested."""

import math
from statistics import NormalDist

from sigmaserve_models.sampling.distributions import Cosine, FlowTime, Karras, LogNormal, LogUniform


def get_density(log_sigma, distribution):
    """Return the probability density of ln σ at `log_sigma`."""
    sigma = math.exp(log_sigma)
    match distribution:
        case Cosine(shift):
            return 1 / (math.pi * math.cosh(math.log(sigma / shift)))
        case LogNormal(mean, std):
            return NormalDist(mean, std).pdf(log_sigma)
        case Karras(sigma_min, sigma_max, rho):
            return sigma ** (1 / rho) / (rho * (sigma_max ** (1 / rho) - sigma_min ** (1 / rho)))
        case LogUniform(sigma_min, sigma_max):
            return 1 / math.log(sigma_max / sigma_min)
        case FlowTime(shift):
            return sigma * shift / (sigma + shift) ** 2
