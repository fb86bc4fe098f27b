"""A denoiser as users write one: correct in fp32 and the contiguous layout, and in nothing else."""

import torch
from torch import nn


class OrdinaryNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_embedding = nn.Linear(8, 3)
        self.norm = nn.GroupNorm(1, 3)
        self.output = nn.Linear(3 * 8 * 8, 3 * 8 * 8)

    def forward(self, x, c_noise):
        angles = c_noise[:, None] * torch.arange(4, device=x.device)
        shift = self.time_embedding(torch.cat([angles.sin(), angles.cos()], dim=1))
        return self.output(self.norm(x + shift[..., None, None]).view(len(x), -1)).view_as(x)
