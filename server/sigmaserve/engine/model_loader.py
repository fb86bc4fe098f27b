"""Loads and unloads an engine's models on a background thread, while the engine serves its other models."""

import contextlib
import gc
import logging
import math
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import torch

from sigmaserve.engine.engine import Engine
from sigmaserve.logs import log_unexpected_cause
from sigmaserve.protocol import (
    CheckModelFit,
    CommandResult,
    LoadModel,
    ModelCommand,
    PauseRequest,
    ServedModel,
    UnloadModel,
)
from sigmaserve.runners.base import trim_host_memory
from sigmaserve.runners.buckets import capture_lock
from sigmaserve.runners.factory import Backend
from sigmaserve.runners.pause import pause_function
from sigmaserve_models.loader import load
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError, describe_error

log = logging.getLogger(__name__)

# On a CPU a pause only keeps a measurement accurate, and one step of a large model can take minutes.
_MAX_CPU_PAUSE_SECONDS = 0.5
_RELEASE_POLL_SECONDS = 0.2
_RELEASE_TIMEOUT_SECONDS = 10
# Imports and loading create about a million long-lived objects, which frequent collections would traverse repeatedly.
_LOADING_GC_THRESHOLD = 100_000
# While loading runs Python code, a step waits this long for the GIL after each tensor operation.
_LOADING_GIL_SWITCH_SECONDS = 0.0002


class ModelLoader:
    """Runs commands in order. `post` passes a message to the thread that steps the engine."""

    def __init__(
        self, engine: Engine, backend: Backend, post: Callable[[PauseRequest | CommandResult | Exception], None]
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._post = post
        self._commands = queue.SimpleQueue[ModelCommand | None]()
        self._start_time: float | None = None
        threading.Thread(target=self._run_commands, name="load", daemon=True).start()

    def submit(self, command: ModelCommand | None) -> None:
        """Queue a command. None ends the thread."""
        self._commands.put(command)

    def get_running_seconds(self) -> float:
        """Return the age of the running command, or 0 if the thread is idle."""
        start_time = self._start_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    def _run_commands(self) -> None:
        device = torch.device(self._backend.placement.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        pause_on_cpu = partial(self._pause_steps, _MAX_CPU_PAUSE_SECONDS)
        pause_function.set(pause_on_cpu if device.type == "cpu" else self._pause_device)
        while command := self._commands.get():
            self._start_time = time.monotonic()
            try:
                with capture_lock:
                    result = CommandResult(self._run_command(command))
            except BaseException as error:  # A library may even raise SystemExit.
                log_unexpected_cause(error)
                result = CommandResult(error=describe_error(error))
            try:
                if result.error or not isinstance(command, CheckModelFit):
                    _release_memory()
            except Exception as error:  # A CUDA error has corrupted the context, so the worker must be replaced.
                self._post(result)
                self._post(error)
                return
            self._start_time = None
            self._post(result)

    def _run_command(self, command: ModelCommand) -> ServedModel | bool | None:
        match command:
            case CheckModelFit(spec):
                return self._check_fit(spec)
            case LoadModel(name, spec):
                with _tune_interpreter():
                    return self._load_model(name, spec)
            case UnloadModel(name):
                self._unload_model(name)
                return None

    def _prepare_placement(self) -> Placement:
        self._engine.drop_graphs()  # The memory plan would count them as memory that is in use.
        return self._backend.placement._replace(loaded=self._engine.get_memory_usages())

    def _check_fit(self, spec: ModelSpec) -> bool:
        """Return whether the model fits beside the loaded ones with no offloading. Raise if it cannot fit alone."""
        placement = self._prepare_placement()
        try:
            return not load.plan_model(spec, placement).is_offloaded
        except SetupError:
            load.plan_model(spec, placement._replace(loaded=(), evicted=placement.loaded))
            return False

    def _load_model(self, name: str, spec: ModelSpec) -> ServedModel:
        """Warm the model up in an engine of its own, so that no error of it reaches the one that serves."""
        model = load.load_model(spec, self._prepare_placement())
        staging_engine = Engine(self._backend.create_runner)
        served = staging_engine.load_model(name, model, spec.warmup_sizes, self._engine)
        with self._pause_steps():
            self._engine.take_model(staging_engine, name)
        return served

    def _unload_model(self, name: str) -> None:
        """Wait until the model is freed. A compilation for an aborted request can delay that."""
        with self._pause_steps():
            reference = weakref.ref(self._engine.remove_model(name))
        for _ in range(round(_RELEASE_TIMEOUT_SECONDS / _RELEASE_POLL_SECONDS)):
            gc.collect()
            if not reference():
                return
            time.sleep(_RELEASE_POLL_SECONDS)
        log.warning("The memory of %s is still in use %d s after its unload", name, _RELEASE_TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def _pause_device(self) -> Iterator[None]:
        with self._pause_steps(), self._engine.pause_background():
            yield

    @contextlib.contextmanager
    def _pause_steps(self, max_seconds: float = math.inf) -> Iterator[None]:
        """Within the block, or within its first `max_seconds`, this thread alone uses the engine."""
        request = PauseRequest(max_seconds)
        self._post(request)
        request.started.wait()
        try:
            yield
        finally:
            request.ended.set()


@contextlib.contextmanager
def _tune_interpreter() -> Iterator[None]:
    thresholds, switch_seconds = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(_LOADING_GC_THRESHOLD)
    sys.setswitchinterval(_LOADING_GIL_SWITCH_SECONDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(switch_seconds)


def _release_memory() -> None:
    """Return freed memory to the system, where the memory planner looks for it."""
    with capture_lock:
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # This raises after a CUDA error, even if there is nothing to free.
        torch.cuda.empty_cache()
    trim_host_memory()
