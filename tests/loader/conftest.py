from functools import cache

import pytest

from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline
from tests.support.hub import FakeHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path / "hub", monkeypatch)


@pytest.fixture(scope="session")
def get_saved_pipeline(tmp_path_factory):
    """A function from a key of FAMILY_FACTORIES to its directory and pipeline, which tests must not modify."""
    root = tmp_path_factory.mktemp("saved_pipelines")
    return cache(lambda family: (root / family, save_pipeline(FAMILY_FACTORIES[family], root / family)))
