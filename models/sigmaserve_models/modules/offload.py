"""Runs modules whose weights are in host memory, with the same kernels and results as resident ones.

The loader leaves those weights on the CPU. Hooks then upload them, in one of two ways:

- `upload_on_call`, for a module that runs once for each request: each layer's weights are allocated while it runs.
- `stream_blocks`, for the denoiser: a block's tensors are permanent views into one of two device buffers, which a
  side stream fills ahead of it. Their addresses never change, so compiled code and CUDA graphs stay valid.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sigmaserve_models.modules import offload_transfer
from sigmaserve_models.modules.lora import LoraLayer

# One buffer is filled while the block in the other one runs.
STREAM_BUFFER_COUNT = 2
# As torch's allocator aligns tensors. cuBLAS selects kernels by the alignment of their operands.
ALIGNMENT = 512

_HOST_TENSORS, _STREAMER = "_host_tensors", "_block_streamer"  # The attributes that this module adds.

Layer = TypeVar("Layer", bound=nn.Module)


class _HostTensor(NamedTuple):
    """A parameter or a buffer of `module`, with its value in host memory."""

    module: nn.Module
    name: str
    value: Tensor

    def assign(self, tensor: Tensor) -> None:
        """Bypass `setattr`, which a thread that builds skeletons patches for the whole process."""
        if self.name in self.module._parameters:
            self.module._parameters[self.name] = nn.Parameter(tensor, requires_grad=False)
        elif self.name in self.module._buffers:  # An optimization that was undone has removed its buffers.
            self.module._buffers[self.name] = tensor

    def record(self) -> None:
        vars(self.module).setdefault(_HOST_TENSORS, {})[self.name] = self.value


class _Copy(NamedTuple):
    block_index: int
    wait: Callable[[], None]


def find_blocks(denoiser: nn.Module) -> dict[str, nn.Module]:
    """Return the blocks that can be streamed, by name and in execution order."""
    blocks = [item for item in denoiser.named_modules() if type(item[1]).__name__.endswith("TransformerBlock")]
    blocks.sort(key=lambda item: item[0].startswith("up_blocks"))  # A UNet registers these before its `mid_block`.
    # The first block hides the first upload, and DiT reads its weights after the last block.
    return dict(blocks[1:])


def get_execution_device(module: nn.Module) -> torch.device:
    """Return the device of `module`'s inputs, even if its first parameters are in host memory."""
    return next((parameter.device for parameter in module.parameters() if not parameter.is_cpu), torch.device("cpu"))


def read_on_host(layer: Layer) -> Layer:
    """Return a shallow copy of `layer` that holds its offloaded tensors' host values. This is safe on any thread."""
    duplicate, host_tensors = copy.copy(layer), vars(layer).get(_HOST_TENSORS, {})
    for table in ("_parameters", "_buffers"):
        vars(duplicate)[table] = {name: host_tensors.get(name, tensor) for name, tensor in vars(layer)[table].items()}
    vars(duplicate)["_modules"] = {name: child and read_on_host(child) for name, child in layer._modules.items()}
    return duplicate


@torch.inference_mode(False)
def pin_host_tensors(root: nn.Module) -> None:
    for tensor in {id(each.value): each.value for each in _find_host_tensors(*root.modules())}.values():
        _, (pinned,) = _pack_tensors([tensor])
        tensor.data = pinned  # In place, so that tied weights stay tied.


@torch.inference_mode(False)
def upload_on_call(root: nn.Module, device: torch.device) -> None:
    """Pin the host tensors of `root`, and upload each layer's for the duration of its calls."""
    pin_host_tensors(root)

    def upload(host_tensors: list[_HostTensor], *_: Any) -> None:
        for each in host_tensors:
            each.assign(each.value.to(device, non_blocking=True))

    wrapped_layers = {layer.base for layer in root.modules() if isinstance(layer, LoraLayer)}
    for layer in root.modules():
        owners = layer.modules() if isinstance(layer, LoraLayer) else [layer]  # DoRA reads its base after calling it.
        if layer not in wrapped_layers and (host_tensors := _find_host_tensors(*owners)):
            for each in host_tensors:
                each.record()
            layer.register_forward_pre_hook(partial(upload, host_tensors))
            layer.register_forward_hook(partial(_restore_host_tensors, host_tensors), always_call=True)


def stream_blocks(network: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Stream the host parameters of `blocks`, which each call of `network` should run once and in this order."""
    # Undoing an optimization restores a module's earlier buffers, so those cannot be views that `bind` replaces.
    for each in _find_host_tensors(*(module for block in blocks for module in block.modules())):
        if each.name in each.module._buffers:
            each.assign(each.value.to(device))
    streamer = vars(network)[_STREAMER] = _BlockStreamer(blocks, device)
    network.register_forward_pre_hook(streamer.start_pass)
    network.register_forward_hook(streamer.finish_pass, always_call=True)
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(streamer.wait_for_block, index))
        block.register_forward_hook(partial(streamer.release_block, index))


@contextlib.contextmanager
def edit_weights(root: nn.Module) -> Iterator[None]:
    """Give the streamed blocks under `root` their host values, to be cast or fused. Captured graphs become invalid."""
    streamers = [vars(module)[_STREAMER] for module in root.modules() if _STREAMER in vars(module)]
    with contextlib.ExitStack() as stack:
        for streamer in streamers:
            streamer.unbind()
            stack.callback(streamer.bind)
        yield


class _BlockStreamer:
    """Block i uses buffer i mod 2. A pass assumes nothing about the buffers, so graphs can replay in any order."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._blocks = blocks
        self._device = device
        self._stream = offload_transfer.CopyStream(device)
        self._sources = [torch.empty(0, dtype=torch.uint8)] * len(blocks)  # Each block's tensors, flat and pinned.
        self._targets: list[Tensor] = []
        self._host_tensors: list[_HostTensor] = []
        self._copies: dict[int, _Copy] = {}  # Those in flight, by buffer.
        self.bind()

    @torch.inference_mode(False)
    def bind(self) -> None:
        """Pack each block's host tensors, and replace them with views into its device buffer."""
        packed_blocks = [self._pack_block(index) for index in range(len(self._blocks))]
        sizes = [len(source) for source in self._sources]
        buffers = [
            torch.empty(max(sizes[first::STREAM_BUFFER_COUNT], default=0), dtype=torch.uint8, device=self._device)
            for first in range(STREAM_BUFFER_COUNT)
        ]
        self._targets = [buffers[index % STREAM_BUFFER_COUNT][:size] for index, size in enumerate(sizes)]
        for target, host_tensors in zip(self._targets, packed_blocks, strict=True):
            for each in host_tensors:
                each.record()
                each.assign(_view_like(each.value, target, int(each.value.storage_offset()) * each.value.itemsize))
            self._host_tensors += host_tensors

    @torch.inference_mode(False)
    def unbind(self) -> None:
        _restore_host_tensors(self._host_tensors)
        for each in self._host_tensors:
            vars(each.module)[_HOST_TENSORS].clear()
        self._targets, self._host_tensors = [], []

    def start_pass(self, *_: Any) -> None:
        for index in range(STREAM_BUFFER_COUNT):
            self._start_copy(index)

    def wait_for_block(self, index: int, *_: Any) -> None:
        buffer_index = index % STREAM_BUFFER_COUNT
        if buffer_index not in self._copies or self._copies[buffer_index].block_index != index:  # It runs out of order.
            self._start_copy(index)
        self._copies.pop(buffer_index).wait()

    def release_block(self, index: int, *_: Any) -> None:
        self._start_copy(index + STREAM_BUFFER_COUNT)

    def finish_pass(self, *_: Any) -> None:
        """Join the copies that an error left, which could otherwise overwrite a later pass's blocks."""
        while self._copies:
            self._copies.popitem()[1].wait()

    def _start_copy(self, index: int) -> None:
        if index < len(self._blocks):
            wait = self._stream.start_copy(self._targets[index], self._sources[index])
            self._copies[index % STREAM_BUFFER_COUNT] = _Copy(index, wait)

    def _pack_block(self, index: int) -> list[_HostTensor]:
        host_tensors = _find_host_tensors(*self._blocks[index].modules())
        address = self._sources[index].data_ptr()
        if any(each.value.untyped_storage().data_ptr() != address for each in host_tensors):
            self._sources[index], values = _pack_tensors([each.value for each in host_tensors])
            host_tensors = [each._replace(value=value) for each, value in zip(host_tensors, values, strict=True)]
            _restore_host_tensors(host_tensors)  # This frees the originals before the next block is packed.
        return host_tensors


def _find_host_tensors(*modules: nn.Module) -> list[_HostTensor]:
    return [
        _HostTensor(module, name, tensor)
        for module in modules
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and tensor.is_cpu and tensor.numel()
    ]


def _restore_host_tensors(host_tensors: Sequence[_HostTensor], *_: Any) -> None:
    for each in host_tensors:
        each.assign(each.value)


def _pack_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Copy `tensors` into one pinned buffer. Return it and their views, which overlap wherever the originals do."""
    offsets, byte_count, end_address = {}, 0, 0
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        address = tensor.data_ptr()
        if address >= end_address:
            byte_count, end_address = -(-byte_count // ALIGNMENT) * ALIGNMENT, address
        offsets[address] = byte_count - (end_address - address)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        growth = max(0, address + extent * tensor.itemsize - end_address)
        byte_count, end_address = byte_count + growth, end_address + growth
    flat = offload_transfer.allocate_pinned(-(-byte_count // ALIGNMENT) * ALIGNMENT)
    return flat, [_view_like(tensor, flat, offsets[tensor.data_ptr()]).copy_(tensor) for tensor in tensors]


def _view_like(template: Tensor, flat: Tensor, byte_offset: int) -> Tensor:
    """Return a view into the uint8 tensor `flat` with the dtype, shape and strides of `template`."""
    view = flat.view(template.dtype).as_strided(template.shape, template.stride(), byte_offset // template.itemsize)
    return view.detach()
