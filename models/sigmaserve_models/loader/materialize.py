"""Fills a skeleton with its weights, one tensor at a time, so that peak memory is close to the resident size."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from sigmaserve_models.loader.skeletons import LazyModule
from sigmaserve_models.loader.tensors import LazyTensor
from sigmaserve_models.modules.quantized import QUANTIZED_CLASSES, set_quantized_weight
from sigmaserve_models.modules.quantized_weight import quantize_weight
from sigmaserve_models.spec import Quantization

# Adds the LoRA deltas to the named tensor, which is then rounded to the dtype or, if that is None, quantized.
MergeFunction = Callable[[str, Tensor, torch.dtype | None], Tensor]
_Action = Literal["cast", "keep_format", "quantize"]

_QUANTIZED_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
# The parent modules read these weights directly: FIR resampling, a VQ codebook, and CLIP's positions.
_DIRECTLY_READ_WEIGHTS = ("Conv2d_0.weight", "quantize.embedding.weight", "position_embedding.weight")


class Storage(NamedTuple):
    """How a component's weights are held in memory. A layer that is quantized in its file always stays so."""

    dtype: torch.dtype  # The compute dtype.
    quantization: Quantization = "none"
    keep_stored_dtype: bool = False  # If True, a layer's weight that is narrower than `dtype` is upcast on use.


class _Slot(NamedTuple):
    """One parameter or buffer of a skeleton."""

    name: str
    initial_value: Tensor
    owners: list[tuple[nn.Module, str]]  # Each module and its attribute name. A tied weight has several.
    source: LazyTensor | None  # None for a buffer that keeps its initial value.
    dtype: torch.dtype
    action: _Action


def get_tensor_sizes(lazy: LazyModule, storage: Storage) -> dict[str, int]:
    """Return the resident bytes of each parameter and buffer, without reading any."""
    return {slot.name: _get_resident_bytes(slot) for slot in _list_slots(lazy, storage)}


def materialize_module(
    lazy: LazyModule, storage: Storage, get_device: Callable[[str], str], merge: MergeFunction | None = None
) -> Any:
    """Load the weights into `lazy.skeleton` and return it. `get_device` takes the name of a parameter or buffer."""
    for slot in list(_list_slots(lazy, storage)):
        device, layers = get_device(slot.name), [layer for layer, _ in slot.owners]
        if slot.source and slot.action == "keep_format":
            set_quantized_weight(layers, slot.source.read_quantized(), slot.dtype, device)
            continue
        tensor = slot.source.read() if slot.source else slot.initial_value
        if merge:
            tensor = merge(slot.name, tensor, None if slot.action == "quantize" else slot.dtype)
        if slot.action == "quantize":
            weight = quantize_weight(tensor, _QUANTIZED_DTYPES[storage.quantization])
            set_quantized_weight(layers, weight, slot.dtype, device)
            continue
        tensor = tensor.to(device, slot.dtype, non_blocking=True)  # A ControlNet loads while steps are queued.
        if isinstance(slot.initial_value, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for layer, attribute in slot.owners:
            setattr(layer, attribute, tensor)
    return lazy.skeleton


def _list_slots(lazy: LazyModule, storage: Storage) -> Iterator[_Slot]:
    skeleton = lazy.skeleton
    names_by_tensor: dict[Tensor, list[str]] = defaultdict(list)
    for get_named_tensors in (skeleton.named_parameters, skeleton.named_buffers):
        for name, tensor in get_named_tensors(remove_duplicate=False):
            names_by_tensor[tensor].append(name)
    fp32_module_names = _get_fp32_module_names(skeleton, storage.dtype)

    for tensor, names in names_by_tensor.items():
        name, source = names[0], lazy.tensors.get(names[0])
        paths = (alias.rpartition(".") for alias in names)
        owners = list(dict.fromkeys((skeleton.get_submodule(path), key) for path, _, key in paths))
        dtype = torch.float32 if fp32_module_names.intersection(name.split(".")) else storage.dtype
        if not tensor.is_floating_point() or not (source or tensor.is_meta):
            dtype = tensor.dtype  # A computed buffer, such as RoPE's frequencies, needs its precision.
        action: _Action = "cast"
        if all(type(layer) in QUANTIZED_CLASSES and key == "weight" for layer, key in owners):
            action = _select_action(skeleton, name, source, storage._replace(dtype=dtype))
        yield _Slot(name, tensor, owners, source, dtype, action)


def _select_action(skeleton: nn.Module, name: str, source: LazyTensor | None, storage: Storage) -> _Action:
    """Decide for the weight of a layer that has a quantized equivalent."""
    if name.endswith(_DIRECTLY_READ_WEIGHTS) or (source and source.transforms):
        return "cast"
    if source and source.is_quantized:
        return "keep_format"
    if storage.quantization != "none" and _is_quantizable(skeleton, name.removesuffix(".weight")):
        return "quantize"
    is_narrower = source is not None and source.dtype.itemsize < storage.dtype.itemsize
    return "keep_format" if storage.keep_stored_dtype and is_narrower else "cast"


def _is_quantizable(skeleton: nn.Module, path: str) -> bool:
    """Select the linear layers of the repeated blocks. The embeddings and the output are small and sensitive."""
    child_name = path.partition(".")[0]
    is_in_block = child_name == "mid_block" or isinstance(getattr(skeleton, child_name), nn.ModuleList)
    return is_in_block and type(skeleton.get_submodule(path)) is nn.Linear and not path.endswith("time_emb_proj")


def _get_resident_bytes(slot: _Slot) -> int:
    if slot.source and slot.action == "keep_format":
        return slot.source.stored_bytes
    tensor = slot.initial_value
    return tensor.numel() + 4 * len(tensor) if slot.action == "quantize" else tensor.numel() * slot.dtype.itemsize


def _get_fp32_module_names(skeleton: Any, dtype: torch.dtype) -> set[str]:
    """Return the submodules that the module's library would load in fp32, such as T5's `wo` under fp16."""
    if hasattr(skeleton, "_get_dtype_plan"):  # transformers
        return set(skeleton._get_dtype_plan(dtype))
    return set(getattr(skeleton, "_keep_in_fp32_modules", None) or ())
