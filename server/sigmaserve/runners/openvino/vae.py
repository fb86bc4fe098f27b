"""Runs a VAE's encoder and decoder in OpenVINO. Only Winograd convolutions make that faster than torch."""

import copy
import hashlib
import importlib.metadata
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sigmaserve.runners.base import trim_host_memory
from sigmaserve.runners.openvino.compiled import CompiledNetwork
from sigmaserve.runners.openvino.conversion import load_graph
from sigmaserve.runners.openvino.module import CompileOptions, OpenVinoModule
from sigmaserve.runners.openvino.passes.rewrite import WinogradRewriter
from sigmaserve_models.loader.memory_estimate import is_vae_compiled_on_cpu
from sigmaserve_models.model import Model

# In pixels, of an image or a tile. Below this range, compiling takes longer than it saves. Above it, Winograd's
# buffers exceed the memory that is planned for the VAE, and moving them takes most of the time that it saves.
_IMAGE_AREAS = range(256**2, 768**2 + 1)
# These two determine `memory_estimate.COMPILED_VAE_BYTES`. An evicted shape compiles again, to the same pixels.
_MAX_COMPILATIONS = 2
_WINOGRAD_BYTES = 400 * 10**6  # In Stable Diffusion's decoder, this covers all but the lowest resolution.
_MIN_HALF_PRECISION_CHANNELS = 256  # With fewer, a direct convolution is as fast, and rounds less.


def compile_vae(model: Model, options: CompileOptions, cache_dir: Path) -> None:
    """Make the model's VAE convert and compile on first use. The shape alone selects between that and torch."""
    vae: Any = model.components.get("vae")
    if not (options.supports_winograd and is_vae_compiled_on_cpu(vae)):
        return
    stride = 2 ** (len(vae.config.block_out_channels) - 1)

    @cache
    def load_module(network: Any) -> OpenVinoModule:
        side = stride if network is vae.encoder else 1
        inputs = {"sample": torch.zeros(2, network.conv_in.in_channels, 5 * side, 3 * side)}
        original = copy.deepcopy(network).float()  # The rewriter needs an fp32 graph.
        del original.forward
        return OpenVinoModule(
            load_graph(original, lambda: inputs, _compute_fingerprint(vae, network), cache_dir), options
        )

    @lru_cache(_MAX_COMPILATIONS)
    def compile_shape(network: Any, shape: torch.Size) -> CompiledNetwork:
        is_half = options.precision != "fp32"
        min_channels = {"min_channels": _MIN_HALF_PRECISION_CHANNELS} if is_half else {}
        rewriter = WinogradRewriter(_WINOGRAD_BYTES, use_half=is_half, **min_channels)
        return load_module(network).compile_static({"sample": torch.empty(shape)}, graph_pass=rewriter.rewrite)

    def run_network(network: Any, pixels_per_element: int, sample: Tensor) -> Any:
        if sample[0, 0].numel() * pixels_per_element not in _IMAGE_AREAS:
            return type(network).forward(network, sample)
        compiled = compile_shape(network, sample.shape)
        try:
            return compiled({"sample": sample}).to(sample.dtype)
        finally:
            compiled.release_activations()  # All models share the memory that is planned for them.
            trim_host_memory()

    vae.encoder.forward = partial(run_network, vae.encoder, 1)
    vae.decoder.forward = partial(run_network, vae.decoder, stride**2)


def _compute_fingerprint(vae: Any, network: Any) -> str:
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().flatten().view(torch.uint8).numpy())
    config = sorted((key, value) for key, value in vae.config.items() if not key.startswith("_"))
    return f"{digest.hexdigest()} {config} {importlib.metadata.version('diffusers')}"
