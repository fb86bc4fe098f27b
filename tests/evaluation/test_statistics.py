"""Each statistic against an independent published implementation."""

import numpy as np
import pytest
import torch
from prdc import compute_prdc
from torchmetrics.image.fid import _compute_fid
from torchmetrics.image.kid import poly_mmd

from sigmaserve_models.evaluation import statistics
from sigmaserve_models.evaluation.statistics import FeatureSet, compute_kid, compute_scores


def make_features(count, seed, shift=0.0):
    mixing = np.random.default_rng(0).normal(size=(12, 12)) / 2
    return (np.random.default_rng(seed).normal(size=(count, 12)) @ mixing * (1 + shift) + shift).astype(np.float32)


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    monkeypatch.setattr(statistics, "_TILE_SIZE", 64)


def test_scores_match_torchmetrics_and_prdc():
    generated, reference = make_features(300, 1, shift=0.3), make_features(300, 2)
    scores = compute_scores(FeatureSet(generated), FeatureSet(reference))
    first, second = (torch.from_numpy(each).double() for each in (generated, reference))
    expected_fd = _compute_fid(first.mean(0), first.T.cov(), second.mean(0), second.T.cov())
    assert scores.fd == pytest.approx(float(expected_fd), rel=1e-8)
    assert scores.kid == pytest.approx(float(poly_mmd(first, second)), rel=1e-8)
    expected = compute_prdc(second.numpy(), first.numpy(), nearest_k=3)
    assert (scores.precision, scores.recall) == pytest.approx((expected["precision"], expected["recall"]))
    assert 0.1 < scores.precision < scores.recall < 1


def test_standard_error_is_the_jackknife_of_sets_of_different_sizes():
    generated, reference = make_features(9, 1, shift=0.5), make_features(14, 2)

    def get_kid(first, second):
        return compute_kid(FeatureSet(first), FeatureSet(second))[0]

    omissions = (
        [get_kid(np.delete(generated, index, 0), reference) for index in range(9)],
        [get_kid(generated, np.delete(reference, index, 0)) for index in range(14)],
    )
    expected = np.sqrt(sum((len(each) - 1) * np.var(each) for each in omissions))
    assert compute_kid(FeatureSet(generated), FeatureSet(reference))[1] == pytest.approx(expected)


def test_standard_error_predicts_the_scatter():
    pairs = ((make_features(200, seed, shift=0.5), make_features(150, 1000 + seed)) for seed in range(1, 100))
    kids, errors = np.transpose([compute_kid(*map(FeatureSet, pair)) for pair in pairs])
    assert errors.mean() == pytest.approx(kids.std(), rel=0.25)


def test_frechet_distance_needs_more_images_than_dimensions():
    reference = FeatureSet(make_features(100, 2))
    assert compute_scores(FeatureSet(make_features(12, 1)), reference).fd is None
    assert compute_scores(reference, reference).fd == pytest.approx(0, abs=1e-9)
