"""The PNG writer, against Pillow's."""

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from sigmaserve.service.outputs.png import encode_png
from sigmaserve_models.utils.images import pixels_to_image
from testing.images import image_to_bytes


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (33, 17), (400, 300)])  # The last needs several IDAT chunks.
@pytest.mark.parametrize("text", [{}, {"sigmaserve": '{"seed":7}'}])
def test_png_has_the_bytes_that_pillow_writes(channels, size, text):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, channels), np.uint8)
    chunks = PngImagePlugin.PngInfo()
    for item in text.items():
        chunks.add_text(*item)
    expected = image_to_bytes(
        Image.fromarray(pixels[..., 0] if channels == 1 else pixels), pnginfo=chunks, compress_level=1
    )
    assert encode_png(pixels_to_image(pixels), text) == expected
