"""Names, leases, eviction and failures of run-time models, with the real executor and fake worker processes."""

import asyncio
import contextlib
import random
from dataclasses import replace
from pathlib import Path

import pytest

from sigmaserve.config import Limits, ServerConfig
from sigmaserve.errors import (
    DeadlineExceededError,
    ModelChangedError,
    ModelLoadError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
)
from sigmaserve.executor import multiprocess
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.service import Service
from sigmaserve.tenant import DEFAULT_TENANT
from sigmaserve_models.spec import ModelSpec
from tests.service.test_service import run_async, wait_until
from tests.support.fake_workers import FakeWorkers


@pytest.fixture
def workers(tmp_path, monkeypatch):
    directory = tmp_path / "my models"
    directory.mkdir()
    for name in "abc":
        (directory / f"{name}.safetensors").write_text(name)
    workers = FakeWorkers(directory)
    monkeypatch.setattr(multiprocess.WorkerProcess, "spawn", workers.spawn)
    monkeypatch.setattr(multiprocess, "_MAX_BACKOFF_SECONDS", 0)
    return workers


@contextlib.asynccontextmanager
async def start_service(workers, startup_names="", **options):
    """Also check that the test leaves no lease or reservation behind."""
    models = {name: ModelSpec(str(workers.get_path(name))) for name in startup_names}
    config = ServerConfig(models, plan_dir=Path("/nonexistent"), model_dir=workers.directory)
    async with Service(replace(config, **options)).start() as service:
        await wait_until_ready(service)
        yield service
        await wait_until(lambda: not service.admission.reservations)
        assert not any(entry.leases or entry.waiting_leases for entry in service.executor.registry.entries.values())


async def wait_until_ready(service):
    await wait_until(lambda: len(service.executor.dispatcher.workers) == len(service.executor.devices))


async def generate(service, model, **fields):
    """Return the weights hash, after checking that the worker computed the image with those weights."""
    async with service.submit(GenerateRequest(model=model, **fields)) as handle:
        await handle.get_images()
        weights_hash = handle.get_summary()["weights_hash"]
        assert {sample.pixels[0, 0, 0] for sample in handle._state.samples.values()} == {ord(weights_hash[0])}
        return weights_hash


async def start_request(service, model, **fields):
    """Return the task of a request, once it holds or waits for a lease."""
    entry = await service.catalog.find_entry(model, DEFAULT_TENANT)
    count = len(entry.leases | entry.waiting_leases)
    task = asyncio.create_task(generate(service, model, **fields))
    await wait_until(lambda: len(entry.leases | entry.waiting_leases) > count)
    return task


async def get_states(service):
    return {
        entry.name: service.executor.registry.get_state(entry)
        for entry in await service.catalog.list_entries(DEFAULT_TENANT)
    }


async def run_command(service, command, name):
    await getattr(service.executor.registry, command)(await service.catalog.find_entry(name, DEFAULT_TENANT))


@run_async
async def test_names_come_from_the_directory_and_are_never_paths(workers):
    async with start_service(workers) as service:
        assert await get_states(service) == dict.fromkeys("abc", "unloaded")
        for name in ("0", "old/Sub_Model", "new/Sub_Model", "../outside"):
            workers.get_path(name).parent.mkdir(exist_ok=True)
            workers.get_path(name).write_text(name)
        assert await generate(service, None) == "a"  # A new file does not become the default.
        assert await generate(service, "B.safetensors") == "b"
        assert await generate(service, "old/sub-model") == "old/Sub_Model"
        with pytest.raises(ModelNotFoundError, match="Ambiguous model sub_model"):
            await generate(service, "sub_model")
        for name in ("../outside", str(workers.get_path("c")), ""):
            with pytest.raises(ModelNotFoundError, match="Unknown model"):
                await generate(service, name)

        workers.get_path("b").unlink()
        assert await generate(service, "b") == "b"
        await run_command(service, "unload", "b")
        assert list(await get_states(service)) == ["a", "0", "c", "new/Sub_Model", "old/Sub_Model"]


@run_async
async def test_empty_directory_is_ready_and_has_no_default(workers):
    for name in "abc":
        workers.get_path(name).unlink()
    async with start_service(workers) as service:
        service.check_ready()
        with pytest.raises(ModelNotFoundError, match="no model"):
            await generate(service, None)


@run_async
async def test_directory_models_get_their_settings(workers):
    workers.capacity = 3
    settings = {"a": ModelSpec("", defaults={"num_inference_steps": 3}), "c": ModelSpec("", defaults={"width": 9999})}
    async with start_service(
        workers, model_settings=settings, default_spec=ModelSpec("", quantization="fp8")
    ) as service:
        await asyncio.gather(generate(service, "a"), generate(service, "b"))
        with pytest.raises(ModelLoadError, match="In the defaults of c: width=9999"):
            await generate(service, "c")
        await wait_until(lambda: workers.get_loaded() == ["ab"])
        assert (workers.specs["a"].defaults, workers.specs["b"].quantization) == ({"steps": 3}, "fp8")


@run_async
async def test_least_recently_used_idle_model_is_evicted(workers):
    async with start_service(workers, "a") as service:
        await asyncio.gather(*(generate(service, "b") for _ in range(3)))
        await generate(service, "a")
        await generate(service, "c")
        assert workers.get_loaded() == ["ac"]

        workers.blocked_steps.add("a")
        running = await start_request(service, "a")
        await generate(service, "c")
        await generate(service, "b")
        assert workers.get_loaded() == ["ab"]
        workers.blocked_steps.clear()
        await running
        assert workers.loads == list("abcb")


@run_async
async def test_load_waits_for_a_busy_model_and_later_requests_cannot_starve_it(workers):
    workers.capacity, workers.blocked_steps = 1, {"a"}
    async with start_service(workers, "a") as service:
        first, second = await start_request(service, "a"), await start_request(service, "b")
        await wait_until(lambda: not service.executor.registry.is_available("a"))
        third = await start_request(service, "a")
        assert await get_states(service) == {"a": "loaded", "b": "loading", "c": "unloaded"}
        workers.blocked_steps.clear()
        assert await asyncio.gather(first, second, third) == list("aba")
        assert workers.loads == list("aba")


@run_async
async def test_abandoned_load_evicts_nothing(workers):
    workers.capacity, workers.blocked_steps = 1, {"a"}
    async with start_service(workers, "a") as service:
        first, abandoned = await start_request(service, "a"), await start_request(service, "b")
        await wait_until(lambda: not service.executor.registry.is_available("a"))
        held_back = await start_request(service, "a")
        abandoned.cancel()
        await wait_until(lambda: len(service.executor.dispatcher.requests) == 2)
        workers.blocked_steps.clear()
        await asyncio.gather(first, held_back)
        assert workers.loads == ["a"]


@run_async
async def test_unload_waits_for_accepted_work_but_not_for_a_slow_client(workers):
    workers.blocked_steps = {"a"}
    async with start_service(workers, "a") as service, service.submit(GenerateRequest()) as handle:
        unload = asyncio.create_task(run_command(service, "unload", "a"))
        await generate(service, "b")
        assert not unload.done()
        workers.blocked_steps.clear()
        await unload
        assert workers.get_loaded() == ["b"]
        assert len(await handle.get_images()) == 1
        workers.get_path("a").write_text("replaced")
        assert await generate(service, None) == "replaced"


@run_async
async def test_waiting_requests_have_a_limit_a_deadline_and_a_drain(workers):
    workers.blocked_loads = {"b"}
    async with start_service(workers, "a", limits=Limits(max_queue=4, drain_timeout=0)) as service:
        with pytest.raises(DeadlineExceededError):
            await generate(service, "b", timeout=0.01)
        waiting = await start_request(service, "b", n=6)
        assert service.metrics.registry.get_sample_value("sigmaserve_queue_depth") == 6
        with pytest.raises(OverloadedError, match="max_queue=4"):
            await generate(service, "c")
        await generate(service, "a")
        await service.drain()
        with pytest.raises(UnavailableError, match="shut down"):
            await waiting


@run_async
async def test_failed_model_evicts_nothing_and_is_retried_only_if_changed_or_loaded_explicitly(workers):
    workers.capacity = 1
    workers.get_path("b").write_text("corrupt")
    async with start_service(workers, "a") as service:
        for _ in range(2):
            with pytest.raises(ModelLoadError) as error:
                await generate(service, "b")
            assert str(error.value) == "model=b failed to load. Cannot load b.safetensors: see config.json"
        assert workers.failure_count == 1
        with pytest.raises(ModelLoadError):
            await run_command(service, "load", "b")
        assert (workers.failure_count, workers.get_loaded(), (await get_states(service))["b"]) == (2, ["a"], "failed")
        workers.get_path("b").write_text("repaired")
        assert await generate(service, "b") == "repaired"


@pytest.mark.parametrize(("fault", "attempts", "reason"), [("crash", 2, "exited"), ("hang", 1, "load timeout of 1800")])
@run_async
async def test_load_that_ends_the_worker_fails_only_its_own_requests(workers, fault, attempts, reason):
    workers.blocked_steps = {"a"}
    workers.get_path("b").write_text(fault)
    async with start_service(workers, "a") as service:
        running, failing = await start_request(service, "a"), await start_request(service, "b")
        await wait_until(lambda: workers.loads.count("a") == 2)
        workers.blocked_steps.clear()
        assert await running == "a"
        with pytest.raises(ModelLoadError, match=reason):
            await failing
        assert await generate(service, "c") == "c"
        assert (workers.loads.count("b"), workers.get_loaded()) == (attempts, ["ac"])


@run_async
async def test_load_survives_one_unrelated_crash(workers):
    workers.blocked_loads = {"a"}
    async with start_service(workers) as service:
        waiting = await start_request(service, "a")
        await wait_until(lambda: workers.loads)
        workers.processes[0].crash()
        workers.blocked_loads.clear()
        assert await waiting == "a"


@pytest.mark.parametrize(
    ("contents", "error_class"), [("corrupt", ModelLoadError), ("crash", ModelLoadError), ("new", ModelChangedError)]
)
@run_async
async def test_replaced_worker_restores_the_other_models_if_one_file_has_changed(workers, contents, error_class):
    workers.blocked_steps = {"a", "b"}
    async with start_service(workers, "ab", model_dir=None) as service:
        first, second = await start_request(service, "a"), await start_request(service, "b")
        workers.get_path("a").write_text(contents)
        workers.processes[0].crash()
        workers.blocked_steps.clear()
        with pytest.raises(error_class):
            await first
        assert await second == "b"
        if contents != "new":
            workers.get_path("a").write_text("new")
        assert await generate(service, "a") == "new"


@run_async
async def test_models_that_end_every_replacement_do_not_end_the_server(workers):
    workers.capacity = 3
    async with start_service(workers, "abc", model_dir=None) as service:
        for name in "ab":
            workers.get_path(name).write_text("crash")
        workers.processes[0].crash()
        assert await generate(service, "c") == "c"
        assert await get_states(service) == {"a": "failed", "b": "failed", "c": "loaded"}


@run_async
async def test_workers_hold_the_same_models_and_never_mix_weights(workers):
    workers.devices = ("cpu", "cpu")
    async with start_service(workers) as service:
        await run_command(service, "load", "a")
        assert workers.get_loaded() == ["a", "a"]

        workers.get_path("a").write_text("new")
        workers.processes[0].crash()
        await wait_until(lambda: workers.loads.count("a") == 3 and workers.get_loaded() == ["a", ""])
        assert await generate(service, "a", n=8) == "a"
        await run_command(service, "unload", "a")
        await run_command(service, "load", "a")
        assert await generate(service, "a", n=8) == "new"

        # The models change while a replacement restores them.
        workers.blocked_loads = {"a"}
        workers.processes[0].crash()
        await wait_until(lambda: workers.loads.count("a") == 6)
        await run_command(service, "unload", "a")
        await run_command(service, "load", "b")
        workers.blocked_loads.clear()
        await wait_until_ready(service)
        assert workers.get_loaded() == ["b", "b"]


@pytest.mark.parametrize("worker_count", [1, 2])
@run_async
async def test_random_traffic_unloads_and_crashes_lose_no_request(workers, worker_count):
    workers.devices, generator = ("cpu",) * worker_count, random.Random(0)
    async with start_service(workers) as service:

        async def run_client():
            for _ in range(40):
                name = generator.choice("abc")
                if (command := generator.choice(["load", "unload", *[None] * 8])) is None:
                    assert await generate(service, name, n=generator.randint(1, 3)) == name
                else:
                    await run_command(service, command, name)

        clients = asyncio.gather(*(run_client() for _ in range(6)))
        while not clients.done():
            load_count = len(workers.loads)
            await wait_until(lambda count=load_count: clients.done() or len(workers.loads) > count + 10)
            generator.choice(workers.processes).crash()
        await clients
        assert workers.spawn_count > 2 * worker_count
