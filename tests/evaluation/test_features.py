"""Feature extraction and `sigmaserve evaluate`."""

import json
import os

import numpy as np
import pytest
from PIL import Image, ImageFilter
from transformers import ViTConfig, ViTForImageClassification
from typer.testing import CliRunner

from sigmaserve.cli import app
from sigmaserve_models.evaluation.features import FeatureExtractor, ImageSet
from sigmaserve_models.evaluation.statistics import compute_kid
from sigmaserve_models.utils.errors import SetupError
from testing.images import make_smooth_image
from tests.support.feature_models import CONFIG, save_feature_model

IMAGES = [make_smooth_image(12, 12, seed=seed) for seed in range(10)]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_feature_model(tmp_path_factory.mktemp("features"))


def save_archive(path, images):
    np.savez(path, np.stack(images))
    return path


def save_directory(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(directory / f"{index}.png")
    return directory


def test_directory_and_archive_have_equal_features_at_any_size(model_directory, tmp_path):
    extractor = FeatureExtractor(model_directory)
    wide = Image.new("RGB", (20, 12))
    wide.paste(IMAGES[9], (4, 0))
    directory = save_directory(tmp_path / "images", [*IMAGES[:8], IMAGES[8].resize((99, 99)), wide])
    (directory / "0.txt").write_text("a caption")
    expected = extractor.extract_features(ImageSet(save_archive(tmp_path / "images.npz", IMAGES))).features
    errors = np.abs(extractor.extract_features(ImageSet(directory)).features - expected).max(1)
    assert np.delete(errors, 8).max() < 1e-5 < errors[8] < np.abs(expected[8] - expected[0]).max() / 4


def test_cache_is_keyed_by_pixels_and_resolution(model_directory, tmp_path, monkeypatch):
    images, extractor = ImageSet(save_archive(tmp_path / "a.npz", IMAGES)), FeatureExtractor(model_directory)
    expected = extractor.extract_features(images, tmp_path / "cache").features
    assert not np.allclose(
        FeatureExtractor(model_directory, 32).extract_features(images, tmp_path / "cache").features, expected
    )
    reversed_images = ImageSet(save_archive(tmp_path / "b.npz", IMAGES[::-1]))
    assert np.allclose(
        extractor.extract_features(reversed_images, tmp_path / "cache").features, expected[::-1], atol=1e-5
    )
    monkeypatch.setattr(extractor, "network", None)
    assert np.array_equal(extractor.extract_features(images, tmp_path / "cache").features, expected)


def test_classifier_gives_its_class_token_and_not_a_random_pooler(tmp_path):
    name = save_feature_model(tmp_path, ViTForImageClassification(ViTConfig(**CONFIG, intermediate_size=8)))
    images = ImageSet(save_archive(tmp_path / "images.npz", IMAGES))
    assert np.array_equal(*(FeatureExtractor(name).extract_features(images).features for _ in range(2)))


def test_bad_input_is_named(model_directory, tmp_path):
    with pytest.raises(SetupError, match=r"few\.npz has 3 images, but .* at least 4"):
        ImageSet(save_archive(tmp_path / "few.npz", IMAGES[:3]))
    directory = save_directory(tmp_path / "images", IMAGES)
    (directory / "5.png").write_bytes((directory / "5.png").read_bytes()[:60])
    with pytest.raises(SetupError, match=r"images/5\.png is corrupt"):
        FeatureExtractor(model_directory).extract_features(ImageSet(directory))
    with pytest.raises(SetupError, match=r"Cannot use .*images for features"):
        FeatureExtractor(str(directory))


def test_command_prints_json_and_skips_the_grid_of_an_output_directory(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("sigmaserve.cli.options.configure_logging", lambda: None)
    save_directory(tmp_path / "run/images", IMAGES)
    (tmp_path / "run/manifest.json").write_text("{}")
    IMAGES[0].save(tmp_path / "run/grid.png")
    reference = save_archive(tmp_path / "reference.npz", IMAGES)
    arguments = ["evaluate", tmp_path / "run", "--reference", reference, "--features", model_directory]
    result = json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)
    assert result.keys() >= {"kid", "kid_stderr"}
    expected = {"fd": pytest.approx(0, abs=1e-4), "precision": 1, "recall": 1, "features": model_directory}
    assert {name: result[name] for name in expected} == expected
    assert result["image_count"] == 10
    assert "not Inception FID" in CliRunner().invoke(app, list(map(str, arguments))).stdout


@pytest.mark.slow
def test_two_parts_of_cifar10_have_no_distance_until_one_is_blurred(tmp_path):
    if not os.path.exists(path := os.environ.get("SIGMASERVE_TEST_CIFAR10", "")):  # noqa: PTH110
        pytest.skip("SIGMASERVE_TEST_CIFAR10 must name an .npz of the CIFAR-10 test images")
    first, second = np.load(path)["images"][:200].reshape(2, 100, 32, 32, 3)
    blurred = [Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(1)) for pixels in second]
    extractor = FeatureExtractor("facebook/dinov2-small", 56)
    reference, *others = (
        extractor.extract_features(ImageSet(save_archive(tmp_path / "images.npz", images)))
        for images in (first, second, blurred)
    )
    (kid, error), (blurred_kid, blurred_error) = (compute_kid(each, reference) for each in others)
    assert abs(kid) < 2 * error
    assert blurred_kid > 4 * blurred_error
