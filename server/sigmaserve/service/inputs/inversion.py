"""DDIM inversion: the request that recovers the initial noise of an image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sigmaserve.config import Limits
from sigmaserve.errors import FieldError
from sigmaserve.protocol import ServedModel
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request, resolve_model_name
from sigmaserve.service.inputs.schemas import GenerateRequest, InvertRequest
from sigmaserve_models.sampling.defaults import convert_guidance_fields
from sigmaserve_models.sampling.samplers import build_inversion_table

_DEFAULT_STEPS = 50
_OMITTED_PARAMETERS = ("n", "seed", "strength", "format", "file_quality", "metadata")


def process_inversion(
    request: GenerateRequest, models: Mapping[str, ServedModel], limits: Limits, request_id: str
) -> ProcessedRequest:
    """Return a request with `output_type="noise"`. Its `parameters` and that noise reconstruct the image."""
    request_fields = request.get_set_fields()
    if unsupported := request_fields.keys() - InvertRequest.model_fields.keys():
        field = min(unsupported)
        message = f"{field} does not apply to an inversion, which accepts: {', '.join(InvertRequest.model_fields)}."
        raise FieldError(field, message, "unsupported_field")
    if request.image is None:
        raise FieldError("image", "An inversion requires image.", "missing_field")
    info = models[resolve_model_name(request.model, models)].info
    if info.preconditioner.consistency:
        raise FieldError("model", "A consistency model has no ODE trajectory to invert.")

    defaults: dict[str, Any] = {"sampler": "ddim", "clip": False, "strength": 1, "seed": 0}
    if request.sigmas is None:
        defaults["steps"] = min(_DEFAULT_STEPS, limits.max_steps)
    if info.guidance_mode == "cfg" and not convert_guidance_fields(request_fields, info):
        defaults["guidance"] = info.neutral_guidance  # CFG amplifies the error of each step.
    forward = process_request(GenerateRequest(**defaults | request_fields), models, limits, request_id)

    sigmas = [*(step.sigma for step in forward.engine_request.table.steps), 0.0]
    table, noise_scale = build_inversion_table(sigmas), info.preconditioner.get_init_noise_sigma(sigmas[0])
    engine_request = replace(forward.engine_request, table=table, output_type="noise", noise_scale=noise_scale)
    parameters = {name: value for name, value in forward.parameters.items() if name not in _OMITTED_PARAMETERS}
    # The reconstruction has no source image and another seed, so it must name what those selected.
    parameters |= {"width": engine_request.image_inputs.width, "height": engine_request.image_inputs.height}
    if info.labels:
        parameters["class_label"] = engine_request.conditionings[0].class_label
    return replace(forward, engine_request=engine_request, parameters=parameters, source_image=None)
