"""A failed model load is retried after a backoff, unless it ended the worker."""

# ruff: noqa: F811  The fixture is imported.

import math

import pytest

from sigmaserve.errors import ModelLoadError
from sigmaserve.protocol import CommandResult
from tests.service.test_model_directory import generate, run_async, start_service, workers  # noqa: F401
from tests.support import fake_workers


@run_async
async def test_transient_failure_is_retried_after_a_doubling_backoff(workers, monkeypatch):
    async with start_service(workers, "a") as service:
        with monkeypatch.context() as patch:
            patch.setattr(fake_workers._FakeProcess, "_run_command", lambda *_: CommandResult(error="MemoryError"))
            for expected_seconds in (10, 20):
                for _ in range(2):  # The second request gets the stored error.
                    with pytest.raises(ModelLoadError, match="MemoryError"):
                        await generate(service, "b")
                entry = service.executor.registry.entries["b"]
                assert entry.retry_seconds == expected_seconds
                entry.retry_at -= expected_seconds
        assert await generate(service, "b") == "b"
        assert (entry.error, entry.retry_seconds) == (None, 0)


@run_async
async def test_load_that_crashed_the_worker_is_not_retried(workers):
    workers.get_path("b").write_text("crash")
    async with start_service(workers, "a") as service:
        with pytest.raises(ModelLoadError, match="exited"):
            await generate(service, "b")
        assert service.executor.registry.entries["b"].retry_at == math.inf
