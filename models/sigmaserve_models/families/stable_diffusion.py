"""Stable Diffusion 1, 2 and XL, with their distilled, EDM and inpainting variants."""

import re
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from sigmaserve_models.families.base import DenoiserWrapper, LoraKey, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning, ImageInputs, PromptSyntax
from sigmaserve_models.model import Condition, InitLatents, Shape, pixels_to_tensor
from sigmaserve_models.modules.controlnet import get_unet_residual_shapes
from sigmaserve_models.modules.safety_checker import SafetyChecker
from sigmaserve_models.modules.text_encoders import ClipEncoder
from sigmaserve_models.sampling.comfyui_schedules import SDXL_ALIGNED_SIGMAS
from sigmaserve_models.spec import Distillation
from sigmaserve_models.utils.errors import SetupError

_DISTILLED_DEFAULTS: dict[Distillation, dict[str, Any]] = {
    "turbo": {"steps": 4, "guidance": 1.0, "sampler": "ddim", "eta": 1.0, "schedule": "trailing"},
    "lightning": {"steps": 4, "guidance": 1.0, "sampler": "euler", "schedule": "trailing"},
    "lcm": {"steps": 4, "guidance": 1.0},
    "none": {},
}


class StableDiffusion(TextToImageModel):
    def __init__(self, components: Components) -> None:
        config = self._unet_config = components.denoiser.config
        self._is_xl = config.addition_embed_type == "text_time"
        suffixes = ("", "_2") if self._is_xl else ("",)
        self._clips = [ClipEncoder(*components.get_text_encoder(suffix)) for suffix in suffixes]
        super().__init__(components, _Network(components.denoiser), self._clips)
        # SD 2, whose OpenCLIP has another activation than SD 1's CLIP, is stored without its unused last layer.
        self._removed_layer_count = int(not self._is_xl and self._clips[0].config.hidden_act == "gelu")
        self._is_inpainting = config.in_channels == 2 * self.vae.channels + 1
        if not self._is_inpainting and config.in_channels != self.vae.channels:
            expected = f"{self.vae.channels}, or {2 * self.vae.channels + 1} for inpainting"
            raise SetupError(f"the unet has in_channels={config.in_channels}; expected {expected}")
        self._guidance_embedding_dim = config.time_cond_proj_dim
        self._zero_empty_negative = self._is_xl and components.model_index.get("force_zeros_for_empty_prompt", True)
        checker = components.modules.get("safety_checker")
        self._safety_checker = SafetyChecker(checker, components.configs["feature_extractor"]) if checker else None
        self.set_info(
            "sdxl" if self._is_xl else "stable_diffusion",
            _get_sample_size(components),
            guidance_mode="embedded" if self._guidance_embedding_dim else "cfg",
            defaults=self._get_defaults(components),
            guidance_distilled=components.distillation.method != "none",
            has_safety_checker=bool(checker),
            accepts_controlnets=True,
            supports_prompt_weights=True,
            max_clip_skip=min(clip.config.num_hidden_layers for clip in self._clips) + self._removed_layer_count,
            default_clip_skip=2 if self._is_xl else 1 + self._removed_layer_count,
            preconditioner=replace(self.info.preconditioner, aligned_sigmas=SDXL_ALIGNED_SIGMAS if self._is_xl else ()),
        )

    def get_prompt_options(self, conditioning: Conditioning) -> dict[str, Any]:
        clip_skip = max(1, conditioning.clip_skip - self._removed_layer_count)
        return {"syntax": conditioning.prompt_syntax, "clip_skip": clip_skip}

    def encode_prompt(
        self, prompt: str, length: int, syntax: PromptSyntax = "literal", clip_skip: int = 1
    ) -> Condition:
        outputs = [clip.encode(prompt, length, syntax, clip_skip) for clip in self._clips]
        if not self._is_xl:
            return {"encoder_hidden_states": outputs[0].last_hidden_state}
        hidden_states = torch.cat([output.penultimate_hidden_state for output in outputs], dim=-1)
        return {"encoder_hidden_states": hidden_states, "text_embeds": outputs[1].pooled}

    def encode_negative_prompt(self, prompt: str, length: int, lora_key: LoraKey, **options: Any) -> Condition:
        condition = super().encode_negative_prompt(prompt, length, lora_key, **options)
        if self._zero_empty_negative and not prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    def get_shared_condition(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Condition:
        condition = {}
        if self._is_xl:  # The original size, the crop offset and the target size, as integers so that they stay exact.
            size = image_inputs.height, image_inputs.width
            condition["time_ids"] = torch.tensor([*size, 0, 0, *size])
        if self._guidance_embedding_dim:
            scale = torch.tensor([1000 * (conditioning.guidance - 1)])
            condition["timestep_cond"] = get_timestep_embedding(scale, self._guidance_embedding_dim)[0]
        if self._is_inpainting:
            condition |= self._encode_masked_image(image_inputs)
        return condition

    def prepare_init_latents(self, image_inputs: ImageInputs) -> InitLatents | None:
        latents = super().prepare_init_latents(image_inputs)
        # An inpainting UNet preserves the unmasked region itself, so the sampler needs no mask.
        return InitLatents(latents.x0) if latents and self._is_inpainting else latents

    def get_residual_shapes(self, state_shape: Shape) -> list[Shape]:
        return get_unet_residual_shapes(self._unet_config, state_shape)

    def check_safety(self, images: Tensor) -> Tensor:
        return self._safety_checker.flag_images(images) if self._safety_checker else super().check_safety(images)

    def _get_defaults(self, components: Components) -> dict[str, Any]:
        is_playground = components.preconditioner.prediction == "edm"
        xl_defaults = {"steps": 25, "guidance": 3.0 if is_playground else 5.0}
        defaults = xl_defaults if self._is_xl else {"steps": 20, "guidance": 7.5}
        defaults |= _DISTILLED_DEFAULTS[components.distillation.method]
        if components.distillation.steps is not None:
            defaults["steps"] = components.distillation.steps
        if self._guidance_embedding_dim:
            defaults["guidance"] = 8.0
        return defaults

    def _encode_masked_image(self, image_inputs: ImageInputs) -> Condition:
        """Return the extra input channels of an inpainting UNet. Without a mask, the whole image is masked."""
        size = image_inputs.height, image_inputs.width
        mask, masked_image = torch.ones(1, *size), torch.zeros(3, *size)
        if image_inputs.image is not None and image_inputs.mask is not None:
            mask = (pixels_to_tensor(image_inputs.mask[..., None]) > 0).float()
            masked_image = (pixels_to_tensor(image_inputs.image) * 2 - 1) * (1 - mask)
        latent_mask = nn.functional.max_pool2d(mask, self.vae.stride)
        return {"mask": latent_mask, "masked_image_latents": self.encode_image(masked_image).cpu()}


class _Network(DenoiserWrapper):
    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        text_embeds: Tensor | None = None,
        time_ids: Tensor | None = None,
        timestep_cond: Tensor | None = None,
        mask: Tensor | None = None,
        masked_image_latents: Tensor | None = None,
        **residuals: Tensor,
    ) -> Tensor:
        if mask is not None and masked_image_latents is not None:
            x = torch.cat([x, mask, masked_image_latents], dim=1)
        added = None if time_ids is None else {"text_embeds": text_embeds, "time_ids": time_ids.float()}
        ordered = list(residuals.values())  # One for each skip connection, then one for the middle block.
        output: Tensor = self.denoiser(
            x,
            c_noise,
            encoder_hidden_states,
            timestep_cond=timestep_cond,
            added_cond_kwargs=added,
            down_block_additional_residuals=ordered[:-1] or None,
            mid_block_additional_residual=ordered[-1] if ordered else None,
            return_dict=False,
        )[0]
        return output


def _get_sample_size(components: Components) -> int:
    """Return the native side in latents."""
    sample_size: int = components.denoiser.config.sample_size
    # Checkpoints converted before diffusers 0.9 declare 32 by mistake. diffusers applies the same correction.
    if re.match(r"0\.[0-8]\.", components.configs["unet"].get("_diffusers_version", "")):
        sample_size = max(sample_size, 64)
    # The official Turbo models are 512×512, but their single files use the configs of larger models.
    is_official_turbo = components.distillation.method == "turbo" and components.distillation.is_official
    return min(sample_size, 64) if is_official_turbo else sample_size
