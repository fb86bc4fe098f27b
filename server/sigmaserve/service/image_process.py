"""Child processes that decode and encode large images for the API process.

Pillow holds the GIL for up to half a second on a large image, so a thread would block the event loop. A process can
also be killed when its request is cancelled, and a decoder that crashes fails only its own request.
"""

import contextlib
import multiprocessing.connection
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from sigmaserve.errors import ApiError, RequestFailedError
from sigmaserve.executor.process import get_child_environment
from sigmaserve.logs import configure_logging
from sigmaserve.service.cancellation import raise_if_cancelled

Result = TypeVar("Result")

_POLL_SECONDS = 0.05


class _ImageProcess:
    """Runs one call at a time. It exits when its socket closes."""

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            command = [sys.executable, "-P", "-m", __name__]
            self.popen = subprocess.Popen(
                command, stdin=child_socket.fileno(), env=get_child_environment(), start_new_session=True
            )

    def call(self, function: Callable[[], Any]) -> Any:
        """Return (error, result). With a file, pickle transfers large buffers without a copy and without the GIL."""
        with self._socket.makefile("rwb") as stream:
            pickle.dump(function, stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()
            while not multiprocessing.connection.wait([self._socket], _POLL_SECONDS):
                raise_if_cancelled()
            return pickle.load(stream)

    def kill(self) -> None:
        self._socket.close()
        self.popen.kill()
        self.popen.wait()


class _ThreadState(threading.local):
    is_enabled = False
    process: _ImageProcess | None = None


_thread_state = _ThreadState()


def enable_image_process() -> None:
    """Give the calling thread an image process, which starts on first use."""
    _thread_state.is_enabled = True


def has_image_process() -> bool:
    return _thread_state.is_enabled


def call_in_image_process(function: Callable[[], Result]) -> Result:
    """Call `function`, which must be picklable, in this thread's image process. A thread with none calls it itself."""
    if not has_image_process():
        return function()
    if (process := _thread_state.process) is None or process.popen.poll() is not None:
        process = _thread_state.process = _ImageProcess()
    result: Result
    try:
        error, result = process.call(function)
    except (EOFError, OSError, pickle.UnpicklingError):
        process.kill()
        message = f"The process that decodes large images ended with code {process.popen.returncode}."
        raise RequestFailedError("worker_crashed", message) from None
    except BaseException:
        process.kill()
        raise
    if error:
        raise _restore_error(*error)
    return result


def _restore_error(error_class: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    """Pickle would call the constructor with `args`, which the subclasses of `ApiError` do not accept."""
    error = error_class.__new__(error_class, *arguments)
    vars(error).update(attributes)
    return error


def _call_and_catch(function: Callable[[], Any]) -> tuple[Any, Any]:
    try:
        return None, function()
    except ApiError as error:
        return (type(error), error.args, vars(error)), None
    except Exception:
        return (RuntimeError, (traceback.format_exc(),), {}), None


def _serve_calls() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Only the API process knows when a drain has finished.
    configure_logging()
    with (
        contextlib.suppress(EOFError, OSError, pickle.UnpicklingError),
        socket.socket(fileno=0).makefile("rwb") as file,
    ):
        while True:
            pickle.dump(_call_and_catch(pickle.load(file)), file, pickle.HIGHEST_PROTOCOL)
            file.flush()


if __name__ == "__main__":
    _serve_calls()
