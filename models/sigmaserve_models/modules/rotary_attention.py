"""Attention processors for Qwen-Image and Z-Image that take a table from `to_rotation`, and not complex numbers."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from sigmaserve_models.modules.patches import apply_rotation


class JointProcessor:
    """Qwen-Image's attention over the text and then the image. The mask and the rotation cover both."""

    def __call__(
        self,
        attn: Any,
        image: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: None,
        encoder_hidden_states_mask: Tensor,
        image_rotary_emb: Tensor,
    ) -> tuple[Tensor, Tensor]:
        text_layers = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.norm_added_q, attn.norm_added_k
        pairs = zip(_project(attn, encoder_hidden_states, *text_layers), _project_image(attn, image), strict=True)
        output = _attend([torch.cat(pair, dim=1) for pair in pairs], image_rotary_emb, encoder_hidden_states_mask)
        length = encoder_hidden_states.shape[1]
        return attn.to_out[0](output[:, length:].contiguous()), attn.to_add_out(output[:, :length].contiguous())


class SingleStreamProcessor:
    """Z-Image's self-attention."""

    def __call__(
        self, attn: Any, x: Tensor, encoder_hidden_states: None, attention_mask: Tensor | None, freqs_cis: Tensor
    ) -> Any:
        return attn.to_out[0](_attend(_project_image(attn, x), freqs_cis, attention_mask))


def set_processors(denoiser: nn.Module, processor: JointProcessor | SingleStreamProcessor) -> None:
    for module in denoiser.modules():
        if isinstance(module, Attention):
            module.set_processor(processor)


def _project_image(attn: Any, x: Tensor) -> list[Tensor]:
    return _project(attn, x, attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k)


def _project(attn: Any, x: Tensor, *layers: Any) -> list[Tensor]:
    """Return query, key and value as [batch, tokens, heads, width]. `layers` are three projections and two norms."""
    outputs = [layer(x).unflatten(-1, (attn.heads, -1)) for layer in layers[:3]]
    return [each if norm is None else norm(each) for each, norm in zip(outputs, (*layers[3:], None), strict=True)]


def _attend(projections: list[Tensor], rotation: Tensor, mask: Tensor | None) -> Tensor:
    """mask: [batch, tokens], True for the keys that are attended to."""
    query, key = (apply_rotation(each, rotation).transpose(1, 2) for each in projections[:2])
    value = projections[2].transpose(1, 2)
    mask = None if mask is None else mask[:, None, None]
    output = nn.functional.scaled_dot_product_attention(query, key, value, mask)
    return output.transpose(1, 2).flatten(2)
