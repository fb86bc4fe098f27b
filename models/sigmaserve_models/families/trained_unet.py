"""The network that `sigmaserve train` trains. Its checkpoints are served by `unet_2d.PixelUNet`."""

from diffusers import UNet2DModel

from sigmaserve_models.families.components import Config
from sigmaserve_models.families.unet_2d import UNetNetwork


def create_network(config: Config) -> UNetNetwork:
    return UNetNetwork(UNet2DModel(**config))


def get_network_config(network: UNetNetwork) -> Config:
    """Return all constructor arguments, so that a new default in diffusers cannot change a stored model."""
    return {name: value for name, value in network.denoiser.config.items() if not name.startswith("_")}
