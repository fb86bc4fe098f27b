"""The worker: it runs the engine loop on one device. `main` runs it as a process."""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from sigmaserve import protocol
from sigmaserve.logs import configure_logging, log_unexpected_cause
from sigmaserve.protocol import (
    AbortRequest,
    AddRequest,
    CommandResult,
    EngineOutput,
    PauseRequest,
    WorkerConfig,
    WorkerStarted,
    WorkerStartFailed,
)
from sigmaserve_models.utils.errors import describe_error

if TYPE_CHECKING:
    from sigmaserve.engine import Engine
    from sigmaserve.engine.model_loader import ModelLoader
    from sigmaserve.runners.factory import Backend

log = logging.getLogger("sigmaserve.worker")

Inbox = queue.SimpleQueue[Any]

_HEARTBEAT_SECONDS = 0.25


def create_engine(config: WorkerConfig) -> tuple["Engine", "Backend", tuple[str, ...]]:
    """Return an engine with no model, its backend, and the resolved devices of all workers."""
    # These imports take seconds, so a worker process defers them until it monitors its parent.
    from sigmaserve.engine import Engine
    from sigmaserve.runners.factory import create_backend, resolve_devices

    devices = resolve_devices(config.compute.devices)
    backend = create_backend(devices, config.device_index, config.compute)
    return Engine(backend.create_runner), backend, devices


class EngineLoop:
    """Applies the messages in `inbox` and steps the engine, until `inbox` yields None.

    With a `loader` it also runs model commands and sends heartbeats. They come from the thread that steps, so a hung
    step stops them.
    """

    def __init__(
        self,
        engine: "Engine",
        inbox: Inbox,
        send: Callable[[EngineOutput], object],
        loader: "ModelLoader | None" = None,
    ) -> None:
        self._engine = engine
        self._inbox = inbox
        self._send = send
        self._loader = loader
        self._output = EngineOutput()
        self._sent_at = time.monotonic()

    def run(self) -> None:
        heartbeat_seconds = _HEARTBEAT_SECONDS if self._loader else None
        while True:
            try:
                message = self._inbox.get(block=not self._engine.has_unfinished_requests, timeout=heartbeat_seconds)
            except queue.Empty:
                self._step()
            else:
                if message is None:
                    return
                self._apply_message(message)
            output = self._output
            is_heartbeat_due = heartbeat_seconds and time.monotonic() - self._sent_at >= heartbeat_seconds
            if output.events or output.progress or output.command_results or is_heartbeat_due:
                self._send_output()

    def _apply_message(self, message: Any) -> None:
        match message:
            case AddRequest(request, indices):
                self._engine.add_request(request, indices)
            case AbortRequest(request_id):
                self._engine.abort_request(request_id)
            case PauseRequest():
                self._step()  # Otherwise consecutive pauses could starve the requests.
                self._pause(message)
            case CommandResult():
                self._output.command_results.append(message)
            case Exception():
                raise message
            case _:
                assert self._loader
                self._loader.submit(message)

    def _step(self) -> None:
        output = self._engine.step()
        self._output.events += output.events
        self._output.progress += output.progress
        self._output.batch_sizes += output.batch_sizes

    def _pause(self, request: PauseRequest) -> None:
        self._send_output()
        started_at = time.monotonic()
        request.started.set()
        while not request.ended.wait(_HEARTBEAT_SECONDS):
            if (seconds := time.monotonic() - started_at) >= request.max_seconds:
                return
            self._output.paused_seconds = seconds
            self._send_output()

    def _send_output(self) -> None:
        output, self._output = self._output, EngineOutput()
        output.memory_bytes = self._engine.get_memory_bytes()
        output.background_seconds = self._engine.get_background_seconds()
        output.command_seconds = self._loader.get_running_seconds() if self._loader else 0.0
        self._send(output)
        self._sent_at = time.monotonic()


class _Connection:
    """The socket to the executor. This process exits when the socket closes, so it is never orphaned."""

    def __init__(self, file_descriptor: int) -> None:
        self._socket = socket.socket(fileno=file_descriptor)
        self.inbox = Inbox()
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def send(self, message: WorkerStarted | WorkerStartFailed | EngineOutput) -> None:
        try:
            self._socket.sendall(protocol.encode_message(message))
        except OSError:
            os._exit(0)

    def _receive_messages(self) -> NoReturn:
        stream = self._socket.makefile("rb")
        try:
            while True:
                (size,) = protocol.HEADER.unpack(stream.read(protocol.HEADER.size))
                self.inbox.put(protocol.decode_message(stream.read(size)))
        finally:
            os._exit(0)


def main() -> None:
    # A service manager signals every process at once, but only the API process knows when the drain has finished.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # Otherwise torch's OpenMP threads spin after each small operation, on the cores that OpenVINO needs next.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # diffusers and transformers import these if they are installed, which takes two seconds. Serving needs neither.
    sys.modules.update(peft=None, scipy=None)  # type: ignore[call-overload]
    configure_logging()
    connection = _Connection(int(sys.argv[1]))
    # The imports create about a million long-lived objects, which frequent collections would traverse repeatedly.
    gc.set_threshold(100_000)
    try:
        engine, backend, devices = create_engine(connection.inbox.get())

        from sigmaserve.engine.model_loader import ModelLoader

        loader = ModelLoader(engine, backend, connection.inbox.put)
    except Exception as error:
        log_unexpected_cause(error)
        connection.send(WorkerStartFailed(describe_error(error)))
        os._exit(1)
    gc.set_threshold(700)
    gc.freeze()  # Before any model is loaded: a frozen one could never be freed.
    connection.send(WorkerStarted(devices))
    try:
        EngineLoop(engine, connection.inbox, connection.send, loader).run()
    except Exception:
        # A CUDA error corrupts the process's context, and a clean interpreter shutdown could hang on it.
        log.exception("The engine failed; the worker is exiting")
        os._exit(1)


if __name__ == "__main__":
    main()
