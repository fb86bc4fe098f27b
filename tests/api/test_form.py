"""The multipart form parser."""

from base64 import b64encode

import httpx
import pytest

from sigmaserve.api.form import parse_form
from sigmaserve.errors import FieldError

FILE = bytes(range(256)) * 8000


def parse_parts(parts):
    request = httpx.Request("POST", "http://localhost", files=parts)
    return parse_form(request.headers["content-type"], request.stream)


def test_fields_keep_their_order_and_an_unused_file_input_is_dropped():
    unused_input = b'Content-Disposition: form-data; name="mask"; filename=""\r\n\r\n'
    assert parse_form("multipart/form-data; boundary=b", [b"--b\r\n%b\r\n--b--\r\nepilogue" % unused_input]) == []
    parts = [("prompt", (None, "é")), ("image", ("a.png", FILE)), ("n", (None, ""))]
    assert parse_parts(parts) == [("prompt", "é"), ("image", FILE), ("n", "")]


@pytest.mark.parametrize("name", ["image", "image[]", "images[][image_url]", "mask[image_url]"])
def test_large_base64_text_field_is_decoded(name):
    assert parse_parts([(name, (None, b"data:image/png;base64," + b64encode(FILE)))]) == [(name, FILE)]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([("user", (None, "x" * 300_000))], "user exceeds"),
        ([("user", (None, "x" * 200_000))] * 11, "characters apart from its files"),
        ([("image", b"x")] * 1200, "more than 1120 fields"),
        ([("prompt", (None, "é".encode("latin-1")))], "prompt is not valid UTF-8"),
    ],
    ids=["long field", "long fields", "many parts", "encoding"],
)
def test_invalid_form_is_rejected(parts, message):
    with pytest.raises(FieldError, match=message):
        parse_parts(parts)
