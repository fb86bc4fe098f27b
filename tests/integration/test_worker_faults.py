"""Startup failures, worker crashes and hangs, and shutdown, on servers with real worker processes."""

import asyncio
import os
import shutil
import signal
import socket

import numpy as np
import pytest

from sigmaserve.executor.process import WorkerProcess
from sigmaserve.executor.worker_state import WorkerLostError
from sigmaserve.protocol import EngineOutput, encode_message
from testing.server import Server, get_error, get_pixels, is_running, wait_until
from tests.support.faulty import start_faulty_server

REQUEST = {"class_label": "none", "seed": 1, "eta": 1, "steps": 200}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("faulty")


@pytest.fixture(scope="module")
def server(model_directory):
    with start_faulty_server(model_directory, "--hang-timeout", 2) as server:
        yield server


@pytest.fixture
def expected(server):
    return get_pixels(server.wait_until_ready().generate(**REQUEST))


def assert_exits_with_one_error_line(server, cause):
    assert server.wait_for_exit() == 1
    (line,) = [record["message"] for record in server.get_log_records() if record["level"] != "info"]
    assert cause in line
    assert "Traceback" not in server.log


def get_restart_delays(server):
    return [record["delay_seconds"] for record in server.get_log_records() if "delay_seconds" in record]


def wait_until_not_ready(server):
    wait_until(lambda: server.client.get("/health/ready").status_code == 503)


def test_loading_server_is_live_but_not_ready(tmp_path):
    (tmp_path / "block_loading").touch()
    with start_faulty_server(tmp_path) as server:
        assert server.client.get("/health/live").status_code == 200
        for response in (server.client.get("/health/ready"), server.client.get("/health"), server.generate()):
            assert get_error(response, 503)["code"] == "loading"
            assert int(response.headers["retry-after"]) > 0
        (tmp_path / "block_loading").unlink()
        assert server.wait_until_ready().client.get("/health/ready").status_code == 200


def test_server_exits_on_truncated_weights(tiny_model_directory, tmp_path):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    os.truncate(directory / "unet/diffusion_pytorch_model.safetensors", 1000)
    with Server(directory) as server:
        assert_exits_with_one_error_line(server, "truncated")


def test_server_exits_on_missing_gpu(tiny_model_directory):
    with Server(tiny_model_directory, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert_exits_with_one_error_line(server, "needs a GPU")


def test_server_exits_on_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener, Server(port=listener.getsockname()[1]) as server:
        assert_exits_with_one_error_line(server, "Address already in use")


def test_killed_worker_restarts_without_losing_requests(server, model_directory, expected):
    restart_count = server.get_metric("worker_restarts_total")
    (worker,) = server.get_workers()
    running = server.submit_and_wait_until_running(**REQUEST, n=3)
    (model_directory / "block_loading").touch()
    try:
        worker.kill()
        wait_until_not_ready(server)
        assert server.client.get("/health/live").status_code == 200
        queue_depth = server.get_metric("queue_depth")
        waiting = server.submit(**REQUEST)
        wait_until(lambda: server.get_metric("queue_depth") == queue_depth + 1)
    finally:
        (model_directory / "block_loading").unlink()
    assert np.array_equal(get_pixels(running.result())[:1], expected)
    assert np.array_equal(get_pixels(waiting.result()), expected)
    assert server.get_metric("worker_restarts_total") == restart_count + 1


@pytest.mark.parametrize("sent_bytes", [3, 20], ids=["in header", "in body"])
def test_worker_death_during_message_is_detected(sent_bytes):
    async def run_scenario():
        parent_socket, child_socket = socket.socketpair()
        output = EngineOutput(batch_sizes=[1])
        with child_socket:
            process = await asyncio.create_subprocess_exec("sleep", "600", pass_fds=[child_socket.fileno()])
            child_socket.sendall(encode_message(output) + encode_message(output)[:sent_bytes])
        worker = WorkerProcess(process, *await asyncio.open_connection(sock=parent_socket))
        assert await worker.receive(60) == output
        process.kill()
        with pytest.raises(WorkerLostError, match="SIGKILL"):
            await worker.receive(60)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("fault", ["hang", "sticky_once"])
def test_worker_restarts_after_hang_or_sticky_error(server, model_directory, expected, fault):
    (old_worker,) = server.get_workers()
    concurrent = server.submit_and_wait_until_running(**REQUEST)
    (model_directory / "block_loading").touch()
    try:
        faulty = server.submit(**REQUEST | {"class_label": fault})
        wait_until_not_ready(server)
    finally:
        (model_directory / "block_loading").unlink()
    assert np.array_equal(get_pixels(faulty.result()), expected)
    assert np.array_equal(get_pixels(concurrent.result()), expected)
    assert not is_running(old_worker)


def test_worker_restarts_after_decoder_hang(tmp_path):
    (tmp_path / "hang_in_decoder").touch()
    with start_faulty_server(tmp_path, "--hang-timeout", 1) as server:
        response = server.wait_until_ready().generate(class_label="none", width=12)
        assert get_pixels(response).shape == (1, 8, 12, 3)
        assert "in an encoder or decoder call" in server.log  # Logged before the restart, so before the response.


def test_slow_step_does_not_trigger_hang_timeout(tmp_path):
    (tmp_path / "seconds_per_row").write_text("1")
    with start_faulty_server(tmp_path, "--hang-timeout", 1) as server:
        assert server.wait_until_ready().generate(class_label="none", n=2, steps=1).status_code == 200
        assert server.get_metric("worker_restarts_total") == 0


def test_crashing_request_fails_in_isolation_and_restarts_back_off(server, expected):
    earlier_count = len(get_restart_delays(server))
    concurrent = server.submit_and_wait_until_running(**REQUEST | {"steps": 1000})
    response = server.generate(class_label="crash")
    assert get_error(response, 500)["code"] == "worker_crashed"
    assert response.headers["x-should-retry"] == "false"
    assert concurrent.result().status_code == 200
    assert np.array_equal(get_pixels(server.generate(**REQUEST)), expected)
    # The last restart is logged after the 500 is sent, but before the next worker serves the request above.
    first, second, _ = get_restart_delays(server)[earlier_count:]
    assert second > first


def test_server_stays_ready_when_one_of_two_workers_dies(tmp_path, expected):
    with start_faulty_server(tmp_path, "--device", "cpu,cpu") as server:
        worker, _ = server.wait_until_ready(workers=2).get_workers()
        (tmp_path / "block_loading").touch()
        running = server.submit_and_wait_until_running(**REQUEST, n=4)
        worker.kill()
        server.wait_until_ready(workers=1)
        assert server.client.get("/health/ready").status_code == 200
        assert np.array_equal(get_pixels(running.result())[:1], expected)
        (tmp_path / "block_loading").unlink()
        server.wait_until_ready(workers=2)


def test_repeated_start_failures_fail_requests_and_stop_server(tmp_path):
    with start_faulty_server(tmp_path) as server:
        running = server.wait_until_ready().submit_and_wait_until_running(class_label="slow", steps=1000)
        (tmp_path / "fail_loading").touch()
        server.get_workers()[0].kill()
        assert get_error(running.result(), 503)["code"] == "broken"
        assert server.wait_for_exit() == 1
        assert "the volume is not mounted" in server.get_log_records()[-1]["message"]
        assert any("faulty.py" in record.get("exception", "") for record in server.get_log_records())


def test_changed_weights_are_served_under_their_new_hash_once_no_worker_has_the_old_ones(tmp_path):
    with start_faulty_server(tmp_path, "--device", "cpu,cpu") as server:
        old_hash = server.wait_until_ready(workers=2).generate(**REQUEST).json()["weights_hash"]
        first_worker, second_worker = server.get_workers()
        (tmp_path / "different_weights").touch()
        first_worker.kill()
        server.wait_for_log("faulty differs from the running workers'")
        assert server.generate(**REQUEST).json()["weights_hash"] == old_hash

        running = server.submit_and_wait_until_running(class_label="slow", steps=1000)
        second_worker.kill()
        assert get_error(running.result(), 503)["code"] == "model_changed"
        new_hash = server.generate(**REQUEST).json()["weights_hash"]
        assert old_hash != new_hash == server.client.get("/models").json()["models"][0]["weights_hash"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_signal_to_every_process_drains_server(tmp_path, expected, signal_number):
    with start_faulty_server(tmp_path) as server:
        (worker,) = server.wait_until_ready().get_workers()
        running = server.submit_and_wait_until_running(**REQUEST, n=6)
        worker.suspend()  # The drain cannot finish until the worker resumes.
        try:
            os.killpg(server.process.pid, signal_number)
            worker.send_signal(signal_number)
            wait_until_not_ready(server)
            assert get_error(server.generate(), 503)["code"] == "draining"
            assert server.client.get("/health/live").status_code == 200
        finally:
            worker.resume()
        assert np.array_equal(get_pixels(running.result())[:1], expected)
        assert server.wait_for_exit() == 0
        assert not is_running(worker)
        assert {record["level"] for record in server.get_log_records() if "torch" not in record["message"]} == {"info"}


@pytest.mark.parametrize("cause", ["drain timeout", "second Ctrl-C"])
def test_request_that_outlasts_drain_gets_503(tmp_path, cause):
    with start_faulty_server(tmp_path, "--drain-timeout", 0.5 if cause == "drain timeout" else 3600) as server:
        running = server.wait_until_ready().submit_and_wait_until_running(class_label="slow", steps=1000, n=64)
        server.process.send_signal(signal.SIGINT)
        if cause == "second Ctrl-C":
            wait_until_not_ready(server)
            server.process.send_signal(signal.SIGINT)
        assert get_error(running.result(), 503)["code"] == "draining"
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize("worker_state", ["loading", "hung"])
def test_worker_exits_when_parent_is_killed(tmp_path, worker_state):
    if worker_state == "loading":
        (tmp_path / "block_loading").touch()
    with start_faulty_server(tmp_path) as server:
        (worker,) = wait_until(server.get_workers)
        if worker_state == "hung":
            server.wait_until_ready().submit(class_label="hang")
        wait_until((tmp_path / ("hung" if worker_state == "hung" else "loading_blocked")).exists)
        server.process.kill()
        wait_until(lambda: not is_running(worker), timeout=30)
