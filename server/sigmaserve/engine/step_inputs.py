"""`step_inputs`: the matrix with each batch row's slot and coefficients, which is the only input of a step."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmaserve.protocol import EngineRequest
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.sampling.samplers import SamplerStep, SamplerTable
from sigmaserve_models.sampling.step import Coefficients, build_coefficient_matrix

# Padding rows and unconditional rows write their results here. No sample occupies it.
SCRATCH_SLOT = 0


class RowMetadata(NamedTuple):
    """Maps one batch row to the buffers. All zeros is a padding row."""

    source_slot: int
    target_slot: int
    condition_index: int  # 2·slot for the conditional embeddings, 2·slot + 1 for the unconditional ones.
    unconditional_row: int  # Without CFG, the row's own index.
    guidance: float
    clip_range: float  # The denoised sample is clamped to ±clip_range.
    guidance_rescale: float = 0.0


# The columns of `step_inputs`.
METADATA = slice(0, len(RowMetadata._fields))
COEFFICIENTS = slice(METADATA.stop, METADATA.stop + len(Coefficients._fields))
TARGET_SLOT = RowMetadata._fields.index("target_slot")


class StepTemplates(NamedTuple):
    """What all images of a request have in common. Each sequence has one item for each step."""

    rows: list[bytes]  # As fp32. Joining bytes is several times as fast as stacking arrays.
    row_counts: tuple[int, ...]  # 2 with CFG, and otherwise 1. A final 0 follows the last step.
    remaining_row_counts: list[int]  # Including that step.


def get_step_templates(request: EngineRequest, info: ModelInfo) -> StepTemplates:
    conditioning, clip_range = request.conditionings[0], info.data_range if request.clip else np.inf
    settings = conditioning.guidance, clip_range, conditioning.guidance_rescale
    # Preconditioners with different timesteps may compare equal.
    preconditioner_key = info.preconditioner, id(info.preconditioner)
    return _build_templates(request.table.steps, request.get_row_counts(), settings, preconditioner_key)


def build_step_inputs(templates: Sequence[bytes], slots: Sequence[int]) -> Tensor:
    """Return [batch, METADATA + COEFFICIENTS] from one item of `StepTemplates.rows` and one slot for each sample."""
    rows = np.frombuffer(bytearray().join(templates), np.float32).reshape(-1, COEFFICIENTS.stop)
    source_slot, target_slot, condition_index, unconditional_row = rows.T[:4]
    source_slot[:] = np.array(slots)[target_slot.cumsum(dtype=int) - 1]
    target_slot *= source_slot
    condition_index += 2 * source_slot
    unconditional_row += np.arange(len(rows))
    return torch.from_numpy(rows)


@lru_cache(maxsize=256)
def _build_templates(
    steps: tuple[SamplerStep, ...],
    row_counts: tuple[int, ...],
    settings: tuple[float, float, float],
    preconditioner_key: tuple[Preconditioner, int],
) -> StepTemplates:
    """In a template, `target_slot` is a factor of the slot, and the next two columns are offsets."""
    rows = np.empty((len(steps), 2, COEFFICIENTS.stop), np.float32)
    rows[:, 0, METADATA] = RowMetadata(0, 1, 0, 0, *settings)
    rows[:, 1, METADATA] = RowMetadata(0, SCRATCH_SLOT, 1, 0, 1.0, settings[1])
    rows[:, 0, RowMetadata._fields.index("unconditional_row")] = np.array(row_counts) - 1
    coefficients = build_coefficient_matrix(SamplerTable(0.0, 0.0, steps), preconditioner_key[0])
    rows[..., COEFFICIENTS] = coefficients.numpy()[:, None]
    templates = [pair[:row_count].tobytes() for pair, row_count in zip(rows, row_counts, strict=True)]
    return StepTemplates(templates, (*row_counts, 0), list(accumulate(reversed(row_counts)))[::-1])
