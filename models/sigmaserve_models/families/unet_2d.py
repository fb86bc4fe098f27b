"""Unconditional and class-conditional UNets (diffusers' `UNet2DModel`), in pixel space or latent space."""

from typing import Any

from torch import Tensor

from sigmaserve_models.families.base import BaseAdapter, DenoiserWrapper, LatentModel, get_class_names
from sigmaserve_models.families.components import Components, Config
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.utils.errors import SetupError


class PixelUNet(BaseAdapter):
    def __init__(self, components: Components) -> None:
        _validate_config(components.configs["unet"])
        config = components.denoiser.config
        channels = config.in_channels
        if channels not in (1, 3, 4) or config.out_channels not in (channels, 2 * channels):
            raise SetupError(
                f"the unet has in_channels={channels} and out_channels={config.out_channels}; "
                "in_channels must be 1, 3 or 4, and out_channels the same or twice that"
            )
        info = ModelInfo(
            "pixel_unet",
            components.weights_hash,
            components.preconditioner,
            *get_sample_size(config),
            stride=get_stride(config),
            channels=channels,
            data_range=components.data_range,
            clip_sample=components.clip_sample,
            **_get_class_fields(components),
        )
        super().__init__(UNetNetwork(components.denoiser), info, components.fingerprint)


class LatentUNet(LatentModel):
    """Latent diffusion without text conditioning (Rombach et al. 2022)."""

    def __init__(self, components: Components) -> None:
        _validate_config(components.configs["unet"])
        super().__init__(components, UNetNetwork(components.denoiser))
        config, fields = components.denoiser.config, _get_class_fields(components)
        self.set_info("latent_unet", config.sample_size, get_stride(config), defaults={"steps": 25}, **fields)


class UNetNetwork(DenoiserWrapper):
    def forward(self, x: Tensor, c_noise: Tensor, class_labels: Tensor | None = None) -> Tensor:
        config = self.denoiser.config
        # A learned time embedding is a lookup table, which takes integer timesteps.
        timestep = c_noise.round().long() if config.time_embedding_type == "learned" else c_noise
        output: Tensor = self.denoiser(x, timestep, class_labels, return_dict=False)[0]
        # Any other channels are the learned variance.
        return output[:, : config.in_channels] if config.out_channels > config.in_channels else output


def get_stride(config: Config) -> int:
    """Return the UNet's total downsampling factor."""
    return int(2 ** (len(config["block_out_channels"]) - 1))


def get_sample_size(config: Config) -> tuple[int, int]:
    """Return (width, height). The config stores (height, width)."""
    size = config["sample_size"]
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _validate_config(config: Config) -> None:
    if (class_name := config.get("_class_name")) != "UNet2DModel":
        raise SetupError(f"the unet's config.json names {class_name}, but model_index.json names UNet2DModel")
    if not config.get("sample_size"):
        raise SetupError("the unet's config.json has no sample_size; set it to the training resolution")
    embedding_type = config.get("class_embed_type")
    if embedding_type == "identity":
        raise SetupError("the unet has class_embed_type='identity', which takes embeddings instead of class labels")
    if embedding_type and not config.get("num_class_embeds"):
        raise SetupError(f"the unet has class_embed_type={embedding_type!r} but no num_class_embeds")


def _get_class_fields(components: Components) -> dict[str, Any]:
    """Return `ModelInfo` fields. If `id2label` names all but the last class, that is the null class, as in DiT."""
    config = components.configs["unet"]
    id2label = components.model_index.get("id2label") or config.get("id2label") or {}
    embedding_count = config.get("num_class_embeds") or 0
    if embedding_count > 1 and id2label.keys() == {str(index) for index in range(embedding_count - 1)}:
        return {"labels": get_class_names(id2label, embedding_count - 1), "guidance_mode": "cfg"}
    return {"labels": get_class_names(id2label, embedding_count)}
