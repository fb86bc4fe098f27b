"""Whether the driver, the GPUs and the torch build fit together, and what to install if they do not."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sigmaserve_models.utils.errors import get_first_line

Capability = tuple[int, int]

_MIN_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.
_MIN_BLACKWELL_DRIVER = 570
_QUERY_TIMEOUT_SECONDS = 30


class Gpu(NamedTuple):
    """A GPU as the driver reports it, whether or not torch can use it."""

    name: str
    driver: str
    capability: Capability | None  # None if the driver is too old to report it.

    @property
    def driver_major(self) -> int:
        return int(self.driver.partition(".")[0])


class DriverError(Exception):
    """`nvidia-smi` is installed, but it fails."""


def query_gpus() -> list[Gpu]:
    """Return the GPUs that `nvidia-smi` lists: none if it is not installed, or if CUDA_VISIBLE_DEVICES hides all."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    gpus = []
    for index, line in enumerate(_run_nvidia_smi("--query-gpu=driver_version,name")):
        driver, _, name = line.partition(", ")
        gpus.append(Gpu(name, driver, _query_capability(index)))
    return gpus


def explain_unavailable(gpu: Gpu) -> str:
    """Return why torch finds no CUDA device although the driver lists `gpu`, and the remedy."""
    cuda, build = torch.version.cuda, f"torch {torch.__version__}"
    if not cuda:
        return f"{gpu.name} is present, but {build} has no CUDA support; {_recommend_build(gpu)}"
    if gpu.driver_major < (required := _MIN_DRIVERS.get(int(cuda.partition(".")[0]), 0)):
        cause = f"{gpu.name} has driver {gpu.driver}, but {build} for CUDA {cuda} needs {required} or newer"
        return f"{cause}; {_recommend_build(gpu)}"
    try:
        torch.cuda.init()
        cause = "it finds no device"
    except (RuntimeError, AssertionError) as error:
        cause = get_first_line(error)
    return f"{gpu.name} is present, but {build} cannot initialize CUDA ({cause}); check CUDA_VISIBLE_DEVICES"


def explain_unsupported(device: str) -> str | None:
    """Return why the torch build has no kernels for a device that it lists, and the remedy. None if it has them."""
    architectures = torch.cuda.get_arch_list() if torch.version.cuda else []  # ROCm has other names.
    if not architectures or _has_kernels(architectures, capability := torch.cuda.get_device_capability(device)):
        return None
    name = torch.cuda.get_device_name(device)
    # torch has initialized CUDA, so the driver is at least as new as this build needs.
    driver = _MIN_DRIVERS.get(int(str(torch.version.cuda).partition(".")[0]), max(_MIN_DRIVERS.values()))
    if capability >= (10, 0):
        driver = max(driver, _MIN_BLACKWELL_DRIVER)
    return (
        f"{device} ({name}) has compute capability {capability[0]}.{capability[1]}, but torch {torch.__version__} "
        f"has kernels only for {', '.join(architectures)}; {_recommend_build(Gpu(name, str(driver), capability))}"
    )


def _has_kernels(architectures: Sequence[str], capability: Capability) -> bool:
    """Machine code (sm_XY) runs on later minor versions of its major version, and PTX (compute_XY) on any later GPU."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _recommend_build(gpu: Gpu) -> str:
    """torch's builds for CUDA 12.6 cover compute capabilities 5.0 to 9.0, and those for 12.9 and 13.0 start at 7.5."""
    capability = gpu.capability or (7, 5)
    if capability < (5, 0):
        return "no supported torch build runs on this GPU"
    is_blackwell = capability >= (10, 0)
    if gpu.driver_major < (_MIN_BLACKWELL_DRIVER if is_blackwell else _MIN_DRIVERS[12]):
        return f"install NVIDIA driver {_MIN_DRIVERS[13]} or newer, then run `sigmaserve doctor`"
    if capability >= (7, 5) and gpu.driver_major >= _MIN_DRIVERS[13]:
        tag = "cu130"
    else:
        tag = "cu129" if is_blackwell else "cu126"
    return f"run `pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{tag}`"


def _query_capability(index: int) -> Capability | None:
    try:
        major, minor = _run_nvidia_smi("--query-gpu=compute_cap", f"--id={index}")[0].split(".")
        return int(major), int(minor)
    except (DriverError, ValueError, IndexError):  # Old drivers lack this field.
        return None


def _run_nvidia_smi(*arguments: str) -> list[str]:
    command = ["nvidia-smi", *arguments, "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(f"nvidia-smi failed: {error}") from None
    if result.returncode:
        output = " ".join((result.stdout + result.stderr).split())
        raise DriverError(f"nvidia-smi failed with exit code {result.returncode}: {output}")
    return result.stdout.strip().splitlines()
