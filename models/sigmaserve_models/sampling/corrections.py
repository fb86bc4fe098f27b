"""Corrections: small networks that a plan applies to each state, at under 0.1% of an evaluation's FLOPs.

They remove error that the linear filters cannot, because it depends on position or is nonlinear in the state.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

# The tensors of a correction by name. Each weight is a matrix, [outputs, inputs].
Weights = Mapping[str, Tensor]

PATCH_SIDE = 2
BLOCK_COUNT = 3
# The dense layer maps the lowest spatial frequencies of its input to those of its output. These are counts per axis.
INPUT_FREQUENCIES, OUTPUT_FREQUENCIES = 3, 4
_INT8_MAX = 127
_CPU_CHUNK_SIZE = 16  # The activations of a small chunk fit in the CPU cache.


def apply_correction(
    correction: bytes, x: Tensor, history: Sequence[Tensor], upload: Callable[[Tensor], Tensor] = Tensor.cpu
) -> Tensor:
    """Return the corrected `x`. It is computed in float64, so that the batch size cannot change a pixel.

    Args:
        x: [batch, channels, height, width]
        history: The last denoised samples, newest first.
        upload: Copies a host tensor to the device of `x`.
    """
    weights = load_weights(correction, x.device, upload)

    def compute_residual(state: Tensor) -> Tensor:
        inputs = whiten_state(weights, state.double())
        return (run_dense_layer(weights, inputs) + weights["gain"] * run_convolutions(weights, inputs)).float()

    chunks = torch.cat([x, *history], dim=1).split(_CPU_CHUNK_SIZE if x.is_cpu else 256)
    return x + torch.cat([compute_residual(chunk) for chunk in chunks])


def whiten_state(weights: Weights, state: Tensor) -> Tensor:
    """Decorrelate the channels of `x` and its history, which are nearly collinear."""
    return torch.unflatten(weights["whitening"] @ state.flatten(2), 2, state.shape[2:])


def compute_frequencies(images: Tensor, count: int) -> Tensor:
    """Return the lowest DCT coefficients of each channel: [batch, channels · count²]."""
    vertical, horizontal = (_get_dct_basis(side, count, images.device) for side in images.shape[2:])
    return (vertical @ images.double() @ horizontal.T).flatten(1)


def run_dense_layer(weights: Weights, inputs: Tensor) -> Tensor:
    coefficients = compute_frequencies(inputs, INPUT_FREQUENCIES) @ weights["dense.weight"].T
    vertical, horizontal = (_get_dct_basis(side, OUTPUT_FREQUENCIES, inputs.device) for side in inputs.shape[2:])
    return vertical.T @ coefficients.reshape(len(inputs), -1, OUTPUT_FREQUENCIES, OUTPUT_FREQUENCIES) @ horizontal


def run_convolutions(weights: Weights, inputs: Tensor) -> Tensor:
    """Run a residual network on patches of `inputs`."""

    def convolve(name: str, hidden: Tensor, side: int) -> Tensor:
        kernel = weights[f"{name}.weight"].reshape(-1, side, side, hidden.shape[1]).permute(0, 3, 1, 2)
        return functional.conv2d(hidden, kernel, weights[f"{name}.bias"], padding=side // 2)

    hidden = convolve("input", functional.pixel_unshuffle(inputs, PATCH_SIDE), 1)
    for index in range(BLOCK_COUNT):
        hidden = hidden + convolve(f"block{index}", functional.silu(hidden), 3)
    return functional.pixel_shuffle(convolve("output", functional.silu(hidden), 1), PATCH_SIDE)


def serialize_weights(weights: Weights) -> bytes:
    """Return a safetensors file in which each `.weight` is int8, with one scale for each row."""
    tensors = {name: tensor.detach().float().contiguous() for name, tensor in weights.items()}
    for name in [name for name in tensors if name.endswith(".weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True).clamp(min=1e-12) / _INT8_MAX
        tensors |= {name: (tensors[name] / scale).round().to(torch.int8), f"{name}.scale": scale}
    return safetensors.torch.save(tensors)


_loaded_weights: dict[tuple[bytes, torch.device], Weights] = {}  # Bounded by the plans that were loaded at start-up.


def load_weights(correction: bytes, device: torch.device, upload: Callable[[Tensor], Tensor]) -> Weights:
    """Return float64 tensors on `device`, which are uploaded at their first use."""
    if (correction, device) not in _loaded_weights:
        tensors = safetensors.torch.load(correction)
        scales = {name: tensors.get(f"{name}.scale", 1) for name in tensors if not name.endswith(".scale")}
        _loaded_weights[correction, device] = {name: upload(tensors[name].double() * scales[name]) for name in scales}
    return _loaded_weights[correction, device]


@cache
def _get_dct_basis(side: int, count: int, device: torch.device) -> Tensor:
    """Return the first `count` rows of the orthonormal DCT-II matrix."""
    positions = (torch.arange(side, dtype=torch.float64, device=device) + 0.5) / side
    basis = torch.cos(math.pi * torch.arange(count, dtype=torch.float64, device=device)[:, None] * positions)
    return functional.normalize(basis, dim=1)
