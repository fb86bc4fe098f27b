"""The header of a file from `sigmaserve train`, stored as JSON in the safetensors metadata.

The field names are a stored format. This module does not import torch.
"""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.spec import Prediction
from sigmaserve_models.utils.errors import SetupError

_METADATA_KEY = "sigmaserve"


class NoiseConfig(BaseModel):
    prediction: Prediction
    sigma_min: float
    sigma_max: float
    sigma_data: float
    log_sigmas: list[float] = []  # Set if the model was fine-tuned from one with discrete timesteps.
    steps_offset: int = 0

    def to_preconditioner(self) -> Preconditioner:
        return Preconditioner(**self.model_dump(exclude={"log_sigmas"}), log_sigmas=np.array(self.log_sigmas))


class Header(BaseModel):
    format: Literal[1] = 1
    unet: dict[str, Any]  # All arguments of diffusers' UNet2DModel.
    noise: NoiseConfig
    labels: list[str] = []  # If not empty, index `len(labels)` is the null class.
    clips: bool = False  # `ModelInfo.clip_sample`
    data_range: float = 1.0
    settings: dict[str, Any] = {}  # The config of the training run.
    step: int = 0

    @property
    def is_lora(self) -> bool:
        """If True, the file holds a LoRA for the model that the other fields describe."""
        return "lora_rank" in self.settings

    def to_metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: self.model_dump_json()}


def read_header(path: Path) -> Header | None:
    """Return None for any path that `sigmaserve train` did not write."""
    try:
        with safe_open(path, "np") as file:
            text = (file.metadata() or {})[_METADATA_KEY]
    except (OSError, SafetensorError, KeyError):
        return None
    try:
        return Header.model_validate_json(text)
    except ValidationError as error:
        is_newer = any(detail["loc"] == ("format",) for detail in error.errors())
        cause = f"has format {json.loads(text)['format']}; upgrade sigmaserve" if is_newer else "has a corrupt header"
        raise SetupError(f"{path} {cause}") from None
