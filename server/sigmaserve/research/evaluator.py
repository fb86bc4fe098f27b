"""Scores sets of images against one reference."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sigmaserve.bulk.output_directory import MANIFEST_FILENAME
from sigmaserve.progress import progress_bar
from sigmaserve.runners.factory import resolve_devices
from sigmaserve_models.evaluation.features import FeatureExtractor, ImageSet, check_image_count
from sigmaserve_models.evaluation.statistics import MIN_IMAGE_COUNT, FeatureSet, Scores, compute_scores


class EvaluationConfig(NamedTuple):
    reference: Path
    feature_model: str
    resolution: int | None
    devices: tuple[str, ...]
    cache_dir: Path


class Evaluator:
    def __init__(self, config: EvaluationConfig) -> None:
        """Raise `SetupError` if the reference or the feature model cannot be used."""
        self._reference_images = open_images(config.reference)
        self.extractor = FeatureExtractor(config.feature_model, config.resolution, resolve_devices(config.devices)[0])
        self._cache_dir = config.cache_dir / "features"

    @cached_property
    def reference(self) -> FeatureSet:
        return self._extract_features("reference images", self._reference_images, self._cache_dir)

    def compute_scores(self, images: ImageSet, cache_dir: Path | None = None) -> Scores:
        reference = self.reference  # First, so that an unreadable file in it wastes no uncached work.
        return compute_scores(self._extract_features("images", images, cache_dir), reference)

    def prepare_reference(self, image_count: int) -> None:
        """Fail before any image is generated, if there will be too few or a reference file is unreadable."""
        check_image_count(image_count, "Each cell")
        _ = self.reference

    def score_files(self, paths: list[Path], cache_dir: Path) -> dict[str, Any]:
        """Return the columns of a sweep's cell, or none if the safety checker left too few images."""
        if len(paths) < MIN_IMAGE_COUNT:
            return {}
        scores = self.compute_scores(ImageSet(paths[0].parent, {path.name for path in paths}), cache_dir)
        return scores._asdict() | {"features": self.extractor.describe()}

    def _extract_features(self, unit: str, images: ImageSet, cache_dir: Path | None) -> FeatureSet:
        with progress_bar(unit, images.count) as advance:
            return self.extractor.extract_features(images, cache_dir, advance)


def open_images(path: Path) -> ImageSet:
    """In an output directory of `generate`, the grid is no sample."""
    path = path.expanduser()
    is_output_directory = (path / MANIFEST_FILENAME).is_file() and (path / "images").is_dir()
    return ImageSet(path / "images" if is_output_directory else path)
