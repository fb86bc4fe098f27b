"""A plain Euler loop with `guidance_interval` and `step_cache`, which shares no code with the engine's."""

import math
from itertools import islice
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from sigmaserve_models.model import sample_initial_noise
from testing.engines import to_pixels


class Reference(NamedTuple):
    pixels: np.ndarray
    distances: list[float]  # For each step. It is infinite where there is nothing to reuse.


class _TruncatedBlocks(nn.ModuleList):
    limit = 0

    def __iter__(self):
        return islice(super().__iter__(), self.limit)


def _run_network(model, inputs, block_count=None, final_state=None):
    """Return the output and the input of the output layer, with only the first blocks or with that input replaced."""
    denoiser, states = model.network.denoiser, []
    names = [name for name in ("transformer_blocks", "single_transformer_blocks", "layers") if hasattr(denoiser, name)]
    truncated = {} if block_count is None else {name: _TruncatedBlocks(getattr(denoiser, name)) for name in names}
    if truncated:
        truncated[names[0]].limit = block_count
    layer = getattr(denoiser, "norm_out", None) or getattr(denoiser, "final_layer", None)

    def intercept(_, arguments):
        states.append(arguments[0])
        return arguments if final_state is None else (final_state, *arguments[1:])

    layer = layer or denoiser.all_final_layer["2-1"]
    with mock.patch.dict(denoiser._modules, truncated), layer.register_forward_pre_hook(intercept):
        return model.network(**inputs), states[0]


@torch.inference_mode()
def run_reference_loop(model, request):
    """Sample the first image of an `EngineRequest` with sampler=euler."""
    conditioning, preconditioner, size = request.conditionings[0], model.info.preconditioner, request.image_inputs
    embeddings = model.encode_conditioning(conditioning, size)
    rows = [{name: tensor[None] for name, tensor in row.items()} for row in embeddings[:2] if row]
    if embeddings.prefill:
        cache = embeddings.prefill.run(model.network, rows[0])
        rows = [row | cache for row in rows]
    sigmas = [step.sigma for step in request.table.steps]
    x = sample_initial_noise([request.seed], model.info.get_state_shape(size.width, size.height))
    x, stored, distances = x * preconditioner.get_init_noise_sigma(sigmas[0]), [], []
    low, high = conditioning.guidance_interval or (0, math.inf)
    for sigma, next_sigma in zip(sigmas, [*sigmas[1:], 0], strict=True):
        c_in, c_skip, c_out, c_noise = (float(each[0]) for each in preconditioner.get_scalings([sigma]))
        active_rows = rows if low <= sigma <= high else rows[:1]
        inputs = [{"x": c_in * x, "c_noise": torch.tensor([c_noise]), **row} for row in active_rows]
        h0, h1, h_last = ([_run_network(model, row, count)[1] for row in inputs] for count in (0, 1, None))
        heads = [after - before for before, after in zip(h0, h1, strict=True)]
        changes = [(head - old).abs().mean() / old.abs().mean() for head, (old, _) in zip(heads, stored, strict=False)]
        distances.append(float(max(changes)) if len(changes) == len(heads) else math.inf)
        if distances[-1] < conditioning.step_cache:
            h_last = [first + tail for first, (_, tail) in zip(h1, stored, strict=False)]
        else:
            stored = [(head, last - first) for head, first, last in zip(heads, h1, h_last, strict=True)]
        outputs = [_run_network(model, row, 1, state)[0] for row, state in zip(inputs, h_last, strict=True)]
        output = model.apply_guidance(*outputs, torch.tensor(conditioning.guidance)) if outputs[1:] else outputs[0]
        denoised = c_skip * x + c_out * output
        x = denoised + next_sigma / sigma * (x - denoised)
    return Reference(to_pixels(model.decode(x)), distances)
