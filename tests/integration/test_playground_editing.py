"""The playground, in a real browser: source images, masks and restored settings."""

# ruff: noqa: F811  The fixtures are imported.

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from testing.images import base64_to_image, image_to_base64, image_to_bytes, make_right_half_mask, make_smooth_image
from testing.server import wait_until
from tests.support.playground import (  # noqa: F401
    browser,
    click_button,
    click_generate,
    drop_file,
    fill_fields,
    generate_through_api,
    page,
    run_snippet,
    unauthenticated_page,
)


def restore_file(page, file):
    drop_file(page, base64.b64decode(file))
    page.locator("#dropped").get_by_text("Use its settings").click()
    expect(page.locator("#status")).to_contain_text("restored")


def load_and_paint(page, content, name="image.png"):
    """Drop a source image, and paint a dot of the mask at its center."""
    drop_file(page, content, name)
    page.get_by_label("Mask", exact=True).click()


def get_displayed_mask(page):
    """Return the bytes of the mask canvas' alpha channel."""
    data_url = page.get_by_label("Mask", exact=True).evaluate("canvas => canvas.toDataURL()")
    return base64_to_image(data_url.partition(",")[2]).getchannel("A").tobytes()


@pytest.mark.parametrize("by_keyboard", [False, True])
def test_dropped_image_is_repainted_only_under_mask(page, by_keyboard):
    source_image = make_smooth_image(16, 16)
    drop_file(page, image_to_bytes(source_image))
    canvas = page.get_by_label("Mask", exact=True)
    expect(canvas).to_be_visible()
    if by_keyboard:
        for key in [*["ArrowRight"] * 7, "Space", *["Shift+ArrowDown"] * 5]:
            canvas.press(key)
    else:
        side = canvas.bounding_box()["width"]
        positions = [{"x": 0.78 * side, "y": fraction * side} for fraction in (0.5, 0.7)]
        canvas.drag_to(canvas, source_position=positions[0], target_position=positions[1])
    changed = (np.asarray(base64_to_image(click_generate(page)[0])) != np.asarray(source_image)).any(axis=2)
    assert changed[8:11, 12].all()
    assert not changed[:, :10].any()
    assert not changed[:6].any()


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
def test_dropped_file_restores_its_settings(page, multi_model_server, image_format):
    fields = {"model": "text", "prompt": 'é "}}" \\', "metadata": "all", "rho": 3, "s_churn": 2, "steps": 3}
    _, file = generate_through_api(multi_model_server, **fields, n=2, seed=2**62, format=image_format)
    drop_file(page, base64.b64decode(file))
    page.locator("#dropped").get_by_text("Use its settings").click()
    expect(page.locator("#status")).to_have_text("Settings restored.")
    assert click_generate(page) == [file]


@pytest.mark.parametrize(("restored_size", "photo_size"), [((8, 8), (403, 302)), ((12, 12), (100, 100))])
def test_photo_keeps_its_size_after_settings_are_restored(page, multi_model_server, restored_size, photo_size):
    width, height = restored_size
    restore_file(page, *generate_through_api(multi_model_server, width=width, height=height, steps=2))
    load_and_paint(page, image_to_bytes(make_smooth_image(*photo_size), "jpeg"))
    assert base64_to_image(click_generate(page)[0]).size == photo_size
    expect(page.locator("#output")).to_contain_text("{}×{} · inpainting".format(*photo_size))
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#output")).to_be_in_viewport(ratio=1)


def test_typed_size_is_kept_unless_it_distorts_the_source_image(page):
    fill_fields(page, width=12, height=12)
    drop_file(page, image_to_bytes(make_smooth_image(50, 50)))
    expect(page.locator("#output")).to_contain_text("12×12 · img2img")
    drop_file(page, image_to_bytes(make_smooth_image(80, 40)))
    expect(page.locator("#output")).to_contain_text("80×40 · img2img")
    click_button(page, "Undo image")
    expect(page.locator("#output")).to_contain_text("12×12 · img2img")


def test_gallery_restores_the_source_image_and_mask_of_an_edit(page):
    fill_fields(page, steps=2)
    load_and_paint(page, image_to_bytes(make_smooth_image(16, 16)))
    files = click_generate(page)
    click_button(page, "Remove")
    page.locator(".tile button").click()
    page.locator("#viewer").get_by_text("Use its settings").click()
    expect(page.locator("#status")).to_have_text("Settings restored.")
    assert click_generate(page) == files


def test_restoring_a_file_names_what_is_missing(page, multi_model_server):
    source_image = make_smooth_image(32, 32)
    fields = {"image": image_to_base64(source_image), "steps": 2, "width": 12}
    mask = image_to_base64(make_right_half_mask(32, 32))
    restore_file(page, *generate_through_api(multi_model_server, **fields, mask=mask))
    expect(page.locator("#status")).to_contain_text("Missing from the file: its source image and mask.")

    (file,) = generate_through_api(multi_model_server, **fields, strength=0.5)
    restore_file(page, file)
    expect(page.locator("#status")).to_contain_text("Missing from the file: its source image.")
    drop_file(page, image_to_bytes(source_image))
    expect(page.locator("#editor")).to_be_visible()
    assert click_generate(page) == [file]

    metadata = b'{"sigmaserve":1,"weights_hash":"0","needs":[],"parameters":{"model":"other","sampler":"new"}}'
    restore_file(page, base64.b64encode(metadata))
    expect(page.locator("#status")).to_contain_text(re.compile("other, is not served here.*Different here: Sampler"))


def test_restored_clip_is_dropped_or_stays_in_view(page, multi_model_server):
    restore_file(page, *generate_through_api(multi_model_server, sampler="ddim", steps=3, seed=2))
    fill_fields(page, sampler="", schedule="")
    assert click_generate(page) == generate_through_api(multi_model_server, steps=3, seed=2)
    restore_file(page, *generate_through_api(multi_model_server, clip=True))
    expect(page.get_by_text("Clip: true")).to_be_in_viewport(ratio=1)


def test_restoring_a_file_keeps_the_prompt_and_the_mask(page, multi_model_server):
    fields = {"model": "text", "prompt": "a cat", "steps": 1}
    fill_fields(page, **fields)
    load_and_paint(page, image_to_bytes(make_smooth_image(16, 16)))
    mask = get_displayed_mask(page)
    (file,) = generate_through_api(multi_model_server, **fields)  # It does not store its prompt.
    restore_file(page, file)
    expect(page.locator("#field-prompt")).to_have_value("a cat")
    assert click_generate(page) == [file]
    page.get_by_label("Use image.png").check()
    expect(page.locator("#output")).to_contain_text("inpainting")
    wait_until(lambda: get_displayed_mask(page) == mask)

    restore_file(page, *generate_through_api(multi_model_server, **fields | {"prompt": "a dog"}, metadata="all"))
    expect(page.locator("#field-prompt")).to_have_value("a dog")
    click_button(page, "Undo restore")
    expect(page.locator("#field-prompt")).to_have_value("a cat")
    click_button(page, "Clear mask")
    expect(page.locator("#output")).to_contain_text("img2img")
    click_button(page, "Undo clear")
    expect(page.locator("#output")).to_contain_text("inpainting")


def test_bad_file_shows_an_error_in_view_and_keeps_the_mask(page):
    page.expected_statuses.append(422)
    fill_fields(page, model="text", sampler="heun", schedule="karras")
    content = image_to_bytes(make_smooth_image(64, 64))
    load_and_paint(page, content)
    mask = get_displayed_mask(page)
    page.locator("#field-model").scroll_into_view_if_needed()
    for name, bad_content, reason in [
        ("<b>notes.txt", b"a cat", "is not an image in a supported format"),
        ("half.png", content[: len(content) // 2], "is corrupt"),
    ]:
        drop_file(page, bad_content, name)
        expect(page.get_by_text(f"{name} {reason}")).to_be_in_viewport(ratio=1)
        expect(page.locator("#error")).not_to_contain_text("URL")
        assert get_displayed_mask(page) == mask
    expect(page.locator("#output")).to_contain_text("64×64 · inpainting")


def test_mask_is_visible_on_a_white_image(page):
    load_and_paint(page, image_to_bytes(Image.new("RGB", (64, 64), "white")))
    page.mouse.move(0, 0)  # Hides the brush outline.
    screenshot = Image.open(io.BytesIO(page.locator(".mask-editor").screenshot())).convert("L")
    assert screenshot.getpixel((screenshot.width // 2, screenshot.height // 2)) < 192


def test_format_that_the_browser_cannot_decode_can_be_inpainted(page):
    load_and_paint(page, image_to_bytes(make_smooth_image(40, 20), "tiff"), "scan.tiff")
    expect(page.locator("#output")).to_contain_text("40×20 · inpainting")


def test_snippets_read_the_source_image_and_mask_from_files(page, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)
    content, stem = image_to_bytes(Image.fromarray(pixels)), "-it's {a} $photo"
    fill_fields(page, seed=9, steps=2)
    load_and_paint(page, content, f"{stem}.png")
    (file,) = click_generate(page)
    click_button(page, "Code")
    assert max(len(page.input_value(selector)) for selector in ("#curl", "#python")) < 1000
    for name in (f"{stem}.png", f"{stem}-mask.png"):
        with page.expect_download() as download:
            page.get_by_role("link", name=name).click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    for language, name in [("curl", f"{stem}-edited.png"), ("Python", f"{stem}-edited-9.png")]:
        run_snippet(page, language, tmp_path)
        assert (tmp_path / name).read_bytes() == base64.b64decode(file)
    assert (tmp_path / f"{stem}.png").read_bytes() == content
