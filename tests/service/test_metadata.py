"""Reading the generation parameters from image files."""

import zlib

import pytest

from sigmaserve.service.outputs.metadata import read_metadata
from tests.utils.test_image_metadata import RGB, encode_png


@pytest.mark.parametrize("text", [b'{"sigmaserve":1', b'{"sigmaserve":1}', b'{"sigmaserve":' + b"[" * 5000], ids=len)
def test_corrupt_metadata_counts_as_absent(text):
    assert read_metadata(encode_png(RGB, (b"tEXt", b"sigmaserve\0" + text))) is None


def test_metadata_is_read_beside_large_text_chunk():
    chunks = (
        (b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2**21))),
        (b"tEXt", b'sigmaserve\0{"sigmaserve":1,"parameters":{}}'),
    )
    assert read_metadata(encode_png(RGB, *chunks)) == {"sigmaserve": 1, "parameters": {}}
