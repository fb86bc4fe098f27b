"""Guidance fields that other tools define, and numeric class labels."""

import pytest

from sigmaserve.errors import FieldError
from sigmaserve.service.inputs.conditioning import check_fields_supported, resolve_conditioning
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve_models.info import ModelInfo
from tests.support.mixture import PRECONDITIONERS

GUIDANCE_INFO = {
    "sd": {"guidance_mode": "cfg", "defaults": {"guidance": 7.5}},
    "sd_configured": {"guidance_mode": "cfg", "defaults": {"guidance": 7.5, "guidance_scale": 0}},
    "flux_dev": {"guidance_mode": "embedded", "defaults": {"guidance": 3.5}},
    "qwen_image": {"guidance_mode": "cfg", "cfg_argument": "true_cfg_scale", "defaults": {"guidance": 4}},
    "z_image": {"guidance_mode": "cfg", "neutral_guidance": 0.0, "defaults": {"guidance": 4}},
}


def resolve(fields, **info_fields):
    info = ModelInfo("test", "hash", PRECONDITIONERS["epsilon"], 32, 32, 8, **info_fields)
    request = parse_fields(fields.items())
    check_fields_supported(request, "test", info)
    return resolve_conditioning(request, info, range(1))[0][0]


@pytest.mark.parametrize(
    ("model", "fields", "guidance", "do_cfg"),
    [
        ("sd", {"guidance_scale": 0}, 1, False),
        ("sd", {"guidance_scale": 0.5}, 1, False),
        ("sd", {"guidance_scale": 5}, 5, True),
        ("sd", {"cfg_scale": 5.3, "guidance": 5.3}, 5.3, True),
        ("sd", {"guidance": 0}, 0, True),
        ("sd_configured", {}, 1, False),
        ("sd_configured", {"guidance": 3}, 3, True),
        ("flux_dev", {"true_cfg_scale": 1}, 3.5, False),
        ("flux_dev", {"cfg_scale": 1, "guidance_scale": 2}, 2, False),
        ("qwen_image", {"true_cfg_scale": 3, "guidance_scale": 1}, 3, True),
        ("qwen_image", {"guidance_scale": 1}, 4, True),
        ("z_image", {"guidance_scale": 0.5}, 0.5, True),
        ("z_image", {"cfg": 1}, 0, False),
    ],
)
def test_guidance_field_has_the_meaning_of_its_tool(model, fields, guidance, do_cfg):
    conditioning = resolve(fields, **GUIDANCE_INFO[model])
    assert (conditioning.guidance, conditioning.do_cfg) == (guidance, do_cfg)


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        ("flux_dev", {"true_cfg_scale": 4}, "true_cfg_scale"),
        ("qwen_image", {"guidance_scale": 4}, "guidance_scale"),
        ("sd", {"guidance_scale": 4, "guidance": 5}, "guidance"),
        ("sd", {"cfg": 0.5}, "true_cfg_scale"),
    ],
)
def test_unsupported_or_conflicting_guidance_field_is_rejected(model, fields, param):
    with pytest.raises(FieldError) as raised:
        resolve(fields, **GUIDANCE_INFO[model])
    assert raised.value.param == param


@pytest.mark.parametrize("labels", [tuple(map(str, range(20))), tuple("abcdefghijklmnopqrst")])
def test_numeric_class_label_must_be_one_index(labels):
    assert [resolve({"class_label": text}, labels=labels).class_label for text in (" 12 ", "3.0")] == [12, 3]
    for text in ("-1", "1-2", "1 2", "1_2", "20", ""):
        with pytest.raises(FieldError, match="neither an index"):
            resolve({"class_label": text}, labels=labels)
