"""Parsing of OpenAI's request fields."""

import asyncio
import json

import pytest

from sigmaserve.api.routes.openai_schemas import is_model_alias, parse_openai_json
from sigmaserve.config import ServerConfig
from sigmaserve.errors import FieldError, ModelNotFoundError
from sigmaserve.service.service import Service
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.spec import ModelSpec


def create_catalog():
    return Service(ServerConfig({"tiny": ModelSpec("tiny")})).catalog


def parse_body(body):
    return parse_openai_json(json.dumps(body).encode())


def test_identifiers_are_not_retained():
    _, options = parse_body({"user": "x" * 1000, "safety_identifier": "x" * 1000})
    assert options.user is options.safety_identifier is None


def test_option_names_match_in_any_letter_case():
    _, options = parse_body({"Size": "8X8", "responseFormat": "URL", "store": False, "complexity": "low"})
    assert (options.size, options.response_format) == ("8x8", "url")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"images": [{"image_url": "https://example.test/a,b.png"}]}, "fetches no URL"),
        ({"images": [{"file_id": "file-1"}]}, "stores no file_id"),
        ({"images": ["data:;base64,AAAA"]}, "takes objects"),
        ({"mask": {"image_url": "file:///mask.png"}}, "fetches no URL"),
        ({"images": [{"image_url": "data:;base64,AAAA"}] * 17}, "17 images, which exceeds the limit of 16"),
        ({"size": "auto" + " " * 1000}, "at most 100 characters"),
        ({"size": "8x8", "SIZE": "16x16"}, "size is set twice"),
    ],
)
def test_invalid_field_is_rejected(body, message):
    with pytest.raises(FieldError, match=message):
        parse_body(body)


@pytest.mark.parametrize("name", ["tiny" + " " * 1000 + "other", "dall-e-" + "2" * 1000], ids=["served", "alias"])
def test_long_model_name_does_not_match_by_prefix(name):
    assert not is_model_alias(name)
    with pytest.raises(ModelNotFoundError):
        create_catalog().find_available(name, DEFAULT_TENANT)


def test_model_name_matches_in_full_width_letters():
    assert asyncio.run(create_catalog().find_name("\uff34\uff49\uff4e\uff59", DEFAULT_TENANT)) == "tiny"
