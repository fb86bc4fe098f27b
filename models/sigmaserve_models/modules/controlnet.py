"""ControlNets (Zhang et al. 2023): networks that turn a control map into residuals for a denoiser.

Each class calls the layers of a diffusers module directly, because diffusers' `forward` embeds the control map again in
every step.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sigmaserve_models.model import Condition, Shape
from sigmaserve_models.modules.patches import get_patch_positions, get_rope_angles, pack_latents, to_cos_sin
from sigmaserve_models.utils.errors import SetupError

ImageEncoder = Callable[[Tensor], Tensor]

# FLUX.1 schnell has no guidance, so a ControlNet for dev gets dev's default.
_DEFAULT_FLUX_GUIDANCE = 3.5


class ControlNetError(SetupError):
    """A ControlNet cannot be applied. The message has no path."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"the ControlNet {name!r} {cause}")


class ControlNet(nn.Module):
    """`forward(x, c_noise, **condition)` returns all residuals, flattened and concatenated: [batch, elements].

    Its condition is the denoiser's tensors in `input_names`, and the result of `encode`. Like a denoiser's, it must be
    traceable, and no row may depend on another.
    """

    input_names: ClassVar[tuple[str, ...]]
    # The layers that only `encode` calls. They are no submodules, so a runner that moves or frees weights skips them.
    encoder_names: ClassVar[tuple[str, ...]]

    mode_count = 0  # The number of control types of a Union ControlNet.
    is_conditional_only = False  # If True, the unconditional row of CFG gets no residuals.

    def __init__(self, layers: Any, denoiser_config: Any) -> None:
        super().__init__()
        self.layers = layers
        self._denoiser_config = denoiser_config
        encoders = {name: layer for name in self.encoder_names if (layer := getattr(layers, name, None)) is not None}
        for name in encoders:
            delattr(layers, name)
        self._encoder = SimpleNamespace(**encoders)
        self.eval()

    @abstractmethod
    def encode(self, image: Tensor, mode: int | None, encode_image: ImageEncoder) -> Condition:
        """Return what depends only on the control map `image`: [3, height, width] in [0, 1], on the device."""

    @abstractmethod
    def split_output(self, output: Tensor, shapes: Sequence[Shape]) -> list[Tensor | None]:
        """Return a view of `output`, or None, for each of the denoiser's residual inputs, which have `shapes`."""

    def select_inputs(self, condition: Condition) -> Condition:
        return {name: condition[name] for name in self.input_names if name in condition}


class UNetControlNet(ControlNet):
    """`ControlNetModel` and `ControlNetUnionModel`, for Stable Diffusion 1, 2 and XL."""

    input_names = ("encoder_hidden_states", "text_embeds", "time_ids")
    encoder_names = (
        "controlnet_cond_embedding",
        "task_embedding",
        "transformer_layes",  # Sic.
        "spatial_ch_projs",
        "control_add_embedding",
    )

    def __init__(self, layers: Any, denoiser_config: Any) -> None:
        super().__init__(layers, denoiser_config)
        self.mode_count = layers.config.get("num_control_type", 0)
        self.is_conditional_only = layers.config.global_pool_conditions

    def encode(self, image: Tensor, mode: int | None, encode_image: ImageEncoder) -> Condition:
        encoder = self._encoder
        if self.layers.config.controlnet_conditioning_channel_order == "bgr":
            image = image.flip(0)
        dtype = encoder.controlnet_cond_embedding.conv_in.weight.dtype
        embedding = encoder.controlnet_cond_embedding(image[None].to(dtype))[0]
        if mode is None:
            return {"control_embedding": embedding}
        # Union's attention runs along the batch, where a request's rows are equal, so the latents never reach `token`.
        token = (embedding.mean((1, 2)) + encoder.task_embedding[mode])[None, None]
        for layer in encoder.transformer_layes:
            token = layer(token)
        one_hot = torch.arange(self.mode_count, device=image.device) == mode
        mode_features = self.layers.control_type_proj(one_hot.float()).flatten().to(dtype)
        return {
            "control_embedding": embedding + encoder.spatial_ch_projs(token).view(-1, 1, 1),
            "mode_embedding": encoder.control_add_embedding(mode_features),
        }

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        control_embedding: Tensor,
        text_embeds: Tensor | None = None,
        time_ids: Tensor | None = None,
        mode_embedding: Tensor | None = None,
    ) -> Tensor:
        layers = self.layers
        time_embedding = layers.time_embedding(layers.time_proj(c_noise).to(x.dtype))
        if mode_embedding is not None:
            time_embedding = time_embedding + mode_embedding
        if text_embeds is not None and time_ids is not None:
            size_features = layers.add_time_proj(time_ids.float().flatten()).reshape(x.shape[0], -1).to(x.dtype)
            time_embedding = time_embedding + layers.add_embedding(torch.cat([text_embeds, size_features], dim=1))

        def run_block(block: nn.Module, hidden: Tensor) -> Any:
            text = {"encoder_hidden_states": encoder_hidden_states} if hasattr(block, "has_cross_attention") else {}
            return block(hidden, time_embedding, **text)

        states = [layers.conv_in(x) + control_embedding]
        for block in layers.down_blocks:
            states += run_block(block, states[-1])[1]
        states.append(run_block(layers.mid_block, states[-1]))
        projections = (*layers.controlnet_down_blocks, layers.controlnet_mid_block)
        residuals = [project(state) for project, state in zip(projections, states, strict=True)]
        if layers.config.global_pool_conditions:
            residuals = [residual.mean((2, 3), keepdim=True).expand_as(residual) for residual in residuals]
        return torch.cat([residual.flatten(1) for residual in residuals], dim=1)

    def split_output(self, output: Tensor, shapes: Sequence[Shape]) -> list[Tensor | None]:
        parts = output.split([math.prod(shape) for shape in shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


class FluxControlNet(ControlNet):
    """`FluxControlNetModel`. The VAE encodes its control map, unless it has a hint block, as those of XLabs do."""

    input_names = ("encoder_hidden_states", "pooled_projections", "guidance_millionths")
    encoder_names = ("controlnet_x_embedder", "input_hint_block", "controlnet_mode_embedder")

    def __init__(self, layers: Any, denoiser_config: Any) -> None:
        super().__init__(layers, denoiser_config)
        self.mode_count = layers.config.num_mode or 0
        self._has_hint_block = hasattr(self._encoder, "input_hint_block")

    def select_inputs(self, condition: Condition) -> Condition:
        inputs = super().select_inputs(condition)
        if not self.layers.config.guidance_embeds:
            inputs.pop("guidance_millionths", None)
        return inputs

    def encode(self, image: Tensor, mode: int | None, encode_image: ImageEncoder) -> Condition:
        encoder, image = self._encoder, image * 2 - 1
        dtype = encoder.controlnet_x_embedder.weight.dtype
        if self._has_hint_block:
            latents = encoder.input_hint_block(image[None].to(dtype))
        else:
            latents = encode_image(image)[None].to(dtype)
        condition = {"control_embedding": encoder.controlnet_x_embedder(pack_latents(latents))[0]}
        if mode is not None:
            condition["mode_embedding"] = encoder.controlnet_mode_embedder(torch.full((1,), mode, device=image.device))
        return condition

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        pooled_projections: Tensor,
        control_embedding: Tensor,
        guidance_millionths: Tensor | None = None,
        mode_embedding: Tensor | None = None,
    ) -> Tensor:
        layers, scalars = self.layers, [c_noise]
        if guidance_millionths is not None:  # The embedding takes 1000 · guidance.
            scalars.append(guidance_millionths.float() / 1000)
        elif layers.config.guidance_embeds:
            scalars.append(torch.full_like(c_noise, 1000 * _DEFAULT_FLUX_GUIDANCE))
        time_embedding = layers.time_text_embed(*scalars, pooled_projections)
        image = layers.x_embedder(pack_latents(x)) + control_embedding
        text = layers.context_embedder(encoder_hidden_states)
        if mode_embedding is not None:
            text = torch.cat([mode_embedding, text], dim=1)
        text_positions = torch.zeros(text.shape[1], dtype=torch.long, device=x.device)
        rows, columns = (torch.cat([text_positions, axis]) for axis in get_patch_positions(x))
        rope = to_cos_sin(get_rope_angles((rows * 0, rows, columns), layers.config.axes_dims_rope, 10000))

        blocks, residuals = (*layers.transformer_blocks, *layers.single_transformer_blocks), []
        for block, project in zip(blocks, (*layers.controlnet_blocks, *layers.controlnet_single_blocks), strict=True):
            text, image = block(image, text, time_embedding, rope)
            residuals.append(project(image).flatten(1))
        return torch.cat(residuals, dim=1)

    def split_output(self, output: Tensor, shapes: Sequence[Shape]) -> list[Tensor | None]:
        """The denoiser has more blocks than the ControlNet, so several of each kind share one residual."""
        parts, double_count = output.unflatten(1, (-1, *shapes[0])).unbind(1), self.layers.config.num_layers
        config = self._denoiser_config
        double = _assign_residuals(parts[:double_count], config.num_layers, is_cyclic=self._has_hint_block)
        return double + _assign_residuals(parts[double_count:], config.num_single_layers, is_cyclic=False)


def get_unet_residual_shapes(config: Any, state_shape: Shape) -> list[Shape]:
    """Return the shape of each skip connection of a UNet, and then that of its middle block's output."""
    widths, size = config.block_out_channels, state_shape[1:]
    shapes = [(widths[0], *size)] * (1 + config.layers_per_block)
    for previous_width, width in pairwise(widths):
        size = tuple(-(-side // 2) for side in size)
        shapes += [(previous_width, *size)] + [(width, *size)] * config.layers_per_block
    return [*shapes, shapes[-1]]


def get_flux_residual_shapes(config: Any, state_shape: Shape) -> list[Shape]:
    """Return the shape of the image tokens after each block."""
    shape = math.prod(state_shape[1:]) // 4, config.num_attention_heads * config.attention_head_dim
    return [shape for _ in range(config.num_layers + config.num_single_layers)]


def _assign_residuals(residuals: Sequence[Tensor], block_count: int, *, is_cyclic: bool) -> list[Tensor | None]:
    if not residuals:
        return [None] * block_count
    interval = math.ceil(block_count / len(residuals))
    return [residuals[index % len(residuals) if is_cyclic else index // interval] for index in range(block_count)]
