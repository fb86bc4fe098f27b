"""Layers that keep their weight in its storage format, and dequantize it on each use."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaserve_models.modules.quantized_weight import QuantizedWeight, WeightFormat, quantize_rows

_FP8_MATMUL_ALIGNMENT = 16
_FP8_MATMUL_CAPABILITY = (8, 9)


class QuantizedLayer(nn.Module):
    """Has the attributes and the bias of the layer that it replaces.

    `weight_data` and `weight_scale` have integer dtypes, so that `module.to(dtype)` leaves them unchanged. `weight` has
    no elements: it only carries the compute dtype and the device, which parent modules read from it.
    """

    weight: Tensor
    weight_data: Tensor
    weight_scale: Tensor | None
    weight_format: WeightFormat
    weight_shape: tuple[int, ...]

    def dequantize(self, dtype: torch.dtype | None = None, *, is_temporary: bool = False) -> Tensor:
        """Return the weight in `dtype`, by default the compute dtype."""
        weight = QuantizedWeight(self.weight_data, self._get_scale(), self.weight_format, self.weight_shape)
        return weight.dequantize(dtype or self.weight.dtype, is_temporary=is_temporary)

    def _get_scale(self) -> Tensor | None:
        return None if self.weight_scale is None else self.weight_scale.view(torch.float32)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    uses_fp8_matmul = False

    def forward(self, x: Tensor) -> Tensor:
        if self.uses_fp8_matmul:
            return self._multiply_in_fp8(x)
        return functional.linear(x, self.dequantize(is_temporary=True), self.bias)

    def _multiply_in_fp8(self, x: Tensor) -> Tensor:
        """Each token has its own scale, so no row of a batch depends on another."""
        tokens, token_scale = quantize_rows(x.reshape(-1, self.in_features).contiguous(), torch.float8_e4m3fn)
        scale = self._get_scale()
        output: Tensor = torch._scaled_mm(
            tokens,
            self.weight_data.view(torch.float8_e4m3fn).t(),
            token_scale,
            token_scale.new_ones(1, self.out_features) if scale is None else scale.view(1, -1),
            bias=None if self.bias is None else self.bias.bfloat16(),
            out_dtype=torch.bfloat16,  # The only dtype that every kernel with row-wise scales supports.
            use_fast_accum=True,
        )
        return output.to(x.dtype).view(*x.shape[:-1], self.out_features)


class QuantizedConv2d(QuantizedLayer, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._conv_forward(x, self.dequantize(is_temporary=True), self.bias)
        return output


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        """Dequantize only the rows of the indices `x`, unless GGUF blocks span the rows."""
        if self.weight_data.shape[0] != self.num_embeddings:
            return functional.embedding(x, self.dequantize())
        rows, scale = x.flatten(), self._get_scale()
        shape = (*x.shape, self.embedding_dim)
        weight = QuantizedWeight(
            self.weight_data[rows], None if scale is None else scale[rows], self.weight_format, shape
        )
        return weight.dequantize(self.weight.dtype)


QUANTIZED_CLASSES: dict[type, type[QuantizedLayer]] = {
    nn.Linear: QuantizedLinear,
    nn.Conv2d: QuantizedConv2d,
    nn.Embedding: QuantizedEmbedding,
}


def set_quantized_weight(layers: list[Any], weight: QuantizedWeight, dtype: torch.dtype, device: str) -> None:
    """Convert `layers`, which share one weight, to `QuantizedLayer`s in place. `dtype` is the compute dtype."""
    tensors = {
        "weight": torch.empty(0, dtype=dtype),
        "weight_data": weight.data,
        "weight_scale": None if weight.scale is None else weight.scale.view(torch.int32),
    }
    for name, tensor in tensors.items():
        parameter = None if tensor is None else nn.Parameter(tensor.to(device), requires_grad=False)
        for layer in layers:
            layer.register_parameter(name, parameter)
    for layer in layers:
        layer.__class__ = QUANTIZED_CLASSES[type(layer)]
        layer.weight_format, layer.weight_shape = weight.format, weight.shape


def has_quantized_layers(module: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLayer) for layer in module.modules())


def has_fp8_tensor_cores(device: str) -> bool:
    is_nvidia_gpu = torch.device(device).type == "cuda" and torch.version.cuda is not None
    return is_nvidia_gpu and torch.cuda.get_device_capability(device) >= _FP8_MATMUL_CAPABILITY


def enable_fp8_matmul(module: nn.Module) -> None:
    """Quantize the activations of each e4m3 linear layer that the tensor cores can run."""
    for layer in module.modules():
        if isinstance(layer, QuantizedLinear):
            is_aligned = not any(size % _FP8_MATMUL_ALIGNMENT for size in layer.weight_shape)
            layer.uses_fp8_matmul = is_aligned and layer.weight_format == WeightFormat(torch.float8_e4m3fn)
