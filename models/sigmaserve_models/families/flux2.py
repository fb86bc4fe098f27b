"""FLUX.2 dev and klein. The sampler state has one position for each 2×2 patch of the VAE's latents."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve_models.families.base import DenoiserWrapper, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.patches import get_rope_angles, join_positions, to_cos_sin
from sigmaserve_models.modules.reference_encoder import ReferenceEncoder
from sigmaserve_models.modules.stacked_encoders import FixedLengthEncoder
from sigmaserve_models.references import CroppingRule
from sigmaserve_models.sampling.preconditioning import EmpiricalShift

# The publisher's chat templates, expanded. dev's belongs to a processor that requires torchvision.
_KLEIN_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_DEV_TEMPLATE = (
    "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses focusing on "
    "object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT][INST]{}[/INST]"
)
_SAMPLE_SIZE = 64
_FRAME_SPACING = 10  # The output is frame 0, and the references are frames 10, 20, ...


class _Flux2(TextToImageModel):
    def __init__(self, components: Components, encoder: FixedLengthEncoder, family: str, **info_fields: Any) -> None:
        self._encoder = encoder
        super().__init__(components, _Network(components.denoiser), [encoder])
        stride = self.vae.stride  # Time and memory depend on tokens, so the area is the native one: 1024² at stride 16.
        rule = CroppingRule(stride, area=(_SAMPLE_SIZE * stride) ** 2, min_side=4 * stride)
        self._references = ReferenceEncoder(self.vae, rule, _get_reference_origin, patch_size=1)
        if components.preconditioner.shift_growth:  # The pipelines ignore the scheduler config's coefficients.
            info_fields["preconditioner"] = replace(components.preconditioner, shift_growth=EmpiricalShift())
        self.set_info(family, sample_size=_SAMPLE_SIZE, reference_rule=rule, **info_fields)

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        return self._encoder.encode(prompt, length)

    def get_shared_condition(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Condition:
        condition = self._references.encode(image_inputs.references)
        if self.info.guidance_mode == "embedded":  # An integer, because `CastNetwork` would round a float.
            condition["guidance_millionths"] = torch.tensor(round(conditioning.guidance * 1e6))
        return condition


class Flux2Klein(_Flux2):
    def __init__(self, components: Components) -> None:
        distillation = components.distillation
        is_distilled = distillation.method != "none"
        super().__init__(
            components,
            FixedLengthEncoder(*components.get_text_encoder(), _KLEIN_TEMPLATE, (9, 18, 27), padding_side="right"),
            "flux2_klein",
            max_reference_images=4,
            guidance_mode="none" if is_distilled else "cfg",
            guidance_distilled=is_distilled,
            defaults={"steps": distillation.steps or 4} if is_distilled else {"steps": 50, "guidance": 4.0},
        )


class Flux2Dev(_Flux2):
    def __init__(self, components: Components) -> None:
        distillation = components.distillation
        super().__init__(
            components,
            # Its tokenizer class pads on the left by default in transformers 4, and on the right in 5.
            FixedLengthEncoder(*components.get_text_encoder(), _DEV_TEMPLATE, (10, 20, 30), padding_side="left"),
            "flux2_dev",
            max_reference_images=10,
            guidance_mode="embedded",
            defaults={"steps": distillation.steps or (50 if distillation.method == "none" else 8), "guidance": 4.0},
        )

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        """The publisher removes Mistral's image placeholder."""
        return super().encode_prompt(prompt.replace("[IMG]", ""), length)


def _get_reference_origin(index: int, row_count: int, column_count: int) -> tuple[int, int, int]:
    return _FRAME_SPACING * (index + 1), 0, 0


class _Network(DenoiserWrapper):
    """Calls the layers directly: diffusers' `forward` rounds the timestep, and shares positions between rows."""

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        reference_tokens: Tensor,
        reference_positions: Tensor,
        guidance_millionths: Tensor | None = None,
    ) -> Tensor:
        transformer, embed = self.denoiser, self.denoiser.time_guidance_embed
        time_embedding = embed.timestep_embedder(embed.time_proj(c_noise).to(x.dtype))
        if guidance_millionths is not None:  # The embedding takes 1000 · guidance.
            guidance = embed.time_proj(guidance_millionths.float() / 1000).to(x.dtype)
            time_embedding = time_embedding + embed.guidance_embedder(guidance)
        image_modulation = transformer.double_stream_modulation_img(time_embedding)
        text_modulation = transformer.double_stream_modulation_txt(time_embedding)
        modulation = transformer.single_stream_modulation(time_embedding)

        text_length, patch_count = encoder_hidden_states.shape[1], x.shape[2] * x.shape[3]
        positions = join_positions(_get_positions(x, text_length), nn.functional.pad(reference_positions, (0, 1)))
        rope = to_cos_sin(get_rope_angles(positions, transformer.config.axes_dims_rope, transformer.config.rope_theta))
        image = transformer.x_embedder(torch.cat([x.flatten(2).transpose(1, 2), reference_tokens], dim=1))
        text = transformer.context_embedder(encoder_hidden_states)
        for block in transformer.transformer_blocks:
            text, image = block(image, text, image_modulation, text_modulation, rope)
        hidden_states = torch.cat([text, image], dim=1)
        for block in transformer.single_transformer_blocks:
            hidden_states = block(hidden_states, None, modulation, rope)
        image = transformer.norm_out(hidden_states[:, text_length : text_length + patch_count], time_embedding)
        output: Tensor = transformer.proj_out(image).transpose(1, 2).reshape(x.shape)
        return output


def _get_positions(x: Tensor, text_length: int) -> list[Tensor]:
    """Return the frame, the row, the column and the index in the text, for the tokens of the text and then of x."""
    text, patch = (torch.arange(count, device=x.device) for count in (text_length, x.shape[2] * x.shape[3]))
    rows, columns = (torch.cat([text * 0, axis]) for axis in (patch // x.shape[3], patch % x.shape[3]))
    return [rows * 0, rows, columns, torch.cat([text, patch * 0])]
