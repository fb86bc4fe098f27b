"""Validation of the operator's request defaults, with the same rules as a request."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sigmaserve.config import ServerConfig
from sigmaserve.errors import ApiError
from sigmaserve.protocol import ServedModel
from sigmaserve.service.inputs.parser import find_field, parse_fields
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, find_plans
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError

_PER_REQUEST_FIELDS = {
    *("model", "n", "seed", "plan", "timeout", "stream", "file_quality"),
    *("image", "mask", "strength", "noise", "blend_seed", "blend", "loras", "prompt_syntax"),
    *("reference_images", "controlnets"),
}


def parse_model_defaults(config: ServerConfig) -> ServerConfig:
    """Return `config` with canonical names and types in each model's `defaults`. No model needs to be loaded."""
    models = {name: _parse_defaults(name, spec) for name, spec in config.models.items()}
    model_settings = {name: _parse_defaults(name, spec) for name, spec in config.model_settings.items()}
    return replace(config, models=models, model_settings=model_settings)


def attach_plans(config: ServerConfig, models: Mapping[str, ServedModel]) -> dict[str, ServedModel]:
    """Validate the defaults against the loaded `models`, and return these with their calibrated plans."""
    for name, spec in config.models.items():
        with _raise_as_setup_error(name):
            process_request(GenerateRequest(model=name, **spec.defaults), models, config.limits, "defaults")
    plans = find_plans([config.plan_dir, BUNDLED_PLAN_DIRECTORY], {name: model.info for name, model in models.items()})
    return {name: replace(model, plans=plans[name]) for name, model in models.items()}


def _parse_defaults(name: str, spec: ModelSpec) -> ModelSpec:
    keys = (key for key, value in spec.defaults.items() if value is not None)
    if per_request := _PER_REQUEST_FIELDS.intersection(map(find_field, keys)):
        raise SetupError(f"In the defaults of {name}: {min(per_request)} can only be set in a request")
    with _raise_as_setup_error(name):
        fields = parse_fields(spec.defaults.items()).get_set_fields()
    return replace(spec, defaults={field: value for field, value in fields.items() if value != "auto"})


@contextlib.contextmanager
def _raise_as_setup_error(model_name: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise SetupError(f"In the defaults of {model_name}: {error}") from None
