"""Server-sent event responses, driven as an ASGI application."""

import asyncio

from sigmaserve.api import sse
from sigmaserve.api.responses import RESPONSE_CHUNK_BYTES, Base64


def test_silent_stream_gets_comments_that_never_split_an_event(monkeypatch):
    monkeypatch.setattr(sse, "_KEEPALIVE_INTERVAL_SECONDS", 0)
    chunks, has_comment = [], asyncio.Event()

    async def generate_events():
        await has_comment.wait()
        yield "image", {"b64": Base64(bytes(3 * RESPONSE_CHUNK_BYTES))}

    async def send(message):
        chunks.append(message.get("body", b""))
        if chunks[-1].startswith(b":"):
            has_comment.set()
        await asyncio.sleep(0)  # As a full socket buffer does.

    asyncio.run(asyncio.wait_for(sse.EventStreamResponse(generate_events(), {})({}, None, send), 30))
    blocks = b"".join(chunks).split(b"\n\n")
    assert blocks[0] == b": ping"
    event = b'event: image\ndata: {"b64":"%b"}' % (b"AAAA" * RESPONSE_CHUNK_BYTES)
    assert [block for block in blocks if block != b": ping"] == [event, b""]
    assert chunks[-1] == b""
