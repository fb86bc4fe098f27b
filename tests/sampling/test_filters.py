"""The linear filters of a calibrated table."""

import numpy as np
import torch

from sigmaserve_models.calibration.regression import to_filter_weights
from sigmaserve_models.sampling.filters import apply_output_filter
from sigmaserve_models.sampling.samplers import OutputFilter


def test_output_filter_removes_residual_noise_only_from_flat_regions():
    torch.manual_seed(0)
    image = torch.cat([torch.zeros(1, 1, 32, 16), torch.randn(1, 1, 32, 16)], dim=3)
    noise = torch.randn_like(image)
    select_state, select_denoised = map(to_filter_weights, np.eye(12)[:2, :, None])
    output_filter = OutputFilter(textured=select_state, flat=select_denoised, half_contrast=0.1)
    residual = (apply_output_filter(output_filter, image + noise, [image, image]) - image).abs()
    assert residual[..., :8].max() < 0.001
    assert residual[..., 20:].mean() > 0.8 * noise[..., 20:].abs().mean()
