"""Per-request LoRAs on each runner, against the hand-merged model."""

import random
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from sigmaserve.runners import torch_lora
from sigmaserve.runners.base import Device
from sigmaserve.runners.cuda.lora_cache import DeviceLoraCache
from sigmaserve.runners.openvino import runner as openvino_runner
from sigmaserve.runners.openvino.compiled import CompiledNetwork
from sigmaserve.runners.openvino.module import get_native_precisions
from sigmaserve.runners.openvino.passes.lora import PACKED_INPUT
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules.batched_lora import LoraPool
from sigmaserve_models.modules.lora_delta import LayerDelta, LowRank
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.spec import ModelSpec
from testing.engines import NATIVE_SIDE, create_engine, get_max_rmse, load_small_model
from testing.server import wait_until
from testing.simulated_cuda import SimulatedCudaDevice
from tests.support.request_loras import FAMILIES, MIXED_LORAS, PACKED_LORAS, create_lora_engine

pytest.importorskip("triton")
from sigmaserve_models.modules.fused_blocks import FusedResnetBlock, fuse_blocks
from testing import simulated_lora

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")


def assert_independent_of_batch(case, engine, results):
    for scales, pixels in zip(MIXED_LORAS, results, strict=True):
        assert np.array_equal(case.run_batch(engine, [scales])[0], pixels), scales


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_openvino_matches_merged_model_in_any_batch(get_lora_case, monkeypatch, family):
    """Each tiny model has the graphs of its full-size counterpart: packed, static or dynamic."""
    if family != "pixel_unet":
        monkeypatch.setattr(openvino_runner, "LARGE_NETWORK_BYTES", 0)
    if family not in ("pixel_unet", "latent_unet", "dit"):
        monkeypatch.setattr(openvino_runner, "MAX_STATIC_COMPILE_BYTES", 0)
    case = get_lora_case(family)
    engine = create_engine(load_small_model(case.directory), precision="fp32", lora_dir=case.directory)
    assert engine.served_models["model"].runner == "openvino"
    with monkeypatch.context() as patch:
        patch.setattr("sigmaserve.runners.openvino.module.compile_graph", None)  # A new LoRA compiles nothing.
        results = case.run_batch(engine, MIXED_LORAS)
    case.assert_matches_merged(MIXED_LORAS, results)
    assert_independent_of_batch(case, engine, results)
    if family == "pixel_unet":  # Another size compiles its graph for LoRAs on demand.
        case.assert_matches_merged(MIXED_LORAS[:2], case.run_batch(engine, MIXED_LORAS[:2], width=8), width=8)


@pytest.mark.slow
def test_openvino_batches_different_loras_in_steady_use_with_identical_pixels(get_lora_case, monkeypatch):
    case, batch_sizes, infer = get_lora_case("pixel_unet"), [], CompiledNetwork.__call__
    engine = create_engine(load_small_model(case.directory), precision="fp32", lora_dir=case.directory)
    expected = [case.run_batch(engine, [scales])[0] for scales in PACKED_LORAS]

    def record_batch_size(self, inputs):
        batch_sizes.append(len(inputs.get(PACKED_INPUT, ())))
        return infer(self, inputs)

    def is_batched():
        batch_sizes.clear()
        assert np.array_equal(case.run_batch(engine, PACKED_LORAS), expected)
        return sum(size > 1 for size in batch_sizes) > 1  # One such call may be the validation of the bucket.

    monkeypatch.setattr(CompiledNetwork, "__call__", record_batch_size)
    wait_until(is_batched)


@pytest.mark.slow
def test_openvino_adapts_a_network_that_is_traced_in_half_precision(get_lora_case, monkeypatch):
    monkeypatch.setattr(openvino_runner, "LARGE_NETWORK_BYTES", 0)
    case, batch = get_lora_case("dit"), [{"every_algorithm": 1}]
    model = load_small_model(case.directory)
    model.network.bfloat16()
    model.fingerprint += "bf16"
    engine = create_engine(model, precision="fp32", lora_dir=case.directory)
    assert engine.served_models["model"].runner == "openvino"
    case.assert_matches_merged(batch, case.run_batch(engine, batch), max_rmse=3)


@pytest.mark.slow
@pytest.mark.skipif("bf16" not in get_native_precisions(), reason="needs a processor with bf16")
def test_packed_graph_in_half_precision_adapts_geglu_projections(get_lora_case):
    case, batch = get_lora_case("stable_diffusion"), [{"geglu": 1}]
    case.add_lora("geglu", pattern=r"ff\.net\.0\.proj$", size=3)
    model = load_small_model(case.directory)
    model.network.bfloat16()
    model.fingerprint += "bf16"
    engine = create_engine(model, precision="bf16", lora_dir=case.directory)
    assert engine.served_models["model"].runner == "openvino"
    case.assert_matches_merged(batch, case.run_batch(engine, batch), max_rmse=3)


def test_torch_on_cpu_matches_merged_model_in_any_batch(get_lora_case):
    case = get_lora_case("stable_diffusion")
    engine = create_lora_engine(load_small_model(case.directory))
    results = case.run_batch(engine, MIXED_LORAS)
    case.assert_matches_merged(MIXED_LORAS, results)
    assert_independent_of_batch(case, engine, results)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["stable_diffusion", "z_image"])
def test_simulated_device_needs_no_capture_or_synchronization(get_lora_case, family, caplog):
    case = get_lora_case(family)
    with SimulatedCudaDevice() as device:
        model = load_small_model(case.directory, device.torch)
        engine = create_lora_engine(model, device, deterministic=False)
        device.capture, device.replay_count = None, 0
        device.synchronizations.clear()
        hook = model.network.register_forward_pre_hook(lambda *_: pytest.fail("a step ran without its graph"))
        packed_results = case.run_batch(engine, PACKED_LORAS)
        hook.remove()
        mixed_results = case.run_batch(engine, MIXED_LORAS)
    assert "Running without" not in caplog.text
    assert (FusedResnetBlock in map(type, model.network.modules())) == (family == "stable_diffusion")
    assert threading.current_thread().name not in dict(device.synchronizations)
    case.assert_matches_merged(PACKED_LORAS + MIXED_LORAS, packed_results + mixed_results)


@pytest.mark.slow
def test_new_loras_reuse_the_compiled_blocks(get_lora_case, monkeypatch, caplog):
    graphs, calls = [], []

    def count_compilations(graph, example_inputs):
        graphs.append(graph)
        return lambda *args: calls.append("add_lora" in graph.code) or graph(*args)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count_compilations))
    case, device = get_lora_case("dit"), Device()
    device.supports_fusion = True
    monkeypatch.setattr("sigmaserve.runners.torch_runner.fuse_model", lambda network, batch: fuse_blocks(network))
    engine = create_lora_engine(load_small_model(case.directory), device, deterministic=False)
    assert "Running without" not in caplog.text
    assert len(graphs) == 4  # With and without LoRAs, for one row and for more. Both blocks share them.
    for batch, has_loras in ((PACKED_LORAS[:1], True), ([{"every_layer": -1}], True), ([{}], False)):
        calls.clear()
        case.assert_matches_merged(batch, case.run_batch(engine, batch))
        assert calls == [has_loras] * 4  # Two blocks in each of two steps.
    assert len(graphs) == 4


def test_small_pool_serves_every_request(get_lora_case, monkeypatch):
    """The pool holds one of the small adapters at a time, and the large one never."""
    case = get_lora_case("pixel_unet")
    batch = [{"linear": 1}, {"linear": -1}, {"every_layer": 1}, {"linear": 1.5}]
    monkeypatch.setattr(torch_lora, "_PROBE_RANK", 1)
    monkeypatch.setattr(torch_lora, "get_pool_bytes", lambda *_: 4 * 24_000)
    with SimulatedCudaDevice() as device:
        engine = create_lora_engine(load_small_model(case.directory, device.torch), device)
        results = case.run_batch(engine, batch)
    case.assert_matches_merged(batch, results)
    fractions = [loras.adapter.pool_fraction for loras in engine._loras._cache.values()]
    assert 0 in fractions
    assert sum(fractions) > 1


def test_wrong_kernel_falls_back_to_hooks(get_lora_case, monkeypatch, caplog):
    case = get_lora_case("pixel_unet")
    monkeypatch.setattr(
        simulated_lora, "compute_hidden", lambda *args, compute=simulated_lora.compute_hidden: 0 * compute(*args)
    )
    with SimulatedCudaDevice() as device:
        engine = create_lora_engine(load_small_model(case.directory, device.torch), device)
        results = case.run_batch(engine, PACKED_LORAS)
    assert "Running without the batched LoRA kernel" in caplog.text
    case.assert_matches_merged(PACKED_LORAS, results)


def test_quantized_model_matches_its_merged_twin(get_lora_case):
    case, batch = get_lora_case("dit"), [{"every_layer": 1}, {"dora": 1}]
    model = load_model(ModelSpec(str(case.directory), quantization="int8"))
    model.info = replace(model.info, width=NATIVE_SIDE, height=NATIVE_SIDE)
    assert has_quantized_layers(model.network)
    engine = create_lora_engine(model)
    quantization_error = get_max_rmse(case.run_batch(engine, [{}])[0], case.get_expected_pixels({}))
    case.assert_matches_merged(batch, case.run_batch(engine, batch), max_rmse=0.5 + 2 * quantization_error)


def test_device_cache_holds_each_rows_factors_and_evicts_the_least_recently_used():
    pool = LoraPool({"layer": nn.Linear(8, 8)}, torch.zeros(16 * 10), max_batch_size=4)
    cache, generator = DeviceLoraCache(pool, Device()), random.Random(0)
    factors = [LowRank(torch.randn(rank, 8), torch.randn(8, rank)) for rank in (3, 3, 3, 4, 1, 2, 5, 7)]
    adapters = [cache.pack({"layer": LayerDelta((8, 8), (each,))}) for each in factors]

    def run_step(rows):
        cache.assign_rows(rows)
        for adapter, slot in zip(rows, cache._step_slots, strict=False):
            rank, offset = pool.table[0, slot].tolist()
            assert torch.equal(pool.factors[offset:][: 16 * rank], adapter.factors)

    for index in (0, 1, 2, 0, 3):
        run_step([adapters[index]])
    assert [id(adapter.entries) in cache._allocations for adapter in adapters[:4]] == [True, False, False, True]
    for _ in range(200):
        rows = generator.choices(adapters, k=3)
        if sum(adapter.pool_fraction for adapter in set(rows)) <= 1:
            run_step(rows)
