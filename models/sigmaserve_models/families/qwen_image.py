"""Qwen-Image."""

from typing import Any

import torch
from torch import Tensor, nn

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
from sigmaserve_models.modules.rotary_attention import JointProcessor, set_processors
from sigmaserve_models.modules.text_encoders import LanguageModelEncoder

# The prompt template that Qwen-Image and Krea 2 were trained with.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
TEMPLATE_TOKENS = 34  # Those that precede the prompt.


class QwenImage(TextToImageModel):
    def __init__(self, components: Components) -> None:
        self._encoder = LanguageModelEncoder(
            *components.get_text_encoder(), TEMPLATE, layer=-1, dropped_tokens=TEMPLATE_TOKENS
        )
        super().__init__(components, _Network(components.denoiser), [self._encoder])
        self.set_info("qwen_image", sample_size=166, patch_size=2, **get_sampling_fields(components, steps=50))

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        return self._encoder.encode(prompt, length)

    def apply_guidance(self, conditional: Tensor, unconditional: Tensor, guidance: Tensor) -> Tensor:
        return rescale_patches(super().apply_guidance(conditional, unconditional, guidance), conditional)


def get_sampling_fields(components: Components, steps: int) -> dict[str, Any]:
    """Return the fields of `ModelInfo` for guidance and defaults. `steps` applies unless the model is distilled."""
    is_distilled = components.distillation.method != "none"
    distilled_defaults = {"steps": components.distillation.steps or 4, "guidance": 1.0}
    return {
        "guidance_mode": "cfg",
        "cfg_argument": "true_cfg_scale",
        "guidance_distilled": is_distilled,
        "defaults": distilled_defaults if is_distilled else {"steps": steps, "guidance": 4.0},
    }


def rescale_patches(guided: Tensor, conditional: Tensor) -> Tensor:
    """Rescale each 2×2 patch of `guided` to its norm in `conditional`. Both are [batch, channels, height, width]."""
    conditional, guided = (nn.functional.pixel_unshuffle(velocity, 2) for velocity in (conditional, guided))
    target_norm, norm = (patches.norm(dim=1, keepdim=True).clamp(min=1e-20) for patches in (conditional, guided))
    return nn.functional.pixel_shuffle(guided * (target_norm / norm), 2)


def embed_timesteps(transformer: Any, timesteps: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Return [batch, len(timesteps), width] in one call of each layer. Each of `timesteps` is [batch]."""
    embed = transformer.time_text_embed
    sinusoids = torch.stack([embed.time_proj(timestep / 1000) for timestep in timesteps], dim=1)
    embeddings: Tensor = embed.timestep_embedder(sinusoids.to(dtype))
    return embeddings


def get_centered_origin(size: int) -> int:
    """Return the RoPE position of the first of `size` rows or columns, which are centered on 0."""
    return -((size + 1) // 2)


class _Network(DenoiserWrapper):
    """Calls the layers directly, because diffusers' `forward` rounds the timestep and cannot be traced."""

    def __init__(self, denoiser: Any) -> None:
        set_processors(denoiser, JointProcessor())
        super().__init__(denoiser)

    def forward(self, x: Tensor, c_noise: Tensor, encoder_hidden_states: Tensor, text_length: Tensor) -> Tensor:
        transformer = self.denoiser
        # Patch positions are centered on the image. Text positions continue along the diagonal from its edge.
        rows, columns = get_patch_positions(x)
        rows, columns = rows + get_centered_origin(x.shape[2] // 2), columns + get_centered_origin(x.shape[3] // 2)
        token_index = torch.arange(encoder_hidden_states.shape[1], device=x.device)
        diagonal = token_index + torch.maximum(rows.max(), columns.max()) + 1
        positions = [torch.cat([diagonal, axis]) for axis in (rows * 0, rows, columns)]
        rope = to_rotation(get_rope_angles(positions, transformer.config.axes_dims_rope, 10000))
        mask = torch.cat([token_index, rows * 0 - 1]) < text_length[:, None]

        image = transformer.img_in(pack_latents(x))
        text = transformer.txt_in(transformer.txt_norm(encoder_hidden_states))
        time_embedding = transformer.time_text_embed(c_noise / 1000, image)
        for block in transformer.transformer_blocks:
            text, image = block(image, text, mask, time_embedding, rope)
        return unpack_latents(transformer.proj_out(transformer.norm_out(image, time_embedding)), x.shape)
