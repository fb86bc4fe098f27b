"""Z-Image and Z-Image Turbo."""

from typing import Any

import torch
from torch import Tensor

from sigmaserve_models.families.base import DenoiserWrapper, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.patches import (
    get_patch_positions,
    get_rope_angles,
    pack_latents,
    to_rotation,
    unpack_latents,
)
from sigmaserve_models.modules.rotary_attention import SingleStreamProcessor, set_processors
from sigmaserve_models.modules.text_encoders import LanguageModelEncoder

# The network pads each sequence to a multiple of this with a learned token, which is not masked in attention.
_SEQUENCE_MULTIPLE = 32


class ZImage(TextToImageModel):
    def __init__(self, components: Components) -> None:
        tokenizer, text_encoder = components.get_text_encoder()
        template = tokenizer.apply_chat_template(
            [{"role": "user", "content": "{}"}], tokenize=False, add_generation_prompt=True, enable_thinking=True
        )
        self._encoder = LanguageModelEncoder(tokenizer, text_encoder, template, layer=-2)
        super().__init__(components, _Network(components.denoiser), [self._encoder])
        is_distilled = components.distillation.method != "none"
        distilled_defaults = {"steps": components.distillation.steps or 8, "guidance": 0.0}
        defaults = distilled_defaults if is_distilled else {"steps": 30, "guidance": 4.0}
        self.set_info("z_image", 128, patch_size=2, guidance_mode="cfg", neutral_guidance=0.0, defaults=defaults)

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        return self._encoder.encode(prompt, length)


class _Network(DenoiserWrapper):
    """diffusers' `forward` loops over ragged lists. This computes the same function on one padded batch."""

    def __init__(self, denoiser: Any) -> None:
        set_processors(denoiser, SingleStreamProcessor())
        super().__init__(denoiser)

    def forward(self, x: Tensor, c_noise: Tensor, encoder_hidden_states: Tensor, text_length: Tensor) -> Tensor:
        transformer = self.denoiser
        time_embedding = transformer.t_embedder((1 - c_noise / 1000) * transformer.t_scale)  # t = 0 is pure noise.
        # [batch, 1]. Below, adding `0 * padded_length` broadcasts over the batch in a way that can be traced.
        padded_length = (text_length[:, None] + _SEQUENCE_MULTIPLE - 1) // _SEQUENCE_MULTIPLE * _SEQUENCE_MULTIPLE
        token_index = torch.arange(encoder_hidden_states.shape[1], device=x.device) + 0 * padded_length
        is_token = (token_index < text_length[:, None])[..., None]
        text = torch.where(is_token, transformer.cap_embedder(encoder_hidden_states), transformer.cap_pad_token)
        text_angles = self._get_angles(token_index + 1, token_index * 0, token_index * 0)
        text_mask = token_index < padded_length

        patches = pack_latents(x).unflatten(2, (-1, 4)).transpose(2, 3).flatten(2)  # Channels last within a patch.
        patch_count = patches.shape[1]
        padded_count = (patch_count + _SEQUENCE_MULTIPLE - 1) // _SEQUENCE_MULTIPLE * _SEQUENCE_MULTIPLE
        patch_index = torch.arange(padded_count, device=x.device)
        is_patch = patch_index < patch_count
        source_index = patch_index * is_patch  # Padding gathers patch 0, whose row and column are 0.
        image = transformer.all_x_embedder["2-1"](patches).index_select(1, source_index)
        image = torch.where(is_patch[:, None], image, transformer.x_pad_token)
        rows, columns = (axis.index_select(0, source_index) + 0 * padded_length for axis in get_patch_positions(x))
        image_angles = self._get_angles((padded_length + 1) * is_patch, rows, columns)

        for block in transformer.noise_refiner:
            image = block(image, None, to_rotation(image_angles), time_embedding)
        for block in transformer.context_refiner:
            text = block(text, text_mask, to_rotation(text_angles))
        hidden_states, attention_mask = torch.cat([image, text], dim=1), torch.cat([rows >= 0, text_mask], dim=1)
        rope = to_rotation(torch.cat([image_angles, text_angles], dim=1))
        for block in transformer.layers:
            hidden_states = block(hidden_states, attention_mask, rope, time_embedding)
        output = transformer.all_final_layer["2-1"](hidden_states[:, :patch_count], c=time_embedding)
        return -unpack_latents(output.unflatten(2, (4, -1)).transpose(2, 3).flatten(2), x.shape)

    def _get_angles(self, *positions: Tensor) -> Tensor:
        return get_rope_angles(positions, self.denoiser.config.axes_dims, self.denoiser.config.rope_theta)
