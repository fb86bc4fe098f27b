"""Runs the server: binds the port, starts the workers, serves HTTP, and drains on SIGTERM or SIGINT."""

import asyncio
import contextlib
import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import uvicorn
import uvloop
from starlette.types import ASGIApp

from sigmaserve.api.access import is_loopback
from sigmaserve.api.connection import (
    SHUTDOWN_TIMEOUT_SECONDS,
    BoundedHttpProtocol,
    ConnectionLimit,
    reserve_descriptors,
)
from sigmaserve.config import ServerConfig
from sigmaserve.service.service import Service
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.utils.errors import SetupError

logger = logging.getLogger(__name__)

# While a thread runs Python code, the event loop waits this long for the GIL after each system call.
_GIL_SWITCH_SECONDS = 0.0005


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Skip uvicorn's signal handlers. They would close the port, which must return 503 during the drain."""
        yield


def run_server(config: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT. Raise `SetupError` if the server cannot start or cannot restart its workers."""
    _check_authentication(config)
    service = Service(_apply_descriptor_limit(config))
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    with _create_listener(config.host, config.port) as listener:
        uvloop.run(_serve_until_stopped(service, listener))


def _check_authentication(config: ServerConfig) -> None:
    if config.api_key and config.no_auth:
        raise SetupError("--api-key (or SIGMASERVE_API_KEY) and --no-auth are mutually exclusive")
    if config.api_keys and config.no_auth:
        raise SetupError("--api-keys (or SIGMASERVE_API_KEYS) and --no-auth are mutually exclusive")
    if not (is_loopback(config.host) or config.api_key or config.api_keys or config.no_auth):
        raise SetupError(
            f"--host {config.host} is not a loopback address, so it needs a key: "
            "set SIGMASERVE_API_KEY or --api-key, or pass --no-auth if a proxy authenticates the requests"
        )


def _apply_descriptor_limit(config: ServerConfig) -> ServerConfig:
    max_connections = reserve_descriptors(config.limits.max_connections)
    if max_connections < config.limits.max_connections:
        logger.warning("The hard limit on open files (ulimit -Hn) allows only max_connections=%d", max_connections)
    return replace(config, limits=replace(config.limits, max_connections=max_connections))


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise SetupError(f"Cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


async def _serve_until_stopped(service: Service, listener: socket.socket) -> None:
    loop, stop_requested = asyncio.get_running_loop(), asyncio.Event()
    drain_task = asyncio.create_task(_drain_when_requested(service, stop_requested))

    def handle_sigint() -> None:
        if stop_requested.is_set():
            loop.call_soon(drain_task.cancel)  # Deferred, so that the drain starts first and aborts the requests.
        stop_requested.set()

    # `make` and service managers may forward a second SIGTERM, so only SIGINT cancels the drain.
    loop.add_signal_handler(signal.SIGTERM, stop_requested.set)
    loop.add_signal_handler(signal.SIGINT, handle_sigint)

    service_task = asyncio.create_task(service.run())
    await asyncio.sleep(0)  # Spawn the first worker, so that it loads while the application is imported and built.
    from sigmaserve.api.app import create_app

    app = create_app(service)
    http_server = _create_http_server(app, service)
    gc.freeze()  # Otherwise a full collection traverses every imported object and delays health checks.
    http_task = asyncio.create_task(http_server.serve([listener]))
    jobs_task = asyncio.create_task(app.state.jobs.run())
    log_task = asyncio.create_task(_log_startup(service, listener))
    try:
        done, _ = await asyncio.wait([service_task, http_task, drain_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        http_server.should_exit = True
        for task in (jobs_task, service_task, log_task, drain_task):
            task.cancel()
        await asyncio.wait([jobs_task, service_task, http_task])
    for task in done:
        task.result()


def _create_http_server(app: ASGIApp, service: Service) -> _HttpServer:
    connection_limit = ConnectionLimit(service.config.limits.max_connections)
    config = uvicorn.Config(
        app,
        http=partial(BoundedHttpProtocol, connection_limit),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=math.ceil(service.config.limits.client_timeout),
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS + 2,  # Each connection aborts itself before that.
    )
    return _HttpServer(config)


async def _log_startup(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("Listening at %s; loading the models", url)  # testing/server.py reads the port from this line.
    await service.executor.loaded.wait()
    for name, model in service.models.items():
        logger.info("Loaded %s: %s (%s, %s)", name, model.info.describe(), model.runner, model.precision)
    if service.config.model_dir:
        count = len(await service.catalog.list_entries(DEFAULT_TENANT)) - len(service.config.models)
        logger.info("%s has %d further models, which load on first use", service.config.model_dir, count)
    logger.info("Ready at %s on %s", url, ", ".join(service.executor.devices))


async def _drain_when_requested(service: Service, stop_requested: asyncio.Event) -> None:
    await stop_requested.wait()
    logger.info("Finishing accepted requests; Ctrl-C stops immediately")
    with contextlib.suppress(asyncio.CancelledError):
        await service.drain()
