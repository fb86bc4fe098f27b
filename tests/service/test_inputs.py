"""Parsing and processing, from a JSON body to an `EngineRequest`."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmaserve.config import Limits
from sigmaserve.errors import FieldError, ModelNotFoundError
from sigmaserve.protocol import BatchProfile, ServedModel
from sigmaserve.service.inputs.parser import parse_json
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.inputs.schemas import EXAMPLES, GenerateRequest
from sigmaserve.service.outputs.metadata import build_metadata
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.sampling.params import SAMPLING_FIELDS
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS
from tests.support.mixture import PRECONDITIONERS


def make_served_model(prediction, **info_fields):
    info = ModelInfo("test", "hash", PRECONDITIONERS[prediction], 32, 32, 8, **info_fields)
    return ServedModel(info, "torch", "fp32", BatchProfile(2, 2, 0.01))


MODELS = {
    "plain": make_served_model("epsilon", clip_sample=True),
    "edm": make_served_model("edm"),
    "flow": make_served_model("flow"),
    "pets": make_served_model("v", labels=("tabby, tabby cat", "Golden Retriever", "fish"), guidance_mode="cfg"),
}


def process_body(body):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return process_request(parse_json(encoded), MODELS, Limits(), "id")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"eta": 0.5}, {"sampler": "ddim", "schedule": "trailing", "clip": True}),
        ({"eta": 0, "seed": 0}, {"sampler": "ddim", "eta": 0, "seed": 0}),
        ({"sampler": "auto", "eta": 1}, {"sampler": "ddim"}),
        ({"rho": 3}, {"schedule": "karras", "sampler": "dpmpp_2m", "clip": False}),
        ({"s_churn": 1}, {"sampler": "heun", "s_noise": 1}),
        ({"variance": "large"}, {"sampler": "ddpm", "steps": 1000}),
        ({"sampler": "ddpm"}, {"variance": "small"}),
        ({"sampler": "dpmpp_2m_sde"}, {"eta": 1}),
        ({"log_std": 2}, {"schedule": "lognormal", "log_mean": -1.2}),
        ({"shift": 2}, {"schedule": "cosine"}),
        ({"sigma_max": 40}, {"schedule": "karras", "rho": 7}),
        ({"sigmas": [9, 9, 1]}, {"sampler": "dpmpp_2m", "sigmas": [9, 1, 0]}),
        ({"model": "edm", "sampler": "euler"}, {"schedule": "karras", "sigma_max": 80}),
        ({"model": "flow", "sampler": "euler"}, {"schedule": "flow", "shift": 3}),
        ({"model": "flow", "shift": 2}, {"schedule": "flow"}),
        (
            {"model": "PETS", "class_label": "golden-retriever", "guidance": 0},
            {"class_label": 1, "guidance": 0},
        ),
        ({"model": "pets", "class_label": "Tabby Cat"}, {"class_label": 0}),
        ({"model": "pets", "class_label": "2"}, {"class_label": 2}),
        ({"sampler": "Euler a"}, {"sampler": "ddim", "eta": 1, "clip": False}),
        ({"sampler": "DPM++ 2M SDE Karras"}, {"sampler": "dpmpp_2m_sde", "schedule": "karras"}),
        ({"sampler": "Uni-PC", "format": "JPG"}, {"sampler": "unipc", "format": "jpeg"}),
        ({"num_inference_steps": "3", "N": 2.0, "Sigma-Max": "40"}, {"steps": 3, "n": 2, "sigma_max": 40}),
        ({"steps": "3.0", "eta": None, "prompt": None}, {"steps": 3}),
        (b'\xef\xbb\xbf{"steps": 3}\r\n', {"steps": 3}),
        ('{"steps": 3}'.encode("utf-16"), {"steps": 3}),
    ],
    ids=str,
)
def test_fields_resolve_to_parameters(body, expected):
    parameters = process_body(body).parameters
    assert {name: parameters[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("body", "code", "param", "message"),
    [
        ({"stpes": 3}, "unknown_field", "stpes", "Did you mean steps?"),
        ({"sampler": "plms"}, "invalid_value", "sampler", "dpmpp_2m, dpmpp_2m_sde"),
        ({"sampler": 3}, "invalid_value", "sampler", "ddim"),
        ({"sampler": "heun", "eta": 0}, "conflict", "eta", "ddim or dpmpp_2m_sde"),
        ({"eta": 1, "s_churn": 1}, "conflict", "s_churn", "heun or euler"),
        ({"schedule": "exponential", "rho": 7}, "conflict", "rho", "karras"),
        ({"schedule": "trailing", "sigma_max": 9}, "conflict", "sigma_max", "karras"),
        ({"sampler": "DPM++ 2M Karras", "schedule": "cosine"}, "conflict", "schedule", "karras"),
        ({"model": "edm", "schedule": "leading"}, "invalid_value", "schedule", "karras"),
        ({"steps": 0}, "invalid_value", "steps", "steps=0 should be greater than or equal to 1"),
        ({"steps": 1001}, "limit", "steps", "steps=1001 exceeds max_steps=1000"),
        ({"steps": 2.5}, "invalid_value", "steps", "integer"),
        ({"steps": True}, "invalid_value", "steps", "true or false"),
        ({"steps": 2, "num_inference_steps": 3}, "conflict", "steps", "once"),
        (b'{"seed": 1, "seed": 2}', "conflict", "seed", "once"),
        ({"n": 65}, "limit", "n", "n=65 exceeds max_images=64"),
        ({"n": 10**400}, "limit", "n", "0… exceeds max_images=64"),
        ({"seed": -2}, "invalid_value", "seed", "random if unset"),
        ({"eta": 1.1}, "invalid_value", "eta", "less than or equal to 1"),
        ({"rho": math.nan}, "invalid_value", "rho", "finite"),
        ({"rho": 10**400}, "invalid_value", "rho", "number"),
        ({"width": 36}, "invalid_value", "width", "32 and 40"),
        ({"height": 72}, "limit", "height", "56 and 64"),
        ({"sigma_min": 9, "sigma_max": 1}, "invalid_value", "sigma_min", "less than sigma_max=1"),
        ({"sigma_max": 500}, "invalid_value", "sigma_max", "sigma_max=157.41"),
        ({"s_tmin": 2, "s_tmax": 1}, "conflict", "s_tmin", "s_tmin=2 exceeds s_tmax=1"),
        ({"sigmas": [1, 2]}, "invalid_value", "sigmas", "must be decreasing"),
        ({"sigmas": [0]}, "invalid_value", "sigmas", "[40, 5, 0.5]"),
        ({"sigmas": [2, 1], "steps": 2}, "conflict", "steps", "conflicts with sigmas"),
        ({"sigmas": np.linspace(9, 1, 1001).tolist()}, "limit", "sigmas", "max_steps=1000"),
        ({"plan": "auto"}, "invalid_value", "plan", "has no plans"),
        ({"prompt": "a cat"}, "unsupported_field", "prompt", "no text encoder"),
        ({"class_label": 0}, "unsupported_field", "class_label", "no classes"),
        ({"guidance_scale": 7}, "unsupported_field", "guidance_scale", "Remove guidance_scale"),
        ({"model": "pets", "class_label": 3}, "invalid_value", "class_label", "0 to 2"),
        ({"model": "pets", "class_label": "fsh"}, "invalid_value", "class_label", "Did you mean fish?"),
        ({"image": 3}, "invalid_value", "image", "should be a file, not int"),
        ({"init_image": "é"}, "invalid_value", "image", "not base64"),
        ({"noise": "é"}, "invalid_value", "noise", "not base64"),
        ({"\ud800": 1}, "unknown_field", "\ufffd", "not a field"),
        ({"sampler": "\ud800"}, "invalid_value", "sampler", "ddim"),
        ({"prompt": "\ud800"}, "invalid_value", "prompt", "valid string"),
        (b"", "invalid_json", None, "{} gives the defaults"),
        (b"[]", "invalid_json", None, "JSON object"),
        (b"{steps: 3}", "invalid_json", None, "line 1 column 2"),
        (b"\xff{}", "invalid_json", None, "not valid JSON"),
        (b"[" * 100_000, "invalid_json", None, "too deeply"),
        (b'{"seed": ' + b"9" * 10_000 + b"}", "invalid_json", None, "too long a number"),
        (b'{"sigmas": [' + b"[]," * 200_000 + b"[]]}", "invalid_json", None, "more than 100000 values"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_invalid_body_raises_field_error(body, code, param, message):
    with pytest.raises(FieldError) as caught:
        process_body(body)
    assert (caught.value.code, caught.value.param) == (code, param)
    assert message.encode() in str(caught.value).encode()  # A lone surrogate would fail to encode.


@pytest.mark.parametrize("name", ["nope", "/etc/passwd", "http://127.0.0.1:1/model"])
def test_unknown_model_error_lists_served_models(name):
    with pytest.raises(ModelNotFoundError, match="plain, edm, flow, pets"):
        process_body({"model": name})


@pytest.mark.parametrize("body", [{"sampler": "euler"}, {"schedule": "cosine"}, {"eta": 0.2}, {"rho": 5}])
def test_explicit_solver_does_not_depend_on_steps(body):
    sweep = [process_body({**body, "seed": 0, "steps": steps}).parameters | {"steps": 0} for steps in (1, 5, 50)]
    assert sweep[0] == sweep[1] == sweep[2]


def test_seed_selects_class_without_class_label():
    request = process_body({"model": "pets", "seed": 4, "n": 4}).engine_request
    assert [conditioning.class_label for conditioning in request.conditionings] == [1, 2, 0, 1]


def test_every_sampling_param_is_a_request_field():
    assert set(SAMPLING_FIELDS) < GenerateRequest.model_fields.keys()


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_schema_example_is_valid(example):
    assert process_body(example).engine_request.table.steps


def test_metadata_has_format_1_key_order():
    body = {"model": "pets", "n": 2, "seed": 4, "s_churn": 1, "shift": 2, "sigma_min": 0.5, "sigma_max": 9, "steps": 3}
    assert build_metadata(process_body(body), 1) == (
        '{"sigmaserve":1,"weights_hash":"hash","preconditioning":"v 0.01 157.4 0.5","precision":"fp32","needs":[],'
        '"parameters":{"model":"pets","guidance":1,"n":1,"seed":5,"width":32,"height":32,"steps":3,'
        '"schedule":"cosine","shift":2,"sigma_min":0.5,"sigma_max":9,"sampler":"heun","s_churn":1,"s_tmin":0,'
        '"s_noise":1,"clip":false,"format":"png","metadata":"settings"}}'
    )


def make_body_strategy(values_by_field):
    names = st.lists(st.sampled_from(list(values_by_field)), min_size=1, max_size=4, unique=True)
    return names.flatmap(lambda names: st.fixed_dictionaries({name: values_by_field[name] for name in names}))


ARBITRARY_VALUES = st.one_of(
    st.integers(0, 70), st.floats(0, 2), st.floats(), st.integers(), st.text(max_size=3), st.none()
)
NAMED_VALUES = {
    "model": st.sampled_from(list(MODELS)),
    "sampler": st.sampled_from(["auto", *SAMPLER_OPTIONS]),
    "schedule": st.sampled_from(list(SCHEDULE_OPTIONS)),
    "sigmas": st.lists(st.floats(0, 200), max_size=5).map(lambda sigmas: sorted(sigmas, reverse=True)),
}
IN_RANGE_VALUES = {
    "steps": st.integers(1, 70),
    "eta": st.floats(0, 1),
    "variance": st.sampled_from(["small", "large"]),
    "clip": st.booleans(),
    "log_mean": st.floats(-10, 10),
    "s_noise": st.floats(0, 10),
    "shift": st.floats(0.001, 1000),
    **dict.fromkeys(("rho", "log_std"), st.floats(0.1, 100)),
    **dict.fromkeys(("sigma_min", "sigma_max"), st.floats(1e-6, 80)),
    **dict.fromkeys(("s_churn", "s_tmin", "s_tmax"), st.floats(0, 100)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values_by_field", "min_accepted_fraction"),
    [(dict.fromkeys(GenerateRequest.model_fields, ARBITRARY_VALUES), 0.2), (IN_RANGE_VALUES, 0.5)],
    ids=["arbitrary", "in-range"],
)
def test_body_is_rejected_or_reproduced_by_its_parameters(values_by_field, min_accepted_fraction):
    counts = Counter()

    @given(st.lists(make_body_strategy(values_by_field | NAMED_VALUES), min_size=5, max_size=5))
    def check_bodies(bodies):
        for body in bodies:
            try:
                first = process_body(body)
            except FieldError:
                counts["rejected"] += 1
                continue
            assert np.isfinite(np.array(first.engine_request.table.steps, np.float32)).all()
            transport = {"stream": body.get("stream")}  # It is not a parameter, but it turns previews on.
            second = process_body(json.dumps(first.parameters | transport, allow_nan=False).encode())
            assert (second.engine_request, second.parameters) == (first.engine_request, first.parameters)
            assert build_metadata(second, 0) == build_metadata(first, 0)
            counts["accepted"] += 1

    check_bodies()
    assert counts.total() >= 500
    assert min_accepted_fraction <= counts["accepted"] / counts.total() < 1, counts
