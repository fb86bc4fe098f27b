"""Private copies of adapters, so that a request is unaffected when its file is replaced, overwritten or deleted."""

import asyncio
import contextlib
import logging
import shutil
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from sigmaserve.errors import OverloadedError, RequestFailedError, UnavailableError
from sigmaserve.service.adapters.files import AdapterKind, AdapterSource, AdapterVersion, copy_adapter
from sigmaserve.service.cancellation import call_cancellable
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import TEMPORARY_SUFFIX, lock_directory

logger = logging.getLogger(__name__)

_COPY_THREADS = 16  # Enough that a small file rarely waits for large ones.


@dataclass
class _Entry:
    copy: asyncio.Task[Path]
    pin_count: int = 0

    @property
    def path(self) -> Path | None:
        """None until the copy has succeeded."""
        return self.copy.result() if self.copy.done() and not (self.copy.cancelled() or self.copy.exception()) else None


class SnapshotCache:
    """An LRU cache of directories named by their SHA-256, keyed by their source's version. Use it on one event loop."""

    def __init__(self, kind: AdapterKind, parent: Path) -> None:
        self._kind = kind
        # Beyond either limit, the least recently used snapshots that no request has pinned are deleted.
        self.max_cached_bytes, self.max_cached_files = kind.max_bytes, 512
        self.max_pinned_bytes = kind.max_count * kind.max_bytes  # Any one request fits.
        self._directory = parent.absolute() / uuid.uuid4().hex
        self._entries: OrderedDict[AdapterVersion, _Entry] = OrderedDict()
        self._thread_pool = ThreadPoolExecutor(_COPY_THREADS, f"sigmaserve-{kind.name}-copy")
        self._closed = threading.Event()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Own a directory for the duration of the block. First delete those of killed processes, which are unlocked."""
        parent = self._directory.parent
        with contextlib.ExitStack() as stack:
            try:
                parent.mkdir(parents=True, exist_ok=True)
                # Without this lock, another process could delete the new directory before it is locked.
                with FileLock(parent / ".lock"):
                    for directory in parent.glob("[0-9a-f]" * 32 + "/"):  # The operator may keep other files here.
                        with contextlib.suppress(SetupError), lock_directory(directory):
                            shutil.rmtree(directory, ignore_errors=True)
                    self._create_directory()
                    stack.callback(shutil.rmtree, self._directory, ignore_errors=True)
                    stack.enter_context(lock_directory(self._directory))
            except OSError as error:
                message = f"Cannot copy {self._kind.label}s to {parent}: {error.strerror}; set another --cache-dir"
                raise SetupError(message) from None
            stack.callback(self._thread_pool.shutdown)
            stack.callback(self._closed.set)
            yield

    async def pin(self, source: AdapterSource, resources: contextlib.ExitStack) -> Path:
        """Return the snapshot of `source`, which exists until `resources` is closed. Concurrent calls share a copy."""
        entry = self._entries.get(source.version)
        # A user may delete the cache directory while the server runs.
        if entry is None or (entry.copy.done() and not (entry.path and entry.path.exists())):
            self._check_capacity(source)
            copy = asyncio.create_task(self._copy(source))
            copy.add_done_callback(partial(self._finish_copy, source.version))
            entry = self._entries.setdefault(source.version, _Entry(copy))
            entry.copy = copy
        self._entries.move_to_end(source.version)
        entry.pin_count += 1
        resources.callback(self._unpin, entry)
        return await asyncio.shield(entry.copy)

    def _check_capacity(self, source: AdapterSource) -> None:
        """A copy counts until it ends, even if its requests were cancelled."""
        versions = [version for version, entry in self._entries.items() if entry.pin_count or not entry.copy.done()]
        byte_count = sum(version.size for version in versions)
        if byte_count + source.version.size > self.max_pinned_bytes:
            reason = f"open requests use {byte_count:,} of {self.max_pinned_bytes:,} bytes for theirs"
            message = f"{self._kind.label} {source.name} cannot be read now: {reason}."
            raise OverloadedError(f"{self._kind.field}_full", message)

    def _unpin(self, entry: _Entry) -> None:
        entry.pin_count -= 1
        self._evict()

    def _finish_copy(self, version: AdapterVersion, copy: asyncio.Task[Path]) -> None:
        if (copy.cancelled() or copy.exception()) and (entry := self._entries.get(version)) and entry.copy is copy:
            del self._entries[version]
        self._evict()

    def _create_directory(self) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def _copy(self, source: AdapterSource) -> Path:
        temporary_path = self._create_temporary_path()

        def copy() -> str:
            self._create_directory()
            return call_cancellable(partial(copy_adapter, source, temporary_path), self._closed.is_set)

        try:
            sha256 = await asyncio.get_running_loop().run_in_executor(self._thread_pool, copy)
            path = self._directory / sha256
            if not path.exists():
                temporary_path.rename(path)
        except OSError as error:
            subject = f"{self._kind.label} {source.name}"
            logger.error("Cannot copy %s to %s: %s", subject, self._directory, error.strerror)
            message = f"{subject} cannot be copied to the server's cache: {error.strerror}."
            error_class = UnavailableError if self._evict(max_files=0) else RequestFailedError
            raise error_class(f"{self._kind.name}_cache_failed", message) from None
        finally:
            self._delete(temporary_path)
        return path

    def _evict(self, max_files: int | None = None) -> bool:
        """Delete unpinned snapshots until the cache is within its limits. Return whether any was deleted."""
        max_files = self.max_cached_files if max_files is None else max_files
        byte_count = sum(version.size for version, entry in self._entries.items() if entry.path)
        paths: set[Path | None] = set()
        for version, entry in list(self._entries.items()):
            if byte_count <= self.max_cached_bytes and len(self._entries) <= max_files:
                break
            if entry.path and not entry.pin_count:
                byte_count -= version.size
                paths.add(self._entries.pop(version).path)
        if paths:  # Equal files share one snapshot.
            paths -= {entry.path for entry in self._entries.values()}
        for path in filter(None, paths):
            with contextlib.suppress(OSError):  # The rename frees the name at once, for a later copy of equal bytes.
                self._delete(path.rename(self._create_temporary_path()))
        return any(paths)

    def _create_temporary_path(self) -> Path:
        return self._directory / f"{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"

    def _delete(self, path: Path) -> None:
        """Freeing a large file's blocks is slow, so a thread does it."""
        if not self._closed.is_set():
            self._thread_pool.submit(shutil.rmtree, path, ignore_errors=True)
