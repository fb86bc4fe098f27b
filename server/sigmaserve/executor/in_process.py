"""An executor that runs the worker's engine loop on a thread of the calling process."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial

from sigmaserve.config import ServerConfig
from sigmaserve.executor.base import Executor
from sigmaserve.executor.model_registry import PrepareModels
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.protocol import WorkerConfig
from sigmaserve.worker import EngineLoop, Inbox, create_engine
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Model, Placement
from sigmaserve_models.spec import ModelSpec


class InProcessExecutor(Executor):
    """One engine on the first device. An exception in a step fails the running requests, and the engine continues."""

    def __init__(
        self, config: ServerConfig, model_loader: Callable[[ModelSpec, Placement], Model] = load_model
    ) -> None:
        """Load the models in the calling thread, where Ctrl-C can interrupt it. They stay loaded."""
        super().__init__(config)
        self._engine, backend, devices = create_engine(WorkerConfig(config.compute, 0))
        for name, spec in config.models.items():
            placement = backend.placement._replace(loaded=self._engine.get_memory_usages())
            self._engine.load_model(name, model_loader(spec, placement), spec.warmup_sizes)
        self.devices = devices[:1]
        self._inbox = Inbox()
        self._worker = WorkerState(self._inbox.put, self._engine.served_models)
        self._engine_errors: asyncio.Queue[Exception] = asyncio.Queue()  # Each one ends an engine thread.

    async def run(self, prepare_models: PrepareModels) -> None:
        self._mark_loaded(self.devices, prepare_models(self._engine.served_models))
        self.dispatcher.workers.append(self._worker)
        loop = asyncio.get_running_loop()
        while True:
            # A daemon thread does not block interpreter exit.
            thread = threading.Thread(target=self._run_engine, args=[loop], name="sigmaserve-engine", daemon=True)
            thread.start()
            try:
                error = await self._engine_errors.get()
            except asyncio.CancelledError:
                self._mark_failed("The engine has stopped.")
                self._inbox.put(None)
                thread.join()
                del self._engine  # A traceback that a notebook keeps may refer to this executor.
                raise
            thread.join()
            # The next engine thread applies the resulting aborts before its first step.
            for state in list(self._worker.assigned):
                self.dispatcher.end_request(state.request.id, error)
            self.dispatcher.dispatch()

    def _run_engine(self, loop: asyncio.AbstractEventLoop) -> None:
        call_on_loop = loop.call_soon_threadsafe
        process_output = partial(self._process_output, self._worker)
        try:
            EngineLoop(self._engine, self._inbox, lambda output: call_on_loop(process_output, output)).run()
        except Exception as error:
            call_on_loop(self._engine_errors.put_nowait, error)
        except BaseException as error:  # A SystemExit would stop the event loop if a task raised it.
            call_on_loop(self._engine_errors.put_nowait, RuntimeError(f"The engine raised {error!r}"))
