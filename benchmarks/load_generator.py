"""Closed-loop HTTP load: each client sends its next request when it receives the previous response."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import uvloop


class Response(NamedTuple):
    status: int
    body: dict[str, Any]
    seconds: float


class LoadResult(NamedTuple):
    responses: list[Response]  # In request order.
    seconds: float  # From the first request to the last response.

    @property
    def images_per_second(self) -> float:
        return sum(len(response.body["images"]) for response in self.responses) / self.seconds

    @property
    def evaluations_per_second(self) -> float:
        bodies = (response.body for response in self.responses)
        return sum(len(body["images"]) * body["evaluations"] for body in bodies) / self.seconds


def create_session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(3600))


async def send_request(session: aiohttp.ClientSession, fields: dict[str, Any]) -> Response:
    start = time.perf_counter()
    async with session.post("/generate", json=fields) as response:
        return Response(response.status, await response.json(), time.perf_counter() - start)


def run_load(url: str, requests: Sequence[dict[str, Any]], client_count: int) -> LoadResult:
    """Send `requests` from `client_count` concurrent clients, and assert that every status is 200."""
    pending = iter(enumerate(requests))
    responses = {}

    async def run_client(session: aiohttp.ClientSession) -> None:
        for index, fields in pending:
            responses[index] = await send_request(session, fields)
            assert responses[index].status == 200, responses[index]

    async def run_clients() -> LoadResult:
        async with create_session(url) as session:
            start = time.perf_counter()
            await asyncio.gather(*(run_client(session) for _ in range(client_count)))
            return LoadResult([responses[index] for index in sorted(responses)], time.perf_counter() - start)

    return uvloop.run(run_clients())
