"""The initial network of a run: a new UNet sized for the images, or a pretrained model to fine-tune."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from sigmaserve_models.families.trained_unet import create_network, get_network_config
from sigmaserve_models.families.unet_2d import UNetNetwork, get_stride
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.loader.trained import NoiseConfig
from sigmaserve_models.training.config import TrainingConfig
from sigmaserve_models.training.lora import add_lora
from sigmaserve_models.utils.errors import SetupError, format_option

_MAX_DEFAULT_SIDE = 64
_BOTTLENECK_SIDE = 8
_LEARNING_RATE_TIMES_WIDTH = 0.064
_FINE_TUNING_LEARNING_RATE = 1e-4
_LORA_LEARNING_RATE = 4e-3
_FIXED_BY_PRETRAINED_MODEL = ("prediction", "sigma_min", "sigma_max", "network_width")
_CLASS_EMBEDDING = "class_embedding.weight"


@dataclass(frozen=True)
class InitialModel:
    network: UNetNetwork
    size: tuple[int, int]  # The width and height of the images.
    channels: int
    learning_rate: float
    pretrained: ModelInfo | None = None

    def get_noise_config(self, config: TrainingConfig, data_rms: float) -> NoiseConfig:
        """Resolve the preconditioning. `data_rms`, the images' root mean square, is the default σ_data."""
        sigma_data = config.sigma_data or data_rms
        if self.pretrained is None:
            sigma_min, sigma_max = config.sigma_min or 0.002, config.sigma_max or 80.0
            if sigma_min >= sigma_max:
                raise SetupError(f"--sigma-min ({sigma_min:g}) must be below --sigma-max ({sigma_max:g})")
            prediction = config.prediction or "edm"
            return NoiseConfig(prediction=prediction, sigma_min=sigma_min, sigma_max=sigma_max, sigma_data=sigma_data)
        preconditioner = self.pretrained.preconditioner
        fields = {name: getattr(preconditioner, name) for name in NoiseConfig.model_fields}
        fields["log_sigmas"] = list(preconditioner.log_sigmas)
        # σ_data scales an EDM network's input, so it must not change. Otherwise it only affects the loss weights.
        if not preconditioner.prediction.startswith("edm"):
            fields["sigma_data"] = sigma_data
        return NoiseConfig(**fields)


def init_from_scratch(
    config: TrainingConfig, image_size: tuple[int, int], channels: int, labels: list[str]
) -> InitialModel:
    """Create a UNet for `config.size`, or else for `image_size` scaled down to at most 64 pixels."""
    scale = min(1, _MAX_DEFAULT_SIDE / max(image_size))
    sides = config.size or [round(side * scale) for side in image_size]
    downsample_count = min(4, max(1, math.ceil(math.log2(max(1, min(sides)) / _BOTTLENECK_SIDE))))
    stride = 2**downsample_count
    width, height = (max(1, round(side / stride)) * stride for side in sides)
    if config.size and config.size != (width, height):
        raise SetupError(f"The sides of this --size must be multiples of {stride}; the nearest is {width}x{height}")
    base_channels = config.network_width or min(128, 16 * stride)
    if base_channels % 16:
        raise SetupError(f"--network-width must be a multiple of 16; got {base_channels}")
    network = create_network(
        {
            "sample_size": (height, width),
            "in_channels": channels,
            "out_channels": channels,
            "block_out_channels": (base_channels, *[2 * base_channels] * downsample_count),
            "down_block_types": (*["DownBlock2D"] * downsample_count, "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", *["UpBlock2D"] * downsample_count),
            "layers_per_block": 1 if downsample_count < 3 else 2,
            "attention_head_dim": 32,
            "norm_num_groups": base_channels // 16,  # In channels-last, a smaller group underfills a SIMD register.
            "resnet_time_scale_shift": "scale_shift",
            "num_class_embeds": len(labels) + 1 if labels else None,
        }
    )
    # With a zero output layer, the initial denoiser is c_skip·x.
    for parameter in network.denoiser.conv_out.parameters():
        nn.init.zeros_(parameter)
    learning_rate = config.learning_rate or _LEARNING_RATE_TIMES_WIDTH / base_channels
    return InitialModel(network, (width, height), channels, learning_rate)


def init_from_pretrained(config: TrainingConfig, source: str, labels: list[str]) -> InitialModel:
    """Copy the pixel UNet at `source`, with a class embedding for `labels` and, if configured, a LoRA."""
    model = load_model(source)
    info, preconditioner = model.info, model.info.preconditioner
    is_supported = not (info.is_latent or preconditioner.consistency or preconditioner.prediction == "flow")
    if not (is_supported and isinstance(model.network, UNetNetwork)):
        raise SetupError(f"--init requires a pixel UNet with epsilon, v, x0 or EDM prediction; {source} is not one")
    is_edm = preconditioner.prediction.startswith("edm")
    for name in (*_FIXED_BY_PRETRAINED_MODEL, "sigma_data") if is_edm else _FIXED_BY_PRETRAINED_MODEL:
        if getattr(config, name) not in (None, getattr(preconditioner, name, None)):
            raise SetupError(f"{format_option(name)} is fixed by --init {source}; omit it")
    if info.labels and not labels:
        raise SetupError(f"{source} is class-conditional, so the images need labels: pass --classes")
    if config.lora_rank and (new_labels := set(labels) - set(info.labels)):
        raise SetupError(f"A LoRA cannot add a class, and {source} has no class {min(new_labels)!r}")

    unet_config = get_network_config(model.network)
    width, height = config.size or (info.width, info.height)
    stride = get_stride(unet_config)
    if width % stride or height % stride:
        raise SetupError(f"The sides of --size must be multiples of {stride} for {source}; got {width}x{height}")
    unet_config["sample_size"] = height, width
    if labels:
        if embed_type := unet_config["class_embed_type"]:
            raise SetupError(f"{source} has class_embed_type={embed_type!r}, which does not support new classes")
        unet_config["num_class_embeds"] = len(labels) + 1
    network = create_network(unet_config)

    weights = model.network.denoiser.state_dict()
    if labels:
        # Rows are copied by class name. A new class starts from the null class, whose row follows the last class.
        old_rows = dict(zip((*info.labels, None), weights.get(_CLASS_EMBEDDING, ()), strict=False))
        weights[_CLASS_EMBEDDING] = torch.zeros_like(network.denoiser.class_embedding.weight)
        for row, label in zip(weights[_CLASS_EMBEDDING], (*labels, None), strict=True):
            row += old_rows.get(label, old_rows.get(None, 0))
    network.denoiser.load_state_dict(weights)
    network.requires_grad_()
    if config.lora_rank:
        add_lora(network.denoiser, config.lora_rank)
    learning_rate = config.learning_rate or (_LORA_LEARNING_RATE if config.lora_rank else _FINE_TUNING_LEARNING_RATE)
    return InitialModel(network, (width, height), info.channels, learning_rate, info)
