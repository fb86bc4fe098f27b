import functools
import gc
import importlib.util
import json
import os
import signal

# Two test processes share the cores, so idle OpenMP threads must sleep, not spin. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import settings

# Triton reads this on import. Its interpreter runs kernels in NumPy.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

import sigmaserve  # noqa: F401  It disables OpenVINO's telemetry, so it must be imported first.
from sigmaserve.config import DEFAULT_MODEL
from sigmaserve_models.loader.load import load_model
from testing.server import API_KEY, Server
from testing.tiny_pipelines import make_safety_checker, make_stable_diffusion, save_pipeline, save_tiny_unet
from tests.support.controlnets import ControlNetCase
from tests.support.request_loras import LoraCase

# A shell's background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_collection_finish():
    """As a worker does, exclude the imported modules, which would add half a second to each full collection."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports leaked objects at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Isolates the tests, and the servers that they start, from the user's cache, plans and jobs."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGMASERVE_CACHE_DIR", str(directory))
        patch.setenv("SIGMASERVE_PLAN_DIR", str(directory / "plans"))
        patch.setattr("sigmaserve.config.user_cache_path", lambda name: directory)
        patch.setenv("SIGMASERVE_JOB_STORE", f"sqlite:///{directory}/jobs.sqlite")
        patch.setattr("sigmaserve.config.user_data_path", lambda name: directory)
        yield directory


@pytest.fixture(scope="module", autouse=True)
def compile_few_buckets(request):
    """Each batch size of a tiny network costs a compilation. Only the runner's own tests need the largest ones."""
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("openvino") and request.path.name != "test_openvino_runner.py":
            patch.setattr("sigmaserve.runners.openvino.runner._MAX_BATCH_SIZE", 4)
        yield


@pytest.fixture(scope="session")
def real_model():
    return load_model(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny"
    save_tiny_unet(directory)
    return directory


@pytest.fixture(scope="session")
def multi_model_server(tiny_model_directory, tmp_path_factory):
    """A server with an API key and four models: unconditional, class-conditional, text, and always flagged."""
    root = tmp_path_factory.mktemp("multi_model")
    save_tiny_unet(root / "pets", num_class_embeds=3)
    index = json.loads((root / "pets/model_index.json").read_text())
    (root / "pets/model_index.json").write_text(json.dumps(index | {"id2label": {"0": "cat", "1": "dog"}}))
    save_pipeline(make_stable_diffusion, root / "text")
    save_pipeline(lambda: make_stable_diffusion(safety_checker=make_safety_checker(-2)), root / "filtered")
    (root / "models.toml").write_text("[text]\ndefaults = { steps = 4 }\n[filtered]\ndefaults = { steps = 4 }")
    models = tiny_model_directory, root / "pets", root / "text", root / "filtered"
    options = "--settings", root / "models.toml", "--device", "cpu", "--max-queue", 70
    with Server(*models, *options, api_key=API_KEY) as server:
        yield server.wait_until_ready(timeout=300)


@pytest.fixture(scope="session")
def get_lora_case(tmp_path_factory):
    """A function from a family to its shared `LoraCase`."""
    return functools.cache(lambda family: LoraCase(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def get_controlnet_case(tmp_path_factory):
    """A function from a family to its shared `ControlNetCase`."""
    return functools.cache(lambda family: ControlNetCase(family, tmp_path_factory.mktemp(family)))
