"""The choice of every sampling default. This module does not import torch.

A request runs on a calibrated plan if `select_plan` finds one. Otherwise `apply_defaults` fills each unset field from
the first of: the settings file's defaults, the family's defaults, the inpainting defaults, the baseline sampler.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from sigmaserve_models.info import ImageInputs, ModelInfo
from sigmaserve_models.sampling.params import (
    SAMPLER_OPTION_FIELDS,
    SAMPLING_FIELDS,
    SCHEDULE_OPTION_FIELDS,
    SamplingParams,
)
from sigmaserve_models.sampling.plan import Plan
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, Preconditioner
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS, SamplerName
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS, ScheduleName, get_supported_schedules
from sigmaserve_models.utils.errors import SetupError

Name = TypeVar("Name", bound=str)

AUTO_STEPS = 12  # With this many steps, the baseline sampler exceeds the quality of DDIM at 50.
_EXPLICIT_SAMPLER_STEPS = 20  # A sampler that the request names may be first-order.
_LARGE_VARIANCE_STEPS = 1000  # With few steps, variance="large" returns noise.
_MIN_KARRAS_STEPS = 14
_MAX_DISTILLED_STEPS = 10  # A family's default is this low only for a checkpoint that was distilled.
_IMG2IMG_STRENGTH = 0.8


class _PixelSchedule(NamedTuple):
    max_steps: float
    name: ScheduleName
    sigma_max: float
    sigma_min: float


# Few steps cannot cover the whole sigma range, and its two ends change the image least. Above σ = 160 the signal is
# negligible, while an ε network's error keeps growing with σ. `benchmarks/samplers.py` measures these.
_PIXEL_SCHEDULES = (
    _PixelSchedule(1, "exponential", 12, 0),
    _PixelSchedule(3, "exponential", 40, 1.5),
    _PixelSchedule(5, "exponential", 40, 0.6),
    _PixelSchedule(7, "exponential", 100, 0.3),
    _PixelSchedule(9, "exponential", 160, 0.15),
    _PixelSchedule(15, "exponential", 160, 0.06),
    _PixelSchedule(math.inf, "karras", 160, 0),
)


def apply_configured_defaults(info: ModelInfo, defaults: Mapping[str, Any]) -> ModelInfo:
    """Merge `ModelSpec.defaults` over the family's. Raise `SetupError` if the model does not support their size."""
    width, height = defaults.get("width", info.width), defaults.get("height", info.height)
    is_supported = info.resizable and not any(side % info.stride or side > info.max_side for side in (width, height))
    if (width, height) != (info.width, info.height) and not is_supported:
        raise SetupError(f"the default size {width}×{height} is not supported; sides are multiples of {info.stride}")

    configured, family = SamplingParams.from_fields(defaults), SamplingParams.from_fields(info.defaults)
    is_distilled = info.preconditioner.consistency or (family.steps or math.inf) <= _MAX_DISTILLED_STEPS
    other_fields = {name: value for name, value in {**info.defaults, **defaults}.items() if name not in SAMPLING_FIELDS}
    merged = other_fields | configured.merge(family).to_fields()
    has_fixed_sampler = bool(is_distilled or configured.has_sampler_or_schedule or configured.clip)
    return replace(info, width=width, height=height, defaults=merged, has_fixed_sampler=has_fixed_sampler)


def select_plan(
    params: SamplingParams, info: ModelInfo, plans: Sequence[Plan], image_inputs: ImageInputs, guidance: float
) -> Plan | None:
    """Return the plan that `params` names, or else the one that `auto` runs. `plans` is sorted by increasing error."""
    if params.plan is not None:
        return next((plan for plan in plans if plan.id == params.plan.strip().lower()), None)
    if params.has_sampler_or_schedule or params.clip or info.has_fixed_sampler:
        return None
    applicable = [plan for plan in plans if plan.is_applicable(image_inputs, guidance)]
    if steps := params.steps or info.defaults.get("steps"):
        return next((plan for plan in applicable if plan.steps == steps), None)
    return min(
        (plan for plan in applicable if plan.quality.meets_quality_threshold), key=lambda plan: plan.steps, default=None
    )


def apply_defaults(params: SamplingParams, info: ModelInfo, *, is_inpainting: bool, max_steps: int) -> SamplingParams:
    """Set `sampler`, `clip` and, without `sigmas`, `steps` and `schedule`. The result is not validated."""
    preconditioner = info.preconditioner
    if params.variance == "large":
        params = params.merge(SamplingParams(steps=_LARGE_VARIANCE_STEPS))
    params = params.merge(SamplingParams.from_fields(info.defaults))
    if is_inpainting and not params.has_sampler_or_schedule:
        params = params.merge(_get_inpainting_params(info))
    steps = min(params.steps or (_EXPLICIT_SAMPLER_STEPS if params.has_sampler_or_schedule else AUTO_STEPS), max_steps)
    if not params.has_sampler_or_schedule:
        params = params.merge(replace(get_baseline_params(info, steps), clip=False))

    if params.sigmas is None:
        params = replace(params, steps=steps, schedule=params.schedule or _infer_schedule(params, preconditioner))
    sampler = params.sampler or _infer_sampler(params, preconditioner)
    clip = (info.clip_sample and sampler in ("ddim", "ddpm")) if params.clip is None else params.clip
    return replace(params, sampler=sampler, clip=clip)


def get_default_guidance(info: ModelInfo) -> float:
    return next(iter(convert_guidance_fields(info.defaults, info).values()), info.neutral_guidance)


def convert_guidance_fields(request_fields: Mapping[str, Any], info: ModelInfo) -> dict[str, float]:
    """Return the value of `guidance` that each guidance field implies, for those that apply to the model.

    `guidance` comes last, because in `info.defaults` it may be the family's, which the other two override.
    """
    names = info.accepted_inputs & request_fields.keys()
    values = {}
    if "true_cfg_scale" in names:
        values["true_cfg_scale"] = request_fields["true_cfg_scale"] + (info.neutral_guidance - 1)
    if "guidance_scale" in names:  # Pipelines skip CFG at or below the neutral scale.
        minimum = info.neutral_guidance if info.guidance_mode == "cfg" else 0.0
        values["guidance_scale"] = max(request_fields["guidance_scale"], minimum)
    if "guidance" in names:
        values["guidance"] = request_fields["guidance"]
    return values


def get_default_strength(image_inputs: ImageInputs) -> float:
    return _IMG2IMG_STRENGTH if image_inputs.image is not None and image_inputs.mask is None else 1.0


def get_baseline_params(info: ModelInfo, steps: int) -> SamplingParams:
    """Return the best uncalibrated sampler and schedule for this model and step count."""
    preconditioner = info.preconditioner
    if preconditioner.consistency:
        return SamplingParams(steps, sampler="lcm", schedule="trailing")
    if preconditioner.prediction == "flow":  # Flow models are trained for straight trajectories.
        return SamplingParams(steps, sampler="euler", schedule="flow")
    if not info.is_latent:
        return get_pixel_baseline_params(preconditioner, steps)
    if preconditioner.num_train_timesteps:
        # The common choice for these models. The Karras schedule needs more steps and a finite sigma_max.
        use_karras = steps >= _MIN_KARRAS_STEPS and preconditioner.sigma_max < PURE_NOISE_SIGMA / 2
        return SamplingParams(steps, sampler="dpmpp_2m", schedule="karras" if use_karras else "trailing")
    schedule: ScheduleName = "exponential" if preconditioner.prediction == "edm_v" else "karras"
    return SamplingParams(steps, sampler="dpmpp_2m", schedule=schedule)


def get_pixel_baseline_params(preconditioner: Preconditioner, steps: int) -> SamplingParams:
    """Return the best uncalibrated sampler and schedule for a pixel-space diffusion model."""
    schedule = next(schedule for schedule in _PIXEL_SCHEDULES if steps <= schedule.max_steps)
    sigma_max = min(schedule.sigma_max, preconditioner.sigma_max)
    sigma_min = max(min(schedule.sigma_min, sigma_max / 10), preconditioner.sigma_min)
    return SamplingParams(steps, sampler="unipc", schedule=schedule.name, sigma_min=sigma_min, sigma_max=sigma_max)


def _get_inpainting_params(info: ModelInfo) -> SamplingParams:
    """A pixel-space model sees the unmasked region only through x, and churn lets the masked region adapt to it."""
    preconditioner = info.preconditioner
    if info.is_latent or preconditioner.consistency:
        return SamplingParams()
    sigma_min, sigma_max = max(0.05, preconditioner.sigma_min), min(20, preconditioner.sigma_max / 1.5)
    sampler = SamplingParams(sampler="euler", s_churn=1000)
    return replace(sampler, steps=30, schedule="exponential", sigma_min=sigma_min, sigma_max=sigma_max)


def _infer_sampler(params: SamplingParams, preconditioner: Preconditioner) -> SamplerName:
    """An option selects its sampler: `eta` alone means `ddim`."""
    if options := params.get_set_names(SAMPLER_OPTION_FIELDS):
        return _match_options(options, SAMPLER_OPTIONS)
    return "lcm" if preconditioner.consistency else "dpmpp_2m"


def _infer_schedule(params: SamplingParams, preconditioner: Preconditioner) -> ScheduleName:
    """An option selects its schedule: `rho` alone means `karras`. With none, it is the model's native schedule."""
    supported = {name: SCHEDULE_OPTIONS[name] for name in get_supported_schedules(preconditioner)}
    return _match_options(params.get_set_names(SCHEDULE_OPTION_FIELDS), supported)


def _match_options(options: list[str], candidates: Mapping[Name, tuple[str, ...]]) -> Name:
    """Return the first candidate that takes all `options`, or else the longest prefix of them."""
    return max(candidates, key=lambda name: len(list(takewhile(candidates[name].__contains__, options))))
