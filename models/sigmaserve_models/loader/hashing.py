"""A model's two identifiers: the weights hash, which stored files record, and the fingerprint, a cache key."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import diffusers
import torch

from sigmaserve_models.families.components import Config
from sigmaserve_models.spec import Lora
from sigmaserve_models.utils.file_hashes import hash_files

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# All code that builds the network, or that sets its weights, its inputs or its dtype.
_NETWORK_CODE_PATTERNS = ("families/**/*.py", "loader/**/*.py", "modules/**/*.py", "model.py")


def compute_weights_hash(paths: Iterable[Path], loras: Iterable[Lora] = (), modifiers: Iterable[str] = ()) -> str:
    """Hash the weight files, then chain in each LoRA. Plans and manifests store the result, so it must not change.

    `modifiers` name whatever else changes the weights, such as quantization at load.
    """
    weights_hash = hash_files(paths)
    for link in (*(f"{hash_files([Path(lora.file).expanduser()])} {lora.scale}" for lora in loras), *modifiers):
        weights_hash = hashlib.sha256(f"{weights_hash} {link}".encode()).hexdigest()
    return weights_hash


def compute_fingerprint(weights_hash: str, denoiser_config: Config, dtype: torch.dtype) -> str:
    """Return `Model.fingerprint`, which covers everything that determines the function that the network computes."""
    code_paths = sorted(path for pattern in _NETWORK_CODE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
    return json.dumps([weights_hash, denoiser_config, str(dtype), diffusers.__version__, hash_files(code_paths)])
