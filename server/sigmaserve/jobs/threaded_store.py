"""Calls the job store on threads, so that the database never blocks the event loop."""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal, TypeVar

from sigmaserve.config import JobConfig
from sigmaserve.errors import JobStoreError, UnavailableError

if TYPE_CHECKING:
    from sigmaserve.jobs.store import JobStore

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Pool = Literal["read", "write", "runner", "lease"]

# A flood of one kind of call must not delay the others, least of all the renewal of leases.
_THREAD_COUNTS: dict[Pool, int] = {"read": 2, "write": 2, "runner": 2, "lease": 1}
_TIMEOUT_SECONDS = 20


class ThreadedStore:
    """The first call imports SQLAlchemy and opens the store. If that fails, the next call tries again."""

    def __init__(self, config: JobConfig) -> None:
        self.opened = asyncio.Event()
        self.available_since = math.inf  # On the monotonic clock.
        self._config = config
        self._store: JobStore | None = None
        self._open_lock = threading.Lock()
        self._pools = {name: ThreadPoolExecutor(n, f"sigmaserve-jobs-{name}") for name, n in _THREAD_COUNTS.items()}
        self._is_failing = self._is_closed = False

    async def exists(self) -> bool:
        """Return False for a SQLite file that no job has created yet."""
        path = self._config.sqlite_path
        return self.opened.is_set() or not path or await asyncio.to_thread(os.path.exists, path)

    async def call(self, pool: Pool, function: Callable[["JobStore"], Result]) -> Result:
        """Return `function(store)`. After a `JobStoreError`, its transaction may or may not have committed."""
        if not self._config.is_enabled:
            raise JobStoreError("jobs_disabled", "This server takes no jobs: it was started with --job-store none.")
        self._check_open()
        call = asyncio.get_running_loop().run_in_executor(self._pools[pool], lambda: function(self._open_store()))
        try:
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    result = await call
            except TimeoutError:
                raise JobStoreError(cause=f"No answer within {_TIMEOUT_SECONDS} s") from None
        except JobStoreError as error:
            if not self._is_failing:
                logger.warning("The job store is unavailable: %s", error.cause or error)
            self._is_failing, self.available_since = True, math.inf
            raise
        if self._is_failing and pool != "read":  # A full disk still answers reads.
            logger.info("The job store is available again")
            self._is_failing = False
        self.available_since = min(self.available_since, time.monotonic())
        self.opened.set()
        return result

    def close(self) -> None:
        """Queued and later calls raise `UnavailableError`, since the HTTP server answers for a moment longer."""
        self._is_closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False)
        if self._store:
            self._store.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnavailableError("draining", "The server is shutting down.")

    def _open_store(self) -> "JobStore":
        with self._open_lock:
            self._check_open()
            if not self._store:
                from sigmaserve.jobs.store import JobStore

                self._store = JobStore(self._config, sum(_THREAD_COUNTS.values()))
            return self._store
