"""The commands resume output directories and training runs that version 0.1.0 left incomplete."""

import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from sigmaserve_models.loader.trained import read_header
from testing.server import SIGMASERVE, Server, get_environment, get_pixels
from tests.support.stored_formats import FORMATS, TRAINED_MODEL, assert_directory_resumes

COMPUTE_OPTIONS = "--device", "cpu", "--precision", "fp32"
INTERRUPTED_RUN = FORMATS / "interrupted-training-1"  # Killed after the checkpoint at step 12 of 20.


def run_command(*arguments):
    subprocess.run([SIGMASERVE, *arguments, *COMPUTE_OPTIONS], env=get_environment(), check=True, timeout=300)


def load_weight_vector(path):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("hub-model", ["google/ddpm-cifar10-32"]),
        ("inpainting", [TRAINED_MODEL, "--image", FORMATS / "inputs/image.png", "--mask", FORMATS / "inputs/mask.png"]),
    ],
    ids=["hub-model", "inpainting"],
)
def test_output_directory_resumes(tmp_path, name, arguments):
    def generate_seeds(output_directory, seeds):
        run_command("generate", *arguments, "--out", output_directory, "--seeds", seeds)

    assert_directory_resumes(name, tmp_path / "output", generate_seeds)


def test_interrupted_training_run_resumes_and_is_served(tmp_path):
    shutil.copytree(INTERRUPTED_RUN, tmp_path, dirs_exist_ok=True)
    model_path = tmp_path / "model.safetensors"
    options = "--steps", "20", "--batch-size", "4", "--learning-rate", "0.002", "--classes", "--flip"
    run_command("train", tmp_path / "data.npz", "--out", model_path, "--init", TRAINED_MODEL, *options)

    assert read_header(model_path).step == 20
    assert not (tmp_path / "model.training/state.safetensors").exists()
    # A run that restarted from step 0 would reach the same weights, but would rewrite this file.
    first_samples = "model.training/samples-04.png"
    assert (tmp_path / first_samples).stat().st_mtime_ns == (INTERRUPTED_RUN / first_samples).stat().st_mtime_ns

    # Other processors round differently, so the tolerance is relative to the update of the last eight steps.
    checkpoint_path = INTERRUPTED_RUN / "model.safetensors"
    expected = load_weight_vector(INTERRUPTED_RUN / "uninterrupted.safetensors")
    update_norm = torch.dist(load_weight_vector(checkpoint_path), expected)
    assert torch.dist(load_weight_vector(model_path), expected) < 0.05 * update_norm

    with Server(f"resumed={model_path}", f"checkpoint={checkpoint_path}", *COMPUTE_OPTIONS) as server:
        server.wait_until_ready()
        for name in ("resumed", "checkpoint"):
            assert get_pixels(server.generate(model=name, class_label="1", seed=0)).shape == (1, 4, 4, 3)
