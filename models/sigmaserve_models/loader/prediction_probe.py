"""Tells ε from v prediction by a network's behaviour, for checkpoints whose files declare nothing or the wrong type."""

from typing import Literal

import torch

from sigmaserve_models.info import Conditioning, ImageInputs
from sigmaserve_models.loader.detection import V_PREDICTION_ADVICE, Detection
from sigmaserve_models.model import CastNetwork, Model, make_example_inputs
from sigmaserve_models.utils.errors import SetupError

_PROBE_SIDE = 256
_LOW_SIGMA = 0.5


def check_prediction(model: Model, detection: Detection, device: str) -> None:
    """Raise `SetupError` if the network clearly predicts something else than `detection` says."""
    expected = model.info.preconditioner.prediction
    if detection.needs_probe and (measured := measure_prediction(model, device)) not in (None, expected):
        raise SetupError(f"its network predicts {measured}, but its files imply {expected}. {V_PREDICTION_ADVICE}")


@torch.inference_mode()
def measure_prediction(model: Model, device: str) -> Literal["epsilon", "v"] | None:
    """Return None if the network behaves like neither type, as an untrained one does.

    The input is noise on a flat image. At a low σ, both types return about that noise. At the last timestep, an ε
    network still does, while a v network returns the negated mean image, which is independent of the noise.
    """
    info, preconditioner = model.info, model.info.preconditioner
    width, height = (min(side, _PROBE_SIDE) // info.stride * info.stride for side in (info.width, info.height))
    condition = model.encode_conditioning(Conditioning(), ImageInputs(width, height)).conditional
    inputs = make_example_inputs(model, info.get_state_shape(width, height), condition, 1)
    network = CastNetwork(model.network, next(model.network.parameters()).dtype, torch.preserve_format)
    noise = inputs["x"]

    def measure_slope(sigma: float) -> float:
        """Regress the output on the noise."""
        scalings = preconditioner.get_scalings(sigma)
        values = {"x": noise * float(sigma * scalings.c_in), "c_noise": torch.tensor([float(scalings.c_noise)])}
        output = network(**{name: tensor.to(device) for name, tensor in (inputs | values).items()})
        return float((output.cpu() * noise).sum() / noise.square().sum())

    high_slope = measure_slope(preconditioner.sigma_max)
    if abs(high_slope - 1) < 0.2:
        return "epsilon"
    return "v" if abs(high_slope) < 0.3 and 0.6 < measure_slope(_LOW_SIGMA) < 1.3 else None
