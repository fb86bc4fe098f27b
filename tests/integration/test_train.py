"""`sigmaserve train` as a process: from images to a served model, across kills, and under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sigmaserve_models.loader.trained import read_header
from testing.server import ROOT, SIGMASERVE, Server, get_pixels, wait_until
from tests.support.color_dataset import COLORS, save_color_dataset

TINY_OPTIONS = ("--batch-size", "4", "--size", "4", "--network-width", "16", "--device", "cpu", "--classes", "--flip")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return save_color_dataset(tmp_path_factory.mktemp("colors"))


@pytest.fixture(autouse=True)
def use_one_thread(monkeypatch):
    """While another test occupies a core, two threads would wait for each other after every small operation."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_defaults_learn_two_colors_and_their_labels(dataset, tmp_path):
    def get_color_fractions(**fields):
        images = get_pixels(server.generate(n=64, seed=0, **fields)).astype(float)
        return [(np.sqrt(((images - color) ** 2).mean(axis=(1, 2, 3))) < 20).mean() for color in COLORS.values()]

    model_path = tmp_path / "colors.safetensors"
    subprocess.run([SIGMASERVE, "train", dataset, "--out", model_path, "--steps", "600", "--classes"], check=True)
    filenames = {path.name for path in (tmp_path / "colors.training").iterdir()}
    assert filenames == {".lock", "loss.png", *(f"samples-{step}.png" for step in range(120, 601, 120))}
    with Server(model_path) as server:
        server.wait_until_ready()
        assert get_color_fractions(class_label="blue")[0] > 0.9
        assert get_color_fractions(class_label="red")[1] > 0.9
        unconditional = get_color_fractions(guidance=0)
    assert min(unconditional) > 0.2
    assert sum(unconditional) > 0.9


def test_killed_run_resumes_to_identical_file(dataset, tmp_path):
    command = [SIGMASERVE, "train", dataset, "--steps", "60", *TINY_OPTIONS, "--out"]
    expected_path, path = tmp_path / "expected.safetensors", tmp_path / "resumed.safetensors"
    subprocess.run([*command, expected_path], check=True)
    with subprocess.Popen([*command, path, "--checkpoint-seconds", "0"]) as process:
        wait_until(lambda: path.exists() and read_header(path).step >= 15)
        process.kill()
    assert read_header(path).step < 60
    resume_step = read_header(tmp_path / "resumed.training/state.safetensors").step
    stdout = subprocess.run([*command, path], check=True, capture_output=True, text=True).stdout
    assert f"from step {resume_step}." in stdout
    assert path.read_bytes() == expected_path.read_bytes()


def test_torchrun_ranks_resume_with_equal_weights_and_different_batches(dataset, tmp_path):
    def run_torchrun(**variables):
        torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "2"]
        loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        arguments = ["train", dataset, "--out", "two.safetensors", "--steps", "10", *TINY_OPTIONS]
        command = [*torchrun, *loopback, ROOT / "tests/support/record_rank_state.py", *arguments]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    assert run_torchrun(TEST_EXIT_AT_STEP="6").returncode != 0
    result = run_torchrun()
    assert result.returncode == 0, result.stderr
    assert "from step 4." in result.stdout
    first, second = (load_file(tmp_path / f"rank-{rank}.safetensors") for rank in (0, 1))
    assert not torch.equal(first.pop("batch"), second.pop("batch"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["denoiser.conv_out.weight"].any()
    assert read_header(tmp_path / "two.safetensors").settings["pictures"].startswith("300,")
