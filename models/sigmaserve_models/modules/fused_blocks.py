"""Fused equivalents of diffusers' UNet and VAE blocks for a GPU, in the channels-last layout.

Each class subclasses the block that it replaces and keeps that block's layers, with their names and values. Tensors
derived from those layers are non-persistent buffers, computed once: cast, move and merge LoRAs before fusing.
Where a block reads a layer's weights instead of calling it, it also adds that layer's per-request LoRAs.
"""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0, FusedAttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional

from sigmaserve_models.modules import kernels
from sigmaserve_models.modules.batched_lora import PooledLayer, add_image_lora, add_lora, join_branches
from sigmaserve_models.modules.replacement import ReplacementModule, get_original, replace_modules


class FusedGroupNorm(ReplacementModule, nn.GroupNorm):
    @staticmethod
    def supports(norm: Any) -> bool:
        return norm.weight is not None and norm.bias is not None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.group_norm(self, x)


class FusedResnetBlock(ReplacementModule, ResnetBlock2D):  # type: ignore[misc]
    """Adds the biases, the time embedding and the residual inside kernels that read the activations anyway."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        shift_bias = self.conv1.bias + (self.time_emb_proj.bias if self.time_emb_proj else 0)
        output_bias = self.conv2.bias + (self.conv_shortcut.bias if self.conv_shortcut else 0)
        self.register_buffer("shift_bias", shift_bias, persistent=False)
        self.register_buffer("output_bias", output_bias, persistent=False)

    @staticmethod
    def supports(block: Any) -> bool:
        optional_layers = [layer for layer in (block.time_emb_proj, block.conv_shortcut) if layer is not None]
        return (
            _are_unwrapped(block.norm1, block.conv1, block.norm2, block.conv2, *optional_layers)
            and all(layer.bias is not None for layer in optional_layers)
            and isinstance(block.nonlinearity, nn.SiLU)
            and (block.time_embedding_norm, block.output_scale_factor) in (("default", 1), ("group", 1))
            and not (block.up or block.down or block.skip_time_act)
        )

    def forward(self, x: Tensor, temb: Any = None) -> Tensor:
        if self.time_emb_proj:
            temb = functional.silu(temb)
            shift = functional.linear(temb, self.time_emb_proj.weight, self.shift_bias)
            shift = add_lora(self.time_emb_proj, temb, shift)
        else:
            shift = self.shift_bias.expand(len(x), -1)
        hidden = _convolve_without_bias(self.conv1, kernels.group_norm(self.norm1, x, silu=True))
        hidden = _convolve_without_bias(self.conv2, kernels.group_norm(self.norm2, hidden, shift, silu=True))
        if self.conv_shortcut:
            x = _project(self.conv_shortcut, x.movedim(1, -1)).movedim(-1, 1)
        return kernels.add_bias(hidden, self.output_bias, residual=x)


class FusedUpsample(ReplacementModule, Upsample2D):  # type: ignore[misc]
    """Runs nearest 2× upsampling and a 3×3 convolution as one transposed 4×4 convolution, with 4/9 of the FLOPs."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        padded = functional.pad(self.conv.weight.float(), (1, 1, 1, 1))
        merged = padded[..., 1:, 1:] + padded[..., 1:, :-1] + padded[..., :-1, 1:] + padded[..., :-1, :-1]
        weight = merged.flip(2, 3).transpose(0, 1).to(self.conv.weight.dtype)
        self.register_buffer("merged_weight", weight.contiguous(memory_format=torch.channels_last), persistent=False)

    @staticmethod
    def supports(block: Any) -> bool:
        return (
            (block.name, block.use_conv, block.interpolate) == ("conv", True, True)
            and block.norm is None
            and _are_unwrapped(block.conv)
            and (block.conv.kernel_size, block.conv.padding) == ((3, 3), (1, 1))
            and block.conv.bias is not None
        )

    def forward(self, x: Tensor, output_size: tuple[int, int] | None = None) -> Tensor:
        if output_size is None:
            upsampled = torch.conv_transpose2d(x, self.merged_weight, stride=2, padding=1)
            return kernels.add_bias(add_image_lora(self.conv, x, upsampled, is_upsampled=True), self.conv.bias)
        output: Tensor = super().forward(x, output_size)
        return output


class FusedTransformer2D(ReplacementModule, Transformer2DModel):  # type: ignore[misc]
    """Treats channels-last pixels as tokens with no copy, and adds the bias and the residual in one kernel."""

    @staticmethod
    def supports(block: Any) -> bool:
        return bool(block.is_input_continuous) and _are_unwrapped(block.proj_in, block.proj_out)

    def forward(
        self, x: Tensor, encoder_hidden_states: Tensor | None = None, *, return_dict: bool = True, **options: Any
    ) -> Any:
        if return_dict or any(value is not None for value in options.values()):  # Such as an attention mask.
            return super().forward(x, encoder_hidden_states, return_dict=return_dict, **options)
        pixels = self.norm(x).movedim(1, -1)
        tokens = _project(self.proj_in, pixels.flatten(1, 2), self.proj_in.bias)
        for block in self.transformer_blocks:
            tokens = block(tokens, encoder_hidden_states=encoder_hidden_states)
        output = _project(self.proj_out, tokens).view_as(pixels).movedim(-1, 1)
        return (kernels.add_bias(output, self.proj_out.bias, residual=x),)


class FusedAttention(ReplacementModule, Attention):  # type: ignore[misc]
    """Packs the projections that share an input into one matmul, which uses a GPU better than several narrow ones.

    The projections' parameters become views of the packed tensors, so memory use does not grow.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__(attention)
        projections = self._get_packed_projections(attention)
        self.register_buffer("packed_weight", _pack_parameters(projections, "weight"), persistent=False)
        self.register_buffer("packed_bias", _pack_parameters(projections, "bias"), persistent=False)
        self.lora_branch = join_branches(projections)
        self.set_processor(FusedAttnProcessor2_0())

    @classmethod
    def supports(cls, attention: Any) -> bool:
        projections = cls._get_packed_projections(attention)
        return (
            type(attention.processor) is AttnProcessor2_0
            and _are_unwrapped(*projections)
            and len({(layer.weight.shape, layer.bias is None) for layer in projections}) == 1
        )

    @staticmethod
    def _get_packed_projections(attention: Any) -> list[Any]:
        key_value = [attention.to_k, attention.to_v]
        return key_value if attention.is_cross_attention else [attention.to_q, *key_value]

    # `FusedAttnProcessor2_0` calls `to_qkv` for self-attention and `to_kv` for cross-attention.

    def to_qkv(self, x: Tensor) -> Tensor:
        assert not self.is_cross_attention, "cross-attention requires encoder_hidden_states"
        return add_lora(self, x, functional.linear(x, self.packed_weight, self.packed_bias))

    def to_kv(self, x: Tensor) -> Tensor:
        assert self.is_cross_attention, "self-attention does not take encoder_hidden_states"
        return add_lora(self, x, functional.linear(x, self.packed_weight, self.packed_bias))


_FUSED_CLASSES: dict[type, Any] = {
    nn.GroupNorm: FusedGroupNorm,
    ResnetBlock2D: FusedResnetBlock,
    Upsample2D: FusedUpsample,
    Transformer2DModel: FusedTransformer2D,
    Attention: FusedAttention,
}


@torch.no_grad()
def fuse_blocks(network: nn.Module) -> None:
    """Replace the supported blocks of `network`, which must already have its final device and dtype."""

    def fuse_block(block: nn.Module) -> nn.Module:
        fused_class = _FUSED_CLASSES.get(type(block))
        return fused_class(block) if fused_class and fused_class.supports(block) else block

    replace_modules(network, fuse_block)


def _convolve_without_bias(layer: Any, x: Tensor) -> Tensor:
    return add_image_lora(layer, x, torch.conv2d(x, layer.weight, padding=1))


def _project(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply the weight of a linear layer or a 1×1 convolution to x: [batch, ..., channels]."""
    return add_lora(layer, x, functional.linear(x, layer.weight.flatten(1), bias))


def _are_unwrapped(*layers: Any) -> bool:
    """Return whether reading each layer's weights is equivalent to calling it: it has no wrapper and no hooks."""
    return all(
        type(get_original(layer) if isinstance(layer, PooledLayer) else layer) in (nn.Linear, nn.Conv2d, FusedGroupNorm)
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
        for layer in layers
    )


def _pack_parameters(layers: list[nn.Linear], name: str) -> Tensor | None:
    """Concatenate the parameter `name` of `layers`, and replace each with a view of the result."""
    if getattr(layers[0], name) is None:
        return None
    packed = torch.cat([getattr(layer, name) for layer in layers])
    for layer, view in zip(layers, packed.chunk(len(layers)), strict=True):
        setattr(layer, name, nn.Parameter(view, requires_grad=False))
    return packed
