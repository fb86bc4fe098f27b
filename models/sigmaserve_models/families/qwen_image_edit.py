"""Qwen-Image-Edit: Qwen-Image's architecture, with reference images in the text encoder and as extra tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor

from sigmaserve_models.families.base import DenoiserWrapper
from sigmaserve_models.families.components import Components
from sigmaserve_models.families.qwen_image import (
    embed_timesteps,
    get_centered_origin,
    get_sampling_fields,
    rescale_patches,
)
from sigmaserve_models.families.vision_language import VisionLanguageModel
from sigmaserve_models.info import Pixels
from sigmaserve_models.model import Condition
from sigmaserve_models.modules import patches
from sigmaserve_models.modules.reference_encoder import ReferenceEncoder
from sigmaserve_models.modules.rotary_attention import JointProcessor, set_processors
from sigmaserve_models.modules.vision_language import IMAGE_PLACEHOLDER
from sigmaserve_models.references import ReferenceRule

_SYSTEM_PROMPT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain "
    "how the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)
REFERENCE_RULE = ReferenceRule(32, output_size_index=-1)
VISION_RULE = ReferenceRule(32, area=384**2)  # For the text encoder, from release 2509 on.


class QwenImageEdit(VisionLanguageModel):
    """The first release takes one reference. 2509 and 2511, the "Plus" pipeline, take several and number them."""

    def __init__(self, components: Components) -> None:
        super().__init__(components, _Network(components.denoiser), _SYSTEM_PROMPT)
        self._is_plus = "Plus" in components.model_index["_class_name"]
        self._references = ReferenceEncoder(self.vae, REFERENCE_RULE, _get_reference_origin)
        self.set_info(
            "qwen_image_edit",
            sample_size=128,
            patch_size=2,
            max_reference_images=3 if self._is_plus else 1,
            reference_rule=REFERENCE_RULE,
            **get_sampling_fields(components, steps=40 if self._is_plus else 50),
        )

    def encode_prompt(self, prompt: str, references: Sequence[Pixels]) -> tuple[Condition, Condition]:
        rule, label = (VISION_RULE, "Picture {}: ") if self._is_plus else (REFERENCE_RULE, "")
        header = "".join(label.format(index + 1) + IMAGE_PLACEHOLDER for index in range(len(references)))
        states, _ = self.encoder.encode(prompt, [rule.resize(pixels) for pixels in references], header)
        return {"encoder_hidden_states": states[self.encoder.role_token_count :]}, self._references.encode(references)

    def apply_guidance(self, conditional: Tensor, unconditional: Tensor, guidance: Tensor) -> Tensor:
        return rescale_patches(super().apply_guidance(conditional, unconditional, guidance), conditional)


def _get_reference_origin(index: int, row_count: int, column_count: int) -> tuple[int, int, int]:
    return index + 1, get_centered_origin(row_count), get_centered_origin(column_count)


class _ZeroTimeTransformerBlock(QwenImageTransformerBlock):  # type: ignore[misc]
    """Shares the layers of `block`, and takes `temb` as [batch, 2, width]: the timestep's, then that of time 0.

    diffusers stacks the two along the batch dimension, where each index selects a request's LoRA.
    """

    def __init__(self, block: Any) -> None:
        self.__dict__.update(vars(block), zero_cond_t=False)

    def _modulate(self, x: Tensor, modulation: Tensor, is_reference: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x: [batch, tokens, width]; modulation: [batch, 2, 3·width]; is_reference: [batch, tokens, 1]."""
        current = modulation[:, :1]
        selected = current if is_reference is None else torch.where(is_reference, modulation[:, 1:], current)
        shift, scale, gate = selected.chunk(3, dim=-1)
        return x * (1 + scale) + shift, gate


class _Network(DenoiserWrapper):
    """Calls the layers directly: diffusers' `forward` rounds the timestep, and gives all rows the same positions."""

    def __init__(self, denoiser: Any) -> None:
        set_processors(denoiser, JointProcessor())
        if denoiser.config.zero_cond_t:  # Release 2511 modulates the references as if they were at time 0.
            for index, block in enumerate(denoiser.transformer_blocks):
                denoiser.transformer_blocks[index] = _ZeroTimeTransformerBlock(block)
        super().__init__(denoiser)

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        text_length: Tensor,
        reference_tokens: Tensor,
        reference_positions: Tensor,
    ) -> Tensor:
        transformer, tokens = self.denoiser, patches.pack_latents(x)
        rows, columns = patches.get_patch_positions(x)
        rows, columns = rows + get_centered_origin(x.shape[2] // 2), columns + get_centered_origin(x.shape[3] // 2)
        frames, rows, columns = patches.join_positions((rows * 0, rows, columns), reference_positions)
        # Text positions continue along the diagonal from the edge of the largest image.
        token_index = torch.arange(encoder_hidden_states.shape[1], device=x.device)
        diagonal = token_index + torch.maximum(rows, columns).amax(dim=1, keepdim=True) + 1
        positions = [torch.cat([diagonal, axis], dim=1) for axis in (frames, rows, columns)]
        rope = patches.to_rotation(patches.get_rope_angles(positions, transformer.config.axes_dims_rope, 10000))

        image = transformer.img_in(torch.cat([tokens, reference_tokens], dim=1))
        text = transformer.txt_in(transformer.txt_norm(encoder_hidden_states))
        time_embeddings = embed_timesteps(transformer, [c_noise, c_noise * 0], x.dtype)
        block_embedding, is_reference = time_embeddings[:, 0], None
        if transformer.config.zero_cond_t:
            block_embedding, is_reference = time_embeddings, frames[..., None] > 0
        mask = torch.cat([token_index < text_length[:, None], frames >= 0], dim=1)
        for block in transformer.transformer_blocks:
            text, image = block(image, text, mask, block_embedding, rope, None, is_reference)
        image = transformer.norm_out(image[:, : tokens.shape[1]], time_embeddings[:, 0])
        return patches.unpack_latents(transformer.proj_out(image), x.shape)
