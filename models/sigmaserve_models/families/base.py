"""Base classes of the adapters: latent models, text-to-image models, and denoiser wrappers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve_models.families.components import Components
from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo
from sigmaserve_models.model import Condition, Embeddings, Model
from sigmaserve_models.modules.step_cache import run_with_cache, supports_step_cache
from sigmaserve_models.modules.text_encoders import TextEncoder
from sigmaserve_models.modules.vae import Autoencoder

PROMPT_CACHE_SIZE = 64

# The hash and the scale of each LoRA that the text encoders run with.
LoraKey = tuple[tuple[str, float], ...]


class BaseAdapter(Model):
    """A pixel-space model that is unconditional, or conditioned on `info.labels`. Subclasses add a VAE and text."""

    def __init__(self, network: nn.Module, info: ModelInfo, fingerprint: str | None) -> None:
        self.network, self.info, self.fingerprint = network, info, fingerprint

    def encode_conditioning(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Embeddings:
        """Return `class_labels`, or no tensors for an unconditional model. The null class follows the last label."""
        if not self.info.labels:
            return Embeddings({})
        unconditional = {"class_labels": torch.tensor(len(self.info.labels))} if conditioning.do_cfg else None
        return Embeddings({"class_labels": torch.tensor(conditioning.class_label or 0)}, unconditional)


class LatentModel(BaseAdapter):
    """A model with a VAE. A subclass completes `info` by calling `set_info`."""

    has_auxiliary_networks = True

    def __init__(self, components: Components, network: nn.Module) -> None:
        info = ModelInfo("", components.weights_hash, components.preconditioner, width=0, height=0, stride=0)
        super().__init__(network, info, components.fingerprint)
        modules = components.modules
        self.components = {name: module for name, module in modules.items() if name != components.denoiser_name}
        name = "vae" if "vae" in modules else "vqvae"
        # diffusers defaults to Stable Diffusion's scaling_factor, but the original LDM checkpoints are unscaled.
        config = modules[name].config if name == "vae" else components.configs[name]
        self.vae = Autoencoder(modules[name], config.get("scaling_factor", 1))

    def set_info(self, family: str, sample_size: int, patch_size: int = 1, **fields: Any) -> None:
        """Set the sizes of `info`, and any other `fields`. `sample_size` and `patch_size` are in latents."""
        side, stride = sample_size * self.vae.stride, patch_size * self.vae.stride
        fields |= {"latent_channels": self.vae.channels, "latent_stride": self.vae.stride}
        fields["accepts_step_cache"] = supports_step_cache(self.network.get_submodule("denoiser"))
        self.info = replace(self.info, family=family, width=side, height=side, stride=stride, **fields)

    def encode_image(self, image: Tensor) -> Tensor:
        return self.vae.encode(image)

    def decode(self, x: Tensor) -> Tensor:
        return torch.stack([self.vae.decode(latent) for latent in x])

    def get_preview_decoder(self) -> Callable[[Tensor], Tensor]:
        return self.vae.preview_decoder


class TextToImageModel(LatentModel):
    """A latent model that is conditioned on prompts, with an LRU cache of their embeddings.

    `text_encoders` are those that encode the whole prompt: they set its limits and its padded length.
    """

    def __init__(self, components: Components, network: nn.Module, text_encoders: Sequence[TextEncoder]) -> None:
        super().__init__(components, network)
        self.info = replace(self.info, prompt_limits=tuple(encoder.prompt_limit for encoder in text_encoders))
        self._text_encoders = text_encoders
        self._encode_prompt_cached = lru_cache(PROMPT_CACHE_SIZE)(self._encode_prompt_with_loras)

    @abstractmethod
    def encode_prompt(self, prompt: str, length: int) -> Condition:
        """Return the tensors that depend on the prompt. Their shapes must depend on `length` alone."""

    def clear_caches(self) -> None:
        self._encode_prompt_cached.cache_clear()

    def get_prompt_options(self, conditioning: Conditioning) -> dict[str, Any]:
        """Return further keyword arguments of this family's `encode_prompt`. They are part of the cache key."""
        return {}

    def encode_negative_prompt(self, prompt: str, length: int, lora_key: LoraKey, **options: Any) -> Condition:
        return self._encode_prompt_cached(prompt, length, lora_key, **options)

    def get_shared_condition(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Condition:
        """Return the tensors that are equal in the conditional and the unconditional row."""
        return {}

    def encode_conditioning(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Embeddings:
        """The caller applies `conditioning.loras` to the text encoders. Here they only key the cache."""
        # Padding depends on this request alone. Otherwise its image would depend on the rest of the batch.
        prompts = [conditioning.prompt, conditioning.negative_prompt] if conditioning.do_cfg else [conditioning.prompt]
        syntax, options = conditioning.prompt_syntax, self.get_prompt_options(conditioning)
        length = max(encoder.get_padded_length(prompt, syntax) for encoder in self._text_encoders for prompt in prompts)
        shared = self.get_shared_condition(conditioning, image_inputs)
        key = tuple((lora.sha256, lora.scale) for lora in conditioning.loras)
        conditional = self._encode_prompt_cached(conditioning.prompt, length, key, **options) | shared
        if not conditioning.do_cfg:
            return Embeddings(conditional)
        return Embeddings(conditional, self.encode_negative_prompt(prompts[1], length, key, **options) | shared)

    def _encode_prompt_with_loras(self, prompt: str, length: int, lora_key: LoraKey, **options: Any) -> Condition:
        return self.encode_prompt(prompt, length, **options)


class DenoiserWrapper(nn.Module):
    """Adapts a denoiser to `Model.network`: a subclass defines `forward(x, c_noise, <named condition tensors>)`.

    `forward` must be traceable: it takes sizes from tensor shapes, and never reads a value on the host.
    """

    has_leading_text = False  # Whether text tokens precede those of x in the sequence that the first block returns.

    def __init__(self, denoiser: Any) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.eval()

    def __call__(self, *args: Any, tail_residual: Tensor | None = None, **condition: Any) -> Any:
        """With `tail_residual`, the result is that of `run_with_cache`."""
        run = partial(super().__call__, *args, **condition)
        return (
            run() if tail_residual is None else run_with_cache(run, self.denoiser, tail_residual, self.has_leading_text)
        )


def get_class_names(id2label: dict[str, str] | None, class_count: int) -> tuple[str, ...]:
    """Return the name of each class. A class that `id2label` omits is named by its index."""
    return tuple((id2label or {}).get(str(index), str(index)) for index in range(class_count))
