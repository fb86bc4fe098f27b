"""Stable Diffusion 3 and 3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve_models.families.base import DenoiserWrapper, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.text_encoders import ClipEncoder, T5Encoder
from sigmaserve_models.sampling.preconditioning import Preconditioner

_T5_LENGTH = 256


class StableDiffusion3(TextToImageModel):
    def __init__(self, components: Components) -> None:
        config = components.denoiser.config
        self._text_width = config.joint_attention_dim
        self._clips = [ClipEncoder(*components.get_text_encoder(suffix)) for suffix in ("", "_2")]
        has_t5 = "text_encoder_3" in components.modules
        self._t5 = T5Encoder(*components.get_text_encoder("_3"), _T5_LENGTH) if has_t5 else None
        text_encoders = [encoder for encoder in (*self._clips, self._t5) if encoder]
        super().__init__(components, _Network(components.denoiser), text_encoders)
        is_distilled = components.distillation.method != "none"
        base_defaults = {"steps": 28, "guidance": 4.5 if config.qk_norm else 7.0}  # Only SD 3.5 has qk_norm.
        distilled_defaults = {"steps": components.distillation.steps or 4, "guidance": 1.0}
        self.set_info(
            "sd3",
            config.sample_size,
            config.patch_size,
            max_side=config.pos_embed_max_size * config.patch_size * self.vae.stride,
            guidance_mode="cfg",
            guidance_distilled=is_distilled,
            max_clip_skip=min(clip.config.num_hidden_layers for clip in self._clips),
            default_clip_skip=2,
            defaults=(distilled_defaults if is_distilled else base_defaults) | _get_schedule(components.preconditioner),
        )

    def get_prompt_options(self, conditioning: Conditioning) -> dict[str, Any]:
        return {"clip_skip": conditioning.clip_skip}

    def encode_prompt(self, prompt: str, length: int, clip_skip: int = 1) -> Condition:
        outputs = [clip.encode(prompt, length, clip_skip=clip_skip) for clip in self._clips]
        clip_states = torch.cat([output.penultimate_hidden_state for output in outputs], dim=-1)
        clip_states = nn.functional.pad(clip_states, (0, self._text_width - clip_states.shape[-1]))
        t5_states = self._t5.encode(prompt) if self._t5 else clip_states.new_zeros(_T5_LENGTH, self._text_width)
        return {
            "encoder_hidden_states": torch.cat([clip_states, t5_states]),
            "pooled_projections": torch.cat([output.pooled for output in outputs]),
        }


def _get_schedule(preconditioner: Preconditioner) -> dict[str, Any]:
    """Return the publisher's default. Its scheduler shifts the last training timestep, and then the schedule again."""
    if preconditioner.prediction != "flow" or preconditioner.shift_growth:
        return {}
    return {"sampler": "euler", "schedule": "flow", "sigma_min": preconditioner.sigma_min * preconditioner.flow_shift}


class _Network(DenoiserWrapper):
    def forward(self, x: Tensor, c_noise: Tensor, encoder_hidden_states: Tensor, pooled_projections: Tensor) -> Tensor:
        output: Tensor = self.denoiser(x, encoder_hidden_states, pooled_projections, c_noise, return_dict=False)[0]
        return output
