"""The bounded request queue, and the assignment of images to workers. It performs no I/O of its own."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import repeat

from sigmaserve.config import Limits
from sigmaserve.errors import OverloadedError, RequestFailedError
from sigmaserve.executor.request_state import RequestState
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.protocol import (
    MAX_ACTIVE_GROUPS,
    MAX_OVERFLOW_SLOTS,
    AbortRequest,
    AddRequest,
    EngineRequest,
    SampleFinished,
)
from sigmaserve.tenant import DEFAULT_TENANT, Tenant, Usage

# After this many worker crashes a request runs in isolation, and fails if that worker crashes too.
_ISOLATION_CRASH_COUNT = 2
_MAX_RETRY_AFTER_SECONDS = 60
_MAX_SHAPE_WAIT_SECONDS = 2.0
_NO_IMAGES = Usage()


class Dispatcher:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.requests: dict[str, RequestState] = {}  # The requests that have not ended, by id, oldest first.
        self.workers: list[WorkerState] = []
        self._unfinished_images = Usage()
        self._max_image_seconds = 0.0  # Among the requests since the queue was last empty.

    def get_remaining_seconds(self) -> float:
        return sum(state.remaining_seconds for state in self.requests.values())

    def get_queue_depth(self, added_count: int = 0) -> int:
        """Return the number of unfinished images, plus `added_count`, beyond one full batch for each worker."""
        capacity = sum(
            max((model.profile.max_batch_size for model in worker.models.values()), default=0)
            for worker in self.workers
        )
        return max(0, self._unfinished_images.total + added_count - capacity)

    def check_queue_depth(self, tenant: Tenant, added_count: int, waiting: Usage = _NO_IMAGES) -> None:
        """A tenant with no request may queue any one: otherwise one that exceeds `max_queue` could never run.

        The images in `waiting` wait for a model to load. They count only against others that would wait too.
        """
        if not (own_count := self._unfinished_images.by_tenant[tenant.name] + waiting.by_tenant[tenant.name]):
            return
        pending_count, max_queue = own_count + added_count, self._limits.max_queue
        # With peers, its own images count twice, as in `Usage.get_load`.
        depth = self.get_queue_depth(waiting.total + added_count + tenant.has_peers * own_count)
        if pending_count > (tenant.max_pending_images or pending_count):
            reason = f"{pending_count} images would exceed this key's max_pending_images={tenant.max_pending_images}"
        elif depth <= max_queue:
            return
        elif tenant.has_peers:
            reason = f"{pending_count} images would exceed this key's share of max_queue={max_queue}"
        else:
            reason = f"a depth of {depth} images would exceed max_queue={max_queue}"
        shortest_seconds = min((state.remaining_seconds for state in self._get_requests(tenant)), default=0)
        raise _create_queue_full_error(reason, shortest_seconds / self._get_worker_share(tenant))

    def add_request(
        self, request: EngineRequest, seconds_per_image: float, tenant: Tenant = DEFAULT_TENANT
    ) -> RequestState:
        """Queue and dispatch a request. Raise `OverloadedError` if it exceeds a bound on images, or `max_wait`."""
        self.check_queue_depth(tenant, request.n)
        self._check_wait(request, request.n * seconds_per_image, tenant)
        if tenant.has_peers:
            request = replace(request, tenant=tenant.name)
        self._max_image_seconds = max(seconds_per_image, self._max_image_seconds if self.requests else 0.0)
        state = self.requests[request.id] = RequestState(request, seconds_per_image, tenant)
        self._unfinished_images.add(tenant, request.n)
        self.dispatch()
        return state

    def end_request(self, request_id: str, error: Exception | None = None) -> None:
        """Remove a request from the queue and from every worker. Does nothing if it has already ended."""
        if state := self.requests.pop(request_id, None):
            self._unfinished_images.add(state.tenant, -state.unfinished_count)
            for worker in self.workers:
                if state in worker.assigned:
                    worker.release_images(state, worker.assigned[state])
                    worker.send(AbortRequest(request_id))
            state.mark_ended(error)

    def finish_sample(self, worker: WorkerState, sample: SampleFinished) -> RequestState | None:
        """Record a finished image. Return None if its request ended while the message was in flight."""
        if state := self.requests.get(sample.request_id):
            worker.release_images(state, {sample.index})
            state.add_sample(sample)
            self._unfinished_images.add(state.tenant, -1)
            if not state.unfinished_count:
                self.end_request(sample.request_id)
        return state

    def remove_worker(self, worker: WorkerState) -> None:
        """Requeue the images of a dead worker. They restart from their seeds, so the pixels do not change."""
        self.workers.remove(worker)
        for state, indices in worker.assigned.items():
            state.waiting_indices.extendleft(sorted(indices, reverse=True))
            state.crash_count += 1
            if state.crash_count > _ISOLATION_CRASH_COUNT and len(worker.assigned) == 1:
                message = f"A worker crashed {state.crash_count} times on this request, the last time in isolation."
                self.end_request(state.request.id, RequestFailedError("worker_crashed", message))
        self.dispatch()

    def dispatch(self) -> None:
        """Assign waiting images round-robin to the least loaded workers. Requests with fewer running go first."""
        if not (states := [state for state in self.requests.values() if state.waiting_indices]):
            return
        workers = self._dispatch_isolated_requests()
        states = [state for state in states if state.crash_count < _ISOLATION_CRASH_COUNT]
        assignments: dict[tuple[WorkerState, RequestState], list[int]] = {}
        while states := sorted((state for state in states if state.waiting_indices), key=lambda s: s.running_count):
            dispatched = []
            for state in states:
                if candidates := [worker for worker in workers if worker.has_capacity(state)]:
                    worker = min(candidates, key=lambda worker: worker.load_seconds)
                    assignments.setdefault((worker, state), []).append(worker.assign_image(state))
                    dispatched.append(state)
            states = dispatched
        for (worker, state), indices in assignments.items():
            worker.send(AddRequest(state.request, indices))

    def _dispatch_isolated_requests(self) -> list[WorkerState]:
        """Reserve a worker for each isolated request, and run one image once it is idle. Return the other workers."""
        isolated = [state for state in self.requests.values() if state.crash_count >= _ISOLATION_CRASH_COUNT]
        if not isolated:
            return self.workers
        available = [worker for worker in self.workers if not any(state in worker.assigned for state in isolated)]
        available.sort(key=lambda worker: (bool(worker.assigned), worker.load_seconds))
        for state in isolated:
            worker = next((worker for worker in available if state.request.model in worker.models), None)
            if worker and not state.running_count:
                available.remove(worker)
                if not worker.assigned:
                    worker.send(AddRequest(state.request, [worker.assign_image(state)]))
        return available

    def _get_requests(self, tenant: Tenant) -> list[RequestState]:
        return [state for state in self.requests.values() if state.tenant.name == tenant.name]

    def _get_worker_share(self, tenant: Tenant) -> float:
        """Return how many workers' time `tenant` gets: the tenants with unfinished images share them equally."""
        busy_names = {name for name, count in self._unfinished_images.by_tenant.items() if count}
        return max(1, len(self.workers)) / len(busy_names | {tenant.name})

    def _check_wait(self, request: EngineRequest, request_seconds: float, tenant: Tenant) -> None:
        """Reject a request if its tenant's accepted ones would delay it by more than `max_wait`."""
        max_wait, images = self._limits.max_wait, self._unfinished_images
        upper_bound = images.total * self._max_image_seconds * len(images.by_tenant)  # Of both waits, with no scan.
        if upper_bound <= min(max_wait, _MAX_SHAPE_WAIT_SECONDS):
            return
        if max_wait == math.inf or not (states := self._get_requests(tenant)):
            return
        remaining, worker_share = [state.remaining_seconds for state in states], self._get_worker_share(tenant)

        def estimate_delay(seconds: float) -> float:
            """Requests share the device equally, so each delays a request of `seconds` by at most `seconds`."""
            return sum(map(min, remaining, repeat(seconds))) / worker_share

        # With every slot taken, the request starts only after enough others have finished.
        slot_count = MAX_OVERFLOW_SLOTS * max(1, len(self.workers)) // (1 + tenant.has_peers)
        slot_wait = _get_seconds_until_free(remaining, slot_count)
        if (wait := estimate_delay(max(request_seconds, slot_wait))) > max_wait:
            reason = f"an estimated wait of {wait:.0f} s would exceed max_wait={max_wait:g} s"
            raise _create_queue_full_error(reason, wait - max_wait)
        # It makes no progress while it waits for a batch group, so that wait must not dominate.
        shape_wait = estimate_delay(self._get_seconds_until_free_group(request, states))
        if shape_wait > max(wait, min(max_wait, _MAX_SHAPE_WAIT_SECONDS)):
            reason = f"{MAX_ACTIVE_GROUPS} other image sizes are running, the shortest for about {shape_wait:.0f} s"
            raise _create_queue_full_error(reason, shape_wait)

    def _get_seconds_until_free_group(self, request: EngineRequest, states: list[RequestState]) -> float:
        """Return the remaining device time of the one of `states` whose end frees a batch group for `request`."""
        if not self.workers:
            return 0.0
        native = {(name, model.info.width, model.info.height) for name, model in self.workers[0].models.items()}
        if _get_shape(request) in native:
            return 0.0
        longest: defaultdict[tuple[str, int, int], float] = defaultdict(float)
        for state in states:
            if (shape := _get_shape(state.request)) not in native:
                longest[shape] = max(longest[shape], state.remaining_seconds)
        if _get_shape(request) in longest:
            return 0.0
        return _get_seconds_until_free(list(longest.values()), MAX_ACTIVE_GROUPS * len(self.workers))


def _get_shape(request: EngineRequest) -> tuple[str, int, int]:
    return request.model, request.image_inputs.width, request.image_inputs.height


def _get_seconds_until_free(remaining_seconds: list[float], capacity: int) -> float:
    """Return the remaining time of the holder whose end leaves fewer than `capacity` holders, or 0."""
    return sorted(remaining_seconds)[-capacity] if len(remaining_seconds) >= capacity else 0.0


def _create_queue_full_error(reason: str, retry_seconds: float) -> OverloadedError:
    retry_after = min(_MAX_RETRY_AFTER_SECONDS, max(1, math.ceil(retry_seconds)))
    return OverloadedError("queue_full", f"The queue is full: {reason}.", retry_after)
