"""`Components`: what the loader passes to a family."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.spec import Distillation
from sigmaserve_models.utils.errors import SetupError

Config = dict[str, Any]


class DistillationInfo(NamedTuple):
    """How a checkpoint was distilled for few-step sampling."""

    method: Distillation = "none"
    steps: int | None = None  # The step count in the checkpoint's name, if it has one.
    is_official: bool = False  # Whether the name is that of a release by the method's authors.


@dataclass(frozen=True)
class Components:
    """A loaded checkpoint. Keys are diffusers' component names, such as "unet", "vae" and "tokenizer_2"."""

    denoiser_name: str
    configs: dict[str, Config]  # As the files have them. A module's own `config` adds the library's defaults.
    preconditioner: Preconditioner
    modules: dict[str, Any] = field(default_factory=dict)  # In eval mode, on their devices, with LoRAs merged.
    weights_hash: str = ""
    fingerprint: str = ""
    tokenizers: dict[str, Any] = field(default_factory=dict)
    image_processor: Any = None  # For a text encoder that reads images.
    model_index: Config = field(default_factory=dict)
    distillation: DistillationInfo = field(default_factory=DistillationInfo)
    clip_sample: bool = False
    data_range: float = 1.0

    @property
    def denoiser(self) -> Any:
        return self.modules[self.denoiser_name]

    def get_text_encoder(self, suffix: str = "") -> tuple[Any, Any]:
        """Return the tokenizer and the module of `text_encoder{suffix}`."""
        if f"text_encoder{suffix}" not in self.modules:
            raise SetupError(f"model_index.json declares no text_encoder{suffix}, which the denoiser requires")
        return self.tokenizers[f"tokenizer{suffix}"], self.modules[f"text_encoder{suffix}"]
