"""Limits on connections: their number, their timeouts and their headers. uvicorn has none that is sufficient."""

import asyncio
import itertools
import json
import math
import resource
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from sigmaserve.api.errors import build_error_body
from sigmaserve.errors import OverloadedError

SHUTDOWN_TIMEOUT_SECONDS = 3  # For responses that are still being sent after the drain.
_MAX_HEADER_BYTES = 2**16
_MAX_HEADER_COUNT = 200
_MAX_PIPELINED_REQUESTS = 8
# Added to the timeout, so that a route can respond to a slow upload with a 408 before the connection is aborted.
_GRACE_SECONDS = 1
_DESCRIPTORS_PER_CONNECTION = 2  # Its socket, and a static file that is being sent.
_RESERVED_DESCRIPTORS = 128  # For the event loop, the workers' sockets and their restarts.


def reserve_descriptors(max_connections: int) -> int:
    """Raise the soft limit on file descriptors for `max_connections`. Return how many connections the limit allows."""
    soft, hard = (math.inf if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    available = int(min(hard, _RESERVED_DESCRIPTORS + _DESCRIPTORS_PER_CONNECTION * max_connections))
    if available > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (available, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return max(_RESERVED_DESCRIPTORS // 8, (available - _RESERVED_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION)


def create_connection_limit_error(max_connections: int) -> OverloadedError:
    return OverloadedError("too_many_connections", f"The server is at its limit of max_connections={max_connections}.")


@dataclass
class ConnectionLimit:
    """The state that the connections of one server share."""

    max_connections: int
    # The connections with no request in progress, the longest idle first.
    idle: "OrderedDict[BoundedHttpProtocol, None]" = field(default_factory=OrderedDict)


class BoundedHttpProtocol(HttpToolsProtocol):
    """Aborts a connection whose client takes longer than `timeout_keep_alive` to send a request or read a response.

    A connection beyond `max_connections` replaces the longest idle one. `RequestMiddleware` keeps some idle, so a
    health check always gets a connection.

    A request's state gets `abort_connection`, the future `disconnected`, and `is_body_received`. The last two save
    each request the tasks that would wait on ASGI's `receive`.
    """

    def __init__(self, limit: ConnectionLimit, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._deadline = math.inf  # It moves several times for each request, so the timer only follows when it fires.
        self._running_cycle: RequestResponseCycle | None = None
        self._disconnected = self.loop.create_future()
        self._header_bytes = 0  # Received since the last complete headers or body data, so trailers count too.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_deadline()
        self._check_deadline()
        self._limit.idle[self] = None
        if len(self.connections) > self._limit.max_connections:
            next(filter(BoundedHttpProtocol._can_close, self._limit.idle), self)._evict()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._limit.idle.pop(self, None)
        self.cycle = self._running_cycle or self.cycle  # uvicorn would notify only the last pipelined request.
        super().connection_lost(exc)
        self._disconnected.set_result(None)

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        try:
            super().data_received(data)
        except HttpParserUpgrade as upgrade:
            self._reparse_without_upgrade(data[upgrade.args[0] :])
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request headers exceed {_MAX_HEADER_BYTES} bytes.")

    def handle_websocket_upgrade(self) -> None:
        raise  # uvicorn calls this while it handles `HttpParserUpgrade`, which holds the offset of the body.

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > _MAX_HEADER_COUNT:
            raise HttpParserError("Too many headers")  # uvicorn responds with a 400.

    def on_headers_complete(self) -> None:
        header_bytes = len(self.url) + sum(map(len, itertools.chain(*self.headers)))
        if header_bytes > _MAX_HEADER_BYTES or len(self.pipeline) >= _MAX_PIPELINED_REQUESTS:
            raise HttpParserError("Too large headers, or too many pipelined requests")
        self._header_bytes = 0
        self._limit.idle.pop(self, None)
        self.scope["state"].update(abort_connection=self.transport.abort, disconnected=self._disconnected)
        self._reset_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._clear_deadline()
        self.scope["state"]["is_body_received"] = True
        if not self.pipeline:
            self.flow.resume_reading()  # A paused transport would not notice a disconnect.
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._limit.idle[self] = None
            self._reset_deadline()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._reset_deadline()
        super().pause_writing()

    def resume_writing(self) -> None:
        if self.cycle and not self.cycle.response_complete:  # The reader now waits for the next chunk or event.
            self._clear_deadline()
        super().resume_writing()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(SHUTDOWN_TIMEOUT_SECONDS, self.transport.abort)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """Make uvicorn pass every request with an Upgrade header to `handle_websocket_upgrade`, and not start it."""
        return self.parser.get_method() != b"CONNECT"

    def _reparse_without_upgrade(self, remaining_data: bytes | memoryview) -> None:
        """httptools skips the body of an upgrade request. Java's HttpClient sends `Upgrade: h2c` by default."""
        request_line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)  # The previous one ignores all data after `Connection: close`.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
        self.data_received(b"\r\n".join([request_line, *headers, b"", remaining_data]))

    def _can_close(self) -> bool:
        return not (self.transport.is_closing() or self.transport.get_write_buffer_size())

    def _evict(self) -> None:
        """Close the connection. A client that has yet to send its first request gets a 429 as the response to it."""
        if not self.cycle:
            error = create_connection_limit_error(self._limit.max_connections)
            body = json.dumps(build_error_body(error, 429))
            headers = (
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: {error.retry_after}"
            )
            self.transport.write(
                f"HTTP/1.1 429 Too Many Requests\r\n{headers}\r\nconnection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()

    def _reset_deadline(self) -> None:
        self._deadline = self.loop.time() + self.timeout_keep_alive + _GRACE_SECONDS

    def _clear_deadline(self) -> None:
        self._deadline = math.inf

    def _check_deadline(self) -> None:
        """Run again no later than any deadline that can be set in the meantime."""
        remaining_seconds = self._deadline - self.loop.time()
        self._timer = self.loop.call_later(min(remaining_seconds, self.timeout_keep_alive), self._check_deadline)
        if remaining_seconds <= 0:
            self.transport.abort()
