import hashlib
import os

import pytest

from sigmaserve_models.utils import file_hashes
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.file_hashes import hash_files

SIZE = 2**20


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_cache_directory", tmp_path / "cache")
    (tmp_path / "weights").write_bytes(b"a" * SIZE)
    return tmp_path / "weights"


def test_unchanged_files_are_read_once(path, monkeypatch):
    expected = hashlib.sha256(b"a" * 2 * SIZE).hexdigest()
    assert hash_files([path, path]) == expected
    monkeypatch.delattr(hashlib, "file_digest")
    assert hash_files([path, path]) == expected


def test_overwrite_with_equal_size_and_mtime_is_detected(path):
    hash_files([path])
    status = path.stat()
    path.write_bytes(b"b" * SIZE)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_files([path]) == hashlib.sha256(b"b" * SIZE).hexdigest()


@pytest.mark.parametrize("content", [b"", b"0123", b"\xff" * 64])
def test_corrupt_entry_is_ignored(path, content):
    expected = hash_files([path])
    (entry,) = (path.parent / "cache").iterdir()
    entry.write_bytes(content)
    assert hash_files([path]) == expected


def test_unusable_cache_directory_is_ignored(path):
    (path.parent / "cache").touch()
    assert hash_files([path]) == hashlib.sha256(b"a" * SIZE).hexdigest()


def test_file_that_changes_during_hashing_is_not_cached(path, monkeypatch):
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: path.write_bytes(b"b" * SIZE))
    with pytest.raises(SetupError, match="changed while"):
        hash_files([path])
    assert not (path.parent / "cache").exists()
