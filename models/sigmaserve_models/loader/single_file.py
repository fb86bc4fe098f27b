"""One weight file, as on Civitai and in ComfyUI: a whole model, or one of its components."""

import contextlib
import re
from functools import cached_property
from pathlib import Path

from sigmaserve_models.families.components import Config
from sigmaserve_models.loader.architectures import (
    Architecture,
    Tensors,
    find_key,
    is_vision_tower,
    recognize_denoiser,
    recognize_text_encoder,
    recognize_vae,
)
from sigmaserve_models.loader.editing_variants import recognize_variant
from sigmaserve_models.loader.lora.keys import is_lora
from sigmaserve_models.loader.tensor_files import read_tensor_file
from sigmaserve_models.utils.errors import SetupError

DENOISER_NAMES = ("unet", "transformer")
_SUFFIXES = (".safetensors", ".sft", ".gguf")
_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
# Where a whole model keeps each other component, by its name or its `model_type`. The first match is used.
_COMPONENT_PREFIXES = {
    "vae": ("vae.", "first_stage_model."),
    "text_encoder": (
        "conditioner.embedders.0.transformer.",
        "cond_stage_model.transformer.",
        "text_encoders.clip_l.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.model.",
    ),
    "text_encoder_2": ("conditioner.embedders.1.model.", "text_encoders.clip_g.transformer."),
    "t5": ("text_encoders.t5xxl.transformer.",),
    "qwen2_5_vl": ("text_encoders.qwen25_7b.transformer.",),
    "qwen3": ("text_encoders.qwen3_4b.transformer.", "text_encoders.qwen3_8b.transformer."),
    "qwen3_vl": ("text_encoders.qwen3vl_4b.transformer.", "text_encoders.qwen3vl_8b.transformer."),
    "mistral3": ("text_encoders.mistral3_24b.transformer.",),
}
_OTHER_COMPONENT_KEY = re.compile(r"(vae|first_stage_model|cond_stage_model|conditioner|text_encoders|model_ema)\.")
_LORA_KEY = re.compile(r"(^|\.)lora[._]")


def is_weight_file(source: str) -> bool:
    """Return False for a source that names a directory or a Hub id."""
    return source.lower().endswith(_SUFFIXES) and not Path(source).expanduser().is_dir()


class SingleFile:
    """The header of a file. Its tensors are lazy, and have their original keys."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise SetupError(f"the file {path} does not exist")
        self.path = path
        self.tensors, self.metadata = read_tensor_file(path)
        # Some merge tools leave these behind. They are no part of any component.
        self.stray_lora_keys = list(filter(_LORA_KEY.search, self.tensors))
        self._weights = {key: tensor for key, tensor in self.tensors.items() if not _LORA_KEY.search(key)}

    @cached_property
    def denoiser_tensors(self) -> Tensors:
        """The denoiser's tensors, without their prefix. A file that holds a denoiser alone may have no prefix."""
        unprefixed = {key: tensor for key, tensor in self._weights.items() if not _OTHER_COMPONENT_KEY.match(key)}
        return self._select_tensors(_DENOISER_PREFIXES) or unprefixed

    @cached_property
    def architecture(self) -> Architecture:
        if denoiser := recognize_denoiser(self.denoiser_tensors, has_edm_mean="edm_mean" in self.tensors):
            title = self.metadata.get("modelspec.title", "")[:200]
            return recognize_variant(denoiser, self.denoiser_tensors, self.path.name, title)
        if is_lora(self.tensors.keys()):
            return Architecture("LoRA", "most of its tensors are adapter weights", kind="lora")
        if signature := recognize_text_encoder(self.tensors, self.metadata):
            return Architecture("text encoder", f"it has the layers of {signature}", kind="text_encoder")
        if is_vision_tower(self.tensors):
            return Architecture("vision tower", "it has the keys of llama.cpp's mmproj", kind="text_encoder")
        return recognize_vae(self.tensors) or self._recognize_unsupported_model()

    def get_component_tensors(self, component: str, config: Config) -> Tensors:
        """Return the tensors that a whole model has for `component`, without their prefix, or none."""
        if component in DENOISER_NAMES:
            return self.denoiser_tensors
        prefixes = _COMPONENT_PREFIXES.get(config.get("model_type", ""), _COMPONENT_PREFIXES.get(component, ()))
        return self._select_tensors(prefixes)

    def _select_tensors(self, prefixes: tuple[str, ...]) -> Tensors:
        """Return the tensors under the first prefix that has numbered layers. Others hold only leftovers."""
        for prefix in prefixes:
            tensors = {key.removeprefix(prefix): self._weights[key] for key in self._weights if key.startswith(prefix)}
            if find_key(tensors, r".*\.\d+\..*"):
                return tensors
        return {}

    def _recognize_unsupported_model(self) -> Architecture:
        from diffusers.loaders.single_file_utils import infer_diffusers_model_type

        # diffusers reports an unknown architecture as "v1", and raises on an unknown variant of some.
        with contextlib.suppress(Exception):
            if (name := infer_diffusers_model_type(self.tensors)) != "v1":
                return Architecture(name, "diffusers recognizes its keys")
        return Architecture("unknown", f"its first key is {next(iter(self.tensors), None)}", kind="unknown")
