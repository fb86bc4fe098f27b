"""The `Executor` base class: the request bookkeeping that does not depend on where the engines run."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace

from sigmaserve.config import ServerConfig
from sigmaserve.errors import ApiError, FieldError, RequestFailedError, UnavailableError
from sigmaserve.executor.dispatcher import Dispatcher
from sigmaserve.executor.model_registry import ModelRegistry, PrepareModels, ServedModels
from sigmaserve.executor.request_state import RequestState
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.metrics import Metrics
from sigmaserve.protocol import EngineOutput, EngineRequest, RequestFailed, SampleFinished
from sigmaserve.tenant import Tenant
from sigmaserve_models.sampling.samplers import SamplerStep


class Executor(ABC):
    """Runs engine requests on workers. A subclass starts the workers and carries their messages."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.dispatcher = dispatcher = Dispatcher(config.limits)
        self.loaded = asyncio.Event()  # Set once `devices` is known, and the configured models are loaded.
        self.devices: tuple[str, ...] = ()
        self._failure_message: str | None = None
        self.metrics = Metrics()
        self.registry = registry = ModelRegistry(config, dispatcher, self.metrics)
        self.models = registry.served
        self.metrics.queue_depth.set_function(
            lambda: dispatcher.get_queue_depth() + registry.count_waiting_images().total
        )
        self.metrics.waiting_work.set_function(dispatcher.get_remaining_seconds)
        self.metrics.workers_ready.set_function(lambda: len(dispatcher.workers))

    @abstractmethod
    async def run(self, prepare_models: PrepareModels) -> None:
        """Run the workers until cancelled. Raise `SetupError` if none can serve."""

    def check_live(self) -> None:
        """Raise `UnavailableError` if the executor has failed permanently."""
        if self._failure_message:
            raise UnavailableError("broken", self._failure_message)

    def submit(self, request: EngineRequest, tenant: Tenant) -> RequestState:
        """Queue a request. Raise `OverloadedError` if the queue is full."""
        self.check_live()
        model = self.models[request.model]
        if not request.table.steps and model.info.has_safety_checker:
            # The safety checker must see the source image too, so an identity step takes it through a worker.
            sigma = model.info.preconditioner.sigma_min
            request = replace(request, table=request.table._replace(steps=(SamplerStep(sigma, sigma, a=1, b0=0),)))
        if request.table.steps:
            return self.dispatcher.add_request(request, model.estimate_image_seconds(request), tenant)
        # img2img with strength=0 returns its source image, and needs no worker.
        state = RequestState(request, 0.0, tenant)
        for index in range(request.n):
            state.add_sample(SampleFinished(request.id, index, None, 0.0))
        state.mark_ended()
        return state

    def abort(self, state: RequestState) -> None:
        """Remove a request from the queue and the workers, unless it has already ended."""
        if not state.ended.is_set():
            self.dispatcher.end_request(state.request.id)
            self.dispatcher.dispatch()

    def _mark_loaded(self, devices: tuple[str, ...], models: ServedModels) -> None:
        self.devices = devices
        self.registry.add_initial_models(models)
        self.loaded.set()

    def _mark_failed(self, message: str) -> None:
        """Fail all queued and future requests."""
        self._failure_message = message
        self.registry.close(message)
        for request_id in list(self.dispatcher.requests):
            self.dispatcher.end_request(request_id, UnavailableError("broken", message))

    def _process_output(self, worker: WorkerState, output: EngineOutput) -> None:
        """Update the request states and the metrics, then refill the workers."""
        self.metrics.evaluations.inc(sum(output.batch_sizes))
        for batch_size in output.batch_sizes:
            self.metrics.batch_size.observe(batch_size)
        for progress in output.progress:
            if state := self.dispatcher.requests.get(progress.request_id):
                state.update_progress(progress)
        image_counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        for event in output.events:
            if isinstance(event, RequestFailed):
                self.dispatcher.end_request(event.request_id, _to_api_error(event))
            elif state := self.dispatcher.finish_sample(worker, event):
                image_counts[state.tenant.name, state.request.model] += 1
                if not state.unfinished_count:
                    self.metrics.queue_seconds.observe(state.queue_seconds)
                    self.metrics.compute_seconds.observe(state.compute_seconds)
        for (tenant_name, model), image_count in image_counts.items():
            self.metrics.images.labels(model).inc(image_count)
            if self.config.api_keys:
                self.metrics.tenant_images.labels(tenant_name, model).inc(image_count)
        for result in output.command_results:
            worker.finish_command(result)
        self.dispatcher.dispatch()
        self.registry.notify()


def _to_api_error(event: RequestFailed) -> ApiError:
    if field := {"invalid_lora": "loras", "invalid_controlnet": "controlnets"}.get(event.code):
        return FieldError(field, event.message, event.code)
    return RequestFailedError(event.code, event.message)
