"""On the simulated CUDA device: optimizations that raise or disagree with the plain path, and users' modules."""

import pytest
import torch
from torch import nn

from sigmaserve_models.families.custom import OwnNetwork
from testing.engines import (
    create_fixed_profile_engine,
    create_torch_engine,
    get_max_rmse,
    load_small_model,
    make_convolution_model,
    run_request,
)
from testing.images import make_smooth_image
from testing.simulated_cuda import SimulatedCudaDevice
from testing.tiny_pipelines import FAMILY_FACTORIES, save_pipeline
from tests.support.ordinary_network import OrdinaryNetwork

pytest.importorskip("triton")
from sigmaserve_models.modules import kernels

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")

FIELDS = {"seed": 0, "n": 3, "steps": 2}


def get_structure(model):
    roots = nn.ModuleList([model.network, *model.components.values()])
    return [type(module) for module in roots.modules()], [name for name, _ in roots.named_buffers()]


@pytest.fixture(scope="module")
def dit_directory(tmp_path_factory):
    save_pipeline(FAMILY_FACTORIES["dit"], directory := tmp_path_factory.mktemp("dit"))
    return directory


@pytest.mark.parametrize(
    ("directory", "is_faulty", "cause"),
    [
        ("tiny_model_directory", lambda x: True, "the network has relative error"),
        ("tiny_model_directory", lambda x: 1 / 0, "division by zero"),
        ("dit_directory", lambda x: True, "the VAE decoder has relative error"),
        ("dit_directory", lambda x: x.shape[1:] == (8, 8, 8), "the VAE encoder has relative error"),
    ],
    ids=["network", "exception", "decoder", "encoder"],
)
def test_faulty_kernel_restores_original_blocks(request, caplog, directory, is_faulty, cause):
    directory, fields = request.getfixturevalue(directory), FIELDS | {"image": make_smooth_image(16, 16)}
    expected = run_request(create_fixed_profile_engine(load_small_model(directory)), **fields)
    with SimulatedCudaDevice() as device, pytest.MonkeyPatch.context() as patch:
        group_norm = kernels.group_norm
        patch.setattr(
            kernels, "group_norm", lambda norm, x, *args, **kwargs: group_norm(norm, x, *args, **kwargs) + is_faulty(x)
        )
        model = load_small_model(directory, device.torch)
        structure = get_structure(model)
        images = run_request(create_torch_engine(model, device, deterministic=True), **fields)
    (warning,) = caplog.messages
    assert warning.startswith(f"Running without Triton kernels, which is slower: {cause}")
    assert get_structure(model) == structure
    assert get_max_rmse(images, expected) < 0.5
    assert device.replay_count > 0


@pytest.mark.parametrize("faulty_size", [1, 4])
def test_graph_that_disagrees_is_not_used(device, caplog, faulty_size):
    expected = run_request(create_fixed_profile_engine(make_convolution_model()), **FIELDS)
    capture = device.capture

    def capture_incorrectly(step, padding, pool):
        replay = capture(step, padding, pool)
        return (lambda step_inputs: None) if len(padding) == faulty_size else replay

    device.capture = capture_incorrectly
    engine = create_torch_engine(make_convolution_model(), device)
    (warning,) = caplog.messages
    assert f"without CUDA graphs, which is slower: the graph of batch_size={faulty_size} has relative error" in warning
    assert get_max_rmse(run_request(engine, **FIELDS), expected) < 0.5


@pytest.mark.parametrize(
    ("precision", "dtype", "max_rmse"), [("fp32", torch.float32, 0.5), ("bf16", torch.bfloat16, 2)]
)
def test_ordinary_user_module_runs_under_autocast_in_contiguous_layout(device, caplog, precision, dtype, max_rmse):
    network = OwnNetwork(OrdinaryNetwork(), prediction="edm", size=8)
    reference, model, output_dtypes = network.to_model(), network.to_model(), set()
    expected = run_request(create_fixed_profile_engine(reference), **FIELDS)
    model.network.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    structure = get_structure(model)
    assert get_max_rmse(run_request(create_torch_engine(model, device, precision), **FIELDS), expected) < max_rmse
    assert (output_dtypes, get_structure(model)) == ({dtype}, structure)
    assert device.replay_count > 0
    assert not caplog.messages


def test_user_module_on_cpu_runs_under_autocast_only_if_casting_fails():
    ordinary_model = OwnNetwork(OrdinaryNetwork(), prediction="edm", size=8).to_model()
    for model, dtype in ((ordinary_model, torch.float32), (make_convolution_model(), torch.bfloat16)):
        assert run_request(create_fixed_profile_engine(model, precision="bf16"), **FIELDS).shape == (3, 8, 8, 3)
        assert {weight.dtype for weight in model.network.parameters()} == {dtype}
