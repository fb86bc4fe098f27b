"""Runs text encoders and VAEs concurrently with steps, since one call takes as long as several steps."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch

from sigmaserve.engine.memory import MemoryArbiter
from sigmaserve.runners.base import Device
from sigmaserve.thread_pool import FairThreadPool

Result = TypeVar("Result")


class BackgroundExecutor:
    """A single thread, so that tokenizers and caches need no locks."""

    def __init__(self, name: str, memory: MemoryArbiter) -> None:
        self._memory = memory
        self._executor = FairThreadPool(1, name)
        self._start_time: float | None = None

    def submit(self, function: Callable[[], Result], device: Device, tenant: str, *, inline: bool) -> Future[Result]:
        """Call `function` in inference mode: in the caller's thread if `inline`, which suits cheap calls."""
        if not inline:
            return self._executor.submit(partial(self._run, device.bind_to_side_stream(function)), tenant)
        future: Future[Result] = Future()
        try:
            with torch.inference_mode():
                future.set_result(self._memory.run(function))
        except Exception as error:
            future.set_exception(error)
        return future

    def get_running_seconds(self) -> float:
        """Return the age of the running call, or 0 if the thread is idle."""
        start_time = self._start_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    @torch.inference_mode()
    def _run(self, function: Callable[[], Result]) -> Result:
        return self._memory.run(partial(self._run_timed, function))

    def _run_timed(self, function: Callable[[], Result]) -> Result:
        self._start_time = time.monotonic()
        try:
            return function()
        finally:
            self._start_time = None
