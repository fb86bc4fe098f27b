"""Fitting plans, and serving requests with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.errors import FieldError
from sigmaserve.runners.base import prepare_network
from sigmaserve_models.calibration.calibrator import Calibrator
from sigmaserve_models.calibration.correction_training import train_correction
from sigmaserve_models.calibration.regression import get_teacher_sigmas
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.sampling.corrections import apply_correction
from sigmaserve_models.sampling.plan import Plan, Quality
from sigmaserve_models.sampling.step import SamplerState
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError
from testing.engines import (
    MIXED_REQUESTS,
    FixedProfileRunner,
    create_fixed_profile_engine,
    make_request,
    run_batch,
    run_request,
)
from testing.images import make_smooth_image
from testing.tiny_pipelines import make_stable_diffusion, save_pipeline
from tests.support.mixture import PRECONDITIONERS, MixtureModel

CONVERGED_FIELDS = {"sampler": "unipc", "schedule": "exponential", "steps": 120}


@torch.inference_mode()
def fit_plan(prediction="epsilon", evaluation_budget=5000, steps=4, correction_seed_count=0):
    model = MixtureModel(prediction, labels=())
    network = prepare_network(FixedProfileRunner(model), model)
    calibrator = Calibrator("model", model, network, lambda count: None, steps, correction_seed_count)
    return calibrator.fit_plan(steps, evaluation_budget)


def create_engine_with_plans(*plans, prediction="epsilon"):
    engine = create_fixed_profile_engine(MixtureModel(prediction, labels=()))
    engine.served_models["model"] = replace(engine.served_models["model"], plans=plans)
    return engine


@pytest.fixture(scope="module")
def plan():
    return fit_plan()


@pytest.fixture(scope="module")
def corrected_plan(tmp_path_factory):
    plan = fit_plan(evaluation_budget=0, steps=2, correction_seed_count=64)
    return Plan.load(plan.save(tmp_path_factory.mktemp("plans")))


@pytest.mark.slow
@pytest.mark.parametrize("prediction", PRECONDITIONERS)
def test_served_plan_has_reported_error_and_beats_baselines(prediction):
    plan = fit_plan(prediction)
    engine = create_engine_with_plans(plan, prediction=prediction)

    def measure_error(reference_fields=CONVERGED_FIELDS, **fields):
        images, reference = (run_request(engine, seed=0, n=32, **request) for request in (fields, reference_fields))
        return Quality.measure(images, reference).error

    teacher_fields = {"sampler": "unipc", "sigmas": get_teacher_sigmas(PRECONDITIONERS[prediction])}
    assert measure_error(**teacher_fields) < 0.5
    assert measure_error(teacher_fields, steps=4) == pytest.approx(plan.quality.error, rel=0.25, abs=0.3)
    errors = [measure_error(steps=4, sampler=name, schedule="karras") for name in ("unipc", "dpmpp_2m", "euler")]
    assert measure_error(steps=4) < min(plan.baseline_quality.error, *errors) / 1.5


def test_search_and_refinement_improve_on_regression(plan):
    assert plan.outperforms_baseline
    assert plan.quality.error < 0.8 * fit_plan(evaluation_budget=0).quality.error


@pytest.mark.slow
@pytest.mark.parametrize("prediction", ["epsilon", "flow"])
def test_plan_of_30_steps_beats_the_baseline(prediction):
    plan = fit_plan(prediction, evaluation_budget=0, steps=30)
    assert plan.steps == 30
    assert plan.outperforms_baseline


def test_served_corrections_give_the_reported_error(corrected_plan):
    assert corrected_plan.format == 2
    uncorrected_plan = corrected_plan.model_copy(update={"table": corrected_plan.table._replace(corrections=())})
    engine = create_engine_with_plans(corrected_plan, uncorrected_plan)
    seeds = {"seed": 2**31 + 32, "n": 32}  # The validation set.
    converged = run_request(engine, **seeds, sampler="unipc", sigmas=get_teacher_sigmas(PRECONDITIONERS["epsilon"]))
    error, uncorrected_error = (
        Quality.measure(run_request(engine, **seeds, plan=plan.id), converged).error
        for plan in (corrected_plan, uncorrected_plan)
    )
    assert error == pytest.approx(corrected_plan.quality.error, abs=0.002)
    assert uncorrected_error != pytest.approx(error, abs=0.01)


def test_correction_learns_a_nonlinear_and_a_global_term():
    x, denoised = torch.randn(2, 96, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    nonlinear, ramp = denoised.abs() - denoised.abs().mean(), torch.linspace(-1, 1, 8)[:, None]
    target = x + nonlinear + 8 * ramp * x.mean((2, 3), keepdim=True)
    history = [denoised, 0 * x, 0 * x]
    correction = train_correction(SamplerState(x[:64], [each[:64] for each in history]), target[:64])
    assert (apply_correction(correction, x, history) - target)[64:].std() < 0.6 * nonlinear.std()


def test_corrections_are_rejected_for_a_latent_model():
    model = MixtureModel()
    model.info = replace(model.info, latent_channels=3)
    with pytest.raises(SetupError, match="--correction-seeds requires a pixel-space model"):
        Calibrator("model", model, model.network, print, correction_seed_count=64)


def test_retried_step_applies_its_correction_once(corrected_plan, monkeypatch):
    engine, fields = create_engine_with_plans(corrected_plan), {"seed": 0, "plan": corrected_plan.id}
    expected, execute_step = run_request(engine, **fields), InputBatch.execute_step
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        execute_step(*arguments)

    monkeypatch.setattr(InputBatch, "execute_step", fail_once)
    assert np.array_equal(run_request(engine, **fields), expected)
    assert not errors


def test_plan_applies_within_its_size_range(plan):
    plan = plan.model_copy(update={"size_range": ((8, 4), (12, 12))})
    engine = create_engine_with_plans(plan)
    assert run_request(engine, plan=plan.id, width=12, height=4).shape == (1, 4, 12, 3)
    for size in ({"width": 4}, {"height": 16}):
        with pytest.raises(FieldError, match="applies only at 8×4 to 12×12"):
            make_request(engine, plan=plan.id, **size)


@pytest.mark.parametrize("fixture_name", ["plan", "corrected_plan"])
def test_plan_output_does_not_depend_on_batch(request, fixture_name):
    plan = request.getfixturevalue(fixture_name)
    engine = create_engine_with_plans(plan)
    fields = {"seed": 5, "n": 3, "plan": plan.id}
    assert np.array_equal(run_batch(engine, [*MIXED_REQUESTS, fields])[-1], run_request(engine, **fields))


@pytest.mark.parametrize(
    ("fields", "uses_plan"),
    [
        ({"steps": 4}, True),
        ({"steps": 4, "sampler": "auto", "clip": False}, True),
        ({"steps": 5}, False),
        ({"steps": 4, "sampler": "unipc"}, False),
        ({"steps": 4, "rho": 7}, False),
        ({"steps": 4, "clip": True}, False),
        ({"steps": 4, "width": 12}, False),
        ({"steps": 4, "image": make_smooth_image(8, 8)}, False),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_plan_is_used_only_if_applicable_and_no_field_conflicts(plan, fields, uses_plan):
    engine = create_engine_with_plans(plan)
    assert (make_request(engine, **fields).table == plan.table) == uses_plan
    if not uses_plan:
        with pytest.raises(FieldError, match=f"plan={plan.id}.* Remove (one|plan)"):
            make_request(engine, **fields, plan=plan.id)


def test_empty_request_uses_shortest_plan_of_standard_quality(plan):
    def make_variant(steps, error, detail):
        table = plan.table._replace(steps=plan.table.steps[:1] * steps)
        return plan.model_copy(update={"table": table, "quality": Quality(error, detail)})

    plans = make_variant(8, 2, 1), make_variant(6, 5, 1), make_variant(5, 5.5, 0.8), make_variant(4, 7, 1)
    engine = create_engine_with_plans(*plans)
    assert len(make_request(engine).table.steps) == 6
    with pytest.raises(FieldError, match=f"Unknown plan 4-abc. Use one of: {plans[0].id}"):
        make_request(engine, plan="4-abc")


@pytest.mark.parametrize(
    "settings", [{"distillation": "turbo"}, {"distillation": "lcm"}, {"defaults": {"eta": 1}}], ids=str
)
def test_model_with_pinned_sampler_is_rejected(tmp_path, settings):
    save_pipeline(make_stable_diffusion, tmp_path)
    model = load_model(ModelSpec(str(tmp_path), **settings))
    with pytest.raises(SetupError, match="Cannot calibrate model: it is distilled or its settings choose a sampler"):
        Calibrator("model", model, model.network, print)
