"""The prediction routes and the runner in this process, with a worker whose images the test finishes."""

import asyncio
import contextlib
import functools
import logging
import os
import sqlite3
import threading
from base64 import b64encode
from dataclasses import replace

import httpx
import pytest

from sigmaserve.api.app import create_app
from sigmaserve.api.routes.predictions_schemas import parse_wait_seconds
from sigmaserve.config import ComputeConfig, JobConfig, Limits, ServerConfig
from sigmaserve.errors import JobStoreError
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.jobs.job import MAX_CRASH_COUNT
from sigmaserve.jobs.store import JobStore
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.service import Service
from sigmaserve_models.spec import ModelSpec
from testing.images import image_to_base64, make_right_half_mask
from testing.server import get_error
from tests.jobs.test_store import claim_jobs, open_store
from tests.service.test_condition_images import MODELS, SQUARE, TALL, WIDE
from tests.service.test_lora_store import serialize_lora
from tests.service.test_service import ManualExecutor

MODEL = MODELS["all"]
PATH = "/v1/predictions"


class Replica(ManualExecutor):
    """An executor, with a client of the application that it serves."""

    async def run(self, prepare_models):
        self.worker = WorkerState(lambda message: None, {"model": self.model})
        self.dispatcher.workers.append(self.worker)
        self._mark_loaded(("cpu",), {"model": self.model})
        await asyncio.Event().wait()

    async def create_job(self, key="", **fields):
        response = await self.client.post(PATH, json={"input": fields}, headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == 201, response.text
        return response.json()

    async def wait_for_requests(self, count):
        await wait_until(lambda: len(self.dispatcher.requests) == count)
        return [state.request for state in self.dispatcher.requests.values()]

    async def finish_job(self, job):
        """Finish all images until `job` has ended, and return it."""
        async with asyncio.timeout(60):
            while not (job := (await self.client.get(f"{PATH}/{job['id']}")).json())["completed_at"]:
                self.finish_assigned_images()
        return job


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def run_async(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def start_replica(tmp_path, monkeypatch):
    """Replicas use the default store, in `tmp_path`."""
    monkeypatch.setattr("sigmaserve.config.user_data_path", lambda name: tmp_path)
    monkeypatch.setattr("sigmaserve.jobs.runner._POLL_SECONDS", 0.02)
    monkeypatch.setattr("sigmaserve.jobs.execution._RETRY_SECONDS", 0.02)
    for name in ("loras/ink", "controlnets/canny"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.safetensors").write_bytes(serialize_lora(0))
    compute = ComputeConfig(lora_dir=tmp_path / "loras", controlnet_dir=tmp_path / "controlnets")

    @contextlib.asynccontextmanager
    async def start(model=MODEL, **options):
        service = Service(ServerConfig({"model": ModelSpec("model")}, compute=compute, **options), Replica)
        replica, app = service.executor, create_app(service)
        replica.model, replica.service = model, service
        replica.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        async with service.start():
            task = asyncio.create_task(app.state.jobs.run())
            try:
                yield replica
            finally:
                task.cancel()
                await asyncio.wait([task])

    return start


@run_async
async def test_restart_keeps_the_seed_defaults_and_files(start_replica):
    image, first, second = (b64encode(data).decode() for data in (SQUARE, WIDE, TALL))
    mask = image_to_base64(make_right_half_mask(32, 32))
    controlnets = [{"name": "canny", "image": second, "scale": 0.5}, {"name": "canny", "image": first}]
    requests = [
        {"prompt": "(a:1.2) <lora:ink:0.5>", "image": image, "mask": mask},
        {"reference_images": [first, second], "controlnets": controlnets, "sampler": "euler a"},
        {},  # It selects a plan.
        {"sigmas": [9, 2, 0.5], "format": "jpeg", "blend_seed": 1},
    ]
    async with start_replica() as replica:
        jobs = [await replica.create_job(**fields) for fields in requests]
    other_defaults = replace(MODEL, info=replace(MODEL.info, defaults={"steps": 9, "guidance": 5}), precision="bf16")
    async with start_replica(other_defaults) as replica:
        running = await replica.wait_for_requests(len(jobs))
        for job in jobs:
            (request,) = (each for each in running if each.seed == job["input"]["seed"])
            assert (len(request.table.steps), request.conditionings[0].guidance) == (job["evaluations"], 2)
        assert [(await replica.finish_job(job))["error"] for job in jobs] == [None] * len(jobs)


@pytest.mark.parametrize("changed", ["weights_hash", "lora_hashes", "clip_skip"])
@run_async
async def test_changed_model_fails_the_job(start_replica, tmp_path, changed):
    async with start_replica() as replica:
        job = await replica.create_job(loras=[{"name": "ink"}])
    if changed == "lora_hashes":
        (tmp_path / "loras/ink.safetensors").write_bytes(serialize_lora(1))
    changes = {"weights_hash": {"weights_hash": "other"}, "clip_skip": {"defaults": {"clip_skip": 2}}}
    async with start_replica(replace(MODEL, info=replace(MODEL.info, **changes.get(changed, {})))) as replica:
        job = await replica.finish_job(job)
    assert (job["status"], job["error_code"], job["output"]) == ("failed", "model_changed", None)
    assert changed in job["error"]


@run_async
async def test_job_waits_for_a_full_queue(start_replica, monkeypatch):
    async with start_replica(limits=Limits(max_queue=0)) as replica:
        async with replica.service.submit(parse_fields([("n", 8)])):
            submit, calls = replica.submit, []
            monkeypatch.setattr(replica, "submit", lambda *arguments: calls.append(1) or submit(*arguments))
            job = await replica.create_job()
            await wait_until(lambda: len(calls) > 1)
        assert (await replica.finish_job(job))["status"] == "succeeded"


@run_async
async def test_drain_hands_a_job_back(start_replica):
    async with start_replica(limits=Limits(drain_timeout=0)) as replica:
        job = await replica.create_job()
        await replica.wait_for_requests(1)
        await replica.service.drain()
        assert get_error(await replica.client.post(PATH, json={}), 503)["code"] == "draining"
        async with asyncio.timeout(60):
            while (await replica.client.get(job["urls"]["get"])).json()["status"] != "starting":
                pass


@run_async
async def test_job_that_crashes_replicas_fails_alone(start_replica):
    async with start_replica() as replica:
        jobs = [await replica.create_job() for _ in range(2)]
    for _ in range(MAX_CRASH_COUNT):
        with open_store("") as store:
            claim_jobs(store, 8)
    async with start_replica() as replica:
        assert [(await replica.finish_job(job))["error_code"] for job in jobs] == ["replica_crashed", None]


@run_async
async def test_lost_lease_stops_the_job(start_replica):
    async with start_replica() as replica:
        job = await replica.create_job()
        await replica.wait_for_requests(1)
        with contextlib.closing(sqlite3.connect(JobConfig().sqlite_path)) as connection, connection:
            connection.execute("UPDATE sigmaserve_jobs SET lease = 'of another replica'")
        await replica.wait_for_requests(0)
        assert (await replica.client.get(job["urls"]["get"])).json()["status"] == "processing"


@run_async
async def test_result_is_kept_until_the_store_returns(start_replica, monkeypatch):
    async with start_replica() as replica:
        job, calls = await replica.create_job(), []

        def fail_call(*arguments):
            calls.append(1)
            raise JobStoreError

        with monkeypatch.context() as patch:
            patch.setattr(JobStore, "end_job", fail_call)
            await replica.wait_for_requests(1)
            replica.finish_assigned_images()
            await wait_until(lambda: len(calls) > 1)
        assert (await replica.finish_job(job))["status"] == "succeeded"
        assert replica.metrics.registry.get_sample_value("sigmaserve_images_total", {"model": "model"}) == 1


@run_async
async def test_blocked_database_delays_no_other_route(start_replica, monkeypatch):
    entered, unblocked = threading.Event(), threading.Event()
    monkeypatch.setattr(JobStore, "add_job", lambda *arguments: entered.set() or unblocked.wait(60))
    async with start_replica() as replica:
        task = asyncio.create_task(replica.create_job())
        await wait_until(entered.is_set)
        assert (await replica.client.get("/health")).status_code == 200
        assert (await replica.client.get(PATH)).status_code == 200
        assert not task.done()
        task.cancel()
        unblocked.set()


@run_async
async def test_tenants_are_separate_and_a_backlog_starves_no_other(start_replica, tmp_path):
    (tmp_path / "keys.toml").write_text('[first]\nkey = "a"\nmax_pending_images = 20\n[second]\nkey = "b"')
    async with start_replica(api_keys=tmp_path / "keys.toml") as replica:
        jobs = [await replica.create_job("a") for _ in range(20)]
        replica.client.headers["Authorization"] = "Bearer a"
        assert get_error(await replica.client.post(PATH, json={}), 429)["code"] == "queue_full"
        await replica.wait_for_requests(4)
        other_job = await replica.create_job("b")
        assert (await replica.wait_for_requests(5))[-1].seed == other_job["input"]["seed"]
        job = await replica.finish_job(jobs[0])
        assert (await replica.client.get(job["output"][0])).headers["content-type"] == "image/png"

        replica.client.headers["Authorization"] = "Bearer b"
        for method, url in (("GET", job["urls"]["get"]), ("GET", *job["output"]), ("POST", jobs[-1]["urls"]["cancel"])):
            assert get_error(await replica.client.request(method, url), 404)["code"] == "job_not_found"
        assert [each["id"] for each in (await replica.client.get(PATH)).json()["results"]] == [other_job["id"]]


@run_async
async def test_urls_follow_the_proxy_and_pages_cover_all_jobs(start_replica, monkeypatch):
    monkeypatch.setattr("sigmaserve.api.routes.predictions._PAGE_SIZE", 2)
    async with start_replica(root_path="/sd") as replica:
        replica.client.headers["X-Forwarded-Proto"] = "https"
        jobs = [await replica.create_job() for _ in range(4)]
        job_ids, url = [], PATH
        while url:
            page = (await replica.client.get(url)).json()
            job_ids, url = job_ids + [job["id"] for job in page["results"]], page["next"]
        assert job_ids == [job["id"] for job in reversed(jobs)]
        assert (await replica.finish_job(jobs[0]))["output"] == [
            f"https://localhost/sd{PATH}/{job_ids[-1]}/outputs/0.png"
        ]


@pytest.mark.parametrize("user_agent", ["curl/8", "replicate-python/1"])
@run_async
async def test_wait_returns_an_output_of_several_chunks(start_replica, monkeypatch, user_agent):
    data = os.urandom(2**20)
    monkeypatch.setattr("sigmaserve.service.request_handle.encode_output", lambda *arguments: data)
    async with start_replica() as replica:
        headers = {"Prefer": "wait", "User-Agent": user_agent}
        task = asyncio.create_task(replica.client.post("/v1/models/any/model/predictions", json={}, headers=headers))
        await replica.wait_for_requests(1)
        replica.finish_assigned_images()
        (url,) = (await task).json()["output"]
        if user_agent == "curl/8":
            assert (await replica.client.get(url)).content == data
        else:
            assert url == f"data:image/png;base64,{b64encode(data).decode()}"


@run_async
async def test_rejected_requests_and_reads_create_no_file(start_replica, tmp_path):
    cases = [
        ({"webhook": "http://localhost/"}, 422, "webhook"),
        ({"prompt": "a"}, 422, "prompt"),
        ({"version": 1}, 422, "version"),
        ({"version": "other"}, 404, "model"),
        ({"input": []}, 422, "input"),
        ({"input": {"stream": True}}, 422, "stream"),
        ({"input": {"steps": 5000}}, 422, "steps"),
        ({"input": {"image": "http://localhost/a.png"}}, 422, "image"),
    ]
    async with start_replica() as replica:
        for body, status, param in cases:
            assert get_error(await replica.client.post(PATH, json=body), status)["param"] == param
        assert (await replica.client.get(PATH)).json()["results"] == []
        get_error(await replica.client.get(f"{PATH}/{'0' * 32}"), 404)
        get_error(await replica.client.get(PATH, params={"cursor": "\0"}), 422)
    assert not (tmp_path / "jobs").exists()


@run_async
async def test_unusable_store_leaves_generate_working(start_replica, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    stores = {
        "job_store_locked": "",
        "jobs_disabled": "none",
        "job_store_unavailable": f"postgresql://user:secret@/jobs?host={tmp_path}",
    }
    async with start_replica() as owner:
        await owner.create_job()
        for code, store in stores.items():
            async with start_replica(jobs=JobConfig(store)) as replica:
                response = await replica.client.post(PATH, json={})
                assert get_error(response, 503)["code"] == code
                assert "secret" not in caplog.text + response.text + repr(replica.config)
                task = asyncio.create_task(replica.client.post("/generate", json={}))
                await replica.wait_for_requests(1)
                replica.finish_assigned_images()
                assert (await task).status_code == 200


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("", 0), ("wait", 60), ("wait=5", 5), ("respond-async, Wait = 500", 60), ("wait=false", 0), ("await", 0)],
)
def test_prefer_header(header, seconds):
    assert parse_wait_seconds(header) == seconds


@run_async
async def test_poll_during_shutdown_is_retryable(start_replica):
    async with start_replica() as replica:
        job = await replica.create_job()
    response = await replica.client.get(f"{PATH}/{job['id']}")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "draining")
