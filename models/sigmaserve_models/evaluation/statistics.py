"""Distances between two sets of features. Pairs are visited in tiles, so memory grows only with the features."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmaserve_models.sampling.preconditioning import FloatArray

NEIGHBOR_COUNT = 3  # k of precision and recall.
MIN_IMAGE_COUNT = NEIGHBOR_COUNT + 1
_TILE_SIZE = 1024


class Scores(NamedTuple):
    fd: float | None  # None unless both sets have more images than dimensions.
    kid: float
    kid_stderr: float
    precision: float
    recall: float


class FeatureSet:
    """Features [image count, dimension], and what depends on them alone, which a reference computes once."""

    def __init__(self, features: NDArray[np.floating]) -> None:
        self.features = features
        self.count, self.dimension = features.shape

    def iter_tiles(self) -> Iterator[tuple[slice, FloatArray]]:
        for start in range(0, self.count, _TILE_SIZE):
            rows = slice(start, start + _TILE_SIZE)
            yield rows, self.features[rows].astype(np.float64)

    @cached_property
    def mean(self) -> FloatArray:
        return np.asarray(self.features.mean(0, dtype=np.float64))

    @cached_property
    def covariance(self) -> FloatArray:
        centered_tiles = (tile - self.mean for _, tile in self.iter_tiles())
        return np.asarray(sum(tile.T @ tile for tile in centered_tiles) / (self.count - 1))

    @cached_property
    def kernel_sums(self) -> FloatArray:
        """The sum of each image's kernel values with all other images."""
        own_values = [_apply_kernel(np.square(tile).sum(1), self.dimension) for _, tile in self.iter_tiles()]
        return _sum_kernel(self, self)[0] - np.concatenate(own_values)

    @cached_property
    def squared_radii(self) -> FloatArray:
        """The squared distance from each image to its kth nearest neighbor."""
        nearest = np.full((self.count, NEIGHBOR_COUNT + 1), np.inf)  # Each image is its own nearest.
        for rows, _, distances in _iter_squared_distances(self, self):
            nearest[rows] = np.partition(np.hstack([nearest[rows], distances]), NEIGHBOR_COUNT)[:, : NEIGHBOR_COUNT + 1]
        return np.asarray(nearest.max(1))


def compute_scores(generated: FeatureSet, reference: FeatureSet) -> Scores:
    """Both sets need `MIN_IMAGE_COUNT` images."""
    has_full_rank = min(generated.count, reference.count) > generated.dimension
    frechet_distance = compute_frechet_distance(generated, reference) if has_full_rank else None
    return Scores(frechet_distance, *compute_kid(generated, reference), *compute_precision_recall(generated, reference))


def compute_frechet_distance(first: FeatureSet, second: FeatureSet) -> float:
    """Return the squared Wasserstein distance between the Gaussian fits, as FID does (Heusel et al. 2017)."""
    values, vectors = np.linalg.eigh(first.covariance)
    root = vectors * np.sqrt(values.clip(0))
    # The product of the covariances has the eigenvalues of this symmetric matrix.
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ second.covariance @ root).clip(0)).sum()
    trace = np.trace(first.covariance + second.covariance) - 2 * cross_trace
    return max(0.0, float(np.square(first.mean - second.mean).sum() + trace))


def compute_kid(first: FeatureSet, second: FeatureSet) -> tuple[float, float]:
    """Return the unbiased KID (Bińkowski et al. 2018) over all pairs, and its jackknife standard error."""
    cross_sums = _sum_kernel(first, second)
    kid, variance = -2 * cross_sums[0].sum() / (first.count * second.count), 0.0
    for own, other, sums in zip((first, second), (second, first), cross_sums, strict=True):
        pair_count = own.count - 1
        kid += own.kernel_sums.sum() / (own.count * pair_count)
        # Up to a constant, the KID without each image.
        omissions = 2 * (sums / other.count - own.kernel_sums / (pair_count - 1)) / pair_count
        variance += pair_count * omissions.var()
    return float(kid), math.sqrt(variance)


def compute_precision_recall(generated: FeatureSet, reference: FeatureSet) -> tuple[float, float]:
    """Return the fraction of each set that lies within the other's k-NN balls (Kynkäänniemi et al. 2019)."""
    is_realistic, is_covered = np.zeros(generated.count, bool), np.zeros(reference.count, bool)
    for rows, columns, distances in _iter_squared_distances(generated, reference):
        is_realistic[rows] |= (distances <= reference.squared_radii[columns]).any(1)
        is_covered[columns] |= (distances <= generated.squared_radii[rows, None]).any(0)
    return float(is_realistic.mean()), float(is_covered.mean())


def _apply_kernel(products: FloatArray, dimension: int) -> FloatArray:
    base = products / dimension + 1
    return base * base * base  # NumPy's power is many times slower.


def _sum_kernel(first: FeatureSet, second: FeatureSet) -> tuple[FloatArray, FloatArray]:
    """Return the row sums and the column sums of the kernel matrix."""
    row_sums, column_sums = np.zeros(first.count), np.zeros(second.count)
    for rows, left in first.iter_tiles():
        for columns, right in second.iter_tiles():
            kernel = _apply_kernel(left @ right.T, first.dimension)
            row_sums[rows] += kernel.sum(1)
            column_sums[columns] += kernel.sum(0)
    return row_sums, column_sums


def _iter_squared_distances(first: FeatureSet, second: FeatureSet) -> Iterator[tuple[slice, slice, FloatArray]]:
    for rows, left in first.iter_tiles():
        left_norms = np.square(left).sum(1, keepdims=True)
        for columns, right in second.iter_tiles():
            yield rows, columns, left_norms + np.square(right).sum(1) - 2 * left @ right.T
