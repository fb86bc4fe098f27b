"""The training dataset: each image is decoded and resized once, then cached in a temporary file."""

import hashlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sigmaserve_models.training.data.source import DataEntry
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.images import MODES, InvalidImageError

_SIZE_SAMPLE_COUNT = 25
_CHUNK_SIZE = 256


class SkippedFile(NamedTuple):
    is_candidate: bool  # As in `DataEntry`.
    description: str  # The name and the reason, such as "a.png is corrupt or truncated".


@dataclass
class DatasetSummary:
    image_count: int = 0
    skipped_files: list[SkippedFile] = field(default_factory=list)
    sum_of_mean_squares: float = 0.0  # Over images in [-1, 1].
    label_indices: set[int] = field(default_factory=set)
    digest: str = ""  # Of the pixels and labels.


def get_median_size(entries: Iterable[DataEntry], images_path: Path) -> tuple[int, int]:
    """Return the median width and height of the first readable images. Raise `SetupError` if there are none."""
    sizes: list[tuple[int, int]] = []
    example = ""
    for entry in entries:
        try:
            sizes.append(entry.decode_image("L").size)
        except InvalidImageError as error:
            example = f": {entry.name} {error}" if entry.is_candidate or not example else example
        if len(sizes) == _SIZE_SAMPLE_COUNT:
            break
    if not sizes:
        raise SetupError(f"{images_path} contains no readable image{example}")
    widths, heights = zip(*sizes, strict=True)
    return statistics.median_low(widths), statistics.median_low(heights)


class ImageDataset:
    """Fixed-size records of a label and pixels. The cache file is unlinked, so it is freed even after a kill."""

    def __init__(self, entries: Iterable[DataEntry], size: tuple[int, int], channels: int, cache_dir: Path) -> None:
        self._size, self._mode = size, MODES[channels]
        self._record_dtype = np.dtype([("label", "<i8"), ("pixels", "u1", (size[1], size[0], channels))])
        self.summary = summary = DatasetSummary()
        digest = hashlib.sha256()
        try:
            self._file = tempfile.TemporaryFile(dir=cache_dir, buffering=0)  # noqa: SIM115
            for records in self._decode_chunks(iter(entries)):
                records.tofile(self._file)
                digest.update(records.tobytes())
                summary.image_count += len(records)
                summary.label_indices.update(records["label"].tolist())
                mean_squares = (float(np.square(pixels / 127.5 - 1).mean()) for pixels in records["pixels"])
                summary.sum_of_mean_squares += sum(mean_squares)
        except OSError as error:
            raise SetupError(f"Cannot cache the images in {cache_dir}: {error.strerror or 'disk full'}") from None
        summary.digest = digest.hexdigest()

    def close(self) -> None:
        self._file.close()

    def sample_batch(self, batch_size: int, rng: np.random.Generator, *, flip: bool = False) -> tuple[Tensor, Tensor]:
        """Return images [batch, channels, height, width] in [-1, 1] and labels [batch].

        Sampling is with replacement, so a checkpoint needs no dataset state.
        """
        record_bytes, descriptor = self._record_dtype.itemsize, self._file.fileno()
        indices = rng.integers(self.summary.image_count, size=batch_size)
        content = b"".join(os.pread(descriptor, record_bytes, index * record_bytes) for index in indices)
        records = np.frombuffer(content, self._record_dtype).copy()
        if flip:
            is_flipped = rng.random(batch_size) < 0.5
            records["pixels"][is_flipped] = records["pixels"][is_flipped][:, :, ::-1]
        pixels, labels = (torch.from_numpy(records[name].copy()) for name in ("pixels", "label"))
        return pixels.permute(0, 3, 1, 2) / 127.5 - 1, labels

    def _decode_chunks(self, entries: Iterator[DataEntry]) -> Iterator[np.ndarray]:
        """Yield the records of each chunk of `entries`, and record the unreadable ones."""
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
            while chunk := list(itertools.islice(entries, _CHUNK_SIZE)):
                results = list(executor.map(self._decode_entry, chunk))
                self.summary.skipped_files += [result for result in results if isinstance(result, SkippedFile)]
                records = [result for result in results if not isinstance(result, SkippedFile)]
                yield np.array(records, self._record_dtype)

    def _decode_entry(self, entry: DataEntry) -> tuple[int, np.ndarray] | SkippedFile:
        try:
            image = entry.decode_image(self._mode)
        except InvalidImageError as error:
            return SkippedFile(entry.is_candidate, f"{entry.name} {error}")
        return entry.label, np.atleast_3d(np.asarray(ImageOps.fit(image, self._size, Image.Resampling.LANCZOS)))
