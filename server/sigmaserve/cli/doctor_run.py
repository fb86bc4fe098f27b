"""The implementation of `sigmaserve doctor`."""

import importlib.metadata
import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.engine.self_test import run_self_test
from sigmaserve.runners.cuda.compatibility import DriverError, query_gpus
from sigmaserve.runners.factory import create_backend, resolve_devices
from sigmaserve_models.loader.tiny import TINY_MODELS
from sigmaserve_models.utils.errors import SetupError, get_first_line


class _Finding(NamedTuple):
    subject: str
    text: str
    is_problem: bool = False


def run_doctor(compute: ComputeConfig) -> bool:
    """Print each finding as it is made. Return whether there is no problem."""
    problem_count = 0
    for subject, text, is_problem in _run_checks(compute):
        print(f"{'FAIL' if is_problem else 'ok':<6}{subject:<11}{text}", flush=True)
        problem_count += is_problem
    print(f"Problems found: {problem_count}." if problem_count else "No problems found.")
    return not problem_count


def _run_checks(compute: ComputeConfig) -> Iterator[_Finding]:
    yield _Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield _Finding("torch", f"{torch.__version__}, built {cuda}")
    yield from _check_driver(is_required=set(compute.devices) != {"cpu"})
    devices: tuple[str, ...] = ()
    try:
        devices = tuple(dict.fromkeys(resolve_devices(compute.devices)))
        yield _Finding("Devices", ", ".join(devices))
    except SetupError as error:
        yield _Finding("Devices", str(error), is_problem=True)
    yield from _check_compiler(is_required=any(device != "cpu" for device in devices))
    # An empty cache, because cached kernels would hide a broken compiler.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_dir:
        for device in devices:
            for name in TINY_MODELS:
                yield from _check_model(name, device, replace(compute, cache_dir=Path(cache_dir)))


def _check_driver(is_required: bool) -> Iterator[_Finding]:
    try:
        gpus = query_gpus()
    except DriverError as error:
        yield _Finding("Driver", f"{error}; reinstall the NVIDIA driver, or use --device cpu", is_required)
        return
    yield _Finding("Driver", gpus[0].driver if gpus else "no NVIDIA GPU is visible")
    for index, gpu in enumerate(gpus):
        capability = ".".join(map(str, gpu.capability)) if gpu.capability else "unknown"
        yield _Finding(f"GPU {index}", f"{gpu.name}, compute capability {capability}")


def _check_compiler(is_required: bool) -> Iterator[_Finding]:
    """Check what Triton needs to build a kernel's launcher, where Triton looks for it."""
    compiler = next(
        filter(None, map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])), None
    )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    triton = next((each.version for each in importlib.metadata.distributions(name="triton")), None)
    for subject, found, remedy in (
        ("Compiler", compiler, "install gcc, or set CC to a C compiler"),
        ("Python.h", header.exists() and str(header), "install Python's headers, such as Debian's python3-dev"),
        ("Triton", triton, "reinstall torch's CUDA build, which depends on it"),
    ):
        missing = f"not found; {remedy}" if is_required else "not found; only a GPU needs it"
        yield _Finding(subject, found or missing, is_problem=is_required and not found)


def _check_model(name: str, device: str, compute: ComputeConfig) -> Iterator[_Finding]:
    try:
        result = run_self_test(name, create_backend((device,), 0, compute))
    except Exception as error:
        yield _Finding("Self-test", f"{name} on {device}: {type(error).__name__}: {get_first_line(error)}", True)
        return
    subject = f"{name} on {device} ({result.served.runner}, {result.served.precision})"
    for message in result.fallbacks:
        yield _Finding("Self-test", f"{subject}: {message}", is_problem=True)
    comparison = f"RMSE {result.rmse:.2f} against plain fp32 torch; the limit is {result.max_rmse:g}"
    yield _Finding("Self-test", f"{subject}: {comparison}", is_problem=not result.rmse <= result.max_rmse)
