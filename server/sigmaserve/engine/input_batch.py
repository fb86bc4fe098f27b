"""The device buffers of a batch group, and the step that advances any mix of its samples."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sigmaserve.engine.noise import get_initialization_key, sample_initial_states, sample_step_noise
from sigmaserve.engine.request import SampleState, group_samples
from sigmaserve.engine.step_inputs import COEFFICIENTS, METADATA, SCRATCH_SLOT, RowMetadata, build_step_inputs
from sigmaserve.runners.base import Batch, Device, StepFunction
from sigmaserve_models.model import Condition, Model
from sigmaserve_models.sampling.corrections import apply_correction
from sigmaserve_models.sampling.filters import apply_output_filter
from sigmaserve_models.sampling.samplers import OutputFilter
from sigmaserve_models.sampling.step import HISTORY_LENGTH, Coefficients, Network, rescale_guidance, sampler_step

_PROBE_SLOT = 1
_MAX_IDLE_BYTES = 2**27  # Of the slots that an idle batch keeps for the sake of its graphs.


def get_slot_bytes(shape: tuple[int, ...], condition: Condition) -> int:
    return 4 * (4 + HISTORY_LENGTH) * math.prod(shape) + 2 * sum(tensor.nbytes for tensor in condition.values())


class InputBatch(Batch):
    """Persistent buffers with one slot for each sample, so that a CUDA graph stays valid as samples change."""

    def __init__(
        self,
        model: Model,
        device: Device,
        shape: tuple[int, ...],
        example_condition: Condition,
        slot_count: int,
        *,
        is_resizable: bool = False,
    ) -> None:
        """If `is_resizable`, slots are allocated as samples need them, and each allocation drops `graphs`."""
        super().__init__(model, device, shape, example_condition)
        self.slot_count = slot_count
        self._is_resizable = is_resizable

        def allocate(*slot_shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            buffer = torch.empty(0 if is_resizable else 1 + slot_count, *slot_shape, dtype=dtype, device=device.torch)
            buffer[: SCRATCH_SLOT + 1] = 0
            return buffer

        self._state = allocate(1 + HISTORY_LENGTH, *shape)  # x, then the denoised history, newest first.
        self._inpainting = allocate(2, *shape)  # 1 − mask, and (1 − mask)·x0.
        self._noise = allocate(*shape)  # Of the next step.
        self._condition = {name: allocate(2, *t.shape, dtype=t.dtype) for name, t in example_condition.items()}
        # [slots, steps, *shape], for samples with a plan. No graph reads it, so it grows as they need it.
        self._filtered_noise: Tensor | None = None

    def release_slots(self) -> None:
        """Free the buffers that no graph reads, in a batch that has no samples."""
        self._filtered_noise = None
        if self._is_resizable and len(self._state):
            byte_count = len(self._state) * get_slot_bytes(self.shape, self.example_condition)
            if not self.graphs or byte_count > _MAX_IDLE_BYTES:
                self._replace_buffers(lambda buffer: buffer.new_empty(0, *buffer.shape[1:]))

    def add_samples(self, samples: Sequence[SampleState]) -> None:
        """Write each sample's initial state, mask and embeddings into its slot. A failed call can be retried."""
        last_slot = max(sample.slot for sample in samples)
        if any(last_slot >= len(each) for each in (self._state, self._noise, *self._condition.values())):
            self._replace_buffers(partial(self._grow_buffer, last_slot))
        upload, slots = self.device.upload, self._upload_slots(samples)
        # A zero coefficient would not cancel a NaN that the slot's previous sample left.
        for buffer in (self._state, self._noise, self._inpainting):
            buffer.index_fill_(0, slots, 0)
        for group in group_samples(samples, get_initialization_key).values():
            states = sample_initial_states(group, self.model.info.preconditioner, self.device)
            group_slots = slots if len(group) == len(samples) else self._upload_slots(group)
            self._state[:, 0].index_copy_(0, group_slots, states[:, 0])
            if step_count := states.shape[1] - 1:
                buffer = self._reserve_filtered_noise(max(sample.slot for sample in group), step_count)
                buffer[:, :step_count].index_copy_(0, group_slots, states[:, 1:])
        for sample in samples:
            if (init_latents := sample.inputs.init_latents) and init_latents.mask is not None:
                inverse_mask = (1 - init_latents.mask).expand(self.shape)
                self._inpainting[sample.slot] = upload(torch.stack([inverse_mask, inverse_mask * init_latents.x0]))
        for name, buffer in self._condition.items():
            embeddings = [sample.inputs.embeddings[sample.index] for sample in samples]
            rows = [
                row[name] for each in embeddings for row in (each.conditional, each.unconditional or each.conditional)
            ]
            buffer.index_copy_(0, slots, upload(torch.stack(rows)).unflatten(0, (-1, 2)))

    def prepare_step(self, samples: Sequence[SampleState]) -> Tensor:
        """Upload the step's noise, and return `step_inputs` on the host: [batch, METADATA + COEFFICIENTS]."""
        self.correct_states(samples)
        step_inputs = build_step_inputs(
            [sample.templates.rows[sample.step_index] for sample in samples], [sample.slot for sample in samples]
        )
        if step_inputs.numpy()[:, -1].any():  # The last coefficient scales the noise.
            self._write_step_noise(samples)
        return step_inputs

    def correct_states(self, samples: Sequence[SampleState]) -> None:
        """Apply the correction that each sample's plan has at its `step_index`. A repeated call changes nothing."""
        groups: dict[bytes, list[SampleState]] = {}
        for sample in samples:
            if (corrections := sample.request.table.corrections) and sample.corrected_step_index != sample.step_index:
                groups.setdefault(corrections[sample.step_index], []).append(sample)
        for correction, group in groups.items():
            slots = self._upload_slots(group)
            x, *history = self._state.index_select(0, slots).unbind(1)
            self._state[:, 0].index_copy_(0, slots, apply_correction(correction, x, history, self.device.upload))
            for sample in group:
                sample.corrected_step_index = sample.step_index

    def make_padding(self, batch_size: int) -> Tensor:
        return torch.zeros(batch_size, COEFFICIENTS.stop)

    def execute_step(self, network: Network, step_inputs: Tensor) -> None:
        """Evaluate the network once for each row. Only the last line writes, so a failed step can be retried."""
        columns = step_inputs.T.reshape(COEFFICIENTS.stop, -1, *[1] * len(self.shape))
        source_slot, target_slot, condition_index, unconditional_row = columns[:4].flatten(1).long()
        guidance, clip_range, guidance_rescale = columns[4 : METADATA.stop]

        x, *history = self._state.index_select(0, source_slot).unbind(1)
        noise = self._noise.index_select(0, source_slot)
        inverse_mask, unmasked_x0 = self._inpainting.index_select(0, source_slot).unbind(1)
        condition = {name: t.flatten(0, 1).index_select(0, condition_index) for name, t in self._condition.items()}

        def run_guided(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
            output = network(x, c_noise, **condition)
            guided = self.model.apply_guidance(output, output.index_select(0, unconditional_row), guidance)
            # A CUDA graph may depend on the model, but not on a value in `step_inputs`.
            if self.model.info.guidance_mode != "cfg" or (guidance_rescale.is_cpu and not guidance_rescale.any()):
                return guided
            return rescale_guidance(guided, output, guidance_rescale)

        def clip_and_mask(denoised: Tensor) -> Tensor:
            return torch.add((1 - inverse_mask) * denoised.clamp(-clip_range, clip_range), unmasked_x0)

        coefficients = Coefficients(*columns[COEFFICIENTS])
        x_next, history_next = sampler_step(run_guided, x, history, noise, coefficients, condition, clip_and_mask)
        self._state.index_copy_(0, target_slot, torch.stack([x_next, *history_next], dim=1))

    def run_probe(self, step: StepFunction, batch_size: int) -> Tensor:
        inputs, slot, row = self.make_example_inputs(1), _PROBE_SLOT, batch_size - 1
        for buffer in (self._state, self._noise, self._inpainting):
            buffer[slot] = 0
        self._state[slot, 0] = self.device.upload(inputs["x"][0])
        for name, buffer in self._condition.items():
            buffer[slot] = self.device.upload(inputs[name])
        # These coefficients make the next x equal to the network's output.
        coefficients = {"c_in": 1.0, "c_out": 1.0, "c_noise": float(inputs["c_noise"]), "b0": 1.0}
        step_inputs = self.make_padding(batch_size)
        step_inputs.numpy()[row, METADATA] = RowMetadata(slot, slot, 2 * slot, row, 1, math.inf)
        step_inputs.numpy()[row, COEFFICIENTS] = [coefficients.get(name, 0) for name in Coefficients._fields]
        step(step_inputs)
        return self._state[slot, 0].to("cpu", copy=True)

    def get_final_states(self, samples: Sequence[SampleState], output_filter: OutputFilter | None) -> Tensor:
        """Return a copy of x after a plan's output filter, if there is one: [len(samples), *shape]."""
        x, *history = self._state.index_select(0, self._upload_slots(samples)).unbind(1)
        return apply_output_filter(output_filter, x, history, self.device.upload) if output_filter else x.contiguous()

    def record_trajectories(self, samples: Sequence[SampleState]) -> None:
        """Append x and the latest denoised sample, for requests that ask for it. Only those wait for the device."""
        for sample in samples:
            if sample.request.has_trajectory:
                sample.trajectory += (self._state[sample.slot, :2].to("cpu", copy=True),)

    def get_denoised(self, samples: Sequence[SampleState]) -> Tensor:
        """Return the latest denoised samples: [len(samples), *shape]."""
        return self._state[:, 1].index_select(0, self._upload_slots(samples))

    def _replace_buffers(self, replace: Callable[[Tensor], Tensor]) -> None:
        """Replace one buffer at a time, which bounds the extra memory."""
        if self.graphs:  # They refer to the buffers by address.
            self.graphs.clear()
            self.eager_step_counts.clear()
        self._state = replace(self._state)
        self._inpainting = replace(self._inpainting)
        self._noise = replace(self._noise)
        for name in self._condition:
            self._condition[name] = replace(self._condition[name])

    def _grow_buffer(self, slot: int, buffer: Tensor) -> Tensor:
        """Return `buffer` if it has `slot`, and otherwise a copy that has it, with at least twice the slots."""
        if slot < len(buffer):
            return buffer
        slot_count = min(max(slot, 2 * (len(buffer) - 1)), self.slot_count)
        grown = buffer.new_zeros(1 + slot_count, *buffer.shape[1:])
        grown[: len(buffer)] = buffer
        return grown

    def _reserve_filtered_noise(self, slot: int, step_count: int) -> Tensor:
        buffer = self._state.new_empty(0, 0, *self.shape) if self._filtered_noise is None else self._filtered_noise
        if (missing_count := step_count - buffer.shape[1]) > 0:
            buffer = torch.cat([buffer, buffer.new_zeros(len(buffer), missing_count, *self.shape)], dim=1)
        self._filtered_noise = self._grow_buffer(slot, buffer)
        return self._filtered_noise

    def _write_step_noise(self, samples: Sequence[SampleState]) -> None:
        filtered = [sample for sample in samples if sample.request.table.noise_filters]
        if filtered and (buffer := self._filtered_noise) is not None:
            step_count = buffer.shape[1]
            indices = self._upload_indices([sample.slot * step_count + sample.step_index for sample in filtered])
            self._noise.index_copy_(0, indices // step_count, buffer.flatten(0, 1).index_select(0, indices))
        if stochastic := [
            sample
            for sample in samples
            if not (table := sample.request.table).noise_filters and table.steps[sample.step_index].c
        ]:
            self._noise.index_copy_(
                0, self._upload_slots(stochastic), self.device.upload(sample_step_noise(stochastic))
            )

    def _upload_slots(self, samples: Sequence[SampleState]) -> Tensor:
        return self._upload_indices([sample.slot for sample in samples])

    def _upload_indices(self, indices: list[int]) -> Tensor:
        return self.device.upload(torch.from_numpy(np.array(indices)))  # `torch.tensor` is slower for a list.
