"""Cooperative cancellation. A thread cannot be interrupted, so long computations call `raise_if_cancelled`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from sigmaserve.errors import RequestFailedError

Result = TypeVar("Result")

_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


class RequestCancelledError(RequestFailedError):
    def __init__(self) -> None:
        super().__init__("cancelled", "The request was cancelled.")


def call_cancellable(function: Callable[[], Result], is_cancelled: Callable[[], bool]) -> Result:
    """Call `function`, within which `raise_if_cancelled` raises once `is_cancelled()` is true."""
    token = _is_cancelled.set(is_cancelled)
    try:
        return function()
    finally:
        _is_cancelled.reset(token)


def raise_if_cancelled() -> None:
    if _is_cancelled.get()():
        raise RequestCancelledError
