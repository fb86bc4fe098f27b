"""Reading training images from directories and .npz archives."""

import contextlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from sigmaserve_models.training.data.archive import open_archive
from sigmaserve_models.training.data.dataset import ImageDataset
from sigmaserve_models.training.data.directory import open_directory
from testing.engines import get_max_rmse
from testing.images import make_smooth_image


def sample_source(source, cache_dir):
    """Return the dataset's summary, 64 sampled 8×8 images as pixel values, and their labels."""
    with contextlib.closing(ImageDataset(source.iter_entries(), (8, 8), source.channels, cache_dir)) as dataset:
        x0, labels = dataset.sample_batch(64, np.random.default_rng(0))
    return dataset.summary, ((x0 + 1) * 127.5).round().permute(0, 2, 3, 1).numpy(), labels.numpy()


def test_directory_normalizes_images_and_counts_skipped_files(tmp_path):
    root, image = tmp_path / "mixed", make_smooth_image(64, 64)
    (root / "nested/run.training").mkdir(parents=True)
    (root / "run.training").mkdir()
    (root / "nested/cycle").symlink_to(root)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90).save(root / "rotated.JPG", exif=exif, quality=98)
    image.resize((31, 31)).convert("RGBA").save(root / "nested/small.png")
    image.convert("CMYK").save(root / "cmyk.tiff")
    Image.new("RGB", (8, 8)).save(root / "run.training/samples-1.png")
    for name in ("notes.txt", "empty.png", ".DS_Store"):
        (root / name).touch()
    summary, images, _ = sample_source(open_directory(root, classes=False), tmp_path)
    assert (summary.image_count, len(summary.skipped_files)) == (3, 3)
    assert get_max_rmse(images, np.asarray(image.resize((8, 8), Image.Resampling.LANCZOS))[None]) < 3


@pytest.mark.parametrize(
    "to_layout",
    [lambda x: x, lambda x: x.transpose(0, 3, 1, 2).copy(), lambda x: x[..., 0].copy()],
    ids=["NHWC", "NCHW", "NHW"],
)
def test_archive_layouts(tmp_path, to_layout):
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    other_arrays = {"x_test": to_layout(images[:2]), "y_test": [1, 2], "names": ["a", "b", "c"]}
    np.savez_compressed(tmp_path / "data.npz", x_train=to_layout(images), y_train=[[7.0], [3], [5]], **other_arrays)
    source = open_archive(tmp_path / "data.npz", classes=True)
    _, sampled, labels = sample_source(source, tmp_path)
    assert source.labels == ["3", "5", "7"]
    assert np.array_equal(sampled, images[[1, 2, 0]][labels, ..., : source.channels])


def test_numeric_classes_sort_by_value_and_captions_do_not_unbalance_shards(tmp_path):
    for name in ("0", "1", "2", "10"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "image.png")
        (tmp_path / name / "image.txt").touch()
    source = open_directory(tmp_path, classes=True)
    assert source.labels == ["0", "1", "2", "10"]
    for rank in (0, 1):
        with contextlib.closing(ImageDataset(source.iter_shard(rank, 2), (8, 8), 3, tmp_path)) as dataset:
            assert dataset.summary.image_count == 2
