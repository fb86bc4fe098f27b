"""The server and the train command on a real GPU."""

import subprocess

import numpy as np
import pytest

from sigmaserve.library import Studio
from testing.engines import get_max_rmse
from testing.images import base64_to_image, image_to_base64, make_smooth_image
from testing.server import SIGMASERVE, Server, get_environment, get_pixels

pytestmark = pytest.mark.cuda


def test_server_generates_previews_and_inverts_on_gpu(tiny_model_directory):
    with Server(tiny_model_directory, "--device", "cuda:0") as server:
        assert get_pixels(server.wait_until_ready().generate(n=2)).shape == (2, 8, 8, 3)
        assert server.client.get("/models").json()["models"][0]["devices"] == ["cuda:0"]
        previews = [data["preview"] for name, data in server.stream_events(steps=200) if name == "progress"]
        assert {base64_to_image(preview).size for preview in previews} == {(8, 8)}
        inversion = server.client.post("/invert", json={"image": image_to_base64(make_smooth_image(8, 8))}).json()
        assert get_pixels(server.generate(**inversion["parameters"], noise=inversion["noise"])).shape == (1, 8, 8, 3)


def test_model_trained_on_gpu_reproduces_its_data(tmp_path):
    color, checkpoint = (220, 40, 30), tmp_path / "red.safetensors"
    np.savez(tmp_path / "red.npz", np.full((8, 16, 16, 3), color, np.uint8))
    options = "--out", checkpoint, "--steps", "300", "--device", "cuda:0"
    subprocess.run([SIGMASERVE, "train", tmp_path / "red.npz", *options], env=get_environment(), check=True)
    images = np.stack(Studio(checkpoint, device="cuda:0").generate(n=8, seed=0))
    assert get_max_rmse(images, np.array(color)) < 20
