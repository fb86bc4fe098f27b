"""The rate of `sweep` against `generate`, and the rate and the memory of `evaluate`."""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.free_network import make_images
from benchmarks.memory import measure_peak_megabytes
from benchmarks.report import measure_medians, print_table
from sigmaserve.cli.evaluate import DEFAULT_FEATURE_MODEL
from sigmaserve_models.evaluation.features import FeatureExtractor, ImageSet
from sigmaserve_models.evaluation.statistics import compute_scores
from testing.server import SIGMASERVE

_CELL_COUNT, _CELL_IMAGE_COUNT = 3, 160
_EVALUATED_IMAGE_COUNT = 512  # In each set.
_RESOLUTION = 112  # Overhead shows more than at the default of 224.
_MEMORY_RESOLUTION = 28  # The features have the same size at any resolution.
_BARE_BATCH_SIZES = (16, 64)


def save_images(directory: Path, image_count: int) -> Path:
    """Write distinct 32×32 PNG files."""
    directory.mkdir()
    generator, originals = np.random.default_rng(image_count), make_images(32)
    for index in range(image_count):
        pixels = originals[index % len(originals)] ^ generator.integers(8, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png", compress_level=1)
    return directory


def measure_command_rate(*arguments: str) -> float:
    """Return images per second, from when the command prints its first image count until it exits."""
    with tempfile.TemporaryDirectory() as directory:
        command = [SIGMASERVE, *arguments, "--sampler", "ddim", "--steps", "6", "--out", directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            start, *_ = [time.perf_counter() for line in process.stdout if " images" in line]
        seconds = time.perf_counter() - start
        assert process.returncode == 0
        assert len(list(Path(directory).glob("**/images/*.png"))) == _CELL_COUNT * _CELL_IMAGE_COUNT
    return _CELL_COUNT * _CELL_IMAGE_COUNT / seconds


def measure_evaluation_rate(extractor: FeatureExtractor, directory: Path) -> float:
    """Return images per second, with the listing and decoding of both sets and all statistics, and with no cache."""
    start = time.perf_counter()
    compute_scores(*(extractor.extract_features(ImageSet(directory)) for _ in range(2)))
    return 2 * _EVALUATED_IMAGE_COUNT / (time.perf_counter() - start)


@torch.inference_mode()
def measure_network_rate(extractor: FeatureExtractor, batch_size: int) -> float:
    batch, start = torch.randn(batch_size, 3, _RESOLUTION, _RESOLUTION), time.perf_counter()
    for _ in range(_EVALUATED_IMAGE_COUNT // batch_size):
        extractor.network(pixel_values=batch)
    return _EVALUATED_IMAGE_COUNT / (time.perf_counter() - start)


def print_rate_table(directory: Path, round_count: int) -> None:
    sweep = "sweep", "--grid", "eta=0,0.5,1", "--seeds", f"0-{_CELL_IMAGE_COUNT - 1}"
    generate = "generate", "--eta", "0.5", "--seeds", f"0-{_CELL_COUNT * _CELL_IMAGE_COUNT - 1}"
    commands = {arguments[0]: partial(measure_command_rate, *arguments) for arguments in (sweep, generate)}
    extractor = FeatureExtractor(DEFAULT_FEATURE_MODEL, _RESOLUTION)
    images = save_images(directory / "rate", _EVALUATED_IMAGE_COUNT)
    evaluations = {"evaluate": partial(measure_evaluation_rate, extractor, images)}
    evaluations |= {f"bare {size}": partial(measure_network_rate, extractor, size) for size in _BARE_BATCH_SIZES}
    rows = []
    for title, measurements in (("`sweep`", commands), ("`evaluate`", evaluations)):
        rate, *baselines = measure_medians(measurements, round_count).values()
        rows.append((title, f"{rate:.1f}", f"{max(baselines):.1f}", f"{rate / max(baselines):.0%}"))
    print_table(("", "Images/s", "Baseline", "Ratio"), rows)


def print_memory_table(directory: Path, image_counts: list[int]) -> None:
    reference, rows = save_images(directory / "reference", _EVALUATED_IMAGE_COUNT), []
    for image_count in image_counts:
        images = save_images(directory / str(image_count), image_count)
        options = "--reference", reference, "--resolution", str(_MEMORY_RESOLUTION), "--cache-dir", images / "cache"
        process = subprocess.Popen([SIGMASERVE, "evaluate", images, *options], stdout=subprocess.DEVNULL)
        rows.append((image_count, f"{measure_peak_megabytes(process)[0]:.0f}"))
    print_table(("Images", "Peak MB of `evaluate`"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the rates")
    parser.add_argument("--images", type=int, nargs="*", default=[1000, 50_000], help="the counts for the memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.rounds:
            print_rate_table(Path(directory), options.rounds)
        if options.images:
            print_memory_table(Path(directory), options.images)


if __name__ == "__main__":
    main()
