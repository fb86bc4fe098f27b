"""Recovery from running out of device memory, which steps, encoders and decoders compete for."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from sigmaserve.runners.base import is_out_of_memory

Result = TypeVar("Result")


class MemoryArbiter:
    """Lets calls run concurrently, and gives one that ran out of memory a second attempt with the device to itself."""

    def __init__(self, free_caches: Callable[[], None]) -> None:
        self._free_caches = free_caches
        self._condition = threading.Condition()
        self._running_count = 0
        self._retry_count = 0  # Waiting or running.

    @property
    def is_retrying(self) -> bool:
        """If True, `run` would block."""
        return bool(self._retry_count)

    def run(self, function: Callable[[], Result]) -> Result:
        """Call `function`, which must be safe to call again after an error, and must not itself call `run`."""
        with self._condition:
            self._condition.wait_for(lambda: not self._retry_count)
            self._running_count += 1
        try:
            return function()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        finally:
            with self._condition:
                self._running_count -= 1
                self._condition.notify_all()
        return self._run_alone(function)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for the running calls, and block new ones until the block exits."""
        with self._condition:
            self._retry_count += 1
            try:
                self._condition.wait_for(lambda: not self._running_count)
                yield
            finally:
                self._retry_count -= 1
                self._condition.notify_all()

    def _run_alone(self, function: Callable[[], Result]) -> Result:
        with self.exclusive():
            try:
                self._free_caches()
                return function()
            except Exception as error:
                if is_out_of_memory(error):
                    traceback.clear_frames(error.__traceback__)  # The frames hold the failed call's activations.
                raise
