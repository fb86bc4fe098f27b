"""Offloaded models on the simulated CUDA device: their pixels, their memory, and the order of their uploads."""

import contextlib
import gc
import threading
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from sigmaserve.config import ComputeConfig
from sigmaserve.runners import torch_runner
from sigmaserve.runners.cuda.compile import CompiledBlock
from sigmaserve.runners.factory import create_gpu_backend
from sigmaserve_models.info import LoraReference
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules import offload_transfer
from sigmaserve_models.modules.lora import LoraLayer
from sigmaserve_models.modules.offload import edit_weights, read_on_host, stream_blocks, upload_on_call
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.modules.replacement import restore_modules_on_error
from sigmaserve_models.spec import Lora, ModelSpec
from testing.engines import NATIVE_SIDE, create_engine_with_runner, make_request, run_to_completion
from testing.simulated_cuda import SimulatedCudaDevice
from tests.support.lora_files import LoraWriter, get_components, get_layouts
from tests.support.offloading import (
    STREAMED_FAMILIES,
    create_planner,
    find_streaming_budget,
    plan_for_small_images,
    save_deep_pipeline,
)

pytest.importorskip("triton")

FP32 = ComputeConfig(precision="fp32")


@pytest.fixture(autouse=True)
def small_batches(fixed_batch_profile, monkeypatch):
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 2)
    plan_for_small_images(monkeypatch)


def generate_images(spec, compute, budget=None, loras=()):
    """Serve the model under `budget`, which the device does not enforce. Return the pixels, device and model."""
    with SimulatedCudaDevice() as device:
        placement, create_runner = create_gpu_backend(device, compute, has_bf16=True)
        model = load_model(spec, placement._replace(memory_budget=budget))
        model.info = replace(model.info, width=NATIVE_SIDE, height=NATIVE_SIDE)
        device.loaded_bytes = device.live_bytes
        engine = create_engine_with_runner(model, create_runner)
        device.synchronizations.clear()
        device.replay_count = 0
        # An empty prompt has the shape of warm-up and replays a graph. Another size runs eagerly.
        other = {"prompt": "a fox", "width": 24, "height": 8} if model.info.prompt_limits else {"class_label": 1}
        requests = [make_request(engine, seed=0, steps=2, sampler="ddim", **fields) for fields in ({}, other)]
        for request, lora in zip(requests[:], loras, strict=False):
            conditioning = replace(request.conditionings[0], loras=(LoraReference(lora, lora, lora, 1.0),))
            requests.append(replace(request, id=lora, conditionings=(conditioning,)))
        images = []
        for request in requests:  # One at a time, since the batch size changes the rounding.
            engine.add_request(request)
            images.append(run_to_completion(engine)[request.id])
        gc.collect()
        device.idle_bytes = device.live_bytes
    return images, device, model


def assert_offloading_changes_nothing(spec, compute=FP32, loras=()):
    """Return the images and the offloaded model."""
    expected, resident_device, resident_model = generate_images(spec, compute, loras=loras)
    create_plan = create_planner(spec)
    placement = create_gpu_backend(resident_device, compute, has_bf16=True).placement
    budget = find_streaming_budget(lambda budget: create_plan(placement, budget))
    actual, device, model = generate_images(spec, compute, budget, loras)
    assert resident_model.memory.host_bytes == 0
    for images, expected_images in zip(actual, expected, strict=True):
        assert expected_images.std() > 1, "the image is blank, so the comparison would be vacuous"
        assert np.array_equal(images, expected_images)
    assert "_block_streamer" in vars(model.network)
    assert device.loaded_bytes < resident_device.loaded_bytes
    assert device.idle_bytes <= model.memory.device_bytes
    assert device.peak_bytes <= budget
    assert device.replay_count >= 2
    assert [cause for thread, cause in device.synchronizations if thread == threading.current_thread().name] == []
    return actual, model


@pytest.mark.slow
@pytest.mark.parametrize("family", STREAMED_FAMILIES)
def test_offloaded_model_has_resident_pixels_within_budget(tmp_path, caplog, family):
    save_deep_pipeline(family, tmp_path)
    assert_offloading_changes_nothing(ModelSpec(str(tmp_path)))
    assert "Running without" not in caplog.text


@pytest.mark.slow
def test_offloading_works_with_quantization_and_every_kind_of_lora(tmp_path, caplog):
    writer = LoraWriter(get_components(save_deep_pipeline("z_image", tmp_path / "model")))

    def save_lora(algorithm, size):
        lora = writer.create(get_layouts("z_image")["musubi"], [algorithm], size=size, pattern="to_v|v_proj")
        return lora.save(tmp_path, f"{algorithm}-{size}")

    unmerged = Lora(save_lora("dora_input", 0.002))  # bf16 would round it away.
    spec = ModelSpec(str(tmp_path / "model"), loras=(unmerged,), quantization="int8")
    compute = ComputeConfig(precision="bf16", lora_dir=tmp_path)
    images, model = assert_offloading_changes_nothing(spec, compute, [save_lora("lora", 1), save_lora("dora_input", 1)])
    assert not np.array_equal(images[0], images[2])
    assert not np.array_equal(images[1], images[3])
    assert has_quantized_layers(model.network)
    assert LoraLayer in map(type, model.components["text_encoder"].modules())
    assert "Running without" not in caplog.text


# The mechanism, on four linear layers


@pytest.fixture
def network(device):
    """Return layers of which the last three are streamed. `expected` is their output for `x`."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).requires_grad_(False)
    layers.x = torch.randn(2, 64)
    layers.expected, layers.x = layers(layers.x), device.upload(layers.x)
    layers[0].to(device.torch)
    stream_blocks(layers, list(layers)[1:], device.torch)
    return layers


def test_streamed_blocks_share_two_buffers(device, network):
    layer_bytes = 64 * 65 * 4
    assert device.live_bytes - network.x.nbytes == pytest.approx(3 * layer_bytes, abs=1024)
    assert torch.equal(network(network.x).cpu(), network.expected)


def test_blocks_may_run_out_of_order(network):
    reversed_layers = [read_on_host(layer) for layer in network[:0:-1]]
    expected = nn.Sequential(*reversed_layers)(network.x.cpu())
    network.forward = lambda x: network[1](network[2](network[3](x)))
    assert torch.equal(network(network.x).cpu(), expected)


def test_failed_pass_leaves_no_upload_in_flight(device, network):
    def raise_error(*_):
        raise torch.OutOfMemoryError

    with network[2].register_forward_pre_hook(raise_error), pytest.raises(torch.OutOfMemoryError):
        network(network.x)
    assert device.pending_copy_count == 0
    assert torch.equal(network(network.x).cpu(), network.expected)


def test_edited_weights_are_streamed_and_overlapping_views_are_stored_once(device, network):
    initial_bytes = device.live_bytes
    with edit_weights(network):
        for layer in network[1:]:
            layer.register_buffer("packed", torch.cat([layer.weight, layer.bias[None]]))
            layer.weight, layer.bias = (nn.Parameter(view, False) for view in (layer.packed[:-1], layer.packed[-1]))
    assert device.live_bytes <= initial_bytes
    assert torch.equal(network(network.x).cpu(), network.expected)


def test_undone_edit_leaves_weights_and_earlier_buffers_valid(device):
    layers = nn.Sequential(*(nn.BatchNorm1d(64) for _ in range(3))).eval().requires_grad_(False)
    for tensor in layers.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 1)
    expected = layers(x := torch.randn(2, 64))
    stream_blocks(layers, list(layers), device.torch)
    with contextlib.suppress(ValueError), restore_modules_on_error(layers):
        with edit_weights(layers):
            layers[0].register_buffer("derived", torch.ones(1000))
        raise ValueError
    assert torch.equal(layers(device.upload(x)).cpu(), expected)


@pytest.mark.slow
def test_streamed_and_resident_blocks_share_one_compilation():
    """The simulated device does not compile, so here the device is the CPU."""
    blocks = nn.Sequential(*(BasicTransformerBlock(8, 2, 4) for _ in range(4))).requires_grad_(False)
    expected, counter = blocks(x := torch.randn(2, 3, 8)), CompileCounterWithBackend("aot_eager")
    simulation = SimulatedCudaDevice()
    transfer = {"allocate_pinned": simulation.allocate_pinned, "CopyStream": lambda _: simulation}
    with mock.patch.multiple(offload_transfer, **transfer):
        stream_blocks(blocks, list(blocks)[1:], torch.device("cpu"))
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=counter)):
        for index, block in enumerate(blocks):
            blocks[index] = CompiledBlock(block)
    assert torch.equal(blocks(x), expected)
    assert counter.frame_count == 1


def test_layer_is_on_device_only_during_its_call(device):
    layer, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(2, 64)
    expected = layer(x)
    upload_on_call(layer, device.torch)
    assert torch.equal(layer(device.upload(x)).cpu(), expected)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(device.upload(x.T))
    gc.collect()
    assert device.live_bytes == 0 < layer.weight.nbytes < device.peak_bytes
