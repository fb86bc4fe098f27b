"""Atomic file writes and directory locks, both safe against a killed process or a full disk."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sigmaserve_models.utils.errors import SetupError

TEMPORARY_SUFFIX = ".part"
_STAGING_PREFIX = "tmp"


def get_temporary_path(path: Path) -> Path:
    """Return the file that `atomic_write(path)` leaves behind if its process is killed."""
    return path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` on success. With `durable`, fsync it first."""
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror or error}. Completed files are kept") from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. Raise SetupError at once if it is already locked."""
    # The kernel releases a flock when its process dies. `preserve_lock_file` rules out the fallback to a soft lock,
    # whose marker file would outlive a killed process.
    lock = FileLock(directory / ".lock", blocking=False, thread_local=False, preserve_lock_file=True)
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
        except Timeout:
            raise SetupError(f"Another run is writing to {directory}") from None
        except OSError as error:
            raise SetupError(f"Cannot write to {directory}: {error.strerror}") from None
        yield


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, which other processes may use at the same time."""
    parent.mkdir(parents=True, exist_ok=True)
    with _lock_staging(parent, fcntl.LOCK_SH), tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as name:
        yield Path(name)


def remove_stale_staging_directories(parent: Path) -> None:
    """Remove the staging directories of killed processes. While any process is staging, nothing is removed."""
    with contextlib.suppress(OSError), _lock_staging(parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for directory in parent.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def _lock_staging(parent: Path, operation: int) -> Iterator[None]:
    """Lock a file beside `parent`: NFS does not share a lock on a directory between hosts."""
    with parent.with_name(f".{parent.name}.lock").open("a+b") as file:
        fcntl.flock(file, operation)
        yield
