"""Engines in the caller's process, driven with request fields as a client writes them."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sigmaserve.config import ComputeConfig, Limits
from sigmaserve.engine import Engine
from sigmaserve.protocol import BatchProfile, RequestFailed
from sigmaserve.runners.base import Device
from sigmaserve.runners.factory import create_backend
from sigmaserve.runners.torch_runner import DTYPES, TorchRunner
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve.service.inputs.processor import process_request
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.model import Placement

NATIVE_SIDE = 16
_request_counter = itertools.count()

# They differ in sampler, schedule, steps, ρ, η, n and clipping.
MIXED_REQUESTS = [
    {"seed": 0},
    {"seed": 1, "sampler": "ddim", "steps": 7},
    {"seed": 1, "eta": 0.5, "steps": 9, "n": 2},
    {"seed": 2, "sampler": "ddpm", "steps": 11, "schedule": "quadratic"},
    {"seed": 3, "variance": "large", "steps": 6},
    {"seed": 4, "sampler": "euler", "rho": 3, "steps": 8, "s_churn": 2},
    {"seed": 5, "s_churn": 5, "s_tmax": 20, "schedule": "cosine", "steps": 4},
    {"seed": 6, "schedule": "lognormal", "steps": 5, "n": 3},
    {"seed": 7, "sampler": "dpmpp_2m_sde", "schedule": "exponential", "steps": 10},
    {"seed": 8, "sampler": "unipc", "schedule": "linspace", "steps": 12, "clip": True},
    {"seed": 9, "sampler": "lcm", "sigmas": [20, 3, 0.5]},
    {"seed": 10, "steps": 1},
]


class FixedProfileRunner(TorchRunner):
    """The torch runner on the CPU, with fixed batch sizes in place of measured ones."""

    def __init__(self, model, max_batch_size=8, low_latency_batch_size=None, deterministic=False, precision="fp32"):
        super().__init__(model, Device(), precision, deterministic=deterministic)
        self.profile = BatchProfile(max_batch_size, low_latency_batch_size or max_batch_size, 0.001)

    def warm_up(self, batch):
        return self.prepare(batch, self.profile).result()


def create_engine_with_runner(model, create_runner):
    """Return an engine that serves `model` under the name "model"."""
    engine = Engine(create_runner)
    engine.load_model("model", model)
    return engine


def create_fixed_profile_engine(model, **options):
    return create_engine_with_runner(model, partial(FixedProfileRunner, **options))


def create_engine(model, device="cpu", **compute):
    """Return an engine with the runner that the server uses on `device`."""
    return create_engine_with_runner(model, create_backend((device,), 0, ComputeConfig(**compute)).create_runner)


def load_small_model(directory, device="cpu", precision="fp32"):
    """Load a model with a small native resolution. Some families fix theirs at thousands of tokens."""
    model = load_model(str(directory), Placement(str(device), DTYPES[precision]))
    model.info = replace(model.info, width=NATIVE_SIDE, height=NATIVE_SIDE)
    return model


def create_torch_engine(model, device, precision="fp32", deterministic=False):
    create_runner = partial(TorchRunner, device=device, precision=precision, deterministic=deterministic)
    return create_engine_with_runner(model, create_runner)


class _ConvolutionNetwork(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, width, 1), torch.nn.Conv2d(width, 3, 1))

    def forward(self, x, c_noise):
        return self.layers(x)


def make_convolution_model(width=4):
    """Return an 8×8 pixel-space model of two operations. Its activations take 256 · `width` bytes for each row."""
    torch.manual_seed(0)
    return OwnNetwork(_ConvolutionNetwork(width), prediction="edm", size=8).to_model()


def make_request(engine, **fields):
    request_id = f"request-{next(_request_counter)}"
    return process_request(parse_fields(fields.items()), engine.served_models, Limits(), request_id).engine_request


def run_to_completion(engine):
    """Return, by request id, the pixels as [n, height, width, channels] or the `RequestFailed` event."""
    pixels, failures = {}, {}
    while engine.has_unfinished_requests:
        for event in engine.step().events:
            if isinstance(event, RequestFailed):
                failures[event.request_id] = event
            else:
                pixels.setdefault(event.request_id, {})[event.index] = event.pixels
    return {key: np.stack([images[index] for index in sorted(images)]) for key, images in pixels.items()} | failures


def run_batch(engine, requests):
    """Run the requests concurrently, and return their results in order."""
    engine_requests = [make_request(engine, **fields) for fields in requests]
    for request in engine_requests:
        engine.add_request(request)
    results = run_to_completion(engine)
    return [results[request.id] for request in engine_requests]


def run_request(engine, **fields):
    return run_batch(engine, [fields])[0]


def to_pixels(x):
    """Convert [batch, channels, height, width] in [-1, 1] to [batch, height, width, channels] in [0, 255]."""
    return ((x / 2 + 0.5).clamp(0, 1) * 255).round().permute(0, 2, 3, 1).numpy()


def get_max_rmse(first, second):
    """Return the largest per-image RMSE, in 8-bit units."""
    return np.sqrt(((first.astype(float) - second) ** 2).mean(axis=(1, 2, 3))).max()
