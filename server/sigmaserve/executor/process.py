"""The executor's handle on one worker process and its socket."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import sys
from typing import Any

from sigmaserve.executor.worker_state import WorkerLostError
from sigmaserve.protocol import HEADER, InputEncoder, WorkerConfig, WorkerInput, decode_message

# A timeout counts poll intervals instead of elapsed time, so that a system suspend is not mistaken for a hang.
_POLL_SECONDS = 0.5
_KILL_TIMEOUT_SECONDS = 2
_SECRET_VARIABLES = ("SIGMASERVE_API_KEY", "SIGMASERVE_JOB_STORE", "PGPASSWORD")


class _ReceiveTimeoutError(Exception):
    """`TimeoutError` is an `OSError`, which means that the socket has failed."""


class WorkerProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._encoder = InputEncoder()
        self._unsent: list[bytes] = []
        self._remaining_seconds = math.inf  # Until the running `receive` times out.
        self._poll_timeout()

    @classmethod
    async def spawn(cls, config: WorkerConfig) -> "WorkerProcess":
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working directory out of sys.path.
                *(sys.executable, "-P", "-m", "sigmaserve.worker", str(child_socket.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                env=get_child_environment(),
                start_new_session=True,  # Ctrl-C signals the terminal's whole foreground process group.
            )
        worker = cls(process, *await asyncio.open_connection(sock=parent_socket, limit=2**22))
        worker.send(config)
        return worker

    def send(self, message: WorkerConfig | WorkerInput) -> None:
        """Send without blocking. If the worker is dead, the next `receive` raises."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(self._encoder.encode_message(message))

    async def receive(self, timeout_seconds: float) -> Any:
        """Return the next message. Raise `WorkerLostError` if the worker exits or the timeout expires."""
        self._remaining_seconds = timeout_seconds
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return decode_message(await self._reader.readexactly(size))
        except _ReceiveTimeoutError:
            raise WorkerLostError(f"sent no message within the hang timeout of {timeout_seconds:.0f} s") from None
        except (EOFError, OSError):
            await self._wait_for_exit(_POLL_SECONDS)  # Killing a process while it exits can lose its exit code.
            raise WorkerLostError(_describe_exit(await self.kill())) from None
        finally:
            self._remaining_seconds = math.inf

    async def kill(self) -> int | None:
        """Send SIGKILL: a worker has no state to save. Return the exit code, or None if a driver blocks the exit."""
        self._writer.transport.abort()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._wait_for_exit(_KILL_TIMEOUT_SECONDS)
        return self._process.returncode

    async def _wait_for_exit(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._process.wait()

    def _flush(self) -> None:
        """Send the messages of one iteration of the event loop in one system call."""
        messages, self._unsent = self._unsent, []
        if not self._writer.is_closing():
            self._writer.write(b"".join(messages))

    def _poll_timeout(self) -> None:
        self._remaining_seconds -= _POLL_SECONDS
        if self._remaining_seconds < 0:
            self._reader.set_exception(_ReceiveTimeoutError())
        elif not self._writer.is_closing():
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll_timeout)


def get_child_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}


def _describe_exit(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL, possibly from the out-of-memory killer"
    if exit_code is not None and exit_code < 0:
        return f"was terminated by a signal ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"
