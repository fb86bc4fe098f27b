"""`SamplingParams`: the request fields that define a sampler table. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Self

from sigmaserve_models.sampling.preconditioning import Preconditioner
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS, Sampler, SamplerName, SamplerTable, Variance
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS, Schedule, ScheduleName, truncate_sigmas

SAMPLER_OPTION_FIELDS = tuple(dict.fromkeys(chain(*SAMPLER_OPTIONS.values())))
SCHEDULE_OPTION_FIELDS = tuple(dict.fromkeys(chain(*SCHEDULE_OPTIONS.values())))
# Setting any of these fields turns off `auto`.
SAMPLER_OR_SCHEDULE_FIELDS = ("sampler", "schedule", *SCHEDULE_OPTION_FIELDS, "sigmas", *SAMPLER_OPTION_FIELDS)


@dataclass(frozen=True)
class SamplingParams:
    """None means unset. `defaults.apply_defaults` sets `sampler`, `clip` and, without `sigmas`, `steps` and `schedule`.

    Image metadata stores the fields in this order.
    """

    steps: int | None = None
    sigmas: list[float] | None = None  # Replaces `steps` and `schedule`. Once validated, it decreases strictly to 0.

    schedule: ScheduleName | None = None
    rho: float | None = None
    shift: float | None = None
    log_mean: float | None = None
    log_std: float | None = None
    sigma_min: float | None = None
    sigma_max: float | None = None

    sampler: SamplerName | None = None
    eta: float | None = None
    variance: Variance | None = None
    s_churn: float | None = None
    s_tmin: float | None = None
    s_tmax: float | None = None
    s_noise: float | None = None

    clip: bool | None = None
    plan: str | None = None  # The id of a calibrated plan, which replaces the sampler and the schedule.

    @classmethod
    def from_fields(cls, request_fields: Mapping[str, Any]) -> Self:
        """Copy the same-named fields of a request or of `ModelInfo.defaults`. The value "auto" means unset."""
        values = {name: request_fields.get(name) for name in SAMPLING_FIELDS}
        return cls(**values | {name: None for name in ("sampler", "schedule") if values[name] == "auto"})

    def to_fields(self) -> dict[str, Any]:
        """Return the fields that are set, as request fields."""
        return self._get_set_values(SAMPLING_FIELDS)

    def get_set_names(self, names: tuple[str, ...]) -> list[str]:
        """Return those of `names` that are set."""
        return [name for name in names if getattr(self, name) is not None]

    @property
    def has_sampler_or_schedule(self) -> bool:
        return bool(self.get_set_names(SAMPLER_OR_SCHEDULE_FIELDS))

    def merge(self, defaults: Self) -> Self:
        """Fill the unset fields from `defaults`. If a sampler or schedule field is set, no other is filled."""
        overridden = SAMPLER_OR_SCHEDULE_FIELDS if self.has_sampler_or_schedule else ()
        if self.steps is not None or self.sigmas is not None:
            overridden += ("steps", "sigmas")
        return replace(defaults, **dict.fromkeys(overridden) | self.to_fields())

    def create_sampler(self) -> Sampler:
        assert self.sampler is not None
        defaults: dict[str, Any] = {"eta": 1.0} if self.sampler.endswith("_sde") else {}
        return Sampler(self.sampler, **defaults | self._get_set_values(SAMPLER_OPTION_FIELDS))

    def create_schedule(self, preconditioner: Preconditioner) -> Schedule:
        assert self.schedule is not None
        return Schedule.for_model(self.schedule, preconditioner, **self._get_set_values(SCHEDULE_OPTION_FIELDS))

    def build_table(self, preconditioner: Preconditioner, strength: float = 1.0) -> SamplerTable:
        """Return the update coefficients for the last `strength` of the steps. At 0 the table is empty."""
        if strength == 0:
            return SamplerTable(initial_sigma=0.0, initial_churn=0.0, steps=())
        if (sigmas := self.sigmas) is None:
            assert self.steps is not None
            sigmas = self.create_schedule(preconditioner).get_sigmas(self.steps, preconditioner)
        return self.create_sampler().build_table(truncate_sigmas(sigmas, strength))

    def _get_set_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_set_names(names)}


SAMPLING_FIELDS = tuple(field.name for field in fields(SamplingParams))
