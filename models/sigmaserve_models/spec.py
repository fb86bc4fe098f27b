"""Which model to load, and the operator's overrides of what its files declare."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

# `edm_v` is `edm` with c_out negated, which diffusers' EDM schedulers call "v_prediction".
Prediction = Literal["epsilon", "v", "x0", "edm", "edm_v", "flow"]

# The few-step distillation method of a checkpoint.
Distillation = Literal["none", "turbo", "lightning", "lcm"]

Quantization = Literal["none", "fp8", "int8"]


@dataclass(frozen=True)
class Lora:
    """A LoRA file that is merged into the weights at load."""

    file: str
    scale: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Lora":
        """Parse FILE or FILE:SCALE."""
        file, _, scale = text.rpartition(":")
        try:
            return cls(file, float(scale)) if file else cls(text)
        except ValueError:
            return cls(text)


@dataclass(frozen=True)
class ModelSpec:
    """A model's source and overrides. The fields are the keys of a table in the settings file."""

    source: str  # A Hugging Face id, a diffusers directory or a single safetensors or GGUF file.
    parts: str | None = None  # The id or directory with the configs and components that a single file lacks.
    loras: tuple[Lora, ...] = ()
    prediction: Prediction | None = None
    zero_terminal_snr: bool | None = None
    distillation: Distillation | None = None
    safety_checker: bool = True
    # Default request fields. `width` and `height` also set the size that is warmed up.
    defaults: dict[str, Any] = field(default_factory=dict)
    vae: str | None = None  # A file, a directory or an id that replaces the source's VAE.
    text_encoders: tuple[str, ...] = ()  # Files that replace the source's text encoders, in any order.
    quantization: Quantization = "none"  # Applied to the denoiser at load.
    warmup_sizes: tuple[tuple[int, int], ...] = ()  # Each width and height that is prepared beside the native one.

    def __post_init__(self) -> None:
        """Accept `loras` as the settings file does: FILE or FILE:SCALE, alone or in a list."""
        items = [self.loras] if isinstance(self.loras, str | PathLike | Lora) else self.loras or ()
        loras = tuple(item if isinstance(item, Lora) else Lora.parse(str(item)) for item in items)
        object.__setattr__(self, "loras", loras)
