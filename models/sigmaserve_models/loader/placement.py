"""The device and dtype of each component, and the memory that is free for them."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from sigmaserve_models.families.components import Config
from sigmaserve_models.model import PREFER_BF16, AutoDtypes, AutoPlacement, Placement

# On the CPU a smaller model is loaded in fp32, and its runner casts only the layers that gain from half precision.
MIN_HALF_PRECISION_PARAMETERS = 2**26
DRIVER_BYTES = 2**29  # What CUDA later allocates outside torch's allocator: kernels, library handles and graphs.
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


class FreeMemory(NamedTuple):
    device_bytes: int
    host_bytes: int
    reserved_bytes: int = 0  # What the loaded models hold on the device. Their graphs may exceed their plans.


def select_placement(
    component: str, config: Config, requested: Placement, parameter_count: int, auto_dtypes: AutoDtypes = PREFER_BF16
) -> Placement:
    """Return the device and dtype of one component. `parameter_count` is that of the whole model."""
    overflows_in_fp16 = component == "vae" and config.get("force_upcast", True)  # As SDXL's VAE does.
    if isinstance(requested, AutoPlacement):
        candidates = (dtype for dtype in auto_dtypes if not (overflows_in_fp16 and dtype == torch.float16))
        return Placement(requested.device, requested.select_dtype(candidates))
    is_small_cpu_model = requested.device == "cpu" and parameter_count < MIN_HALF_PRECISION_PARAMETERS
    overflows = overflows_in_fp16 and requested.dtype == torch.float16
    return Placement(requested.device, torch.float32) if is_small_cpu_model or overflows else requested


def get_free_memory(placement: Placement) -> FreeMemory:
    """Return what a new model can allocate now."""
    host_bytes = _get_free_host_memory()
    if placement.device == "cpu":
        host_bytes += sum(usage.device_bytes for usage in placement.evicted)
        return FreeMemory(host_bytes, host_bytes)
    torch.cuda.empty_cache()
    device_bytes = torch.cuda.mem_get_info(placement.device)[0] - DRIVER_BYTES
    reserved_bytes = torch.cuda.memory_reserved(placement.device)
    if placement.evicted:
        device_bytes, reserved_bytes = device_bytes + reserved_bytes, 0
    return FreeMemory(device_bytes, host_bytes + sum(usage.host_bytes for usage in placement.evicted), reserved_bytes)


def _get_free_host_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or contains "max".
        free = min(free, int(_CGROUP_MEMORY_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free
