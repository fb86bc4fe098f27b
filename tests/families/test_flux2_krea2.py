"""FLUX.2 and Krea 2 against their diffusers pipelines."""

from dataclasses import replace
from functools import cache, cached_property, partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

from sigmaserve_models.info import ImageInputs
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import pixels_to_tensor
from sigmaserve_models.references import CroppingRule
from sigmaserve_models.sampling.preconditioning import EmpiricalShift
from sigmaserve_models.spec import ModelSpec
from testing.engines import (
    create_engine,
    create_fixed_profile_engine,
    get_max_rmse,
    make_request,
    run_to_completion,
)
from testing.images import image_to_bytes, make_smooth_image
from testing.tiny_pipelines import make_flux2_dev, make_flux2_klein, make_krea2, save_pipeline
from tests.support.editing import encode_photo

MAX_RMSE = 0.5
MIN_CONTROL_RMSE = 4 * MAX_RMSE
PROMPT, SIZE = "a red fox", {"width": 24, "height": 16}
OTHER_PROMPT = "THE QUIET SEA BY NIGHT, 1872"
# The first is cropped. The last two have equal token counts, and different positions.
CROPPED, WIDE, TALL = (make_smooth_image(*size, seed=seed) for seed, size in enumerate([(67, 70), (72, 64), (64, 72)]))
# The factory, the publisher's steps, and its guidance.
CASES = {
    "klein-base": (make_flux2_klein, 50, 4.0),
    "klein": (partial(make_flux2_klein, is_distilled=True), 4, 1.0),
    "dev": (make_flux2_dev, 50, 4.0),
    "krea-raw": (make_krea2, 28, 4.5),
    "krea-turbo": (partial(make_krea2, is_distilled=True), 8, 0.0),
}


class Harness:
    def __init__(self, name, directory):
        factory, self.default_steps, self.guidance = CASES[name]
        self.pipeline = save_pipeline(factory, directory)
        self.spec = ModelSpec(str(directory), defaults={"width": 16, "height": 16})

    @cached_property
    def engine(self):
        return create_fixed_profile_engine(load_model(self.spec))

    def generate_expected(self, references=(), steps=3, **options):
        options |= {"image": list(references)} if references else {}
        options |= {"guidance_scale": self.guidance, "generator": torch.Generator().manual_seed(3), **SIZE}
        return (self.pipeline(prompt=PROMPT, num_inference_steps=steps, output_type="np", **options)[0] * 255).round()


def generate_batch(engine, reference_lists, **fields):
    """Run one request for each list of references, concurrently."""
    requests = []
    for references in reference_lists:
        request = make_request(engine, **{"prompt": PROMPT, "seed": 3, "steps": 3, **SIZE} | fields)
        image_inputs = replace(request.image_inputs, references=tuple(map(np.asarray, references)))
        requests.append(replace(request, image_inputs=image_inputs))
        engine.add_request(requests[-1])
    results = run_to_completion(engine)
    return [results[request.id] for request in requests]


def generate(engine, references=(), **fields):
    return generate_batch(engine, [references], **fields)[0]


@pytest.fixture(scope="module")
def get_harness(tmp_path_factory):
    root = tmp_path_factory.mktemp("flux2")
    return cache(lambda name: Harness(name, root / name))


@pytest.mark.parametrize("name", CASES)
def test_defaults_match_diffusers(get_harness, name):
    harness = get_harness(name)
    assert len(make_request(harness.engine, prompt=PROMPT).table.steps) == harness.default_steps
    expected = harness.generate_expected()
    assert get_max_rmse(generate(harness.engine), expected) <= MAX_RMSE
    assert get_max_rmse(generate(harness.engine, prompt=OTHER_PROMPT), expected) > MIN_CONTROL_RMSE
    assert get_max_rmse(generate(harness.engine, shift=1), expected) > MIN_CONTROL_RMSE
    if harness.guidance > 1:
        assert get_max_rmse(generate(harness.engine, guidance=9), expected) > MIN_CONTROL_RMSE


@pytest.mark.parametrize("name", ["klein-base", "klein", "dev"])
def test_references_match_diffusers(get_harness, name):
    harness = get_harness(name)
    for references, wrong_references in (([CROPPED], [WIDE]), ([CROPPED, WIDE], [WIDE, CROPPED])):
        expected = harness.generate_expected(references)
        assert get_max_rmse(generate(harness.engine, references), expected) <= MAX_RMSE
        assert get_max_rmse(generate(harness.engine, wrong_references), expected) > MIN_CONTROL_RMSE


def test_photo_has_at_most_the_tokens_of_the_native_size(get_harness):
    model, token_counts = load_model(get_harness("klein").spec), []
    engine = create_fixed_profile_engine(model)
    model.network.denoiser.x_embedder.register_forward_pre_hook(lambda _, x: token_counts.append(x[0].shape[1]))
    request = make_request(engine, prompt=PROMPT, steps=1, reference_images=[encode_photo()])
    assert request.image_inputs.references[0].shape == (220, 292, 3)
    engine.add_request(request)
    assert run_to_completion(engine)[request.id].shape == (1, 24, 32, 3)
    assert token_counts == [55 * 73 + 6 * 8]


def test_rows_of_one_batch_keep_their_own_reference_positions(get_harness):
    harness = get_harness("klein")
    batch_sizes = []
    model = load_model(harness.spec)
    engine = create_fixed_profile_engine(model)
    model.network.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    for reference, actual in zip((WIDE, TALL), generate_batch(engine, [[WIDE], [TALL]], steps=8), strict=True):
        assert get_max_rmse(actual, harness.generate_expected([reference], steps=8)) <= MAX_RMSE
    assert max(batch_sizes) == 2


@pytest.mark.slow
def test_openvino_matches_diffusers_with_and_without_references(get_harness):
    harness = get_harness("dev")
    engine = create_engine(load_model(harness.spec), precision="fp32")
    assert engine.served_models["model"].runner == "openvino"
    reference_lists = [[], [CROPPED, WIDE]]
    for references, actual in zip(reference_lists, generate_batch(engine, reference_lists), strict=True):
        assert get_max_rmse(actual, harness.generate_expected(references)) <= MAX_RMSE


def test_krea_negative_prompt_of_another_padded_length_matches_diffusers(get_harness):
    harness, fields = get_harness("krea-raw"), {"negative_prompt": "blur " * 40}
    assert get_max_rmse(generate(harness.engine, **fields), harness.generate_expected(**fields)) <= MAX_RMSE


def test_source_image_is_encoded_as_in_diffusers(get_harness):
    harness, pixels = get_harness("klein"), np.asarray(WIDE)
    expected = harness.pipeline._encode_vae_image(pixels_to_tensor(pixels)[None] * 2 - 1, None)[0]
    model = load_model(harness.spec)
    torch.testing.assert_close(
        model.prepare_init_latents(ImageInputs(*WIDE.size, pixels)).x0, expected, atol=1e-4, rtol=0
    )
    preview = model.get_preview_decoder()(expected[None])[0]
    colors = torch.nn.functional.avg_pool2d(pixels_to_tensor(pixels) * 2 - 1, 2)
    assert (preview - colors).std() < colors.std()


@pytest.mark.parametrize("size", [(1024, 1024), (701, 333), (3001, 2000), (500, 3999)])
def test_reference_is_resized_as_in_diffusers(size):
    image, processor, rule = make_smooth_image(*size), Flux2ImageProcessor(), CroppingRule(16)
    scaled = processor._resize_if_exceeds_area(image)
    width, height = (side // 16 * 16 for side in scaled.size)
    expected = processor.preprocess(scaled, height, width, resize_mode="crop")[0]
    assert rule.get_output_size([size, (64, 64)]) == (width, height)
    torch.testing.assert_close(pixels_to_tensor(rule.resize(np.asarray(image))) * 2 - 1, expected)


@pytest.mark.parametrize("patch_count", [256, 4096, 4300, 4301])
@pytest.mark.parametrize("steps", [1, 4, 50, 300])
def test_shift_matches_diffusers(patch_count, steps):
    assert EmpiricalShift().get_log_shift(patch_count, steps) == pytest.approx(compute_empirical_mu(patch_count, steps))


def test_step_count_sets_the_shift(get_harness):
    harness = get_harness("klein-base")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(harness.pipeline.scheduler.config)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 50, 50), mu=compute_empirical_mu(24, 50))
    sigmas = np.array([step.sigma for step in make_request(harness.engine, prompt=PROMPT, **SIZE).table.steps])
    assert sigmas[1:] / (1 + sigmas[1:]) == pytest.approx(scheduler.sigmas[1:-1].numpy(), abs=1e-5)


def test_img2img_starts_from_the_noised_source(get_harness):
    """diffusers has no img2img pipeline for FLUX.2, so its schedule and initial latents are given to the plain one."""
    harness, image = get_harness("klein"), make_smooth_image(**SIZE)
    pipeline, shift = harness.pipeline, np.exp(compute_empirical_mu(24, 4))
    x0 = pipeline._encode_vae_image(pixels_to_tensor(np.asarray(image))[None] * 2 - 1, None).detach()
    noise, time = torch.randn(x0.shape, generator=torch.Generator().manual_seed(3)), shift / (shift + 1)
    expected = harness.generate_expected(steps=4, sigmas=[0.5, 0.25], latents=torch.lerp(x0, noise, time))
    actual = generate(harness.engine, image=image_to_bytes(image), strength=0.5, steps=4)
    assert get_max_rmse(actual, expected) <= MAX_RMSE
    assert get_max_rmse(generate(harness.engine, steps=4), expected) > MIN_CONTROL_RMSE
