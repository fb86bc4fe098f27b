"""The input batch of requests with ControlNets, whose residuals become further inputs of the denoiser.

All such requests of one shape share a batch, whatever their ControlNets. Each ControlNet runs only on the rows that use
it in that step. Every other row gets zeros, so the denoiser's graph never depends on the batch.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sigmaserve.engine.encoder import EncodedControl
from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.request import SampleState
from sigmaserve_models.model import Condition, NetworkInputs, make_example_residuals
from sigmaserve_models.sampling.step import Network


class _ControlledRow(NamedTuple):
    row_index: int
    scale: float
    control: EncodedControl


class _Residuals(NamedTuple):
    """The scaled output of one call of a ControlNet."""

    row_indices: Tensor
    tensors: list[Tensor | None]  # One for each residual input of the denoiser. Several may be the same object.


class ControlledBatch(InputBatch):
    """Its steps depend on which rows are active, so they cannot be captured in a graph."""

    is_capturable = False
    has_residuals = True
    _calls: Sequence[list[_ControlledRow]] = ()  # The rows of each call of a ControlNet in the next step.

    def make_example_inputs(self, batch_size: int) -> NetworkInputs:
        return super().make_example_inputs(batch_size) | make_example_residuals(self.model, self.shape, batch_size)

    def prepare_step(self, samples: Sequence[SampleState]) -> Tensor:
        calls: dict[tuple[int, int], list[_ControlledRow]] = {}
        rows = ((sample, offset) for sample in samples for offset in range(sample.row_count))
        for row_index, (sample, is_unconditional) in enumerate(rows):
            for position, control in enumerate(sample.inputs.controls):
                scale = control.settings.get_step_scale(sample.step_index, len(sample.request.table.steps))
                if scale and not (is_unconditional and control.module.is_conditional_only):
                    row = _ControlledRow(row_index, scale, control)
                    calls.setdefault((position, id(control.module)), []).append(row)
        # A row's residuals are added in the order of its request, so their rounding does not depend on other rows.
        self._calls = [calls[key] for key in sorted(calls)]
        return super().prepare_step(samples)

    def execute_step(self, network: Network, step_inputs: Tensor) -> None:
        calls, self._calls = self._calls, ()  # An idle batch must not keep an evicted ControlNet in memory.
        super().execute_step(partial(self._run_controlled, network, calls), step_inputs)

    def _run_controlled(
        self, network: Network, calls: Sequence[list[_ControlledRow]], x: Tensor, c_noise: Tensor, **condition: Tensor
    ) -> Tensor:
        residuals = self._sum_residuals([self._run_controlnet(rows, x, c_noise, condition) for rows in calls], len(x))
        return network(x, c_noise, **condition, **residuals)

    def _run_controlnet(
        self, rows: list[_ControlledRow], x: Tensor, c_noise: Tensor, condition: Condition
    ) -> _Residuals:
        first = rows[0].control
        row_indices = self.device.upload(torch.tensor([row.row_index for row in rows]))
        scales = self.device.upload(torch.tensor([[row.scale] for row in rows], dtype=torch.float32))
        shared = {"x": x, "c_noise": c_noise} | first.module.select_inputs(condition)
        inputs = {name: tensor.index_select(0, row_indices) for name, tensor in shared.items()}
        inputs |= {name: torch.stack([row.control.condition[name] for row in rows]) for name in first.condition}
        output = first.network.result()(**inputs).mul_(scales)
        return _Residuals(row_indices, first.module.split_output(output, self.model.get_residual_shapes(self.shape)))

    def _sum_residuals(self, outputs: list[_Residuals], batch_size: int) -> NetworkInputs:
        """Inputs with the same terms share one tensor, in the denoiser's dtype: FLUX.1 has 57, and few differ."""
        dtype = next(self.model.network.parameters()).dtype
        residuals, sums = {}, {}
        for index, (name, example) in enumerate(make_example_residuals(self.model, self.shape, batch_size).items()):
            if (key := (example.shape, *(id(output.tensors[index]) for output in outputs))) not in sums:
                total = torch.zeros(example.shape, device=self.device.torch)
                for row_indices, tensors in outputs:
                    if (term := tensors[index]) is not None:
                        total.index_add_(0, row_indices, term)
                sums[key] = total.to(dtype)
            residuals[name] = sums[key]
        return residuals
