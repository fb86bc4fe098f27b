"""The files that requests may name. A name is looked up in a listing, and is never used as a path."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from sigmaserve_models.utils.errors import SetupError

LORA_SUFFIXES = (".safetensors",)
CHECKPOINT_SUFFIXES = (".safetensors", ".sft", ".gguf")
_INVALID_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # Controls, and bytes that are not UTF-8.


def resolve_directory(option: str, path: Path | None) -> Path | None:
    """Return `path` as an absolute path. Raise `SetupError` unless it is None or a readable directory."""
    if path is None:
        return None
    try:
        os.scandir(directory := path.expanduser().absolute()).close()
    except (OSError, RuntimeError) as error:  # The latter is an unknown ~user.
        raise SetupError(f"Cannot read {option} {path}: {getattr(error, 'strerror', error)}") from None
    return directory


def list_named_files(root: Path, suffixes: tuple[str, ...], directory_marker: str | None = None) -> dict[str, Path]:
    """Return the files under `root` by name: the relative path, without the suffix unless another file has that name.

    A directory that contains the file `directory_marker` is one entry. Hidden entries and names that are not valid
    text are skipped. Links are followed, except to a directory that contains them.
    """
    entries: dict[str, Path] = {}

    def visit(directory: Path, prefix: str, ancestors: frozenset[str]) -> None:
        try:
            children = sorted(os.scandir(directory), key=lambda child: child.name)
        except OSError:  # It is unreadable, or has just been deleted.
            return
        if prefix and any(child.name == directory_marker for child in children):
            entries[prefix.removesuffix("/")] = directory
            return
        for child in children:
            if child.name.startswith(".") or _INVALID_CHARACTER.search(child.name):
                continue
            name = prefix + child.name
            stem, dot, extension = name.rpartition(".")
            try:  # These calls read the disk only for a link.
                is_directory, is_file = child.is_dir(), child.is_file()
            except OSError:
                continue
            if is_directory and (target := os.path.realpath(child)) not in ancestors:
                visit(directory / child.name, f"{name}/", ancestors | {target})
            elif is_file and dot + extension.lower() in suffixes:
                entries[name if stem in entries else stem] = directory / child.name

    visit(root, "", frozenset({os.path.realpath(root)}))
    return entries


def list_models(model_dir: Path) -> dict[str, Path]:
    """Return the checkpoint files and diffusers directories under `model_dir` by name."""
    return list_named_files(model_dir, CHECKPOINT_SUFFIXES, "model_index.json")


def match_names(name: str, entries: Mapping[str, Path]) -> list[str]:
    """Return the names in `entries` that `name` may mean: none, one, or several if it is ambiguous.

    An exact match wins. Otherwise case, Unicode form, backslashes and the suffix are ignored, and then directories.
    """
    if name in entries:
        return [name]
    expected = _normalize_name(name)
    filenames = ((entry, _normalize_name(entry + path.suffix)) for entry, path in entries.items())
    spellings = {entry: {_normalize_name(entry), filename} for entry, filename in filenames if expected in filename}
    matches = [entry for entry, names in spellings.items() if expected in names]
    return matches or [
        entry for entry, names in spellings.items() if expected in (PurePosixPath(each).name for each in names)
    ]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().replace("\\", "/").casefold()
