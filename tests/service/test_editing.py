"""img2img and inpainting: decoding the inputs, and sampling on data whose denoiser is known."""

import io
import json
import struct
import zlib
from base64 import b64encode, encodebytes, urlsafe_b64encode

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from sigmaserve.errors import FieldError, TooLargeError
from sigmaserve.service.inputs.editing import get_sampling_size, read_source_image
from sigmaserve.service.inputs.parser import parse_fields, parse_json
from sigmaserve_models.info import ModelInfo
from testing.engines import create_fixed_profile_engine, get_max_rmse, make_request, run_batch, run_request, to_pixels
from testing.images import image_to_base64, image_to_bytes, make_right_half_mask, make_smooth_image
from tests.support import textbook
from tests.support.mixture import PRECONDITIONERS, MixtureModel, exact_denoiser, make_noise_sampler

INFO = ModelInfo("test", "", PRECONDITIONERS["v"], 512, 512, 8)
IMAGE = make_smooth_image(8, 8)
SOFT_MASK = Image.linear_gradient("L").resize((8, 8))
PHOTO = make_smooth_image(48, 32)


@pytest.fixture(scope="module")
def engine():
    return create_fixed_profile_engine(MixtureModel(labels=()))


@pytest.mark.parametrize("mask", [None, make_right_half_mask(8, 8), SOFT_MASK], ids=["no-mask", "binary", "soft"])
@pytest.mark.parametrize("prediction", PRECONDITIONERS)
def test_edit_matches_textbook_ddim(prediction, mask):
    sigmas = [20, 6, 2, 0.7, 0.2, 0.05, 0]
    engine = create_fixed_profile_engine(MixtureModel(prediction, labels=()))
    actual = run_request(engine, seed=5, sigmas=sigmas, eta=0.5, image=IMAGE, mask=mask, strength=0.7)

    x0 = torch.tensor(np.array(IMAGE)).permute(2, 0, 1) / 127.5 - 1
    weights = torch.tensor(np.array(mask)) / 255 if mask else 1
    sample_noise = make_noise_sampler(5, (1, 3, 8, 8), torch.float32)

    def denoise(x, sigma):
        return weights * exact_denoiser(x, sigma) + (1 - weights) * x0

    expected = textbook.ddim(denoise, x0 + sigmas[2] * sample_noise(), sigmas[2:], sample_noise, 0.5)
    assert get_max_rmse(actual, to_pixels(expected)) < 0.2


@pytest.mark.parametrize(
    ("steps", "strength", "evaluations"), [(1, 0.8, 1), (15, 0.05, 1), (10, None, 8), (100, 0.29, 29), (10, 0, 0)]
)
def test_strength_scales_step_count(engine, steps, strength, evaluations):
    request = make_request(engine, image=IMAGE, steps=steps, strength=strength, sampler="euler")
    assert len(request.table.steps) == evaluations


def test_default_strength_is_1_with_mask(engine):
    assert len(make_request(engine, image=IMAGE, mask=SOFT_MASK, steps=10, sampler="euler").table.steps) == 10


def test_mask_does_not_affect_other_requests_in_batch_or_later():
    model = MixtureModel(labels=())
    engine = create_fixed_profile_engine(model)
    unmasked = {"seed": 0, "steps": 4}
    expected = run_request(engine, **unmasked)
    model.network.calls.clear()
    _, batched = run_batch(engine, [{"steps": 4, "image": IMAGE, "mask": SOFT_MASK}, unmasked])
    assert [len(call) for call in model.network.calls] == [2] * 4
    assert np.array_equal(batched, expected)
    assert np.array_equal(run_request(engine, **unmasked), expected)


@pytest.mark.parametrize("fields", [{"mask": SOFT_MASK}, {"strength": 0.5}], ids=["mask", "strength"])
def test_editing_field_requires_image(engine, fields):
    with pytest.raises(FieldError, match="requires image") as caught:
        make_request(engine, **fields)
    assert [caught.value.param] == list(fields)


def test_total_output_pixels_are_limited(engine):
    large_image = Image.new("L", (2000, 2000))
    with pytest.raises(FieldError, match="n=17 exceeds the limit of 16"):
        make_request(engine, image=large_image, n=17)
    assert make_request(engine, image=large_image, n=64, width=8).n == 64


@pytest.mark.parametrize(
    "encode",
    [
        lambda file: encodebytes(file).replace(b"\n", b"\r\n"),
        lambda file: b"data:image/png;base64," + b64encode(file),
        lambda file: urlsafe_b64encode(file).rstrip(b"="),
        lambda file: b" " + b64encode(file) + b"\n",
    ],
    ids=["line-breaks", "data-uri", "url-safe", "spaces"],
)
def test_parse_json_decodes_base64_variant(encode):
    file = image_to_bytes(PHOTO)
    request = parse_json(json.dumps({"init_image": encode(file).decode()}).encode())
    assert (request.image, request.upload_bytes) == (file, len(file))


def test_parse_fields_rejects_base64():
    with pytest.raises(FieldError, match="image should be a file, not str"):
        parse_fields([("image", image_to_base64(PHOTO))])


def get_max_difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second)).max()


def make_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


def encode_rotated_jpeg(image):
    rotated = image.rotate(90, expand=True)
    return image_to_bytes(rotated, "jpeg", exif=make_rotation_exif(), quality=100, subsampling=0)


def test_mask_aligns_with_exif_rotated_image():
    photo, expected_mask = encode_rotated_jpeg(PHOTO), make_right_half_mask(48, 32)
    half_size_mask = make_right_half_mask(24, 16)
    for mask in (image_to_bytes(expected_mask), image_to_bytes(half_size_mask), encode_rotated_jpeg(expected_mask)):
        source = read_source_image(photo, mask, INFO)
        assert get_max_difference(source.image, PHOTO) <= 4
        assert get_max_difference(source.mask, expected_mask) <= 1
    with pytest.raises(FieldError, match="mask is 32×48, but image is 48×32"):
        read_source_image(photo, make_right_half_mask(32, 48), INFO)


def copy_with_info(image, **info):
    image = image.copy()
    image.info |= info
    return image


def make_bgr_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")


GRAY = PHOTO.convert("L")
TRANSLUCENT = Image.merge("RGBA", (*PHOTO.split(), GRAY))
PIL_IMAGES = {
    **{mode: PHOTO.convert(mode) for mode in ("RGB", "L", "1", "P", "CMYK")},
    **{mode: TRANSLUCENT.convert(mode) for mode in ("RGBA", "LA", "RGBa")},
    "I;16": Image.fromarray(np.asarray(GRAY, np.uint16) * 257),
    "I": Image.fromarray(np.asarray(GRAY, np.int32) * 257),
    "F": Image.fromarray(np.asarray(GRAY, np.float32) / 255),
    "color-key": copy_with_info(PHOTO.quantize(4), transparency=0),
    "exif": copy_with_info(PHOTO, exif=make_rotation_exif()),
    "exif-alpha": copy_with_info(TRANSLUCENT, exif=make_rotation_exif()),
    "icc": copy_with_info(PHOTO, icc_profile=make_bgr_profile()),
    "icc-alpha": copy_with_info(TRANSLUCENT, icc_profile=make_bgr_profile()),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("image", PIL_IMAGES.values(), ids=PIL_IMAGES)
def test_pil_image_matches_its_tiff_file(image, channels):
    info = ModelInfo("test", "", PRECONDITIONERS["v"], 512, 512, 8, channels=channels)

    def read_pixels(image_data, mask_data):
        try:
            source = read_source_image(image_data, mask_data, info, use_alpha_mask=mask_data is None)
        except FieldError as error:
            if "mask has colored pixels" not in str(error):
                raise
            return str(error)
        return source.image.size, source.image.tobytes(), source.mask and source.mask.tobytes()

    unmodified = image.copy()
    file = image_to_bytes(
        ImageOps.exif_transpose(image.convert("RGBA") if image.has_transparency_data else image), "tiff"
    )
    assert read_pixels(image, image) == read_pixels(file, file)
    mask = make_right_half_mask(*Image.open(io.BytesIO(file)).size)
    assert read_pixels(image, mask) == read_pixels(file, mask)
    assert read_pixels(image, None) == read_pixels(file, None)
    assert image == unmodified


def make_oversized_png(side):
    """Return a 1×1 PNG whose header declares side×side pixels."""
    file = bytearray(image_to_bytes(Image.new("1", (1, 1))))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("data", "error_type", "message"),
    [
        (image_to_bytes(PHOTO)[:-200], FieldError, "corrupt or truncated"),
        (image_to_bytes(PHOTO, "jpeg")[:-100], FieldError, "corrupt or truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", FieldError, "not an image"),
        ("", FieldError, "not an image"),
        ("photos/cat.png", FieldError, "not a path or URL"),
        ("https://example.invalid/cat.png", FieldError, "not a path or URL"),
        ("é", FieldError, "not base64"),
        (make_oversized_png(8001), TooLargeError, "8001×8001, which exceeds 64 megapixels"),
        (image_to_bytes(Image.new("1", (16384, 1))), TooLargeError, "16383 pixels per side"),
        (make_oversized_png(2**30), TooLargeError, "exceeds 64 megapixels"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("field", ["image", "mask"])
def test_invalid_image_error_names_field(engine, field, data, error_type, message):
    body = {"image": image_to_base64(PHOTO), field: data if isinstance(data, str) else b64encode(data).decode()}
    with pytest.raises(error_type, match=message) as caught:
        make_request(engine, **parse_json(json.dumps(body).encode()).get_set_fields())
    expected_code = "picture_too_large" if error_type is TooLargeError else "invalid_value"
    assert (caught.value.code, caught.value.param) == (expected_code, field)


def test_fully_transparent_mask_is_rejected():
    with pytest.raises(FieldError, match="only black and transparent pixels"):
        read_source_image(PHOTO, image_to_bytes(Image.new("RGBA", PHOTO.size)), INFO)


@pytest.mark.parametrize(
    ("source_size", "requested_size", "expected"),
    [
        ((608, 384), (None, None), (608, 384)),
        ((786, 512), (None, None), (784, 512)),
        ((4032, 3024), (None, None), (592, 440)),
        ((64, 64), (None, None), (512, 512)),
        ((8000, 10), (None, None), (1024, 8)),
        ((4032, 3024), (640, None), (640, 480)),
        ((4032, 3024), (None, 240), (320, 240)),
        ((4032, 3024), (64, 64), (64, 64)),
    ],
)
def test_sampling_size(source_size, requested_size, expected):
    assert get_sampling_size(source_size, *requested_size, INFO) == expected
