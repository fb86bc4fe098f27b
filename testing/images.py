"""Source images and masks for img2img and inpainting, and their encodings."""

import io
import zlib
from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np
from PIL import Image

# `make_smooth_image(48, 32)`, stored rotated and with EXIF data. No dependency can encode HEIC.
HEIC_PATH = Path(__file__).with_name("rotated.heic")


def make_smooth_image(width, height, seed=0):
    """Return a random 3×3 RGB image, upsampled bicubically."""
    pixels = np.random.default_rng(seed).integers(30, 226, (3, 3, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def make_right_half_mask(width, height):
    mask = Image.new("L", (width, height))
    mask.paste(255, (width // 2, 0, width, height))
    return mask


def image_to_bytes(image, image_format="png", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_png_chunk(chunk_type, body):
    return len(body).to_bytes(4) + chunk_type + body + zlib.crc32(chunk_type + body).to_bytes(4)


def image_to_base64(image, image_format="png", **options):
    return b64encode(image_to_bytes(image, image_format, **options)).decode()


def base64_to_image(text):
    return Image.open(io.BytesIO(b64decode(text)))
