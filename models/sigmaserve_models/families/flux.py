"""FLUX.1 dev, schnell and Kontext."""

from dataclasses import replace

import torch
from torch import Tensor

from sigmaserve_models.families.base import DenoiserWrapper, TextToImageModel
from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.model import Condition, Shape
from sigmaserve_models.modules.controlnet import get_flux_residual_shapes
from sigmaserve_models.modules.patches import (
    get_patch_positions,
    get_rope_angles,
    join_positions,
    pack_latents,
    to_cos_sin,
    unpack_latents,
)
from sigmaserve_models.modules.reference_encoder import ReferenceEncoder
from sigmaserve_models.modules.text_encoders import ClipEncoder, T5Encoder
from sigmaserve_models.references import NearestSizeRule

# The sizes that Kontext was trained on. Each side pairs with the one at the mirrored index.
_KONTEXT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
KONTEXT_RULE = NearestSizeRule(16, min_side=16, sizes=tuple(zip(_KONTEXT_SIDES, _KONTEXT_SIDES[::-1], strict=True)))


class Flux(TextToImageModel):
    def __init__(self, components: Components) -> None:
        self._transformer_config = components.denoiser.config
        self._is_dev = components.denoiser.config.guidance_embeds
        self._clip = ClipEncoder(*components.get_text_encoder())
        self._t5 = T5Encoder(*components.get_text_encoder("_2"), sequence_length=512 if self._is_dev else 256)
        super().__init__(components, _Network(components.denoiser), [self._t5])
        distillation = components.distillation
        # Distilling dev, as FLUX.1-Turbo and Hyper-FLUX do, keeps its embedded guidance.
        dev_steps = distillation.steps or (28 if distillation.method == "none" else 8)
        self.set_info(
            "flux",
            sample_size=128,
            patch_size=2,
            guidance_mode="embedded" if self._is_dev else "none",
            guidance_distilled=not self._is_dev,
            accepts_controlnets=True,
            defaults={"steps": dev_steps, "guidance": 3.5} if self._is_dev else {"steps": distillation.steps or 4},
        )

    def encode_prompt(self, prompt: str, length: int) -> Condition:
        """T5 encodes the whole prompt. CLIP contributes only the pooled embedding of its first chunk."""
        pooled = self._clip.encode(prompt, chunk_count=1).pooled
        return {"encoder_hidden_states": self._t5.encode(prompt), "pooled_projections": pooled}

    def get_residual_shapes(self, state_shape: Shape) -> list[Shape]:
        return get_flux_residual_shapes(self._transformer_config, state_shape)

    def get_shared_condition(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Condition:
        # An integer, because `CastNetwork` would round a float to half precision.
        return {"guidance_millionths": torch.tensor(round(conditioning.guidance * 1e6))} if self._is_dev else {}


class FluxKontext(Flux):
    """FLUX.1 dev's architecture, with the tokens of one reference image as frame 1."""

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self._references = ReferenceEncoder(self.vae, KONTEXT_RULE, get_origin=lambda *_: (1, 0, 0))
        self.info = replace(
            self.info,
            family="flux_kontext",
            accepts_controlnets=False,
            max_reference_images=1,
            reference_rule=KONTEXT_RULE,
            defaults=self.info.defaults | {"guidance": 2.5},
        )

    def get_shared_condition(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Condition:
        references = self._references.encode(image_inputs.references)
        return super().get_shared_condition(conditioning, image_inputs) | references


class _Network(DenoiserWrapper):
    """Calls the layers directly, because diffusers' `forward` rounds the timestep to half precision."""

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        encoder_hidden_states: Tensor,
        pooled_projections: Tensor,
        guidance_millionths: Tensor | None = None,
        reference_tokens: Tensor | None = None,
        reference_positions: Tensor | None = None,
        **residuals: Tensor,
    ) -> Tensor:
        transformer = self.denoiser
        if guidance_millionths is None:
            time_embedding = transformer.time_text_embed(c_noise, pooled_projections)
        else:  # The embedding takes 1000 · guidance.
            guidance = guidance_millionths.float() / 1000
            time_embedding = transformer.time_text_embed(c_noise, guidance, pooled_projections)
        text_positions = torch.zeros(encoder_hidden_states.shape[1], dtype=torch.long, device=x.device)
        rows, columns = (torch.cat([text_positions, axis]) for axis in get_patch_positions(x))
        positions: tuple[Tensor, ...] = rows * 0, rows, columns
        tokens = patches = pack_latents(x)
        if reference_tokens is not None and reference_positions is not None:
            tokens = torch.cat([patches, reference_tokens], dim=1)
            positions = join_positions(positions, reference_positions)
        rope = to_cos_sin(get_rope_angles(positions, transformer.config.axes_dims_rope, 10000))

        image, text = transformer.x_embedder(tokens), transformer.context_embedder(encoder_hidden_states)
        for index, block in enumerate((*transformer.transformer_blocks, *transformer.single_transformer_blocks)):
            text, image = block(image, text, time_embedding, rope)
            if residuals:
                image = image + residuals[f"residual_{index}"]
        image = transformer.norm_out(image[:, : patches.shape[1]], time_embedding)
        return unpack_latents(transformer.proj_out(image), x.shape)
