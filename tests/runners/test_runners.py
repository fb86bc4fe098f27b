"""The torch runner on CPU tensors, and the resolution of `--device`."""

import numpy as np
import pytest
import torch

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.protocol import BatchProfile
from sigmaserve.runners import base
from sigmaserve.runners.base import Device, Download, build_profile, prepare_network
from sigmaserve.runners.buckets import get_bucket_sizes
from sigmaserve.runners.torch_runner import DTYPES, TorchRunner
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import make_example_inputs
from testing.engines import (
    MIXED_REQUESTS,
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    run_batch,
    run_request,
)
from testing.tiny_pipelines import save_tiny_unet
from tests.support.mixture import MixtureModel

FIELDS = {"seed": 0, "n": 3, "steps": 4, "sampler": "ddim"}


class FakeGraphDevice(Device):
    """Imitates two properties of a GPU: a captured graph has a fixed shape, and downloads are asynchronous."""

    supports_graphs = True

    def __init__(self):
        super().__init__()
        self.captured_sizes = []
        self.replayed_sizes = set()
        self._pending_copies = []

    def capture(self, step, padding, pool="model"):
        static_inputs = padding.clone()
        step(static_inputs)
        self.captured_sizes.append(len(static_inputs))

        def replay(step_inputs):
            assert step_inputs.shape == static_inputs.shape
            self.replayed_sizes.add(len(step_inputs))
            step(static_inputs.copy_(step_inputs))

        return replay

    def download(self, tensor):
        host_tensor, polls = torch.zeros_like(tensor), iter([False])
        self._pending_copies.append((host_tensor, tensor.clone()))
        return Download(host_tensor, lambda: next(polls, True) and self._complete_copies(), self._complete_copies)

    def _complete_copies(self):
        while self._pending_copies:
            target, source = self._pending_copies.pop()
            target.copy_(source)
        return True


@pytest.fixture(autouse=True)
def saturate_at_16_rows(monkeypatch):
    monkeypatch.setattr(base, "measure_seconds", lambda replay: max(16, len(replay.args[1])) / 1000)


@pytest.fixture
def tiny_model(tiny_model_directory):
    return load_model(str(tiny_model_directory))


def create_graph_engine(model, precision="fp32", deterministic=False):
    runner = TorchRunner(model, FakeGraphDevice(), precision, deterministic=deterministic)
    return create_engine_with_runner(model, lambda model: runner), runner.device


def test_bucket_sizes():
    assert get_bucket_sizes(40) == [1, 2, 4, 8, 16, 24, 32, 40]
    assert get_bucket_sizes(128)[-4:] == [56, 64, 96, 128]


def test_max_batch_size_is_where_device_saturates():
    assert build_profile({1: 2.0, 2: 2.0, 4: 2.4, 8: 4.0, 16: 7.0, 32: 14.0}) == BatchProfile(16, 8, 7 / 16)
    assert build_profile({1: 9.0}) == BatchProfile(2, 2, 9.0)


def test_padded_graphs_match_eager_steps():
    requests = [*MIXED_REQUESTS, {"seed": 1, "class_label": 1, "guidance": 3}, {"seed": 2, "width": 12}]
    engine, device = create_graph_engine(MixtureModel())
    captured_sizes = list(device.captured_sizes)
    device.replayed_sizes.clear()
    expected = run_batch(create_fixed_profile_engine(MixtureModel(), max_batch_size=2), requests)
    for actual_images, expected_images in zip(run_batch(engine, requests), expected, strict=True):
        assert get_max_rmse(actual_images, expected_images) < 0.1
    assert device.captured_sizes == [*captured_sizes, 1], "only the other width is captured after warm-up"
    assert len(device.replayed_sizes) > 2
    assert device.replayed_sizes <= set(get_bucket_sizes(16))


@pytest.mark.parametrize("max_batch_size", [1, 4])
def test_out_of_memory_during_capture_limits_batch_size(max_batch_size):
    def reject_large_batch(module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model, fields = MixtureModel(), {"seed": 1, "n": 3, "class_label": 1, "guidance": 3}
    model.network.register_forward_pre_hook(reject_large_batch)
    engine, _ = create_graph_engine(model)
    expected = run_request(create_fixed_profile_engine(MixtureModel()), **fields)
    assert get_max_rmse(run_request(engine, **fields), expected) < 0.1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_applies_only_to_network(tiny_model, tiny_model_directory, precision):
    calls = []
    tiny_model.network.register_forward_pre_hook(lambda _, inputs: calls.append([each.clone() for each in inputs]))
    engine, _ = create_graph_engine(tiny_model, precision)
    calls.clear()
    images = run_request(engine, **FIELDS)
    x, timestep = calls[0]
    assert (x.dtype, timestep.dtype, timestep[0]) == (DTYPES[precision], torch.float32, 999)
    assert x.is_contiguous(memory_format=torch.channels_last)
    expected = run_request(create_fixed_profile_engine(load_model(str(tiny_model_directory))), **FIELDS)
    assert get_max_rmse(images, expected) < 3


def test_deterministic_pixels_do_not_depend_on_other_requests(tiny_model):
    tiny_model.network.register_forward_hook(lambda module, inputs, output: output + 0.01 * len(output))
    engine, _ = create_graph_engine(tiny_model, deterministic=True)
    for fields, images in zip(MIXED_REQUESTS, run_batch(engine, MIXED_REQUESTS), strict=True):
        assert np.array_equal(images, run_request(engine, **fields)), fields


@torch.inference_mode()
def test_prepared_network_takes_any_batch_size_without_engine(tiny_model):
    inputs = make_example_inputs(tiny_model, (3, 8, 8), {}, 37)
    expected = tiny_model.network(**inputs)
    network = prepare_network(TorchRunner(tiny_model, FakeGraphDevice(), "fp32", deterministic=False), tiny_model)
    torch.testing.assert_close(network(**inputs), expected, atol=1e-4, rtol=1e-4)


def test_step_reads_no_tensor_values(tmp_path):
    """Meta tensors have no values, so an operation that would synchronize a GPU raises on them."""
    save_tiny_unet(tmp_path, num_class_embeds=3)
    model, device = load_model(str(tmp_path)), Device("meta")
    runner = TorchRunner(model, device, "bf16", deterministic=False)
    outputs = []
    model.network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    batch = InputBatch(model, device, (3, 8, 8), {"class_labels": torch.tensor(0)}, slot_count=4)
    runner.prepare(batch, BatchProfile(2, 2, 1)).result().run(batch.make_padding(4))
    assert [(output.is_meta, output.shape) for output in outputs] == [(True, (4, 3, 8, 8))]
