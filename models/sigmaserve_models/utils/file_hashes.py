"""SHA-256 hashes of files, cached by file identity so that unchanged weights are hashed once."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sigmaserve_models.utils.errors import SetupError

_MIN_CACHED_BYTES = 2**20
# Two writes within one tick of the file system's clock have equal timestamps. FAT's tick is two seconds.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0

_cache_directory: Path | None = None


class FileIdentity(NamedTuple):
    """Changes whenever a file's contents do. A program can restore `mtime_ns`, but not `ctime_ns`."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_identity(path: Path) -> FileIdentity:
    status = path.stat()
    return FileIdentity(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def set_hash_cache_directory(cache_dir: Path) -> None:
    """Cache hashes under `cache_dir`, for the whole process. Until this is called, every call reads its files."""
    global _cache_directory
    _cache_directory = cache_dir / "hashes"


def hash_files(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' concatenated bytes. An unusable cache directory only costs time."""
    paths = list(paths)
    identities = [get_file_identity(path) for path in paths]
    if _cache_directory is None or sum(identity.size for identity in identities) < _MIN_CACHED_BYTES:
        return _compute_hash(paths)
    entry = _cache_directory / hashlib.sha256(repr(identities).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch(r"[0-9a-f]{64}", cached := entry.read_text()):  # An interrupted write is shorter.
            return cached

    wait_for_next_tick(max(identity.ctime_ns for identity in identities))
    digest = _compute_hash(paths)
    for path, identity in zip(paths, identities, strict=True):
        if get_file_identity(path) != identity:
            raise SetupError(f"{path} changed while it was loading; start again once it is complete")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def wait_for_next_tick(ctime_ns: int) -> None:
    """Return once any further write to a file would give it a later ctime than `ctime_ns`."""
    tick_seconds = _FINE_TICK_SECONDS if ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    time.sleep(min(max(ctime_ns / 1e9 + tick_seconds - time.time(), 0), tick_seconds))


def _compute_hash(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
