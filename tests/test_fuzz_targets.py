"""The fuzz targets still match their parsers. Fuzzing itself is a benchmark."""

import pytest

from benchmarks.fuzz_targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_raise_only_documented_errors(name):
    seeds = list(TARGETS[name].build_seeds())
    assert seeds
    for seed in seeds:
        TARGETS[name].run(seed)
        TARGETS[name].run(seed[: len(seed) // 2])
