"""Continuous batching: chooses the samples of each step. It does no tensor operations.

Tenants share the device's time equally, and a tenant's groups share its time in proportion to their requests. Both
levels use start-time fair queuing (Goyal et al. 1996).
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest
from operator import attrgetter
from typing import NamedTuple

from sigmaserve.engine.batch_group import BatchGroup, GroupShare
from sigmaserve.engine.encoder import BatchKey, EncodedInputs
from sigmaserve.engine.request import SampleState, ScheduledRequest
from sigmaserve.protocol import MAX_ACTIVE_GROUPS, EngineRequest

MAX_CACHED_GROUPS = 3  # Idle groups are evicted while more than this many were not warmed up.
# Once a request has waited this long for a group, later requests stop joining the active ones, so that one drains.
_MAX_GROUP_WAIT_SECONDS = 2.0
# An idle tenant keeps the credit of this many full steps, which others run between its response and its next request.
_MAX_CREDIT_STEPS = 2

_get_tenant = attrgetter("request.tenant")


class ScheduledBatch(NamedTuple):
    group: BatchGroup
    samples: list[SampleState]


@dataclass
class _TenantClock:
    virtual_time: float = 0.0  # Device seconds received. The tenant with the least runs next.
    group_time: float = 0.0  # The virtual time of its group that ran last, before that step.
    # Its new groups start here. Otherwise one-step requests at many sizes would always run first.
    evicted_group_time: float = 0.0


class Scheduler:
    def __init__(self, create_group: Callable[[EngineRequest, EncodedInputs], BatchGroup]) -> None:
        self._create_group = create_group
        self._step_count = 0
        self._virtual_time = 0.0  # Of the tenant that ran last, before that step.
        self._expected_end_time = 0.0  # Of the last step, on the monotonic clock.
        self._clocks = defaultdict[str, _TenantClock](_TenantClock)
        self.requests: dict[str, ScheduledRequest] = {}  # All unfinished requests.
        self.unassigned: dict[str, ScheduledRequest] = {}  # Those with no group yet, oldest first.
        self.groups: dict[BatchKey, BatchGroup] = {}  # Least recently used first.
        # Requests whose encoding or group preparation raised. The engine reports and aborts them.
        self.failures: dict[ScheduledRequest, BaseException] = {}

    def add_request(
        self, request: EngineRequest, indices: Iterable[int], encode: Callable[[], Future[EncodedInputs]]
    ) -> None:
        """Queue the images at `indices`. `encode` is called only if the request is new."""
        if request.id not in self.requests:
            scheduled = ScheduledRequest(request, encode(), time.monotonic(), self._step_count)
            self.requests[request.id] = self.unassigned[request.id] = scheduled
        self.requests[request.id].waiting.extend(indices)

    def remove_request(self, request_id: str) -> None:
        if scheduled := self.requests.pop(request_id, None):
            scheduled.inputs.cancel()
            self.failures.pop(scheduled, None)
            self.unassigned.pop(request_id, None)
            for group in self.groups.values():
                group.remove_request(request_id)

    def schedule(self) -> ScheduledBatch | None:
        """Return the next step's batch, or None if no sample can run."""
        self._assign_groups()
        self._evict_idle_groups(MAX_CACHED_GROUPS)
        if not (selection := self._select_group()):
            return None
        group, requests = selection
        profile = group.step_runner.result().profile
        limits = group.batch_size_limit or profile.max_batch_size, profile.low_latency_batch_size
        by_tenant = [
            select_samples([scheduled.running for scheduled in own_requests], *limits)
            for _, own_requests in groupby(limit_to_lora_pool(requests), _get_tenant)
        ]
        samples = by_tenant[0] if len(by_tenant) == 1 else select_samples(by_tenant, *limits)
        if prefill := samples[0].prefill:  # Stacking several results would copy them in each step.
            samples = [sample for sample in samples if sample.prefill is prefill]
        self._step_count += 1
        step_seconds = profile.estimate_step_seconds(sum(map(attrgetter("row_count"), samples)))
        self._advance_clocks(group, samples, step_seconds)
        self._expected_end_time = time.monotonic() + step_seconds
        return ScheduledBatch(group, samples)

    def update(self, batch: ScheduledBatch, start_time: float) -> list[SampleState]:
        """Record an executed step. Free the slots of the samples that it finished, and return those samples."""
        if len(self._clocks) > 1 and (overrun := time.monotonic() - self._expected_end_time) > 0:
            tenants = {sample.request.tenant for sample in batch.samples}  # A small size costs more than its area.
            for tenant in tenants:
                self._clocks[tenant].virtual_time += overrun / len(tenants)
        for sample in batch.samples:
            sample.step_index += 1
            sample.row_count = sample.templates.row_counts[sample.step_index]
            sample.start_time = sample.start_time or start_time
            sample.parent.last_scheduled_step = self._step_count
        finished = [sample for sample in batch.samples if not sample.row_count]
        for sample in finished:
            batch.group.free_slot(sample)
            if not sample.parent.running and not sample.parent.waiting:
                self.remove_request(sample.request.id)
        return finished

    def _select_group(self) -> tuple[BatchGroup, list[ScheduledRequest]] | None:
        """Return the next tenant's next group, and the requests that may join it, by priority.

        Another tenant joins if it would run that group next, unless it has already received more of the device.
        """
        runnable = defaultdict[str, dict[BatchGroup, list[ScheduledRequest]]](lambda: defaultdict(list))
        for group in self._get_ready_groups():
            for scheduled in group.requests.values():
                if scheduled.running:
                    runnable[scheduled.request.tenant][group].append(scheduled)
        selected, requests, max_time = None, [], math.inf
        for tenant in sorted(runnable, key=lambda tenant: self._clocks[tenant].virtual_time):
            group = min(runnable[tenant], key=lambda group: group.shares[tenant].virtual_time)
            clock = self._clocks[tenant]
            if not selected:
                selected, profile = group, group.step_runner.result().profile
                min_time = self._virtual_time - _MAX_CREDIT_STEPS * profile.max_batch_size * profile.seconds_per_row
                max_time = max(clock.virtual_time, min_time) + profile.estimate_step_seconds(2)
            clock.virtual_time = max(clock.virtual_time, min_time)
            if group is selected and clock.virtual_time <= max_time:
                requests += sort_by_priority(runnable[tenant][group], group.shares[tenant].step_count + 1)
        return (selected, requests) if selected else None

    def _advance_clocks(self, group: BatchGroup, samples: Sequence[SampleState], step_seconds: float) -> None:
        """Charge the step's tenants equally. A group earns no credit while it is idle."""
        self._virtual_time = max(self._virtual_time, self._clocks[samples[0].request.tenant].virtual_time)
        tenants = set(map(_get_tenant, samples))
        request_counts = Counter(map(_get_tenant, group.requests.values()))
        for tenant in tenants:
            clock, share, seconds = self._clocks[tenant], group.shares[tenant], step_seconds / len(tenants)
            clock.virtual_time += seconds
            clock.group_time = max(clock.group_time, share.virtual_time)
            share.virtual_time = clock.group_time + seconds / request_counts[tenant]
            share.step_count += 1

    def _assign_groups(self) -> None:
        """Move encoded requests into their groups, oldest first."""
        draining_tenants = set()
        for scheduled in [each for each in self.unassigned.values() if each.inputs.done()]:
            tenant = scheduled.request.tenant
            try:
                key = scheduled.inputs.result().batch_key
                group = self.groups.get(key)
                if not scheduled.inputs.result().is_compiled():
                    continue
                if tenant in draining_tenants and not (group and group.is_warmed_up):
                    continue
                if not (group or self._can_create_group(tenant)):
                    if time.monotonic() - scheduled.arrival_time > _MAX_GROUP_WAIT_SECONDS:
                        draining_tenants.add(tenant)
                    continue
                if not (group := self.groups.pop(key, None)):
                    group = self._create_group(scheduled.request, scheduled.inputs.result())
            except Exception as error:
                self.failures[scheduled] = error
                continue
            self.groups[key] = group
            group.shares.setdefault(tenant, GroupShare(self._clocks[tenant].evicted_group_time))
            group.requests[scheduled.request.id] = self.unassigned.pop(scheduled.request.id)

    def _can_create_group(self, tenant: str) -> bool:
        """One of several tenants may always have one group, so that the others' shapes cannot block it."""
        if self._evict_idle_groups(MAX_CACHED_GROUPS - 1) < MAX_ACTIVE_GROUPS:
            return True
        groups = (group for group in self.groups.values() if not group.is_warmed_up)
        return bool(tenant) and all(
            each.request.tenant != tenant for group in groups for each in group.requests.values()
        )

    def _evict_idle_groups(self, max_count: int) -> int:
        """Evict idle groups, least recently used first, down to `max_count`. Return how many remain."""
        evictable = {key: group for key, group in self.groups.items() if not group.is_warmed_up}
        for key, group in list(evictable.items()):
            if (
                len(evictable) > max_count
                and not group.requests
                and (group.step_runner.cancel() or group.step_runner.done())
            ):
                del self.groups[key], evictable[key]
                for tenant, share in group.shares.items():
                    if share.step_count == 1:  # A second step would have waited for the other groups.
                        clock = self._clocks[tenant]
                        clock.evicted_group_time = max(clock.evicted_group_time, share.virtual_time)
        return len(evictable)

    def _get_ready_groups(self) -> Iterable[BatchGroup]:
        for key, group in list(self.groups.items()):
            if not group.step_runner.done():
                continue
            if error := group.step_runner.exception():
                self.failures |= dict.fromkeys(self.groups.pop(key).requests.values(), error)
            else:
                group.allocate_slots()
                yield group


def sort_by_priority(requests: Sequence[ScheduledRequest], step_count: int) -> list[ScheduledRequest]:
    """Interleave shortest-remaining-work order, for latency, with least-recently-run order, against starvation."""
    shortest = sorted(requests, key=ScheduledRequest.count_remaining_rows)
    least_recent = sorted(requests, key=attrgetter("last_scheduled_step"))
    first, second = (shortest, least_recent) if step_count % 2 else (least_recent, shortest)
    return list(dict.fromkeys(chain.from_iterable(zip(first, second, strict=True))))


def limit_to_lora_pool(requests: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
    """Skip each request whose adapter does not fit on the device beside those of the requests before it.

    Any adapter fits alone, and every second step starts with the least recently run request, so none starves.
    """
    selected, adapters, used_fraction = [], set(), 0.0
    for scheduled in requests:
        if (adapter := scheduled.running[0].inputs.adapter) and adapter not in adapters:
            if used_fraction + adapter.pool_fraction > 1:
                continue
            used_fraction += adapter.pool_fraction
            adapters.add(adapter)
        selected.append(scheduled)
    return selected


def select_samples(
    queues: Sequence[Sequence[SampleState]], max_batch_size: int, low_latency_batch_size: int
) -> list[SampleState]:
    """Fill a batch round-robin, one sample from each queue in a round. A queue is a request's or a tenant's.

    Once all of a queue's samples are in, more rows only delay it, so the limit falls to `low_latency_batch_size`.
    """
    samples: list[SampleState] = []
    batch_size = 0
    for candidates in zip_longest(*queues):
        limit = max_batch_size if all(candidates) else min(low_latency_batch_size, max_batch_size)
        for sample in filter(None, candidates):
            batch_size += sample.row_count
            if batch_size > limit and samples:
                return samples
            samples.append(sample)
    return samples
