"""Reads and parses request bodies, within the limits on size, upload time and total upload memory."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from sigmaserve.api.access import get_media_type
from sigmaserve.api.errors import HttpError
from sigmaserve.api.form import FormFields, parse_form
from sigmaserve.service.admission import Upload

Parsed = TypeVar("Parsed")

_MAX_INLINE_BYTES = 2**12  # The most that is parsed on the event loop.
_MIN_CHUNK_BYTES = 2**16  # Smaller chunks are merged, so that their overhead stays negligible.


class BodyReader:
    """Reads the body of one request. Its bytes count against `upload`, also while they are parsed."""

    def __init__(self, request: Request, upload: Upload, timeout: float) -> None:
        self._request = request
        self._upload = upload
        self._timeout = timeout
        self._headers: dict[str, str] = request.scope["state"]["headers"]
        self.media_type = get_media_type(self._headers)

    async def read_json(self, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Return `parse(body)`, which runs in a thread if the body is large."""
        # This content type makes a browser send a CORS preflight request, which only `--cors-origin` approves.
        if self.media_type != "application/json":
            raise HttpError(415, "not_json", "Send a JSON body with the header Content-Type: application/json.")
        chunks = await self._read_chunks()
        if self._upload.byte_count <= _MAX_INLINE_BYTES:
            return parse(b"".join(chunks))
        return await self._upload.run_in_thread(lambda: parse(b"".join(chunks)))

    async def read_form(self, parse: Callable[[FormFields], Parsed]) -> Parsed:
        """Return `parse(fields)` of a multipart form, which runs in a thread."""
        if self.media_type != "multipart/form-data":
            raise HttpError(415, "not_a_form", "Send the image and the fields as multipart/form-data.")
        chunks = await self._read_chunks()
        return await self._upload.run_in_thread(lambda: parse(parse_form(self._headers["content-type"], chunks)))

    async def _read_chunks(self) -> Iterator[bytes]:
        """Return the body as an iterator that frees each chunk as it is consumed."""
        self._upload.check_size(int(self._headers.get("content-length", 0)))
        is_received = self._request.scope["state"].get("is_body_received")
        chunks = await (self._receive_chunks() if is_received else self._wait_for_chunks())
        chunks.reverse()
        return (chunks.pop() for _ in range(len(chunks)))

    async def _wait_for_chunks(self) -> list[bytes]:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._upload.wait_for(asyncio.create_task(self._receive_chunks()))
        except TimeoutError:
            message = f"The request body did not arrive within client_timeout={self._timeout:g} s."
            raise HttpError(408, "slow_upload", message) from None

    async def _receive_chunks(self) -> list[bytes]:
        """Growing one buffer would copy it on the event loop."""
        chunks, pending = list[bytes](), bytearray()
        while (message := await self._request.receive())["type"] == "http.request":
            self._upload.add_bytes(len(chunk := message.get("body", b"")))
            pending += chunk
            if not message.get("more_body"):
                return [*chunks, bytes(pending)]
            if len(pending) >= _MIN_CHUNK_BYTES:
                chunks.append(bytes(pending))
                pending.clear()
        raise ClientDisconnect
