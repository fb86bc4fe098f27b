"""Applying a LoRA to a layer's output, for a weight that is shared, quantized, or would round the delta away."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaserve_models.modules.lora_delta import Kronecker, LayerDelta


class LoraLayer(nn.Module):
    """A Linear or Conv2d layer with an unmerged delta. Attributes that it lacks are those of `base`."""

    def __init__(self, base: nn.Linear | nn.Conv2d, delta: LayerDelta) -> None:
        super().__init__()
        self.base = base
        self.train(base.training)
        tensors = pack_delta(delta)
        self._tensor_names = list(tensors)
        for name, tensor in tensors.items():
            dtype = base.weight.dtype if tensor.is_floating_point() else tensor.dtype
            self.register_buffer(name, tensor.to(base.weight.device, dtype))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base":
                raise
            return getattr(self.base, name)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x)
        tensors = {name: getattr(self, name) for name in self._tensor_names}
        return output + compute_output_change(self.base, x, output, tensors)


def pack_delta(delta: LayerDelta) -> dict[str, Tensor]:
    """Return the tensors for `compute_output_change`, with the terms in their smallest form.

    The caller moves them to the layer's device, and casts the floating-point ones to its dtype.
    """
    rows, *column_sizes = delta.weight_shape
    is_linear, columns = len(column_sizes) == 1, math.prod(column_sizes)
    vectors = {"output_gain": delta.output_gain, "input_gain": delta.input_gain, "bias_change": delta.bias}
    tensors = {name: _view_channels(vector, is_linear) for name, vector in vectors.items() if vector is not None}

    other_terms = []
    indices = itertools.count()
    for term in delta.terms:
        if is_linear and isinstance(term, Kronecker):  # Expanded, it would be as large as the base weight.
            index = next(indices)
            tensors[f"left_{index}"], tensors[f"right_{index}"] = balance_factors(term.left, term.right.to_dense())
            tensors[f"rows_{index}"] = term.rows
        else:
            other_terms.append(term)
    delta = delta._replace(terms=tuple(other_terms))
    is_low_rank = sum(term.rank for term in other_terms) * (rows + columns) < rows * columns
    if is_low_rank and (factors := delta.to_factors()):
        tensors["down"], up = balance_factors(*factors)
        tensors["up"] = up if is_linear else up[:, :, None, None]
    elif (dense := delta.dense) is not None:
        tensors["dense"] = dense
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def compute_output_change(layer: Any, x: Tensor, output: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """Return what the delta in `tensors` adds to `output`, the result of `layer` for `x`. It broadcasts to `output`."""
    changes = []
    if "down" in tensors:
        hidden, up = _apply_weight(layer, x, tensors["down"]), tensors["up"]
        changes.append(functional.linear(hidden, up) if up.ndim == 2 else functional.conv2d(hidden, up))
    if "dense" in tensors:
        changes.append(_apply_weight(layer, x, tensors["dense"]))
    for index in range(sum(name.startswith("left_") for name in tensors)):
        left, right = tensors[f"left_{index}"], tensors[f"right_{index}"]
        blocks = left @ x.reshape(*x.shape[:-1], left.shape[1], right.shape[1])
        changes.append(functional.linear(blocks, right).flatten(-2).index_select(-1, tensors[f"rows_{index}"]))
    if "output_gain" in tensors:
        changes.append(_subtract_bias(layer, output, tensors["output_gain"]) * tensors["output_gain"])
    if "input_gain" in tensors:
        # `forward` skips the hooks, of which the caller may be one.
        changes.append(_subtract_bias(layer, layer.forward(x * tensors["input_gain"]), tensors["input_gain"]))
    if "bias_change" in tensors:
        changes.append(tensors["bias_change"])
    return sum(changes[1:], changes[0])


def _apply_weight(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim == 2:
        return functional.linear(x, weight)
    return functional.conv2d(x, weight, None, layer.stride, layer.padding, layer.dilation)


def _subtract_bias(layer: Any, output: Tensor, gain: Tensor) -> Tensor:
    return output if layer.bias is None else output - _view_channels(layer.bias, gain.ndim == 1)


def _view_channels(vector: Tensor, is_linear: bool) -> Tensor:
    return vector if is_linear else vector[:, None, None]


def balance_factors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Give both factors the same maximum, since alpha and the scale can make one underflow in fp16."""
    ratio = torch.nan_to_num(second.abs().max() / first.abs().max(), nan=1, posinf=1).sqrt()
    return (first * ratio, second / ratio) if ratio else (first, second)
