"""A thread pool that alternates between tenants, so that one tenant's backlog does not delay another's call."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class FairThreadPool:
    def __init__(self, thread_count: int | None, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._executor = ThreadPoolExecutor(thread_count, name, initializer)
        # The waiting calls by tenant name, the least recently served tenant first.
        self._queues: dict[str, deque[tuple[Callable[[], Any], Future[Any]]]] = {}
        self._lock = threading.Lock()

    def submit(self, function: Callable[[], Result], tenant: str) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._queues.setdefault(tenant, deque()).append((function, future))
        self._executor.submit(self._run_next_call)
        return future

    def shutdown(self) -> None:
        self._executor.shutdown(wait=False)

    def _run_next_call(self) -> None:
        with self._lock:
            queue = self._queues.pop(tenant := next(iter(self._queues)))
            function, future = queue.popleft()
            if queue:
                self._queues[tenant] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
                del function, future  # The traceback refers to this frame, and the cycle would keep the inputs alive.
