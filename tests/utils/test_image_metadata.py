"""Metadata never makes whole pixels unreadable, and valid orientation and color metadata applies."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from sigmaserve_models.utils import images
from sigmaserve_models.utils.images import InvalidImageError, read_image, read_mask
from testing.images import HEIC_PATH, encode_png_chunk, image_to_bytes
from tests.utils.test_images import GRAY, RGB, get_max_difference

ROTATED = RGB.rotate(90, expand=True)
ORIENTATION_ENTRY = (ExifTags.Base.Orientation, 3, 1, b"\6\0\0\0")
XMP = b'<rdf:Description tiff:Orientation="6"/>'
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
BGR = Image.merge("RGB", RGB.split()[::-1])


def encode_png(image, *chunks):
    """Insert the (type, body) pairs after IHDR."""
    data = image_to_bytes(image)
    return data[:33] + b"".join(encode_png_chunk(*chunk) for chunk in chunks) + data[33:]


def encode_jpeg(image, marker, body):
    data = image_to_bytes(image, "jpeg", quality=100, subsampling=0)
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]


def encode_exif(*entries):
    """Each entry is the tag, the type, the count and the four bytes of its value or offset."""
    records = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + records + bytes(4)


def encode_tiff_with_wrong_type(tag, field_type, **options):
    data = image_to_bytes(ROTATED, "tiff", tiffinfo={ExifTags.Base.Orientation: 6}, **options)
    start = data.index(struct.pack("<H", tag), 10) + 2
    return data[:start] + struct.pack("<H", field_type) + data[start + 2 :]


def encode_avif_with_corrupt_exif():
    exif = encode_exif(ORIENTATION_ENTRY, (ExifTags.Base.Make, 2, 4, b"abc\0"))
    data = image_to_bytes(ROTATED, "avif", quality=100, subsampling="4:4:4", exif=exif)
    return data.replace(b"II*\0", b"junk")


TEXT_RESOLUTION_EXIF = encode_exif(ORIENTATION_ENTRY, (ExifTags.Base.XResolution, 2, 3, b"72\0\0"))
RAW_PROFILE = b"\nexif\n0\n" + encode_exif(ORIENTATION_ENTRY).hex().encode()
METADATA_CASES = {
    "png-exif-text": encode_png(RGB, (b"tEXt", b"exif\0a camera")),
    "png-exif-international-text": encode_png(RGB, (b"iTXt", b"exif\0\0\0\0\0a camera")),
    "png-exif-text-after-exif": encode_png(ROTATED, (b"eXIf", TEXT_RESOLUTION_EXIF[6:]), (b"tEXt", b"exif\0text")),
    "png-text-named-like-a-field": encode_png(RGB, *((b"tEXt", key + b"\0x") for key in (b"transparency", b"bbox"))),
    "png-large-profile": encode_png(BGR, (b"iCCP", b"name\0\0" + zlib.compress(BGR_PROFILE + bytes(1_500_000)))),
    "png-large-text": encode_png(RGB, (b"zTXt", b"workflow\0\0" + zlib.compress(bytes(3_000_000)))),
    "png-large-xmp": encode_png(ROTATED, (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP + bytes(2**21)))),
    "png-raw-profile": encode_png(ROTATED, (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_PROFILE))),
    "png-invalid-raw-profile": encode_png(RGB, (b"tEXt", b"Raw profile type exif\0\n\n\nzz")),
    "png-empty-chunks": encode_png(RGB, *((name, b"") for name in b"iCCP gAMA cHRM cICP pHYs tRNS acTL".split())),
    "png-zero-gamma": encode_png(RGB, (b"gAMA", bytes(4)), (b"cHRM", bytes(32))),
    "png-wrong-checksum": encode_png(RGB, (b"tEXt", b"Comment\0abc")).replace(b"\0abc", b"\0abd"),
    "png-truncated-text": image_to_bytes(RGB)[:-12] + encode_png_chunk(b"tEXt", b"Comment\0abcdef")[:-8],
    "jpeg-text-resolution": encode_jpeg(ROTATED, 0xE1, TEXT_RESOLUTION_EXIF),
    "jpeg-dangling-offset": encode_jpeg(ROTATED, 0xE1, encode_exif((271, 2, 99, b"\xff" * 4), ORIENTATION_ENTRY)),
    "jpeg-invalid-exif": encode_jpeg(RGB, 0xE1, b"Exif\0\0junk"),
    "jpeg-xmp": encode_jpeg(ROTATED, 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP),
    "jpeg-short-profile": encode_jpeg(RGB, 0xE2, b"ICC_PROFILE\0"),
    "jpeg-short-adobe": encode_jpeg(RGB, 0xEE, b"Adobe"),
    "jpeg-short-photoshop": encode_jpeg(RGB, 0xED, b"Photoshop 3.0\x008BIM\3\xed"),
    "jpeg-profile": image_to_bytes(BGR, "jpeg", quality=100, subsampling=0, icc_profile=BGR_PROFILE),
    "webp-text-resolution": image_to_bytes(ROTATED, "webp", lossless=True, exif=TEXT_RESOLUTION_EXIF),
    "webp-invalid-exif": image_to_bytes(RGB, "webp", lossless=True, exif=b"junk" * 4),
    "webp-truncated-xmp": image_to_bytes(RGB, "webp", lossless=True, xmp=bytes(100))[:-50],
    "webp-profile": image_to_bytes(BGR, "webp", lossless=True, icc_profile=BGR_PROFILE),
    "tiff-text-resolution": encode_tiff_with_wrong_type(282, 2, resolution=72, resolution_unit=3),
    "tiff-text-profile": encode_tiff_with_wrong_type(34675, 2, icc_profile=b"junk"),
    "tiff-profile": image_to_bytes(BGR, "tiff", icc_profile=BGR_PROFILE, compression="tiff_lzw"),
    "big-tiff": image_to_bytes(ROTATED, "tiff", big_tiff=True, tiffinfo={ExifTags.Base.Orientation: 6}),
    "avif-corrupt-exif": encode_avif_with_corrupt_exif(),
    "heic": HEIC_PATH.read_bytes(),
    "heic-invalid-item-type": HEIC_PATH.read_bytes().replace(b"Exif", b"\xffxif", 1),  # This crashes pi-heif.
}


@pytest.mark.parametrize("case", METADATA_CASES)
def test_metadata_does_not_affect_decoding(case):
    tolerance = 4 if case.startswith(("jpeg", "avif", "heic")) else 1
    assert get_max_difference(read_image(METADATA_CASES[case], "RGB"), RGB) <= tolerance
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp", "tiff"])
def test_truncated_pixel_data_is_rejected(image_format):
    data = image_to_bytes(RGB, image_format, icc_profile=SRGB_PROFILE)
    with pytest.raises(InvalidImageError, match="corrupt or truncated"):
        read_image(data[:-60], "RGB")


LINEAR_GAMMA = (b"gAMA", struct.pack(">I", 100_000))
SRGB_GAMMA = (b"gAMA", struct.pack(">I", 45_455))
SRGB_CHROMATICITY = (b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000))
P3_CHROMATICITY = (b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000))
SRGB_RED_IN_P3 = (234, 51, 35)  # color(display-p3 0.9175 0.2003 0.1386)


@pytest.mark.parametrize(
    ("chunks", "stored", "expected"),
    [
        ([LINEAR_GAMMA], (128, 128, 128), (188, 188, 188)),
        ([LINEAR_GAMMA], (128, 128, 128, 77), (188, 188, 188, 77)),
        ([LINEAR_GAMMA, (b"sRGB", b"\0")], (128, 128, 128), (128, 128, 128)),
        ([LINEAR_GAMMA, (b"iCCP", b"name\0\0" + zlib.compress(SRGB_PROFILE))], (128, 128, 128), (128, 128, 128)),
        ([SRGB_GAMMA, SRGB_CHROMATICITY], (10, 20, 200), (10, 20, 200)),
        ([SRGB_GAMMA, P3_CHROMATICITY], SRGB_RED_IN_P3, (255, 0, 0)),
        ([(b"cICP", bytes([12, 13, 0, 1])), LINEAR_GAMMA], SRGB_RED_IN_P3, (255, 0, 0)),
        ([(b"cICP", bytes([1, 13, 0, 0]))], (16, 235, 16), (0, 255, 0)),
        ([(b"cICP", bytes([9, 16, 0, 1]))], (148, 148, 148), (255, 255, 255)),  # PQ's reference white is at 58%.
        ([(b"cICP", bytes([9, 18, 0, 1]))], (191, 191, 191), (255, 255, 255)),  # HLG's is at 75%.
        ([(b"cICP", bytes([99, 99, 0, 1])), LINEAR_GAMMA], (128, 128, 128), (188, 188, 188)),
    ],
)
def test_png_color_chunks_apply_in_order_of_precedence(chunks, stored, expected):
    mode = "RGBA"[: len(stored)]
    image = read_image(encode_png(Image.new(mode, (3, 70), stored), *chunks), mode)
    assert np.abs(np.asarray(image, int) - expected).max() <= 1


def test_gamma_applies_to_gray_image_but_not_to_mask():
    data = encode_png(Image.new("L", (2, 2), 128), LINEAR_GAMMA)
    assert (read_image(data, "L").getpixel((0, 0)), read_mask(data).getpixel((0, 0))) == (188, 128)


def test_avif_primaries_apply():
    data = image_to_bytes(Image.new("RGB", (8, 8), SRGB_RED_IN_P3), "avif", quality=100, subsampling="4:4:4")
    image = read_image(data.replace(b"colrnclx\0\1", b"colrnclx\0\x0c"), "RGB")
    assert get_max_difference(image, Image.new("RGB", (8, 8), "red")) <= 4


@pytest.mark.parametrize("has_fallback", [False, True])
def test_apng_decodes_to_first_frame(has_fallback):
    first, *others = [BGR, RGB, BGR] if has_fallback else [RGB, BGR]
    data = image_to_bytes(first, save_all=True, append_images=others, default_image=has_fallback)
    assert get_max_difference(read_image(data, "RGB"), RGB) == 0


def test_invalid_animation_decodes_to_fallback():
    data = image_to_bytes(RGB, save_all=True, append_images=[BGR, GRAY.convert("RGB")], default_image=True)
    assert get_max_difference(read_image(data[: data.rindex(b"fcTL")], "RGB"), RGB) == 0


def test_partial_first_frame_is_drawn_on_transparent_canvas():
    frame_control = encode_png_chunk(b"fcTL", struct.pack(">5I2H2B", 0, 1, 1, 1, 0, 1, 1, 0, 1))
    frame_data = encode_png_chunk(b"fdAT", struct.pack(">I", 1) + zlib.compress(bytes([0, 0, 0, 255])))
    fallback = encode_png(Image.new("RGB", (2, 1), "red"), (b"acTL", struct.pack(">II", 1, 0)))
    image = read_image(fallback[:-12] + frame_control + frame_data + fallback[-12:], "RGBA")
    assert np.asarray(image).tolist() == [[[0, 0, 0, 0], [0, 0, 255, 255]]]


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_lab_tiff_is_read_as_image(mode):
    image = read_image(image_to_bytes(GRAY.convert("RGB").convert("LAB"), "tiff"), mode)
    assert get_max_difference(image, GRAY) <= 2


def test_size_is_read_without_pixel_data():
    assert images.read_image_size(image_to_bytes(RGB)[:60]) == images.read_image_size(RGB) == RGB.size


@pytest.mark.parametrize(
    ("image_format", "offset", "chunk"),
    [("png", 33, encode_png_chunk(b"prVt", b"")), ("jpeg", 2, b"\xff\xfe\0\2"), ("gif", 25, b"!\xfe\0")],
    ids=["png", "jpeg", "gif"],
)
def test_chunk_count_is_bounded(image_format, offset, chunk):
    data = image_to_bytes(Image.new("L", (2, 2)), image_format)
    assert read_image(data[:offset] + chunk * 100 + data[offset:], "L").size == (2, 2)
    with pytest.raises(InvalidImageError, match="more than 131072 chunks"):
        read_image(data[:offset] + chunk * 2**17 + data[offset:], "L")


def test_gif_keeps_transparent_index_after_comment():
    data = image_to_bytes(Image.new("P", (2, 2)), "gif", transparency=0, comment=b",;!" * 200)
    assert read_image(data, "RGBA").getpixel((0, 0))[3] == 0
