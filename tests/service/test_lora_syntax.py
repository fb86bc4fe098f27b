"""The `loras` field, and LoRAs written as text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmaserve.api.routes.openai_schemas import parse_openai_form
from sigmaserve.errors import FieldError
from sigmaserve.service.inputs.lora_syntax import extract_tags, parse_lora_list
from sigmaserve.service.inputs.parser import parse_fields, parse_json


def get_pairs(loras):
    return [(lora.name, lora.scale) for lora in loras]


@pytest.mark.parametrize(
    ("prompt", "expected_prompt", "expected_loras"),
    [
        ("a fox <lora:ink:0.8>", "a fox", [("ink", 0.8)]),
        ("<lora:ink> a fox", "a fox", [("ink", 1)]),
        ("a <lora:ink:> <lora:b:-1.5>  red  fox", "a red  fox", [("ink", 1), ("b", -1.5)]),
        ("a fox,<lora:ink:.5>\nnight", "a fox,\nnight", [("ink", 0.5)]),
        ("< LoRA : Ink Wash v1.5 : +0,75 >", "", [("Ink Wash v1.5", 0.75)]),
        ("<lyco:styles\\ink.safetensors:1.>", "", [("styles\\ink.safetensors", 1)]),
        ("狐\uff1clora\uff1a墨\uff1a\u2212\uff10.\uff15\uff1e", "狐", [("墨", -0.5)]),
        ("<lora:ink:0.7:0.70>", "", [("ink", 0.7)]),
        ("<lora:[XL] ink (v2), final:5e-1>", "", [("[XL] ink (v2), final", 0.5)]),
        (" flora: <3 <lora> <hypernet:a:1> lora:a:1 ", " flora: <3 <lora> <hypernet:a:1> lora:a:1 ", []),
    ],
)
def test_tags_are_extracted(prompt, expected_prompt, expected_loras):
    remainder, loras = extract_tags(prompt)
    assert (remainder, get_pairs(loras)) == (expected_prompt, expected_loras)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a fox <lora:ink:0.8", "has no closing >"),
        ("<lora:ink:0.8 <lora:b>", "has no closing >"),
        ("<lora::1>", "a name and an optional number"),
        *((f"<lora:ink:{scale}>", "an optional number") for scale in ("nan", "inf", "high", "1_0", "1:lbw=MIDD")),
        ("<lora:ink:1:0.5>", "has several values"),
        ("<lora:ink:8:8:8>", "has several values"),
        ("<lora:ink:1e999>", "a scale outside −100 to 100"),
        ("<lora:\ud800>", "an invalid name"),
    ],
)
def test_malformed_tag_is_rejected(prompt, message):
    with pytest.raises(FieldError, match=message) as error:
        extract_tags(prompt)
    assert error.value.param == "prompt"


@pytest.mark.parametrize("unit", ["<", "< ", "<lora:", "<lora:a:1", " ", "1", ",1", ", "])
def test_repetitive_text_is_parsed_in_linear_time(unit):
    """Quadratic backtracking on a million characters would not finish."""
    with pytest.raises(FieldError):
        parse_lora_list("a:" + unit * (10**6 // len(unit)) + "x:x")


@given(st.lists(st.tuples(st.text("ab ,(", min_size=1).filter(str.strip), st.floats(-100, 100), st.text("xy, >"))))
def test_every_tag_is_found_and_no_word_is_lost(parts):
    remainder, loras = extract_tags("".join(f"<lora:{name}:{scale}>{text}" for name, scale, text in parts))
    assert get_pairs(loras) == [(name.strip(), scale) for name, scale, _ in parts]
    assert remainder.split() == "".join(text for _, _, text in parts).split()


@pytest.mark.parametrize(
    "text",
    [
        "ink:0.5,3d",
        "ink:0,5, 3d",
        "ink:0,5;3d:1",
        " ink : 0.5 |\n3d,",
        "<lora:ink:0.5> <lora:3d>",
        "<lora:ink:0.5>, 3d",
        '[{"name": "ink", "scale": 0.5}, {"name": "3d"}]',
    ],
)
def test_list_spellings_are_equal(text):
    assert get_pairs(parse_fields([("loras", parse_lora_list(text))]).loras) == [("ink", 0.5), ("3d", 1)]


@pytest.mark.parametrize(
    ("loras", "message"),
    [
        ("ink", "loras must be a list"),
        ({"name": "ink"}, "loras must be a list"),
        (["ink"], r"loras\[0\] must be an object"),
        ([[["name", "ink"]]], r"loras\[0\] must be an object"),
        ([{"name": "a"}, {"name": "ink", "weight": 1}], r"loras\[1\] must be .* It has: name, weight"),
        ([{"name": "ink", "sha256": "0", "path": "a"}], "It has: name, sha256, path"),
        ([{"name": "ink", "scale": True}], r"loras\[0\] must be an object"),
        ([{"name": ""}], r"loras\[0\].name should have at least 1 character"),
        ([{"name": "ink", "scale": float("nan")}], r"loras\[0\].scale=nan should be a finite number"),
        ([{"name": "ink", "scale": -101}], r"loras\[0\].scale=-101 should be greater than or equal to -100"),
        ([{"name": str(index)} for index in range(9)], "loras should have at most 8 items"),
    ],
)
def test_invalid_loras_field_is_rejected(loras, message):
    with pytest.raises(FieldError, match=message) as error:
        parse_json(json.dumps({"loras": loras}).encode())
    assert error.value.param == "loras"


def test_null_scale_is_default_and_duplicate_key_is_rejected():
    assert get_pairs(parse_json(b'{"loras": [{"name": "ink", "scale": null}]}').loras) == [("ink", 1)]
    with pytest.raises(FieldError, match="It has: name, name"):
        parse_json(b'{"loras": [{"name": "a", "name": "b"}]}')


@pytest.mark.parametrize(
    "form",
    [
        [("loras[][name]", "a"), ("loras[][name]", "b"), ("loras[][scale]", "1"), ("loras[][scale]", "0.5")],
        [("loras[][scale]", "1"), ("loras[][name]", "a"), ("loras[][name]", "b"), ("loras[][scale]", "0.5")],
        [("loras[0][name]", "a"), ("loras[1][scale]", "0.5"), ("loras[1][name]", "b")],
        [("loras[]", "a"), ("loras[]", "b:0.5")],
        [("loras", '[{"name": "a"}, {"name": "b", "scale": 0.5}]')],
    ],
)
def test_form_spellings_are_equal(form):
    assert get_pairs(parse_openai_form(form)[0].loras) == [("a", 1), ("b", 0.5)]


def test_form_with_scale_for_only_some_loras_is_ambiguous():
    with pytest.raises(FieldError, match="Set scale in all of them"):
        parse_openai_form([("loras[][name]", "a"), ("loras[][name]", "b"), ("loras[][scale]", "0.5")])
