"""Atomic writes and directory locks."""

import errno

import pytest

from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import (
    atomic_write,
    create_staging_directory,
    lock_directory,
    remove_stale_staging_directories,
)


def test_failed_write_keeps_previous_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("complete")

    def write_until_disk_is_full():
        with atomic_write(path) as temporary_path:
            temporary_path.write_text("partial")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SetupError, match=r"Cannot write .*file: No space left"):
        write_until_disk_is_full()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "complete"


def test_lock_is_exclusive_until_released(tmp_path):
    directory = tmp_path / "new/output"
    with lock_directory(directory), pytest.raises(SetupError, match="Another run"), lock_directory(directory):
        pass
    with lock_directory(directory):
        pass
    assert [path.name for path in directory.iterdir()] == [".lock"]


def test_lock_reports_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"Cannot write to .*: Not a directory"), lock_directory(tmp_path / "file/out"):
        pass


def test_staging_directories_are_removed_only_while_none_is_in_use(tmp_path):
    parent = tmp_path / "cache"
    for name in ("tmpstale/entry", "entry"):
        (parent / name).mkdir(parents=True)
    with create_staging_directory(parent) as first, create_staging_directory(parent) as second:
        remove_stale_staging_directories(parent)
        assert first.exists()
        assert second.exists()
    remove_stale_staging_directories(parent)
    assert list(parent.iterdir()) == [parent / "entry"]
