"""Which models the workers hold: loading on demand, eviction, and restoring a replaced worker's models."""

import asyncio
import logging
import math
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import get_args

from sigmaserve.config import ServerConfig
from sigmaserve.errors import ApiError, ModelChangedError, ModelLoadError, UnavailableError
from sigmaserve.executor.dispatcher import Dispatcher
from sigmaserve.executor.model_entry import ModelEntry, ModelLease
from sigmaserve.executor.worker_state import CommandTimeoutError, WorkerLostError, WorkerState
from sigmaserve.metrics import Metrics
from sigmaserve.protocol import CheckModelFit, LoadModel, ModelState, ServedModel
from sigmaserve.tenant import DEFAULT_TENANT, Tenant, Usage
from sigmaserve_models.utils.errors import SetupError

log = logging.getLogger(__name__)

ServedModels = dict[str, ServedModel]
# Validates and completes loaded models before they accept a request. It may raise `SetupError`.
PrepareModels = Callable[[ServedModels], ServedModels]

_MAX_LOAD_CRASHES = 2  # One crash may have another cause.
_get_identity = operator.attrgetter("info", "precision", "runner")


class ModelRegistry:
    """All workers hold the same models. Models load one at a time, in the order of their first lease."""

    def __init__(self, config: ServerConfig, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.entries = {name: ModelEntry(name, spec) for name, spec in config.models.items()}
        self.served: ServedModels = {}  # The loaded models, in the order of loading.
        self.prepare_models: PrepareModels = dict
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._timeout = config.limits.load_timeout
        self._load_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        for state in get_args(ModelState):
            metrics.models.labels(state).set_function(partial(self._count_models, state))
        for result, cause in (("success", "request"), ("failure", "memory")):  # A rate needs the initial zero.
            metrics.model_loads.labels(result)
            metrics.model_unloads.labels(cause)

    def get_state(self, entry: ModelEntry) -> ModelState:
        if entry.name in self.served:
            return "loaded"
        return "loading" if entry.load_task else "failed" if entry.error else "unloaded"

    def is_available(self, name: str) -> bool:
        """Return whether a lease would be granted immediately."""
        return name in self.served and not self.entries[name].unload_count

    def count_waiting_images(self) -> Usage:
        counts = Usage()
        for lease in (lease for entry in self.entries.values() for lease in entry.waiting_leases):
            counts.add(lease.tenant, lease.image_count)
        return counts

    def acquire(self, entry: ModelEntry, tenant: Tenant, image_count: int) -> ModelLease:
        """Return a lease, and load the model if necessary. Raise `OverloadedError` if too many images would wait."""
        if not self.is_available(entry.name):
            if entry.error and time.monotonic() < entry.retry_at:
                raise ModelLoadError(entry.name, entry.error)
            self._dispatcher.check_queue_depth(tenant, image_count, self.count_waiting_images())
            entry.error = None
        lease = ModelLease(entry, tenant, image_count, self._release)
        entry.waiting_leases.add(lease)
        self._update(entry)
        return lease

    async def load(self, entry: ModelEntry) -> None:
        """Return once every ready worker has tried to load the model, even if it failed before."""
        entry.error = None
        lease = ModelLease(entry, DEFAULT_TENANT, 0, self._release)
        entry.waiting_leases.add(lease)
        try:
            self._update(entry)
            await lease.wait_until_granted()
            self._start_load(entry)
            await self._wait_until(lambda: not entry.load_task)
        finally:
            lease.release()

    async def unload(self, entry: ModelEntry) -> None:
        """Return once the accepted requests have ended, and the workers have freed the model."""
        await self._wait_until(lambda: not entry.load_task)
        await self._unload(entry, "request", lambda: True)

    def notify(self) -> None:
        """Call this when the dispatcher's requests have changed."""
        self._changed.set()

    def close(self, message: str) -> None:
        """Fail the waiting leases with `message`, and stop loading."""
        for entry in self.entries.values():
            self._settle_leases(entry, lambda: UnavailableError("broken", message))
            if entry.load_task:
                entry.load_task.cancel()

    def add_initial_models(self, models: ServedModels) -> None:
        for name, model in models.items():
            self._serve(self.entries[name], model)

    def find_mismatches(self, worker: WorkerState) -> dict[str, str]:
        """Return an error for each model of a starting worker that differs from that of the ready workers."""
        return {
            name: _describe_mismatch(name)
            for name, model in worker.models.items()
            if self._get_holders(name) and _get_identity(model) != _get_identity(self.served[name])
        }

    def add_worker(self, worker: WorkerState, errors: Mapping[str, str]) -> None:
        """Dispatch to a worker that has tried to load every loaded model. `errors` has the reason of each failure."""
        for name, model in list(worker.models.items()):
            self._accept_copy(worker, self.entries[name], model)
        self._dispatcher.workers.append(worker)
        for name, reason in errors.items():
            self._reject_copy(self.entries[name], reason)
        self._dispatcher.dispatch()
        self.notify()

    def remove_worker(self, worker: WorkerState) -> None:
        """Requeue a dead worker's images. The other workers load any model that it alone had."""
        self._dispatcher.remove_worker(worker)
        for name in worker.models:
            if name in self.served and not self._get_holders(name):
                self._start_load(self.entries[name])
        self.notify()

    def _update(self, entry: ModelEntry) -> None:
        if self.is_available(entry.name):
            entry.leases |= entry.waiting_leases
            self._settle_leases(entry, lambda: None)
        elif entry.waiting_leases and not entry.unload_count:
            self._start_load(entry)
        self.notify()

    def _settle_leases(self, entry: ModelEntry, create_error: Callable[[], ApiError | None]) -> None:
        while entry.waiting_leases:
            entry.waiting_leases.pop().settle(create_error())

    def _release(self, lease: ModelLease) -> None:
        lease.entry.leases.discard(lease)
        lease.entry.waiting_leases.discard(lease)
        lease.entry.last_used = time.monotonic()
        self.notify()

    def _start_load(self, entry: ModelEntry) -> None:
        entry.load_task = entry.load_task or asyncio.create_task(self._load(entry))

    async def _load(self, entry: ModelEntry) -> None:
        """Load on one worker, which fills the disk caches, and then on the others."""
        try:
            if entry.name not in self.served:
                async with self._load_lock:
                    await self._load_first_copy(entry)
            if entry.name in self.served:
                workers = [worker for worker in self._dispatcher.workers if entry.name not in worker.models]
                await asyncio.gather(*(self._load_copy(worker, entry) for worker in workers))
        except WorkerLostError as error:  # Another attempt would interrupt the other models' requests again.
            self._fail(entry, f"The worker {error} while loading it", allow_retry=False)
        except SetupError as error:  # A lack of memory, of disk space or of a network may pass.
            self._fail(entry, str(error))
        except Exception:
            log.exception("Unexpected error while loading %s", entry.name)
            self._fail(entry, "The server log has the cause")
        finally:
            entry.load_task = None
        self._update(entry)

    async def _load_first_copy(self, entry: ModelEntry) -> None:
        """Evict models until this one fits, and load it. Stop early if no lease waits for it any more."""
        workers, crash_count = self._dispatcher.workers, 0
        while entry.name not in self.served:
            await self._wait_until(lambda: not entry.waiting_leases or self._can_load())
            if not entry.waiting_leases:
                return
            try:
                if self.served and not await self._check_fit(workers, entry):
                    await self._evict_model(lambda: bool(entry.waiting_leases))
                elif workers:
                    await self._load_and_serve(workers[0], entry)
            except WorkerLostError as error:
                crash_count += 1
                if crash_count >= _MAX_LOAD_CRASHES or isinstance(error, CommandTimeoutError):
                    raise

    def _can_load(self) -> bool:
        """A load waits for the requests that a crash interrupted, so that neither is blamed for the other's crash."""
        requests = self._dispatcher.requests.values()
        return bool(self._dispatcher.workers) and not any(state.crash_count for state in requests)

    async def _check_fit(self, workers: Iterable[WorkerState], entry: ModelEntry) -> bool:
        command = CheckModelFit(entry.spec)
        return all(await asyncio.gather(*(worker.run_command(command, self._timeout) for worker in workers)))

    async def _load_and_serve(self, worker: WorkerState, entry: ModelEntry) -> None:
        log.info("Loading %s", entry.name)
        started_at = time.monotonic()
        model = await worker.run_command(LoadModel(entry.name, entry.spec), self._timeout)
        try:
            prepared = await asyncio.to_thread(self.prepare_models, {entry.name: model})
        except Exception:
            worker.unload_model(entry.name, self._timeout)
            raise
        if worker in self._dispatcher.workers:
            worker.models[entry.name] = model
            entry.load_seconds = time.monotonic() - started_at
            self._metrics.model_load_seconds.observe(entry.load_seconds)
            log.info("Loaded %s: %s (%s, %s)", entry.name, model.info.describe(), model.runner, model.precision)
            self._serve(entry, prepared[entry.name])

    async def _load_copy(self, worker: WorkerState, entry: ModelEntry) -> None:
        try:
            model = await worker.run_command(LoadModel(entry.name, entry.spec), self._timeout)
        except SetupError as error:
            self._reject_copy(entry, str(error))
        except WorkerLostError:
            pass  # Its replacement loads the model.
        else:
            self._accept_copy(worker, entry, model)
            self._dispatcher.dispatch()

    def _accept_copy(self, worker: WorkerState, entry: ModelEntry, model: ServedModel) -> None:
        """Serve a model whose files have changed under its new hash, unless another worker still has the old one."""
        name = entry.name
        if name in self.served and _get_identity(model) == _get_identity(self.served[name]):
            worker.models[name] = model
            return
        try:
            if name not in self.served or self._get_holders(name):
                raise SetupError(_describe_mismatch(name))
            self.served[name] = self.prepare_models({name: model})[name]
        except SetupError as error:
            worker.unload_model(name, self._timeout)
            self._reject_copy(entry, str(error))
        else:
            worker.models[name] = model
            log.warning("%s has changed, and is now served as weights %s", name, model.info.weights_hash)
            # They were resolved for the previous weights, whose hash their responses would report.
            self._end_requests(name, lambda: ModelChangedError(name))

    def _reject_copy(self, entry: ModelEntry, reason: str) -> None:
        if self._get_holders(entry.name):
            log.error("One worker does not serve %s: %s", entry.name, reason)
        elif entry.name in self.served:
            entry.file_state = None  # The cause may be transient, so the next request tries again.
            self._fail(entry, reason)

    def _serve(self, entry: ModelEntry, model: ServedModel) -> None:
        self._metrics.model_loads.labels("success").inc()
        self.served[entry.name] = model
        entry.last_used, entry.retry_seconds = time.monotonic(), 0.0
        self._update(entry)

    def _fail(self, entry: ModelEntry, reason: str, *, allow_retry: bool = True) -> None:
        log.error("%s failed to load: %s", entry.name, reason)
        self._metrics.model_loads.labels("failure").inc()
        self.served.pop(entry.name, None)
        entry.set_error(reason, allow_retry=allow_retry)
        self._settle_leases(entry, lambda: ModelLoadError(entry.name, str(entry.error)))
        self._end_requests(entry.name, lambda: ModelLoadError(entry.name, str(entry.error)))

    async def _evict_model(self, is_needed: Callable[[], bool]) -> None:
        """Unload the least recently used idle model. If all are busy, wait for the one with the least work."""

        def get_priority(entry: ModelEntry) -> tuple[float, float]:
            requests = (state for state in self._dispatcher.requests.values() if state.request.model == entry.name)
            return sum(state.remaining_seconds for state in requests) if entry.leases else -math.inf, entry.last_used

        if self.served:
            await self._unload(min((self.entries[name] for name in self.served), key=get_priority), "memory", is_needed)

    async def _unload(self, entry: ModelEntry, cause: str, is_needed: Callable[[], bool]) -> None:
        def is_unused() -> bool:
            return entry.name not in self.served or not (entry.leases or entry.load_task)

        entry.unload_count += 1
        try:
            await self._wait_until(lambda: is_unused() or not is_needed())
            if is_needed() and entry.name in self.served:
                workers = self._get_holders(entry.name)
                del self.served[entry.name]
                log.info("Unloading %s%s", entry.name, " to free memory" * (cause == "memory"))
                self._metrics.model_unloads.labels(cause).inc()
                await asyncio.gather(*(worker.unload_model(entry.name, self._timeout) for worker in workers))
        finally:
            entry.unload_count -= 1
            self._update(entry)

    def _count_models(self, state: ModelState) -> int:
        return sum(self.get_state(entry) == state for entry in self.entries.values())

    def _get_holders(self, name: str) -> list[WorkerState]:
        return [worker for worker in self._dispatcher.workers if name in worker.models]

    def _end_requests(self, name: str, create_error: Callable[[], ApiError]) -> None:
        for state in [state for state in self._dispatcher.requests.values() if state.request.model == name]:
            self._dispatcher.end_request(state.request.id, create_error())

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _describe_mismatch(name: str) -> str:
    return f"{name} differs from the running workers' in weights, config, precision or runner"
