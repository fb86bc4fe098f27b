"""Helpers for tests/formats: files from version 0.1.0 that every later version must read. Never regenerate them."""

import shutil

import numpy as np
from PIL import Image

from testing.engines import get_max_rmse
from testing.server import ROOT

FORMATS = ROOT / "tests/formats"
TRAINED_MODEL = FORMATS / "trained-1.safetensors"


def get_file_rmse(first_path, second_path):
    with Image.open(first_path) as first, Image.open(second_path) as second:
        return get_max_rmse(np.asarray(first)[None], np.asarray(second)[None])


def assert_directory_resumes(name, output_directory, generate_seeds):
    """Resume a copy of the stored output directory `name` with `generate_seeds(output_directory, "0-2")`.

    The stored directory has seeds 0 and 2. Seed 2 is left out of the copy, and is the reference for the new image.
    """
    stored = FORMATS / "output-directories-1" / name
    shutil.copytree(stored, output_directory, ignore=shutil.ignore_patterns("2.png"))
    existing_image = output_directory / "images/0.png"
    modification_time = existing_image.stat().st_mtime_ns

    generate_seeds(output_directory, "0-2")

    assert sorted(path.name for path in existing_image.parent.iterdir()) == ["0.png", "1.png", "2.png"]
    assert existing_image.stat().st_mtime_ns == modification_time
    for path in ("images/0.png", "manifest.json"):
        assert (output_directory / path).read_bytes() == (stored / path).read_bytes()
    assert get_file_rmse(output_directory / "images/2.png", stored / "images/2.png") < 1
    assert get_file_rmse(output_directory / "images/1.png", stored / "images/2.png") > 1
    with np.load(output_directory / "images.npz") as archive:
        assert len(archive["arr_0"]) == 3
