"""Qwen-Image-2.1: one stream of text, references and RGBA latents, in which no token attends to a later frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sigmaserve_models.families.base import DenoiserWrapper
from sigmaserve_models.families.components import Components
from sigmaserve_models.families.qwen_image import embed_timesteps, get_centered_origin
from sigmaserve_models.families.vision_language import VisionLanguageModel
from sigmaserve_models.info import Conditioning, ImageInputs, Pixels
from sigmaserve_models.model import Condition, Embeddings, NetworkInputs, Prefill
from sigmaserve_models.modules.block_causal import BlockCausalTransformerBlock
from sigmaserve_models.modules.patches import get_rope_angles, to_rotation
from sigmaserve_models.modules.reference_encoder import ReferenceLatentEncoder
from sigmaserve_models.modules.vision_language import IMAGE_PLACEHOLDER
from sigmaserve_models.references import ReferenceRule
from sigmaserve_models.sampling.preconditioning import Preconditioner, ShiftGrowth
from sigmaserve_models.utils.errors import SetupError

_SYSTEM_PROMPT = "Comprehend and analyze the provided prompt."
_MASKED_FRAME = 2**20
REFERENCE_RULE = ReferenceRule(32, output_size_index=-1)
# The flow times that Qwen-Image-2.1-Turbo was distilled for. A single file has no model_index.json that lists them.
_TURBO_TIMES = (1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)


class QwenImage21(VisionLanguageModel):
    has_prefill = True

    def __init__(self, components: Components) -> None:
        self._network = _Network(components.denoiser)
        super().__init__(components, self._network, _SYSTEM_PROMPT)
        self._references = ReferenceLatentEncoder(self.vae, REFERENCE_RULE)
        self._empty_cache = {  # Two masked tokens, since a compiled block would be specialized to 0 or 1.
            "cached_frames": torch.full((2,), _MASKED_FRAME),
            "kv_cache": self._network.create_kv_cache(2, "cpu"),
            "kv_width": torch.zeros(0),
        }
        preconditioner, distillation = _get_preconditioner(components), components.distillation
        steps = len(preconditioner.flow_times) or distillation.steps or (40 if distillation.method == "none" else 8)
        self.set_info(
            "qwen_image21",
            sample_size=64,
            patch_size=2,
            channels=self.vae.image_channels,
            preconditioner=preconditioner,
            guidance_mode="cfg",
            cfg_argument="true_cfg_scale",
            guidance_distilled=True,
            max_reference_images=10 * components.denoiser.config.causal_condition,
            reference_rule=REFERENCE_RULE,
            defaults={"steps": steps, "guidance": 1.0},
        )

    def encode_prompt(self, prompt: str, references: Sequence[Pixels]) -> tuple[Condition, Condition]:
        """A reference's latents replace its tokens in the text. They are one frame, as each text token is."""
        images = [REFERENCE_RULE.resize(pixels) for pixels in references]
        header = " ".join(f"<image{index + 1}>{IMAGE_PLACEHOLDER}" for index in range(len(images)))
        states, is_image = self.encoder.encode(prompt, images, header)
        # After a reference, the frame advances by its longer side in latents.
        increments, is_image_end = (~is_image).long(), is_image & ~is_image.roll(-1)
        increments[is_image_end] = torch.tensor([max(image.shape[:2]) // self.vae.stride for image in images]).long()
        frames = increments.cumsum(0) - increments
        text = {"encoder_hidden_states": states[(~is_image).to(states.device)], "text_frames": frames[~is_image]}
        return text, {"image_frame": increments.sum()} | self._empty_cache

    def encode_conditioning(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Embeddings:
        """The references precede the prompt, so the conditional and the unconditional row share their KV cache."""
        embeddings = super().encode_conditioning(conditioning, image_inputs)
        if not image_inputs.references:
            return embeddings
        text_frames, states = (embeddings.conditional[name] for name in ("text_frames", "encoder_hidden_states"))
        frames = text_frames[:-1][text_frames.diff() > 1] + 1  # Each reference leaves a gap in the text's frames.
        latents = [self._references.encode_latents(pixels).to(states.device) for pixels in image_inputs.references]
        byte_count = sum(x[0].numel() for x in latents) * self._empty_cache["kv_cache"][0].nbytes
        run = partial(self._network.prefill, list(zip(frames.tolist(), latents, strict=True)))
        return embeddings._replace(prefill=Prefill(run, byte_count))


def _get_preconditioner(components: Components) -> Preconditioner:
    preconditioner, distillation = components.preconditioner, components.distillation
    if isinstance(growth := preconditioner.shift_growth, ShiftGrowth):  # Each square of `info.stride` has 4 tokens.
        preconditioner = replace(preconditioner, shift_growth=growth._replace(per_patch=4 * growth.per_patch))
    if times := components.model_index.get("sample_sigmas"):
        if times[0] != 1 or any(time <= next_time for time, next_time in pairwise([*times, 0])):
            raise SetupError(f"sample_sigmas={times} in model_index.json must start at 1, decrease and stay above 0")
        return replace(preconditioner, flow_times=tuple(times))
    if distillation.method == "turbo" and distillation.steps in (None, len(_TURBO_TIMES)):
        return replace(preconditioner, flow_times=_TURBO_TIMES, flow_shift=1.0, shift_growth=None, flow_terminal=None)
    return preconditioner


class _Network(DenoiserWrapper):
    """Calls the layers directly, because diffusers' `forward` reads its token layout on the host.

    The sequence is the cached references, the text, then x. Frames alone define their true order. No token attends to a
    later frame and a reference has time 0, so its keys and values are those of a call with it as x: see `prefill`.
    """

    has_leading_text = True

    def __init__(self, denoiser: Any) -> None:
        for index, block in enumerate(denoiser.transformer_blocks):
            denoiser.transformer_blocks[index] = BlockCausalTransformerBlock(block)
        super().__init__(denoiser)
        self._kv_output: Tensor | None = None

    def create_kv_cache(self, token_count: int, device: torch.device | str) -> Tensor:
        """Return zeros: [tokens, layers, 2·width]."""
        blocks = self.denoiser.transformer_blocks
        shape = token_count, len(blocks), 2 * self.denoiser.inner_dim
        return torch.zeros(shape, dtype=blocks[0].attn.norm_k.weight.dtype, device=device)

    def prefill(
        self, references: Sequence[tuple[int, Tensor]], network: Callable[..., Tensor], condition: NetworkInputs
    ) -> NetworkInputs:
        """Return the KV cache of `references`, each a frame and latents. `network` is this module, optimized.

        One call for each reference needs no mask between images, and only the activations of one image.
        """
        frames = torch.cat([x.new_full((1, x[0].numel()), frame, dtype=torch.long) for frame, x in references], dim=1)
        cache, end = self.create_kv_cache(frames.shape[1], frames.device)[None], 0
        for _, x in references:
            start, end = end, end + x[0].numel()
            inputs = {"image_frame": frames[:, start], "cached_frames": frames[:, :end], "kv_cache": cache[:, :end]}
            self._kv_output = cache[0, start:end]
            try:
                output = network(x[None], x.new_zeros(1), **condition | inputs | {"kv_width": cache[:, 0, 0].clone()})
            finally:
                self._kv_output = None
            if output.shape[1] > len(x):
                cache[0, start:end].flatten(1).copy_(output[0, len(x) :].flatten(1).T)
        return {"cached_frames": frames, "kv_cache": cache}

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        text_frames: Tensor,
        text_length: Tensor,
        image_frame: Tensor,
        cached_frames: Tensor,
        kv_cache: Tensor,
        kv_width: Tensor,
    ) -> Tensor:
        """A trace cannot write to `_kv_output`. It appends the keys and values of x to the output's channels instead.

        Only the shape of `kv_width` is read: [batch, 2·width] in a prefill, and [batch, 0] in a step.
        """
        transformer, length, image_frame = self.denoiser, text_frames.shape[1], image_frame[:, None]
        is_padding = torch.arange(length, device=x.device) >= text_length[:, None]
        text_frames = torch.where(is_padding, image_frame + 1, text_frames)
        positions = _get_positions(x, text_frames, image_frame)
        rope = to_rotation(get_rope_angles(positions, transformer.config.axes_dims_rope, 10000))
        text_mask = torch.cat([cached_frames, text_frames], dim=1)[:, None] <= text_frames[:, :, None]
        image_mask = torch.cat([cached_frames + 1, positions[0]], dim=1) <= image_frame

        image = transformer.img_in(x.flatten(2).transpose(1, 2))
        hidden_states = torch.cat([transformer.txt_in(encoder_hidden_states), image], dim=1)
        text_timestep = c_noise * 0 if transformer.config.causal_condition else c_noise
        time_embeddings = embed_timesteps(transformer, [text_timestep, c_noise], x.dtype)
        modulation, kv_channels = transformer.modulation(time_embeddings), []
        for index, block in enumerate(transformer.transformer_blocks):
            cached = kv_cache[:, :, index].contiguous()  # Other strides would recompile the block.
            hidden_states, keys_values = block(hidden_states, modulation, rope, cached, text_mask, image_mask)
            if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                kv_channels.append(keys_values[:, length:, : kv_width.shape[1]])
            elif self._kv_output is not None:
                self._kv_output[:, index] = keys_values[0, length:]
        image = transformer.proj_out(transformer.norm_out(hidden_states[:, length:], time_embeddings[:, 1]))
        return torch.cat([image, *kv_channels], dim=2).transpose(1, 2).reshape(x.shape[0], -1, *x.shape[2:])


def _get_positions(x: Tensor, text_frames: Tensor, image_frame: Tensor) -> list[Tensor]:
    """Return the frames, the rows and the columns of the text and x, each [batch, tokens]."""
    index = torch.arange(x.shape[2] * x.shape[3], device=x.device) + 0 * image_frame
    rows = index // x.shape[3] + get_centered_origin(x.shape[2])
    columns = index % x.shape[3] + get_centered_origin(x.shape[3])
    return [torch.cat([text_frames, axis], dim=1) for axis in (image_frame + 0 * index, rows, columns)]
