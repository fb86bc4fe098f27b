"""Large JSON bodies: the limits, and files that are decoded in chunks."""

import json
import random
import tracemalloc
from base64 import b64encode, encodebytes, urlsafe_b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmaserve.errors import FieldError
from sigmaserve.service.inputs import json_reader
from sigmaserve.service.inputs.parser import load_json_pairs, parse_json

FILE = random.Random(0).randbytes(400_001)
TEXT = st.text('"\\/,:[{u0 \né😀', max_size=12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize(
    "text",
    [
        b64encode(FILE).decode(),
        "data:image/png;base64," + b64encode(FILE).decode().replace("/", r"\/").replace("+", r"\u002B"),
        encodebytes(FILE).decode().replace("\n", r"\r\n"),
        urlsafe_b64encode(FILE).decode().rstrip("="),
    ],
    ids=["plain", "escaped", "line breaks", "url-safe"],
)
def test_large_file_is_decoded(text, encoding):
    request = parse_json(rf'{{"prompt": "é\"\\", "Init-Image" : "{text}", "mask": "{text}", "n": 2}}'.encode(encoding))
    assert request.get_set_fields() == {"prompt": 'é"\\', "image": FILE, "mask": FILE, "n": 2}


@given(st.dictionaries(TEXT, TEXT | st.lists(TEXT | st.integers())), st.integers(1, 9), st.booleans())
def test_result_is_independent_of_chunk_boundaries(document, chunk_bytes, ensure_ascii):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_CHUNK_BYTES", chunk_bytes)
        assert dict(load_json_pairs(json.dumps(document, ensure_ascii=ensure_ascii).encode())) == document


def test_longest_prompts_are_accepted():
    prompt = "😀" * 20_000
    assert parse_json(json.dumps({"prompt": prompt, "negative_prompt": prompt}).encode()).prompt == prompt


@pytest.mark.parametrize(
    ("prefix", "unit", "suffix", "param", "message"),
    [
        (b"{", b'"num_inference_steps": 1, ' + b" " * 100, b'"n": 1}', None, "10000 strings"),
        (b'{"sigmas": [', b"[" * 500 + b"]" * 500 + b",", b"1]}", None, "100000 values"),
        (b'{"user": "', b"x", b'"}', "user", "user exceeds 262144 characters"),
        (b'{"class_label": "', b"1", b'"}', "class_label", "exceeds 262144 characters"),
        (b'{"', b"x", b'": 1}', None, "A string exceeds"),
        (b'{"image": ["', b"x", b'"]}', None, "A string exceeds"),
        (b'{"seed": ', b"9", b"}", None, "2097152 characters"),
        (b'{"image": "', "é".encode(), b'"}', "image", "not base64"),
        (b'{"image": "', b"\\x", b'"}', None, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_large_body_is_rejected_with_little_memory(prefix, unit, suffix, param, message):
    body = prefix + unit * (10_000_000 // len(unit)) + suffix
    tracemalloc.start()
    try:
        with pytest.raises(FieldError, match=message) as caught:
            parse_json(body)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 2
    finally:
        tracemalloc.stop()
    assert caught.value.param == param


def test_unterminated_file_is_rejected():
    with pytest.raises(FieldError, match="not valid JSON"):
        parse_json(b'{"image": "' + b64encode(FILE))
