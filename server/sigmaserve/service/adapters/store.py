"""Resolves the names in a request to snapshots of the files in one directory."""

import asyncio
import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from pathlib import Path
from typing import cast

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.adapters.files import AdapterChangedError, AdapterKind, AdapterSource, read_source
from sigmaserve.service.adapters.snapshots import SnapshotCache
from sigmaserve.service.inputs.lora_syntax import LITERAL_HINT
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.request_handle import RequestHandle
from sigmaserve.tenant import NameKind, Tenant
from sigmaserve_models.utils.named_files import LORA_SUFFIXES, list_named_files, match_names

_LOOKUP_THREADS = 8
_MAX_LISTED_MATCHES = 8

Selection = tuple[str, str]  # A name, and the request field that has it.


class AdapterStore(ABC):
    """Finds and pins one kind of adapter. It has its own threads, so a slow directory delays no other request."""

    def __init__(self, kind: AdapterKind, root: Path | None, cache_dir: Path) -> None:
        self._kind, self._root = kind, root
        self.snapshots = SnapshotCache(kind, cache_dir / kind.field)
        self._thread_pool = ThreadPoolExecutor(_LOOKUP_THREADS, f"sigmaserve-{kind.name}-lookup")
        self._listing: dict[str, Path] = {}
        self._listed_at = 0.0
        self._listing_lock = threading.Lock()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Delete all snapshots when the block exits. Raise `SetupError` if the cache directory is not writable."""
        with self.snapshots.open() if self._root else contextlib.nullcontext():
            yield

    async def list_sizes(self, tenant: Tenant) -> dict[str, int]:
        """Return the size in bytes of the weights of each of the tenant's adapters, by name."""
        return await asyncio.get_running_loop().run_in_executor(self._thread_pool, self._list_sizes, tenant)

    async def acquire(self, handle: RequestHandle, request: GenerateRequest) -> GenerateRequest:
        """An `Acquirer`: return `request` with each adapter of this kind replaced by a pinned one."""
        try:
            return await self._pin_request(request, handle)
        except AdapterChangedError:  # The new version is usually complete by now.
            return await self._pin_request(request, handle)

    @abstractmethod
    async def _pin_request(self, request: GenerateRequest, handle: RequestHandle) -> GenerateRequest: ...

    async def _find_sources(self, selections: Sequence[Selection], tenant: Tenant) -> list[AdapterSource]:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread_pool, self._read_sources, selections, tenant
        )

    async def _pin_sources(self, sources: Iterable[AdapterSource], resources: contextlib.ExitStack) -> list[Path]:
        """Return the snapshot directories, which are named by their SHA-256."""
        return await asyncio.gather(*(self.snapshots.pin(source, resources) for source in sources))

    def _read_sources(self, selections: Sequence[Selection], tenant: Tenant) -> list[AdapterSource]:
        # Listing a thousand files takes longer than a small model's step, so an exact name uses the last listing.
        listing = self._listing
        if all(name in listing and self._is_allowed(name, tenant) for name, _ in selections):
            with contextlib.suppress(AdapterChangedError):
                return [read_source(self._kind, name, listing[name]) for name, _ in selections]
        listing = self._list_allowed_files(tenant)
        names = [self._match_name(name, field, listing) for name, field in selections]
        return [read_source(self._kind, name, listing[name]) for name in names]

    def _match_name(self, requested_name: str, field: str, listing: dict[str, Path]) -> str:
        kind, name = self._kind, sanitize_text(requested_name)
        matches = match_names(requested_name, listing)
        if len(matches) > 1:
            choices = ", ".join(matches[:_MAX_LISTED_MATCHES]) + ", …" * (len(matches) > _MAX_LISTED_MATCHES)
            raise FieldError(field, f"{kind.label} {name} matches {len(matches)} files. Use one of: {choices}.")
        if matches:
            return matches[0]
        option = f"--{kind.name}-dir"
        hint = "".join(f"Did you mean {match}? " for match in get_close_matches(name, listing, n=1, cutoff=0.7))
        hint += f"GET /{kind.field} lists the files in {option}" if self._root else f"Start the server with {option}"
        hint += f", or {LITERAL_HINT}." if field == "prompt" else "."
        raise kind.not_found_error(f"Unknown {kind.label} {name}. {hint}", field)

    def _is_allowed(self, name: str, tenant: Tenant) -> bool:
        return tenant.allows_name(cast(NameKind, self._kind.field), name)

    def _list_allowed_files(self, tenant: Tenant) -> dict[str, Path]:
        """Names are matched and suggested among these alone, so any other is indistinguishable from an unknown one."""
        return {name: path for name, path in self._list_files().items() if self._is_allowed(name, tenant)}

    def _list_files(self) -> dict[str, Path]:
        """Return a listing that began after this call did. Concurrent calls share one."""
        called_at = time.monotonic()
        with self._listing_lock:
            if self._root and self._listed_at <= called_at:
                self._listed_at = time.monotonic()
                self._listing = list_named_files(self._root, LORA_SUFFIXES, self._kind.directory_marker)
            return self._listing

    def _list_sizes(self, tenant: Tenant) -> dict[str, int]:
        sizes = {}
        for name, path in self._list_allowed_files(tenant).items():
            with contextlib.suppress(OSError, FieldError):  # It has just been deleted, or has no usable weights.
                sizes[name] = sum(file.stat().st_size for file in self._kind.find_files(name, path)[0])
        return sizes
