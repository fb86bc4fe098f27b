"""Bounds on the number of concurrent requests of a bulk run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from sigmaserve.errors import OverloadedError

T = TypeVar("T")

_INCREMENT_AFTER_OVERLOAD = 0.05  # At the server's capacity, one request in 20 is then rejected.


class AdaptiveLimiter:
    """Limits the requests in flight to the number that the servers admit, like TCP's congestion window."""

    def __init__(self, initial_limit: int) -> None:
        self._limit = float(initial_limit)
        self._increment = 1.0  # For each success, so the limit doubles in each round until the first overload.
        self._in_flight = 0
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Wait for a free slot. If the block raises `OverloadedError`, only the other requests in flight fit."""
        while self._in_flight + 1 > self._limit:
            self._released.clear()
            await self._released.wait()
        self._in_flight += 1
        try:
            yield
            self._limit += self._increment
        except OverloadedError:
            self._limit = max(1, min(self._limit, self._in_flight - 1))
            self._increment = _INCREMENT_AFTER_OVERLOAD
            raise
        finally:
            self._in_flight -= 1
            self._released.set()


async def run_concurrently(function: Callable[[T], Awaitable[None]], items: Iterable[T], concurrency: int) -> None:
    """Call `function` on each item. `items` is consumed lazily, and the first failure cancels the other calls."""
    iterator = iter(items)

    async def consume_items() -> None:
        for item in iterator:
            await function(item)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(concurrency):
            tasks.create_task(consume_items())
