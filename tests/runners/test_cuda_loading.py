"""Loading and unloading beside running requests on a real GPU: compilation, capture and graph pools."""

import pytest
import torch

from benchmarks.weights import save_random_cifar_unet
from sigmaserve.config import ComputeConfig
from sigmaserve.runners.factory import create_backend
from testing.engines import get_max_rmse
from testing.tiny_pipelines import make_sd3, make_stable_diffusion, save_pipeline
from tests.support.threaded_worker import ThreadedWorker

pytestmark = pytest.mark.cuda


def test_models_compile_and_capture_while_another_serves(tmp_path, caplog):
    torch.compiler.reset()
    save_pipeline(make_stable_diffusion, tmp_path / "serving")
    save_pipeline(make_sd3, tmp_path / "compiled")
    large_directory = save_random_cifar_unet(tmp_path / "large")
    fields = {"prompt": "a fox", "seed": 0, "steps": 4}
    requests = [fields | {"model": "serving"}, fields | {"model": "serving", "width": 24}]  # A graph, and eager mode.
    with ThreadedWorker(create_backend(("cuda:0",), 0, ComputeConfig(precision="fp32"))) as worker:
        worker.load_model("serving", tmp_path / "serving")
        expected_images = [worker.generate(**each) for each in requests]
        with worker.generate_continuously(requests) as images:
            worker.load_model("compiled", tmp_path / "compiled")
            reserved_bytes = worker.engine.get_memory_bytes()
            worker.load_model("large", large_directory)
            model_bytes = worker.engine.get_memory_bytes() - reserved_bytes
            worker.unload_model("large")
            assert worker.engine.get_memory_bytes() - reserved_bytes < model_bytes / 4
        for results, expected in zip(images, expected_images, strict=True):
            assert len(results) > 3
            assert max(get_max_rmse(image, expected) for image in results) <= 1

        loaded_beside_traffic = worker.generate(**fields, model="compiled")
        worker.unload_model("compiled")
        worker.load_model("compiled", tmp_path / "compiled")
        assert get_max_rmse(worker.generate(**fields, model="compiled"), loaded_beside_traffic) <= 1
        assert get_max_rmse(worker.generate(**requests[0]), expected_images[0]) <= 1
    assert "Running without" not in caplog.text
    assert "still in use" not in caplog.text
