"""Krea 2 Raw and Turbo."""

import torch
from torch import Tensor, nn

from sigmaserve_models.families.base import DenoiserWrapper, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.families.qwen_image import TEMPLATE, TEMPLATE_TOKENS
from sigmaserve_models.model import Condition
from sigmaserve_models.modules.patches import (
    get_patch_positions,
    get_rope_angles,
    pack_latents,
    to_cos_sin,
    unpack_latents,
)
from sigmaserve_models.modules.stacked_encoders import StackedEncoder


class Krea2(TextToImageModel):
    def __init__(self, components: Components) -> None:
        layers = components.model_index.get("text_encoder_select_layers") or range(2, 36, 3)
        self._encoder = StackedEncoder(*components.get_text_encoder(), TEMPLATE, layers, dropped_tokens=TEMPLATE_TOKENS)
        super().__init__(components, _Network(components.denoiser), [self._encoder])
        is_distilled = components.distillation.method != "none"
        distilled_defaults = {"steps": components.distillation.steps or 8, "guidance": 0.0}
        defaults = distilled_defaults if is_distilled else {"steps": 28, "guidance": 4.5}
        self.set_info("krea2", 128, patch_size=2, guidance_mode="cfg", neutral_guidance=0.0, defaults=defaults)

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        return self._encoder.encode(prompt, length)


class _Network(DenoiserWrapper):
    has_leading_text = True

    def forward(self, x: Tensor, c_noise: Tensor, encoder_hidden_states: Tensor, text_length: Tensor) -> Tensor:
        transformer, padded_length = self.denoiser, encoder_hidden_states.shape[1]
        time_embedding = transformer.time_embed(c_noise / 1000, x.dtype)
        modulation = transformer.time_mod_proj(nn.functional.gelu(time_embedding, approximate="tanh"))
        text_positions = torch.zeros(padded_length, dtype=torch.long, device=x.device)
        rows, columns = (torch.cat([text_positions, axis]) for axis in get_patch_positions(x))
        config = transformer.config
        rope = to_cos_sin(get_rope_angles((rows * 0, rows, columns), config.axes_dims_rope, config.rope_theta))
        index = torch.arange(rows.shape[0], device=x.device)
        mask = ((index < text_length[:, None]) | (index >= padded_length))[:, None, None]

        text = transformer.txt_in(self._fuse_layers(encoder_hidden_states, mask[..., :padded_length]))
        hidden_states = torch.cat([text, transformer.img_in(pack_latents(x))], dim=1)
        for block in transformer.transformer_blocks:
            hidden_states = block(hidden_states, modulation, rope, mask)
        return unpack_latents(transformer.final_layer(hidden_states[:, padded_length:], time_embedding), x.shape)

    def _fuse_layers(self, states: Tensor, mask: Tensor) -> Tensor:
        """Reduce [batch, tokens, layers, width] to [batch, tokens, width].

        At first a token attends only to its own layers. diffusers moves the tokens into the batch dimension for that,
        but per-request LoRAs are selected by the index in it, so this uses a block-diagonal mask.
        """
        fusion, layer_count = self.denoiser.text_fusion, self.denoiser.config.num_text_layers
        states = states.flatten(1, 2)
        token_index = torch.arange(states.shape[1], device=states.device) // layer_count
        for block in fusion.layerwise_blocks:
            states = block(states, (token_index[:, None] == token_index)[None, None])
        states = fusion.projector(states.unflatten(1, (-1, layer_count)).transpose(2, 3).flatten(1, 2))
        fused: Tensor = states.reshape(states.shape[0], -1, self.denoiser.config.text_hidden_dim)
        for block in fusion.refiner_blocks:
            fused = block(fused, mask)
        return fused
