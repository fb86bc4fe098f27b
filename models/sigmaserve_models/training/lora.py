"""Trainable low-rank adapters (Hu et al. 2021) for a frozen network."""

import torch
from torch import Tensor, nn

from sigmaserve_models.modules.replacement import replace_modules


class _TrainableLora(nn.Module):
    """base(x) + B·A·x. The names are PEFT's, and alpha equals the rank."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)  # Training starts from the base model.

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.base(x), self.lora_B(self.lora_A(x)))


def add_lora(unet: nn.Module, rank: int) -> None:
    """Freeze `unet`, and adapt the linear layers of its blocks: the attention and time embedding projections."""
    unet.requires_grad_(False)
    for name in ("down_blocks", "mid_block", "up_blocks"):
        if (blocks := getattr(unet, name)) is not None:
            replace_modules(blocks, lambda layer: _TrainableLora(layer, rank) if type(layer) is nn.Linear else layer)


def get_lora_weights(unet: nn.Module) -> dict[str, Tensor]:
    """Return the factors in diffusers' layout."""
    return {name: tensor for name, tensor in unet.state_dict(prefix="unet.").items() if ".lora_" in name}
