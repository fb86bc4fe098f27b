"""How each algorithm's tensors form a weight delta. The header has checked their shapes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sigmaserve_models.modules.lora_delta import Dense, Hadamard, Kronecker, LowRank, Term


def create_term(algorithm: str, tensors: Mapping[str, Tensor]) -> Term:
    """Return the delta before alpha / rank, from an adapter's tensors by role."""
    match algorithm:
        case "LoRA":
            return _create_product(tensors["up"], tensors["down"], tensors.get("mid"))
        case "embedding LoRA":
            return LowRank(down=_flatten(tensors["embedding_B"]).T, up=_flatten(tensors["embedding_A"]).T)
        case "LoHa":
            return Hadamard(_create_lycoris_product(tensors, "hada", 1), _create_lycoris_product(tensors, "hada", 2))
        case "LoKr":
            left, right = _create_kronecker_factor(tensors, 1).to_dense(), _create_kronecker_factor(tensors, 2)
            row_count = len(left) * len(right.up if isinstance(right, LowRank) else right.matrix)
            return Kronecker(left, right, torch.arange(row_count))
    return Dense(_flatten(tensors["diff"]))


def compute_dora_gain(adapted_weight: Tensor, magnitude: Tensor, axis: int) -> Tensor:
    """Return the relative change that gives each slice of `adapted_weight` along `axis` the norm in `magnitude`.

    The norm is that of the adapted weight on either axis, as in PEFT, LyCORIS, OneTrainer and ai-toolkit.
    """
    other_axes = [other for other in range(adapted_weight.ndim) if other != axis]
    norms: Tensor = torch.linalg.vector_norm(adapted_weight, dim=other_axes)
    return torch.where(norms > 0, magnitude.flatten() / norms - 1, 0)


def _create_kronecker_factor(tensors: Mapping[str, Tensor], index: int) -> Dense | LowRank:
    matrix = tensors.get(f"lokr_w{index}")
    return _create_lycoris_product(tensors, "lokr", index) if matrix is None else Dense(_flatten(matrix))


def _create_lycoris_product(tensors: Mapping[str, Tensor], prefix: str, index: int) -> LowRank:
    up, down = tensors[f"{prefix}_w{index}_a"], tensors[f"{prefix}_w{index}_b"]
    core = tensors.get(f"{prefix}_t{index}")
    return _create_product(up if core is None else _flatten(up).T, down, core)


def _create_product(up: Tensor, down: Tensor, core: Tensor | None) -> LowRank:
    """A Tucker `core` [rank, rank, height, width] holds the kernel, and is multiplied into `down` [rank, in]."""
    if core is not None:
        down = torch.einsum("ab...,bi->ai...", core, _flatten(down))
    return LowRank(_flatten(down), _flatten(up))


def _flatten(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)
