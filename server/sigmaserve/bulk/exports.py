"""The files derived from a run's images: an image grid, and an .npz for FID tools."""

import contextlib
import hashlib
import itertools
import math
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from sigmaserve.bulk.output_directory import GRID_FILENAME, NPZ_FILENAME
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import atomic_write
from sigmaserve_models.utils.image_grid import make_image_grid

_MAX_GRID_IMAGES = 100


def write_image_grid(directory: Path, filenames: list[str]) -> None:
    filenames = filenames[:_MAX_GRID_IMAGES]
    column_count = math.ceil(math.sqrt(len(filenames)))
    grid = make_image_grid((read_rgb(directory / name) for name in filenames), column_count)
    with atomic_write(directory / GRID_FILENAME) as temporary_path:
        grid.save(temporary_path, "png")


def write_npz(directory: Path, groups: list[list[str]]) -> list[str]:
    """Stream the images into uint8 arrays [N, height, width, 3], unless the archive already holds them.

    Args:
        groups: Lists of filenames. The images of one list have one size.

    Returns:
        The names of the arrays: `arr_0`, or WIDTHxHEIGHT for each size if there are several.
    """
    by_size: dict[tuple[int, int], list[str]] = {}
    for filenames in groups:
        by_size.setdefault(read_rgb(directory / filenames[0]).size, []).extend(filenames)
    array_names = ["arr_0"] if len(by_size) == 1 else [f"{width}x{height}" for width, height in by_size]
    path = directory / NPZ_FILENAME
    digest = hashlib.sha256("\n".join(itertools.chain(*groups)).encode()).hexdigest().encode()
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as existing:
        if existing.comment == digest:
            return array_names
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.comment = digest
        for array_name, ((width, height), filenames) in zip(array_names, by_size.items(), strict=True):
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(filenames), height, width, 3)}
            with archive.open(zipfile.ZipInfo(f"{array_name}.npy"), "w", force_zip64=True) as array:
                np.lib.format.write_array_header_1_0(array, header)
                for name in filenames:
                    array.write(read_rgb(directory / name, (width, height)).tobytes())
    return array_names


def read_rgb(path: Path, expected_size: tuple[int, int] | None = None) -> Image.Image:
    with contextlib.suppress(OSError, SyntaxError), Image.open(path) as image:
        if expected_size in (None, image.size):
            return image.convert("RGB")
    raise SetupError(f"{path} is corrupt or was modified. Delete it and rerun the command to regenerate it")
