"""Jobs on real servers: Replicate's unchanged client, kills, the drain and PostgreSQL."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import replicate
import sqlalchemy as sql
from replicate.exceptions import ReplicateError

from sigmaserve.config import JobConfig
from sigmaserve.jobs.store import JobStore
from testing.images import image_to_base64, image_to_bytes, make_smooth_image
from testing.job_failover import run_failover
from testing.postgresql import PostgreSql, find_postgresql
from testing.server import API_KEY, wait_until
from tests.jobs import test_store
from tests.jobs.test_jobs import MODEL, run_async, start_replica  # noqa: F401
from tests.support.faulty import start_faulty_server

FAILOVER_FIELDS = {"steps": 4, "class_label": "slow"}


@pytest.fixture
def client(multi_model_server):
    client = replicate.Client(API_KEY, base_url=multi_model_server.url, trust_env=False)
    client.poll_interval = 0.02
    return client


@pytest.fixture(scope="module")
def postgresql_server():
    if not find_postgresql():
        pytest.skip("needs PostgreSQL")
    with PostgreSql() as database:
        yield database


@pytest.fixture
def store_url(postgresql_server):
    with sql.create_engine(postgresql_server.url, poolclass=sql.NullPool).begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgresql_server.url


def generate_files(server, **fields):
    return [base64.b64decode(image["b64"]) for image in server.generate(**fields).json()["images"]]


@pytest.mark.parametrize("encoding", ["url", "base64"])
def test_replicate_run_gives_the_files_of_generate(multi_model_server, client, encoding):
    image, fields = make_smooth_image(32, 32), {"prompt": "a cat", "seed": 3, "n": 2, "strength": 0.5}
    file = io.BytesIO(image_to_bytes(image))
    outputs = client.run("any/text", fields | {"image": file}, file_encoding_strategy=encoding)
    expected = generate_files(multi_model_server, model="text", image=image_to_base64(image), **fields)
    assert [output.read() for output in outputs] == expected


def test_replicate_creates_waits_and_lists(multi_model_server, client):
    prediction = client.predictions.create("pets", {"class_label": "dog", "num_inference_steps": 3})
    assert prediction.status == "starting"
    prediction.wait()
    assert (prediction.status, prediction.progress.percentage) == ("succeeded", 1)
    files = [multi_model_server.client.get(url).content for url in prediction.output]
    assert files == generate_files(multi_model_server, **prediction.input)
    assert next(replicate.paginate(client.predictions.list))[0].id == prediction.id


def test_replicate_sees_progress_and_cancels(multi_model_server, client):
    prediction = client.predictions.create("tiny", {"n": 64, "steps": 1000}, wait=1)
    assert prediction.status == "starting"  # `replicate.run` would take any other status as final.
    wait_until(lambda: (progress := client.predictions.get(prediction.id).progress) and progress.current)
    prediction.cancel()
    assert (prediction.status, prediction.output) == ("canceled", None)
    wait_until(multi_model_server.is_idle)


def test_replicate_reports_errors(client):
    with pytest.raises(ReplicateError, match="steps=5000 exceeds max_steps") as error:
        client.run("any/tiny", {"steps": 5000})
    assert error.value.status == 422
    with pytest.raises(replicate.exceptions.ModelError, match="safety checker"):
        client.run("any/filtered", {"prompt": "a cat"})


class TestStoreOnPostgreSql(test_store.TestStore):
    def test_concurrent_replicas_create_one_schema_and_claim_each_job_once(self, store_url):
        with ThreadPoolExecutor(4) as thread_pool:
            stores = list(thread_pool.map(lambda _: JobStore(JobConfig(store_url), 1), range(4)))
            job_ids = [test_store.add_job(stores[0]).id for _ in range(60)]
            claims = thread_pool.map(lambda store: test_store.claim_ids(store, 3), stores * 10)
            assert sorted(job_id for claim in claims for job_id in claim) == job_ids
        for store in stores:
            store.close()


@run_async
async def test_replica_with_other_weights_leaves_a_job_to_the_others(start_replica, store_url, monkeypatch):  # noqa: F811
    monkeypatch.setattr("sigmaserve.jobs.execution._REJECTION_DELAY_SECONDS", 0)
    options = {"jobs": JobConfig(store_url)}
    async with start_replica(**options) as replica:
        job = await replica.create_job()
    other_model = replace(MODEL, info=replace(MODEL.info, weights_hash="other"))
    async with start_replica(other_model, **options) as replica:
        assert (await replica.finish_job(job))["error_code"] == "model_changed"
    with test_store.open_store(store_url) as store:
        assert store.find_job("default", job["id"]).rejection_count == 12


def test_jobs_survive_a_replica_kill_and_a_database_crash(postgresql_server, store_url, tmp_path):
    counts = {"replica_count": 2, "job_count": 40, "kill_count": 1}
    start_server = partial(start_faulty_server, tmp_path)
    result = run_failover(start_server, store_url, postgresql_server, fields=FAILOVER_FIELDS, **counts)
    assert result.acknowledged_count == 40


def test_sqlite_job_survives_a_kill_and_a_drain(tmp_path):
    url, fields = f"sqlite:///{tmp_path}/jobs.sqlite", {"steps": 30, "class_label": "slow"}
    start_server = partial(start_faulty_server, tmp_path, "--job-store", url, "--drain-timeout", 0)
    with start_server() as server:
        job = server.wait_until_ready().client.post("/v1/predictions", json={"input": fields}).json()
        wait_until(lambda: not server.is_idle())
    with start_server() as server:
        server.wait_until_ready().wait_for_log("Requeued 1 jobs")
        wait_until(lambda: not server.is_idle())
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert "Traceback" not in server.log
    with sql.create_engine(url, poolclass=sql.NullPool).connect() as connection:
        rows = connection.exec_driver_sql("SELECT id, status, crash_count FROM sigmaserve_jobs").all()
    assert rows == [(job["id"], "starting", 1)]
