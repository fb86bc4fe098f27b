"""An .npz archive as a data source. Arrays are identified by shape, because their names vary between tools."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from sigmaserve_models.training.data.source import DataEntry, DataSource
from sigmaserve_models.utils.errors import SetupError, get_first_line
from sigmaserve_models.utils.images import MAX_PIXELS, MAX_SIDE, MODES, flatten_alpha, pixels_to_image


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[np.generic]


def open_archive(path: Path, *, classes: bool) -> DataSource:
    """Stream the longest array of images, which is the training split if there are several."""
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        headers = {name: _read_array_header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}
    lengths = {name: header.shape[0] for name, header in headers.items() if len(header.shape) in (3, 4)}
    image_count = max(lengths.values(), default=0)
    longest = [name for name, length in lengths.items() if length == image_count]
    if len(longest) != 1:
        raise SetupError(f"{path} must have exactly one longest array of images, N×H×W×C; it has {len(longest)}")
    (_, *shape), fortran_order, dtype = headers[longest[0]]
    if not (
        0 < image_count < 2**31 and min(shape) > 0 and max(shape) <= MAX_SIDE and math.prod(shape) <= 4 * MAX_PIXELS
    ):
        limits = f"at least one image, of at most {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels per side"
        raise SetupError(f"The images in {path} have the shape {(image_count, *shape)}; expected {limits}")
    channels_first = len(shape) == 3 and shape[0] in MODES and shape[2] > 4
    channels = 1 if len(shape) == 2 else shape[0 if channels_first else 2]
    if dtype != np.uint8 or fortran_order or channels not in MODES:
        raise SetupError(f"The images in {path} must be uint8 from 0 to 255, in C order, with 1, 3 or 4 channels")
    names, labels = _read_labels(path, headers, image_count) if classes else ([], np.broadcast_to(0, image_count))

    def decode_image(content: bytes, mode: str) -> Image.Image:
        pixels = np.frombuffer(content, np.uint8).reshape(shape)
        pixels = np.moveaxis(pixels, 0, 2) if channels_first else np.atleast_3d(pixels)
        return flatten_alpha(pixels_to_image(pixels), "white").convert(mode)

    def iter_entries() -> Iterator[DataEntry]:
        with _translate_errors(path), zipfile.ZipFile(path) as archive, archive.open(longest[0]) as stream:
            _read_array_header(stream)
            for index, label in enumerate(labels):
                content = stream.read(math.prod(shape))
                if len(content) < math.prod(shape):
                    raise ValueError(f"{longest[0]} ends after {index} of {image_count} images")
                yield DataEntry(f"{longest[0]}[{index}]", partial(decode_image, content), int(label))

    return DataSource(iter_entries, names, 1 if channels == 1 else 3)


def _read_labels(path: Path, headers: dict[str, _ArrayHeader], image_count: int) -> tuple[list[str], np.ndarray]:
    """Return the sorted class names, and each image's index into them."""
    candidates = [name for name, header in headers.items() if header.shape in ((image_count,), (image_count, 1))]
    candidates = [name for name in candidates if re.search(r"label|^y[._]", name, re.IGNORECASE)] or candidates
    if len(candidates) != 1 or headers[candidates[0]].dtype.hasobject:
        raise SetupError(f"With --classes, {path} needs an array named labels, with a number or a str for each image")
    with _translate_errors(path), np.load(path) as archive:
        values, labels = np.unique(archive[candidates[0]].ravel(), return_inverse=True)
        return [f"{value:g}" for value in values] if values.dtype.kind == "f" else values.astype(str).tolist(), labels


def _read_array_header(stream: IO[bytes]) -> _ArrayHeader:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return _ArrayHeader(*read_header(stream))


@contextlib.contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Raise read errors as `SetupError`."""
    try:
        yield
    except FileNotFoundError:
        raise SetupError(f"{path} does not exist. IMAGES is a directory of images or an .npz file") from None
    except Exception as error:  # zipfile, each decompressor and NumPy's header parser raise their own types.
        raise SetupError(f"{path} is neither a directory nor a valid .npz file: {get_first_line(error)}") from None
