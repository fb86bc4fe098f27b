"""The Python library, compared with a server and run in an interpreter of its own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sigmaserve.library import Studio
from testing.images import image_to_base64, make_right_half_mask, make_smooth_image
from testing.server import get_environment, get_pixels

SCRIPT_HEADER = """
import sys, threading, torch
from sigmaserve.library import OwnNetwork, Studio

is_running = threading.Event()

class Network(torch.nn.Module):
    def forward(self, x, c_noise):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            raise NotImplementedError
        is_running.set()
        return x.tanh()

studio = Studio(OwnNetwork(Network(), prediction="edm", size=16), device="cpu", precision="fp32")
studio.generate(steps=2)
"""
SCRIPT_ENDINGS = {
    "idle": "",
    "just collected": "del studio",
    "busy": """
is_running.clear()
threading.Thread(target=lambda: studio.generate(n=2**14, steps=1000), daemon=True).start()
is_running.wait()
""",
}


def run_python(script):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=get_environment(), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_concurrent_calls_match_the_server(tiny_model_directory, multi_model_server, tmp_path):
    studio = Studio(tiny_model_directory, device="cpu")
    image, mask = make_smooth_image(20, 14), make_right_half_mask(20, 14)
    mask.save(tmp_path / "mask.png")
    inpainting = {"image": image, "mask": tmp_path / "mask.png", "seed": np.int64(3)}
    inpainting_json = {"image": image_to_base64(image), "mask": image_to_base64(mask), "seed": 3}
    requests = [{"seed": 1, "n": 3}, {"seed": 2, "sampler": "Euler a"}, inpainting, inpainting | {"strength": 0}]
    with ThreadPoolExecutor() as thread_pool:
        results = list(thread_pool.map(lambda fields: studio.generate(**fields), requests))
    for fields, images in zip(requests, results, strict=True):
        response = multi_model_server.generate(**fields | (inpainting_json if "image" in fields else {}))
        assert np.array_equal(np.stack(images), get_pixels(response))


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("sigmaserve.library", {"fastapi", "starlette"}),
        ("sigmaserve.api.server", {"torch"}),
        ("sigmaserve.api.app", {"torch"}),
    ],
)
def test_import_boundaries(module, forbidden):
    imported = set(run_python(f"import sys, {module}; print(*sys.modules)").split())
    assert module in imported
    assert not imported & forbidden


@pytest.mark.parametrize("state", SCRIPT_ENDINGS)
def test_interpreter_exits_cleanly(state):
    run_python(SCRIPT_HEADER + SCRIPT_ENDINGS[state])
