"""The linear filters of a calibrated table. They need no network evaluation.

For Gaussian data, every state is a linear filter of the initial noise plus a mean image. Noise filters supply that
linear part of each step, so the denoised samples only have to supply the remainder. The error after the last step is
nearly linear in the final state and the last denoised samples, and the output filter removes it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from sigmaserve_models.sampling.samplers import FilterWeights, OutputFilter

# Standard deviations of Gaussian blurs, as fractions of the side. 1e-6 is the identity, and 1e6 is the mean.
NOISE_BLUR_STDS = (1e-6, 1 / 20, 1 / 8, 1 / 3, 1e6)
_OUTPUT_BLUR_STDS = (1e-6, 1 / 50, 1 / 20, 1 / 8)
_CONTRAST_BLUR_STDS = (1 / 32,)
_MEAN_GRID_SIDE = 4  # The mean image is a grid of this side, upsampled bilinearly.


def compute_noise_features(noise: Tensor) -> Tensor:
    """Return float64 [batch, features, height, width]: each blur of each channel, then the mean image's basis."""
    batch_size, _, height, width = noise.shape
    basis = _get_mean_basis(height, width, noise.device).expand(batch_size, -1, -1, -1)
    return torch.cat([_apply_blurs(noise, NOISE_BLUR_STDS), basis], dim=1)


def compute_output_features(x: Tensor, history: Sequence[Tensor]) -> Tensor:
    """Return float64 [batch, features, height, width]: each blur of `x` and of the last two denoised samples."""
    return _apply_blurs(torch.cat([x, *history[:2]], dim=1), _OUTPUT_BLUR_STDS)


def apply_filter(weights: FilterWeights | Tensor, features: Tensor) -> Tensor:
    """Mix [batch, features, height, width] with [features, channels] into float32 [batch, channels, height, width].

    The sum is in float64, so that its order, which varies with the batch size, cannot change a pixel.
    """
    mixed: Tensor = torch.as_tensor(weights, dtype=torch.float64).T @ features.flatten(2)
    return torch.unflatten(mixed, 2, features.shape[2:]).float()


def apply_noise_filters(filters: Tensor, noise: Tensor) -> Tensor:
    """Apply [filters, features, channels] to the initial noise. Return [batch, filters, channels, height, width]."""
    weights = filters.transpose(0, 1).flatten(1)
    chunks = noise.split(8 if noise.is_cpu else 256)  # The features of a small chunk fit in the CPU cache.
    results = [apply_filter(weights, compute_noise_features(chunk)) for chunk in chunks]
    return torch.unflatten(torch.cat(results), 1, (len(filters), -1))


def apply_output_filter(
    output_filter: OutputFilter, x: Tensor, history: Sequence[Tensor], upload: Callable[[Tensor], Tensor] = Tensor.cpu
) -> Tensor:
    """Blend the two filters by local contrast, so that residual noise is kept as texture but not in flat regions.

    Args:
        x: The final state, [batch, channels, height, width].
        history: The last denoised samples, newest first.
        upload: Copies a host tensor to the device of `x`.
    """
    features = compute_output_features(x, history)
    textured = apply_filter(upload(torch.tensor(output_filter.textured, dtype=torch.float64)), features)
    if not output_filter.half_contrast:
        return textured
    flat = apply_filter(upload(torch.tensor(output_filter.flat, dtype=torch.float64)), features)
    high_pass = history[0] - _apply_blurs(history[0], _CONTRAST_BLUR_STDS)
    contrast = _apply_blurs(high_pass.square().mean(1, keepdim=True), _CONTRAST_BLUR_STDS).sqrt()
    return torch.add(flat, (contrast / (contrast + output_filter.half_contrast)).float() * (textured - flat))


def _apply_blurs(images: Tensor, stds: Sequence[float]) -> Tensor:
    """Return float64 [batch, len(stds) · channels, height, width]."""
    images = images.double()
    vertical, horizontal = ([_get_blur_matrix(side, std, images.device) for std in stds] for side in images.shape[2:])
    return torch.cat([left @ images @ right.T for left, right in zip(vertical, horizontal, strict=True)], dim=1)


@cache
def _get_blur_matrix(side: int, std: float, device: torch.device) -> Tensor:
    positions = torch.arange(side, dtype=torch.float64, device=device) / (side * std)
    weights = torch.softmax(-((positions[:, None] - positions) ** 2) / 2, dim=1)
    return torch.where(weights > 1e-30, weights, 0)  # Subnormal numbers are slow.


@cache
def _get_mean_basis(height: int, width: int, device: torch.device) -> Tensor:
    side = _MEAN_GRID_SIDE
    one_hot_grids = torch.eye(side**2, dtype=torch.float64, device=device).reshape(1, -1, side, side)
    return torch.nn.functional.interpolate(one_hot_grids, (height, width), mode="bilinear", align_corners=True)
