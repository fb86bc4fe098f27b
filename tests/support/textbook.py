"""Reference samplers: plain loops that follow the papers and share no code with the sampler tables.

Each takes a denoiser D(x, σ), the initial state, the sigmas, and `sample_noise`, which returns unit Gaussian noise.
"""

import math
from itertools import pairwise

import numpy as np


def get_alpha_bar(sigma):
    """Return ᾱ."""
    return 1 / (1 + sigma**2)


def ddim(denoiser, x, sigmas, sample_noise, eta=0.0):
    """Song et al., equations 12 and 16, on the variance-preserving state."""
    x = x * math.sqrt(get_alpha_bar(sigmas[0]))
    for s, t in pairwise(sigmas):
        alpha_s, alpha_t = get_alpha_bar(s), get_alpha_bar(t)
        x0 = denoiser(x / math.sqrt(alpha_s), s)
        epsilon = (x - math.sqrt(alpha_s) * x0) / math.sqrt(1 - alpha_s)
        std = eta * math.sqrt((1 - alpha_t) / (1 - alpha_s)) * math.sqrt(1 - alpha_s / alpha_t)
        x = math.sqrt(alpha_t) * x0 + math.sqrt(max(0, 1 - alpha_t - std**2)) * epsilon
        if std:
            x = x + std * sample_noise()
    return x


def ddpm(denoiser, x, sigmas, sample_noise, variance="small"):
    """Ho et al., algorithm 2."""
    x = x * math.sqrt(get_alpha_bar(sigmas[0]))
    for s, t in pairwise(sigmas):
        alpha_s, alpha_t = get_alpha_bar(s), get_alpha_bar(t)
        beta = 1 - alpha_s / alpha_t
        epsilon = (x - math.sqrt(alpha_s) * denoiser(x / math.sqrt(alpha_s), s)) / math.sqrt(1 - alpha_s)
        x = (x - beta / math.sqrt(1 - alpha_s) * epsilon) / math.sqrt(1 - beta)
        if t > 0:
            x = x + math.sqrt(beta if variance == "large" else beta * (1 - alpha_t) / (1 - alpha_s)) * sample_noise()
    return x


def _sample_karras(
    denoiser, x, sigmas, sample_noise, second_order, s_churn=0.0, s_tmin=0.0, s_tmax=math.inf, s_noise=1.0
):
    """Karras et al., algorithm 2."""
    for s, t in pairwise(sigmas):
        gamma = min(s_churn / (len(sigmas) - 1), math.sqrt(2) - 1) if s_tmin <= s <= s_tmax else 0
        sigma_hat = s + gamma * s
        if gamma:
            x = x + math.sqrt(sigma_hat**2 - s**2) * s_noise * sample_noise()
        derivative = (x - denoiser(x, sigma_hat)) / sigma_hat
        x_next = x + (t - sigma_hat) * derivative
        if second_order and t > 0:
            x_next = x + (t - sigma_hat) * (derivative + (x_next - denoiser(x_next, t)) / t) / 2
        x = x_next
    return x


def euler(*arguments, **churn):
    return _sample_karras(*arguments, second_order=False, **churn)


def heun(*arguments, **churn):
    return _sample_karras(*arguments, second_order=True, **churn)


def dpmpp_2m_sde(denoiser, x, sigmas, sample_noise, eta=1.0):
    """Lu et al., in the half log-SNR λ = −ln σ."""
    previous_denoised = previous_h = None
    for s, t in pairwise(sigmas):
        denoised = denoiser(x, s)
        if t == 0:
            return denoised
        h = -math.log(t) + math.log(s)
        x = t / s * math.exp(-eta * h) * x - math.expm1(-h - eta * h) * denoised
        if previous_h:
            x = x - 0.5 * math.expm1(-h - eta * h) * (denoised - previous_denoised) * h / previous_h
        if eta:
            x = x + t * math.sqrt(1 - math.exp(-2 * eta * h)) * sample_noise()
        previous_denoised, previous_h = denoised, h
    return x


def dpmpp_2m(*arguments):
    return dpmpp_2m_sde(*arguments, eta=0.0)


def dpmpp_sde(denoiser, x, sigmas, sample_noise, eta=1.0):
    """k-diffusion's single-step solver at r = 1/2. Both stages start from x, and their noise is correlated."""

    def split_sigma(s, t):
        sigma_up = eta * math.sqrt(t**2 * (s**2 - t**2) / s**2)
        return math.sqrt(t**2 - sigma_up**2), sigma_up

    for s, t in pairwise(sigmas):
        denoised = denoiser(x, s)
        if t == 0:
            return denoised
        midpoint = math.exp((math.log(s) + math.log(t)) / 2)
        (half_down, half_up), (down, up) = split_sigma(s, midpoint), split_sigma(s, t)
        x_half = half_down / s * x - math.expm1(math.log(half_down / s)) * denoised
        noise = 0.0
        if eta:
            first, second = sample_noise(), sample_noise()
            x_half = x_half + half_up * first
            correlation = half_up / up * down / half_down  # Noise decays as x does.
            noise = correlation * first + math.sqrt(1 - correlation**2) * second
        x = down / s * x - math.expm1(math.log(down / s)) * denoiser(x_half, midpoint) + up * noise
    return x


def dpmpp_3m_sde(denoiser, x, sigmas, sample_noise, eta=1.0):
    """The third-order multistep update of Lu et al., with k-diffusion's η."""
    history, step_sizes = [], []
    for s, t in pairwise(sigmas):
        history.append(denoiser(x, s))
        if t == 0:
            return history[-1]
        h = math.log(s) - math.log(t)
        decay = h * (1 + eta)
        phi_2 = math.expm1(-decay) / decay + 1
        phi_3 = phi_2 / decay - 0.5
        ratios = [size / h for size in step_sizes[:-3:-1]]
        slopes = [(history[-1 - i] - history[-2 - i]) / ratio for i, ratio in enumerate(ratios)]
        x = math.exp(-decay) * x - math.expm1(-decay) * history[-1]
        if len(slopes) == 1:
            x = x + phi_2 * slopes[0]
        elif slopes:
            second_difference = (slopes[0] - slopes[1]) / sum(ratios)
            x = x + phi_2 * (slopes[0] + ratios[0] * second_difference) - phi_3 * second_difference
        if eta:
            x = x + t * math.sqrt(1 - math.exp(-2 * eta * h)) * sample_noise()
        step_sizes.append(h)
    return x


def unipc(denoiser, x, sigmas, sample_noise):
    """Zhao et al., UniP-2 and UniC-2 for data prediction, solving the linear system explicitly."""
    history, lambdas = [denoiser(x, sigmas[0])], [-math.log(sigmas[0])]
    for s, t in pairwise(sigmas[:-1]):
        h = -math.log(t) - lambdas[-1]
        b_of_h = math.expm1(-h)
        base = t / s * x - b_of_h * history[-1]
        ratios = [(previous - lambdas[-1]) / h for previous in lambdas[-2:-1]]
        differences = [(history[-2] - history[-1]) / ratio for ratio in ratios]
        denoised = denoiser(base - b_of_h * sum(0.5 * difference for difference in differences), t)
        phi_2 = b_of_h / -h - 1
        phi_3 = phi_2 / -h - 1 / 2
        weights = np.linalg.solve([[1, 1], [*ratios, 1]], [phi_2 / b_of_h, 2 * phi_3 / b_of_h]) if ratios else [0.5]
        terms = zip(weights, [*differences, denoised - history[-1]], strict=True)
        x = base - b_of_h * sum(float(weight) * difference for weight, difference in terms)
        history.append(denoised)
        lambdas.append(-math.log(t))
    return history[-1]


def lcm(denoiser, x, sigmas, sample_noise):
    """Song et al. (2023), multistep consistency sampling."""
    for s, t in pairwise(sigmas):
        x = denoiser(x, s)
        if t > 0:
            x = x + t * sample_noise()
    return x
