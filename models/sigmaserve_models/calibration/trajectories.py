"""Sampling a fixed set of seeds. Network outputs are recorded, so that a modified table can reuse a shared prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.model import Condition, Model, sample_initial_noise
from sigmaserve_models.sampling import filters
from sigmaserve_models.sampling.corrections import apply_correction
from sigmaserve_models.sampling.samplers import SamplerTable
from sigmaserve_models.sampling.step import Coefficients, Network, SamplerState, build_coefficient_matrix, sampler_step

# Called with the number of samples after each evaluation of the denoiser.
ProgressCallback = Callable[[int], None]


class Trajectory(NamedTuple):
    """One run of a table. Each tensor is [samples, channels, height, width]."""

    states: list[SamplerState]  # The initial state, then the state after each step. Corrections are applied.
    network_outputs: list[Tensor]  # One for each step, after guidance.
    output: Tensor  # The final x, after the table's output filter if it has one.


@dataclass(frozen=True)
class SampleSet:
    """The initial noise and conditioning of a set of samples. All tensors are [samples, ...], on the host."""

    model: Model
    network: Network  # Accepts any batch size and image size.
    on_progress: ProgressCallback
    initial_noise: Tensor
    guidance: Tensor
    conditions: list[Condition]  # The conditional inputs and, with CFG, the unconditional inputs.

    def __len__(self) -> int:
        return len(self.initial_noise)

    def __getitem__(self, indices: slice | Tensor) -> Self:
        conditions = [{name: tensor[indices] for name, tensor in condition.items()} for condition in self.conditions]
        noise, guidance = self.initial_noise[indices], self.guidance[indices]
        return replace(self, initial_noise=noise, guidance=guidance, conditions=conditions)

    @cached_property
    def noise_features(self) -> Tensor:
        return self.mask_features(filters.compute_noise_features(self.initial_noise), image_count=1)

    def mask_features(self, features: Tensor, image_count: int) -> Tensor:
        """For a text-to-image model, zero all features but the channels of the `image_count` unblurred images.

        A blur's width is a fraction of the side, so its weights hold at one size only. The mean image would overfit
        the few prompts.
        """
        if self.model.info.prompt_limits:
            features[:, image_count * self.initial_noise.shape[1] :] = 0
        return features

    def sample_trajectory(self, table: SamplerTable, cached_outputs: Sequence[Tensor] = ()) -> Trajectory:
        """Run a deterministic `table` on every sample.

        Args:
            cached_outputs: Replace the first network evaluations. They must come from a trajectory in which those
                evaluations had the same inputs.
        """
        preconditioner = self.model.info.preconditioner
        noises = [filters.apply_filter(weights, self.noise_features) for weights in table.noise_filters]
        x = noises.pop(0) if noises else self.initial_noise * preconditioner.get_init_noise_sigma(table.initial_sigma)
        states, outputs = list[SamplerState](), list[Tensor]()

        def append_state(state: SamplerState) -> None:
            if len(states) < len(table.corrections):  # While a table is being fitted, its last states have none.
                state = state._replace(x=apply_correction(table.corrections[len(states)], *state))
            states.append(state)

        def call_network(x: Tensor, c_noise: Tensor) -> Tensor:
            index = len(outputs)
            outputs.append(cached_outputs[index] if index < len(cached_outputs) else self._call_guided(x, c_noise))
            return outputs[-1]

        append_state(SamplerState.from_initial(x))
        for index, row in enumerate(build_coefficient_matrix(table, preconditioner).to(x) if table.steps else ()):
            noise = noises[index] if index < len(noises) else torch.zeros_like(x)
            append_state(sampler_step(call_network, *states[-1], noise, Coefficients(*row)))
        output = filters.apply_output_filter(table.output_filter, *states[-1]) if table.output_filter else states[-1].x
        return Trajectory(states, outputs, output)

    def _call_guided(self, x: Tensor, c_noise: Tensor) -> Tensor:
        output, *unconditional = (self.network(x, c_noise, **condition) for condition in self.conditions)
        self.on_progress(len(self))
        return self.model.apply_guidance(output, unconditional[0], self.guidance) if unconditional else output


def create_sample_set(
    model: Model,
    network: Network,
    on_progress: ProgressCallback,
    conditionings: dict[int, Conditioning],
    size: tuple[int, int],
) -> SampleSet:
    """Sample the noise and encode `conditionings`, which are keyed by seed, for images of `size`."""
    noise = sample_initial_noise(conditionings, model.info.get_state_shape(*size))
    guidance = torch.tensor([conditioning.guidance for conditioning in conditionings.values()]).reshape(-1, 1, 1, 1)
    embeddings = [model.encode_conditioning(value, ImageInputs(*size)) for value in conditionings.values()]
    branches = [rows for rows in zip(*embeddings, strict=True) if rows[0] is not None]
    conditions = [{name: torch.stack([row[name] for row in rows]).cpu() for name in rows[0]} for rows in branches]
    return SampleSet(model, network, on_progress, noise, guidance, conditions)
