"""`--model-dir` over HTTP, with real worker processes."""

import numpy as np
import pytest
from openai import OpenAI

from benchmarks.churn import ChurnConfig, run_churn
from testing.server import API_KEY, Server, get_error, get_pixels, wait_until

REQUEST = {"class_label": "none", "seed": 1, "steps": 3}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(directory):
    """The fault-injection loader reads flag files in each model's directory. The budget holds two models."""
    add_model(directory, "first")
    arguments = "--model-dir", directory, "--device", "cpu", "--max-device-memory", 2
    with Server(*arguments, api_key=API_KEY, env={"TEST_FAULTY_MODEL": "1"}) as server:
        yield server.wait_until_ready()


def add_model(directory, name, *flags):
    (directory / name).mkdir(parents=True)
    for file_name in ("model_index.json", *flags):
        (directory / name / file_name).touch()


def get_entries(server):
    return {entry["name"]: entry for entry in server.client.get("/models").json()["models"]}


def post_command(server, command, name):
    return server.client.post(f"/models/{command}", json={"model": name})


def test_new_model_is_listed_and_loads_through_every_route(server, directory):
    add_model(directory, "team/new")
    assert get_entries(server)["team/new"] == {"name": "team/new", "state": "unloaded"}
    with OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY) as client:
        assert [model.id for model in client.models.list()] == ["first", "team/new"]
        assert client.models.retrieve("dall-e-3").id == "first"
        for send_request in (
            lambda: server.generate(**REQUEST, model="team/new").raise_for_status(),
            lambda: list(server.stream_events(**REQUEST, model="NEW")),
            lambda: server.client.post("/resolve", json={"model": "new"}).raise_for_status(),
            lambda: client.images.generate(model="team/new", prompt="none"),
            lambda: post_command(server, "load", "team/new").json()["weights_hash"],
        ):
            assert send_request()
            assert get_entries(server)["team/new"]["state"] == "loaded"
            assert post_command(server, "unload", "team/new").json() == {"name": "team/new", "state": "unloaded"}
    assert server.get_metric("model_unloads_total", cause="request") == 5


@pytest.mark.parametrize("command", ["load", "unload"])
def test_commands_need_the_key_and_a_known_name(server, command):
    response = server.client.post(f"/models/{command}", json={"model": "first"}, headers={"Authorization": "Bearer x"})
    get_error(response, 401)
    assert get_error(post_command(server, command, "../first"), 404)["code"] == "model_not_found"
    for body in ({}, {"model": 1}, {"model": "first", "path": "x"}):
        assert get_error(server.client.post(f"/models/{command}", json=body), 422)["param"] == "model"


def test_server_serves_and_stays_ready_while_a_model_loads(server, directory):
    expected = get_pixels(server.generate(**REQUEST))
    add_model(directory, "slow", "block_loading")
    waiting = server.submit(**REQUEST, model="slow")
    wait_until((directory / "slow/loading_blocked").exists)
    assert get_entries(server)["slow"]["state"] == "loading"
    assert server.get_metric("models", state="loading") == 1
    assert server.client.get("/health/ready").status_code == 200
    assert np.array_equal(get_pixels(server.generate(**REQUEST)), expected)
    get_error(server.generate(**REQUEST, model="slow", timeout=0.1), 504)
    (directory / "slow/block_loading").unlink()
    assert np.array_equal(get_pixels(waiting.result()), expected)


@pytest.mark.parametrize(("flag", "reason"), [("fail_loading", "not mounted"), ("crash_loading", "Aborted")])
def test_failed_load_harms_no_other_model(server, directory, flag, reason):
    expected = get_pixels(server.generate(**REQUEST | {"steps": 100}))
    add_model(directory, flag, flag)
    running = server.submit_and_wait_until_running(**REQUEST | {"steps": 100})
    error = get_error(server.generate(model=flag), 500)
    assert error["code"] == "model_failed"
    assert reason in error["message"]
    assert reason in get_entries(server)[flag]["error"]
    assert np.array_equal(get_pixels(running.result()), expected)
    (directory / flag / flag).unlink()
    assert server.generate(**REQUEST, model=flag).status_code == 200
    assert get_entries(server)["first"]["state"] == "loaded"


def test_loras_swaps_and_a_kill_lose_no_request_and_change_no_pixel(tmp_path):
    result = run_churn(tmp_path, ChurnConfig(lora_count=24, swap_count=2, kill_count=1, model_count=3))
    assert (result.lost, result.wrong, result.restart_count) == ([], [], 1)
    assert result.unload_count >= 2
