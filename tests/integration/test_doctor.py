"""`sigmaserve doctor`: as a process on the CPU, and in this process on the simulated CUDA device."""

import os
import subprocess

import pytest

from sigmaserve.cli import doctor_run
from sigmaserve.config import ComputeConfig
from sigmaserve.runners import factory, torch_runner
from testing.server import SIGMASERVE, get_environment
from testing.simulated_cuda import SimulatedCudaDevice

NVIDIA_SMI = """#!/bin/sh
case "$1" in *compute_cap) echo 7.0 ;; *) echo "535.104.05, Tesla V100" ;; esac
"""


def get_lines(output, status):
    return [" ".join(line.split()[1:]) for line in output.splitlines() if line.startswith(status)]


def test_self_test_passes_on_cpu_with_no_download():
    environment = get_environment() | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([SIGMASERVE, "doctor", "--device", "cpu"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result
    subjects = [line.split()[0] for line in get_lines(result.stdout, "ok")]
    assert {"torch", "Driver", "Compiler"} <= set(subjects)
    assert subjects.count("Self-test") == 2


def test_unusable_gpu_fails_and_names_torch_build(tmp_path):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = get_environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    result = subprocess.run([SIGMASERVE, "doctor", "--device", "auto"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1, result
    assert {"Driver 535.104.05", "GPU 0 Tesla V100, compute capability 7.0"} <= set(get_lines(result.stdout, "ok"))
    (problem,) = get_lines(result.stdout, "FAIL")
    assert problem.startswith("Devices Tesla V100")


@pytest.mark.parametrize("is_broken", [False, True])
def test_self_test_on_simulated_gpu_reports_each_fallback(monkeypatch, capsys, is_broken):
    kernels = pytest.importorskip("sigmaserve_models.modules.kernels")
    monkeypatch.setattr(torch_runner, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setenv("CC", "missing-compiler" if is_broken else "sh")
    with SimulatedCudaDevice() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(doctor_run, "resolve_devices", lambda requested: ("cuda:0",))
        backend = factory.create_gpu_backend(device, ComputeConfig(), has_bf16=True)
        patch.setattr(doctor_run, "create_backend", lambda *arguments: backend)
        if is_broken:
            patch.setattr(kernels, "add_bias", lambda x, bias, residual=None: x)
        assert doctor_run.run_doctor(ComputeConfig()) != is_broken
    expected = [
        "Compiler not found; install gcc, or set CC to a C compiler",
        "Self-test unet on cuda:0 (torch, bf16): Running without Triton kernels",
        "Self-test dit on cuda:0 (torch, bf16): Running without Triton kernels",
    ]
    problems = get_lines(capsys.readouterr().out, "FAIL")
    assert [line.partition(", which")[0] for line in problems] == (expected if is_broken else [])
