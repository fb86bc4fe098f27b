"""PEFT's adapter config, which holds the alphas that its tensors lack. This module does not import torch."""

import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, PositiveInt, ValidationError, field_validator
from pydantic_core import SchemaError, SchemaValidator, core_schema

from sigmaserve_models.loader.lora.keys import DENOISER

_METADATA_KEY = "lora_adapter_metadata"
_LITERAL_PATTERN = re.compile(r"\^?(\w|\\?\.)+")
# Every layer is compared with every pattern.
_MAX_PATTERNS, _MAX_REGULAR_EXPRESSIONS = 4096, 64


class PeftConfig(BaseModel):
    """The fields that determine a layer's scale, with PEFT's defaults."""

    r: PositiveInt = 8
    alpha: FiniteFloat = Field(8, validation_alias=AliasChoices("lora_alpha", "alpha"))  # LoHa and LoKr have `alpha`.
    rank_pattern: dict[str, PositiveInt] | None = Field(None, max_length=_MAX_PATTERNS)
    alpha_pattern: dict[str, FiniteFloat] | None = Field(None, max_length=_MAX_PATTERNS)
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, float] | None) -> dict[str, float] | None:
        expressions = [pattern for pattern in patterns or () if not _LITERAL_PATTERN.fullmatch(pattern)]
        if len(expressions) > _MAX_REGULAR_EXPRESSIONS:
            raise ValueError(f"has {len(expressions)} regular expressions, and the limit is {_MAX_REGULAR_EXPRESSIONS}")
        for pattern in expressions:
            try:
                _compile_pattern(pattern)
            except SchemaError:
                raise ValueError(f"{pattern!r} is not a regular expression, or needs backtracking") from None
        return patterns

    @field_validator("init_lora_weights")
    @classmethod
    def _check_initialization(cls, method: bool | str) -> bool | str:
        if str(method).startswith(("pissa", "olora", "corda", "loftq")):
            raise ValueError(f"{method!r} trains against modified base weights; convert it to a plain LoRA in PEFT")
        return method

    def get_scale(self, layer: str, rank: int | None) -> float:
        """Return alpha / rank for `layer`. The tensors of a full-matrix LoKr have no rank, so the config gives it."""
        rank = rank or int(_find_value(self.rank_pattern, layer, self.r))
        return _find_value(self.alpha_pattern, layer, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def find_config_file(path: Path) -> Path | None:
    """Return the adapter_config.json that PEFT's `save_pretrained` wrote beside the LoRA at `path`, if any."""
    config_path = path.with_name("adapter_config.json")
    return config_path if path.stem == "adapter_model" and config_path.is_file() else None


def read_configs(path: Path, metadata: Mapping[str, str]) -> dict[str, PeftConfig]:
    """Return the config of each component that has one. The key "" is for all. An invalid one raises ValueError."""
    config_path = find_config_file(path)
    text = metadata.get(_METADATA_KEY) or (config_path.read_bytes() if config_path else "{}")
    if not isinstance(fields := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    # A diffusers pipeline prefixes each field with its component.
    components: dict[str, dict[str, object]] = {}
    for key, value in fields.items():
        component, _, name = key.rpartition(".")
        components.setdefault(DENOISER if component in ("unet", "transformer") else component, {})[name] = value
    try:
        return {component: PeftConfig.model_validate(values) for component, values in components.items()}
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"{detail['loc'][0]}: {detail['msg'].removeprefix('Value error, ')}") from None


def _find_value(patterns: Mapping[str, float] | None, layer: str, default: float) -> float:
    return next((value for pattern, value in (patterns or {}).items() if _match_pattern(pattern, layer)), default)


def _match_pattern(pattern: str, layer: str) -> bool:
    """Match whole trailing parts of `layer`, as PEFT does. A file can have a literal pattern for every layer."""
    if _LITERAL_PATTERN.fullmatch(pattern):
        name = pattern.replace("\\", "")
        return name.removeprefix("^") == layer or layer.endswith(f".{name}")
    return _compile_pattern(pattern).isinstance_python(layer)


@functools.lru_cache(2 * _MAX_REGULAR_EXPRESSIONS)
def _compile_pattern(pattern: str) -> SchemaValidator:
    """pydantic's engine matches in linear time. With `re`, a pattern from a file could take exponential time."""
    return SchemaValidator(core_schema.str_schema(pattern=rf"(^|\.)({pattern})$"))
