"""The FastAPI dependencies that connect a route handler to the service."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, TypeVar

from fastapi import Depends
from starlette.requests import ClientDisconnect, Request

from sigmaserve.api.access import get_public_host
from sigmaserve.api.body import BodyReader
from sigmaserve.errors import OverloadedError
from sigmaserve.service.admission import Reservation, Upload
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.request_handle import RequestHandle
from sigmaserve.service.service import Processor, Service
from sigmaserve.tenant import Tenant

Result = TypeVar("Result")

_LOGGED_PARAMETERS = ("model", "n", "sampler", "steps", "width", "height")


class RequestContext:
    """Owns the upload and the handles of one HTTP request, and aborts them if the client disconnects.

    `RequestMiddleware` closes it after the response is sent.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.service: Service = request.app.state.service
        self._state = request.scope["state"]
        self._state["context"] = self
        self.tenant: Tenant = self._state["tenant"]
        self._disconnected = self._state.get("disconnected") or asyncio.Future()  # Only a socket can disconnect.
        self._reservations: list[Reservation] = []
        self._queued_handle: RequestHandle | None = None
        self._upload = Upload(self.service.admission, self.tenant)
        self._add_reservation(self._upload)
        self.body = BodyReader(request, self._upload, self.service.config.limits.client_timeout)

    async def resolve(self, fields: GenerateRequest) -> ProcessedRequest:
        return (await self._open_handle(fields, process_request, dry_run=True)).processed

    async def submit(self, fields: GenerateRequest, processor: Processor = process_request) -> RequestHandle:
        """Submit `fields`, and return the handle once the request is queued. The body must have been read."""
        handle = self._queued_handle = await self._open_handle(fields, processor, dry_run=False)
        return handle

    async def wait_for(self, awaitable: Awaitable[Result]) -> Result:
        """Return the result of `awaitable`. If the client disconnects first, cancel it and raise `ClientDisconnect`."""
        task = asyncio.ensure_future(awaitable)
        try:
            await asyncio.wait([task, self._disconnected], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        """Release the reservations, and add the request's parameters and timings to its log line. Idempotent."""
        self._disconnected.remove_done_callback(self._abort_reservations)
        if handle := self._queued_handle:
            values = map(handle.processed.parameters.get, _LOGGED_PARAMETERS)
            self._state["log_fields"].update(zip(_LOGGED_PARAMETERS, values, strict=True), **handle.timings)
            self._queued_handle = None
        while self._reservations:
            self._reservations.pop().close()

    async def _open_handle(self, fields: GenerateRequest, processor: Processor, *, dry_run: bool) -> RequestHandle:
        request_id = self._state["id"]
        handle = self.service.submit(fields, request_id, processor, self._upload, tenant=self.tenant, dry_run=dry_run)
        self._add_reservation(handle)
        try:
            await handle.wait_until_processed()
        except OverloadedError:  # The route may try again, so nothing must accumulate.
            self._reservations.pop().close()
            raise
        return handle

    def _add_reservation(self, reservation: Reservation) -> None:
        self._reservations.append(reservation)
        self._disconnected.remove_done_callback(self._abort_reservations)
        self._disconnected.add_done_callback(self._abort_reservations)  # It runs too if the client has already left.

    def _abort_reservations(self, _: object) -> None:
        for reservation in self._reservations:
            reservation.abort(ClientDisconnect())


def get_base_url(request: Request) -> str:
    """Return the server's URL as this client sees it, with `--root-path` and no trailing slash."""
    is_https = request.headers.get("x-forwarded-proto", "").lower().startswith("https")
    root_path = request.app.state.service.config.root_path
    return f"{'https' if is_https else 'http'}://{get_public_host(request.headers)}{root_path}"


async def _get_tenant(request: Request) -> Tenant:
    tenant: Tenant = request.state.tenant
    return tenant


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _open_context(request: Request) -> RequestContext:
    return RequestContext(request)


ServiceDependency = Annotated[Service, Depends(_get_service)]
TenantDependency = Annotated[Tenant, Depends(_get_tenant)]
ContextDependency = Annotated[RequestContext, Depends(_open_context)]
