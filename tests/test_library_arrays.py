"""The library's arrays, trajectories, progress and `close`, and the modules that `OwnNetwork` takes."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, UNet2DModel

from sigmaserve.library import ApiError, OwnNetwork, SetupError, Studio
from testing.images import make_smooth_image
from tests.support.mixture import PRECONDITIONERS, make_exact_network
from tests.test_library import HookedNetwork

BETAS = torch.linspace(1e-4, 0.02, 1000)
UNET_CONFIG = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
UNET_CONFIG |= {"layers_per_block": 1, "norm_num_groups": 2}


class EagerModule(torch.nn.Module):
    """Runs in torch, which saves the conversion."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            raise NotImplementedError
        return self.module(*inputs)


class TableNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(1000, 1)

    def forward(self, x, timesteps):
        return x + self.table(timesteps)[..., None, None] / 100


def open_studio(module, **options):
    return Studio(OwnNetwork(module, **options), device="cpu", precision="fp32")


def run_ddim(predict, noise, steps):
    scheduler = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        with torch.no_grad():
            noise = scheduler.step(predict(noise, timestep.expand(len(noise))), timestep, noise).prev_sample
    return noise.numpy()


@pytest.fixture(scope="module")
def studio():
    with open_studio(HookedNetwork(), prediction="edm", size=16) as studio:
        yield studio


def test_array_rounds_to_the_image(studio):
    fields = {"n": 2, "seed": 1, "steps": 5}
    array = studio.generate(**fields, output="array")
    assert (array.shape, array.dtype) == ((2, 3, 16, 16), np.float32)
    assert np.array_equal(((array / 2 + 0.5).clip(0, 1) * 255).round().transpose(0, 2, 3, 1), studio.generate(**fields))


def test_trajectory_has_the_input_and_output_of_each_evaluation(studio):
    noise = torch.randn(3, 3, 16, 16, requires_grad=True)
    fields = {"sampler": "euler", "sigmas": [8, 2, 0.5], "noise": noise}
    final, (sigmas, states, denoised) = studio.generate(**fields, output="array", trajectory=True)
    assert sigmas.tolist() == [8, 2, 0.5]
    assert np.allclose(states[:, 0], noise.detach() * PRECONDITIONERS["edm"].get_init_noise_sigma(8), atol=1e-5)
    scalings = PRECONDITIONERS["edm"].get_scalings(sigmas)
    x, c_noise = torch.from_numpy(states[:, 1]), torch.full((3,), scalings.c_noise[1])
    output = make_exact_network(PRECONDITIONERS["edm"])(scalings.c_in[1] * x, c_noise)
    assert np.allclose(denoised[:, 1], scalings.c_skip[1] * x + scalings.c_out[1] * output, atol=1e-4)
    assert np.allclose(states[:, 2], denoised[:, 1] + (states[:, 1] - denoised[:, 1]) / 4, atol=1e-5)
    assert np.allclose(final, denoised[:, 2], atol=1e-6)


def test_batch_of_noise_equals_its_rows(studio):
    noise = np.random.default_rng(0).normal(size=(2, 3, 16, 16))
    expected = [studio.generate(noise=noise[index], seed=4 + index, eta=1, steps=3)[0] for index in range(2)]
    assert np.array_equal(studio.generate(noise=noise, seed=4, eta=1, steps=3), expected)
    with pytest.raises(ApiError, match="n=3 conflicts with noise, which has 2 rows"):
        studio.generate(noise=noise, n=3)


def test_progress_is_reported_in_the_calling_thread(studio, monkeypatch):
    calls, was_reported = [], threading.Event()

    def record_progress(finished_count, total_count):
        calls.append((finished_count, total_count, threading.get_ident()))
        if finished_count:
            was_reported.set()

    monkeypatch.setattr(HookedNetwork, "hook", lambda c_noise: c_noise.max() > -1 or was_reported.wait(60))
    studio.generate(n=2, steps=8, sampler="euler", on_progress=record_progress)
    counts = [count for count, *_ in calls]
    assert counts == sorted(set(counts))
    assert 0 < counts[-2] < counts[-1] == 16
    assert {call[1:] for call in calls} == {(16, threading.get_ident())}


def test_close_frees_the_model_and_ends_running_calls(monkeypatch):
    is_running = threading.Event()
    with ThreadPoolExecutor() as pool, open_studio(HookedNetwork(), prediction="edm", size=16) as studio:
        engine = weakref.ref(studio._service.executor._engine)
        monkeypatch.setattr(HookedNetwork, "hook", lambda c_noise: is_running.set())
        future = pool.submit(studio.generate, n=64, steps=1000)
        assert is_running.wait(60)
    assert engine() is None  # Although `future` keeps a traceback, as a notebook does.
    with pytest.raises(SetupError, match="closed"):
        future.result()
    with pytest.raises(SetupError, match="closed"):
        studio.generate()
    studio.close()


@pytest.mark.slow
def test_diffusers_unet_needs_no_wrapper(tmp_path):
    torch.manual_seed(0)
    unet = UNet2DModel((4, 6), in_channels=2, out_channels=2, **UNET_CONFIG)
    with pytest.raises(SetupError, match="needs betas"):
        open_studio(unet, prediction="epsilon")
    noise = torch.randn(2, 2, 4, 6)
    with open_studio(unet, prediction="epsilon", betas=BETAS) as studio:
        actual = studio.generate(noise=noise, sampler="ddim", steps=4, output="array", on_progress=min)
        with pytest.raises(SetupError, match="2 channels"):
            studio.fill(tmp_path, seeds=1)
        with pytest.raises(ApiError, match=r'2 channels\. Use output="array"'):
            studio.generate()
    np.testing.assert_allclose(actual, run_ddim(lambda *inputs: unet(*inputs).sample, noise, 4), rtol=1e-3, atol=0.02)


def test_subclass_of_a_unet_keeps_its_own_forward():
    class TensorUNet(UNet2DModel):
        def forward(self, x, c_noise):
            return super().forward(x, c_noise).sample

    unet, inputs = TensorUNet(**UNET_CONFIG), (torch.randn(1, 3, 4, 4), torch.ones(1))
    assert torch.allclose(OwnNetwork(unet, prediction="x0", size=4).to_model().network(*inputs), unet(*inputs))


def test_unet_with_a_learned_variance_takes_integer_timesteps():
    unet, x = UNet2DModel(4, out_channels=6, **UNET_CONFIG), torch.randn(1, 3, 4, 4)
    network = OwnNetwork(unet, prediction="epsilon", betas=BETAS, integer_timesteps=True).to_model().network
    assert torch.allclose(network(x, torch.tensor([7.4])), unet(x, 7).sample[:, :3], atol=1e-5)


def test_index_beyond_an_embedding_table_is_rejected():
    unet = UNet2DModel(4, num_class_embeds=2, **UNET_CONFIG)
    network = OwnNetwork(unet, prediction="epsilon", betas=BETAS, labels=("cat", "dog"))
    network.to_model()
    with pytest.raises(SetupError, match="guidable"):
        replace(network, guidable=True).to_model()
    with pytest.raises(SetupError, match="betas"):
        OwnNetwork(TableNetwork(), prediction="epsilon", size=4, betas=[0.01] * 1001, integer_timesteps=True).to_model()


def test_integer_timesteps_and_a_decoder():
    network, decoder, noise = TableNetwork(), torch.nn.ConvTranspose2d(5, 3, 2, stride=2), torch.randn(2, 5, 3, 4)
    options = {"prediction": "epsilon", "betas": BETAS, "size": (4, 3), "channels": 5}
    with pytest.raises(SetupError, match="integer_timesteps"):
        open_studio(network, **options)
    expected = decoder(torch.from_numpy(run_ddim(network, noise, 4))).detach()
    for each in (decoder, lambda x: decoder(x)):
        with open_studio(EagerModule(network), **options, integer_timesteps=True, decoder=each) as studio:
            fields = {"noise": noise, "sampler": "ddim", "steps": 4}
            np.testing.assert_allclose(studio.generate(**fields, output="array"), expected, atol=1e-3)
            assert studio.generate(**fields, on_progress=lambda *counts: None)[0].size == (8, 6)
            with pytest.raises(ApiError, match="cannot encode an image"):
                studio.generate(image=make_smooth_image(8, 6))
