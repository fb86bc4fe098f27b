"""Looking up a request's LoRAs, and the snapshots that isolate it from later changes to their files."""

import asyncio
import contextlib
import errno
import hashlib
import os
import shutil
import threading
import unicodedata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from sigmaserve.config import ComputeConfig
from sigmaserve.errors import ApiError, FieldError, LoraNotFoundError, OverloadedError
from sigmaserve.service.adapters import files, snapshots
from sigmaserve.service.adapters.loras import LORA, LoraStore
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.loader.lora.peft_config import read_configs
from sigmaserve_models.utils.errors import SetupError
from testing.server import wait_until

NAMES = ("ink", "styles/Café", "a/twin", "b/twin")


def serialize_lora(value):
    return safetensors.numpy.save({"layer.lora_A.weight": np.full((4, 4), value, np.float32)})


class Harness:
    """A store with its own event loop. `acquire` keeps a request's snapshots pinned until `release`."""

    def __init__(self, root, runner):
        self.root, self.run = root, runner.run
        self.store = LoraStore(ComputeConfig(cache_dir=root / "cache", lora_dir=root / "loras"))
        self._resources = contextlib.ExitStack()

    def get_path(self, name):
        return self.root / "loras" / f"{name}.safetensors"

    def write(self, name, data):
        self.get_path(name).parent.mkdir(parents=True, exist_ok=True)
        self.get_path(name).write_bytes(data)

    async def acquire_async(self, *names, **fields):
        request = parse_fields(({"loras": [{"name": name} for name in names]} | fields).items())
        return await self.store.acquire(SimpleNamespace(resources=self._resources, tenant=DEFAULT_TENANT), request)

    def acquire(self, *names, **fields):
        return self.run(self.acquire_async(*names, **fields))

    def release(self):
        self._resources.close()

    def list_snapshots(self):
        return list(self.root.glob(f"cache/loras/*/{'?' * 64}/*.safetensors"))


@pytest.fixture
def harness(tmp_path):
    with asyncio.Runner() as runner:
        harness = Harness(tmp_path, runner)
        for index, name in enumerate(NAMES):
            harness.write(unicodedata.normalize("NFD", name), serialize_lora(index))  # As macOS names a file.
        with harness.store.open():
            yield harness


def test_field_and_tags_become_one_list_of_listed_names(harness):
    request = harness.acquire("INK.safetensors", prompt="a <lora:CAFÉ:0.5> fox <lora:ink> <lora:b\\twin:-1>")
    assert request.prompt == "a fox"
    expected = [("ink", 1), (unicodedata.normalize("NFD", "styles/Café"), 0.5), ("b/twin", -1)]
    assert [(lora.name, lora.scale) for lora in request.loras] == expected
    for lora in request.loras:
        data = harness.get_path(lora.name).read_bytes()
        assert (Path(lora.path).read_bytes(), lora.sha256) == (data, hashlib.sha256(data).hexdigest())
    assert harness.acquire("ink", prompt="<lora:other>", prompt_syntax="literal").prompt == "<lora:other>"


@pytest.mark.parametrize(
    ("names", "prompt", "error_class", "message"),
    [
        (["inkk"], "", LoraNotFoundError, r"Unknown LoRA inkk\. Did you mean ink\?"),
        ([], "<lora:other>", LoraNotFoundError, "prompt_syntax=literal"),
        (["../loras/ink"], "", LoraNotFoundError, "Unknown LoRA"),
        (["twin"], "", FieldError, "matches 2 files. Use one of: a/twin, b/twin"),
        (["ink", "INK"], "", FieldError, "ink is set twice"),
        (["ink"], "<lora:ink:0.5>", FieldError, "set twice, with the scales 1 and 0.5"),
        ([], "<lora:ink>" * 9, FieldError, "9 LoRAs, which exceeds the limit of 8"),
    ],
)
def test_invalid_selection_is_rejected(harness, names, prompt, error_class, message):
    with pytest.raises(error_class, match=message):
        harness.acquire(*names, prompt=prompt)
    assert not harness.list_snapshots()


def test_absolute_path_is_not_a_name_and_limit_counts_both_sources(harness):
    with pytest.raises(LoraNotFoundError):
        harness.acquire(str(harness.get_path("ink")))
    for index in range(8):
        harness.write(str(index), serialize_lora(index))
    with pytest.raises(FieldError, match="9 LoRAs"):
        harness.acquire(*map(str, range(8)), prompt="<lora:ink>")


@pytest.mark.parametrize("change", ["overwrite", "replace", "delete"])
def test_snapshot_is_unaffected_by_later_change(harness, change):
    path, (first,) = harness.get_path("ink"), harness.acquire("ink").loras
    status = path.stat()
    if change != "overwrite":
        path.unlink()
    if change == "delete":
        with pytest.raises(LoraNotFoundError):
            harness.acquire("ink")
    else:
        path.write_bytes(serialize_lora(9))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As `cp -p` does.
        assert Path(harness.acquire("ink").loras[0].path).read_bytes() == serialize_lora(9)
    assert Path(first.path).read_bytes() == serialize_lora(0)


def test_peft_config_is_part_of_snapshot_and_hash(harness):
    harness.write("peft/adapter_model", serialize_lora(0))
    loras = {}
    for alpha in (2, 4):
        (harness.root / "loras/peft/adapter_config.json").write_text(config := f'{{"lora_alpha": {alpha}}}')
        (loras[alpha],) = harness.acquire("peft/adapter_model").loras
        assert loras[alpha].sha256 == hashlib.sha256(serialize_lora(0) + config.encode()).hexdigest()
    assert [read_configs(Path(lora.path), {})[""].alpha for lora in loras.values()] == [2, 4]
    assert read_configs(Path(harness.acquire("ink").loras[0].path), {}) == {}


@pytest.mark.parametrize(("change", "expected_value"), [("overwrite", 9), ("delete", 0)])
def test_change_during_copy_gives_one_whole_version(harness, monkeypatch, change, expected_value):
    path = harness.get_path("ink")
    changes = iter([path.unlink if change == "delete" else lambda: path.write_bytes(serialize_lora(9))])
    monkeypatch.setattr(files, "raise_if_cancelled", lambda: next(changes, lambda: None)())
    assert Path(harness.acquire("ink").loras[0].path).read_bytes() == serialize_lora(expected_value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is incomplete: it has 0 bytes"),
        (serialize_lora(0)[:20], "is incomplete: it has 20 bytes"),
        (serialize_lora(0)[:-1], r"is incomplete: it has \d+ of \d+ bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not a safetensors file"),
        (bytes(200), "is not a safetensors file"),
        (b'\x07\0\0\0\0\0\0\0{"a":1}data', "has a corrupt safetensors header"),
        (b"\xff" * 8 + b"{}", "has a header of .* bytes; the limit is"),
    ],
)
def test_broken_file_is_rejected_until_it_is_complete(harness, data, message):
    harness.write("new", data)
    with pytest.raises(FieldError, match=f"^LoRA new {message}") as error:
        harness.acquire("new")
    assert (error.value.code, error.value.param) == ("invalid_lora", "loras")
    harness.write("new", serialize_lora(0))
    assert harness.acquire("new").loras


def test_oversized_file_is_rejected(harness):
    os.truncate(harness.get_path("a/twin"), LORA.max_bytes + 1)
    with pytest.raises(FieldError, match="4,294,967,297 bytes, which exceeds the limit of 4,294,967,296"):
        harness.acquire("a/twin")


@pytest.mark.parametrize(
    ("limit", "value"), [("max_cached_files", 2), ("max_cached_bytes", 2 * len(serialize_lora(0)))]
)
def test_least_recently_used_unpinned_snapshot_is_evicted(harness, monkeypatch, limit, value):
    monkeypatch.setattr(harness.store.snapshots, limit, value)
    paths = {lora.name: Path(lora.path) for lora in harness.acquire("ink", "a/twin").loras}
    harness.acquire("ink")
    paths["b/twin"] = Path(harness.acquire("b/twin").loras[0].path)
    assert set(harness.list_snapshots()) == set(paths.values())
    monkeypatch.setattr(harness.store.snapshots, limit, 10**9)
    harness.release()
    monkeypatch.setattr(harness.store.snapshots, limit, value)
    harness.acquire("b/twin")
    harness.release()
    assert set(harness.list_snapshots()) == {paths["ink"], paths["b/twin"]}
    wait_until(lambda: not list(harness.root.glob("cache/loras/*/*.part")))


def test_pinned_bytes_are_bounded(harness, monkeypatch):
    monkeypatch.setattr(harness.store.snapshots, "max_pinned_bytes", len(serialize_lora(0)))
    harness.acquire("ink")
    harness.acquire("ink")
    with pytest.raises(OverloadedError, match="LoRA a/twin cannot be read now"):
        harness.acquire("a/twin")
    harness.release()
    assert harness.acquire("a/twin").loras


def test_equal_files_share_snapshot_until_both_are_evicted(harness, monkeypatch):
    harness.write("copy", serialize_lora(0))
    harness.acquire("ink")
    harness.release()
    monkeypatch.setattr(harness.store.snapshots, "max_cached_files", 0)
    (lora,) = harness.acquire("copy").loras
    assert harness.list_snapshots() == [Path(lora.path)]
    harness.release()
    assert not harness.list_snapshots()


def test_blocked_copy_is_shared_and_delays_no_other_lora(harness, monkeypatch):
    unblocked, copied_names = threading.Event(), []

    def copy_adapter(source, directory):
        copied_names.append(source.name)
        assert source.name != "ink" or unblocked.wait(120)
        return files.copy_adapter(source, directory)

    async def run():
        cancelled, *waiting = (asyncio.create_task(harness.acquire_async("ink")) for _ in range(20))
        await asyncio.to_thread(wait_until, lambda: copied_names)
        await harness.acquire_async("a/twin")
        cancelled.cancel()
        assert not any(task.done() for task in waiting)
        unblocked.set()
        await asyncio.gather(*waiting, harness.acquire_async("ink"))

    monkeypatch.setattr(snapshots, "copy_adapter", copy_adapter)
    harness.run(run())
    assert copied_names == ["ink", "a/twin"]


def test_full_disk_is_retryable_only_if_eviction_freed_space(harness):
    harness.acquire("ink")
    harness.release()
    with mock.patch.object(snapshots, "copy_adapter", side_effect=OSError(errno.ENOSPC, "No space", str(harness.root))):
        for expected_retry_after in (2, None):
            with pytest.raises(ApiError, match=r"cache: No space\.$") as error:
                harness.acquire("a/twin")
            assert error.value.retry_after == expected_retry_after


def test_deleted_cache_directory_is_created_again(harness):
    harness.acquire("ink")
    shutil.rmtree(harness.root / "cache")
    assert Path(harness.acquire("ink").loras[0].path).read_bytes() == serialize_lora(0)


def test_start_deletes_only_directories_of_dead_processes(harness):
    (lora,) = harness.acquire("ink").loras
    shutil.copytree(Path(lora.path).parents[1], harness.root / "cache/loras" / ("0" * 32))
    (operator_directory := harness.root / "cache/loras/styles").mkdir()
    with LoraStore(ComputeConfig(cache_dir=harness.root / "cache", lora_dir=harness.root)).open():
        assert harness.list_snapshots() == [Path(lora.path)]
    assert set(harness.root.glob("cache/loras/*/")) == {Path(lora.path).parents[1], operator_directory}


def test_unusable_cache_directory_fails_at_start(tmp_path):
    (tmp_path / "file").touch()
    store = LoraStore(ComputeConfig(cache_dir=tmp_path / "file", lora_dir=tmp_path))
    with pytest.raises(SetupError, match="set another --cache-dir"), store.open():
        pass
