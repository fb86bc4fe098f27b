"""The figures of a training run: grids of samples, and the loss against σ."""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor, nn

from sigmaserve_models.loader.trained import Header
from sigmaserve_models.model import sample_initial_noise, tensor_to_pixels
from sigmaserve_models.sampling.defaults import AUTO_STEPS, get_pixel_baseline_params
from sigmaserve_models.sampling.preconditioning import FloatArray
from sigmaserve_models.sampling.step import sample_loop
from sigmaserve_models.utils.files import atomic_write
from sigmaserve_models.utils.image_grid import make_image_grid
from sigmaserve_models.utils.images import pixels_to_image

STAGE_COUNT = 5  # A run is divided into this many equal stages, each with a loss curve and a grid of samples.
_BIN_COUNT = 20
_GRID_COLUMNS = 8
_GRID_IMAGE_COUNT = 16


class LossCurves:
    """The mean loss of each stage, in bins of log σ."""

    def __init__(self, sigma_min: float, sigma_max: float) -> None:
        self._bin_edges = np.geomspace(sigma_min, sigma_max, _BIN_COUNT + 1)
        self.sums = torch.zeros(STAGE_COUNT, 2, _BIN_COUNT, dtype=torch.float64)  # [stage, (loss, count), bin]

    def record_losses(self, stage: int, sigmas: FloatArray, losses: Tensor) -> None:
        bins = torch.from_numpy(np.searchsorted(self._bin_edges[1:-1], sigmas))
        self.sums[stage].index_add_(1, bins, torch.stack([losses, torch.ones_like(losses)]).cpu().double())

    def save_plot(self, path: Path, total_steps: int) -> None:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        centers = np.sqrt(self._bin_edges[1:] * self._bin_edges[:-1])
        for stage, (losses, counts) in enumerate(self.sums.numpy()):
            if (is_filled := counts > 0).any():
                color = colormaps["viridis_r"]((stage + 1) / STAGE_COUNT)
                label = f"to step {math.ceil((stage + 1) * total_steps / STAGE_COUNT)}"
                means = losses[is_filled] / counts[is_filled]
                axes.loglog(centers[is_filled], means, label=label, color=color, marker=".")
        axes.set(xlabel="σ", ylabel="weighted loss")
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic_write(path, durable=False) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=100)


@torch.no_grad()
def save_sample_grid(path: Path, network: nn.Module, header: Header, batch_size: int) -> None:
    """Sample the first seeds with the server's default sampler. The seeds cycle through the classes."""
    preconditioner = header.noise.to_preconditioner()
    shape = header.unet["in_channels"], *header.unet["sample_size"]
    table = get_pixel_baseline_params(preconditioner, AUTO_STEPS).build_table(preconditioner)
    init_noise_sigma = preconditioner.get_init_noise_sigma(table.initial_sigma)
    batches = []
    for seeds in torch.arange(_GRID_IMAGE_COUNT, device=next(network.parameters()).device).split(batch_size):
        x = sample_initial_noise(seeds.tolist(), shape).to(seeds.device) * init_noise_sigma
        condition = {"class_labels": seeds % len(header.labels)} if header.labels else {}
        batches.append(sample_loop(network, x, table, preconditioner, condition))
    images = map(pixels_to_image, tensor_to_pixels(torch.cat(batches)).cpu().numpy())
    with atomic_write(path, durable=False) as temporary_path:
        make_image_grid(images, _GRID_COLUMNS).save(temporary_path, "png")
