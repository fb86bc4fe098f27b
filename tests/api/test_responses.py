"""JSON that is encoded in chunks."""

import json
from base64 import b64encode

import pytest

from sigmaserve.api.responses import RESPONSE_CHUNK_BYTES, Base64, JsonChunks


@pytest.mark.parametrize("size", [0, 1, 2, RESPONSE_CHUNK_BYTES // 4 * 3, 1_000_001])
def test_chunks_are_small_and_form_the_document(size):
    data = (bytes(range(251)) * 4000)[:size]
    document = JsonChunks({"text": "é\u2028", "files": [Base64(data), Base64(data, "data:,")]})
    chunks, encoded = list(document), b64encode(data).decode()
    assert json.loads(b"".join(chunks)) == {"text": "é\u2028", "files": [encoded, f"data:,{encoded}"]}
    assert sum(map(len, chunks)) == document.byte_count
    assert all(0 < len(chunk) <= 2 * RESPONSE_CHUNK_BYTES for chunk in chunks)
