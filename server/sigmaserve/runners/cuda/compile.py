"""Operator fusion on a GPU: Triton kernels for convolutional blocks, and `torch.compile` for transformer blocks."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sigmaserve.runners.base import Batch
from sigmaserve.runners.validation import check_agreement, log_fallback
from sigmaserve_models.modules.offload import edit_weights
from sigmaserve_models.modules.patches import mark_dynamic
from sigmaserve_models.modules.replacement import ReplacementModule, replace_modules, restore_modules_on_error
from sigmaserve_models.sampling.step import Network

log = logging.getLogger(__name__)

_RECOMPILE_LIMIT = 256  # Dynamo counts per function, and blocks of many widths share one `forward`.
# In latents. The unfused VAE needs more memory than the fused one, so they are compared on a small image.
_VAE_CHECK_SIDE = 32

# The compiler's stance and its tracing are process-wide, so one thread at a time may run compiled blocks.
compiler_lock = threading.RLock()
_bypasses_compiler = ContextVar("bypasses_compiler", default=False)


class CompiledBlock(ReplacementModule):
    """Runs a block through `torch.compile`, for any batch size and any number of tokens."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        self._compiled_forward = torch.compile(block.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _bypasses_compiler.get():
            return self._original.forward(*args, **kwargs)
        mark_dynamic((*args, *kwargs.values()))
        return self._compiled_forward(*args, **kwargs)


def fuse_model(network: nn.Module, batch: Batch) -> None:
    """Fuse the blocks of `network` and of the model's VAE in place, and restore the originals if validation fails."""
    model, device = batch.model, batch.device
    inputs = device.upload_inputs(batch.make_example_inputs(1))
    latents = inputs["x"][..., :_VAE_CHECK_SIDE, :_VAE_CHECK_SIDE]

    def run_network() -> Tensor:
        with device.autotune():  # cuDNN keeps the kernel that it selects at a shape's first use.
            output: Tensor = network(**inputs)
        return output

    image = model.decode(latents)
    checks = {
        "the network": (run_network, run_network()),
        "the VAE decoder": (lambda: model.decode(latents), image),
        "the VAE encoder": (lambda: model.encode_image(image[0]), model.encode_image(image[0])),
    }
    modules = [network, *(module for module in model.components.values() if isinstance(module, nn.Module))]
    try:
        from sigmaserve_models.modules.fused_blocks import fuse_blocks  # Deferred, because Triton may be missing.

        with restore_modules_on_error(*modules):
            with torch.inference_mode(False):  # The packed weights must be ordinary parameters.
                for module in modules:
                    if all(weight.device.type == device.torch.type for weight in module.parameters()):
                        with edit_weights(module):
                            fuse_blocks(module)
            for subject, (run, expected) in checks.items():
                check_agreement(subject, run(), expected)
    except Exception as error:  # For example, Triton finds no C compiler.
        log_fallback("Triton kernels", error)


def compile_blocks(network: nn.Module, batch: Batch) -> None:
    """Compile the transformer blocks of `network` in place, and restore the originals if validation fails.

    Identical blocks share one compilation, so this takes seconds where the whole network would take minutes.
    """
    if not any(map(_is_transformer_block, network.modules())):
        return
    log.info("Compiling the network; later starts load the result from the cache")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    try:
        with restore_modules_on_error(network):
            replace_modules(network, lambda module: CompiledBlock(module) if _is_transformer_block(module) else module)
            for batch_size in (2, 1):  # Dynamo specializes a dimension of size 1.
                inputs = batch.device.upload_inputs(batch.make_example_inputs(batch_size))
                with torch.compiler.set_stance("force_eager"):
                    expected = network(**inputs)
                check_agreement("the network", network(**inputs), expected)
    except Exception as error:
        log_fallback("torch.compile", error)


def without_recompiling(network: Network) -> Network:
    """Return `network` with no new compilation, which would stall serving.

    Existing compiled graphs still run, except while another thread warms up a model.
    """

    def run_network(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        with try_acquire(compiler_lock) as is_acquired:
            if is_acquired:
                with torch.compiler.set_stance("eager_on_recompile"):
                    return network(x, c_noise, **condition)
        token = _bypasses_compiler.set(True)
        try:
            return network(x, c_noise, **condition)
        finally:
            _bypasses_compiler.reset(token)

    return run_network


@contextlib.contextmanager
def try_acquire(lock: "threading.Lock | threading.RLock") -> Iterator[bool]:
    """Hold `lock` within the block if it is free, and yield whether it was."""
    is_acquired = lock.acquire(blocking=False)
    try:
        yield is_acquired
    finally:
        if is_acquired:
            lock.release()


def _is_transformer_block(module: nn.Module) -> bool:
    return type(module).__name__.endswith("TransformerBlock")
