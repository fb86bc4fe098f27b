"""Resolves the options `--device` and `--precision`, and creates the matching runners."""

import logging
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.runners.base import Device, Runner, supports_bf16
from sigmaserve.runners.cuda.compatibility import DriverError, explain_unavailable, explain_unsupported, query_gpus
from sigmaserve.runners.cuda.device import CudaDevice
from sigmaserve.runners.torch_runner import DTYPES, TorchRunner
from sigmaserve_models.model import AutoPlacement, Model, Placement
from sigmaserve_models.modules.quantized import has_quantized_layers
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.file_hashes import set_hash_cache_directory

log = logging.getLogger(__name__)

_CPU_HINT = "To serve without the GPU, use --device cpu"


class Backend(NamedTuple):
    placement: Placement
    create_runner: Callable[[Model], Runner]


def resolve_devices(requested: tuple[str, ...]) -> tuple[str, ...]:
    """Return one device for each worker. `cuda` means every GPU, and so does `auto` unless the machine has none."""
    if requested and set(requested) == {"cpu"}:
        return requested
    option, is_auto = f"--device {','.join(requested)}", requested == ("auto",)
    if not (is_auto or (requested and all(re.fullmatch(r"cuda(:\d+)?", name) for name in requested))):
        # With both CPUs and GPUs, an image's pixels would depend on which worker computed it.
        raise SetupError(f"{option} must be auto, cpu, cuda, or a list of one device type such as cuda:0,cuda:1")
    gpus = tuple(f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available()))
    if not gpus:
        cause = "no working GPU was found" if torch.version.cuda else "this build of torch has no CUDA support"
        try:
            if unusable_gpus := query_gpus():
                raise SetupError(f"{explain_unavailable(unusable_gpus[0])}. {_CPU_HINT}")
        except DriverError as error:  # Machine images with no GPU often have the driver's tools.
            cause = str(error)
            if is_auto:
                log.warning("Using the CPU, because %s", cause)
        if is_auto:
            return ("cpu",)
        raise SetupError(f"{option} needs a GPU, but {cause}; use --device cpu to serve without one")
    devices = tuple(device for name in requested for device in (gpus if name in ("auto", "cuda") else (name,)))
    if not set(devices) <= set(gpus):
        raise SetupError(f"{option} names a GPU that does not exist; available: {', '.join(gpus)}")
    if problem := next(filter(None, map(explain_unsupported, devices)), None):
        raise SetupError(f"{problem}. {_CPU_HINT}, or list other GPUs")
    return devices


def create_backend(devices: tuple[str, ...], index: int, compute: ComputeConfig) -> Backend:
    """Create the backend of the worker on `devices[index]`."""
    set_hash_cache_directory(compute.cache_dir)
    if devices[index] == "cpu":
        return _create_cpu_backend(len(devices), compute)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compute.cache_dir / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(compute.cache_dir / "triton")
    device = CudaDevice(devices[index], deterministic=compute.deterministic)
    return create_gpu_backend(device, compute, has_bf16=supports_bf16(device.torch))


def create_gpu_backend(device: Device, compute: ComputeConfig, *, has_bf16: bool) -> Backend:
    auto = AutoPlacement(str(device.torch), torch.bfloat16 if has_bf16 else torch.float16)
    is_auto = compute.precision == "auto"
    placement = auto if compute.precision == "auto" else Placement(auto.device, DTYPES[compute.precision])
    placement = _apply_memory_options(placement, compute)
    if placement.memory_budget is not None:
        device.limit_memory(placement.memory_budget)

    def create_runner(model: Model) -> Runner:
        dtype = auto.select_dtype(model.auto_dtypes) if is_auto else placement.dtype
        precision = next(name for name in DTYPES if DTYPES[name] == dtype)
        return TorchRunner(
            model, device, precision, deterministic=compute.deterministic, has_request_loras=placement.has_request_loras
        )

    return Backend(placement, create_runner)


def _create_cpu_backend(worker_count: int, compute: ComputeConfig) -> Backend:
    from sigmaserve.runners.openvino import module, runner, vae  # Deferred: a GPU worker must not import OpenVINO.

    native = module.get_native_precisions()
    precision = compute.precision
    if precision == "auto":
        precision = "bf16" if "bf16" in native else "fp32"
    if precision not in native:
        raise SetupError(f"This processor does not support --precision {precision}; use {' or '.join(native)}")
    # Every worker gets the same thread count, because the count determines how sums are rounded.
    thread_count = max(1, module.get_available_threads() // worker_count) if worker_count > 1 else None
    if thread_count:
        torch.set_num_threads(thread_count)
    placement = _apply_memory_options(Placement("cpu", DTYPES[precision]), compute)
    has_loras = placement.has_request_loras

    def create_runner(model: Model) -> Runner:
        vae.compile_vae(model, module.CompileOptions(precision, thread_count), compute.cache_dir)
        if has_quantized_layers(model.network):  # OpenVINO's conversion would expand the weights.
            return TorchRunner(model, Device(), precision, deterministic=True, has_request_loras=has_loras)
        options = {"has_request_loras": has_loras, "has_controlnets": placement.has_controlnets}
        return runner.OpenVinoRunner(model, precision, thread_count, compute.cache_dir, **options)

    return Backend(placement, create_runner)


def _apply_memory_options(placement: Placement, compute: ComputeConfig) -> Placement:
    return placement._replace(
        memory_budget=None if compute.max_device_memory is None else round(compute.max_device_memory * 1e9),
        allows_offload=compute.offload == "auto",
        has_request_loras=compute.lora_dir is not None,
        has_controlnets=compute.controlnet_dir is not None,
    )
