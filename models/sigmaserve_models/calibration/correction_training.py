"""Training one correction on recorded states. It needs no pass through the denoiser."""

import torch
from torch import Tensor

from sigmaserve_models.sampling import corrections
from sigmaserve_models.sampling.step import SamplerState

_HIDDEN_WIDTH = 16
_RIDGE = 100  # In samples, for inputs of unit variance.
_EPOCH_COUNT = 30
_BATCH_SIZE = 16
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.1


def train_correction(state: SamplerState, target: Tensor) -> bytes:
    """Return the correction that moves `state.x` toward `target`. Mirrored copies double the training set."""
    stacked = torch.cat([state.x, *state.history], dim=1)
    weights = {"whitening": _compute_whitening(stacked)}
    inputs, residuals = corrections.whiten_state(weights, stacked), target - state.x
    inputs, residuals = (torch.cat([tensor, tensor.flip(3)]) for tensor in (inputs, residuals))
    weights["dense.weight"] = _fit_dense_layer(inputs, residuals)
    residuals = residuals - corrections.run_dense_layer(weights, inputs).float()
    weights["gain"] = residuals.std().clamp(min=1e-12)
    with torch.inference_mode(False), torch.enable_grad():
        weights |= _train_convolutions(inputs.clone(), residuals / weights["gain"])
    return corrections.serialize_weights(weights)


def _compute_whitening(images: Tensor) -> Tensor:
    """Return the inverse square root of the channels' second moments. An empty history gets weight 0."""
    moments = sum(rows.T @ rows for rows in (image.flatten(1).T.double() for image in images)) / images[:, 0].numel()
    eigenvalues, eigenvectors = torch.linalg.eigh(moments)
    gains = torch.where(eigenvalues > 1e-9 * eigenvalues.max(), eigenvalues.rsqrt(), 0)
    whitening: Tensor = (eigenvectors * gains) @ eigenvectors.T
    return whitening.float()


def _fit_dense_layer(inputs: Tensor, targets: Tensor) -> Tensor:
    columns = corrections.compute_frequencies(inputs, corrections.INPUT_FREQUENCIES)
    ridge = _RIDGE * columns.square().mean() * torch.eye(columns.shape[1])
    products = columns.T @ corrections.compute_frequencies(targets, corrections.OUTPUT_FREQUENCIES)
    solution: Tensor = torch.linalg.solve(columns.T @ columns + ridge, products)
    return solution.T


def _train_convolutions(inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Minimize the mean RMSE with Muon, which takes few steps on a network this small."""
    generator, patch_area = torch.Generator().manual_seed(0), corrections.PATCH_SIDE**2
    shapes = {"input": (_HIDDEN_WIDTH, inputs.shape[1] * patch_area)}
    shapes |= {f"block{index}": (_HIDDEN_WIDTH, 9 * _HIDDEN_WIDTH) for index in range(corrections.BLOCK_COUNT)}
    matrices = {
        f"{name}.weight": torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()
    }
    matrices["output.weight"] = torch.zeros(targets.shape[1] * patch_area, _HIDDEN_WIDTH)
    biases = {name.replace("weight", "bias"): torch.zeros(len(matrix)) for name, matrix in matrices.items()}
    weights = {name: tensor.requires_grad_() for name, tensor in (matrices | biases).items()}

    epochs = (torch.randperm(len(inputs), generator=generator) for _ in range(_EPOCH_COUNT))
    batches = [indices for epoch in epochs for indices in epoch.split(_BATCH_SIZE)]
    muon = torch.optim.Muon(matrices.values(), _LEARNING_RATE, _WEIGHT_DECAY, momentum=0.9)
    optimizers = muon, torch.optim.Adam(biases.values(), _LEARNING_RATE / 2)
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches)) for optimizer in optimizers]
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    for indices in batches:
        errors = corrections.run_convolutions(weights, inputs[indices]) - targets[indices]
        torch.linalg.vector_norm(errors.flatten(1), dim=1).mean().backward()
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.optimizer.zero_grad()
            scheduler.step()
    return weights
