"""Reading a model's noise parameterization from its diffusers scheduler config, with diffusers' defaults."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from sigmaserve_models.families.components import Config
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, Consistency, Preconditioner, ShiftGrowth
from sigmaserve_models.spec import ModelSpec, Prediction
from sigmaserve_models.utils.errors import SetupError

# Prefixes of scheduler class names: those that default to clip_sample=True, and all with discrete timesteps.
_CLIPPING = ("DDPM", "DDIM")
_DISCRETE = (*_CLIPPING, "PNDM", "LMS", "Euler", "Heun", "KDPM2", "DPMSolver", "DEIS", "UniPC", "SASolver", "LCM")
# The meaning of `prediction_type`, which depends on the scheduler.
_DISCRETE_PREDICTIONS: dict[str, Prediction] = {"epsilon": "epsilon", "v_prediction": "v", "sample": "x0"}
_EDM_PREDICTIONS: dict[str, Prediction] = {"epsilon": "edm", "v_prediction": "edm_v"}


def read_preconditioner(config: Config) -> Preconditioner:
    scheduler = str(config.get("_class_name"))
    timestep_count = config.get("num_train_timesteps", 1000)
    if scheduler.startswith("FlowMatch") or config.get("use_flow_sigmas"):
        return _read_flow_preconditioner(config, timestep_count)
    if scheduler.startswith("EDM"):
        return Preconditioner(
            _read_prediction(config, _EDM_PREDICTIONS),
            config.get("sigma_min", 0.002),
            config.get("sigma_max", 80.0),
            sigma_data=config.get("sigma_data", 0.5),
        )
    # An unknown scheduler may scale the network's input differently, so a guess could generate wrong images.
    if not scheduler.startswith(_DISCRETE) or "Wuerstchen" in scheduler:
        raise SetupError(f"the scheduler {scheduler} is unsupported; expected a DDPM, EDM or flow matching scheduler")
    if config.get("timestep_type") == "continuous":
        raise SetupError(f"timestep_type='continuous' requires an EDM scheduler, not {scheduler}")
    alphas_cumprod = np.cumprod(1 - np.asarray(_read_betas(config, timestep_count)), dtype=np.float64)
    if config.get("rescale_betas_zero_snr"):
        # Shift and scale sqrt(ᾱ) so that its first value is unchanged and its last is 0 (Lin et al. 2024).
        signal = np.sqrt(alphas_cumprod)
        alphas_cumprod = np.interp(signal, (signal[-1], signal[0]), (0, signal[0])) ** 2
    prediction = _read_prediction(config, _DISCRETE_PREDICTIONS)
    preconditioner = Preconditioner.from_alphas_cumprod(prediction, alphas_cumprod, config.get("steps_offset", 0))
    if scheduler.startswith("LCM"):
        stride = timestep_count // config.get("original_inference_steps", 50)
        return replace(preconditioner, consistency=Consistency(stride, config.get("timestep_scaling", 10.0)))
    return preconditioner


def read_clip_sample(config: Config) -> bool:
    return bool(config.get("clip_sample", str(config.get("_class_name")).startswith(_CLIPPING)))


def apply_overrides(config: Config, spec: ModelSpec) -> Config:
    """Return `config` with the operator's `prediction` and `zero_terminal_snr`."""
    if spec.prediction:
        config = apply_prediction(config, spec.prediction)
    if spec.zero_terminal_snr is not None:
        config = config | {"rescale_betas_zero_snr": spec.zero_terminal_snr}
    return config


def apply_prediction(config: Config, prediction: Prediction) -> Config:
    """Return `config` with a scheduler class and a `prediction_type` that mean `prediction`."""
    if prediction == "flow":
        return config | {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    scheduler = str(config.get("_class_name"))
    if prediction in _EDM_PREDICTIONS.values():
        predictions, scheduler = _EDM_PREDICTIONS, "EDMEulerScheduler"
    else:
        predictions = _DISCRETE_PREDICTIONS
        scheduler = scheduler if scheduler.startswith(_DISCRETE) else "PNDMScheduler"
    prediction_type = next(name for name, value in predictions.items() if value == prediction)
    return config | {"_class_name": scheduler, "prediction_type": prediction_type, "use_flow_sigmas": False}


def _read_flow_preconditioner(config: Config, timestep_count: int) -> Preconditioner:
    shift = float(config.get("shift") or config.get("flow_shift") or 1)
    shift_growth = None
    if config.get("use_dynamic_shifting"):
        if (shift_type := config.get("time_shift_type", "exponential")) != "exponential":
            raise SetupError(f"time_shift_type={shift_type!r} is unsupported; expected 'exponential'")
        base_length, max_length = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        base_shift, max_shift = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        slope = (max_shift - base_shift) / (max_length - base_length)
        shift_growth = ShiftGrowth(base_shift - slope * base_length, slope)
    return Preconditioner(
        "flow",
        sigma_min=shift / (timestep_count - 1),
        sigma_max=PURE_NOISE_SIGMA,
        flow_shift=shift,
        flow_time_scale=timestep_count,
        shift_growth=shift_growth,
        flow_terminal=config.get("shift_terminal"),
    )


def _read_prediction(config: Config, predictions: dict[str, Prediction]) -> Prediction:
    prediction_type = config.get("prediction_type", "epsilon")
    if prediction_type not in predictions:
        raise SetupError(f"prediction_type={prediction_type!r} must be one of {', '.join(predictions)}")
    return predictions[prediction_type]


def _read_betas(config: Config, timestep_count: int) -> ArrayLike:
    if config.get("trained_betas") is not None:
        return np.asarray(config["trained_betas"], np.float64)
    start, end = float(config.get("beta_start", 1e-4)), float(config.get("beta_end", 0.02))
    match config.get("beta_schedule", "linear"):
        case "linear":
            return np.linspace(start, end, timestep_count)
        case "scaled_linear":
            return np.linspace(np.sqrt(start), np.sqrt(end), timestep_count) ** 2
        case "sigmoid":
            return [start + (end - start) / (1 + np.exp(-u)) for u in np.linspace(-6, 6, timestep_count)]
        case "squaredcos_cap_v2":  # Nichol and Dhariwal (2021).
            alphas_cumprod = np.cos((np.linspace(0, 1, timestep_count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return [min(1 - current / previous, 0.999) for previous, current in pairwise(alphas_cumprod)]
        case unknown:
            raise SetupError(f"beta_schedule={unknown!r} is unsupported; list the values as trained_betas")
