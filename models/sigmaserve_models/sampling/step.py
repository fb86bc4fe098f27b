"""The sampler step and the sampling loop, shared by the engine, calibration and training. Pure and differentiable.

Multiplications and additions stay unfused. Operations such as `addcmul` round differently in their vectorized
and scalar loops, which would make an image depend on its index in the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.sampling.samplers import SamplerTable

# F(c_in·x, c_noise, **condition). The first dimension of every argument is the batch.
Network = Callable[..., Tensor]
_Condition = Mapping[str, Tensor] | None

# The number of previous denoised samples that a step reads: D1, D2 and D3.
HISTORY_LENGTH = 3


class Coefficients(NamedTuple):
    """A `SamplerStep` with its preconditioning. Each tensor is a scalar or [batch, 1, 1, 1]."""

    c_in: Tensor
    c_skip: Tensor
    c_out: Tensor
    c_noise: Tensor
    a: Tensor
    b0: Tensor
    b1: Tensor
    b2: Tensor
    b3: Tensor
    c: Tensor


class SamplerState(NamedTuple):
    """The state between two steps. Each tensor is [batch, channels, height, width]."""

    x: Tensor
    history: list[Tensor]  # The last HISTORY_LENGTH denoised samples, newest first.

    @classmethod
    def from_initial(cls, x: Tensor) -> Self:
        return cls(x, [torch.zeros_like(x)] * HISTORY_LENGTH)


def build_coefficient_matrix(table: SamplerTable, preconditioner: Preconditioner) -> Tensor:
    """Return float64 [steps, fields], with the columns in the order of `Coefficients`."""
    steps = torch.tensor(table.steps, dtype=torch.float64)
    c_in, c_skip, c_out, _ = preconditioner.get_scalings([step.sigma for step in table.steps])
    c_noise = preconditioner.get_scalings([step.model_sigma for step in table.steps]).c_noise
    return torch.column_stack([*map(torch.from_numpy, (c_in, c_skip, c_out, c_noise)), steps[:, 2:]])


def denoise(network: Network, x: Tensor, coefficients: Coefficients, condition: _Condition = None) -> Tensor:
    """Return D(x, σ) = c_skip·x + c_out·F(c_in·x, c_noise) in the dtype of `x`, whatever the network's precision."""
    output = network(coefficients.c_in * x, coefficients.c_noise.flatten().expand(len(x)), **(condition or {}))
    return coefficients.c_skip * x + coefficients.c_out * output.to(x.dtype)


def rescale_guidance(guided: Tensor, conditional: Tensor, guidance_rescale: Tensor) -> Tensor:
    """Move each row's standard deviation toward that of its conditional output (Lin et al. 2024).

    Args:
        guided, conditional: Network outputs, [batch, channels, height, width].
        guidance_rescale: [batch, 1, 1, 1]. A row with 0 is returned unchanged.
    """
    # In float64, so that the order of summation, which varies with the batch size, cannot change a pixel.
    target, actual = (output.double().flatten(1).std(1, correction=0) for output in (conditional, guided))
    ratio = (target / actual).to(guided.dtype).nan_to_num(nan=1.0, posinf=1.0).reshape(guidance_rescale.shape)
    return guided * (1 + guidance_rescale * (ratio - 1))


def sampler_step(
    network: Network,
    x: Tensor,
    history: Sequence[Tensor],
    noise: Tensor,
    coefficients: Coefficients,
    condition: _Condition = None,
    postprocess: Callable[[Tensor], Tensor] = lambda denoised: denoised,
) -> SamplerState:
    """Evaluate the network once and return the next `x` and `history`. No argument is modified.

    x ← a·x + b0·D0 + b1·D1 + b2·D2 + b3·D3 + c·noise, where D0 is this step's denoised sample.

    Args:
        x, noise: [batch, channels, height, width]
        history: D1, D2 and D3, each with the shape of `x`.
        condition: The network's keyword arguments, each [batch, ...].
        postprocess: Applied to the denoised sample before the update, for clipping and inpainting masks.
    """
    d0 = postprocess(denoise(network, x, coefficients, condition))
    d1, d2, d3 = history
    *_, a, b0, b1, b2, b3, c = coefficients
    return SamplerState(a * x + b0 * d0 + b1 * d1 + b2 * d2 + b3 * d3 + c * noise, [d0, d1, d2])


def sample_loop(
    network: Network,
    x: Tensor,
    table: SamplerTable,
    preconditioner: Preconditioner,
    condition: _Condition = None,
    sample_noise: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """Run `table.steps` on a whole batch and return the final `x`, without the table's output filter.

    Args:
        x: The initial state, [batch, channels, height, width], already scaled to `table.initial_sigma`.
        sample_noise: Returns z for a step index, and is called only where c ≠ 0. The default is `torch.randn_like`.
    """
    state = SamplerState.from_initial(x)
    sample_noise = sample_noise or (lambda index: torch.randn_like(x))
    for index, row in enumerate(build_coefficient_matrix(table, preconditioner).to(x)):
        noise = sample_noise(index) if table.steps[index].c else torch.zeros_like(x)
        state = sampler_step(network, state.x, state.history, noise, Coefficients(*row), condition)
    return state.x
