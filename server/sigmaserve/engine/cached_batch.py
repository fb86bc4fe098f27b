"""The input batch of requests with `step_cache`. Each image decides in each step, from its own rows alone.

A step has three stages: the first block for the images that have residuals, the whole network for those that cannot
reuse them, and the sampler's update. The host reads the decision, so a step waits for the device and has no graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.prefilled_batch import PrefilledBatch
from sigmaserve.engine.request import SampleState
from sigmaserve.engine.step_inputs import SCRATCH_SLOT, TARGET_SLOT
from sigmaserve_models.modules.step_cache import TAIL_RESIDUAL
from sigmaserve_models.sampling.step import Network

# Calls `prepare_step` with the samples in any order, and has the runner execute it with their LoRAs.
RunSamples = Callable[[Sequence[SampleState]], None]


class CachedBatch(InputBatch):
    has_step_cache = True
    is_capturable = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._samples: Sequence[SampleState] = ()  # Of the stage that is running, in the order of its rows.
        self._is_reusing = False
        self._results: list[Tensor] = []

    def run_cached_step(self, samples: Sequence[SampleState], run: RunSamples) -> None:
        """Only the last two statements write, so a failed step can be retried."""
        # When `guidance_interval` starts, the unconditional row has no residuals.
        candidates = [each for each in samples if each.residuals is not None and len(each.residuals) >= each.row_count]
        reused = self._evaluate(candidates, run, is_reusing=True)
        reused = {sample: reused[sample] for sample in self._select_unchanged(reused)}
        computed = self._evaluate([sample for sample in samples if sample not in reused], run, is_reusing=False)

        size, results = self._state[0, 0].numel(), reused | computed
        output = torch.cat([results[sample][:, :size] for sample in samples]).unflatten(1, self.shape)
        dtype = next(self.model.network.parameters()).dtype
        residuals = {sample: rows[:, size:].to(dtype, copy=True) for sample, rows in computed.items()}
        super().execute_step(lambda *_, **__: output, self.device.upload(super().prepare_step(samples)))
        for sample, rows in residuals.items():
            sample.residuals = rows

    def prepare_step(self, samples: Sequence[SampleState]) -> Tensor:
        """Return the inputs of a step that changes no sample."""
        step_inputs = super().prepare_step(samples)
        step_inputs[:, TARGET_SLOT] = SCRATCH_SLOT
        self._samples = samples
        return step_inputs

    def execute_step(self, network: Network, step_inputs: Tensor) -> None:
        super().execute_step(partial(self._run_network, network), step_inputs)

    def _evaluate(
        self, samples: Sequence[SampleState], run: RunSamples, *, is_reusing: bool
    ) -> dict[SampleState, Tensor]:
        """Return each sample's rows of the result of `run_with_cache`."""
        if not samples:
            return {}
        self._is_reusing = is_reusing
        try:
            run(samples)
            rows = self._results.pop().split([sample.row_count for sample in self._samples])
            return dict(zip(self._samples, rows, strict=True))
        finally:
            self._samples, self._is_reusing, self._results = (), False, []

    def _run_network(self, network: Network, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        tail_residual = x.new_empty(len(x), 0)
        if self._is_reusing:
            tail_residual = torch.cat([_get_residuals(sample)[1] for sample in self._samples])
        self._results = [network(x, c_noise, **condition, **{TAIL_RESIDUAL: tail_residual})]
        return x

    def _select_unchanged(self, results: dict[SampleState, Tensor]) -> list[SampleState]:
        """Return the samples whose head residual is within `step_cache` of the stored one, in both rows of CFG.

        A guided step would amplify the difference between a reused row and a computed one.
        """
        if not results:
            return []
        distances = []
        for sample, rows in results.items():
            stored = _get_residuals(sample)[0]
            difference = rows[:, -stored.shape[1] :] - stored
            distances.append((difference.abs().mean(1) / stored.float().abs().mean(1)).max())
        download = self.device.download(torch.stack(distances))
        download.wait()
        pairs = zip(results, download.tensor.tolist(), strict=True)
        return [sample for sample, distance in pairs if distance < sample.request.conditionings[0].step_cache]


class CachedPrefilledBatch(PrefilledBatch, CachedBatch):
    """Both stages that call the network get the result of the prefill."""


def _get_residuals(sample: SampleState) -> Sequence[Tensor]:
    """Return the head and the tail residual of the rows of the sample's next step."""
    assert sample.residuals is not None
    return sample.residuals[: sample.row_count].chunk(2, dim=1)
