"""The Python library, with the engine in the test's process."""

import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from sigmaserve.library import ApiError, ModelSpec, OwnNetwork, SetupError, Studio, settings_of
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS
from testing.images import make_smooth_image
from testing.server import wait_until
from tests.support.mixture import MEAN, PRECONDITIONERS, VARIANCE, make_exact_network


class ExactNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, c_noise):
        return self.gain * make_exact_network(PRECONDITIONERS["edm"])(x, c_noise)


class BranchingNetwork(ExactNetwork):
    def forward(self, x, c_noise):
        return super().forward(x, c_noise) if c_noise.max() > -1 else 5 + 0 * x


class WrongShapeNetwork(ExactNetwork):
    def forward(self, x, c_noise):
        return x[:, :1]


class HookedNetwork(ExactNetwork):
    """Cannot be traced, so `hook(c_noise)` runs in every forward pass. Copies of the module share the hook."""

    hook = None

    def forward(self, x, c_noise):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            raise NotImplementedError("the hook requires eager execution")
        if HookedNetwork.hook:
            HookedNetwork.hook(c_noise)
        return super().forward(x, c_noise)


def create_studio(module):
    return Studio(OwnNetwork(module, prediction="edm", size=16), device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def studio():
    return create_studio(ExactNetwork())


@pytest.fixture(scope="module")
def hooked_studio():
    return create_studio(HookedNetwork())


def test_pil_image_gives_the_same_pixels_as_its_file(studio, tmp_path):
    exif, tags = Image.Exif(), ExifTags.Base
    exif.update({tags.Orientation: 6, tags.ImageWidth: 4000, tags.ImageLength: 3000})  # Rotated, with a stale size.
    make_smooth_image(16, 12).save(tmp_path / "rotated.jpg", exif=exif)
    make_smooth_image(16, 12).quantize(4).save(tmp_path / "palette.png", transparency=0)
    for path in (tmp_path / "rotated.jpg", tmp_path / "palette.png"):
        with Image.open(path) as image:
            assert np.array_equal(*(studio.generate(image=source, strength=0)[0] for source in (image, path)))


def test_settings_and_inversion_reproduce_an_image(studio):
    images = studio.generate(n=3, seed=7, sampler="ddim", steps=20)
    assert np.array_equal(studio.generate(**settings_of(images[2]))[0], images[2])
    assert settings_of(make_smooth_image(4, 4)) is None
    fields = studio.invert(images[0], steps=100)
    (reconstruction,) = studio.generate(**fields)
    assert np.abs(np.asarray(reconstruction, float) - images[0]).mean() < 3
    assert np.array_equal(studio.generate(**fields | {"noise": torch.tensor(fields["noise"])})[0], reconstruction)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampler": "heun", "eta": 1}, "eta"),
        ({"stream": True}, "stream"),
        ({"timeout": 5}, "timeout"),
        ({"image": "missing.png"}, "image"),
        ({"n": 2**16 + 1}, "n"),
    ],
)
def test_invalid_field_is_rejected(studio, tmp_path, fields, param):
    with pytest.raises(ApiError) as rejection:
        studio.generate(**fields)
    assert rejection.value.param == param
    with pytest.raises(SetupError, match=rf"\b{param}\b"):
        studio.fill(tmp_path, 0, **fields)


def test_server_queue_limits_do_not_apply(studio):
    with ThreadPoolExecutor() as thread_pool:
        results = thread_pool.map(lambda seed: studio.generate(seed=seed, n=1100, steps=1), range(2))
        assert [len(images) for images in results] == [1100, 1100]


@pytest.mark.slow
def test_model_defaults_are_parsed_and_validated(tiny_model_directory):
    def load_studio(**defaults):
        return Studio(ModelSpec(str(tiny_model_directory), defaults=defaults), device="cpu")

    settings = settings_of(load_studio(sampler="Heun", num_inference_steps=3).generate()[0])
    assert (settings["sampler"], settings["steps"]) == ("heun", 3)
    for defaults, param in [({"seed": 1}, "seed"), ({"steps": 1001}, "steps")]:
        with pytest.raises(SetupError, match=param):
            load_studio(**defaults)


def test_wrong_output_shape_is_rejected():
    with pytest.raises(SetupError, match="shape"):
        create_studio(WrongShapeNetwork())


@pytest.mark.parametrize("sampler", sorted(SAMPLER_OPTIONS.keys() - {"lcm"}))
def test_own_network_supports_every_sampler(studio, sampler):
    values = np.stack(studio.generate(sampler=sampler, steps=150, n=4, seed=0)) / 127.5 - 1
    assert values.mean() == pytest.approx(MEAN, abs=0.03)
    assert values.var() == pytest.approx(VARIANCE, rel=0.15)


def test_callers_module_is_not_modified():
    module = ExactNetwork()
    create_studio(module).generate(steps=2)
    assert (module.gain.item(), module.gain.requires_grad, module.training) == (1, True, True)


def test_studio_works_inside_a_running_event_loop(studio, tmp_path):
    async def run_notebook_cell():
        studio.fill(tmp_path, range(20), steps=4)
        return studio.generate(seed=0, n=20, steps=4)

    with ThreadPoolExecutor() as thread_pool:  # Playwright may leave a loop running in the main thread.
        expected = thread_pool.submit(asyncio.run, run_notebook_cell()).result()
    with np.load(tmp_path / "images.npz") as archive:
        assert np.array_equal(archive["arr_0"], np.stack(expected))


def test_fill_with_a_source_image_resumes_only_with_the_same_image(studio, tmp_path):
    image = make_smooth_image(16, 16)
    for seeds in ("0", "0-1"):
        studio.fill(tmp_path, seeds, image=image, steps=4)
    with Image.open(tmp_path / "images/1.png") as actual:
        assert np.array_equal(actual, studio.generate(image=image, steps=4, seed=1)[0])
    with pytest.raises(SetupError, match="image"):
        studio.fill(tmp_path, "0-2", image=make_smooth_image(16, 16, seed=1), steps=4)


def test_fill_decodes_the_prompts_file_with_encoding(studio, tmp_path):
    (prompts_path := tmp_path / "prompts.txt").write_text("café", encoding="cp1252")
    with pytest.raises(SetupError, match="--encoding"):
        studio.fill(tmp_path, 0, prompts=prompts_path)
    with pytest.raises(SetupError, match="has no text encoder"):
        studio.fill(tmp_path, 0, prompts=prompts_path, encoding="cp1252")


def test_data_dependent_branch_falls_back_to_torch(studio, caplog):
    fields = {"sigmas": [1, 0.01], "sampler": "euler", "seed": 0}
    (image,) = create_studio(BranchingNetwork()).generate(**fields)
    assert "torch" in caplog.text
    assert np.mean(image) > np.mean(studio.generate(**fields)[0]) + 3


@pytest.mark.parametrize(("raised", "expected"), [(IndexError, IndexError), (SystemExit, RuntimeError)])
def test_network_exception_reaches_caller_and_studio_stays_usable(hooked_studio, monkeypatch, raised, expected):
    def raise_at_one_sigma(c_noise):
        if (c_noise == 0.5).any():
            raise raised("a bug")

    monkeypatch.setattr(HookedNetwork, "hook", raise_at_one_sigma)
    before = hooked_studio.generate(steps=2, seed=0)
    for _ in range(2):
        with pytest.raises(expected, match="a bug"):
            hooked_studio.generate(sigmas=[np.exp(2)], n=3)
        assert np.array_equal(hooked_studio.generate(steps=2, seed=0), before)


def test_threads_share_batches(hooked_studio, monkeypatch):
    service, both_queued = hooked_studio._service, threading.Event()

    def count_shared_steps():
        get_value = service.metrics.registry.get_sample_value
        return get_value("sigmaserve_batch_size_count") - get_value("sigmaserve_batch_size_bucket", {"le": "1.0"})

    monkeypatch.setattr(HookedNetwork, "hook", lambda c_noise: both_queued.wait(60))
    count_before = count_shared_steps()
    with ThreadPoolExecutor() as thread_pool:
        futures = [thread_pool.submit(hooked_studio.generate, sampler="euler", steps=20) for _ in range(2)]
        wait_until(lambda: len(service.executor.dispatcher.requests) == 2)
        hooked_studio._call(lambda: asyncio.sleep(0))  # The event loop has now dispatched both.
        both_queued.set()
        assert [len(future.result()) for future in futures] == [1, 1]
    assert count_shared_steps() > count_before


@pytest.mark.parametrize("method", ["generate", "fill"])
def test_ctrl_c_aborts_the_request(hooked_studio, monkeypatch, tmp_path, method):
    interrupted, steps = threading.Event(), []

    def interrupt_first_step(c_noise):
        steps.append(c_noise)
        if len(steps) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(60)

    monkeypatch.setattr(HookedNetwork, "hook", interrupt_first_step)
    arguments = (tmp_path, 0) if method == "fill" else ()
    # A shell starts background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            getattr(hooked_studio, method)(*arguments, sampler="euler", steps=1000)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        interrupted.set()
    getattr(hooked_studio, method)(*arguments, sampler="euler", steps=2)  # `fill` must have unlocked its directory.
    assert len(steps) == 1 + 2


@pytest.mark.slow
def test_garbage_collection_frees_the_threads_and_the_engine(tmp_path):
    threads_before = set(threading.enumerate())
    studio = create_studio(ExactNetwork())
    studio.generate(image=make_smooth_image(16, 16), steps=2)
    studio.fill(tmp_path, 0, steps=2)
    with pytest.raises(ApiError):
        studio.generate(n=2**17)
    engine = weakref.ref(studio._service.executor._engine)
    assert set(threading.enumerate()) - threads_before
    del studio

    def is_freed():
        gc.collect()
        return engine() is None and set(threading.enumerate()) <= threads_before

    wait_until(is_freed, timeout=30)
