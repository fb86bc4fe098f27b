"""A batch group: the requests with one `BatchKey`, and the allocation of slots to their samples."""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from sigmaserve.engine.cached_batch import CachedBatch
from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.prefilled_batch import PrefilledBatch
from sigmaserve.engine.request import SampleState, ScheduledRequest
from sigmaserve.engine.step_inputs import SCRATCH_SLOT
from sigmaserve.runners.base import StepRunner
from sigmaserve.runners.lora import get_sort_key


@dataclass
class GroupShare:
    """What one tenant has received in one group."""

    virtual_time: float  # Device seconds per request. The tenant's next step is in the group with the least.
    step_count: int = 0


class BatchGroup:
    def __init__(self, input_batch: InputBatch, step_runner: Future[StepRunner], *, is_warmed_up: bool) -> None:
        self.input_batch = input_batch
        self.step_runner = step_runner  # Pending while the shape compiles.
        self.is_warmed_up = is_warmed_up  # If so, it is never evicted.
        self.requests: dict[str, ScheduledRequest] = {}
        self.shares: dict[str, GroupShare] = {}  # By tenant.
        self.batch_size_limit: int | None = None  # Set after an out-of-memory error, until the group is empty.
        # A min-heap, so that the pages of unused slots are never touched.
        self._free_slots = list(range(SCRATCH_SLOT + 1, input_batch.slot_count + 1))
        self._slot_counts = Counter[str]()  # By tenant.
        self._lora_compilations: dict[bool, Future[Any]] = {}  # By `Adapter.is_packed`.

    def get_futures(self) -> list[Future[Any]]:
        """Return the compilations that requests may be waiting for."""
        return [self.step_runner, *self._lora_compilations.values()]

    def allocate_slots(self) -> None:
        """Assign free slots to waiting images, round-robin, starting with the requests that run the fewest."""
        if not self._free_slots:
            return
        requests = [each for each in self.requests.values() if each.waiting and self._can_start(each)]
        queue = deque((each, each.inputs.result()) for each in sorted(requests, key=lambda each: len(each.running)))
        while queue and self._free_slots:
            scheduled, inputs = entry = queue.popleft()
            # No slot is preempted, so one of several tenants holds no more than remain free.
            if (tenant := scheduled.request.tenant) and self._slot_counts[tenant] >= len(self._free_slots):
                continue
            self._slot_counts[tenant] += 1
            slot = heapq.heappop(self._free_slots)
            scheduled.running.append(SampleState(scheduled, inputs, scheduled.waiting.popleft(), slot))
            if scheduled.waiting:
                queue.append(entry)

    def run_step(self, samples: Sequence[SampleState]) -> None:
        """Queue one step."""
        if isinstance(self.input_batch, PrefilledBatch):
            self.input_batch.run_prefill(self.step_runner.result(), samples[0])
        if isinstance(self.input_batch, CachedBatch):
            return self.input_batch.run_cached_step(samples, self._run_samples)
        return self._run_samples(samples)

    def _run_samples(self, samples: Sequence[SampleState]) -> None:
        """Only a step with an adapter takes the runner's path for LoRAs."""
        step_runner = self.step_runner.result()
        if not (step_runner.lora_steps and any(sample.inputs.adapter for sample in samples)):
            return step_runner.run(self.input_batch.prepare_step(samples))
        samples = sorted(samples, key=lambda sample: get_sort_key(sample.inputs.adapter))
        adapters = [sample.inputs.adapter for sample in samples for _ in range(sample.row_count)]
        return step_runner.lora_steps.run(self.input_batch.prepare_step(samples), adapters)

    def free_slot(self, sample: SampleState) -> None:
        sample.parent.running.remove(sample)
        sample.residuals = None  # The sample lives until it is decoded.
        heapq.heappush(self._free_slots, sample.slot)
        self._slot_counts[sample.request.tenant] -= 1

    def remove_request(self, request_id: str) -> None:
        if scheduled := self.requests.pop(request_id, None):
            for sample in list(scheduled.running):
                self.free_slot(sample)
        if not self.requests:
            self.batch_size_limit = None

    def _can_start(self, scheduled: ScheduledRequest) -> bool:
        """A request whose adapter waits for a compilation takes no slots, so that it delays no other request."""
        if not scheduled.request.conditionings[0].loras:
            return True
        adapter, lora_steps = scheduled.inputs.result().adapter, self.step_runner.result().lora_steps
        if not (adapter and lora_steps):
            return True
        if adapter.is_packed not in self._lora_compilations:
            self._lora_compilations[adapter.is_packed] = lora_steps.prepare(adapter)
        return self._lora_compilations[adapter.is_packed].done()
