"""The configuration of a training run. `sigmaserve --help` imports this module, so it imports no numpy or torch."""

import math
from dataclasses import dataclass
from typing import Literal

from sigmaserve_models.utils.errors import SetupError, format_option

NoiseName = Literal["lognormal", "cosine", "karras", "loguniform"]
TrainedPrediction = Literal["edm", "epsilon", "v", "x0"]
Weighting = Literal["karras", "x0", "epsilon", "min_snr"]

# The `noise` distribution that each parameter belongs to.
_DISTRIBUTION_OF_PARAMETER = {"log_mean": "lognormal", "log_std": "lognormal", "shift": "cosine", "rho": "karras"}


@dataclass(frozen=True)
class TrainingConfig:
    """A field that is None is derived from the images, the device or the model in `init`.

    Checkpoints of format 1 store these field names, and a run resumes only if they match.
    """

    steps: int = 5000
    batch_size: int | None = None  # Per process.
    learning_rate: float | None = None
    noise: NoiseName = "lognormal"
    log_mean: float | None = None
    log_std: float | None = None
    shift: float | None = None
    rho: float | None = None
    sigma_min: float | None = None
    sigma_max: float | None = None
    sigma_data: float | None = None
    prediction: TrainedPrediction | None = None
    weighting: Weighting = "karras"
    size: tuple[int, int] | None = None
    network_width: int | None = None
    classes: bool = False
    flip: bool = False
    init: str | None = None
    seed: int = 0
    lora_rank: int | None = None  # Stored only if it is set.

    def __post_init__(self) -> None:
        if self.lora_rank and not self.init:
            raise SetupError("--lora-rank needs --init, the model that the LoRA adapts")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise SetupError(f"{format_option(name)} must be finite; got {value}")
            if isinstance(value, float) and value <= 0 and name != "log_mean":
                raise SetupError(f"{format_option(name)} must be positive; got {value:g}")
        for name in self.noise_parameters:
            if _DISTRIBUTION_OF_PARAMETER[name] != self.noise:
                raise SetupError(f"{format_option(name)} is not a parameter of --noise {self.noise}")

    @property
    def noise_parameters(self) -> dict[str, float]:
        """The parameters of the sigma distribution that are set."""
        return {name: value for name in _DISTRIBUTION_OF_PARAMETER if (value := getattr(self, name)) is not None}
