"""Tiny models with random weights, for a self-test that downloads nothing."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch

from sigmaserve_models.families.components import Components
from sigmaserve_models.families.registry import find_family
from sigmaserve_models.loader.placement import select_placement
from sigmaserve_models.model import Model, Placement
from sigmaserve_models.sampling.preconditioning import Preconditioner


def _create_unet() -> dict[str, Any]:
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(32, **blocks, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4)
    return {"unet": unet}


def _create_dit() -> dict[str, Any]:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "num_embeds_ada_norm": 2}
    return {
        "transformer": diffusers.DiTTransformer2DModel(**sizes, sample_size=16),
        "vae": diffusers.AutoencoderKL(**blocks, block_out_channels=(16, 32), norm_num_groups=4, scaling_factor=1),
    }


# The UNet and the VAE use every Triton kernel, and the DiT uses `torch.compile`.
TINY_MODELS: dict[str, Callable[[], dict[str, Any]]] = {"unet": _create_unet, "dit": _create_dit}


def create_tiny_model(name: str, placement: Placement) -> Model:
    """Return the model `name` of `TINY_MODELS`. Every call gives the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        modules = TINY_MODELS[name]()
    family = find_family({key: ("diffusers", type(module).__name__) for key, module in modules.items()})
    configs = {key: {**module.config, "_class_name": type(module).__name__} for key, module in modules.items()}
    for key, module in modules.items():
        device, dtype, *_ = select_placement(key, configs[key], placement, 0, family.get_auto_dtypes(key))
        torch.nn.Module.to(module, device, dtype).eval().requires_grad_(False)  # diffusers' `to` logs a warning.
    preconditioner, identifier = Preconditioner("edm", 0.002, 80), f"tiny-{name}"
    return family.create_model(
        Components(family.denoiser_name, configs, preconditioner, modules, identifier, identifier)
    )
