"""The service behind the HTTP API, the CLI and the library. Call its methods from one event loop."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Self

from sigmaserve.config import Limits, ServerConfig
from sigmaserve.errors import FieldError, ModelChangedError, UnavailableError
from sigmaserve.executor.base import Executor
from sigmaserve.executor.model_entry import ModelEntry, ModelLease
from sigmaserve.executor.model_registry import ServedModels
from sigmaserve.executor.multiprocess import MultiprocessExecutor
from sigmaserve.protocol import ServedModel
from sigmaserve.service.adapters.controlnets import ControlNetStore
from sigmaserve.service.adapters.loras import LoraStore, has_loras
from sigmaserve.service.admission import AdmissionController, Upload
from sigmaserve.service.inputs.conditioning import check_fields_supported
from sigmaserve.service.inputs.model_defaults import attach_plans, parse_model_defaults
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.model_catalog import ModelCatalog
from sigmaserve.service.outputs.metadata import check_metadata_size
from sigmaserve.service.request_handle import Acquirer, RequestHandle
from sigmaserve.service.tenants import TenantRegistry
from sigmaserve.tenant import DEFAULT_TENANT, Tenant

# Validates a request and resolves its defaults. The last argument is the request id.
Processor = Callable[[GenerateRequest, Mapping[str, ServedModel], Limits, str], ProcessedRequest]


class Service:
    def __init__(
        self, config: ServerConfig, create_executor: Callable[[ServerConfig], Executor] = MultiprocessExecutor
    ) -> None:
        """Raise `SetupError` if a model's default request fields or the file of API keys are invalid."""
        self.config = parse_model_defaults(config)
        self.tenants = TenantRegistry(config)
        self.executor = create_executor(self.config)
        self.catalog = ModelCatalog(self.config, self.executor.registry)
        self.loras = LoraStore(config.compute)
        self.controlnets = ControlNetStore(config.compute)
        self.metrics = self.executor.metrics
        self.admission = admission = AdmissionController(config.limits)
        self.metrics.reserved_memory.set_function(lambda: admission.upload_bytes.total + admission.request_bytes.total)
        self.metrics.api_keys_valid.set_function(self.tenants.is_file_valid)

    @property
    def models(self) -> ServedModels:
        return self.executor.models

    async def run(self) -> None:
        """Run the executor until cancelled. Raise `SetupError` if it cannot serve."""
        with self.loras.open(), self.controlnets.open():
            await self.executor.run(self._prepare_models)

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[Self]:
        """Run the service for the duration of the block, which is entered once the models are loaded."""
        try:
            async with asyncio.TaskGroup() as tasks:
                executor_task = tasks.create_task(self.run())
                await self.executor.loaded.wait()
                yield self
                executor_task.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for thread_pool in self.admission.thread_pools:
                thread_pool.shutdown()

    async def drain(self) -> None:
        """Reject new requests, and wait up to `drain_timeout` for the open uploads and handles."""
        await self.admission.drain()

    def check_live(self) -> None:
        self.executor.check_live()

    def check_accepting(self, upload: Upload | None = None) -> None:
        """Requests are accepted while a worker restarts: they wait in the queue."""
        self.check_live()
        if self.admission.is_draining and not (upload and upload.is_admitted):
            raise UnavailableError("draining", "The server is shutting down.")
        if not self.executor.loaded.is_set():
            raise UnavailableError("loading", "The models are still loading.")

    def check_ready(self) -> None:
        self.check_accepting()
        if not self.executor.dispatcher.workers:
            raise UnavailableError("restarting", "No worker is healthy; a replacement is starting.")

    def get_full_batch_size(self, model: str) -> int:
        """Return the number of rows that saturates all workers."""
        return self.models[model].profile.max_batch_size * len(self.executor.devices)

    def track_upload(self, tenant: Tenant = DEFAULT_TENANT) -> contextlib.closing[Upload]:
        """Account for a request body until the block exits, or until it is passed to `submit`."""
        return contextlib.closing(Upload(self.admission, tenant))

    def submit(
        self,
        request: GenerateRequest,
        request_id: str | None = None,
        processor: Processor = process_request,
        upload: Upload | None = None,
        *,
        tenant: Tenant = DEFAULT_TENANT,
        dry_run: bool = False,
    ) -> RequestHandle:
        """Admit a request and start it. The caller must close the handle, which replaces the upload's reservation.

        A request may wait for its adapters or its model, or be validated in a thread, so its `ApiError` may be raised
        by the handle instead of by this call. With `dry_run` it is only validated.
        """
        self.check_accepting(upload)
        if request.has_images and request.strength != 0 and not dry_run:  # strength=0 queues nothing.
            self.executor.dispatcher.check_queue_depth(tenant, 1)  # Do not decode an image only to reject it.
        handle = RequestHandle(self.admission, self.executor, tenant, dry_run=dry_run)
        body_bytes, started_at = (upload.byte_count, upload.started_at) if upload else (0, time.monotonic())
        if upload:
            upload.close()
        process = partial(self._process, tenant, processor, request_id or uuid.uuid4().hex)
        try:
            # Adapters come first, so that a request for an unknown one loads no model.
            acquirers: list[Acquirer] = [self.loras.acquire] if has_loras(request) else []
            acquirers += [self.controlnets.acquire] if request.controlnets else []
            if entry := self.catalog.find_available(request.model, tenant):
                if request.controlnets and (model := self.models.get(entry.name)):  # Before gigabytes are copied.
                    check_fields_supported(GenerateRequest(controlnets=request.controlnets), entry.name, model.info)
                self._lease_model(handle, entry, request)
                request = request.model_copy(update={"model": entry.name})
            else:
                acquirers.append(self._acquire_model)
            handle.start(request, process, body_bytes, started_at, acquirers)
        except BaseException:
            handle.close()
            raise
        return handle

    async def resolve(self, request: GenerateRequest, tenant: Tenant = DEFAULT_TENANT) -> ProcessedRequest:
        """Validate a request and resolve its defaults, without running it."""
        async with self.submit(request, tenant=tenant, dry_run=True) as handle:
            return handle.processed

    async def _acquire_model(self, handle: RequestHandle, request: GenerateRequest) -> GenerateRequest:
        entry = await self.catalog.find_entry(request.model, handle.tenant)
        await self._lease_model(handle, entry, request).wait_until_granted()
        return request.model_copy(update={"model": entry.name})

    def _lease_model(self, handle: RequestHandle, entry: ModelEntry, request: GenerateRequest) -> ModelLease:
        # A larger n is rejected once the model is loaded. Until then it must not fill the queue.
        lease = self.executor.registry.acquire(entry, handle.tenant, min(request.n or 1, self.config.limits.max_images))
        handle.resources.callback(lease.release)
        return lease

    def _prepare_models(self, models: ServedModels) -> ServedModels:
        specs = {name: self.executor.registry.entries[name].spec for name in models}
        return attach_plans(replace(self.config, models=specs), models)

    def _process(
        self, tenant: Tenant, processor: Processor, request_id: str, request: GenerateRequest
    ) -> ProcessedRequest:
        name = str(request.model)
        if not (model := self.models.get(name)):  # A replaced worker could not load it again.
            raise ModelChangedError(name)
        processed = processor(request, {name: model}, self.config.limits, request_id)
        if (n := processed.engine_request.n) > (tenant.max_pending_images or n):
            raise FieldError("n", f"n={n} exceeds this key's max_pending_images={tenant.max_pending_images}.", "limit")
        check_metadata_size(processed)
        return processed
