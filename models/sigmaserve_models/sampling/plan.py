"""Plans: sampler tables calibrated for one model, and their JSON files. This module does not import torch."""

import hashlib
import logging
from base64 import urlsafe_b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, model_validator

from sigmaserve_models.info import ImageInputs, ModelInfo
from sigmaserve_models.sampling.samplers import SamplerTable
from sigmaserve_models.utils.files import atomic_write

log = logging.getLogger(__name__)

BUNDLED_PLAN_DIRECTORY = Path(__file__).with_name("plans")


class Quality(NamedTuple):
    """Image quality relative to the converged ODE solution for the same noise. The API returns these fields."""

    error: float  # The RMSE in 8-bit values, averaged over images.
    detail: float  # The total variation, divided by that of the converged images.

    @classmethod
    def measure(cls, images: np.ndarray, converged: np.ndarray) -> Self:
        """Compare two uint8 arrays of shape [batch, height, width, channels]."""
        images, converged = images.astype(float), converged.astype(float)
        error = np.sqrt(((images - converged) ** 2).mean(axis=(1, 2, 3))).mean()
        return cls(float(error), _compute_total_variation(images) / _compute_total_variation(converged))

    def outperforms(self, baseline: Self) -> bool:
        """Return whether the error is lower with no loss of detail. The error alone would reward blur."""
        return self.error < baseline.error and abs(self.detail - 1) <= max(0.1, abs(baseline.detail - 1))

    @property
    def meets_quality_threshold(self) -> bool:
        """Whether this outperforms, with a margin, 50-step DDIM on the default model, whose error is 6.4."""
        return self.error <= 6.0 and 0.9 <= self.detail <= 1.1


def _compute_total_variation(images: np.ndarray) -> float:
    return float(np.abs(np.diff(images, axis=1)).mean() + np.abs(np.diff(images, axis=2)).mean())


class Plan(BaseModel):
    """A calibrated table and the conditions under which it is valid.

    The keys (the aliases, where a field has one) and their order are the file format, and `id` hashes them. Format 2
    adds `size_range` and the table's corrections, each of which is written only if it is set.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        val_json_bytes="base64",
    )

    format: Literal[1, 2] = 1
    model: str  # The served name at calibration. It distinguishes a stale plan from another model's plan.
    weights_hash: str
    # The same weights can be served with another prediction type or σ range.
    parameterization: Annotated[str, Field(alias="noise")]
    size: tuple[int, int]  # Width and height.
    # The smallest and the largest size, if the plan also beat the baseline at the corners of that range.
    size_range: tuple[tuple[int, int], tuple[int, int]] | None = Field(None, exclude_if=lambda value: value is None)
    guidance: tuple[float, float]  # The minimum and maximum scale in the training set.
    quality: Quality  # On held-out seeds.
    baseline_quality: Annotated[Quality, Field(alias="stock_quality")]  # Of the best uncalibrated sampler.
    table: SamplerTable

    @field_serializer("table", when_used="json")
    def _serialize_table(self, table: SamplerTable) -> tuple[Any, ...]:
        corrections = [urlsafe_b64encode(correction).decode() for correction in table.corrections]
        return (*table[:-1], corrections) if corrections else table[:-1]

    @property
    def steps(self) -> int:
        return len(self.table.steps)

    @property
    def id(self) -> str:
        """The step count and a hash of every field that determines the output."""
        serialized = self.model_dump_json(exclude={"format", "model", "quality", "baseline_quality"})
        return f"{self.steps}-{hashlib.sha256(serialized.encode()).hexdigest()[:12]}"

    @property
    def outperforms_baseline(self) -> bool:
        return self.quality.outperforms(self.baseline_quality)

    def is_applicable(self, image_inputs: ImageInputs, guidance: float) -> bool:
        """Return whether a request has no source image, and has a calibrated size and guidance scale."""
        (min_width, min_height), (max_width, max_height) = self.size_range or (self.size, self.size)
        has_size = min_width <= image_inputs.width <= max_width and min_height <= image_inputs.height <= max_height
        return has_size and image_inputs.image is None and self.guidance[0] <= guidance <= self.guidance[1]

    def describe_sizes(self) -> str:
        return " to ".join(f"{width}×{height}" for width, height in self.size_range or [self.size])

    @staticmethod
    def load(path: Path) -> "Plan":
        return _PlanFile.model_validate_json(path.read_bytes()).plan

    def save(self, directory: Path) -> Path:
        """Write the plan and return its path. The name includes the id, so a plan in use is never overwritten."""
        path = directory / f"{self.weights_hash[:12]}-{self.id}.json"
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(_PlanFile(id=self.id, plan=self).model_dump_json() + "\n")
        return path


class _PlanFile(BaseModel):
    id: str
    plan: Plan

    @model_validator(mode="after")
    def _check_id(self) -> Self:
        if self.id != self.plan.id:
            raise ValueError(f"stored id {self.id} does not match computed id {self.plan.id}")
        return self


def describe_parameterization(info: ModelInfo) -> str:
    """Return the prediction type, σ range and sigma_data in the form that plan files store."""
    preconditioner = info.preconditioner
    prediction = "consistency" if preconditioner.consistency else preconditioner.prediction
    return f"{prediction} {preconditioner.sigma_min:.4g} {preconditioner.sigma_max:.4g} {preconditioner.sigma_data:g}"


def find_plans(directories: Iterable[Path], models: dict[str, ModelInfo]) -> dict[str, tuple[Plan, ...]]:
    """Return each model's plans by ascending error. Invalid and stale files are skipped with a warning."""
    plans_by_model: dict[str, list[Plan]] = {name: [] for name in models}
    for path in (path for directory in directories for path in sorted(directory.glob("*.json"))):
        try:
            plan = Plan.load(path)
        except (OSError, ValidationError):
            log.warning("Skipping %s: it is unreadable, corrupt or not a plan of format 1 or 2", path)
            continue
        for name, info in models.items():
            if (plan.weights_hash, plan.parameterization) == (info.weights_hash, describe_parameterization(info)):
                plans_by_model[name].append(plan)
            elif plan.model == name:
                log.warning("Skipping %s: it was calibrated for other weights or settings of model %s", path, name)
    return {name: tuple(sorted(plans, key=lambda plan: plan.quality.error)) for name, plans in plans_by_model.items()}
