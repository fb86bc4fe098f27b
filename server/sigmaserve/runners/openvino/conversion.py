"""Converts a torch network to an OpenVINO graph, with a cache on disk."""

import contextlib
import gc
import hashlib
import inspect
import logging
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from sigmaserve.runners.base import trim_host_memory
from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo
from sigmaserve_models.model import CastNetwork, Model, NetworkInputs, make_example_inputs, make_example_residuals
from sigmaserve_models.modules.step_cache import record_states
from sigmaserve_models.utils.errors import get_first_line
from sigmaserve_models.utils.file_hashes import hash_files
from sigmaserve_models.utils.files import create_staging_directory, remove_stale_staging_directories

log = logging.getLogger(__name__)

_GRAPH_FILE, _WEIGHTS_FILE, _CHECKSUM_FILE = "network.xml", "network.bin", "checksum"
# The code that shapes the traced graph, in addition to what `Model.fingerprint` covers.
_CONVERSION_SOURCES = (Path(__file__), Path(inspect.getfile(CastNetwork)))
# There is one entry for each combination of model, precision, LoRAs and library versions.
_MAX_CACHE_BYTES = 40 * 10**9
_VALIDATION_SIGMA_COUNT = 12
_MAX_RELATIVE_ERROR = 1e-3
_NO_SNIPPETS = {"SNIPPETS_MODE": "DISABLE"}

InputsFactory = Callable[[], NetworkInputs]

_conversion_lock = threading.Lock()  # Tracing changes process-wide state in torch, `warnings` and `logging`.


@cache
def get_core() -> ov.Core:
    """Return the process-wide `Core`, which is never destroyed.

    The CPU plugin installs an alternate signal stack in the thread that loads it, and its destructor unmaps that
    stack. If the destructor runs in another thread, the next signal, such as Ctrl-C, causes a segfault.
    """
    return ov.Core()


def load_graph(module: nn.Module, make_inputs: InputsFactory, fingerprint: str, cache_dir: Path) -> ov.Model:
    """Return `module` as a graph with dynamic input shapes, from the cache if possible.

    Args:
        module: Takes keyword tensors, with floating-point ones in fp32. Returns an fp32 tensor or a tuple of them.
        make_inputs: Returns the arguments to trace with. The tracer may mistake a size of 1 for a broadcast.
        fingerprint: Changes whenever `module` computes a different function.
        cache_dir: An unusable one only costs time.
    """
    key_fields = (hash_files(_CONVERSION_SOURCES), ov.__version__, torch.__version__, fingerprint)
    key = hashlib.sha256(" ".join(key_fields).encode()).hexdigest()
    entry = cache_dir / "openvino" / key[:32]
    remove_stale_staging_directories(entry.parent)
    if not _is_valid_entry(entry, key):
        graph = convert_module(module, make_inputs())
        try:
            _save_entry(graph, entry, key)
        except (OSError, RuntimeError) as error:
            log.warning("Running without a cache, because %s is not writable: %s", cache_dir, get_first_line(error))
            return graph
    with contextlib.suppress(OSError):
        _evict_entries(entry)
    return get_core().read_model(entry / _GRAPH_FILE)  # Memory-mapped, so it references no torch tensor.


def load_denoiser_graph(model: Model, cache_dir: Path, *, has_residuals: bool = False) -> ov.Model:
    """Return the graph of `model.network`, optionally with inputs for ControlNet residuals.

    Without those, a model that accepts `step_cache` has the outputs of `record_states` after its own.
    """

    def make_inputs() -> NetworkInputs:
        size, batch_size = get_tracing_size(model.info), 2
        residuals = (
            make_example_residuals(model, model.info.get_state_shape(*size), batch_size) if has_residuals else {}
        )
        return _make_inputs(model, *size, batch_size) | residuals

    has_states = model.info.accepts_step_cache and not has_residuals
    network = cast_network(model.network, _StateRecordingNetwork if has_states else CastNetwork)
    if model.fingerprint is None:
        return _validate_trace(convert_module(network, make_inputs()), model)
    return load_graph(network, make_inputs, model.fingerprint + " residuals" * has_residuals, cache_dir)


class _StateRecordingNetwork(CastNetwork):
    def forward(self, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Any:
        with record_states(self.network.denoiser) as states:
            return super().forward(x, c_noise, **condition), *states


def cast_network(network: nn.Module, network_class: type[CastNetwork] = CastNetwork) -> CastNetwork:
    """Return a denoiser or a ControlNet with the fp32 inputs and output that `load_graph` needs."""
    dtype = next((weight.dtype for weight in network.parameters()), torch.float32)
    return network_class(network, dtype, torch.preserve_format)


def get_input_names(graph: ov.Model) -> list[str]:
    """Return the network's argument name for each input of `graph`, in order."""
    return [parameter.friendly_name for parameter in graph.get_parameters()]


def compile_graph(graph: ov.Model, config: dict[str, Any]) -> ov.CompiledModel:
    """Compile `graph`, without OpenVINO's Snippets fusion where that would crash or fail."""
    try:
        return get_core().compile_model(graph, "CPU", config | get_workaround_config(graph, config))
    except RuntimeError as error:  # It fails on Qwen-Image-2.1's static graphs with LoRA branches.
        if "TokenizeSnippets" not in str(error):
            raise
        return get_core().compile_model(graph, "CPU", config | _NO_SNIPPETS)


def get_workaround_config(graph: ov.Model, config: dict[str, Any]) -> dict[str, str]:
    """Disable Snippets fusion if a GroupNorm feeds a multiplication: it crashes on that pattern, except in bf16."""
    if config["INFERENCE_PRECISION_HINT"] == "bf16":
        return {}
    norms = (node for node in graph.get_ops() if node.get_type_name() == "GroupNormalization")
    consumers = (target.get_node() for norm in norms for target in norm.output(0).get_target_inputs())
    return _NO_SNIPPETS if any(node.get_type_name() == "Multiply" for node in consumers) else {}


def cast_input(tensor: Tensor) -> Tensor:
    """Return `tensor` as the graph takes it: contiguous, and in fp32 if it is floating point."""
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()


class _PositionalModule(nn.Module):
    """Takes a module's named inputs by position, because `torch.jit.trace` does not support `**kwargs`."""

    def __init__(self, network: nn.Module, input_names: Iterable[str]) -> None:
        super().__init__()
        self.network = network
        self._input_names = tuple(input_names)
        self.eval()

    def forward(self, *tensors: Tensor) -> Any:
        return self.network(**dict(zip(self._input_names, tensors, strict=True)))


def convert_module(module: nn.Module, inputs: NetworkInputs) -> ov.Model:
    log.info("Converting the network for OpenVINO")
    positional, example_input = _PositionalModule(module, inputs), tuple(map(cast_input, inputs.values()))
    with _conversion_lock, warnings.catch_warnings(action="ignore"):  # It warns about every assertion on a shape.
        log_level = logging.root.level
        try:
            graph = ov.convert_model(positional, example_input=example_input)
        finally:
            logging.root.setLevel(log_level)  # A failed conversion leaves the root logger silenced.
    for parameter, name in zip(graph.get_parameters(), inputs, strict=True):
        parameter.friendly_name = name
    return graph


def free_weights(network: nn.Module) -> None:
    network.to("meta")
    gc.collect()  # The trace is a reference cycle that holds the weights.
    trim_host_memory()


def _validate_trace(graph: ov.Model, model: Model) -> ov.Model:
    """Return `graph` if it matches the network over the σ range: a trace records one branch of data-dependent code."""
    preconditioner = model.info.preconditioner
    compiled = compile_graph(graph, {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = _make_inputs(model, model.info.width, model.info.height, batch_size=1)
    network = cast_network(model.network)
    sigmas = np.geomspace(preconditioner.sigma_min, preconditioner.sigma_max, _VALIDATION_SIGMA_COUNT)
    for sigma, c_noise in zip(sigmas, preconditioner.get_scalings(sigmas).c_noise, strict=True):
        inputs["c_noise"] = torch.tensor([c_noise], dtype=torch.float32)
        expected = network(**inputs)
        actual = torch.from_numpy(compiled([tensor.numpy() for tensor in inputs.values()])[0])
        if not (error := (actual - expected).norm()) <= (limit := _MAX_RELATIVE_ERROR * expected.norm()):
            raise ValueError(f"its trace differs at sigma={sigma:.3g}: L2 error {error:.2g} exceeds {limit:.2g}")
    return graph


def _make_inputs(model: Model, width: int, height: int, batch_size: int) -> NetworkInputs:
    condition = model.encode_conditioning(Conditioning(), ImageInputs(width, height)).conditional
    return make_example_inputs(model, model.info.get_state_shape(width, height), condition, batch_size)


def get_tracing_size(info: ModelInfo) -> tuple[int, int]:
    """Return a small width and height that are distinct odd multiples of the stride.

    At even or square sizes, networks skip operations that other sizes need.
    """
    if not info.resizable:
        return info.width, info.height
    max_columns = min(info.max_size[0] // info.stride, 17)
    columns = max_columns - 1 + max_columns % 2
    return columns * info.stride, max(1, columns - 2) * info.stride


def _compute_checksum(directory: Path, key: str) -> bytes:
    return f"{key} {hash_files([directory / _GRAPH_FILE, directory / _WEIGHTS_FILE])}\n".encode()


def _is_valid_entry(entry: Path, key: str) -> bool:
    """Verify the checksum: OpenVINO loads corrupt weights without an error."""
    try:
        return (entry / _CHECKSUM_FILE).read_bytes() == _compute_checksum(entry, key)
    except OSError:
        return False


def _save_entry(graph: ov.Model, entry: Path, key: str) -> None:
    with create_staging_directory(entry.parent) as directory:
        staging = directory / entry.name
        staging.mkdir()
        ov.save_model(graph, staging / _GRAPH_FILE, compress_to_fp16=False)
        (staging / _CHECKSUM_FILE).write_bytes(_compute_checksum(staging, key))
        if not _is_valid_entry(entry, key):  # Another process may have saved it concurrently.
            shutil.rmtree(entry, ignore_errors=True)
            staging.rename(entry)


def _evict_entries(current_entry: Path) -> None:
    """Evict the least recently used entries beyond `_MAX_CACHE_BYTES`. Existing memory maps stay valid."""
    current_entry.touch()
    entries = [weights.parent for weights in current_entry.parent.glob(f"*/{_WEIGHTS_FILE}")]
    total_bytes = 0
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
        total_bytes += (entry / _WEIGHTS_FILE).stat().st_size
        if total_bytes > _MAX_CACHE_BYTES and entry != current_entry:
            with create_staging_directory(entry.parent) as directory:  # An interrupted deletion is then stale too.
                entry.rename(directory / entry.name)
