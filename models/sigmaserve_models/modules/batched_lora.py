"""A pool of LoRA factors on the device, from which each batch row reads its own adapter (S-LoRA, Punica).

The pool's tensors have fixed addresses and ranks are data, so compiled code and CUDA graphs serve every adapter.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sigmaserve_models.modules.replacement import ReplacementModule, replace_modules

MAX_POOL_ELEMENTS = 2**30
NO_ADAPTER_SLOT = 0
ALIGNMENT = 16  # Of each layer's factors in the pool, in elements.


def get_pool_bytes(parameter_count: int, dtype: torch.dtype) -> int:
    """Return the pool size for a denoiser. For SDXL, it holds 15 LoRAs of rank 16 on every linear layer."""
    return dtype.itemsize * min(max(parameter_count // 4, min(4 * parameter_count, 2**27)), MAX_POOL_ELEMENTS)


class LoraPool:
    """`table[layer, slot]` is (rank, offset). At `factors[offset]` are down [rank, *kernel, in], up [rank, out]."""

    def __init__(self, layers: Mapping[str, nn.Module], factors: Tensor, max_batch_size: int) -> None:
        self.layers = {name: layer for name, layer in layers.items() if _get_geometry(layer)}
        self.factors = factors
        slot_count = 2 * (max_batch_size // 2 + 1)  # An even count keeps each layer's entries aligned to 16 bytes.
        self.table = factors.new_zeros(len(self.layers), slot_count, 2, dtype=torch.int32)
        self.row_slots = factors.new_zeros(max_batch_size, dtype=torch.int32)
        self.is_active = False  # If False, the layers run exactly as they do without a pool.

    def attach(self, network: nn.Module) -> None:
        """Replace the layers in `network` with ones that read this pool. Do so before fusing."""
        indices = {layer: index for index, layer in enumerate(self.layers.values())}

        def replace_layer(layer: nn.Module) -> nn.Module:
            if (index := indices.get(layer)) is None:
                return layer
            layer_class: type = type(layer)
            pooled_layer: PooledLayer = _create_pooled_class(layer_class)(layer)
            pooled_layer.lora_branch = _Branch(self, index, self.table[index : index + 1], _get_geometry(layer))
            return pooled_layer

        replace_modules(network, replace_layer)

    @contextlib.contextmanager
    def activate(self, row_slots: Tensor) -> Iterator[None]:
        """Apply the adapter in slot `row_slots[i]` to batch row i."""
        self.row_slots[: len(row_slots)].copy_(row_slots)
        self.is_active = True
        try:
            yield
        finally:
            self.is_active = False


class _Branch(NamedTuple):
    pool: LoraPool
    first_index: int
    table: Tensor  # [layers, slots, 2]. It is a tensor, so that identical blocks share one compilation.
    geometry: tuple[int, ...]  # The kernel size, the stride and the padding, each as height and width.


class PooledLayer(ReplacementModule):
    """Base class of the Linear and Conv2d layers, quantized or not, that read a pool."""

    lora_branch: _Branch

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(x)
        return add_image_lora(self, x, output) if isinstance(self, nn.Conv2d) else add_lora(self, x, output)


def add_lora(layer: Any, x: Tensor, output: Tensor, *, is_upsampled: bool = False) -> Tensor:
    """Add each row's adapter to `output`, the result of `layer` for `x`. This may overwrite `output`.

    Args:
        x, output: [batch, ..., channels]
        is_upsampled: Whether the layer's input is `x` after nearest 2× upsampling.
    """
    branch = getattr(layer, "lora_branch", None)
    if branch is None or not branch.pool.is_active:
        return output
    pool, output = branch.pool, output.contiguous()
    geometry = [*branch.geometry, int(is_upsampled)]
    torch.ops.sigmaserve.add_lora(output, x.contiguous(), pool.factors, branch.table, pool.row_slots, geometry)
    return output


def add_image_lora(layer: Any, x: Tensor, output: Tensor, *, is_upsampled: bool = False) -> Tensor:
    """Like `add_lora`, for [batch, channels, height, width]."""
    branch = getattr(layer, "lora_branch", None)
    if branch is None or not branch.pool.is_active:
        return output
    return add_lora(layer, x.movedim(1, -1), output.movedim(1, -1), is_upsampled=is_upsampled).movedim(-1, 1)


def join_branches(layers: Sequence[Any]) -> _Branch | None:
    """Return the `lora_branch` of one layer that concatenates the outputs of consecutive `layers` of equal shape."""
    if not isinstance(layers[0], PooledLayer):
        return None
    first = layers[0].lora_branch
    indices = range(first.first_index, first.first_index + len(layers))
    assert [layer.lora_branch.first_index for layer in layers] == list(indices)
    return first._replace(table=first.pool.table[indices.start : indices.stop])


@functools.cache
def _create_pooled_class(layer_class: type) -> Any:
    return type(f"Pooled{layer_class.__name__}", (PooledLayer, layer_class), {})


def _get_geometry(layer: nn.Module) -> tuple[int, ...]:
    """Return () for a layer that the kernel does not support."""
    if not isinstance(layer, nn.Conv2d):
        return 1, 1, 1, 1, 0, 0
    if isinstance(layer.padding, str) or (layer.dilation, layer.padding_mode) != ((1, 1), "zeros"):
        return ()
    return *layer.kernel_size, *layer.stride, *layer.padding
