"""The syntax of `--seeds`, and the options of `sigmaserve generate`."""

import inspect

import pytest

from sigmaserve.bulk.config import BulkConfig, parse_seeds
from sigmaserve.cli.generate import generate
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve_models.utils.errors import SetupError


def test_parse_seeds_merges_ranges_with_any_separator():
    assert parse_seeds(" 7, 0 \u2013 3,2..5 9,") == [range(6), range(7, 8), range(9, 10)]
    assert parse_seeds("0-99,200-299") == [range(100), range(200, 300)]


@pytest.mark.parametrize("text", ["", "5-1", "-3", "a", "0-49,999", "50,000", str(2**63)])
def test_parse_seeds_rejects_invalid_text(text):
    with pytest.raises(SetupError, match="--seeds"):
        parse_seeds(text)


@pytest.mark.parametrize(
    ("fields", "seeds", "message"),
    [
        ({"prompt": "a cat"}, range(1), "mutually exclusive"),
        ({"n": 2}, range(1), "omit seed and n"),
        ({}, range(0), "has 0 images"),
        ({}, range(2**63), "1 to 10,000,000"),
    ],
)
def test_invalid_config_raises_setup_error(tmp_path, fields, seeds, message):
    with pytest.raises(SetupError, match=message):
        BulkConfig(fields, [seeds], tmp_path, {1: {"prompt": "a fox"}})


def test_every_request_field_except_stream_is_an_option():
    assert GenerateRequest.model_fields.keys() - inspect.signature(generate).parameters.keys() == {"stream"}


@pytest.mark.parametrize("seeds", ["0,4294967296", "0-9, 8589934599-8589934700", "3, 4294967290-4294967300"])
def test_seeds_that_are_equal_modulo_the_generator_period_are_rejected(tmp_path, seeds):
    with pytest.raises(SetupError, match="equal modulo"):
        BulkConfig({}, parse_seeds(seeds), tmp_path)


def test_large_seeds_with_distinct_residues_are_accepted(tmp_path):
    assert BulkConfig({}, parse_seeds("5-9, 4294967290-4294967300"), tmp_path).image_count == 16
