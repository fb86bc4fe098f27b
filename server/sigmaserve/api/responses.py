"""Helpers for JSON responses that contain images, and for describing request bodies in OpenAPI."""

import json
import secrets
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

JSON_MEDIA_TYPE = "application/json"
RESPONSE_CHUNK_BYTES = 2**18
_FILE_MARKER = secrets.token_hex(16)  # It is never sent, so no text of a client contains it.


@dataclass(frozen=True)
class Base64:
    """The JSON string `prefix + base64(data)`. `prefix` must be ASCII that needs no escaping."""

    data: bytes
    prefix: str = ""


class JsonChunks:
    """The bytes of `prefix + json(document) + suffix`, in chunks of about `RESPONSE_CHUNK_BYTES`.

    Each `Base64` in the document is encoded during iteration, so a response holds no copy of its images.
    """

    def __init__(self, document: dict[str, Any], prefix: str = "", suffix: str = "") -> None:
        files: list[bytes] = []

        def replace_file(value: Base64) -> str:
            files.append(value.data)
            return value.prefix + _FILE_MARKER

        text = json.dumps(document, default=replace_file, allow_nan=False, check_circular=False, separators=(",", ":"))
        self._texts = f"{prefix}{text}{suffix}".encode().split(_FILE_MARKER.encode())  # One more than there are files.
        self._files = files
        self.byte_count = sum(map(len, self._texts)) + sum((len(file) + 2) // 3 * 4 for file in files)

    def __iter__(self) -> Iterator[bytes]:
        step = RESPONSE_CHUNK_BYTES // 4 * 3  # A multiple of 3 bytes encodes without padding.
        chunk = bytearray(self._texts[0])
        for file, text in zip(self._files, self._texts[1:], strict=True):
            for start in range(0, len(file), step):
                chunk += b64encode(file[start : start + step])
                if len(chunk) >= RESPONSE_CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
            chunk += text
        yield bytes(chunk)


class StreamedJsonResponse(Response):
    """A JSON response, with a Content-Length, whose document may contain `Base64` values."""

    media_type = JSON_MEDIA_TYPE

    def __init__(self, document: dict[str, Any]) -> None:
        self._chunks = JsonChunks(document)
        super().__init__(headers={"Content-Length": str(self._chunks.byte_count)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        unsent_count = self._chunks.byte_count
        for chunk in self._chunks:
            unsent_count -= len(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": unsent_count > 0})


def describe_request_body(
    schema: dict[str, Any], examples: dict[str, Any] | None = None, media_type: str = JSON_MEDIA_TYPE
) -> dict[str, Any]:
    """Return a route's `openapi_extra`. FastAPI cannot infer it, since routes read their bodies with `BodyReader`."""
    content = {"schema": schema, "examples": {title: {"value": value} for title, value in (examples or {}).items()}}
    return {"requestBody": {"required": True, "content": {media_type: content}}}
