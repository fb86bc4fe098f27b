"""Reference images, ControlNets and the prompt controls in a resolved request, its metadata and a run's manifest."""

import asyncio
import base64
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sigmaserve.api.routes.openai_schemas import parse_openai_form
from sigmaserve.config import Limits
from sigmaserve.errors import ApiError, FieldError
from sigmaserve.service.inputs.json_reader import MAX_STRING_LENGTH
from sigmaserve.service.inputs.parser import parse_json
from sigmaserve.service.memory import estimate_processed_bytes
from sigmaserve.service.outputs.metadata import build_metadata, get_stored_request
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.references import CroppingRule, ReferenceRule
from sigmaserve_models.utils import images
from sigmaserve_models.utils.errors import SetupError
from testing.images import image_to_bytes, make_smooth_image
from tests.service.test_inputs import make_served_model
from tests.service.test_lora_requests import PLAN, PROMPT_LIMIT, ResolvingClient
from tests.service.test_lora_store import serialize_lora

TEXT_FIELDS = {"prompt_limits": (PROMPT_LIMIT,), "guidance_mode": "cfg"}
ALL_FIELDS = {
    **TEXT_FIELDS,
    "supports_prompt_weights": True,
    "max_clip_skip": 3,
    "accepts_step_cache": True,
    "accepts_controlnets": True,
    "max_reference_images": 2,
    "reference_rule": CroppingRule(8, area=96**2, min_side=16),
    "defaults": {"steps": PLAN.steps, "guidance": 2},
}
FITTED_PLAN = PLAN.model_copy(update={"guidance": (1, 3)})
MODELS = {
    "all": replace(make_served_model("epsilon", **ALL_FIELDS), plans=(FITTED_PLAN,)),
    "text": make_served_model("epsilon", **TEXT_FIELDS),
}
WIDE, TALL, SQUARE = (image_to_bytes(make_smooth_image(*size)) for size in ((50, 34), (24, 40), (32, 32)))
CONTROL = {"name": "canny", "image": SQUARE}


def hash_bytes(data):
    return hashlib.sha256(data).hexdigest()


def write_controlnet(client, filename, data):
    path = client.root / "controlnets" / filename
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


@pytest.fixture
def client(tmp_path):
    client = ResolvingClient(tmp_path, MODELS)
    write_controlnet(client, "canny.safetensors", serialize_lora(0))
    return client


def get_inputs(client, **fields):
    return client.process(**fields).engine_request.image_inputs


@pytest.mark.parametrize(
    ("fields", "expected_size"),
    [
        ({"reference_images": [WIDE, TALL]}, (48, 32)),
        ({"reference_images": [TALL, WIDE]}, (24, 40)),
        ({"reference_images": [WIDE], "height": 16}, (24, 16)),
        ({"reference_images": [Image.new("RGB", (128, 64))]}, (64, 32)),
        ({"reference_images": [WIDE], "image": TALL}, (24, 40)),
        ({"controlnets": [CONTROL | {"image": WIDE}, CONTROL]}, (48, 32)),
        ({"controlnets": [CONTROL], "width": 16, "height": 40}, (16, 40)),
        ({"controlnets": [CONTROL], "image": TALL}, (24, 40)),
    ],
)
def test_output_size_follows_input_images(client, fields, expected_size):
    inputs = get_inputs(client, **fields)
    assert (inputs.width, inputs.height) == expected_size
    assert len(inputs.references) == len(fields.get("reference_images", ()))
    expected_shapes = [(inputs.height, inputs.width, 3)] * len(fields.get("controlnets", ()))
    assert [control.image.shape for control in inputs.controls] == expected_shapes


def test_references_keep_their_order_and_pixels_and_count_as_memory(client):
    processed = client.process(reference_images=[WIDE, TALL], width=32, height=32, sampler="euler")
    for pixels, size in zip(processed.engine_request.image_inputs.references, ((50, 34), (24, 40)), strict=True):
        assert np.array_equal(pixels, make_smooth_image(*size))
    added_bytes = estimate_processed_bytes(processed) - estimate_processed_bytes(client.process(sampler="euler"))
    assert added_bytes == 3 * (50 * 34 + 24 * 40)


@pytest.mark.parametrize(("size", "is_exact"), [((2000, 1500), True), ((2700, 1000), False)])
def test_large_reference_is_reduced_without_changing_its_encoded_size(tmp_path, size, is_exact):
    rule, image = ReferenceRule(32), make_smooth_image(64, 64).resize(size)
    models = {"edit": make_served_model("flow", max_reference_images=1, reference_rule=rule)}
    (pixels,) = get_inputs(ResolvingClient(tmp_path, models), reference_images=[image]).references
    assert pixels.size <= 3.01 * 2**21
    difference = rule.resize(pixels).astype(int) - rule.resize(np.asarray(image))
    assert np.abs(difference).max() <= (0 if is_exact else 2)


def test_control_has_its_options_and_a_black_background(client):
    entry = {"name": "CANNY", "image": Image.new("RGBA", (32, 32), (9, 9, 9, 0)), "scale": 0.5, "end": 0.75, "mode": 2}
    (control,) = get_inputs(client, controlnets=[entry, CONTROL | {"scale": 0}]).controls
    assert (control.name, *control[4:]) == ("canny", 0.5, 0, 0.75, 2)
    assert not control.image.any()
    assert (Path(control.path).read_bytes(), control.sha256) == (serialize_lora(0), hash_bytes(serialize_lora(0)))


def test_directory_snapshot_has_config_and_shards_of_one_variant(client):
    shards = {f"diffusion_pytorch_model-0000{i}-of-00002.safetensors": serialize_lora(i) for i in (1, 2)}
    others = {"diffusion_pytorch_model.fp16.safetensors": serialize_lora(3), "config.json": b"{}"}
    for filename, data in (others | shards).items():
        write_controlnet(client, f"xl/depth/{filename}", data)
    fields = {"controlnets": [CONTROL | {"name": "depth"}]}
    (control,) = get_inputs(client, **fields).controls
    assert {path.read_bytes() for path in Path(control.path).iterdir()} == {*shards.values(), b"{}"}
    assert control.sha256 == hash_bytes(b"".join(shards.values()) + b"{}")
    size = len(serialize_lora(0))
    assert asyncio.run(client.controlnets.list_sizes(DEFAULT_TENANT)) == {"canny": size, "xl/depth": 2 * size}
    (client.root / "controlnets/xl/depth" / min(shards)).unlink()
    with pytest.raises(FieldError, match="ControlNet xl/depth is incomplete: it has 1 of 2 shards"):
        client.process(**fields)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"reference_images": [SQUARE] * 3}, "reference_images", "3 images, which exceeds max_reference_images=2"),
        ({"reference_images": [SQUARE, b"text"]}, "reference_images", r"reference_images\[1\] is not an image"),
        ({"reference_images": [SQUARE, 1]}, "reference_images", r"reference_images\[1\]=1 should be a file"),
        ({"reference_images": [Image.new("1", (9000, 9000))]}, "reference_images", "exceeds 64 megapixels"),
        ({"reference_images": [Image.new("1", (15, 32))]}, "reference_images", "at least 16 pixels"),
        ({"reference_images": [Image.new("1", (16, 129))]}, "reference_images", "aspect ratio of 8:1"),
        ({"model": "text", "reference_images": [SQUARE]}, "reference_images", "text takes no reference images"),
        ({"model": "text", "controlnets": [CONTROL]}, "controlnets", "text takes no ControlNets"),
        ({"controlnets": [CONTROL] * 4}, "controlnets", "at most 3"),
        ({"controlnets": [{"name": "canny"}]}, "controlnets", "must be an object such as"),
        ({"controlnets": [CONTROL | {"path": "/a", "sha256": "b"}]}, "controlnets", "It has: name, image, path"),
        ({"controlnets": [CONTROL | {"name": "cany"}]}, "controlnets", "Unknown ControlNet cany. Did you mean canny"),
        ({"controlnets": [CONTROL | {"image": b"text"}]}, "controlnets", r"controlnets\[0\].image is not an image"),
        ({"controlnets": [CONTROL | {"scale": 11}]}, "controlnets", r"controlnets\[0\].scale=11"),
        ({"controlnets": [CONTROL | {"start": 0.5, "end": 0.5}]}, "controlnets", "must be less than its end"),
        ({"model": "text", "prompt_syntax": "a1111"}, "prompt_syntax", "Use weighted or literal"),
        ({"prompt": "[a|b]", "prompt_syntax": "a1111"}, "prompt", "alternation"),
        ({"prompt": "a BREAK b"}, "prompt", "76 tokens"),
        ({"model": "text", "prompt": f"({'a' * 40}:1.2)"}, "prompt", "46 tokens"),
        ({"model": "text", "clip_skip": 2}, "clip_skip", "no CLIP layer"),
        ({"clip_skip": 4}, "clip_skip", "exceeds max_clip_skip=3"),
        ({"guidance_rescale": 0.5, "guidance": 1}, "guidance_rescale", "no effect at guidance=1"),
        ({"guidance_interval": [1, 5], "guidance": 1}, "guidance_interval", "no effect at guidance=1"),
        ({"guidance_interval": [5, 1]}, "guidance_interval", r"Write it as \[1, 5\]"),
        ({"guidance_interval": [1]}, "guidance_interval", "at least 2 items"),
        ({"guidance_interval": [0, float("nan")]}, "guidance_interval", "finite"),
        ({"step_cache": 2}, "step_cache", "step_cache=2 should be less than or equal to 1"),
        ({"step_cache": 0.1, "model": "text"}, "step_cache", "text is not a transformer"),
        ({"step_cache": 0.1, "controlnets": [CONTROL]}, "step_cache", "conflicts with controlnets"),
        ({"schedule": "beta", "scheduler": "simple"}, "schedule", "set twice"),
    ],
)
def test_invalid_field_is_rejected_before_any_image_is_decoded(client, monkeypatch, fields, param, message):
    monkeypatch.setattr(images, "_decode_image", None)
    with pytest.raises(ApiError, match=message) as error:
        client.process(**fields)
    assert error.value.param == param
    assert isinstance(error.value, FieldError) == ("Unknown" not in message)


def test_control_interval_must_contain_a_step(client):
    with pytest.raises(FieldError, match="contains none of the 4 steps"):
        client.process(controlnets=[CONTROL | {"end": 0.2}], steps=4)
    assert get_inputs(client, controlnets=[CONTROL | {"end": 0.2}], steps=5).controls


def test_prompt_controls_reach_conditioning_only_where_they_apply(client):
    def get_controls(**fields):
        (conditioning,) = client.process(**fields).engine_request.conditionings
        return conditioning.prompt_syntax, conditioning.clip_skip, conditioning.guidance_rescale

    assert get_controls(prompt=f"({'a' * 40}:1.2)") == ("weighted", 1, 0)
    assert get_controls(prompt_syntax="A1111", clip_skip=2, guidance_rescale=0.7) == ("a1111", 2, 0.7)
    no_op_fields = {"clip_skip": 1, "guidance_rescale": 0, "reference_images": [], "controlnets": []}
    assert get_controls(model="text", prompt_syntax="weighted", **no_op_fields) == ("literal", 1, 0)


def test_other_tools_spellings(client):
    parameters = client.process(sampler="DPM++ 3M SDE", scheduler="SGM Uniform", seed=-1).parameters
    assert (parameters["sampler"], parameters["schedule"]) == ("dpmpp_3m_sde", "sgm_uniform")
    assert 0 <= parameters["seed"] != client.process(seed=-1).parameters["seed"]
    assert client.process(sampler="DPM++ SDE Karras").parameters["sampler"] == "dpmpp_sde"


@pytest.mark.parametrize(
    "fields",
    [
        {"reference_images": [SQUARE]},
        {"controlnets": [CONTROL]},
        {"clip_skip": 2},
        {"guidance_rescale": 0.5},
        {"guidance_interval": [1, 5]},
        {"step_cache": 0.1},
    ],
)
def test_plan_does_not_run_with_uncalibrated_field(client, fields):
    assert client.process().parameters["plan"] == FITTED_PLAN.id
    assert "plan" not in client.process(**fields).parameters
    with pytest.raises(FieldError, match=f"conflicts with {min(fields)}"):
        client.process(**fields, plan=FITTED_PLAN.id)


def test_plan_runs_with_a_clip_skip_that_selects_the_default_layer(tmp_path):
    model = replace(MODELS["all"], info=replace(MODELS["all"].info, default_clip_skip=2))
    client = ResolvingClient(tmp_path, {"all": model})
    assert client.process(clip_skip=2).parameters["plan"] == FITTED_PLAN.id
    assert "plan" not in client.process(clip_skip=3).parameters


def test_metadata_has_hashes_and_reproduces_request(client):
    inputs = {"reference_images": [WIDE, TALL], "prompt": "(a:1.2)"}
    processed = client.process(**inputs, controlnets=[CONTROL | {"scale": 0.5}], clip_skip=2, guidance_rescale=0.5)
    metadata = json.loads(build_metadata(processed, 0))
    assert (metadata["sigmaserve"], metadata["needs"]) == (2, ["prompt", "reference_images", "controlnets"])
    assert metadata["controlnet_hashes"] == {"canny": hash_bytes(serialize_lora(0))}
    expected = {"reference_images": [hash_bytes(WIDE), hash_bytes(TALL)], "controlnets": [hash_bytes(SQUARE)]}
    assert metadata["image_hashes"] == expected
    stored = get_stored_request(metadata)
    assert stored["controlnets"] == [{"name": "canny", "scale": 0.5, "start": 0, "end": 1}]
    stored["controlnets"][0]["image"] = SQUARE
    repeated = client.process(**stored, **inputs)
    assert repeated.engine_request.conditionings == processed.engine_request.conditionings
    assert build_metadata(repeated, 0) == build_metadata(processed, 0)


@pytest.mark.parametrize("fields", [{"guidance_interval": [0.5, 5]}, {"step_cache": 0.1}])
def test_skipped_work_is_returned_and_stored(client, fields):
    processed = client.process(**fields)
    metadata = json.loads(build_metadata(processed, 0))
    assert metadata["sigmaserve"] == 2
    assert fields.items() <= processed.parameters.items()
    repeated = client.process(**get_stored_request(metadata))
    assert repeated.engine_request.conditionings == processed.engine_request.conditionings


def test_stored_weights_keep_their_meaning(client):
    assert get_stored_request({"parameters": {"prompt": "(a:1.2)"}})["prompt_syntax"] == "literal"
    for prompt, syntax in (("(a:1.2)", "weighted"), ("(a)", "a1111"), ("(a:1.2)", "literal")):
        metadata = json.loads(build_metadata(client.process(prompt=prompt, prompt_syntax=syntax), 0))
        assert get_stored_request(metadata)["prompt_syntax"] == syntax


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference_images": [SQUARE, WIDE]}, r"the image of reference_images\[1\] was"),
        ({"reference_images": [SQUARE]}, r"the image of reference_images\[1\] was .*, now none"),
        ({"controlnets": [CONTROL | {"image": WIDE}]}, r"the image of controlnets\[0\] was"),
        ({"controlnets": [CONTROL | {"end": 0.5}]}, r"controlnets\[0\].end was 1.0, now 0.5"),
        ({"clip_skip": 2}, "clip_skip was none, now 2"),
        ({"guidance_rescale": 0.5}, "guidance_rescale was none"),
        ({"guidance_interval": [1, 5]}, "guidance_interval was none"),
        ({"prompt_syntax": "literal"}, "prompt_syntax of line 1 was 'weighted', now 'literal'"),
        ({}, "another version of ControlNet canny"),
    ],
)
def test_resume_rejects_other_inputs(client, changes, message):
    fields = {"reference_images": [SQUARE, TALL], "controlnets": [CONTROL]}
    client.run_bulk(1, "(a:1.2)", **fields)
    assert client.run_bulk(2, "(a:1.2)", **fields)[0]["format"] == 3
    (inputs,) = (request.image_inputs for request in client.requests)
    assert (len(inputs.references), len(inputs.controls)) == (2, 1)
    if not changes:
        write_controlnet(client, "canny.safetensors", serialize_lora(9))
    with pytest.raises(SetupError, match=message):
        client.run_bulk(3, "(a:1.2)", **fields | changes)


def test_manifest_records_weights_and_format_2_resumes_them_as_text(client):
    def resume(seed_count, prompts):
        manifest, _ = client.run_bulk(seed_count, prompts)
        return manifest, {request.conditionings[0].prompt_syntax for request in client.requests}

    resume(1, "a\n(b:1.2)")
    resume(2, "a")  # The manifest keeps the removed line.
    manifest, syntaxes = resume(2, "a\n(b:1.2)")
    assert (manifest["format"], manifest["settings"].pop("prompt_syntax"), syntaxes) == (3, "weighted", {"weighted"})
    (client.root / "out/manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    assert resume(3, "a\n(b:1.2)")[1] == resume(4, "a\n(b:1.2)")[1] == {"literal"}


def test_long_and_short_base64_is_decoded_in_lists_and_entries():
    files = [b"a" * MAX_STRING_LENGTH, b"b", b"c" * MAX_STRING_LENGTH]
    texts = [base64.b64encode(file).decode() for file in files]
    body = {"reference_images": texts, "controlnets": [{"image": text, "name": "a"} for text in texts]}
    request = parse_json(json.dumps(body, indent=1).encode())
    assert request.condition_images == files * 2
    assert request.upload_bytes == 2 * sum(map(len, files))
    assert parse_json(json.dumps({"reference_images": texts[0]}).encode()).reference_images == files[:1]
    with pytest.raises(FieldError, match="A string exceeds"):
        parse_json(json.dumps({"reference_images": ["AAAA"], "sigmas": texts}).encode())


def test_openai_edit_sends_references_and_inpaints_the_first():
    def process(*form, model="all"):
        request, options = parse_openai_form([("model", model), ("image[]", WIDE), *form])
        processed = options.process_request(request, MODELS, Limits(), "id", use_alpha_mask=True, use_references=True)
        inputs = processed.engine_request.image_inputs
        return [pixels.shape[1] for pixels in inputs.references], inputs.image is not None, inputs.mask is not None

    assert process() == ([50], False, False)
    assert process(("image[]", TALL)) == ([50, 24], False, False)
    assert process(("image[]", TALL), ("mask", image_to_bytes(Image.new("RGBA", (50, 34))))) == ([50, 24], True, True)
    assert process(("reference_images[]", TALL)) == ([24], True, False)
    assert process(model="text") == ([], True, False)
    for model, message in (("all", "3 images, which exceeds max_reference_images=2"), ("text", "only one image")):
        with pytest.raises(FieldError, match=message) as error:
            process(("image[]", TALL), ("image[]", TALL), model=model)
        assert error.value.param == "image"
