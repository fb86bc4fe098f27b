"""The safety checker that Stable Diffusion 1 checkpoints include. diffusers' `forward` would wait for the device."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import CLIPImageProcessorPil

from sigmaserve_models.model import tensor_to_pixels
from sigmaserve_models.modules.offload import get_execution_device

_MIN_SCORE = 0.0005  # diffusers rounds a score to three decimals, and flags a positive one.
_SPECIAL_CARE_MARGIN = 0.01


class SafetyChecker:
    def __init__(self, network: Any, preprocessor_config: dict[str, Any]) -> None:
        self._network = network
        self._config: Any = CLIPImageProcessorPil.from_dict(preprocessor_config)

    def flag_images(self, images: Tensor) -> Tensor:
        """Return bool [batch] on the device of `images`: [batch, channels, height, width] in [-1, 1]."""
        network = self._network
        inputs = self.preprocess(images).to(get_execution_device(network), network.dtype)
        embeddings = functional.normalize(network.visual_projection(network.vision_model(inputs)[1]))

        def get_max_score(*weights: Tensor) -> Tensor:
            concepts, thresholds = (each.to(inputs.device, non_blocking=True) for each in weights)  # If offloaded.
            return ((embeddings @ functional.normalize(concepts).T).float() - thresholds.float()).amax(1)

        needs_care = get_max_score(network.special_care_embeds, network.special_care_embeds_weights) > _MIN_SCORE
        score = get_max_score(network.concept_embeds, network.concept_embeds_weights)
        return (score + _SPECIAL_CARE_MARGIN * needs_care > _MIN_SCORE).to(images.device)

    def preprocess(self, images: Tensor) -> Tensor:
        """Resize, crop and normalize as CLIP's image processor does."""
        config, pixels = self._config, tensor_to_pixels(images).permute(0, 3, 1, 2).float()
        side = config.size.shortest_edge
        scaled = [side * each // min(images.shape[2:]) for each in images.shape[2:]] if side else None
        height, width = scaled or (config.size.height, config.size.width)
        mode = "bilinear" if config.resample == Image.Resampling.BILINEAR else "bicubic"
        for size in ((images.shape[2], width), (height, width)):  # Pillow rounds after each axis.
            pixels = functional.interpolate(pixels, size, mode=mode, antialias=True).round().clamp(0, 255)
        top, left = (height - config.crop_size.height) // 2, (width - config.crop_size.width) // 2
        pixels = pixels[..., top : top + config.crop_size.height, left : left + config.crop_size.width] / 255
        channels = zip(pixels.unbind(1), config.image_mean, config.image_std, strict=True)
        return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)
