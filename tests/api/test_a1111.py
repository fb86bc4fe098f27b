"""The translation of A1111's bodies, against values worked out from A1111's definitions."""

import asyncio
import itertools
import json
from dataclasses import replace
from functools import partial

import httpx
import numpy as np
import pytest
from PIL import Image

from sigmaserve.api.a1111.images import EditOptions, prepare_edit
from sigmaserve.api.a1111.samplers import SAMPLERS, SCHEDULERS
from sigmaserve.api.a1111.schemas import Options, parse_img2img, parse_txt2img
from sigmaserve.api.a1111.translation import process_request, split_request
from sigmaserve.api.app import create_app
from sigmaserve.config import ComputeConfig, Limits, ServerConfig
from sigmaserve.errors import FieldError, OverloadedError
from sigmaserve.executor.in_process import InProcessExecutor
from sigmaserve.library import ModelSpec, OwnNetwork
from sigmaserve.service.service import Service
from sigmaserve_models.loader.load import load_model
from testing.engines import create_fixed_profile_engine
from testing.images import base64_to_image, image_to_base64, image_to_bytes, make_smooth_image
from testing.tiny_pipelines import make_flux, make_stable_diffusion, save_pipeline
from tests.test_library import HookedNetwork

SOURCE = image_to_base64(make_smooth_image(16, 16))
PLAIN_EDIT = EditOptions((16, 16), 0, (0, 0), should_invert_mask=False, should_fill=False, region_padding=None)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("a1111")
    save_pipeline(make_stable_diffusion, root / "sd")
    save_pipeline(lambda: make_flux(dev=True), root / "flux")
    engines = {name: create_fixed_profile_engine(load_model(str(root / name))) for name in ("sd", "flux")}
    return {name: engine.served_models["model"] for name, engine in engines.items()}


@pytest.fixture
def translate(models):
    def translate_body(model="sd", **fields):
        body = (parse_img2img if "init_images" in fields else parse_txt2img)(json.dumps(fields).encode())
        options = Options(sd_model_checkpoint=model).merge(body.override_settings)
        requests = split_request(body, options, Limits())
        return [process_request(body, options, request, models, Limits(), "id") for request in requests]

    return translate_body


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"sampler_name": "Euler a", "scheduler": "automatic"}, {"sampler": "ddim", "eta": 1, "schedule": "normal"}),
        ({"sampler_index": "k_euler_a", "eta": 0.5}, {"sampler": "ddim", "eta": 0.5}),
        ({"sampler_name": "DPM++ 2M", "sampler_index": "Euler", "eta": 1}, {"schedule": "karras", "eta": None}),
        ({"sampler_name": "DPM++ 2M Karras", "scheduler": "Simple"}, {"sampler": "dpmpp_2m", "schedule": "karras"}),
        ({"sampler_name": "Euler SGM Uniform"}, {"sampler": "euler", "schedule": "sgm_uniform"}),
        ({"sampler_name": "DPM++ 2M SDE"}, {"sampler": "dpmpp_2m_sde", "schedule": "exponential"}),
        ({"sampler_name": "DDIM", "scheduler": "normal"}, {"eta": 0, "schedule": "leading", "clip": False}),
        ({"sampler_name": "Heun", "s_churn": 2, "s_tmax": 0}, {"s_churn": 2, "s_tmax": None}),
        ({"sampler_name": "DPM++ 2M", "s_churn": 2, "s_noise": 0}, {"s_churn": None}),
        ({"cfg_scale": 1, "negative_prompt": "blur"}, {"guidance": 1, "negative_prompt": None}),
        ({"cfg_scale": 3, "negative_prompt": "blur"}, {"guidance": 3, "negative_prompt": "blur"}),
        ({"override_settings": {"CLIP_stop_at_last_layers": 2}}, {"clip_skip": 2, "prompt_syntax": "a1111"}),
        ({"seed": "7", "steps": "3", "eta": "", "width": ""}, {"seed": 7, "steps": 3}),
        ({"clip_skip": 0, "override_settings": {"CLIP_stop_at_last_layers": 0}}, {"clip_skip": 1}),
        ({"init_images": [SOURCE], "resize_mode": "1", "width": 16, "height": 8}, {"height": 8}),
        ({"width": 17, "height": 9, "batch_size": 2, "n_iter": 3}, {"width": 16, "height": 8, "n": 6}),
        ({"model": "flux", "sampler_name": "DPM++ 2M", "cfg_scale": 1}, {"schedule": "flow"}),
        ({"model": "flux", "distilled_cfg_scale": 2, "negative_prompt": "blur", "clip_skip": 2}, {"guidance": 2}),
    ],
)
def test_fields_mean_what_they_mean_in_a1111(translate, fields, expected):
    (processed,) = translate(**fields)
    assert {name: processed.parameters.get(name) for name in expected} == expected


@pytest.mark.parametrize("model", ["sd", "flux"])
def test_every_listed_sampler_takes_every_listed_scheduler(translate, model):
    for sampler in SAMPLERS:
        for scheduler in SCHEDULERS.keys() - ({"DDIM"} if model == "flux" else set()):
            (processed,) = translate(model, sampler_name=sampler, scheduler=scheduler, steps=4)
            assert processed.parameters["sampler"] == SAMPLERS[sampler].name


def test_third_order_sampler_discards_the_penultimate_sigma(translate):
    (processed,) = translate(sampler_name="DPM++ 3M SDE", steps=4)
    preconditioner = processed.served_model.info.preconditioner
    expected = np.geomspace(preconditioner.sigma_max, preconditioner.sigma_min, 5)[:4]
    assert processed.parameters["sigmas"] == pytest.approx([*expected, 0])


@pytest.mark.parametrize(
    ("sampler", "strength", "step_count"),
    [("Euler", 0.75, 16), ("Euler", 1, 20), ("Euler", 0.01, 1), ("DDIM", 0.5, 10)],
)
def test_img2img_runs_as_many_steps_as_a1111(translate, sampler, strength, step_count):
    (processed,) = translate(init_images=[SOURCE], sampler_name=sampler, steps=20, denoising_strength=strength)
    assert len(processed.engine_request.table.steps) == step_count


def test_variations_share_the_seed_and_count_up_the_subseed(translate):
    requests = [each.engine_request for each in translate(seed=5, subseed=9, subseed_strength=0.2, batch_size=2)]
    assert [(request.seed, request.n, *request.blend) for request in requests] == [(5, 1, 9, 0.2), (5, 1, 10, 0.2)]


def test_several_init_images_form_a_batch(translate):
    other = image_to_base64(make_smooth_image(16, 16, seed=1))
    requests = [each.engine_request for each in translate(init_images=[SOURCE, other], batch_size=3, n_iter=2, seed=5)]
    assert [request.seed for request in requests] == [5, 6, 7, 8]
    first, second, third, _ = (request.image_inputs.image for request in requests)
    assert np.array_equal(first, third)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(("max_queue", "rejected_calls"), [(1024, ()), (1, ()), (1024, (4, 5))])
def test_split_request_returns_the_images_of_its_parts(monkeypatch, max_queue, rejected_calls):
    """In `rejected_calls`, other clients have filled the queue. Call 3 is the first part of the split request."""
    model = OwnNetwork(HookedNetwork(), prediction="edm", size=16).to_model()
    compute, limits = ComputeConfig(("cpu",), "fp32"), Limits(max_queue=max_queue)
    config = ServerConfig({"own": ModelSpec("own")}, compute=compute, limits=limits)
    service = Service(config, partial(InProcessExecutor, model_loader=lambda *_: model))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://localhost")
    submit, call_indices = service.executor.submit, itertools.count()

    def submit_or_reject(*arguments):
        if next(call_indices) in rejected_calls:
            raise OverloadedError("queue_full", "The queue is full.")
        return submit(*arguments)

    monkeypatch.setattr(service.executor, "submit", submit_or_reject)
    variation = {"seed": 5, "subseed_strength": 0.5}
    files = [image_to_base64(make_smooth_image(16, 16, seed=seed)) for seed in range(3)]

    async def post_body(route, **fields):
        response = await client.post(f"/sdapi/v1/{route}", json=fields | {"steps": 4})
        return [base64_to_image(image) for image in response.raise_for_status().json()["images"]]

    async def compare_images():
        async with asyncio.timeout(120), service.start():
            expected = [(await post_body("txt2img", **variation, subseed=9 + index))[0] for index in range(3)]
            assert np.array_equal(await post_body("txt2img", **variation, subseed=9, batch_size=3), expected)
            expected = [(await post_body("img2img", init_images=[files[seed]], seed=seed))[0] for seed in range(3)]
            assert np.array_equal(await post_body("img2img", init_images=files, seed=0, batch_size=3), expected)

    asyncio.run(compare_images())


def test_output_pixels_are_limited_over_all_parts(translate, monkeypatch):
    monkeypatch.setattr("sigmaserve_models.utils.images.MAX_PIXELS", 2 * 16 * 16)
    with pytest.raises(FieldError, match="batch_size: n=3 exceeds the limit of 2"):
        translate(init_images=[SOURCE], width=16, height=16, subseed_strength=0.5, batch_size=3)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"enable_hr": True}, "enable_hr"),
        ({"restore_faces": True}, "restore_faces"),
        ({"script_name": "x/y/z plot"}, "script_name"),
        ({"styles": ["noir"]}, "styles"),
        ({"alwayson_scripts": {"ADetailer": {"args": [True, {}]}}}, "alwayson_scripts"),
        ({"alwayson_scripts": {"ControlNet": {"args": [{"model": "canny"}]}}}, "alwayson_scripts"),
        ({"seed_resize_from_w": 8, "seed_resize_from_h": 8}, "seed_resize_from_w"),
        ({"override_settings": {"sd_vae": "other.pt"}}, "sd_vae"),
        ({"override_settings": [1]}, "override_settings"),
        ({"sampler_name": "DPM++ 2M SDE Heun"}, "sampler_name"),
        ({"scheduler": "kl_optimal"}, "scheduler"),
        ({"prompt": "[cat:dog:0.5]"}, "prompt"),
        ({"batch_size": 1000, "n_iter": 1000}, "batch_size"),
        ({"steps": 10**6, "sampler_name": "DPM++ 3M SDE"}, "steps"),
        ({"model": "flux", "cfg_scale": 7}, "cfg_scale"),
        ({"init_images": []}, "init_images"),
        ({"init_images": ["AAAA"]}, "init_images"),
        ({"init_images": [SOURCE, SOURCE]}, "init_images"),
        ({"init_images": [SOURCE], "width": 10**6}, "width"),
        ({"init_images": [SOURCE], "resize_mode": 3}, "resize_mode"),
        ({"init_images": [SOURCE], "mask": SOURCE, "inpainting_fill": 2}, "inpainting_fill"),
    ],
)
def test_unsupported_field_is_named(translate, fields, param):
    with pytest.raises(FieldError, match=param.removesuffix("_name")) as error:
        translate(**fields)
    assert error.value.param == param


def test_inert_fields_change_nothing(translate):
    fields = {"init_images": [SOURCE], "seed": 1}
    scripts = {"ADetailer": {"args": [False, {}]}, "ControlNet": {"args": [{"enabled": False}]}, "other": {"args": []}}
    inert = {"enable_hr": True, "inpainting_fill": 3, "mask": "", "styles": [], "alwayson_scripts": scripts}
    inert |= {"seed_resize_from_w": 8, "eta": 1, "override_settings": {"sd_vae": "Automatic", "grid_save": True}}
    assert translate(**fields | inert)[0].parameters == translate(**fields)[0].parameters


@pytest.fixture
def prepare(models):
    def prepare_pixels(image, mask=None, **options):
        files = [each and image_to_bytes(each) for each in (image, mask)]
        info = replace(models["sd"].info, prompt_limits=(), channels=len(image.getbands()))
        return prepare_edit(*files, PLAIN_EDIT._replace(**options), info)

    return prepare_pixels


def make_box_mask(size, box, mode="L", background=0, color=255):
    mask = Image.new(mode, size, background)
    mask.paste(color, box)
    return mask


def test_resize_modes_stretch_crop_and_pad(prepare):
    pixels = np.repeat(np.arange(0, 256, 8, np.uint8)[None, :, None], 16, 0).repeat(3, 2)
    pixels[0] = 255
    stretched, cropped, padded = (
        np.asarray(prepare(Image.fromarray(pixels), resize_mode=mode)[0].image, int) for mode in range(3)
    )
    assert np.abs(stretched[1:] - pixels[1:, ::2] - 4).max() <= 1
    assert np.array_equal(cropped, pixels[:, 8:24])
    assert (padded[:4] == padded[4]).all()
    assert (padded[12:] == padded[11]).all()
    assert not (padded[5] == padded[4]).all()


def test_mask_is_its_alpha_or_else_its_luminance(prepare):
    box, image = (4, 4, 8, 12), make_smooth_image(16, 16)
    expected = make_box_mask(image.size, box)
    black_brush = make_box_mask(image.size, box, "RGBA", (255, 255, 255, 0), (0, 0, 0, 255))
    for mask in (expected, expected.convert("RGBA"), black_brush):
        assert np.array_equal(prepare(image, mask)[0].mask, expected)
    assert np.array_equal(prepare(image, expected, should_invert_mask=True)[0].mask, 255 - np.asarray(expected))


@pytest.mark.parametrize(
    ("bounds", "padding", "expected_box"),
    [
        ((40, 20, 56, 24), 0, (40, 14, 56, 30)),
        ((40, 20, 56, 24), 2, (38, 12, 58, 32)),
        ((0, 0, 2, 10), 1, (0, 0, 11, 11)),
    ],
)
def test_only_the_masked_region_is_repainted_at_full_resolution(prepare, bounds, padding, expected_box):
    image, mask = make_smooth_image(90, 50), make_box_mask((90, 50), bounds)
    inputs, source = prepare(image, mask, region_padding=padding)
    assert np.array_equal(inputs.image, image.crop(expected_box).resize((16, 16), Image.Resampling.LANCZOS))
    red = Image.new("RGB", image.size, "red")
    assert np.array_equal(source.composite(red.resize((16, 16))), Image.composite(red, image, mask))


def test_blur_softens_only_the_composite(prepare):
    inputs, source = prepare(make_smooth_image(16, 16), make_box_mask((16, 16), (8, 0, 16, 16)), mask_blur=(2, 0))
    assert np.asarray(inputs.mask)[0].tolist() == [0] * 8 + [255] * 8
    weights = np.asarray(source.mask)[0]
    assert weights[0] == 0 < weights[5] < weights[7] < weights[8] == 255


def test_fill_erases_the_masked_content(prepare):
    box = (4, 4, 12, 12)
    image = make_box_mask((16, 16), box, "RGB", (20, 90, 200), (255, 0, 0))
    inputs, source = prepare(image, make_box_mask((16, 16), box), should_fill=True)
    assert np.abs(np.asarray(inputs.image, int) - (20, 90, 200)).max() <= 3
    assert np.array_equal(source.image, image)


@pytest.mark.parametrize(("mode", "color"), [("L", 90), ("RGBA", (20, 90, 200, 100))])
def test_fill_keeps_the_unmasked_pixels_in_every_mode(prepare, mode, color):
    image = Image.new(mode, (16, 16), color)
    inputs, _ = prepare(image, make_box_mask((16, 16), (8, 0, 16, 16)), should_fill=True)
    assert np.array_equal(np.asarray(inputs.image)[:, :8], np.asarray(image)[:, :8])
    assert prepare(image, Image.new("L", (16, 16), 255), should_fill=True)[0].image.mode == mode
