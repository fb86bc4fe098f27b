"""The precedence of defaults, and the choice between a plan and the baseline solver."""

from dataclasses import replace

import numpy as np
import pytest

from sigmaserve_models.info import ImageInputs, ModelInfo
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.sampling.defaults import (
    AUTO_STEPS,
    apply_configured_defaults,
    apply_defaults,
    get_baseline_params,
    select_plan,
)
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, Plan
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.tiny_pipelines import make_stable_diffusion, save_pipeline
from tests.support.mixture import PRECONDITIONERS

INFO = ModelInfo("test", "hash", PRECONDITIONERS["epsilon"], 32, 32, 8)
FAMILY_DEFAULTS = {"steps": 25, "guidance": 4.0, "sampler": "ddim", "eta": 1.0, "schedule": "leading"}
PLANS = sorted(map(Plan.load, BUNDLED_PLAN_DIRECTORY.glob("*.json")), key=lambda plan: plan.quality.error)
NATIVE_INPUTS = ImageInputs(32, 32)


@pytest.mark.parametrize(
    ("operator_defaults", "expected", "is_pinned"),
    [
        ({}, FAMILY_DEFAULTS, False),
        ({"steps": 8, "guidance": 2.0}, FAMILY_DEFAULTS | {"steps": 8, "guidance": 2.0}, False),
        ({"clip": True}, FAMILY_DEFAULTS | {"clip": True}, True),
        ({"rho": 3.0}, {"steps": 25, "guidance": 4.0, "rho": 3.0}, True),
        ({"sigmas": [9.0, 1.0]}, {"guidance": 4.0, "sigmas": [9.0, 1.0]}, True),
    ],
    ids=str,
)
def test_operator_defaults_override_family_defaults(operator_defaults, expected, is_pinned):
    info = apply_configured_defaults(replace(INFO, defaults=FAMILY_DEFAULTS), operator_defaults)
    assert (info.defaults, info.has_fixed_sampler) == (expected, is_pinned)


def test_operator_size_must_be_multiple_of_stride():
    assert apply_configured_defaults(INFO, {"width": 48}).width == 48
    with pytest.raises(SetupError, match="36×32"):
        apply_configured_defaults(INFO, {"width": 36})


@pytest.mark.parametrize(
    ("requested", "model_defaults", "expected"),
    [
        ({}, {}, {"steps": 30, "sampler": "euler", "s_churn": 1000}),
        ({"steps": 5}, {}, {"steps": 5, "sampler": "euler", "s_churn": 1000}),
        ({"eta": 0.5}, {}, {"steps": 20, "sampler": "ddim", "s_churn": None}),
        ({}, FAMILY_DEFAULTS, {"steps": 25, "sampler": "ddim", "eta": 1.0, "s_churn": None}),
        ({"sampler": "heun"}, FAMILY_DEFAULTS, {"steps": 25, "schedule": "trailing", "eta": None}),
        ({"sigmas": [9, 1]}, FAMILY_DEFAULTS, {"steps": None, "schedule": None, "sampler": "dpmpp_2m"}),
        ({"variance": "large"}, FAMILY_DEFAULTS, {"steps": 100, "sampler": "ddpm"}),
    ],
    ids=str,
)
def test_precedence_is_request_then_model_then_inpainting(requested, model_defaults, expected):
    info = replace(INFO, defaults=model_defaults)
    params = apply_defaults(SamplingParams(**requested), info, is_inpainting=True, max_steps=100)
    assert {name: getattr(params, name) for name in expected} == expected


def test_empty_request_gets_baseline_without_clipping():
    params = apply_defaults(SamplingParams(), replace(INFO, clip_sample=True), is_inpainting=False, max_steps=100)
    assert params == replace(get_baseline_params(INFO, AUTO_STEPS), clip=False)


def test_auto_selects_plan_by_steps_or_else_shortest_standard_plan():
    assert select_plan(SamplingParams(steps=5), INFO, PLANS, NATIVE_INPUTS, 1).steps == 5
    assert select_plan(SamplingParams(), replace(INFO, defaults={"steps": 6}), PLANS, NATIVE_INPUTS, 1).steps == 6
    shortest_steps = min(plan.steps for plan in PLANS if plan.quality.meets_quality_threshold)
    assert select_plan(SamplingParams(), INFO, PLANS, NATIVE_INPUTS, 1).steps == shortest_steps


def test_default_request_takes_the_plan_whose_kid_matches_ddim_50():
    assert select_plan(SamplingParams(), INFO, PLANS, NATIVE_INPUTS, 1).id == "6-0e96c9726955"


@pytest.mark.parametrize(
    ("params", "image_inputs"),
    [
        (SamplingParams(eta=0), NATIVE_INPUTS),
        (SamplingParams(clip=True), NATIVE_INPUTS),
        (SamplingParams(steps=50), NATIVE_INPUTS),
        (SamplingParams(), ImageInputs(32, 40)),
        (SamplingParams(), ImageInputs(32, 32, np.zeros((32, 32, 3), np.uint8))),
    ],
    ids=["solver", "clip", "steps", "size", "img2img"],
)
def test_auto_selects_no_inapplicable_plan(params, image_inputs):
    assert select_plan(params, INFO, PLANS, image_inputs, 1) is None


@pytest.mark.parametrize(
    ("overrides", "has_plan"),
    [
        ({}, True),
        ({"distillation": "turbo"}, False),
        ({"distillation": "lcm"}, False),
        ({"defaults": {"eta": 1}}, False),
    ],
    ids=str,
)
def test_distillation_or_operator_sampler_disables_plans(tmp_path, overrides, has_plan):
    save_pipeline(make_stable_diffusion, tmp_path)
    info = load_model(ModelSpec(str(tmp_path), **overrides)).info
    assert (select_plan(SamplingParams(steps=4), info, PLANS, NATIVE_INPUTS, 1) is not None) == has_plan
