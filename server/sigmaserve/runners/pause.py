"""Lets a model that warms up beside running requests have the device to itself for a moment."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

PauseFunction = Callable[[], contextlib.AbstractContextManager[None]]

# Set only on the thread that loads models while an engine serves.
pause_function: ContextVar[PauseFunction] = ContextVar("pause_function", default=contextlib.nullcontext)


@contextlib.contextmanager
def pause_serving() -> Iterator[None]:
    """Pause the steps, encoders and decoders of all other models. It is reentrant, and can decorate a function.

    A measurement would include their work, and their synchronization would invalidate a graph capture.
    """
    with pause_function.get()():
        token = pause_function.set(contextlib.nullcontext)
        try:
            yield
        finally:
            pause_function.reset(token)
