"""Prompt weights, BREAK, clip_skip and guidance_rescale, against A1111's arithmetic and diffusers."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.modules.text_encoders import apply_prompt_weights
from sigmaserve_models.sampling.step import rescale_guidance
from testing.engines import (
    create_fixed_profile_engine,
    get_max_rmse,
    load_small_model,
    make_request,
    run_batch,
    run_request,
)
from testing.tiny_pipelines import make_clip, make_sd3, make_sdxl, make_stable_diffusion, save_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning:diffusers")

LAYER_COUNT = 4
REQUEST = {"prompt": "a red fox", "negative_prompt": "blur", "seed": 3, "guidance": 9, "steps": 4}


def deepen_encoders(factory, **config):
    """Return the pipeline with deeper CLIP encoders, whose output has a nonzero mean, as a trained one has."""
    pipeline = factory()
    for name in ("text_encoder", "text_encoder_2"):
        if (original := getattr(pipeline, name, None)) is not None:
            is_projected = hasattr(original, "text_projection")
            clip = make_clip(original.config.hidden_size, is_projected, num_hidden_layers=LAYER_COUNT, **config)
            getattr(clip, "text_model", clip).final_layer_norm.bias.data.normal_(-0.1, 0.05)
            clip.get_input_embeddings().weight.data += 0.1
            pipeline.register_modules(**{name: clip})
    return pipeline


FACTORIES = {
    "sd1": partial(deepen_encoders, make_stable_diffusion),
    "sd2": partial(deepen_encoders, make_stable_diffusion, hidden_act="gelu"),
    "sdxl": partial(deepen_encoders, make_sdxl),
    "sd3": partial(deepen_encoders, partial(make_sd3, with_t5=False)),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@pytest.fixture(scope="module")
def load_case(root):
    """A function from a name in FACTORIES to its diffusers pipeline and its model."""
    return cache(lambda name: (save_pipeline(FACTORIES[name], root / name), load_small_model(root / name)))


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def encode(model, prompt, negative_prompt="", **fields):
    return model.encode_conditioning(Conditioning(prompt, negative_prompt, do_cfg=True, **fields), ImageInputs(16, 16))


def encode_reference(pipeline, prompt, clip_skip=None):
    """Return diffusers' hidden states for a prompt of one chunk."""
    other_prompts = {"prompt_2": None, "prompt_3": None} if hasattr(pipeline, "tokenizer_3") else {}
    options = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False, "clip_skip": clip_skip}
    return pipeline.encode_prompt(prompt, device="cpu", **other_prompts, **options)[0][0]


@pytest.mark.parametrize(("name", "widths"), [("sd1", [16]), ("sdxl", [16, 24])])
def test_weights_scale_tokens_and_restore_the_mean_of_each_chunk_and_encoder(load_case, name, widths):
    pipeline, model = load_case(name)

    def encode_chunk(text, weights):
        multipliers = torch.tensor([1, *weights, *[1] * (76 - len(weights))])[:, None]
        outputs = encode_reference(pipeline, text).split(widths, dim=1)
        return torch.cat([z * multipliers * z.mean() / (z * multipliers).mean() for z in outputs], dim=1)

    embeddings = encode(model, "a ((red)) BREAK (fox:0.5)", "(blur:1.5)", prompt_syntax="a1111")
    expected = torch.cat([encode_chunk("a red", [1, 1.21, 1.21, 1.21]), encode_chunk("fox", [0.5] * 3)])
    torch.testing.assert_close(embeddings.conditional["encoder_hidden_states"], expected)
    expected = torch.cat([encode_chunk("blur", [1.5] * 4), encode_chunk("", [])])
    torch.testing.assert_close(embeddings.unconditional["encoder_hidden_states"], expected)
    if name == "sdxl":
        assert torch.equal(embeddings.conditional["text_embeds"], encode(model, "a red").conditional["text_embeds"])


@pytest.mark.parametrize("syntax", ["weighted", "a1111"])
def test_prompt_without_syntax_has_literal_embeddings(load_case, syntax):
    _, model = load_case("sdxl")
    prompt = "a" * 60 + ", " + "b" * 30 + " (c"
    torch.testing.assert_close(encode(model, prompt, prompt_syntax=syntax), encode(model, prompt), rtol=0, atol=0)


def test_prompt_cache_separates_syntax_and_clip_skip(load_case):
    _, model = load_case("sd1")
    cases = [{}, {"prompt_syntax": "weighted"}, {"prompt_syntax": "a1111"}, {"clip_skip": 2}]
    pairs = [encode(model, "((a:1.5))", "((b:1.5))", **fields)[:2] for fields in cases]
    assert len({row["encoder_hidden_states"].numpy().tobytes() for pair in pairs for row in pair}) == 2 * len(cases)


@pytest.mark.parametrize("weights", [[1.0, -1.0], [1.0, -0.9999], [0.0, 0.0]])
def test_weights_that_cancel_skip_the_mean_correction(weights):
    hidden_states = torch.tensor([[800.0, 200.0]] * 2, dtype=torch.float16)
    expected = (hidden_states * torch.tensor(weights)[:, None]).half()
    assert torch.equal(apply_prompt_weights(hidden_states, weights), expected)


@pytest.mark.parametrize(
    ("name", "skipped_layers"),  # diffusers counts from the layer that the model was trained on.
    [("sd1", [0, 1, 2, 3]), ("sd2", [0, 0, 1, 2, 3]), ("sdxl", [0, 0, 1, 2]), ("sd3", [0, 0, 1, 2])],
)
def test_clip_skip_matches_diffusers(load_case, monkeypatch, name, skipped_layers):
    pipeline, model = load_case(name)
    if name in ("sd1", "sd2"):  # diffusers reads an attribute that transformers 5 has removed.
        monkeypatch.setitem(vars(pipeline.text_encoder), "text_model", pipeline.text_encoder)
    assert model.info.max_clip_skip == len(skipped_layers)
    assert model.info.default_clip_skip == skipped_layers.count(0)
    for clip_skip, skipped in enumerate(skipped_layers, start=1):
        actual = encode(model, "a fox", clip_skip=clip_skip).conditional["encoder_hidden_states"]
        torch.testing.assert_close(actual, encode_reference(pipeline, "a fox", skipped or None))


@pytest.mark.parametrize(("name", "second_sigma"), [("sd1", 6.4746), ("sd2", 6.4746), ("sdxl", 6.3184)])
def test_align_your_steps_uses_the_sigmas_of_the_family(load_case, name, second_sigma):
    request = make_request(create_fixed_profile_engine(load_case(name)[1]), schedule="align_your_steps", steps=10)
    assert request.table.steps[1].sigma == pytest.approx(second_sigma, abs=1e-4)


def test_guidance_rescale_matches_diffusers_in_a_mixed_batch(load_case):
    pipeline, model = load_case("sd1")
    engine, request = create_fixed_profile_engine(model), REQUEST | {"sampler": "ddim", "schedule": "leading"}
    rescales = (0, 0.7, 1)
    images = run_batch(engine, [request | {"guidance_rescale": rescale} for rescale in rescales])
    for rescale, image in zip(rescales, images, strict=True):
        options = {"guidance_scale": 9, "guidance_rescale": rescale, "generator": torch.Generator().manual_seed(3)}
        output = pipeline("a red fox", negative_prompt="blur", num_inference_steps=4, output_type="np", **options)
        assert get_max_rmse(image, (output.images * 255).round()) <= 0.5
    assert get_max_rmse(images[0], images[1]) > 2
    deterministic = create_fixed_profile_engine(model, deterministic=True)
    requests = [request | {"guidance_rescale": rescale} for rescale in rescales]
    assert np.array_equal(run_batch(deterministic, requests), [run_request(deterministic, **each) for each in requests])


def test_guidance_rescale_leaves_rows_with_zero_rescale_or_zero_variance_unchanged():
    guided, conditional = torch.randn(2, 5, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    guided[2:4], conditional[3], guided[4] = 1, 0, torch.nan
    rescaled = rescale_guidance(guided, conditional, torch.tensor([1, 0, 1, 1, 1.0]).reshape(5, 1, 1, 1))
    assert rescaled[0].std().item() == pytest.approx(conditional[0].std().item(), rel=1e-6)
    assert torch.equal(rescaled[1:4], guided[1:4])
