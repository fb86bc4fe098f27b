"""Plan files, and the plans that are bundled with the package."""

import itertools
import json
from dataclasses import replace

import pytest

from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, Plan, Quality, describe_parameterization, find_plans
from sigmaserve_models.sampling.samplers import Sampler
from tests.support.mixture import PRECONDITIONERS, MixtureModel

INFO = MixtureModel("epsilon").info
PLAN = Plan(
    model="model",
    weights_hash=INFO.weights_hash,
    parameterization=describe_parameterization(INFO),
    size=(8, 8),
    guidance=(1, 1),
    quality=Quality(1, 1),
    baseline_quality=Quality(9, 0.8),
    table=Sampler("unipc").build_table([9.0, 3.0, 1.0, 0.0]),
)


def edit_plan_file(path, edit):
    document = json.loads(path.read_text())
    edit(document["plan"])
    path.write_text(json.dumps(document, indent=2))


def test_reformatted_plan_file_loads(tmp_path, caplog):
    edit_plan_file(PLAN.save(tmp_path), lambda plan: None)
    assert find_plans([tmp_path], {"model": INFO}) == {"model": (PLAN,)}
    assert not caplog.text


@pytest.mark.parametrize(
    ("modify_file", "info_changes", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), {}, "corrupt"),
        (lambda path: edit_plan_file(path, lambda plan: plan["table"][2].pop()), {}, "corrupt"),
        (lambda path: edit_plan_file(path, lambda plan: plan.update(format=3)), {}, "format 1 or 2"),
        (lambda path: None, {"weights_hash": "1" * 64}, "other weights"),
        (lambda path: None, {"preconditioner": PRECONDITIONERS["v"]}, "other weights or settings"),
    ],
    ids=["truncated", "edited", "newer-format", "other-weights", "other-prediction"],
)
def test_stale_or_corrupt_plan_is_skipped_with_warning(tmp_path, caplog, modify_file, info_changes, message):
    modify_file(path := PLAN.save(tmp_path))
    assert find_plans([tmp_path], {"model": replace(INFO, **info_changes)}) == {"model": ()}
    (warning,) = caplog.messages
    assert path.name in warning
    assert message in warning.replace(str(path), "")


def test_plans_with_equal_step_count_coexist_and_sort_by_error(tmp_path):
    table = Sampler("euler").build_table([9.0, 3.0, 1.0, 0.0])
    worse_plan = PLAN.model_copy(update={"table": table, "quality": Quality(2, 1)})
    worse_plan.save(tmp_path)
    PLAN.save(tmp_path)
    assert find_plans([tmp_path], {"model": INFO}) == {"model": (PLAN, worse_plan)}


def test_blurry_plan_does_not_beat_baseline():
    assert PLAN.outperforms_baseline
    assert not PLAN.model_copy(update={"quality": Quality(1, 0.7)}).outperforms_baseline


def test_released_plans_are_still_bundled():
    released_ids = """
        4-661c4755d2ac 5-6ebe9906fdc0 6-0e96c9726955 7-4932763c8298 8-8928f8ffd5d4 9-273d05dbea71 10-8196f5381d33
        11-a85f0bae6cba 12-1686ba6bb11f 13-9f0ee7b2d274 14-735ecbe61356 15-b8bac0933d4f 16-480c1996323b
        17-07ed18f875b6 18-27ed0f191e88 19-f7b84fbf9545 20-4aefd82fdc0d
    """
    assert {Plan.load(path).id for path in BUNDLED_PLAN_DIRECTORY.glob("*.json")} >= set(released_ids.split())


def test_bundled_plans_are_saved_byte_for_byte(tmp_path):
    paths = list(BUNDLED_PLAN_DIRECTORY.glob("*.json"))
    assert len(paths) == 18
    for path in paths:
        saved_path = Plan.load(path).save(tmp_path)
        assert (saved_path.name, saved_path.read_bytes()) == (path.name, path.read_bytes())


@pytest.mark.slow
def test_bundled_plans_match_default_model_and_improve_with_steps(real_model):
    plans = find_plans([BUNDLED_PLAN_DIRECTORY], {"model": real_model.info})["model"]
    errors = {plan.steps: plan.quality.error for plan in reversed(plans) if plan.outperforms_baseline}
    assert sorted(errors) == list(range(4, 21))
    # From 13 steps on, the gain of one step is below the sampling error of a mean over 32 seeds.
    for fewer, more in itertools.combinations(sorted(errors), 2):
        assert errors[more] < errors[fewer] or 13 <= fewer > more - 5
