"""Decides from headers alone where each component's weights live, so that a model stays within its memory budget."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from sigmaserve_models.families.base import LatentModel
from sigmaserve_models.families.components import Components, Config
from sigmaserve_models.families.registry import Family
from sigmaserve_models.loader import memory_estimate
from sigmaserve_models.loader.materialize import Storage, get_tensor_sizes
from sigmaserve_models.loader.placement import FreeMemory, select_placement
from sigmaserve_models.loader.skeletons import LazyModule
from sigmaserve_models.model import MAX_UNTILED_AREA, MemoryUsage, Model, Placement
from sigmaserve_models.modules.batched_lora import get_pool_bytes
from sigmaserve_models.modules.offload import ALIGNMENT, STREAM_BUFFER_COUNT, find_blocks, stream_blocks, upload_on_call
from sigmaserve_models.spec import Quantization
from sigmaserve_models.utils.errors import SetupError

log = logging.getLogger(__name__)

# Tiling changes pixels, so a smaller area is used only if no amount of offloading makes room for a larger one.
UNTILED_AREAS = (MAX_UNTILED_AREA, 1024**2, 768**2, 512**2)
LIBRARY_BYTES = 2**28  # The workspaces of cuBLAS and cuDNN, and the partly used segments of torch's allocator.
_MIN_BATCH_SIZE = 2  # One image with CFG.
_DEQUANTIZATION_BYTES_PER_ELEMENT = 4
_CONTROLNET_DENOISERS = ("UNet2DConditionModel", "FluxTransformer2DModel")
_CONTROLNET_ROW_COUNT = 4  # A step with a ControlNet cannot use the graphs' memory, and it also holds the residuals.
_MAX_EXTRA_PREFILLS = 7
_VAE_NAMES = ("vae", "vqvae")


class InsufficientMemoryError(SetupError):
    """No plan fits the budget."""


@dataclass(frozen=True)
class ComponentPlan:
    """How one component's weights are stored, and which of them are in host memory."""

    device: str
    storage: Storage
    weight_bytes: int
    # The bytes of each offloaded tensor by name, for each block of a denoiser or each layer of an encoder.
    offloaded: Mapping[str, Mapping[str, int]]

    @property
    def host_bytes(self) -> int:
        return sum(self.get_offloaded_sizes())

    def get_offloaded_sizes(self) -> list[int]:
        return [sum(sizes.values()) for sizes in self.offloaded.values()]

    def get_device(self, tensor_name: str) -> str:
        return "cpu" if any(tensor_name in sizes for sizes in self.offloaded.values()) else self.device


@dataclass(frozen=True)
class MemoryPlan:
    components: dict[str, ComponentPlan]  # The denoiser is first.
    usage: MemoryUsage
    available_bytes: int  # What the budget and the other models leave for this one.
    missing_bytes: int  # How much more the model would need to be fully resident.

    @property
    def is_offloaded(self) -> bool:
        return self.missing_bytes > 0

    def describe(self) -> list[str]:
        """Return one line for each component, and lines for the rest of the budget."""
        usage, lines = self.usage, []
        for index, (name, plan) in enumerate(self.components.items()):
            location = "in its stored dtype" if plan.storage.keep_stored_dtype else "resident"
            if plan.offloaded:
                streamed = f"{len(plan.offloaded)} blocks ({_format_bytes(plan.host_bytes)}) streamed from host memory"
                location = "in host memory until needed" if index else streamed
            dtype = str(plan.storage.dtype).removeprefix("torch.")
            lines.append(f"{name}: {_format_bytes(plan.weight_bytes)}, computed in {dtype}, {location}")
        weight_bytes = sum(plan.weight_bytes for plan in self.components.values()) - usage.host_bytes
        reserved = {"steps": usage.device_bytes - weight_bytes, "VAE": usage.vae_bytes, "encoders": usage.encoder_bytes}
        lines.append("reserved: " + ", ".join(f"{name} {_format_bytes(size)}" for name, size in reserved.items()))
        if usage.prefill_bytes:
            lines.append(
                f"{_format_bytes(usage.prefill_bytes)} of the steps' reserve caches the keys and values of references"
            )
        if usage.max_untiled_area < MAX_UNTILED_AREA:
            lines.append(f"the VAE tiles images of more than {usage.max_untiled_area} pixels")
        total = f"{_format_bytes(usage.total_bytes)} of {_format_bytes(self.available_bytes)}"
        return [*lines, f"total: {total}, and {_format_bytes(usage.host_bytes)} offloaded to host memory"]


def plan_memory(
    family: Family,
    configs: Mapping[str, Config],
    lazy_modules: Mapping[str, LazyModule],
    placement: Placement,
    free: FreeMemory,
    quantization: Quantization = "none",
    adapter_elements: Mapping[str, int] | None = None,
) -> MemoryPlan:
    """Return the plan that offloads least, or raise `InsufficientMemoryError`. This reads no file and no device.

    `adapter_elements` is the size of the LoRA factors that may stay unmerged, by component.
    """
    planner = _Planner(family, configs, lazy_modules, placement, quantization, adapter_elements or {})
    return planner.plan_cpu(free) if placement.device == "cpu" else planner.plan_gpu(free)


def apply_memory_plan(model: Model, components: Components, plan: MemoryPlan) -> None:
    """Complete a model whose tensors are on the devices that `ComponentPlan.get_device` returned."""
    model.memory = plan.usage
    if isinstance(model, LatentModel):
        model.vae.set_max_untiled_area(plan.usage.max_untiled_area)
    for name, component in plan.components.items():
        module, device = components.modules[name], torch.device(component.device)
        if component.offloaded and name == components.denoiser_name:
            stream_blocks(model.network, [module.get_submodule(path) for path in component.offloaded], device)
        elif component.offloaded:
            upload_on_call(module, device)
    if (is_tiled_early := plan.usage.max_untiled_area < MAX_UNTILED_AREA) or plan.is_offloaded:
        log.log(logging.WARNING if is_tiled_early else logging.INFO, "Memory plan: %s", "; ".join(plan.describe()))


class _Layout(NamedTuple):
    components: dict[str, ComponentPlan]
    usage: MemoryUsage


class _Planner:
    def __init__(
        self,
        family: Family,
        configs: Mapping[str, Config],
        lazy_modules: Mapping[str, LazyModule],
        placement: Placement,
        quantization: Quantization,
        adapter_elements: Mapping[str, int],
    ) -> None:
        self._lazy, self._placement, self._denoiser_name = lazy_modules, placement, family.denoiser_name
        counts = {name: [t.numel() for t in lazy.skeleton.parameters()] for name, lazy in lazy_modules.items()}
        parameter_count = sum(map(sum, counts.values()))
        self._sizes: dict[str, dict[str, int]] = {}
        self._resident: dict[str, ComponentPlan] = {}
        self._activation_bytes: dict[str, int] = {}  # Of one call, whatever its batch size and resolution.
        self._fixed_bytes = 0
        for name, lazy in lazy_modules.items():
            auto_dtypes = family.get_auto_dtypes(name)
            dtype = select_placement(name, configs[name], placement, parameter_count, auto_dtypes).dtype
            storage = Storage(dtype, quantization if name == family.denoiser_name else "none")
            self._sizes[name] = get_tensor_sizes(lazy, storage)
            self._resident[name] = ComponentPlan(placement.device, storage, sum(self._sizes[name].values()), {})
            self._fixed_bytes += adapter_elements.get(name, 0) * dtype.itemsize
            self._activation_bytes[name] = _estimate_dequantization_bytes(lazy, storage)
            if name.startswith("text_encoder"):
                self._activation_bytes[name] += memory_estimate.estimate_encoder_bytes(
                    lazy.skeleton, dtype.itemsize, has_vision_tower=family.has_vision_tower
                )
        denoiser, dtype = (
            lazy_modules[family.denoiser_name].skeleton,
            self._resident[family.denoiser_name].storage.dtype,
        )
        self._row_bytes = memory_estimate.estimate_row_bytes(denoiser, dtype.itemsize)
        self._prefill_bytes = memory_estimate.estimate_prefill_bytes(denoiser, dtype.itemsize)
        self._fixed_bytes += self._prefill_bytes
        # Without a KV cache, a reference doubles a row's tokens.
        row_count = _MIN_BATCH_SIZE * (1 + (family.takes_references and not self._prefill_bytes))
        self._fixed_bytes += self._activation_bytes[family.denoiser_name] + row_count * self._row_bytes
        if placement.device != "cpu":
            self._fixed_bytes += LIBRARY_BYTES + memory_estimate.estimate_cache_bytes(denoiser, dtype.itemsize)
            if placement.has_request_loras:
                self._fixed_bytes += get_pool_bytes(sum(counts[family.denoiser_name]), dtype)
        elif "vae" in lazy_modules and memory_estimate.is_vae_compiled_on_cpu(lazy_modules["vae"].skeleton):
            self._fixed_bytes += memory_estimate.COMPILED_VAE_BYTES
        self._max_controlnet_bytes = 0
        accepts_controlnets = type(denoiser).__name__ in _CONTROLNET_DENOISERS and not family.takes_references
        if placement.has_controlnets and accepts_controlnets:
            self._fixed_bytes += _CONTROLNET_ROW_COUNT * self._row_bytes
            self._max_controlnet_bytes = sum(counts[family.denoiser_name]) * dtype.itemsize  # At least two of them.
        # Text encoders, and the safety checker. The largest is first.
        others = [name for name in lazy_modules if name not in (family.denoiser_name, *_VAE_NAMES)]
        self._encoder_names = sorted(others, key=lambda name: -self._resident[name].weight_bytes)

    def plan_gpu(self, free: FreeMemory) -> MemoryPlan:
        """Offload the encoders, which run once for each request, and then as few of the denoiser's blocks as fit."""
        available = self._get_available_bytes(free.device_bytes, free.reserved_bytes)
        # The other models must not decide the tiling, or pixels would depend on the order of loading.
        available_alone = min(free.device_bytes + free.reserved_bytes, self._placement.memory_budget or math.inf)
        candidates = list(self._list_gpu_candidates())
        for area in UNTILED_AREAS:
            layouts = [self._create_layout(components, area) for components in candidates]
            if min(layout.usage.total_bytes for layout in layouts) <= available_alone:
                break
        required = [self._get_required_bytes(layout.usage) for layout in layouts]
        if min(required) > available:
            raise self._create_error(min(required), available)
        (components, usage), spare_bytes = next(
            (layout, available - size) for layout, size in zip(layouts, required, strict=True) if size <= available
        )
        if usage.host_bytes > free.host_bytes:
            raise InsufficientMemoryError(
                f"the offloaded weights need {_format_bytes(usage.host_bytes)} of host memory, and "
                f"{_format_bytes(free.host_bytes)} is free; use {self._get_remedies(True)}"
            )
        controlnet_bytes = min(spare_bytes // 2, self._max_controlnet_bytes)
        usage = usage._replace(device_bytes=usage.device_bytes + controlnet_bytes, controlnet_bytes=controlnet_bytes)
        usage = self._reserve_prefills(usage, spare_bytes)
        extra_row_count = min((available - self._get_required_bytes(usage)) // self._row_bytes, usage.max_batch_size)
        usage = usage._replace(max_batch_size=_MIN_BATCH_SIZE + int(extra_row_count))
        return MemoryPlan(components, usage, available, max(0, required[0] - available))

    def plan_cpu(self, free: FreeMemory) -> MemoryPlan:
        """Keep components in their stored dtype, which is slower, until the model fits. The tiling never changes."""
        available = self._get_available_bytes(free.host_bytes)
        layout = resident = self._create_layout(self._resident, MAX_UNTILED_AREA)
        for name in (*self._encoder_names, self._denoiser_name) if self._placement.allows_offload else ():
            # The denoiser would leave OpenVINO, so the largest image's decoding alone does not justify that.
            required = layout.usage.device_bytes if name == self._denoiser_name else layout.usage.total_bytes
            if required <= available:
                break
            storage = self._resident[name].storage._replace(keep_stored_dtype=True)
            weight_bytes = sum(get_tensor_sizes(self._lazy[name], storage).values())
            if weight_bytes < self._resident[name].weight_bytes:
                components = layout.components | {name: ComponentPlan("cpu", storage, weight_bytes, {})}
                layout = self._create_layout(components, MAX_UNTILED_AREA)
        # Small images need little beside the weights.
        if (weight_bytes := sum(plan.weight_bytes for plan in layout.components.values())) > available:
            raise self._create_error(weight_bytes, available)
        usage = self._reserve_prefills(layout.usage, max(0, available - self._get_required_bytes(layout.usage)))
        # `compiled_bytes` only evicts idle models. This one may never need it, so it changes no component.
        lazy, denoiser = self._lazy[self._denoiser_name], self._resident[self._denoiser_name]
        compiled_bytes = memory_estimate.estimate_cpu_compilation_bytes(lazy.skeleton, denoiser.weight_bytes)
        compiled_bytes *= not _is_quantized(lazy, denoiser.storage)  # A quantized denoiser runs in torch.
        missing_bytes = max(0, self._get_required_bytes(resident.usage) + compiled_bytes - available)
        return MemoryPlan(layout.components, usage, available, missing_bytes)

    def _reserve_prefills(self, usage: MemoryUsage, spare_bytes: int) -> MemoryUsage:
        """`usage` has room for the KV cache of one reference. Add up to half of the spare memory for more."""
        extra_bytes = min(spare_bytes // 2, _MAX_EXTRA_PREFILLS * self._prefill_bytes)
        prefill_bytes = self._prefill_bytes + extra_bytes
        return usage._replace(device_bytes=usage.device_bytes + extra_bytes, prefill_bytes=prefill_bytes)

    def _list_gpu_candidates(self) -> Iterator[dict[str, ComponentPlan]]:
        """Yield each component's plan, in order of increasing offloading."""
        yield (components := self._resident)
        if not self._placement.allows_offload:
            return
        for name in self._encoder_names:
            layers = self._lazy[name].skeleton.named_modules()
            names = [path for path, layer in layers if isinstance(layer, nn.Linear | nn.Embedding)]
            components = components | {name: replace(components[name], offloaded=self._group_tensors(name, names))}
            yield components
        name = self._denoiser_name
        blocks = list(self._group_tensors(name, list(find_blocks(self._lazy[name].skeleton))).items())
        for count in range(1, len(blocks) + 1):
            # With even spacing, the resident blocks compute while the streamed ones are uploaded.
            selected = dict(blocks[(index + 1) * len(blocks) // count - 1] for index in range(count))
            yield components | {name: replace(components[name], offloaded=selected)}

    def _group_tensors(self, component: str, module_names: list[str]) -> dict[str, dict[str, int]]:
        """Return the bytes of each module's parameters. A tied one belongs to its first module."""
        skeleton, sizes = self._lazy[component].skeleton, self._sizes[component]
        return {
            path: {
                name: sizes[name] for name, _ in skeleton.get_submodule(path).named_parameters(path) if name in sizes
            }
            for path in module_names
        }

    def _create_layout(self, components: dict[str, ComponentPlan], max_untiled_area: int) -> _Layout:
        host_bytes = sum(plan.host_bytes for plan in components.values())
        blocks = components[self._denoiser_name].offloaded.values()
        block_sizes = [sum(sizes.values()) + ALIGNMENT * len(sizes) for sizes in blocks]
        buffer_bytes = sum(max(block_sizes[i::STREAM_BUFFER_COUNT], default=0) for i in range(STREAM_BUFFER_COUNT))
        weight_bytes = sum(plan.weight_bytes for plan in components.values()) - host_bytes
        denoiser, vae_bytes, encoder_bytes = self._lazy[self._denoiser_name].skeleton, 0, 0
        for name, plan in components.items():
            call_bytes = self._activation_bytes[name] + max(plan.get_offloaded_sizes(), default=0)
            if name in _VAE_NAMES:
                vae, itemsize = self._lazy[name].skeleton, plan.storage.dtype.itemsize
                vae_bytes = call_bytes + memory_estimate.estimate_vae_bytes(vae, denoiser, itemsize, max_untiled_area)
            elif name != self._denoiser_name:
                encoder_bytes = max(encoder_bytes, call_bytes)
        usage = MemoryUsage(weight_bytes + buffer_bytes + self._fixed_bytes, vae_bytes, encoder_bytes, host_bytes)
        return _Layout(components, usage._replace(max_untiled_area=max_untiled_area))

    def _get_available_bytes(self, free_bytes: int, reserved_bytes: int = 0) -> int:
        budget = self._placement.memory_budget
        used_bytes = max(reserved_bytes, sum(other.device_bytes for other in self._placement.loaded))
        # These caches may be empty.
        free_bytes -= sum(other.controlnet_bytes + other.prefill_bytes for other in self._placement.loaded)
        return free_bytes if budget is None else min(free_bytes, budget - used_bytes)

    def _get_required_bytes(self, usage: MemoryUsage) -> int:
        """All models share one thread for the VAE's decoder and one for encoders, so each reserve is a maximum."""
        usages = (usage, *self._placement.loaded)
        return usage.device_bytes + max(each.vae_bytes for each in usages) + max(each.encoder_bytes for each in usages)

    def _create_error(self, required_bytes: int, available_bytes: int) -> InsufficientMemoryError:
        device, _, budget, allows_offload, _, loaded, *_ = self._placement
        subject = "the weights need" if device == "cpu" else "the weights and activations need"
        is_streamed = allows_offload and device != "cpu"  # Then the size of the weights hardly matters.
        condition = " even with offloading" if is_streamed else ""
        limit = "" if budget is None else f" with --max-device-memory {budget / 1e9:g}"
        others = f" beside {len(loaded)} loaded model{'s' * (len(loaded) > 1)}" if loaded else ""
        return InsufficientMemoryError(
            f"{subject} {_format_bytes(required_bytes)}{condition}, and {device} has "
            f"{_format_bytes(max(0, available_bytes))} free{limit}{others}; use {self._get_remedies(not is_streamed)}"
        )

    def _get_remedies(self, would_quantization_help: bool) -> str:
        lazy, storage = self._lazy[self._denoiser_name], self._resident[self._denoiser_name].storage
        is_applicable = {
            "--offload auto": not self._placement.allows_offload,
            "a larger --max-device-memory": self._placement.memory_budget is not None,
            "fewer models": bool(self._placement.loaded),
            "--precision bf16": storage.dtype.itemsize > 2,
            "--quantization fp8": would_quantization_help and not _is_quantized(lazy, storage),
        }
        return ", ".join([*filter(is_applicable.get, is_applicable), "a smaller model or a larger device"])


def _is_quantized(lazy: LazyModule, storage: Storage) -> bool:
    return storage.quantization != "none" or any(tensor.is_quantized for tensor in lazy.tensors.values())


def _estimate_dequantization_bytes(lazy: LazyModule, storage: Storage) -> int:
    """A quantized layer expands its weight on each use. An embedding expands only the rows that it reads."""
    if not _is_quantized(lazy, storage):
        return 0
    layers = [layer for layer in lazy.skeleton.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return _DEQUANTIZATION_BYTES_PER_ELEMENT * max((layer.weight.numel() for layer in layers), default=0)


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e8 else f"{byte_count / 1e6:.1f} MB"
