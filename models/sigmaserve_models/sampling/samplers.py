"""Samplers, each a pure function from sigmas to a table with one step per network evaluation:

    x ← a·x + b0·D0 + b1·D1 + b2·D2 + b3·D3 + c·z        (D0 is the newest denoised sample, z is Gaussian noise)

In this module, as in the papers, a step goes from σ = s to σ = t.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA

SamplerName = Literal[
    "ddim", "ddpm", "euler", "heun", "dpmpp_2m", "dpmpp_2m_sde", "dpmpp_sde", "dpmpp_3m_sde", "unipc", "lcm"
]
Variance = Literal["small", "large"]

_CHURN_OPTIONS = ("s_churn", "s_tmin", "s_tmax", "s_noise")
# The fields of `Sampler` that each sampler reads. An option without a sampler selects the first that lists it.
SAMPLER_OPTIONS: dict[SamplerName, tuple[str, ...]] = {
    "ddim": ("eta",),
    "ddpm": ("variance",),
    "heun": _CHURN_OPTIONS,
    "euler": _CHURN_OPTIONS,
    "dpmpp_2m": (),
    "dpmpp_2m_sde": ("eta",),
    "dpmpp_sde": ("eta",),
    "dpmpp_3m_sde": ("eta",),
    "unipc": (),
    "lcm": (),
}


# Plan files store the next three types as JSON arrays, and plan ids hash those: keep the order of their fields.
class SamplerStep(NamedTuple):
    """One network evaluation and the coefficients of the update that follows it."""

    sigma: float  # Determines c_in, c_skip and c_out.
    model_sigma: float  # The σ that conditions the network, through c_noise. Only a plan differs from `sigma`.
    a: float
    b0: float
    b1: float = 0.0
    b2: float = 0.0
    b3: float = 0.0
    c: float = 0.0  # The standard deviation of the added noise: k-diffusion's `sigma_up`.


# [features, channels]. `filters.py` computes the features.
FilterWeights = tuple[tuple[float, ...], ...]


class OutputFilter(NamedTuple):
    """Computes a calibrated table's output from the final state and the last two denoised samples."""

    textured: FilterWeights
    flat: FilterWeights  # For flat regions. It excludes the state, whose residual noise would be visible there.
    half_contrast: float  # The local contrast at which both filters have weight 0.5. If 0, only `textured` applies.


class SamplerTable(NamedTuple):
    """A sampler's coefficients for one schedule."""

    initial_sigma: float  # The initial state is the initial noise scaled to this σ,
    initial_churn: float  # plus this multiple of a second noise sample.
    steps: tuple[SamplerStep, ...]
    # A calibrated table samples noise once. Filter 0 of that noise is the initial state; filter i + 1 is step i's z.
    noise_filters: tuple[FilterWeights, ...] = ()
    output_filter: OutputFilter | None = None
    # If set, item i corrects the state before step i, and the last item the final state. See `corrections.py`.
    corrections: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Sampler:
    """A sampler and its options. `SAMPLER_OPTIONS` lists the options that each sampler reads."""

    name: SamplerName
    eta: float = 0.0
    variance: Variance = "small"
    s_churn: float = 0.0
    s_tmin: float = 0.0
    s_tmax: float = math.inf
    s_noise: float = 1.0

    def build_table(self, sigmas: Sequence[float]) -> SamplerTable:
        """Return the table for strictly decreasing `sigmas`, of which the last may be 0."""
        match self.name:
            case "euler" | "heun":
                return self._build_churn_table(sigmas)
            case "ddim":
                steps = [_get_ddim_step(s, t, self.eta) for s, t in pairwise(sigmas)]
            case "ddpm":
                steps = [_get_ddpm_step(s, t, self.variance) for s, t in pairwise(sigmas)]
            case "dpmpp_2m":
                steps = list(_get_dpmpp_2m_steps(sigmas, eta=0.0))
            case "dpmpp_2m_sde":
                steps = list(_get_dpmpp_2m_steps(sigmas, self.eta))
            case "dpmpp_sde":
                steps = [step for s, t in pairwise(sigmas) for step in _get_dpmpp_sde_steps(s, t, self.eta)]
            case "dpmpp_3m_sde":
                steps = list(_get_dpmpp_3m_steps(sigmas, self.eta))
            case "unipc":
                steps = list(_get_unipc_steps(sigmas))
            case "lcm":
                steps = [SamplerStep(s, s, a=0.0, b0=1.0, c=t) for s, t in pairwise(sigmas)]
        return SamplerTable(sigmas[0], 0.0, tuple(steps))

    def _build_churn_table(self, sigmas: Sequence[float]) -> SamplerTable:
        """Algorithms 1 and 2 of Karras et al. (2022). A step's churn is folded into the previous step's c."""
        gamma = min(self.s_churn / (len(sigmas) - 1), math.sqrt(2) - 1)
        initial_churn = 0.0
        steps: list[SamplerStep] = []
        for sigma, t in pairwise(sigmas):
            s = sigma * (1 + gamma) if self.s_tmin <= sigma <= self.s_tmax else sigma
            churn = self.s_noise * math.sqrt(s**2 - sigma**2)
            if steps:
                steps[-1] = steps[-1]._replace(c=churn)
            else:
                initial_churn = churn
            steps.append(_get_ddim_step(s, t, eta=0.0))
            # The derivative is undefined at σ = 0, and the corrector's weight is unbounded from σ = ∞.
            if self.name == "heun" and t > 0 and sigma < 0.99 * PURE_NOISE_SIGMA:
                weight = (s - t) / (2 * t)
                steps.append(SamplerStep(t, t, a=1.0, b0=weight, b1=-weight))
        return SamplerTable(sigmas[0], initial_churn, tuple(steps))


def build_inversion_table(sigmas: Sequence[float]) -> SamplerTable:
    """Return the table of DDIM inversion: Euler's method over decreasing `sigmas` in reverse, from image to noise.

    The derivative is undefined at σ = 0, so the first step uses the derivative at the smallest nonzero σ.
    """
    ascending = sigmas[-2::-1]
    first_step = SamplerStep(ascending[0], ascending[0], a=2.0, b0=-1.0)
    return SamplerTable(0.0, 0.0, (first_step, *(_get_ddim_step(s, t, eta=0.0) for s, t in pairwise(ascending))))


def _get_ddim_step(s: float, t: float, eta: float) -> SamplerStep:
    """Equation 12 of Song et al. (2021). η = 0 is Euler's method; η = 1 is DDPM and "Euler ancestral"."""
    noise_fraction = eta**2 * (1 - (t / s) ** 2)  # The fraction of the variance t² that is resampled.
    a = t / s * math.sqrt(1 - noise_fraction)
    return SamplerStep(s, s, a, b0=1 - a, c=t * math.sqrt(noise_fraction))


def _get_ddpm_step(s: float, t: float, variance: Variance) -> SamplerStep:
    """Ho et al. (2020), with the posterior's variance or with β, which the DDIM paper calls σ̂."""
    step = _get_ddim_step(s, t, eta=1.0)
    if variance == "large" and t > 0:
        return step._replace(c=math.sqrt((s**2 - t**2) * (1 + t**2) / (1 + s**2)))
    return step


def _get_dpmpp_2m_steps(sigmas: Sequence[float], eta: float) -> Iterator[SamplerStep]:
    """DPM-Solver++(2M) of Lu et al. (2022); with η > 0, its midpoint SDE form."""
    previous_h = math.inf  # Makes the first step first-order.
    for s, t in pairwise(sigmas):
        if t == 0:
            yield SamplerStep(s, s, a=0.0, b0=1.0)
            return
        h = math.log(s / t)
        k = h / (2 * previous_h)
        a = math.exp(-(1 + eta) * h)
        c = t * math.sqrt(-math.expm1(-2 * eta * h))
        yield SamplerStep(s, s, a, b0=(1 - a) * (1 + k), b1=-(1 - a) * k, c=c)
        previous_h = h


def _get_dpmpp_sde_steps(s: float, t: float, eta: float) -> Iterator[SamplerStep]:
    """k-diffusion's DPM++ SDE: an ancestral step to the midpoint in ln σ, then one from s to t with the midpoint's D.

    The second starts from the midpoint's state, so it inherits part of that noise and samples only the remainder.
    At η = 1 this is the SDE's exact correlation, which k-diffusion's Brownian tree approaches as the step shrinks.
    """
    if t == 0:
        yield SamplerStep(s, s, a=0.0, b0=1.0)
        return
    midpoint = math.sqrt(s * t)
    half, full = _get_ddim_step(s, midpoint, eta), _get_ddim_step(s, t, eta)
    a = full.a / half.a
    yield half
    yield SamplerStep(midpoint, midpoint, a, b0=full.b0, b1=-a * half.b0, c=math.sqrt(full.c**2 - (a * half.c) ** 2))


def _get_dpmpp_3m_steps(sigmas: Sequence[float], eta: float) -> Iterator[SamplerStep]:
    """k-diffusion's DPM++ 3M SDE, which weights the divided differences of the last three denoised samples.

    As published, the second difference has half the weight of exact quadrature, so the order is 2.
    """
    step_sizes = [math.log(s / t) for s, t in pairwise(sigmas) if t > 0]
    for index, step in enumerate(_get_dpmpp_2m_steps(sigmas, eta)):
        if index in (0, len(step_sizes)):
            yield step
            continue
        h = step_sizes[index]
        phi_2 = 1 + math.expm1(-(1 + eta) * h) / ((1 + eta) * h)
        phi_3 = phi_2 / ((1 + eta) * h) - 0.5
        r0, r1 = step_sizes[index - 1] / h, step_sizes[index - 2] / h
        curvature = (phi_2 * r0 - phi_3) / (r0 + r1) if index > 1 else 0.0
        newer, older = (phi_2 + curvature) / r0, -curvature / r1  # The weights of D0 − D1 and of D1 − D2.
        yield step._replace(b0=1 - step.a + newer, b1=older - newer, b2=-older)


def _get_unipc_steps(sigmas: Sequence[float]) -> Iterator[SamplerStep]:
    """UniPC of Zhao et al. (2023), order 2 with B(h) = e^h − 1.

    Its predictor is DPM++ 2M. Each denoised sample also corrects the previous step. That correction is linear in the
    denoised samples, so it is multiplied by `a` and folded into the current step's b0, b1 and b2.
    """
    step_sizes = [math.log(s / t) for s, t in pairwise(sigmas) if t > 0]
    for index, step in enumerate(_get_dpmpp_2m_steps(sigmas, eta=0.0)):
        if index == 0:
            yield step
            continue
        d0, d1, d2 = _get_unipc_correction(step_sizes[index - 1], step_sizes[index - 2] if index > 1 else None)
        yield step._replace(b0=step.b0 + step.a * d0, b1=step.b1 + step.a * d1, b2=step.a * d2)


def _get_unipc_correction(h: float, previous_h: float | None) -> tuple[float, float, float]:
    """Return corrected minus predicted state after a step of size h in ln σ, as weights of D0, D1 and D2."""
    gain = -math.expm1(-h)
    if previous_h is None:
        return gain / 2, -gain / 2, 0.0
    r = -previous_h / h
    first_moment = (1 - gain / h) / gain
    second_moment = (1 - 2 * (1 - gain / h) / h) / gain
    older = (first_moment - second_moment) / (1 - r)
    newest = gain * (first_moment - older)
    oldest = gain * (older - 0.5) / r  # The predictor already weights the older difference by 0.5.
    return newest, -newest - oldest, oldest
