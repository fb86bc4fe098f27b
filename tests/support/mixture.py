"""A data distribution with a closed-form denoiser: each value is an independent mixture of two Gaussians."""

import numpy as np
import torch

from sigmaserve_models.info import ModelInfo
from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.model import Embeddings, Model
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, Preconditioner

WEIGHTS, MEANS, STD = (0.3, 0.7), (-0.4, 0.3), 0.2  # Of the two components.
MEAN = np.dot(WEIGHTS, MEANS)
VARIANCE = np.dot(WEIGHTS, np.square(MEANS)) - MEAN**2 + STD**2

PRECONDITIONERS = {
    "epsilon": read_preconditioner({"_class_name": "DDPMScheduler"}),
    "v": read_preconditioner({"_class_name": "DDPMScheduler", "prediction_type": "v_prediction"}),
    "x0": read_preconditioner({"_class_name": "DDPMScheduler", "prediction_type": "sample"}),
    "edm": read_preconditioner({"_class_name": "EDMEulerScheduler"}),
    "edm_v": read_preconditioner({"_class_name": "EDMEulerScheduler", "prediction_type": "v_prediction"}),
    "flow": read_preconditioner({"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}),
}


def exact_denoiser(x, sigma):
    """D(x, σ) = E[x0 | x]."""
    variance = STD**2 + sigma**2
    log_odds = np.log(WEIGHTS[1] / WEIGHTS[0]) + ((x - MEANS[0]) ** 2 - (x - MEANS[1]) ** 2) / (2 * variance)
    mean = MEANS[0] + (MEANS[1] - MEANS[0]) / (1 + torch.exp(-log_odds))
    return mean + STD**2 / variance * (x - mean)


def make_exact_network(preconditioner: Preconditioner):
    """Return the optimal network F, derived from the prediction type's training target and not from its scalings."""
    prediction, sigma_data = preconditioner.prediction, preconditioner.sigma_data

    def network(scaled_x, c_noise):
        c_noise = c_noise.reshape(-1, *[1] * (scaled_x.ndim - 1))
        if prediction == "flow":
            time = (c_noise / 1000).clamp(max=PURE_NOISE_SIGMA / (1 + PURE_NOISE_SIGMA))
            sigma, x = time / (1 - time), scaled_x / (1 - time)
        elif prediction.startswith("edm"):
            sigma = torch.exp(4 * c_noise)
            x = scaled_x * (sigma**2 + sigma_data**2).sqrt()
        else:
            sigma = torch.as_tensor(preconditioner.t_to_sigma(c_noise.numpy()), dtype=scaled_x.dtype)
            x = scaled_x * (1 + sigma**2).sqrt()
        x0 = exact_denoiser(x, sigma)
        noise = (x - x0) / sigma
        edm = (sigma * x0 / sigma_data - sigma_data * noise) / (sigma**2 + sigma_data**2).sqrt()
        velocity = (noise - sigma * x0) / (1 + sigma**2).sqrt()
        return {"epsilon": noise, "x0": x0, "v": velocity, "flow": noise - x0, "edm": edm, "edm_v": -edm}[prediction]

    return network


def make_noise_sampler(seed, shape, dtype=torch.float64):
    """Return a function that returns the seed's next Gaussian sample on each call."""
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.randn(shape, generator=generator, dtype=dtype)


class MixtureNetwork(torch.nn.Module):
    """The exact network, plus i/10 for class i. `calls` records the c_noise of each forward pass."""

    def __init__(self, preconditioner):
        super().__init__()
        self.exact = make_exact_network(preconditioner)
        self.calls = []

    def forward(self, x, c_noise, class_labels):
        self.calls.append(c_noise.tolist())
        return self.exact(x, c_noise) + class_labels.reshape(-1, 1, 1, 1) / 10


class MixtureModel(Model):
    """An 8×8 pixel-space model. Class 0 also serves as the unconditional input."""

    fingerprint = "mixture"

    def __init__(self, prediction="x0", labels=("zero", "one", "two")):
        preconditioner = PRECONDITIONERS[prediction]
        self.network = MixtureNetwork(preconditioner)
        self.info = ModelInfo(
            "mixture", "0" * 64, preconditioner, 8, 8, 4, labels=labels, guidance_mode="cfg" if labels else "none"
        )

    def encode_conditioning(self, conditioning, image_inputs):
        conditional = {"class_labels": torch.tensor(conditioning.class_label or 0)}
        return Embeddings(conditional, {"class_labels": torch.tensor(0)} if conditioning.do_cfg else None)
