"""What an `InputBatch` keeps for one sample outside its slot. The scheduler never reads it."""

import torch
from torch import Tensor


class SampleTensors:
    corrected_step_index = -1  # The last step index at which a plan's correction was applied to the state.
    noise_step_index = -1  # Of `step_noise`.
    step_noise: Tensor
    trajectory: tuple[Tensor, ...] = ()  # The rows of `SampleFinished.trajectory`.
    # With `step_cache`: the head and the tail residual of its last full evaluation, as [rows, elements].
    residuals: Tensor | None = None

    def __init__(self) -> None:
        self.generator = torch.Generator()
