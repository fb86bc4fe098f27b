"""The output directory of a bulk run: a manifest of the settings, and the finished images."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sigmaserve.bulk.manifest import Manifest, merge_manifests
from sigmaserve.protocol import SEED_PERIOD
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import TEMPORARY_SUFFIX, atomic_write, get_temporary_path

GRID_FILENAME = "sheet.png"
NPZ_FILENAME = "images.npz"
MANIFEST_FILENAME = "manifest.json"
_EXPORT_FILENAMES = (GRID_FILENAME, NPZ_FILENAME)
_FLAGGED_EXTENSION = "flagged"  # An empty file with this extension marks an image that the safety checker flagged.
_IMAGE_FILENAME = re.compile(r"(?P<stem>(?:\d+-)?\d+)\.(?P<extension>\w+)")


class OutputDirectory:
    """The caller must hold `lock_directory(path)`. An image is identified by its prompt's line number and its seed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._image_directory = path / "images"
        self._manifest_path = path / MANIFEST_FILENAME
        self._manifest = self._read_manifest()
        self._extension: str = self._manifest.settings.get("format", "") if self._manifest else ""
        self._saved_stems: set[str] = set()
        self.flagged_stems: set[str] = set()
        if self._manifest:
            self._scan_images()

    def has_literal_prompts(self) -> bool:
        """Return whether the existing images were generated with `prompt_syntax=literal`."""
        is_literal = self._manifest and self._manifest.settings.get("prompt_syntax") == "literal"
        return bool(is_literal) and any(self._image_directory.glob("[0-9]*"))

    def get_started_settings(self) -> dict[int | None, dict[str, Any]]:
        """Return the stored settings of each line that has images, and under None those of a run that has any."""
        lines = {line_number for line_number, _ in self._iter_existing()}
        if not (self._manifest and lines):
            return {}
        return {line_number: self._manifest.get_line_settings(line_number) for line_number in {None, *lines}}

    def start_run(self, manifest: Manifest) -> None:
        """Write `manifest`. Raise `SetupError` if the existing images have other settings."""
        stored = self._manifest
        self._extension = manifest.settings["format"]
        self._remove_temporary_files()
        if stored and (self._saved_stems or self.flagged_stems):
            started_lines = {line_number for line_number, _ in self._iter_existing()}
            manifest = merge_manifests(stored, manifest, started_lines, str(self.path))
        manifest = manifest.apply_format()
        manifest.check_adapter_versions(str(self.path))
        if manifest != stored or not self._image_directory.is_dir():
            with atomic_write(self._manifest_path) as temporary_path:
                temporary_path.write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
                self._image_directory.mkdir(exist_ok=True)
        self._manifest = manifest

    def check_new_seeds(self, line_numbers: Iterable[int | None], seeds: list[range]) -> None:
        """Raise `SetupError` if a missing image would repeat another of its line, whose seed is equal modulo 2**32."""
        stops = itertools.chain((seed + 1 for _, seed in self._iter_existing()), (each.stop for each in seeds))
        if max(stops) <= SEED_PERIOD:
            return
        seed_by_residue = {(line_number, seed % SEED_PERIOD): seed for line_number, seed in self._iter_existing()}
        for line_number, seed in itertools.product(line_numbers, itertools.chain(*seeds)):
            other = seed_by_residue.setdefault((line_number, seed % SEED_PERIOD), seed)
            if other != seed and not self.has_image(line_number, seed):
                raise SetupError(f"Seeds {other} and {seed} are equal modulo 2**32, so give one image in {self.path}")

    def remove_exports(self) -> None:
        """Call this before adding images, so that a kill cannot leave a stale export."""
        for filename in _EXPORT_FILENAMES:
            (self.path / filename).unlink(missing_ok=True)

    def has_image(self, line_number: int | None, seed: int) -> bool:
        """Return whether the image was saved or flagged."""
        stem = _format_stem(line_number, seed)
        return stem in self._saved_stems or stem in self.flagged_stems

    def save_images(self, line_number: int | None, images: list[EncodedImage]) -> None:
        for seed, data in images:
            stem = _format_stem(line_number, seed)
            path = self._image_directory / f"{stem}.{self._extension if data else _FLAGGED_EXTENSION}"
            with atomic_write(path, durable=False) as temporary_path:
                temporary_path.write_bytes(data or b"")
            (self._saved_stems if data else self.flagged_stems).add(stem)

    def list_images(self) -> list[str]:
        """Return the relative paths of the images of all runs, sorted by line number and then by seed."""
        return [self._get_relative_path(stem) for stem in self._sort_saved_stems()]

    def select_images(self, line_numbers: Iterable[int | None], seeds: list[range]) -> list[Path]:
        """Return the saved files of these lines and seeds, in that order. An earlier run may have left others."""
        stems = itertools.starmap(_format_stem, itertools.product(line_numbers, itertools.chain(*seeds)))
        return [self.path / self._get_relative_path(stem) for stem in stems if stem in self._saved_stems]

    def group_images_by_size(self) -> list[list[str]]:
        """Return `list_images`, split by the width and height in the manifest."""
        assert self._manifest
        groups: dict[str, list[str]] = {}
        for line_number, stems in itertools.groupby(self._sort_saved_stems(), lambda stem: _parse_stem(stem)[0]):
            settings = self._manifest.get_line_settings(line_number)
            size = f"{settings.get('width')}x{settings.get('height')}"
            groups.setdefault(size, []).extend(map(self._get_relative_path, stems))
        return list(groups.values())

    def _sort_saved_stems(self) -> list[str]:
        return sorted(self._saved_stems, key=lambda stem: tuple(map(int, stem.split("-"))))

    def _get_relative_path(self, stem: str) -> str:
        return f"images/{stem}.{self._extension}"

    def _iter_existing(self) -> Iterator[tuple[int | None, int]]:
        """Yield the line number and the seed of each saved or flagged image."""
        return map(_parse_stem, itertools.chain(self._saved_stems, self.flagged_stems))

    def _read_manifest(self) -> Manifest | None:
        """Return the stored manifest, migrated to the current format."""
        try:
            return Manifest.model_validate_json(self._manifest_path.read_bytes()).migrate()
        except FileNotFoundError:
            has_exports = any((self.path / filename).exists() for filename in _EXPORT_FILENAMES)
            if has_exports or any(self._image_directory.glob("*")):
                raise SetupError(f"{self.path} contains images but no manifest.json; choose another --out") from None
            return None
        except (OSError, ValidationError):
            raise SetupError(f"{self._manifest_path} is not a manifest of format 1 to 3; use another --out") from None

    def _remove_temporary_files(self) -> None:
        """Delete what a killed run left. Beside the manifest, other files may be the user's."""
        own_files = [get_temporary_path(self.path / name) for name in (MANIFEST_FILENAME, *_EXPORT_FILENAMES)]
        for path in [*own_files, *self._image_directory.glob(f".*{TEMPORARY_SUFFIX}")]:
            path.unlink(missing_ok=True)

    def _scan_images(self) -> None:
        """Index the finished images."""
        for entry in os.scandir(self._image_directory) if self._image_directory.is_dir() else ():
            match = _IMAGE_FILENAME.fullmatch(entry.name)
            if match and match["extension"] == _FLAGGED_EXTENSION:
                self.flagged_stems.add(match["stem"])
            elif match and match["extension"] == self._extension and entry.stat().st_size:  # Power loss can empty it.
                self._saved_stems.add(match["stem"])


def _parse_stem(stem: str) -> tuple[int | None, int]:
    line_number, _, seed = stem.rpartition("-")
    return int(line_number) if line_number else None, int(seed)


def _format_stem(line_number: int | None, seed: int) -> str:
    return str(seed) if line_number is None else f"{line_number}-{seed}"
