"""DiT (Peebles and Xie 2023): a class-conditional latent transformer."""

import torch
from torch import Tensor

from sigmaserve_models.families.base import DenoiserWrapper, LatentModel, get_class_names
from sigmaserve_models.families.components import Components


class DiT(LatentModel):
    def __init__(self, components: Components) -> None:
        config = components.denoiser.config
        super().__init__(components, _Network(components.denoiser))
        self.set_info(
            "dit",
            config.sample_size,
            config.patch_size,
            resizable=False,
            labels=get_class_names(components.model_index.get("id2label"), config.num_embeds_ada_norm),
            guidance_mode="cfg",
            defaults={"steps": 25, "guidance": 4.0, "sampler": "dpmpp_2m", "schedule": "trailing"},
        )


class _Network(DenoiserWrapper):
    def forward(self, x: Tensor, c_noise: Tensor, class_labels: Tensor) -> Tensor:
        # In a step, c_noise is a strided view, which would make torch.compile recompile the blocks.
        timestep = c_noise.clone(memory_format=torch.contiguous_format)
        output: Tensor = self.denoiser(x, timestep, class_labels, return_dict=False)[0]
        return output[:, : self.denoiser.config.in_channels]  # The other channels are the learned variance.
