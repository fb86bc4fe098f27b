"""Copies one adapter while hashing it. These functions block, and their errors name the adapter, never its path."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sigmaserve.errors import ApiError, FieldError, UnavailableError
from sigmaserve.service.cancellation import raise_if_cancelled
from sigmaserve_models.utils.file_hashes import FileIdentity, get_file_identity, wait_for_next_tick

_MAX_CONFIG_BYTES = 2**20
_MAX_HEADER_BYTES = 2**24  # Parsing it holds the GIL. Trainers' tag statistics and thumbnails take a few megabytes.
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**20


class AdapterKind(NamedTuple):
    """What differs between LoRAs and ControlNets."""

    label: str
    max_bytes: int  # Of one adapter's weights.
    max_count: int  # In one request.
    weights_filename: str  # In a snapshot. Each further shard has its index as a prefix.
    config_filename: str
    # Takes the name and the path of a listed entry. Returns its safetensors files, and its config file if any.
    find_files: Callable[[str, Path], tuple[list[Path], Path | None]]
    not_found_error: Callable[[str, str], ApiError]
    directory_marker: str | None = None  # A directory that has this file is one adapter.

    @property
    def name(self) -> str:
        """As error codes and options spell it."""
        return self.label.lower()

    @property
    def field(self) -> str:
        """The request field, the route that lists the names, and the subdirectory of the cache."""
        return f"{self.name}s"


class AdapterChangedError(UnavailableError):
    def __init__(self, kind: AdapterKind, name: str) -> None:
        message = f"{kind.label} {name} changed while it was being read. Send the request again."
        super().__init__(f"{kind.name}_changed", message)


class InvalidAdapterError(FieldError):
    def __init__(self, kind: AdapterKind, name: str, predicate: str) -> None:
        super().__init__(kind.field, f"{kind.label} {name} {predicate}.", f"invalid_{kind.name}")


class AdapterVersion(NamedTuple):
    identities: tuple[FileIdentity, ...]
    config: bytes  # Empty if there is no config file.

    @property
    def size(self) -> int:
        return sum(identity.size for identity in self.identities)


class AdapterSource(NamedTuple):
    kind: AdapterKind
    name: str
    paths: tuple[Path, ...]
    version: AdapterVersion


def read_source(kind: AdapterKind, name: str, path: Path) -> AdapterSource:
    """Raise `AdapterChangedError` if a file no longer exists, and `InvalidAdapterError` if one is too large."""
    create_error = partial(InvalidAdapterError, kind, name)
    try:
        paths, config_path = kind.find_files(name, path)
        if not all(map(Path.is_file, filter(None, [*paths, config_path]))):
            raise FileNotFoundError
        identities, config = tuple(map(get_file_identity, paths)), b""
        if config_path:
            with config_path.open("rb") as file:
                config = file.read(_MAX_CONFIG_BYTES + 1)
            if not 0 < len(config) <= _MAX_CONFIG_BYTES:
                raise create_error(f"has 0 or over {_MAX_CONFIG_BYTES:,} bytes in its {kind.config_filename}")
    except OSError as error:
        raise _convert_read_error(kind, name, error) from None
    version = AdapterVersion(identities, config)
    if version.size > kind.max_bytes:
        raise create_error(f"has {version.size:,} bytes, which exceeds the limit of {kind.max_bytes:,}")
    return AdapterSource(kind, name, tuple(paths), version)


def copy_adapter(source: AdapterSource, directory: Path) -> str:
    """Copy `source` into the new `directory`, and return the SHA-256 of its files. An `OSError` concerns the copy."""
    kind, _, paths, (identities, config) = source
    digest = hashlib.sha256()
    directory.mkdir()
    for index, (path, identity) in enumerate(zip(paths, identities, strict=True)):
        with (directory / f"{index or ''}{kind.weights_filename}").open("xb") as file:
            for chunk in _read_chunks(source, path, identity):
                digest.update(chunk)
                file.write(chunk)
    if config:
        digest.update(config)
        (directory / kind.config_filename).write_bytes(config)
    return digest.hexdigest()


def _read_chunks(source: AdapterSource, path: Path, identity: FileIdentity) -> Iterator[bytes]:
    """Yield the file's bytes. Then raise `AdapterChangedError` unless all belong to the version `identity`."""
    try:
        with path.open("rb") as file:
            wait_for_next_tick(identity.ctime_ns)
            _check_unchanged(source, file, identity)
            _check_header(source, file, identity.size)
            file.seek(0)
            for _ in range(0, identity.size, _CHUNK_BYTES):
                raise_if_cancelled()
                yield file.read(_CHUNK_BYTES)
            _check_unchanged(source, file, identity)
    except OSError as error:
        raise _convert_read_error(source.kind, source.name, error) from None


def _convert_read_error(kind: AdapterKind, name: str, error: OSError) -> ApiError:
    if isinstance(error, FileNotFoundError):
        return AdapterChangedError(kind, name)
    return InvalidAdapterError(kind, name, f"cannot be read: {error.strerror}")


def _check_unchanged(source: AdapterSource, file: BinaryIO, identity: FileIdentity) -> None:
    status = os.fstat(file.fileno())
    # Deleting or replacing an open file updates its ctime, but not its contents.
    ctime_ns = status.st_ctime_ns if status.st_nlink else identity.ctime_ns
    if (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, ctime_ns) != identity:
        raise AdapterChangedError(source.kind, source.name)


def _check_header(source: AdapterSource, file: BinaryIO, file_size: int) -> None:
    """Reject an incomplete file before it is copied. `safetensors` maps the file, so truncation would crash it."""
    create_error = partial(InvalidAdapterError, source.kind, source.name)
    prefix = file.read(_LENGTH_BYTES + 1)
    if prefix[_LENGTH_BYTES:] not in (b"{", b""):
        raise create_error("is not a safetensors file. It may be a pickle, a web page or a Git LFS pointer")
    header_size = int.from_bytes(prefix[:_LENGTH_BYTES], "little")
    if file_size <= _LENGTH_BYTES + header_size and (header_size <= _MAX_HEADER_BYTES or file_size <= _LENGTH_BYTES):
        raise create_error(f"is incomplete: it has {file_size:,} bytes, and no tensor data")
    if header_size > _MAX_HEADER_BYTES:
        raise create_error(f"has a header of {header_size:,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    try:
        header = json.loads(b"{" + file.read(max(header_size - 1, 0)))
        ends = [int(entry["data_offsets"][1]) for key, entry in header.items() if key != "__metadata__"]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise create_error("has a corrupt safetensors header") from None
    if file_size < (expected_size := _LENGTH_BYTES + header_size + max(ends, default=0)):
        raise create_error(f"is incomplete: it has {file_size:,} of {expected_size:,} bytes")
