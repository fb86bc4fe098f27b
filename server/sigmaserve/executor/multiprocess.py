"""An executor that supervises one worker process on each device, and restarts it after a crash or a hang."""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from dataclasses import replace

from sigmaserve.config import ServerConfig
from sigmaserve.executor.base import Executor
from sigmaserve.executor.model_registry import PrepareModels
from sigmaserve.executor.process import WorkerProcess
from sigmaserve.executor.worker_state import CommandTimeoutError, WorkerLostError, WorkerState
from sigmaserve.logs import build_log_fields
from sigmaserve.protocol import EngineOutput, LoadModel, ServedModel, WorkerConfig, WorkerStartFailed
from sigmaserve_models.utils.errors import SetupError

log = logging.getLogger(__name__)

_MAX_OUTPUT_AREA = 4  # Relative to the native resolution.
_STEP_TIMEOUT_MARGIN = 2
# While a model loads, `hang_timeout` is multiplied by this: tracing and conversion hold the GIL for long periods.
_LOADING_TIMEOUT_FACTOR = 8
# A restart may take this multiple of the first start, plus `hang_timeout`. So may loading a model again.
_START_TIMEOUT_FACTOR = 10
_MAX_FAILED_STARTS = 4  # The executor fails once every worker has failed this many consecutive starts.
_MAX_RESTORE_CRASHES = 3  # A starting worker then goes without the model that it was loading.
_MAX_BACKOFF_SECONDS = 30.0


class MultiprocessExecutor(Executor):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._failed_start_counts: dict[int, int] = {}  # By worker index.
        # How each crash ended, by worker index and by the name of the model that the worker was restoring.
        self._restore_crashes: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._start_timeout = math.inf  # The first start may include a download.

    async def run(self, prepare_models: PrepareModels) -> None:
        self.registry.prepare_models = prepare_models
        try:
            async with asyncio.TaskGroup() as supervisors:
                supervisors.create_task(self._supervise_worker(0))
                # The first worker resolves the devices, and fills the disk caches for the others.
                await self.loaded.wait()
                for index in range(1, len(self.devices)):
                    supervisors.create_task(self._supervise_worker(index))
        except* SetupError as errors:
            error = errors.exceptions[0]  # Before Python 3.11.4, raising it here would wrap it in a group.
        self._mark_failed("The server cannot start a worker and is shutting down.")
        raise error

    async def _supervise_worker(self, index: int) -> None:
        """Restart the worker whenever it ends, with exponential backoff while it makes no progress."""
        self._failed_start_counts[index] = 0
        restarts = self.metrics.restarts.labels(index)
        failure_count = 0  # Consecutive processes that ended without an output event.
        for attempt in itertools.count():
            try:
                made_progress = await self._run_worker(index, is_first_attempt=attempt == 0)
            except (SetupError, WorkerLostError, OSError) as error:
                self._handle_failed_start(index, error, is_first_attempt=attempt == 0)
                made_progress = False
            failure_count = 0 if made_progress else failure_count + 1
            delay = min((2 ** min(failure_count, 10) - 1) / 4, _MAX_BACKOFF_SECONDS)
            log.warning("Restarting a worker", extra=build_log_fields(worker=index, delay_seconds=delay))
            restarts.inc()
            await asyncio.sleep(delay)

    def _handle_failed_start(self, index: int, error: Exception, *, is_first_attempt: bool) -> None:
        reason = f"The worker {error} while loading" if isinstance(error, WorkerLostError) else str(error)
        self._failed_start_counts[index] += 1
        is_misconfigured = is_first_attempt and (isinstance(error, SetupError) or not self.loaded.is_set())
        if is_misconfigured or min(self._failed_start_counts.values()) >= _MAX_FAILED_STARTS:
            raise SetupError(reason)
        log.error("A worker failed to start: %s", reason, extra=build_log_fields(worker=index))

    async def _run_worker(self, index: int, *, is_first_attempt: bool) -> bool:
        """Run one process until it is lost, and return whether it made progress. Raise if it fails to start."""
        compute = replace(self.config.compute, devices=self.devices or self.config.compute.devices)
        spawned_at = time.monotonic()
        process = await WorkerProcess.spawn(WorkerConfig(compute, index))
        worker, receiver = WorkerState(process.send, {}), None
        try:
            started = await process.receive(self._start_timeout)
            if isinstance(started, WorkerStartFailed):
                raise SetupError(started.reason)
            receiver = asyncio.create_task(self._receive_outputs(index, process, worker))
            if not self.loaded.is_set():
                for name, spec in self.config.models.items():
                    worker.models[name] = await worker.run_command(LoadModel(name, spec))
                start_seconds = time.monotonic() - spawned_at
                self._start_timeout = self.config.limits.hang_timeout + _START_TIMEOUT_FACTOR * start_seconds
                self._mark_loaded(started.devices, self.registry.prepare_models(worker.models))
                errors = {}
            else:
                errors = await self._restore_models(index, worker)
            worker.raise_if_lost()
            self._check_start_errors(errors | self.registry.find_mismatches(worker), is_first_attempt=is_first_attempt)
            self.registry.add_worker(worker, errors)
            self._failed_start_counts[index] = 0
            return await receiver
        finally:
            if receiver:
                receiver.cancel()
            await process.kill()

    async def _restore_models(self, index: int, worker: WorkerState) -> dict[str, str]:
        """Give a starting worker the loaded models, which may change meanwhile. Return each failure's reason."""
        errors: dict[str, str] = {}
        attempts: dict[str, ServedModel | None] = {}  # The served model at the time of each name's last attempt.
        crashes = self._restore_crashes[index]
        while names := [name for name in (*attempts, *self.models) if attempts.get(name) is not self.models.get(name)]:
            name = names[0]
            attempts[name] = self.models.get(name)
            errors.pop(name, None)
            if name in worker.models:
                await worker.unload_model(name, self.config.limits.load_timeout)
            if name not in self.models:
                continue
            if len(crashes[name]) >= _MAX_RESTORE_CRASHES:
                errors[name] = f"The worker {crashes[name][-1]} while loading it"
                continue
            entry = self.registry.entries[name]
            timeout = self._start_timeout + _START_TIMEOUT_FACTOR * entry.load_seconds
            try:
                worker.models[name] = await worker.run_command(LoadModel(name, entry.spec), timeout)
            except SetupError as error:
                errors[name] = str(error)
            except WorkerLostError as error:
                crashes[name] += [str(error)] * (_MAX_RESTORE_CRASHES if isinstance(error, CommandTimeoutError) else 1)
                if self.config.model_dir or len(self.config.models) > 1:
                    self._failed_start_counts[index] -= 1  # The model is to blame, and must not end the server.
                raise
        crashes.clear()
        return errors

    def _check_start_errors(self, errors: dict[str, str], *, is_first_attempt: bool) -> None:
        """Raise if a worker lacks a configured model at start-up, or later lacks every model that the server has."""
        reasons = [errors[name] for name in self.config.models if name in errors]
        if reasons and (is_first_attempt or (len(reasons) == len(self.config.models) and not self.config.model_dir)):
            raise SetupError(reasons[0])

    async def _receive_outputs(self, index: int, process: WorkerProcess, worker: WorkerState) -> bool:
        made_progress = False
        try:
            while True:
                timeout = self._get_hang_timeout(worker)
                output = await process.receive(timeout)
                self.metrics.memory.labels(index).set(output.memory_bytes)
                self._process_output(worker, output)
                made_progress = made_progress or bool(output.events)
                _check_background_threads(output, timeout, worker.command_timeout)
        except WorkerLostError as error:
            if worker in self.dispatcher.workers:
                log.error("A worker %s", error, extra=build_log_fields(worker=index, requests=len(worker.assigned)))
                self.registry.remove_worker(worker)
            worker.mark_lost(error)
            return made_progress

    def _get_hang_timeout(self, worker: WorkerState) -> float:
        if worker not in self.dispatcher.workers:
            return worker.command_timeout or self._start_timeout
        step_timeout = max(map(get_step_timeout, worker.models.values()), default=0)
        factor = _LOADING_TIMEOUT_FACTOR if worker.command_timeout else 1
        return factor * self.config.limits.hang_timeout + step_timeout


def get_step_timeout(model: ServedModel) -> float:
    """Return the seconds that a step may take beyond `hang_timeout`: attention is quadratic in the token count."""
    info = model.info
    reference_pixel_count = info.max_reference_images * info.reference_rule.area if info.reference_rule else 0
    max_area = _MAX_OUTPUT_AREA + reference_pixel_count / (info.width * info.height)
    return _STEP_TIMEOUT_MARGIN * max_area**2 * model.max_step_seconds


def _check_background_threads(output: EngineOutput, hang_timeout: float, command_timeout: float | None) -> None:
    if output.background_seconds > hang_timeout:
        raise WorkerLostError(f"exceeded the hang timeout of {hang_timeout:.0f} s in an encoder or decoder call")
    if output.paused_seconds > hang_timeout:
        raise CommandTimeoutError(f"exceeded the hang timeout of {hang_timeout:.0f} s")
    if command_timeout and output.command_seconds > command_timeout:
        raise CommandTimeoutError(f"exceeded the load timeout of {command_timeout:.0f} s")
