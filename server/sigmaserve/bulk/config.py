"""The configuration of a bulk run, and the syntax of `--seeds`."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sigmaserve.bulk.output_directory import MANIFEST_FILENAME
from sigmaserve.bulk.rows import RowFields
from sigmaserve.protocol import SEED_PERIOD
from sigmaserve_models.utils.errors import SetupError

MAX_IMAGE_COUNT = 10_000_000


@dataclass(frozen=True)
class BulkConfig:
    """A run generates one image for each pair of a prompt and a seed."""

    request_fields: dict[str, Any]  # Without `seed` and `n`. Inputs are bytes, PIL images or arrays.
    seeds: list[range]
    output_directory: Path
    rows: dict[int, RowFields] | None = None  # The prompts file, by line number.
    write_npz: bool = True
    retry_timeout: float = 600  # The run fails once all servers have been unreachable for this many seconds.

    def __post_init__(self) -> None:
        if self.rows and self.request_fields.get("prompt") is not None:
            raise SetupError("prompt and a prompts file are mutually exclusive")
        if {"seed", "n"} & self.request_fields.keys():
            raise SetupError("seeds selects the images; omit seed and n")
        if not 0 < self.image_count <= MAX_IMAGE_COUNT:
            raise SetupError(f"The run has {self.image_count:,} images; it must have 1 to {MAX_IMAGE_COUNT:,}")
        # In an existing directory only the new images count, which `OutputDirectory.check_new_seeds` checks.
        if not os.path.exists(self.output_directory / MANIFEST_FILENAME):  # noqa: PTH110  `Path.exists` can raise.
            _check_seeds_distinct(self.seeds)

    @property
    def image_count(self) -> int:
        # len() overflows for a range of 2**63 seeds.
        return sum(seeds.stop - seeds.start for seeds in self.seeds) * (len(self.rows or ()) or 1)


def _check_seeds_distinct(ranges: list[range]) -> None:
    """Reject disjoint ranges that overlap modulo `SEED_PERIOD`."""
    by_residue = sorted(ranges, key=lambda seeds: seeds.start % SEED_PERIOD)
    for seeds, following in zip(by_residue, [*by_residue[1:], by_residue[0]], strict=True):
        offset = (following.start - seeds.start) % SEED_PERIOD
        if seeds is not following and offset < len(seeds):
            raise SetupError(f"Seeds {seeds[offset]} and {following.start} are equal modulo 2**32, so give one image")


def parse_seeds(text: str) -> list[range]:
    """Parse a list such as `0-99, 500`. Ranges are inclusive."""
    if re.search(r"(?<![\d,])[1-9]\d{0,2},000\b|[-\u2013]\d{1,3},\d{3}(?![\d\u2013-])", text):
        raise SetupError("A comma in --seeds separates entries. Write 49999 for 49,999, or add a space after the comma")
    ranges = []
    for entry in re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", text).replace(",", " ").split() or [""]:
        bounds = re.fullmatch(r"([0-9]{1,19})(?:-([0-9]{1,19}))?", entry)
        if not bounds or not int(bounds[1]) <= int(bounds[2] or bounds[1]) < 2**63:
            raise SetupError(f"--seeds takes seeds and ascending ranges, such as 0-49999 or 3,7,10-12; got {entry!r}")
        ranges.append(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))
    return merge_ranges(ranges)


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Return the union of `ranges` as sorted, disjoint ranges."""
    merged: list[range] = []
    for seeds in sorted(ranges, key=lambda seeds: seeds.start):
        if merged and seeds.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, seeds.stop))
        else:
            merged.append(seeds)
    return merged
