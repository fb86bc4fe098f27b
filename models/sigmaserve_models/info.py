"""Descriptions of a model and of its inputs. They cross process boundaries, so this module does not import torch."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmaserve_models.references import ReferenceRule
from sigmaserve_models.sampling.preconditioning import Preconditioner

Pixels = NDArray[np.uint8]  # [height, width, channels]
Noise = NDArray[np.float32]  # [channels, height, width] of the sampler state, with unit variance.
PromptSyntax = Literal["weighted", "a1111", "literal"]


class LoraReference(NamedTuple):
    """One LoRA of a request."""

    name: str
    sha256: str
    path: str  # An immutable snapshot of the file, which exists until the request ends.
    scale: float


class ControlInput(NamedTuple):
    """One ControlNet of a request."""

    name: str
    sha256: str
    # An immutable snapshot, which exists until the request ends: a safetensors file, or a directory with config.json
    # and the safetensors shards of one variant.
    path: str
    image: Pixels  # The control map in RGB, at the output size.
    scale: float = 1.0
    start: float = 0.0  # `start` and `end` are fractions of the network evaluations.
    end: float = 1.0
    mode: int | None = None  # The index of the control type, which only a Union ControlNet takes.

    def get_step_scale(self, step_index: int, step_count: int) -> float:
        """Return `scale` if the whole step is within [start, end], as diffusers does, and otherwise 0."""
        return self.scale if self.start <= step_index / step_count and (step_index + 1) / step_count <= self.end else 0


@dataclass(frozen=True)
class Conditioning:
    """The prompts, class label, guidance and LoRAs of one image. Only the first two differ within a request."""

    prompt: str = ""
    negative_prompt: str = ""
    class_label: int | None = None
    guidance: float = 1.0
    do_cfg: bool = False  # Classifier-free guidance (CFG) adds an unconditional row to the batch.
    loras: tuple[LoraReference, ...] = ()
    prompt_syntax: PromptSyntax = "literal"  # Of both prompts, whose LoRA tags have been removed.
    clip_skip: int = 1  # As A1111 counts: 1 is the last layer.
    guidance_rescale: float = 0.0  # 0 unless `do_cfg`.
    guidance_interval: tuple[float, float] | None = None  # CFG applies only at these sigmas, ends included.
    step_cache: float = 0.0  # The threshold of first-block caching. 0 is off.


@dataclass(frozen=True)
class ImageInputs:
    """The output size and, for img2img and inpainting, the source image and mask at that size."""

    width: int
    height: int
    image: Pixels | None = None
    mask: NDArray[np.uint8] | None = None  # [height, width]. 255 is repainted and 0 is kept.
    controls: tuple[ControlInput, ...] = ()
    references: tuple[Pixels, ...] = ()  # At their original sizes: the family resizes them.


class PromptLimit(NamedTuple):
    """The maximum prompt length of one text encoder."""

    max_tokens: int
    tokenizer_json: str  # Serialized by `tokenizers`, so that the API process counts tokens without torch.
    chunk_size: int = 75  # Of a CLIP encoder. It affects the token count only if a prompt has weights or BREAK.


@dataclass(frozen=True)
class ModelInfo:
    """What the API process needs to validate a request and to build its sampler table."""

    family: str
    weights_hash: str
    preconditioner: Preconditioner
    width: int  # The native resolution.
    height: int
    stride: int
    # If True, a side may be any multiple of `stride` up to twice the native side, and at most `max_side`.
    resizable: bool = True
    max_side: int = 2**16
    channels: int = 3  # Of the decoded image.
    latent_channels: int = 0  # 0 for a pixel-space model.
    latent_stride: int = 1  # The VAE's downsampling factor.
    labels: tuple[str, ...] = ()  # Class names by index: "0", "1", ... if the checkpoint has no names.
    prompt_limits: tuple[PromptLimit, ...] = field(default=(), repr=False)  # One for each text encoder.
    # "cfg" evaluates a second, unconditional row. "embedded" passes the scale to the network as an input.
    guidance_mode: Literal["none", "cfg", "embedded"] = "none"
    neutral_guidance: float = 1.0  # The scale at which guidance has no effect.
    # The argument that sets CFG in the model's diffusers pipeline.
    cfg_argument: Literal["guidance_scale", "true_cfg_scale"] = "guidance_scale"
    guidance_distilled: bool = False  # Trained to run without CFG, which its publisher's examples write as scale 0.
    data_range: float = 1.0  # Clipping clamps the denoised sample to ±data_range.
    clip_sample: bool = False  # Whether the checkpoint's scheduler config enables clipping.
    # Default request fields. A sampler and a schedule among them define `auto` for this model.
    defaults: dict[str, Any] = field(default_factory=dict)
    # If True, no plan replaces the default sampler: the model is distilled, or the operator chose the sampler.
    has_fixed_sampler: bool = False
    has_safety_checker: bool = False
    supports_prompt_weights: bool = False  # If False, every `Conditioning` has the syntax "literal".
    max_clip_skip: int = 0  # 0 if the model does not take `clip_skip`.
    default_clip_skip: int = 1  # The layer that the model reads by default. A lower `clip_skip` has the same effect.
    accepts_image: bool = True  # False if it cannot encode a source image.
    accepts_controlnets: bool = False
    accepts_step_cache: bool = False
    max_reference_images: int = 0
    reference_rule: ReferenceRule | None = None  # Set if `max_reference_images` is not 0.

    @property
    def is_latent(self) -> bool:
        return bool(self.latent_channels)

    @property
    def accepted_inputs(self) -> frozenset[str]:
        """The request fields that this model can be conditioned on."""
        is_accepted = {
            "image": self.accepts_image,
            "mask": self.accepts_image,
            "prompt": self.prompt_limits,
            "negative_prompt": self.prompt_limits and self.guidance_mode == "cfg",
            "class_label": self.labels,
            "guidance": self.guidance_mode != "none",
            "guidance_scale": self.guidance_mode != "none" and self.cfg_argument == "guidance_scale",
            "true_cfg_scale": self.guidance_mode == "cfg",
            "guidance_rescale": self.guidance_mode == "cfg",
            "guidance_interval": self.guidance_mode == "cfg",
            "step_cache": self.accepts_step_cache,
            "clip_skip": self.max_clip_skip,
            "reference_images": self.max_reference_images,
            "controlnets": self.accepts_controlnets,
        }
        return frozenset(filter(is_accepted.get, is_accepted))

    @property
    def max_size(self) -> tuple[int, int]:
        factor = 2 if self.resizable else 1
        return min(factor * self.width, self.max_side), min(factor * self.height, self.max_side)

    def get_state_shape(self, width: int, height: int) -> tuple[int, ...]:
        """Return [channels, height, width] of the sampler state x for an image of this size in pixels."""
        return self.latent_channels or self.channels, height // self.latent_stride, width // self.latent_stride

    def get_preconditioner(self, width: int, height: int, steps: int = 1) -> Preconditioner:
        """With dynamic shifting, `flow_shift` depends on the patch count and, in FLUX.2, on `steps`."""
        growth = self.preconditioner.shift_growth
        if growth is None:
            return self.preconditioner
        log_shift = growth.get_log_shift((width // self.stride) * (height // self.stride), steps)
        return replace(self.preconditioner, flow_shift=math.exp(log_shift))

    def describe(self) -> str:
        classes = f", {len(self.labels)} classes" if self.labels else ""
        prompts = " from prompts" if self.prompt_limits else ", no prompts"
        return f"{self.width}×{self.height} images{classes}{prompts}"
