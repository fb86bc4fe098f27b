"""Validates `SamplingParams` against a model. A field either applies or is rejected; none is ignored."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.protocol import ServedModel
from sigmaserve.service.inputs.schemas import MIN_SIGMA
from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo
from sigmaserve_models.sampling.defaults import apply_defaults, select_plan
from sigmaserve_models.sampling.params import (
    SAMPLER_OPTION_FIELDS,
    SAMPLER_OR_SCHEDULE_FIELDS,
    SCHEDULE_OPTION_FIELDS,
    SamplingParams,
)
from sigmaserve_models.sampling.plan import Plan
from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS, SamplerName, SamplerTable
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS, deduplicate_sigmas, get_supported_schedules

Name = TypeVar("Name", bound=str)

_SIGMA_MAX_TOLERANCE = 1.01  # Another tool's copy of the model's sigma_max may be rounded up.


def resolve_sampling(
    requested: SamplingParams,
    model: ServedModel,
    inputs: ImageInputs,
    conditioning: Conditioning,
    strength: float,
    max_steps: int,
) -> tuple[SamplerTable, SamplingParams]:
    """Return the sampler table, and the params that reproduce it with every applicable field set."""
    uncalibrated = _find_uncalibrated_field(inputs, conditioning, model.info)
    if uncalibrated and requested.plan is not None:
        message = f"plan={sanitize_text(requested.plan)} conflicts with {uncalibrated}, which it is not calibrated for."
        raise FieldError("plan", f"{message} Remove plan.", "conflict")
    plans = [plan for plan in model.plans if plan.steps <= max_steps and not uncalibrated]
    if plan := select_plan(requested, model.info, plans, inputs, conditioning.guidance):
        _validate_plan(plan, requested, inputs, conditioning.guidance)
        return plan.table, SamplingParams(steps=plan.steps, plan=plan.id)
    if requested.plan is not None:
        hint = f"Use one of: {', '.join(plan.id for plan in plans)}." if plans else "This model has no plans."
        raise FieldError("plan", f"Unknown plan {sanitize_text(requested.plan)}. {hint}")
    check_step_count(requested.steps, max_steps)

    params = apply_defaults(requested, model.info, is_inpainting=inputs.mask is not None, max_steps=max_steps)
    preconditioner = model.info.get_preconditioner(inputs.width, inputs.height, params.steps or 1)
    params = _resolve_sampler(params, preconditioner, is_sampler_explicit=requested.sampler is not None)
    if params.sigmas is None:
        params = _resolve_schedule(params, preconditioner)
    else:
        params = _resolve_sigmas(params.sigmas, params, preconditioner, max_steps)
    return params.build_table(preconditioner, strength), params


def check_step_count(steps: int | None, max_steps: int) -> None:
    if steps is not None and steps > max_steps:
        raise FieldError("steps", f"steps={sanitize_text(str(steps))} exceeds max_steps={max_steps}.", "limit")


def get_supported_samplers(preconditioner: Preconditioner) -> Mapping[SamplerName, tuple[str, ...]]:
    """A consistency model predicts the ODE's endpoint, whereas samplers other than `lcm` expect the posterior mean."""
    return {"lcm": ()} if preconditioner.consistency else SAMPLER_OPTIONS


def _find_uncalibrated_field(inputs: ImageInputs, conditioning: Conditioning, info: ModelInfo) -> str | None:
    """Return a request field that changes the denoiser from the one that plans are fitted to."""
    is_used = {
        "loras": conditioning.loras,
        "reference_images": inputs.references,
        "controlnets": inputs.controls,
        "clip_skip": conditioning.clip_skip > info.default_clip_skip,
        "guidance_rescale": conditioning.guidance_rescale,
        "guidance_interval": conditioning.guidance_interval,
        "step_cache": conditioning.step_cache,
    }
    return next(filter(is_used.get, is_used), None)


def _validate_plan(plan: Plan, params: SamplingParams, image_inputs: ImageInputs, guidance: float) -> None:
    conflicts = params.get_set_names(SAMPLER_OR_SCHEDULE_FIELDS) + (["clip"] if params.clip else [])
    if params.steps not in (None, plan.steps):
        conflicts.append("steps")
    if conflicts:
        raise FieldError(conflicts[0], f"{conflicts[0]} conflicts with plan={plan.id}. Remove one.", "conflict")
    if not plan.is_applicable(image_inputs, guidance):
        scope = "at {} with guidance from {:g} to {:g}".format(plan.describe_sizes(), *plan.guidance)
        raise FieldError("plan", f"plan={plan.id} applies only {scope} and no source image. Remove plan.", "conflict")


def _resolve_sampler(
    params: SamplingParams, preconditioner: Preconditioner, *, is_sampler_explicit: bool
) -> SamplingParams:
    """Return `params` with the sampler's default options set. `is_sampler_explicit`: the request set `sampler`."""
    sampler, options = params.create_sampler(), params.get_set_names(SAMPLER_OPTION_FIELDS)
    _check_options("sampler", sampler.name, options, SAMPLER_OPTIONS)
    if sampler.name not in get_supported_samplers(preconditioner):
        field = options[0] if options and not is_sampler_explicit else "sampler"
        raise FieldError(field, f"A consistency model supports only sampler=lcm. Remove {field}.", "conflict")
    if sampler.s_tmin > sampler.s_tmax:
        raise FieldError("s_tmin", f"s_tmin={sampler.s_tmin:g} exceeds s_tmax={sampler.s_tmax:g}.", "conflict")
    params = replace(params, **{name: getattr(sampler, name) for name in SAMPLER_OPTIONS[sampler.name]})
    return replace(params, s_tmax=None) if params.s_tmax == math.inf else params  # JSON has no infinity.


def _resolve_schedule(params: SamplingParams, preconditioner: Preconditioner) -> SamplingParams:
    """Return `params` with the schedule's default options set."""
    supported = {name: SCHEDULE_OPTIONS[name] for name in get_supported_schedules(preconditioner)}
    schedule = params.create_schedule(preconditioner)
    if schedule.name not in supported:
        message = f"schedule={schedule.name} requires a model with discrete timesteps."
        raise FieldError("schedule", f"{message} Use one of: {', '.join(supported)}.")
    _check_options("schedule", schedule.name, params.get_set_names(SCHEDULE_OPTION_FIELDS), supported)
    _check_sigma_max("sigma_max", schedule.sigma_max, preconditioner)
    if schedule.sigma_min >= schedule.sigma_max:
        message = f"sigma_min={schedule.sigma_min:g} must be less than sigma_max={schedule.sigma_max:g}."
        raise FieldError("sigma_max" if params.sigma_min is None else "sigma_min", message)
    params = replace(params, **{name: getattr(schedule, name) for name in supported[schedule.name]})
    return replace(params, sigma_min=None) if params.sigma_min == 0 else params  # A request cannot set it to 0.


def _resolve_sigmas(
    sigmas: list[float], params: SamplingParams, preconditioner: Preconditioner, max_steps: int
) -> SamplingParams:
    """Return `params` with `sigmas` deduplicated and ending in 0."""
    if conflicts := params.get_set_names(("steps", "schedule", *SCHEDULE_OPTION_FIELDS)):
        raise FieldError(conflicts[0], f"{conflicts[0]} conflicts with sigmas. Remove one.", "conflict")
    if any(sigma_next > sigma for sigma, sigma_next in pairwise(sigmas)):
        raise FieldError("sigmas", "sigmas must be decreasing, as in [40, 5, 0.5].")
    sigmas = deduplicate_sigmas(sigmas)
    step_count = len(sigmas) - 1
    if step_count == 0 or sigmas[-2] < MIN_SIGMA:
        raise FieldError("sigmas", f"sigmas must be {MIN_SIGMA:g} or more, apart from a final 0, as in [40, 5, 0.5].")
    if step_count > max_steps:
        raise FieldError("sigmas", f"sigmas has {step_count} steps, which exceeds max_steps={max_steps}.", "limit")
    _check_sigma_max("sigmas", sigmas[0], preconditioner)
    return replace(params, sigmas=sigmas)


def _check_options(kind: str, name: Name, options: list[str], supported: Mapping[Name, tuple[str, ...]]) -> None:
    """Reject the first of `options` that the sampler or schedule `name` does not take."""
    for option in options:
        if option not in supported[name]:
            alternatives = " or ".join(other for other in supported if option in supported[other])
            message = f"{option} does not apply to {kind}={name}. It requires the {kind} {alternatives}."
            raise FieldError(option, message, "conflict")


def _check_sigma_max(field: str, sigma: float, preconditioner: Preconditioner) -> None:
    if sigma > preconditioner.sigma_max * _SIGMA_MAX_TOLERANCE:
        raise FieldError(field, f"{sigma:g} in {field} exceeds the model's sigma_max={preconditioner.sigma_max:.5g}.")
