"""The backend of a bulk run, and its implementation by a `Service` in this process."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, Protocol

from sigmaserve.config import NO_QUEUE_LIMITS, ServerConfig
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve.service.service import Service


class Client(Protocol):
    """Methods take request fields and raise `ApiError`. The caller retries if its `retry_after` is set."""

    async def resolve(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Validate a request, and return its description: the response of `POST /resolve`."""

    async def get_capacity(self, model: str) -> tuple[int, int]:
        """Return the number of images that saturates all devices, and the maximum per request."""

    async def generate(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[EncodedImage]]:
        """Return the request's description and its images."""


class ServiceClient:
    """Calls a running `Service` on the current event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def resolve(self, fields: dict[str, Any]) -> dict[str, Any]:
        return (await self._service.resolve(parse_fields(fields.items()))).describe()

    async def get_capacity(self, model: str) -> tuple[int, int]:
        return self._service.get_full_batch_size(model), self._service.config.limits.max_images

    async def generate(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[EncodedImage]]:
        async with self._service.submit(parse_fields(fields.items())) as handle:
            return handle.processed.describe(), await handle.get_images()


@contextlib.asynccontextmanager
async def open_service_client(config: ServerConfig) -> AsyncIterator[ServiceClient]:
    """Start worker processes. The queue is unlimited, because a bulk run bounds its own concurrency."""
    async with Service(replace(config, limits=NO_QUEUE_LIMITS)).start() as service:
        yield ServiceClient(service)
