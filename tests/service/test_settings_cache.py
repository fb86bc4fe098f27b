"""Requests that differ only in their seed share resolved settings, and no others do."""

import json
import weakref
from dataclasses import replace

import pytest

from sigmaserve.config import Limits
from sigmaserve.errors import FieldError
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.metadata import build_metadata
from tests.service.test_condition_images import MODELS as CONDITION_MODELS
from tests.service.test_inputs import MODELS, process_body


def test_each_request_keeps_its_seed_and_its_classes():
    first, second = (process_body({"model": "pets", "n": 2, "seed": seed}) for seed in (0, 11))
    assert first.engine_request.table is second.engine_request.table
    assert [first.parameters["seed"], second.parameters["seed"], second.engine_request.seed] == [0, 11, 11]
    assert [each.class_label for each in second.engine_request.conditionings] == [2, 0]
    assert json.loads(build_metadata(second, 1))["parameters"] == second.parameters | {"n": 1, "seed": 12}
    assert len({process_body({}).engine_request.seed for _ in range(3)}) > 1


def test_other_model_limits_or_step_multiplier_resolve_again():
    def process(model=MODELS["plain"], max_steps=1000, **options):
        return process_request(GenerateRequest(steps=9), {"a": model}, Limits(max_steps=max_steps), "id", **options)

    assert process().provenance["precision"] == "fp32"
    assert process(replace(MODELS["plain"], precision="bf16")).provenance["precision"] == "bf16"
    assert process(step_multiplier=2).parameters["steps"] == 18
    with pytest.raises(FieldError, match="max_steps=8"):
        process(max_steps=8)


def test_text_model_is_not_retained():
    model = replace(CONDITION_MODELS["all"])
    process_request(GenerateRequest(prompt="a cat"), {"a": model}, Limits(), "id")
    reference = weakref.ref(model)
    del model
    assert reference() is None
