"""Images from cameras and editors decode to the pixels that a viewer displays."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from sigmaserve_models.utils.images import MAX_SIDE, ImageTooLargeError, InvalidImageError, read_image, read_mask
from testing.images import image_to_bytes, make_smooth_image

RGB = make_smooth_image(48, 32)
GRAY = RGB.convert("L")


def get_max_difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first.convert("RGB"), int) - np.asarray(second.convert("RGB"))).max()


def encode_with_exif_rotation(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return image_to_bytes(image.rotate(90, expand=True), "jpeg", exif=exif, quality=100, subsampling=0)


def encode_with_bgr_profile(image):
    """Swap the red and blue channels, and embed an ICC profile that swaps them back."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    return image_to_bytes(Image.merge("RGB", image.split()[::-1]), icc_profile=profile)


# The file, the expected image, and the tolerance in 8-bit values.
DECODING_CASES = {
    "rgba": (image_to_bytes(RGB.convert("RGBA")), RGB, 0),
    "palette": (image_to_bytes(RGB.quantize()), RGB.quantize(), 0),
    "gif": (image_to_bytes(RGB.quantize(), "gif"), RGB.quantize(), 0),
    "gray": (image_to_bytes(GRAY), GRAY, 0),
    "gray-alpha": (image_to_bytes(GRAY.convert("LA")), GRAY, 0),
    "1-bit": (image_to_bytes(GRAY.convert("1")), GRAY.convert("1"), 0),
    "16-bit": (image_to_bytes(Image.fromarray(np.asarray(GRAY, np.uint16) * 257)), GRAY, 0),
    "float": (image_to_bytes(Image.fromarray(np.asarray(GRAY, np.float32) / 255), "tiff"), GRAY, 0),
    "cmyk-tiff": (image_to_bytes(RGB.convert("CMYK"), "tiff"), RGB, 0),
    "cmyk-jpeg": (image_to_bytes(RGB.convert("CMYK"), "jpeg", quality=100), RGB, 2),
    "webp": (image_to_bytes(RGB, "webp", lossless=True), RGB, 0),
    "avif": (image_to_bytes(RGB, "avif", quality=100, subsampling="4:4:4"), RGB, 4),
    "bmp": (image_to_bytes(RGB, "bmp"), RGB, 0),
    "exif": (encode_with_exif_rotation(RGB), RGB, 4),
    "profile": (encode_with_bgr_profile(RGB), RGB, 1),
    "invalid-profile": (image_to_bytes(RGB, icc_profile=b"junk"), RGB, 0),
    "transparent": (image_to_bytes(Image.new("RGBA", (4, 4))), Image.new("RGB", (4, 4), "white"), 0),
    "color-key": (image_to_bytes(Image.new("P", (4, 4)), transparency=0), Image.new("L", (4, 4), 255), 0),
}


@pytest.mark.parametrize("case", DECODING_CASES)
def test_file_decodes_to_displayed_pixels(case):
    data, expected, tolerance = DECODING_CASES[case]
    image = read_image(data, "RGB")
    assert (image.mode, image.info) == ("RGB", {})
    assert get_max_difference(image, expected) <= tolerance


@pytest.mark.parametrize("case", DECODING_CASES)
def test_pil_image_decodes_like_its_file_and_is_not_modified(case):
    data = DECODING_CASES[case][0]
    source = Image.open(io.BytesIO(data))
    original = source.copy()
    assert get_max_difference(read_image(source, "RGB"), read_image(data, "RGB")) == 0
    assert (source.size, source.tobytes(), source.info) == (original.size, original.tobytes(), original.info)


def test_size_limit_applies_to_pil_image():
    with pytest.raises(ImageTooLargeError, match=r"is 16384×1, which exceeds .* 16383 pixels per side"):
        read_image(Image.new("1", (MAX_SIDE + 1, 1)), "RGB")


@pytest.mark.parametrize(
    ("mode", "color", "weight"),
    [("RGBA", (255, 255, 255, 128), 128), ("LA", (255, 64), 64), ("RGB", (9, 9, 9), 9), ("I;16", 32896, 128)],
)
def test_soft_mask_keeps_its_weights(mode, color, weight):
    assert read_mask(image_to_bytes(Image.new(mode, (2, 2), color))).getpixel((0, 0)) == weight


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 1), (np.int32, 1), (np.uint16, 255), (np.float32, 1)])
def test_binary_mask_is_repainted_in_full(dtype, value):
    mask = Image.fromarray(np.array([[0, value]], dtype))
    assert np.asarray(read_mask(image_to_bytes(mask, "tiff"))).tolist() == [[0, 255]]


@pytest.mark.parametrize(("mode", "color"), [("RGB", "red"), ("RGB", "blue"), ("RGBA", "red"), ("P", "lime")])
def test_colored_mask_is_rejected(mode, color):
    mask = Image.new("RGB", (2, 2))
    mask.paste(color, (0, 0, 1, 1))
    with pytest.raises(InvalidImageError, match="colored pixels"):
        read_mask(image_to_bytes(mask.convert(mode)))


def test_lab_mask_is_rejected():
    with pytest.raises(InvalidImageError, match="Lab color space"):
        read_mask(image_to_bytes(Image.new("LAB", (2, 2)), "tiff"))


def test_pillow_pixel_limit_stays_enabled(monkeypatch):
    assert Image.MAX_IMAGE_PIXELS is not None
    data = image_to_bytes(Image.new("1", (8, 8)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 8)
    with pytest.raises(ImageTooLargeError):
        read_image(data, "RGB")
