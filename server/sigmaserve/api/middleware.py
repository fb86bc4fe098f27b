"""The outermost middleware: request ids, access checks, the request limit, flow control, errors and the access log."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from functools import cache

from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sigmaserve.api.access import authenticate, check_host, check_origin
from sigmaserve.api.connection import create_connection_limit_error
from sigmaserve.api.errors import handle_error
from sigmaserve.api.responses import RESPONSE_CHUNK_BYTES
from sigmaserve.logs import build_log_fields
from sigmaserve.service.service import Service
from sigmaserve.tenant import Tenant, Usage

logger = logging.getLogger(__name__)

STATIC_PREFIX = "/static/"
_HEALTH_PATHS = ("/health", "/health/live", "/health/ready")
# Every other path requires the API key, so a new route is authenticated by default.
_PUBLIC_PATHS = (*_HEALTH_PATHS, "/", "/docs", "/openapi.json")
_MONITORING_PATHS = (*_HEALTH_PATHS, "/metrics")
# Other requests may occupy this fraction of `max_connections`. The rest stay available for health checks and 429s.
_MAX_BUSY_FRACTION = 7 / 8


class _ResponseSender:
    """Adds the common headers, and sends a body in chunks, each once the client has read the previous one.

    So a route returns, and releases its request's memory, only when its response has nearly been sent.
    """

    def __init__(self, scope: Scope, send: Send, client_timeout: float) -> None:
        self.status = 0  # Until the response starts.
        self._state = scope["state"]
        self._send = send
        self._client_timeout = client_timeout
        self._read_deadline: float | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            extra_headers = [(b"x-request-id", self._state["id"].encode()), (b"x-content-type-options", b"nosniff")]
            await self._send({**message, "headers": [*message["headers"], *extra_headers]})
            return
        body = message.get("body", b"")
        if len(body) <= RESPONSE_CHUNK_BYTES and not message.get("more_body"):
            await self._send(message)
            return
        for start in range(0, max(1, len(body)), RESPONSE_CHUNK_BYTES):
            end = start + RESPONSE_CHUNK_BYTES
            await self._send_chunk(body[start:end], more_body=message.get("more_body", False) or end < len(body))
        if body.endswith(b"\n\n"):  # Each event of a stream has its own deadline.
            self._read_deadline = None

    async def _send_chunk(self, chunk: bytes, *, more_body: bool) -> None:
        self._read_deadline = self._read_deadline or time.monotonic() + self._client_timeout
        await self._send({"type": "http.response.body", "body": chunk, "more_body": more_body})
        if more_body:
            if time.monotonic() > self._read_deadline:  # The connection's own timer catches only a full stall.
                self._state["abort_connection"]()
            await asyncio.sleep(0)  # `send` does not yield to the event loop while the client keeps up.


class RequestMiddleware:
    """Wraps every request. Its state has `id`, `headers`, `log_fields` and, unless the path is public, `tenant`."""

    def __init__(self, app: ASGIApp, service: Service, route_paths: Iterable[str]) -> None:
        self._app = app
        self._route_paths = {*route_paths, *_PUBLIC_PATHS}
        self._config, self._metrics, self._tenants = service.config, service.metrics, service.tenants
        self._get_request_counter = cache(self._metrics.requests.labels)  # `labels` validates on each call.
        self._requests = Usage()  # In progress, apart from monitoring.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        state = scope.setdefault("state", {})
        state.update(id=secrets.token_hex(16), log_fields={})
        sender = _ResponseSender(scope, send, self._config.limits.client_timeout)
        try:
            app = self._remove_root_path(scope) if self._config.root_path else self._app
            tenant, is_counted = self._check_access(scope), scope["path"] not in _MONITORING_PATHS
            if is_counted:
                self._count_request(tenant)
            try:
                await app(scope, receive, sender)
            finally:
                self._requests.add(tenant, -is_counted)
                if context := state.pop("context", None):
                    context.close()
        except Exception as error:
            response = JSONResponse(*handle_error(error, scope))
            if not sender.status:
                await response(scope, receive, sender)
        finally:
            self._record_request(scope, sender.status, time.monotonic() - start_time)

    def _remove_root_path(self, scope: Scope) -> ASGIApp:
        """Accept a path with or without the prefix, since only some proxies strip it. Return what serves it."""
        root_path = self._config.root_path
        if scope["path"] == root_path:  # The playground's relative URLs need the trailing slash.
            scope["path"] = "/"
            return RedirectResponse(f"{root_path}/")
        if scope["path"].startswith(f"{root_path}/"):
            scope["path"] = scope["path"].removeprefix(root_path)
        return self._app

    def _check_access(self, scope: Scope) -> Tenant:
        # Starlette's `Headers` scans the list for each lookup. As there, the first of two equal names applies.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        scope["state"]["headers"], path = headers, scope["path"]
        check_host(headers, self._config)
        if scope["method"] == "POST":  # Any other method either changes nothing or needs a preflight.
            check_origin(headers, self._config.cors_origins)
        if path in _PUBLIC_PATHS or path.startswith(STATIC_PREFIX):
            return Tenant("", has_peers=self._config.api_keys is not None)
        tenant = scope["state"]["tenant"] = authenticate(headers, self._tenants)
        return tenant

    def _count_request(self, tenant: Tenant) -> None:
        max_connections = self._config.limits.max_connections
        if self._requests.get_load(tenant) + 1 > _MAX_BUSY_FRACTION * max_connections:
            raise create_connection_limit_error(max_connections)
        self._requests.add(tenant, 1)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        """Count and log the request. A path is client text, so it is recorded as its route's template, or "other"."""
        path, state = scope["path"], scope["state"]
        route = path if path in self._route_paths else getattr(scope.get("route"), "path_format", "other")
        self._get_request_counter(route, status).inc()
        if self._config.api_keys and (tenant := state.get("tenant")):
            state["log_fields"]["tenant"] = tenant.name
            self._metrics.tenant_requests.labels(tenant.name, status).inc()
        fields = build_log_fields(id=state["id"], status=status, ms=round(seconds * 1e3, 1), **state["log_fields"])
        is_polling = path in _MONITORING_PATHS and status in (200, 503)
        logger.log(logging.DEBUG if is_polling else logging.INFO, "%s %s", scope["method"], route, extra=fields)
