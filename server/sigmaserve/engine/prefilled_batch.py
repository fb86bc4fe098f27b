"""The input batch of requests with a `Prefill`, whose result can take gigabytes.

So it is in no slot: all rows of a step have one `Prefill`, and read its result in place.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.request import SampleState
from sigmaserve.runners.base import StepRunner
from sigmaserve_models.model import NetworkInputs, Prefill
from sigmaserve_models.sampling.step import Network

# The results of all models, least recently used first. An entry is freed with its request.
PrefillCache = WeakKeyDictionary[Prefill, NetworkInputs]


class PrefilledBatch(InputBatch):
    is_capturable = False

    def __init__(self, cache: PrefillCache, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cache = cache
        self._sample: SampleState | None = None  # The first one of the next step.

    def run_prefill(self, step_runner: StepRunner, sample: SampleState) -> None:
        """Queue the sample's prefill unless its result is cached. To the runner, which binds LoRAs, it is a step.

        An evicted result is computed again, with equal values, so no request waits for another's memory.
        """
        if not sample.prefill or sample.prefill in self._cache:
            return
        byte_count = sample.prefill.byte_count + sum(prefill.byte_count for prefill in self._cache)
        for oldest in list(self._cache):
            if byte_count > self.model.memory.prefill_bytes:
                byte_count -= oldest.byte_count
                del self._cache[oldest]
        self._sample = sample
        if sample.inputs.adapter and step_runner.lora_steps:
            step_runner.lora_steps.run(self.make_padding(1), [sample.inputs.adapter])
        else:
            step_runner.run(self.make_padding(1))

    def prepare_step(self, samples: Sequence[SampleState]) -> Tensor:
        self._sample = samples[0]
        return super().prepare_step(samples)

    def execute_step(self, network: Network, step_inputs: Tensor) -> None:
        sample, self._sample = self._sample, None  # An idle batch must not keep a result in memory.
        if not (sample and (prefill := sample.prefill)):  # The runner is preparing this shape.
            return super().execute_step(network, step_inputs)
        if prefill not in self._cache:
            row = sample.inputs.embeddings[sample.index].conditional
            self._cache[prefill] = prefill.run(network, {name: self.device.upload(row[name][None]) for name in row})
            return None
        self._cache[prefill] = result = self._cache.pop(prefill)

        def run_prefilled(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
            shared = {name: tensor.expand(len(x), *tensor.shape[1:]) for name, tensor in result.items()}
            return network(x, c_noise, **condition | shared)

        return super().execute_step(run_prefilled, step_inputs)
