"""A1111's samplers and schedulers, as the sampling fields of a `GenerateRequest`."""

from typing import Any, NamedTuple

from sigmaserve.api.a1111.schemas import Img2ImgRequest, Txt2ImgRequest
from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.inputs.aliases import find_name, normalize_name, suggest_choices
from sigmaserve.service.inputs.sampling import check_step_count
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.sampling.defaults import apply_defaults
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.samplers import SamplerName
from sigmaserve_models.sampling.schedules import ScheduleName


class Sampler(NamedTuple):
    name: SamplerName
    aliases: tuple[str, ...]
    automatic_schedule: ScheduleName | None = "normal"  # On a model with discrete timesteps.
    default_eta: float | None = None  # None if it takes no eta.

    @property
    def ignores_scheduler(self) -> bool:
        """A1111 runs DDIM and UniPC on timesteps of their own."""
        return self.automatic_schedule == "leading"


SAMPLERS = {
    "DPM++ 2M": Sampler("dpmpp_2m", ("k_dpmpp_2m",), "karras"),
    "DPM++ SDE": Sampler("dpmpp_sde", ("k_dpmpp_sde",), "karras", 1),
    "DPM++ 2M SDE": Sampler("dpmpp_2m_sde", ("k_dpmpp_2m_sde",), "exponential", 1),
    "DPM++ 3M SDE": Sampler("dpmpp_3m_sde", ("k_dpmpp_3m_sde",), "exponential", 1),
    "Euler a": Sampler("ddim", ("k_euler_a", "k_euler_ancestral"), default_eta=1),
    "Euler": Sampler("euler", ("k_euler",)),
    "Heun": Sampler("heun", ("k_heun",)),
    "DDIM": Sampler("ddim", ("ddim",), "leading", 0),
    "UniPC": Sampler("unipc", ("unipc",), "leading"),
    "LCM": Sampler("lcm", ("k_lcm",), None),
}
SCHEDULERS: dict[str, ScheduleName | None] = {  # By label.
    "Automatic": None,
    "Uniform": "normal",
    "Karras": "karras",
    "Exponential": "exponential",
    "Polyexponential": "exponential",  # At its default rho of 1.
    "SGM Uniform": "sgm_uniform",
    "Align Your Steps": "align_your_steps",
    "Simple": "simple",
    "Normal": "normal",
    "DDIM": "leading",
    "Beta": "beta",
}

_SAMPLER_ALIASES = {alias: label for label, sampler in SAMPLERS.items() for alias in sampler.aliases}
_CHURN_FIELDS = ("s_churn", "s_tmin", "s_noise")


def find_labels(body: Txt2ImgRequest) -> tuple[str | None, str]:
    """Return the keys of `SAMPLERS` and `SCHEDULERS`. As in A1111, "DPM++ 2M Karras" overrides `scheduler`."""
    name = body.sampler_name or body.sampler_index
    if not (scheduler := find_name(body.scheduler or "Automatic", SCHEDULERS)):
        message = f"Unknown scheduler {sanitize_text(body.scheduler)}. {suggest_choices(body.scheduler, SCHEDULERS)}"
        raise FieldError("scheduler", message)
    if not name:
        return None, scheduler
    for suffix in ("", *SCHEDULERS):
        if sampler := find_name(normalize_name(name).removesuffix(normalize_name(suffix)), SAMPLERS, _SAMPLER_ALIASES):
            return sampler, suffix or scheduler
    raise FieldError("sampler_name", f"Unknown sampler {sanitize_text(name)}. {suggest_choices(name, SAMPLERS)}")


def get_sampling_fields(body: Txt2ImgRequest, info: ModelInfo, max_steps: int) -> dict[str, Any]:
    """Return the request fields that run the sampler table that A1111 would."""
    check_step_count(body.steps, max_steps)
    sampler_label, scheduler_label = find_labels(body)
    sampler = SAMPLERS[sampler_label] if sampler_label else None
    fields: dict[str, Any] = {"steps": body.steps, "schedule": SCHEDULERS[scheduler_label]}
    has_timesteps = bool(info.preconditioner.num_train_timesteps)
    if sampler:
        fields |= _get_sampler_fields(sampler, body)
        if sampler.ignores_scheduler or not fields["schedule"]:
            fields["schedule"] = sampler.automatic_schedule if has_timesteps else None

    edit = body if isinstance(body, Img2ImgRequest) else None
    requested = SamplingParams.from_fields(fields)
    params = apply_defaults(requested, info, is_inpainting=bool(edit and edit.mask), max_steps=max_steps)
    steps = params.steps or len(params.sigmas or ())
    if sampler_label == "DPM++ 3M SDE" and has_timesteps:  # A1111 discards its penultimate sigma.
        sigmas = params.create_schedule(info.preconditioner).get_sigmas(steps + 1, info.preconditioner)
        fields |= {"steps": None, "schedule": None, "sigmas": sigmas[:-2]}
    if edit:  # A1111's k-diffusion samplers run one step more than the fraction.
        step_count = int(edit.denoising_strength * steps) + (not sampler or not sampler.ignores_scheduler)
        fields["strength"] = edit.denoising_strength and min(1, max(1, step_count) / steps)
    return fields


def _get_sampler_fields(sampler: Sampler, body: Txt2ImgRequest) -> dict[str, Any]:
    """Clients send every option with every sampler. Keep those that apply."""
    fields: dict[str, Any] = {"sampler": sampler.name, "clip": False}
    if sampler.default_eta is not None:
        fields["eta"] = sampler.default_eta if body.eta is None else body.eta
    if sampler.name in ("euler", "heun") and body.s_churn:
        fields |= {name: getattr(body, name) for name in _CHURN_FIELDS} | {"s_tmax": body.s_tmax or None}
    return fields
