"""Server-sent event (SSE) responses."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse
from starlette.types import Receive, Scope, Send

from sigmaserve.api.errors import handle_error
from sigmaserve.api.responses import JsonChunks

Event = tuple[str, dict[str, Any]]  # The event's name and its JSON data, which may contain `Base64` values.
Events = AsyncGenerator[Event, None]

SSE_MEDIA_TYPE = EventSourceResponse.media_type
# Starlette's default Content-Type would append a charset. X-Accel-Buffering disables nginx's response buffering.
_HEADERS = {"Content-Type": SSE_MEDIA_TYPE, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_KEEPALIVE_INTERVAL_SECONDS = 15  # Proxies close a silent connection, typically after 30 or 60 s.


class EventStreamResponse(EventSourceResponse):
    """Streams `events`. If they raise, the stream ends with an `error` event that holds the error body.

    FastAPI encodes events only for generator routes. These routes choose between JSON and SSE per request, and
    reject a request with its status before the stream starts, so they return this response instead.
    """

    def __init__(self, events: Events, scope: Scope) -> None:
        self._events = _append_error_event(events, scope)
        self._write_lock = asyncio.Lock()  # Keeps a comment from splitting the chunks of an event.
        super().__init__((), headers=_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette's disconnect listener is skipped: `RequestContext` aborts the handle, which ends the events.
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        keepalive_task = asyncio.create_task(self._send_comments(send))
        try:
            async for name, data in self._events:
                await self._send_chunks(send, JsonChunks(data, prefix=f"event: {name}\ndata: ", suffix="\n\n"))
        finally:
            keepalive_task.cancel()
            await self._events.aclose()
        await send({"type": "http.response.body"})

    async def _send_comments(self, send: Send) -> None:
        while True:
            await asyncio.sleep(_KEEPALIVE_INTERVAL_SECONDS)
            await self._send_chunks(send, [KEEPALIVE_COMMENT])

    async def _send_chunks(self, send: Send, chunks: Iterable[bytes]) -> None:
        async with self._write_lock:
            for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _append_error_event(events: Events, scope: Scope) -> Events:
    async with contextlib.aclosing(events):
        try:
            async for event in events:
                yield event
        except Exception as error:
            yield "error", handle_error(error, scope)[0]
