"""Whole requests of every family on the simulated CUDA device, and the faults that the simulation must detect."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmaserve.protocol import RequestFailed
from sigmaserve.runners.cuda.compile import CompiledBlock
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, Plan
from testing.engines import (
    NATIVE_SIDE,
    create_fixed_profile_engine,
    create_torch_engine,
    get_max_rmse,
    load_small_model,
    make_convolution_model,
    make_request,
    run_request,
)
from testing.images import image_to_bytes, make_right_half_mask, make_smooth_image
from testing.simulated_cuda import DeviceMismatchError, SimulatedCudaDevice
from testing.tiny_pipelines import (
    FAMILY_FACTORIES,
    make_safety_checker,
    make_stable_diffusion,
    save_pipeline,
    save_tiny_unet,
)

pytest.importorskip("triton")
from sigmaserve_models.modules import kernels
from sigmaserve_models.modules.fused_blocks import FusedResnetBlock

pytestmark = pytest.mark.usefixtures("fixed_batch_profile")

STEP_COUNT = 3


def make_workload(engine):
    """Return requests with guidance and previews, a mask, and a second size, as far as the model supports them."""
    info = engine.served_models["model"].info
    optional = {"prompt": "a fox", "negative_prompt": "blur", "class_label": 1, "guidance": 3}
    fields = {name: value for name, value in optional.items() if name in info.accepted_inputs}
    fields |= {"steps": STEP_COUNT, "sampler": "ddim"}
    image, mask = make_smooth_image(NATIVE_SIDE, NATIVE_SIDE), make_right_half_mask(NATIVE_SIDE, NATIVE_SIDE)
    variants = [
        {"seed": 0, "n": 2, "stream": True, "eta": 0.5},
        # Empty prompts have the token count of warm-up, so this request replays a captured graph in every family.
        {"seed": 2, "image": image, "mask": mask} | {name: "" for name in fields if name.endswith("prompt")},
        *([{"seed": 3, "width": 24, "height": 8}] if info.resizable else []),
    ]
    requests = [make_request(engine, **fields | variant) for variant in variants]
    assert {request.rows_per_image for request in requests} == {2 if info.guidance_mode == "cfg" else 1}
    return requests


def run_workload(engine, requests):
    """Return the images by (request id, index), and the previews by (request id, index, evaluations)."""
    for request in requests:
        engine.add_request(request)
    images, previews = {}, {}
    while engine.has_unfinished_requests:
        output = engine.step()
        for event in output.events:
            assert not isinstance(event, RequestFailed), event
            images[event.request_id, event.index] = event.pixels
        previews |= {(each.request_id, each.index, each.evaluations): each.preview for each in output.progress}
    assert len(images) == sum(request.n for request in requests)
    return images, previews


def assert_matches_cpu(directory, make_requests=make_workload, max_rmse=0.5, precision="fp32", deterministic=False):
    """Run the same requests on the CPU and on the simulated device. Return the simulated model and previews."""
    reference = create_fixed_profile_engine(load_small_model(directory))
    requests = make_requests(reference)
    expected_images, expected_previews = run_workload(reference, requests)
    with SimulatedCudaDevice() as device:
        model = load_small_model(directory, device.torch, precision)
        engine = create_torch_engine(model, device, precision, deterministic)
        device.synchronizations.clear()
        warm_up_replay_count = device.replay_count
        images, previews = run_workload(engine, requests)
    assert device.replay_count >= warm_up_replay_count + STEP_COUNT
    assert device.synchronizations == []
    assert previews.keys() == expected_previews.keys()
    actual = images | previews
    for key, expected in (expected_images | expected_previews).items():
        if expected is None:
            assert actual[key] is None, key
        else:
            assert expected.std() > 1, f"{key} is blank, so the comparison would be vacuous"
            assert get_max_rmse(actual[key][None], expected[None]) < max_rmse, key
    return model, previews


def get_modules(model):
    return [module for root in (model.network, *model.components.values()) for module in root.modules()]


# Whole requests


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_FACTORIES)
def test_family_matches_cpu_with_fused_and_compiled_blocks(tmp_path, family, caplog):
    save_pipeline(FAMILY_FACTORIES[family], tmp_path)
    model, previews = assert_matches_cpu(tmp_path)
    assert len(previews) == 2 * (STEP_COUNT - 1)
    assert all(preview is not None for preview in previews.values())
    assert "Running without" not in caplog.text
    module_types = set(map(type, get_modules(model)))
    has_video_vae = family in ("qwen_image", "krea2")  # It has other blocks.
    assert (FusedResnetBlock in module_types) != has_video_vae
    assert (CompiledBlock in module_types) == (family != "latent_unet")
    assert [module for module in get_modules(model) if "forward" in vars(module)] == []


@pytest.mark.slow
def test_references_match_cpu_beside_a_plain_request(tmp_path):
    save_pipeline(FAMILY_FACTORIES["flux2_klein"], tmp_path)
    wide, tall = (image_to_bytes(make_smooth_image(*size)) for size in ((24, 16), (16, 24)))
    fields = {"prompt": "fox", "seed": 0, "steps": STEP_COUNT, "width": 16, "height": 16}
    variants = [{}, *({"reference_images": images} for images in ([wide], [tall], [wide, tall]))]
    assert_matches_cpu(tmp_path, lambda engine: [make_request(engine, **fields | variant) for variant in variants])


@pytest.mark.parametrize(
    ("precision", "deterministic", "max_rmse"), [("fp32", False, 0.5), ("fp32", True, 0.5), ("bf16", False, 4)]
)
def test_pixel_model_matches_cpu_with_plan_filters(tmp_path, precision, deterministic, max_rmse):
    save_tiny_unet(tmp_path, num_class_embeds=3)
    table = Plan.load(next(BUNDLED_PLAN_DIRECTORY.glob("*-4-9470f4e3c446.json"))).table
    assert table.corrections
    assert table.noise_filters
    assert table.output_filter.half_contrast

    def make_requests(engine):
        return [*make_workload(engine), replace(make_request(engine, seed=4, n=2, class_label=0), table=table)]

    model, _ = assert_matches_cpu(tmp_path, make_requests, max_rmse, precision, deterministic)
    assert FusedResnetBlock in map(type, get_modules(model))
    assert [module for module in get_modules(model) if "forward" in vars(module)] == []


@pytest.mark.slow
def test_inpainting_unet_with_safety_checker_matches_cpu(tmp_path):
    save_pipeline(lambda: make_stable_diffusion(safety_checker=make_safety_checker(2), in_channels=9), tmp_path)
    model, _ = assert_matches_cpu(tmp_path)
    assert model.info.has_safety_checker


# Planted faults

FAULTS = {
    "tensor constructor": (lambda x: x + torch.tensor([0.0], device=x.device), "blocking copy"),
    "new_tensor": (lambda x: x + x.new_tensor([0.0]), "blocking copy"),
    "item": (lambda x: x + 0 * x.max().item(), "item"),
    "branch on a value": (lambda x: x if x.isfinite().all() else 0 * x, "item"),
    "tolist": (lambda x: x + 0 * x.flatten().tolist()[0], "tolist"),
    "nonzero": (lambda x: x + 0 * len(x.nonzero()), "nonzero"),
    "list index": (lambda x: x[:, [0, 1, 2]], "host index"),
    "host tensor index": (lambda x: x[torch.arange(len(x))], "host index"),
    "boolean mask index": (lambda x: x + 0 * x[x > 0].sum(), "boolean mask index"),
    "blocking upload": (lambda x: x + torch.zeros(1).to(x.device), "blocking copy"),
    "blocking download": (lambda x: x + 0 * x.cpu().sum(), "blocking copy"),
    "async upload": (lambda x: x + torch.zeros(1).to(x.device, non_blocking=True), "host transfer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_step_that_cannot_be_captured_runs_eagerly(device, caplog, fault):
    """Each fault is an identity function, so no test on the CPU can detect it."""
    apply_fault, message = FAULTS[fault]
    x = torch.randn(2, 3, 4, 4)
    assert torch.equal(apply_fault(x), x)
    model, fields = make_convolution_model(), {"seed": 0, "n": 3, "steps": 2}
    expected = run_request(create_fixed_profile_engine(make_convolution_model()), **fields)
    model.network.register_forward_hook(lambda module, inputs, output: apply_fault(output))
    assert get_max_rmse(run_request(create_torch_engine(model, device), **fields), expected) < 0.5
    (warning,) = caplog.messages
    assert warning.startswith(f"Running without CUDA graphs, which is slower: {message}")
    assert device.replay_count == 0


def test_device_mismatch_in_step_fails_warm_up(device):
    model = make_convolution_model()
    model.network.register_forward_hook(lambda module, inputs, output: output + torch.zeros(output.shape[1:]))
    with pytest.raises(DeviceMismatchError, match="mixes devices"):
        create_torch_engine(model, device)


def test_device_mismatch_in_background_decoder_fails_warm_up(tmp_path):
    save_pipeline(FAMILY_FACTORIES["latent_unet"], tmp_path)
    with SimulatedCudaDevice() as device:
        model = load_small_model(tmp_path, device.torch)
        decode, thread_names = model.decode, []

        def decode_with_host_tensor(x):
            thread_names.append(threading.current_thread().name)
            return decode(x + torch.zeros(x.shape) if thread_names[-1] == "decode_0" else x)

        model.decode = decode_with_host_tensor
        with pytest.raises(DeviceMismatchError):
            create_torch_engine(model, device)
    assert thread_names[-1] == "decode_0"


def test_kernels_reject_host_tensors_and_strided_vectors(device):
    x, bias = device.upload(torch.zeros(1, 2, 3)), device.upload(torch.zeros(4))
    with pytest.raises(DeviceMismatchError):
        kernels.add_bias(x, torch.zeros(2))
    with pytest.raises(AssertionError, match="stride"):
        kernels.add_bias(x, bias[::2])


# The simulation's semantics


def test_host_scalar_is_accepted_only_where_cuda_accepts_it(device):
    x, scalar = device.upload(torch.ones(())), torch.tensor(2.0)
    assert (x * scalar).item() == 2
    for operation in (lambda: torch.stack([x, scalar]), lambda: scalar.add_(x)):
        with pytest.raises(DeviceMismatchError):
            operation()


def test_synchronization_outside_capture_is_recorded_in_every_thread(device):
    with ThreadPoolExecutor(1, "background") as executor:
        assert executor.submit(lambda: torch.arange(3, device=device.torch).tolist()).result() == [0, 1, 2]
    assert device.synchronizations == [("background_0", "tolist")]


def test_replay_repeats_operations_without_python_state(device):
    total, settings = device.upload(torch.zeros(1)), {"scale": 1}
    replay = device.capture(lambda step_inputs: total.add_(settings["scale"] * step_inputs), torch.zeros(1))
    settings["scale"] = 100
    for value in (2.0, 3.0):
        replay(torch.tensor([value]))
    assert total.item() == 5


def test_download_is_invalid_until_complete(device):
    download = device.download(device.upload(torch.ones(2)))
    assert not download.is_done()
    assert not download.tensor.any()
    download.wait()
    assert download.tensor.all()


def test_live_bytes_count_each_storage_once_up_to_capacity():
    with SimulatedCudaDevice(capacity_bytes=1000) as device:
        tensor = torch.zeros(200, device=device.torch)
        view = tensor[:10]
        del tensor
        assert device.get_memory_bytes() == 800
        with pytest.raises(torch.OutOfMemoryError, match="capacity_bytes=1000"):
            torch.zeros(51, device=device.torch)
        del view
        assert (device.live_bytes, device.peak_bytes) == (0, 800)


# Memory


def test_capacity_limits_batch_size_without_changing_pixels(tiny_model_directory, monkeypatch):
    def generate_images(capacity_bytes):
        with SimulatedCudaDevice() as device:
            model = load_small_model(tiny_model_directory, device.torch)
            device.limit_memory(capacity_bytes)  # The planner's reserves exceed it, so it applies after loading.
            engine = create_torch_engine(model, device)
            images, _ = run_workload(engine, [make_request(engine, seed=0, n=4, steps=STEP_COUNT)])
        pixels = np.stack([images[key] for key in sorted(images)])
        return pixels, engine.served_models["model"].profile.max_batch_size, device.peak_bytes

    expected, unlimited_batch_size, peak_bytes = generate_images(2**40)
    actual, limited_batch_size, _ = generate_images(peak_bytes - 2**16)  # Less than the activations of two rows.
    assert (unlimited_batch_size, limited_batch_size) == (4, 2)
    assert get_max_rmse(actual, expected) < 0.5


@pytest.mark.slow
def test_unload_frees_all_device_memory(tmp_path):
    save_pipeline(FAMILY_FACTORIES["stable_diffusion"], tmp_path)
    with SimulatedCudaDevice() as device:
        engine = create_torch_engine(load_small_model(tmp_path, device.torch), device)
        run_workload(engine, make_workload(engine))
        assert device.live_bytes > 0
        engine.unload_model("model")
        gc.collect()
        assert device.live_bytes == 0
