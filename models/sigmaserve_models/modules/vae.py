"""The VAE: conversion between images and normalized latents."""

import math
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmaserve_models.model import MAX_UNTILED_AREA

MAX_TILE_SIZE = 1024  # In pixels.
# The preview decoder is fitted on a grid of random colors: cells per side, and latents per side of a cell.
_GRID_SIZE, _CELL_SIZE = 8, 3
_RIDGE_PENALTY = 1e-2


class Autoencoder:
    """latent = (encoding − mean) · scaling_factor / std.

    FLUX.2 first folds each 2×2 patch of the encoding into channels, and takes mean and std from a batch norm.

    A call takes one image, because torch's rounding depends on the batch size.
    """

    def __init__(self, network: Any, scaling_factor: float) -> None:
        config = network.config
        self._network = network
        self._is_video = "temperal_downsample" in config  # Qwen-Image's VAE, for which an image is one frame.
        self.image_channels = int(config.get("out_channels", 3))  # Qwen-Image-2.1 has an alpha channel.
        self._lock = threading.Lock()  # Guards `use_tiling`, and the video VAE's feature cache.
        if self._is_video:
            self.channels, self.stride = int(config.z_dim), int(2 ** len(config.temperal_downsample))
        else:
            self.channels = int(config.get("vq_embed_dim") or config.latent_channels)
            self.stride = int(2 ** (len(config.block_out_channels) - 1))
            network.to(memory_format=torch.channels_last)
        self._patch_size = 2 if "batch_norm_eps" in config else 1
        self.channels, self.stride = self.channels * self._patch_size**2, self.stride * self._patch_size
        self.set_max_untiled_area(MAX_UNTILED_AREA)

        def to_channel_tensor(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=network.device).reshape(-1, 1, 1)

        self._mean = to_channel_tensor(config.get("latents_mean") or config.get("shift_factor") or 0)
        self._std = to_channel_tensor(config.get("latents_std") or 1) / scaling_factor
        if self._patch_size > 1:
            self._mean = network.bn.running_mean.float().reshape(-1, 1, 1)
            self._std = (network.bn.running_var.float() + config.batch_norm_eps).sqrt().reshape(-1, 1, 1)

    def set_max_untiled_area(self, area: int) -> None:
        """Process an image of more than `area` pixels in overlapping tiles, none of which is larger than that."""
        self._max_untiled_area, network, side = area, self._network, min(MAX_TILE_SIZE, math.isqrt(area))
        if self._is_video:
            network.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)
        else:
            network.tile_sample_min_size, network.tile_latent_min_size = side, side * self._patch_size // self.stride

    def encode(self, image: Tensor) -> Tensor:
        """Return the mode of the posterior for `image`: [image_channels, height, width] in [-1, 1]."""
        with self._lock:
            self._network.use_tiling = image[0].numel() > self._max_untiled_area
            output = self._network.encode(self._to_batch(image))
        encoding: Tensor = output.latent_dist.mode() if "latent_dist" in output else output.latents
        encoding = functional.pixel_unshuffle(self._from_batch(encoding), self._patch_size)
        return torch.div(encoding - self._mean, self._std)

    def decode(self, latent: Tensor) -> Tensor:
        """Return the image for `latent`: [channels, height / stride, width / stride]."""
        latent = latent.to(self._mean.device)
        encoding = functional.pixel_shuffle(latent * self._std + self._mean, self._patch_size)
        with self._lock:
            self._network.use_tiling = latent[0].numel() * self.stride**2 > self._max_untiled_area
            image = self._network.decode(self._to_batch(encoding)).sample
        # Propagate NaN from the latent, which a codebook or a clamp would turn into a plausible image.
        return torch.add(self._from_batch(image), 0 * latent.sum())

    @cached_property
    def preview_decoder(self) -> Callable[[Tensor], Tensor]:
        """An affine map from latents [batch, channels, height, width] to RGB, fitted by ridge regression."""
        grid = torch.rand((1, 3, _GRID_SIZE, _GRID_SIZE), generator=torch.Generator().manual_seed(0)) * 2 - 1
        image = functional.interpolate(grid, scale_factor=_CELL_SIZE * self.stride, mode="bilinear")[0]
        unfold = partial(functional.pixel_shuffle, upscale_factor=self._patch_size)
        opaque = functional.pad(image, (0, 0, 0, 0, 0, self.image_channels - 3), value=1)
        latents = unfold(self.encode(opaque)).cpu().flatten(1).T
        colors = functional.avg_pool2d(image, self.stride // self._patch_size).flatten(1).T.double()
        inputs = functional.pad(latents, (0, 1), value=1).double()
        # The penalty keeps channels that carry little color from adding noise.
        weights = torch.linalg.solve(inputs.T @ inputs + _RIDGE_PENALTY * torch.eye(inputs.shape[1]), inputs.T @ colors)
        weights = weights.float().to(self._mean.device)
        return lambda x: (unfold(x).movedim(1, -1) @ weights[:-1] + weights[-1]).movedim(-1, 1)

    def _to_batch(self, image: Tensor) -> Tensor:
        image = image[None].to(self._network.device, self._network.dtype)
        return image[:, :, None] if self._is_video else image.contiguous(memory_format=torch.channels_last)

    def _from_batch(self, output: Tensor) -> Tensor:
        return (output[0, :, 0] if self._is_video else output[0]).float()
