"""A directory tree of image files as a data source."""

import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

from PIL import Image

from sigmaserve_models.training.checkpoint import RUN_DIRECTORY_SUFFIX
from sigmaserve_models.training.data.source import DataEntry, DataSource
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.images import FORMATS, InvalidImageError, read_image

_MAX_FILE_BYTES = 2**29  # Larger files, such as videos, are skipped without being read.
_IMAGE_SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}


def open_directory(root: Path, *, classes: bool) -> DataSource:
    """With `classes`, each top-level subdirectory is a class, and files outside them are skipped."""

    def get_class_name(path: Path) -> str | None:
        first, *rest = path.relative_to(root).parts
        return first if rest else None

    found = {get_class_name(path) for path in _walk_files(root) if _has_image_name(path)} if classes else set()
    class_names = sorted(filter(None, found), key=lambda name: (int(name) if name.isdecimal() else -1, name))
    if classes and not class_names:
        raise SetupError(f"With --classes, each subdirectory of {root} is a class, but none contains an image")
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(class_names)}

    def iter_entries() -> Iterator[DataEntry]:
        for path in _walk_files(root):
            label = class_indices.get(get_class_name(path)) if classes else 0
            name = _decode_name(path.relative_to(root))
            if label is None:
                yield DataEntry(name, _reject_unlabeled_file, is_candidate=False)
            else:
                yield DataEntry(name, partial(_read_image_file, path), label, _has_image_name(path))

    return DataSource(iter_entries, list(map(_decode_name, class_names)))


def _decode_name(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield the files in sorted order. Symbolic links are followed, and each directory is visited once."""
    visited = set()
    for directory, subdirectories, filenames in os.walk(root, onerror=_raise_read_error, followlinks=True):
        if (real_path := Path(directory).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(filter(_is_data_directory, subdirectories))
        yield from (Path(directory, name) for name in sorted(filenames))


def _raise_read_error(error: OSError) -> NoReturn:
    raise SetupError(f"Cannot read {error.filename}: {error.strerror}")


def _is_data_directory(name: str) -> bool:
    return not (name.startswith((".", "__MACOSX", "lost+found")) or name.endswith(RUN_DIRECTORY_SUFFIX))


def _has_image_name(path: Path) -> bool:
    return not path.name.startswith(".") and path.suffix.lower() in _IMAGE_SUFFIXES


def _reject_unlabeled_file(mode: str) -> NoReturn:
    raise InvalidImageError("is not in the subdirectory of a class")


def _read_image_file(path: Path, mode: str) -> Image.Image:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidImageError("is not a regular file")
        if status.st_size > _MAX_FILE_BYTES:
            raise InvalidImageError(f"exceeds {_MAX_FILE_BYTES >> 20} MB")
        return read_image(path.read_bytes(), mode)
    except OSError as error:
        raise InvalidImageError(f"cannot be read: {error.strerror}") from None
