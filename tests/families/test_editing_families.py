"""FLUX.1 Kontext, Qwen-Image-Edit and Qwen-Image-2.1 against their diffusers pipelines."""

import io
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as edit_plus
from PIL import Image
from tokenizers import Tokenizer

from sigmaserve_models.families.flux import KONTEXT_RULE
from sigmaserve_models.families.qwen_image_edit import REFERENCE_RULE, VISION_RULE
from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.utils.errors import SetupError
from testing.engines import create_fixed_profile_engine, get_max_rmse, make_request
from testing.images import make_right_half_mask
from testing.tiny_editing_pipelines import EDITING_FACTORIES, make_qwen_image21, shrink_references
from tests.support.editing import (
    MAX_RMSE,
    MIN_CONTROL_RMSE,
    OTHER_WIDE,
    TALL,
    WIDE,
    EditingCase,
    encode_photo,
)
from tests.support.request_loras import run_requests

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning:diffusers")

TURBO_TIMES = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]
PUBLISHED_AREAS = {REFERENCE_RULE: edit_plus.VAE_IMAGE_SIZE, VISION_RULE: edit_plus.CONDITION_IMAGE_SIZE}


@pytest.fixture(autouse=True)
def use_small_references(monkeypatch):
    shrink_references(monkeypatch)


@pytest.fixture(scope="module")
def get_case(tmp_path_factory):
    root = tmp_path_factory.mktemp("editing")
    return cache(lambda family: EditingCase(family, root / family))


@pytest.mark.parametrize("family", EDITING_FACTORIES)
def test_one_reference_matches_diffusers(get_case, family):
    case = get_case(family)
    expected = case.generate_expected([WIDE])
    assert get_max_rmse(case.generate([WIDE]), expected) <= MAX_RMSE
    assert get_max_rmse(case.generate([OTHER_WIDE]), expected) > MIN_CONTROL_RMSE
    assert get_max_rmse(case.generate([WIDE], prompt="the quiet sea by night"), expected) > MIN_CONTROL_RMSE


@pytest.mark.parametrize("family", ["qwen_image_edit_2509", "qwen_image_edit_2511", "qwen_image21"])
def test_two_references_match_diffusers_in_order(get_case, family):
    case = get_case(family)
    expected = case.generate_expected([WIDE, TALL])
    assert get_max_rmse(case.generate([WIDE, TALL]), expected) <= MAX_RMSE
    assert get_max_rmse(case.generate([TALL, WIDE]), expected) > MIN_CONTROL_RMSE


@pytest.mark.parametrize("family", ["flux_kontext", "qwen_image21"])
def test_text_to_image_matches_diffusers(get_case, family):
    case = get_case(family)
    assert get_max_rmse(case.generate([]), case.generate_expected([])) <= MAX_RMSE


@pytest.mark.parametrize("family", ["flux_kontext", "qwen_image_edit", "qwen_image21"])
def test_photo_is_reduced_by_the_resizing_rule(get_case, family):
    case = get_case(family)
    request = make_request(case.engine, **case.fields, reference_images=[encode_photo()])
    assert request.image_inputs.references[0][..., 0].size <= 1.01 * 2**21
    expected = case.generate_expected([Image.open(io.BytesIO(encode_photo()))])
    assert get_max_rmse(run_requests(case.engine, [request])[0], expected) <= MAX_RMSE


def test_transparent_reference_matches_diffusers(get_case):
    case, transparent = get_case("qwen_image21"), WIDE.copy()
    transparent.putalpha(make_right_half_mask(*WIDE.size))
    expected = case.generate_expected([transparent])
    assert expected.shape[-1] == 4
    assert get_max_rmse(case.generate([transparent]), expected) <= MAX_RMSE
    assert get_max_rmse(case.generate([WIDE]), expected) > MIN_CONTROL_RMSE


def test_vision_tokens_have_3d_positions(get_case, monkeypatch):
    """The reference pipeline has a hook that adds `mm_token_type_ids`. This shows that the comparison needs it."""
    case = get_case("qwen_image_edit_2509")
    monkeypatch.setattr(case.pipeline.text_encoder, "_forward_pre_hooks", {})
    assert get_max_rmse(case.generate([WIDE]), case.generate_expected([WIDE])) > MAX_RMSE


def test_turbo_runs_its_published_sigmas_from_model_index_or_by_distillation(get_case, tmp_path):
    case = EditingCase("qwen_image21", tmp_path, partial(make_qwen_image21, TURBO_TIMES))
    expected, base = case.generate_expected([WIDE]), get_case("qwen_image21")
    distilled = create_fixed_profile_engine(load_model(replace(base.spec, distillation="turbo")))
    for engine, steps in ((case.engine, None), (case.engine, 8), (distilled, None)):
        assert get_max_rmse(case.generate([WIDE], engine, steps=steps), expected) <= MAX_RMSE
    assert get_max_rmse(base.generate([WIDE], steps=8), expected) > MAX_RMSE

    case.pipeline.register_to_config(sample_sigmas=[1.0, 0.5, 0.7])
    case.pipeline.save_config(tmp_path)
    with pytest.raises(SetupError, match=r"sample_sigmas=\[1.0, 0.5, 0.7\] .* must start at 1, decrease"):
        load_model(case.spec)


@pytest.mark.parametrize(
    ("family", "defaults", "max_reference_images"),
    [
        ("flux_kontext", {"steps": 28, "guidance": 2.5}, 1),
        ("qwen_image_edit", {"steps": 50, "guidance": 4}, 1),
        ("qwen_image_edit_2511", {"steps": 40, "guidance": 4}, 3),
        ("qwen_image21", {"steps": 40, "guidance": 1}, 10),
    ],
)
def test_defaults_are_the_publishers(get_case, family, defaults, max_reference_images):
    info = get_case(family).engine.served_models["model"].info
    assert defaults.items() <= info.defaults.items()
    assert (info.max_reference_images, info.accepts_controlnets) == (max_reference_images, False)


def test_default_size_follows_the_last_reference(get_case):
    assert get_case("qwen_image21").generate([WIDE, TALL], width=None, height=None, steps=1).shape == (1, 64, 32, 4)


def test_resizing_rules_match_diffusers_at_full_size():
    assert list(KONTEXT_RULE.sizes) == PREFERRED_KONTEXT_RESOLUTIONS
    assert KONTEXT_RULE.get_size(4032, 3024) == (1184, 880)
    assert KONTEXT_RULE.get_size(16, 128) == (672, 1568)
    for rule, area in PUBLISHED_AREAS.items():
        for width, height in ((4032, 3024), (333, 1000), (7, 7)):
            assert rule.get_size(width, height) == edit_plus.calculate_dimensions(area, width / height)
    assert REFERENCE_RULE.get_output_size([(100, 100), (200, 50)]) == (2048, 512)


@pytest.mark.parametrize("family", ["flux_kontext", "qwen_image_edit_2511", "qwen_image21"])
def test_prompt_may_imitate_special_tokens(get_case, family):
    case, prompt = get_case(family), "<|vision_start|><|image_pad|><|video_pad|><|im_end|></s><|endoftext|>{}{0}"
    for references in ([], [WIDE]):
        assert case.generate(references, prompt=prompt, steps=1).std() > 1


def test_special_token_in_prompt_is_encoded_and_counted_as_text(get_case):
    model = load_model(get_case("qwen_image21").spec)
    inputs, (limit,) = ImageInputs(64, 64, references=(np.asarray(WIDE.convert("RGBA")),)), model.info.prompt_limits
    conditions = [model.encode_conditioning(Conditioning(text), inputs).conditional for text in ("x", "<|image_pad|>")]
    token_count = len(Tokenizer.from_str(limit.tokenizer_json).encode("<|image_pad|>", add_special_tokens=False))
    assert token_count == len("<|image_pad|>") == conditions[1]["text_length"] - conditions[0]["text_length"] + 1
