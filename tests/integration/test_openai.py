"""OpenAI's official Python and Node clients against a real server."""

import json
import shutil
import subprocess
from base64 import b64encode

import numpy as np
import openai
import pytest
from PIL import ImageOps

from testing.images import base64_to_image, image_to_base64, image_to_bytes, make_right_half_mask, make_smooth_image
from testing.server import API_KEY, ROOT, get_error, wait_until

IMAGE = make_smooth_image(12, 8)
HALF_TRANSPARENT_IMAGE = IMAGE.copy()
HALF_TRANSPARENT_IMAGE.putalpha(ImageOps.invert(make_right_half_mask(12, 8)))
INPAINTING_FIELDS = {"image": image_to_base64(IMAGE), "mask": image_to_base64(make_right_half_mask(12, 8))}
MODEL_NAMES = ["tiny", "pets", "text", "filtered"]
NODE_CLIENT = ROOT / ".venv/node/node_modules/openai"


@pytest.fixture
def client(multi_model_server):
    with openai.OpenAI(base_url=f"{multi_model_server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def generate_expected(multi_model_server):
    """A function that returns the base64 images of POST /generate with seed=1."""
    return lambda **fields: [image["b64"] for image in multi_model_server.generate(seed=1, **fields).json()["images"]]


@pytest.fixture
def full_queue(multi_model_server):
    events = multi_model_server.stream_events(steps=1000, n=64, width=16, height=16)
    next(events)
    yield
    events.close()
    wait_until(multi_model_server.is_idle)


@pytest.mark.parametrize(
    ("openai_fields", "native_fields"),
    [
        ({"model": "dall-e-2", "n": 2, "style": "vivid", "user": "u", "quality": "standard"}, {"n": 2}),
        ({"size": "12x8", "quality": "HD"}, {"width": 12, "steps": 24}),
        ({"quality": "low", "background": "opaque", "moderation": "low"}, {"steps": 9}),
        ({"output_format": "webp", "output_compression": 40}, {"format": "webp", "file_quality": 40}),
        ({"model": "pets", "prompt": "Dog"}, {"model": "pets", "class_label": 1}),
        ({"model": "text"}, {"model": "text", "prompt": "a fox"}),
    ],
)
def test_generations_match_the_native_route(client, generate_expected, openai_fields, native_fields):
    response = client.images.generate(**{"prompt": "a fox"} | openai_fields, extra_body={"seed": 1})
    assert [image.b64_json for image in response.data] == generate_expected(**native_fields)


def test_url_response_format_returns_a_data_url(client, generate_expected):
    response = client.images.generate(prompt="", response_format="url", extra_body={"seed": 1, "sigmas": [5, 1]})
    assert response.data[0].url == f"data:image/png;base64,{generate_expected(sigmas=[5, 1])[0]}"


def test_edits_inpaint_transparent_pixels(client, generate_expected):
    def edit_image(**files):
        extra_body = {"seed": 1, "sigmas": [5, 1], "clip": True}
        return client.images.edit(prompt="a fox", **files, extra_body=extra_body).data[0].b64_json

    expected = generate_expected(**INPAINTING_FIELDS, sigmas=[5, 1], clip=True)
    assert [edit_image(image=[image_to_bytes(IMAGE)], mask=image_to_bytes(HALF_TRANSPARENT_IMAGE))] == expected
    pixels = np.asarray(base64_to_image(edit_image(image=image_to_bytes(HALF_TRANSPARENT_IMAGE))))
    assert np.array_equal(pixels[:, :6], np.asarray(IMAGE)[:, :6])
    assert pixels[:, 6:].std() > 0


@pytest.mark.parametrize("padding", [0, 2**20])
def test_edits_accept_data_urls(client, generate_expected, padding):
    def edit_image(extra_body, **fields):
        images = [{"image_url": f"data:image/png;base64,{b64encode(image_to_bytes(IMAGE) + bytes(padding)).decode()}"}]
        response = client.images.edit(
            prompt="", images=images, store=False, extra_body=extra_body | {"seed": 1}, **fields
        )
        return [response.data[0].b64_json]

    assert edit_image({}) == generate_expected(image=image_to_base64(IMAGE))
    expected = generate_expected(**INPAINTING_FIELDS)
    mask_url = f"data:image/png;base64,{image_to_base64(HALF_TRANSPARENT_IMAGE)}"
    assert edit_image({"mask": {"image_url": mask_url}}) == expected
    assert edit_image({}, mask=image_to_bytes(HALF_TRANSPARENT_IMAGE)) == expected  # A file makes the body a form.


@pytest.mark.filterwarnings("ignore:deprecated")
def test_variations_match_img2img_at_the_default_strength(client, generate_expected):
    response = client.images.create_variation(image=image_to_bytes(IMAGE), n=2, extra_body={"seed": 1})
    assert [image.b64_json for image in response.data] == generate_expected(
        image=image_to_base64(IMAGE), strength=0.6, n=2
    )


def test_form_accepts_a_base64_text_field_instead_of_a_file(multi_model_server, generate_expected):
    form = {"image": (None, image_to_base64(IMAGE)), "seed": (None, "1")}
    response = multi_model_server.client.post("/v1/images/edits", files=form)
    assert [image["b64_json"] for image in response.json()["data"]] == generate_expected(image=image_to_base64(IMAGE))


@pytest.mark.parametrize("partial_images", [0, 2, 3])
def test_stream_has_only_partial_image_and_completed_events(client, generate_expected, partial_images):
    options = {"stream": True, "partial_images": partial_images, "extra_body": {"seed": 1, "steps": 1000}}
    *partials, last = client.images.generate(prompt="", **options)
    assert [(event.type, event.partial_image_index) for event in partials] == [
        ("image_generation.partial_image", index) for index in range(partial_images)
    ]
    assert (last.type, [last.b64_json]) == ("image_generation.completed", generate_expected(steps=1000))
    for event in (*partials, last):
        type(event).model_validate(event.to_dict())
        assert (event.size, base64_to_image(event.b64_json).size) == ("8x8", (8, 8))


def test_edit_stream_ends_with_image_edit_completed(client):
    *_, last = client.images.edit(prompt="", image=image_to_bytes(IMAGE), stream=True)
    assert last.type == "image_edit.completed"


def test_error_event_raises_api_error(client):
    stream = client.images.generate(prompt="", model="filtered", stream=True)
    with pytest.raises(openai.APIError, match="flagged"):
        list(stream)


def test_models_are_listed_and_retrieved(client):
    assert [model.id for model in client.models.list()] == MODEL_NAMES
    assert client.models.retrieve("pets").object == "model"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"size": "1024x1024"}, "size", "8x8, or any WIDTHxHEIGHT in multiples of 2 up to 16x16"),
        ({"quality": "best"}, "quality", "'hd'"),
        ({"quality": "high", "extra_body": {"steps": 3}}, "quality", "quality=high sets the step count"),
        ({"background": "transparent"}, "background", "background=transparent is unsupported"),
        ({"model": "pets"}, "prompt", "cat, dog"),
        ({"model": "filtered"}, "prompt", "flagged"),
        ({"extra_body": {"stesp": 3}}, "stesp", "Did you mean steps"),
        ({"image": [image_to_bytes(IMAGE)] * 2}, "image", "only one image"),
        ({"image": image_to_bytes(IMAGE), "mask": b""}, "mask", "not an image"),
        ({"image": b"plain text"}, "image", "not an image"),
        ({"image": image_to_bytes(IMAGE), "mask": image_to_bytes(IMAGE)}, "mask", "no transparent pixels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_field_raises_bad_request_error(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        (client.images.edit if "image" in fields else client.images.generate)(prompt="a fox", **fields)
    assert raised.value.param == param


@pytest.mark.usefixtures("full_queue")
def test_wrong_key_and_full_queue_raise_their_error_classes(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").images.generate(prompt="")
    with pytest.raises(openai.RateLimitError):
        client.images.generate(prompt="", n=64)


def test_cross_origin_malformed_and_incomplete_forms_are_rejected(multi_model_server):
    def post_form(**options):
        return multi_model_server.client.post("/v1/images/edits", **options)

    files = {"image": image_to_bytes(IMAGE)}
    assert post_form(files=files, headers={"Origin": multi_model_server.url}).status_code == 200
    assert get_error(post_form(files=files, headers={"Origin": "http://other.test"}), 403)["code"] == "foreign_origin"
    malformed = post_form(content=b"x", headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert get_error(malformed, 400)["code"] == "invalid_form"
    truncated_body = b'--b\r\nContent-Disposition: form-data; name="n"\r\n\r\n2\r\n--'
    truncated = post_form(content=truncated_body, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert get_error(truncated, 400)["code"] == "invalid_form"
    assert get_error(post_form(files={"mask": b"x"}), 400)["param"] == "image"


@pytest.mark.skipif(not (shutil.which("node") and NODE_CLIENT.exists()), reason="needs Node, and `make test`")
def test_node_client(multi_model_server, generate_expected):
    script = ROOT / "tests/support/openai_client.cjs"
    arguments = [
        NODE_CLIENT,
        f"{multi_model_server.url}/v1",
        API_KEY,
        image_to_base64(IMAGE),
        image_to_base64(HALF_TRANSPARENT_IMAGE),
    ]
    result = subprocess.run(["node", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "models": MODEL_NAMES,
        "generations": generate_expected(n=2),
        "edits": generate_expected(**INPAINTING_FIELDS),
        "variations": generate_expected(image=image_to_base64(IMAGE), strength=0.6),
        "events": ["image_generation.partial_image", "image_generation.completed"],
        "errors": ["BadRequestError", "AuthenticationError", "RateLimitError"],
    }
    wait_until(multi_model_server.is_idle)
