"""Qwen-Image-2.1's transformer block, with the layout of each row's tokens as data."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from sigmaserve_models.modules.patches import apply_rotation


class BlockCausalTransformerBlock(nn.Module):
    """Shares the layers of diffusers' `block`, which takes one layout for all rows, as Python values.

    A sequence is the text, which never attends to the image, and then the image. Both attend to cached tokens.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.img_norm1, self.attn = block.img_norm1, block.attn
        self.img_norm2, self.img_mlp = block.img_norm2, block.img_mlp
        self.eval()

    def forward(
        self, x: Tensor, modulation: Tensor, rope: Tensor, kv_cache: Tensor, text_mask: Tensor, image_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next x, and the keys and values of its tokens in the layout of `kv_cache`.

        Args:
            x: [batch, tokens, width]
            modulation: [batch, 2, 4·width], for the text and for the image.
            kv_cache: [batch, cached tokens, 2·width]: each token's key, then its value.
            text_mask: [batch, text tokens, cached tokens + text tokens], True where a query attends to a key.
            image_mask: [batch, cached tokens + tokens]
        """
        is_image = torch.arange(x.shape[1], device=x.device)[:, None] >= text_mask.shape[1]
        scale1, gate1, scale2, gate2 = modulation.chunk(4, dim=-1)

        def select(values: Tensor) -> Tensor:
            return torch.where(is_image, values[:, 1:], values[:, :1])

        query, keys_values = self._project(self.img_norm1(x) * select(1 + scale1), rope)
        attended = self._attend(query, torch.cat([kv_cache, keys_values], dim=1), text_mask, image_mask)
        x = x + select(gate1.tanh()) * attended
        return x + select(gate2.tanh()) * self.img_mlp(self.img_norm2(x) * select(1 + scale2)), keys_values

    def _project(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        attn, value = self.attn, self.attn.to_v(x)
        query, key = (
            apply_rotation(norm(layer(x).unflatten(-1, (attn.heads, -1))).to(value.dtype), rope)
            for layer, norm in ((attn.to_q, attn.norm_q), (attn.to_k, attn.norm_k))
        )
        return query.transpose(1, 2), torch.cat([key.flatten(2), value], dim=-1)

    def _attend(self, query: Tensor, keys_values: Tensor, text_mask: Tensor, image_mask: Tensor) -> Tensor:
        attn, length, end = self.attn, text_mask.shape[1], text_mask.shape[2]
        key, value = (each.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for each in keys_values.chunk(2, dim=-1))
        text = scaled_dot_product_attention(
            query[:, :, :length], key[:, :, :end], value[:, :, :end], text_mask[:, None]
        )
        image = scaled_dot_product_attention(query[:, :, length:], key, value, image_mask[:, None, None])
        output: Tensor = attn.to_out[0](torch.cat([text, image], dim=2).transpose(1, 2).flatten(2))
        return output
