"""The body of `sigmaserve inspect`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sigmaserve.config import ComputeConfig
from sigmaserve.runners.base import Device
from sigmaserve.runners.factory import create_backend, create_gpu_backend, resolve_devices
from sigmaserve.settings_file import find_model_spec
from sigmaserve_models.loader.inspection import describe_source
from sigmaserve_models.loader.load import convert_errors
from sigmaserve_models.loader.placement import FreeMemory, get_free_memory
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import Lora, ModelSpec, Quantization


def select_spec(model: str, settings_path: Path | None, loras: Sequence[str], quantization: Quantization) -> ModelSpec:
    spec = find_model_spec(model, settings_path, ModelSpec("", quantization=quantization))
    return replace(spec, loras=(*spec.loras, *map(Lora.parse, loras)))


def print_report(spec: ModelSpec, compute: ComputeConfig) -> None:
    placement, free = _get_target(compute)
    with convert_errors(spec):
        for line in describe_source(spec, placement, free):
            # Keys and metadata come from the file, and must not control the terminal.
            print("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line), flush=True)


def _get_target(compute: ComputeConfig) -> tuple[Placement, FreeMemory]:
    """Return this machine's first device, or a GPU with bf16 that has the budget free."""
    if compute.max_device_memory is None or set(compute.devices) == {"cpu"}:
        placement = create_backend(resolve_devices(compute.devices)[:1], 0, compute).placement
        return placement, get_free_memory(placement)
    placement = create_gpu_backend(Device("cuda"), compute, has_bf16=True).placement
    return placement, FreeMemory(int(compute.max_device_memory * 1e9), get_free_memory(Placement()).host_bytes)
