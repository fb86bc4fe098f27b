"""The seeded noise of samples. It comes from CPU generators, so it is the same on every device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sigmaserve.engine.request import SampleState
from sigmaserve.protocol import EngineRequest
from sigmaserve.runners.base import Device
from sigmaserve_models.model import sample_initial_noise
from sigmaserve_models.sampling.filters import apply_noise_filters
from sigmaserve_models.sampling.preconditioning import Preconditioner


def get_initialization_key(request: EngineRequest) -> int:
    """Samples with equal keys differ only in their seeds, as far as `sample_initial_states` is concerned."""
    has_own_inputs = request.blend or request.initial_noise is not None or request.image_inputs.image is not None
    return id(request if has_own_inputs else request.table)


def sample_initial_states(samples: Sequence[SampleState], preconditioner: Preconditioner, device: Device) -> Tensor:
    """Return [len(samples), count, *shape] on the device: the initial state and, with a plan, each step's noise.

    This restarts each seed's sequence, so an initialization that is retried gets the same noise.
    """
    request, init_latents = samples[0].request, samples[0].inputs.init_latents
    table, upload = request.table, device.upload
    for sample in samples:
        sample.generator.manual_seed(sample.request.seed + sample.index)
    noise = _sample_noise(samples, device)  # Also if `initial_noise` replaces it, so that the step noise is unchanged.
    if request.initial_noise is not None:
        noise[:] = torch.tensor(request.initial_noise)
    if request.blend:
        end = sample_initial_noise([request.blend.seed], noise.shape[1:])[0]
        noise = torch.stack([slerp(start, end, request.blend.fraction) for start in noise])
    noise = upload(noise)
    if table.noise_filters:
        return apply_noise_filters(upload(torch.tensor(table.noise_filters, dtype=torch.float64)), noise)
    if init_latents:
        x = upload(init_latents.x0) + table.initial_sigma * noise
    else:
        x = noise * preconditioner.get_init_noise_sigma(table.initial_sigma)
    return (x + table.initial_churn * upload(_sample_noise(samples, device)) if table.initial_churn else x)[:, None]


def sample_step_noise(samples: Sequence[SampleState]) -> Tensor:
    """Return the noise of each sample's next step, on the host. A step that is retried gets the same noise."""
    for sample in samples:
        if sample.noise_step_index != sample.step_index:
            sample.step_noise = torch.randn(sample.inputs.batch_key.state_shape, generator=sample.generator)
            sample.noise_step_index = sample.step_index
    return torch.stack([sample.step_noise for sample in samples])


def _sample_noise(samples: Sequence[SampleState], device: Device) -> Tensor:
    noise = device.allocate_staging((len(samples), *samples[0].inputs.batch_key.state_shape))
    for sample, row in zip(samples, noise.unbind(), strict=True):
        row.normal_(generator=sample.generator)
    return noise


def slerp(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    """Interpolate spherically. Linear interpolation would lower the variance, which blurs the images."""
    cosine = float(torch.cosine_similarity(start.flatten().double(), end.flatten().double(), dim=0))
    if abs(cosine) > 1 - 1e-9:
        return start if fraction < 0.5 else end
    angle = math.acos(cosine)
    start_weight, end_weight = (math.sin(weight * angle) / math.sin(angle) for weight in (1 - fraction, fraction))
    return start_weight * start + end_weight * end
