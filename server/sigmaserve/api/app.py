"""Builds the FastAPI application."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from sigmaserve.api.a1111 import generation as a1111_generation
from sigmaserve.api.a1111 import listings as a1111_listings
from sigmaserve.api.dependencies import RequestContext
from sigmaserve.api.errors import describe_errors
from sigmaserve.api.middleware import STATIC_PREFIX, RequestMiddleware
from sigmaserve.api.routes import adapters, generate, models, openai, predictions, status
from sigmaserve.jobs.manager import JobManager
from sigmaserve.service.service import Service
from sigmaserve_models.utils.errors import SetupError

_DOCS_ASSET_PATH = f"{STATIC_PREFIX}docs"
_PLAYGROUND_DIRECTORY = Path(__file__).parents[1] / "playground"
_PLAYGROUND_CSP = "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'"
_NO_CACHE = {"Cache-Control": "no-cache"}


class _RevalidatedFiles(StaticFiles):
    """Without this header, a browser could mix cached modules with those of an upgraded server."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_NO_CACHE)
        return response


def create_app(service: Service) -> FastAPI:
    """Return the application. A route's `name=` fixes its released OpenAPI operationId and summary."""
    app = FastAPIOffline(
        title="sigmaserve",
        summary="An inference server for diffusion image generation.",
        version=version("sigmaserve"),
        servers=[{"url": "."}],  # Relative to /openapi.json, so it holds behind a proxy's path prefix.
        docs_url=None,
        redoc_url=None,
        static_url=_DOCS_ASSET_PATH,
        separate_input_output_schemas=False,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: _reraise_to_middleware},
    )
    app.state.service = service
    app.state.jobs = JobManager(service)
    app.state.a1111_states = {}
    # The middleware checks the API key. This dependency only declares it in the schema, for "Authorize" in /docs.
    security = [Depends(HTTPBearer(auto_error=False))] if service.tenants.requires_key else []
    for module in (generate, openai, predictions, a1111_generation, a1111_listings, models, adapters, status):
        app.include_router(module.router, dependencies=security, responses=describe_errors(401))
    app.include_router(status.health_router)
    app.add_api_route("/", _get_playground, include_in_schema=False)
    app.add_api_route("/docs", _get_docs, include_in_schema=False)
    app.mount(f"{STATIC_PREFIX}playground", _RevalidatedFiles(directory=_PLAYGROUND_DIRECTORY))
    app.add_middleware(_bypass_routing)
    paths = app.openapi()["paths"]
    _check_root_path(service.config.root_path, [*paths, "/docs", "/openapi.json", STATIC_PREFIX])
    app.add_middleware(RequestMiddleware, service, paths)
    if origins := service.config.cors_origins:  # Outermost, so that a preflight needs no key and errors get headers.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # OpenAI's and Replicate's clients send headers of their own.
            expose_headers=("Retry-After", "X-Request-Id", "X-Seed", "X-Should-Retry"),
            allow_private_network=True,
        )
    return app


def _check_root_path(root_path: str, route_paths: list[str]) -> None:
    """Otherwise a path would have two meanings, depending on whether the proxy has stripped the prefix."""
    if root_path and (path := next((each for each in route_paths if f"{each}/".startswith(f"{root_path}/")), None)):
        raise SetupError(f"--root-path {root_path} is a prefix of the route {path}; choose another")


def _bypass_routing(app: ASGIApp) -> ASGIApp:
    """Call the handler of `POST /generate` directly: FastAPI's layers would add a fifth to its CPU time."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_generate = scope["path"] == "/generate" and scope["method"] == "POST"
        respond = await generate.generate_images(RequestContext(Request(scope, receive))) if is_generate else app
        await respond(scope, receive, send)

    return handle_request


async def _get_playground() -> FileResponse:
    headers = {"Content-Security-Policy": _PLAYGROUND_CSP, **_NO_CACHE}
    return FileResponse(_PLAYGROUND_DIRECTORY / "index.html", headers=headers)


async def _get_docs() -> HTMLResponse:
    """Every URL is relative, so that the page works behind a proxy's path prefix with no configuration."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="sigmaserve - Swagger UI",
        swagger_js_url=f".{_DOCS_ASSET_PATH}/swagger-ui-bundle.js",
        swagger_css_url=f".{_DOCS_ASSET_PATH}/swagger-ui.css",
        swagger_favicon_url=f".{_DOCS_ASSET_PATH}/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


async def _reraise_to_middleware(request: Request, error: Exception) -> NoReturn:
    """Replace FastAPI's handler, so that `RequestMiddleware` builds every error response."""
    raise error
