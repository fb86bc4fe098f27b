"""A worker loads and unloads models on a background thread while it serves others."""

import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.engine import Engine, decoder
from sigmaserve.engine.model_loader import ModelLoader
from sigmaserve.protocol import CheckModelFit, LoadModel
from sigmaserve.runners import base, torch_runner
from sigmaserve.runners.buckets import MIN_EAGER_STEPS, capture_lock
from sigmaserve.runners.factory import Backend, create_backend, create_gpu_backend
from sigmaserve.worker import EngineLoop, Inbox
from sigmaserve_models.loader import load
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec
from testing.engines import FixedProfileRunner, make_convolution_model
from testing.server import wait_until
from testing.simulated_cuda import SimulatedCudaDevice
from tests.support.mixture import MixtureModel
from tests.support.threaded_worker import ThreadedWorker

FIELDS = {"seed": 1, "steps": 3}


@pytest.mark.slow
def test_loading_changes_no_pixel_and_unloading_frees_the_model(tiny_model_directory, tmp_path):
    compute = ComputeConfig(precision="fp32", cache_dir=tmp_path / "first")
    with ThreadedWorker(create_backend(("cpu",), 0, compute)) as worker:
        worker.load_model("serving", tiny_model_directory)
        expected = worker.generate(**FIELDS)
        shutil.rmtree(compute.cache_dir)  # The next load traces and converts too.
        threads = set(threading.enumerate())
        with worker.generate_continuously([FIELDS | {"model": "serving"}]) as (images,):
            worker.load_model("new", tiny_model_directory)
        assert len(images) > 1
        assert all(np.array_equal(image, expected) for image in [*images, worker.generate(**FIELDS, model="new")])

        worker.generate(**FIELDS, model="new", width=12)  # Starts the runner's compile thread.
        references = list(map(weakref.ref, worker.engine._models.loaded["new"]))
        worker.unload_model("new")
        assert [reference() for reference in references] == [None, None]
        wait_until(lambda: set(threading.enumerate()) <= threads, timeout=20)


def test_warm_up_uses_the_vae_reserve_only_in_pauses_and_unloading_frees_the_device(monkeypatch):
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(base, "measure_seconds", lambda function: 0.001)
    monkeypatch.setattr(load, "load_model", lambda spec, placement: make_convolution_model(int(spec.source)))

    def record_calls(owner, name, get_value):
        """Return the growing list of `get_value()` at each call of `owner.name`."""
        values, function = [], getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **options: values.append(get_value()) or function(*args, **options)
        )
        return values

    with SimulatedCudaDevice() as device:
        device.min_decoder_bytes = 2**24
        with ThreadedWorker(create_gpu_backend(device, ComputeConfig(precision="fp32"), has_bf16=True)) as worker:
            worker.load_model("serving", 4)
            expected, live_bytes = worker.generate(seed=1, steps=1), device.live_bytes
            step_bytes = record_calls(worker.engine, "step", lambda: device.live_bytes)
            captures = record_calls(device, "capture", lambda: (worker.engine._memory.is_retrying, device.live_bytes))
            decodes = record_calls(
                decoder, "_decode", lambda: (threading.current_thread().name, worker.engine._memory.is_retrying)
            )
            with worker.generate_continuously([{"model": "serving", "seed": 1, "steps": 1}]) as (images,):
                worker.load_model("new", 64)
            assert {is_paused for is_paused, _ in captures} == {True}
            assert max(step_bytes) < device.min_decoder_bytes < min(byte_count for _, byte_count in captures)
            assert [is_paused for thread_name, is_paused in decodes if thread_name == "load"] == [True]
            assert all(np.array_equal(image, expected) for image in images)
            assert device.live_bytes > live_bytes
            worker.unload_model("new")
            assert device.live_bytes == live_bytes


def test_load_that_corrupts_the_cuda_context_reports_its_error_and_ends_the_engine_loop(monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(load, "load_model", raise_error)
    monkeypatch.setattr(torch.cuda, "empty_cache", raise_error)
    engine, inbox, results = Engine(FixedProfileRunner), Inbox(), []
    loader = ModelLoader(engine, Backend(Placement(), FixedProfileRunner), inbox.put)
    loop = EngineLoop(engine, inbox, lambda output: results.extend(output.command_results), loader)
    inbox.put(LoadModel("model", ModelSpec("model")))
    with ThreadPoolExecutor(1) as thread_pool:
        try:
            assert "illegal memory access" in str(thread_pool.submit(loop.run).exception(timeout=20))
        finally:
            inbox.put(None)
    assert ["illegal memory access" in result.error for result in results] == [True]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), ValueError("bug"), SystemExit(1)])
def test_error_in_warm_up_reaches_no_other_model(monkeypatch, error):
    def raise_error(*arguments):
        raise error

    models = {"good": MixtureModel(), "bad": MixtureModel()}
    models["bad"].network.register_forward_hook(raise_error)
    monkeypatch.setattr(load, "load_model", lambda spec, placement: models[spec.source])
    with ThreadedWorker(Backend(Placement(), FixedProfileRunner)) as worker:
        worker.load_model("good", "good")
        expected = worker.generate(**FIELDS)
        assert worker.run_command(LoadModel("bad", ModelSpec("bad"))).error
        assert worker.engine.served_models.keys() == {"good"}
        assert np.array_equal(worker.generate(**FIELDS), expected)


def test_fit_check_counts_the_loaded_models_and_rejects_a_model_that_cannot_fit_alone(tiny_model_directory):
    spec = ModelSpec(str(tiny_model_directory))
    placement = Placement(memory_budget=load.plan_model(spec, Placement()).usage.total_bytes, allows_offload=False)
    with ThreadedWorker(Backend(placement, FixedProfileRunner)) as worker:
        assert worker.run_command(CheckModelFit(spec)).value is True
        worker.load_model("first", tiny_model_directory)
        assert worker.run_command(CheckModelFit(spec)).value is False
        assert "missing" in worker.run_command(CheckModelFit(replace(spec, source="/missing"))).error
        worker.unload_model("first")
        assert worker.run_command(CheckModelFit(spec)).value is True
    with ThreadedWorker(Backend(placement._replace(memory_budget=1000), FixedProfileRunner)) as worker:
        assert "--max-device-memory" in worker.run_command(CheckModelFit(spec)).error


def test_fit_check_counts_no_serving_graph_and_no_command_overlaps_a_capture(monkeypatch):
    def load_resizable_model(spec, placement):
        model = make_convolution_model(64)
        model.info = replace(model.info, resizable=True, stride=2)
        return model

    def count_graphs():
        return sum(len(group.input_batch.graphs) for group in worker.engine._scheduler.groups.values())

    def plan_model(spec, placement):
        observations.append((capture_lock.locked(), count_graphs()))
        return SimpleNamespace(is_offloaded=False)

    observations, lock_states, collect = [], [], gc.collect
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(load, "load_model", load_resizable_model)
    monkeypatch.setattr(load, "plan_model", plan_model)
    with (
        SimulatedCudaDevice() as device,
        ThreadedWorker(create_gpu_backend(device, ComputeConfig(precision="fp32"), has_bf16=True)) as worker,
    ):
        worker.load_model("model", "model")
        worker.generate(seed=0, sampler="euler", steps=MIN_EAGER_STEPS, width=4, height=8)
        assert count_graphs() == 1
        assert worker.run_command(CheckModelFit(ModelSpec("other"))).value is True
        monkeypatch.setattr(gc, "collect", lambda: lock_states.append(capture_lock.locked()) or collect())
        worker.unload_model("model")
    assert observations == [(True, 0)]
    assert set(lock_states) == {True}
