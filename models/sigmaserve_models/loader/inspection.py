"""Describes a model or a weight file from its headers: what it is, how it would be sampled, and its memory."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from sigmaserve_models.loader.components import LazyComponents
from sigmaserve_models.loader.files import ModelFiles, locate_files
from sigmaserve_models.loader.lora.summary import describe_lora
from sigmaserve_models.loader.memory_plan import InsufficientMemoryError
from sigmaserve_models.loader.placement import FreeMemory
from sigmaserve_models.loader.single_file import SingleFile, is_weight_file
from sigmaserve_models.loader.tensors import LazyTensor
from sigmaserve_models.loader.trained import read_header
from sigmaserve_models.model import Placement
from sigmaserve_models.spec import ModelSpec

_UNLIMITED_MEMORY = FreeMemory(2**62, 2**62)


def describe_source(spec: ModelSpec, placement: Placement, free: FreeMemory) -> Iterator[str]:
    """Yield the lines of the report. What is known comes first, so a later error does not hide it."""
    path = Path(spec.source).expanduser()
    if (header := read_header(path)) and not header.is_lora:
        yield f"Type: pixel UNet, by the header that `sigmaserve train` wrote at step {header.step:,}"
        lazy = LazyComponents.from_trained_file(spec, path, header)
    else:
        if is_weight_file(spec.source):
            file = SingleFile(path)
            yield f"Type: {file.architecture.name}, since {file.architecture.reason}"
            yield f"Tensors: {_describe_tensors(file.tensors.values())}"
            if file.architecture.kind == "lora":
                yield from _describe_lora(path)
            if file.architecture.kind not in ("model", "ambiguous", "unknown"):
                return
        files = locate_files(spec, download_weights=False)
        lazy = LazyComponents.from_files(spec, files)
        yield f"Pipeline: {files.model_index.get('_class_name', 'none')}, with a {files.family.denoiser_class}"
        yield from _describe_components(files, lazy)
    yield from _describe_sampling(lazy)
    yield from _describe_memory(lazy, placement, free)


def _describe_tensors(tensors: Iterable[LazyTensor]) -> str:
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.format.name] += tensor.stored_bytes
    return ", ".join(f"{size / 1e6:,.1f} MB of {name}" for name, size in sizes.most_common()) or "none"


def _describe_lora(path: Path) -> Iterator[str]:
    summary = describe_lora(path)
    yield f"Algorithm: {', '.join(summary.algorithms)}"
    yield f"Layout: {summary.layout}"
    if summary.max_rank:
        yield f"Rank: {' to '.join(map(str, dict.fromkeys((summary.min_rank, summary.max_rank))))}"
    yield f"Layers: {', '.join(f'{count} in the {name}' for name, count in summary.layer_counts.items())}"
    yield f"Base model: {f'{summary.family}, by its layer names and shapes' if summary.family else 'unknown'}"
    if summary.skipped_keys:
        yield f"Skipped tensors: {len(summary.skipped_keys)}, such as {summary.skipped_keys[0]}"


def _describe_components(files: ModelFiles, lazy: LazyComponents) -> Iterator[str]:
    yield "Components:"
    for name, (skeleton, tensors) in lazy.modules.items():
        count = sum(math.prod(parameter.shape) for parameter in skeleton.parameters())
        stored = _describe_tensors(tensors.values()) if tensors else "not downloaded"
        origin, config_origin = files.weights[name].origin, files.config_origins[name]
        source = origin if origin == config_origin else f"{origin}, with the config of {config_origin}"
        yield f"  {name}: {count / 1e6:,.1f} million parameters ({stored}), from {source}"


def _describe_sampling(lazy: LazyComponents) -> Iterator[str]:
    preconditioner, detection = lazy.description.preconditioner, lazy.detection
    noise = f"σ from {preconditioner.sigma_min:.3g} to {preconditioner.sigma_max:.3g}"
    if preconditioner.prediction == "flow":
        noise = (
            "a shift that grows with the size"
            if preconditioner.shift_growth
            else f"shift {preconditioner.flow_shift:g}"
        )
    yield f"Sampling: {preconditioner.prediction} prediction, {noise}"
    yield from (f"  {reason}" for reason in detection.reasons)
    yield from (f"  default {name} = {value}" for name, value in detection.defaults.items())
    if detection.needs_probe:
        yield "  At load, the network's output is checked against this prediction type."


def _describe_memory(lazy: LazyComponents, placement: Placement, free: FreeMemory) -> Iterator[str]:
    resident = lazy.create_plan(placement._replace(memory_budget=None), _UNLIMITED_MEMORY)
    yield f"Memory on {placement.device}, estimated: {resident.usage.total_bytes / 1e9:.1f} GB with nothing offloaded"
    try:
        yield from (f"  {line}" for line in lazy.create_plan(placement, free).describe())
    except InsufficientMemoryError as error:
        yield f"  It does not fit: {error}"
