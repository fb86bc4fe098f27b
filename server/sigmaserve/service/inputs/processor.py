"""Turns a `GenerateRequest` into an `EngineRequest`: validated against its model, with every default resolved."""

import dataclasses
import math
import secrets
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from sigmaserve.config import Limits
from sigmaserve.errors import FieldError, ModelNotFoundError, sanitize_text
from sigmaserve.protocol import SEED_PERIOD, EngineRequest, ServedModel
from sigmaserve.service.inputs.aliases import find_name, suggest_choices
from sigmaserve.service.inputs.condition_images import (
    check_condition_images,
    check_controls_apply,
    describe_controlnets,
    get_condition_hashes,
    prepare_condition_images,
)
from sigmaserve.service.inputs.conditioning import check_fields_supported, get_lora_references, resolve_conditioning
from sigmaserve.service.inputs.editing import (
    DeferredSourceImage,
    SourceImage,
    check_output_count,
    prepare_source_image,
    read_size,
)
from sigmaserve.service.inputs.noise import check_noise_shape, read_noise, resolve_blend
from sigmaserve.service.inputs.sampling import check_step_count, resolve_sampling
from sigmaserve.service.inputs.schemas import BINARY_FIELDS, RANDOM_SEED, GenerateRequest, ImageFormat, MetadataMode
from sigmaserve.service.outputs.metadata import MetadataTemplate, build_metadata_template
from sigmaserve_models.info import ImageInputs, ModelInfo, Noise
from sigmaserve_models.sampling.defaults import get_default_strength
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.plan import describe_parameterization

Frozen = TypeVar("Frozen")


class OutputParams(NamedTuple):
    """How the image files are encoded."""

    format: ImageFormat
    quality: int | None
    metadata: MetadataMode


@dataclass(frozen=True)
class ProcessedRequest:
    """An `EngineRequest`, with what is needed to encode and describe its outputs."""

    engine_request: EngineRequest
    served_model: ServedModel
    output: OutputParams
    source_image: SourceImage | DeferredSourceImage | None  # At the output size.
    # The resolved request as JSON. Together with the request's files, it reproduces `engine_request`.
    parameters: dict[str, Any]
    provenance: dict[str, Any]  # What determines the pixels, apart from the request: the hashes, and the precision.
    metadata: MetadataTemplate | None

    @property
    def output_size(self) -> tuple[int, int]:
        """The size of the image files. For an edit it may differ from the size at which the model runs."""
        image_inputs = self.engine_request.image_inputs
        return self.source_image.size if self.source_image else (image_inputs.width, image_inputs.height)

    def describe(self) -> dict[str, Any]:
        """Return the JSON fields that all responses share."""
        return {"parameters": self.parameters, "evaluations": len(self.engine_request.table.steps), **self.provenance}


@dataclass(frozen=True)
class _Settings:
    """A request apart from its seed and its id. Equal keys have equal results."""

    key: Hashable
    resolve: Callable[[], ProcessedRequest] = dataclasses.field(compare=False)


@lru_cache(maxsize=64)
def _resolve_once(settings: _Settings) -> ProcessedRequest:
    return settings.resolve()


def process_request(
    request: GenerateRequest,
    models: Mapping[str, ServedModel],
    limits: Limits,
    request_id: str,
    *,
    step_multiplier: float = 1,
    use_alpha_mask: bool = False,
) -> ProcessedRequest:
    """Validate `request` and resolve its defaults, or raise `ApiError`. This decodes images and tokenizes prompts.

    Args:
        step_multiplier: Scales the step count that the request would otherwise get.
        use_alpha_mask: Repaint the transparent pixels of the mask, not the white ones.
    """
    model_name = resolve_model_name(request.model, models)
    model, names = models[model_name], request.model_fields_set - {"seed"}
    resolve = partial(_resolve_settings, request, model_name, model, limits, step_multiplier, use_alpha_mask)
    # An entry would keep a text model's prompts and tokenizers in memory, even after the model is unloaded.
    if names.isdisjoint(BINARY_FIELDS) and not model.info.prompt_limits:
        # `repr` takes lists, and tells 0.0 from -0.0. The entry refers to `model`, so its id is not reused.
        fields = repr([(name, getattr(request, name)) for name in names])
        processed = _resolve_once(_Settings((fields, model_name, id(model), limits, step_multiplier), resolve))
    else:
        processed = resolve()
    seeds = _resolve_seeds(request, limits)
    changes: dict[str, Any] = {"id": request_id, "seed": seeds.start}
    if model.info.labels:  # The seed may select the class.
        changes["conditionings"], _ = resolve_conditioning(request, model.info, seeds)
    engine_request = _copy_with(processed.engine_request, **changes)
    return _copy_with(processed, engine_request=engine_request, parameters=processed.parameters | {"seed": seeds.start})


def _copy_with(instance: Frozen, **changes: Any) -> Frozen:
    """Like `dataclasses.replace`, which would take longer than all else that a cached request needs."""
    result = object.__new__(type(instance))
    vars(result).update(vars(instance), **changes)
    return result


def _resolve_settings(
    request: GenerateRequest,
    model_name: str,
    model: ServedModel,
    limits: Limits,
    step_multiplier: float,
    use_alpha_mask: bool,
) -> ProcessedRequest:
    """Return the result of `process_request` for seed 0, with no id."""
    check_fields_supported(request, model_name, model.info)
    for name in ("mask", "strength"):
        if getattr(request, name) is not None and request.image is None:
            raise FieldError(name, f"{name} requires image.", "conflict")

    seeds = range(len(_resolve_seeds(request, limits)))
    check_step_count(request.steps, limits.max_steps)  # Before any image is decoded.
    check_condition_images(request, model.info)
    conditionings, conditioning_fields = resolve_conditioning(request, model.info, seeds)
    noise = None if request.noise is None else read_noise(request.noise)
    blend = resolve_blend(request)
    image_inputs, source_image = _resolve_image_inputs(request, model.info, noise, use_alpha_mask)
    if noise is not None:
        check_noise_shape(noise, image_inputs, model.info)
    if source_image:
        check_output_count(len(seeds), source_image.size)

    strength = get_default_strength(image_inputs) if request.strength is None else request.strength
    requested, conditioning = SamplingParams.from_fields(request.get_set_fields()), conditionings[0]
    table, sampling = resolve_sampling(requested, model, image_inputs, conditioning, strength, limits.max_steps)
    if step_multiplier != 1 and sampling.steps is not None:
        requested = replace(requested, steps=min(math.ceil(sampling.steps * step_multiplier), limits.max_steps))
        table, sampling = resolve_sampling(requested, model, image_inputs, conditioning, strength, limits.max_steps)
    check_controls_apply(image_inputs.controls, len(table.steps))
    output = _resolve_output(request, model.info)

    clip, previews = bool(sampling.clip), bool(request.stream)
    engine_request = EngineRequest(
        "", model_name, table, seeds.start, image_inputs, conditionings, clip, noise, blend, previews
    )
    # If the output keeps a source size that the model does not run at, width and height would change it.
    has_size = not source_image or source_image.size == (image_inputs.width, image_inputs.height)
    parameters = {  # Image metadata stores them in this order.
        "model": model_name,
        **conditioning_fields,
        "controlnets": describe_controlnets(request) or None,
        "n": len(seeds),
        "seed": seeds.start,
        **({"blend_seed": blend.seed, "blend": blend.fraction} if blend else {}),
        **({"width": image_inputs.width, "height": image_inputs.height} if has_size else {}),
        **({"steps": sampling.steps, "sampler": "auto"} if sampling.plan else {}),
        **sampling.to_fields(),
        "strength": strength if source_image else None,
        "format": output.format,
        "file_quality": output.quality,
        "metadata": output.metadata,
    }
    parameters = {name: value for name, value in parameters.items() if value is not None}
    binary_fields = tuple(name for name in BINARY_FIELDS if _has_files(getattr(request, name)))
    lora_hashes = {lora.name: lora.sha256 for lora in get_lora_references(request)}
    input_hashes = ({"lora_hashes": lora_hashes} if lora_hashes else {}) | get_condition_hashes(request)
    provenance = {
        "weights_hash": model.info.weights_hash,
        "preconditioning": describe_parameterization(model.info),
        "precision": model.precision,
        **input_hashes,
    }
    metadata = build_metadata_template(output.metadata, parameters, provenance, binary_fields)
    return ProcessedRequest(engine_request, model, output, source_image, parameters, provenance, metadata)


def resolve_model_name(name: str | None, models: Collection[str]) -> str:
    """Return the served name that `name` matches. None selects the first model."""
    if name is None:
        return next(iter(models))
    if served_name := find_name(name, models):
        return served_name
    raise ModelNotFoundError(f"Unknown model {sanitize_text(name)}. {suggest_choices(name, models)}")


def get_supported_sides(info: ModelInfo) -> list[range]:
    """Return the supported widths and the supported heights."""
    return [range(info.stride if info.resizable else side, side + 1, info.stride) for side in info.max_size]


def check_size(width: int | None, height: int | None, info: ModelInfo) -> None:
    for field, side, supported in zip(("width", "height"), (width, height), get_supported_sides(info), strict=True):
        if side:
            _check_side(field, side, supported)


def _has_files(value: object) -> bool:
    return bool(value) if isinstance(value, list) else value is not None


def _resolve_seeds(request: GenerateRequest, limits: Limits) -> range:
    n = request.n or 1
    if n > limits.max_images:
        raise FieldError("n", f"n={sanitize_text(str(n))} exceeds max_images={limits.max_images}.", "limit")
    seed = secrets.randbelow(SEED_PERIOD - n) if request.seed is None or request.seed == RANDOM_SEED else request.seed
    return range(seed, seed + n)


def _resolve_image_inputs(
    request: GenerateRequest, info: ModelInfo, noise: Noise | None, use_alpha_mask: bool
) -> tuple[ImageInputs, SourceImage | DeferredSourceImage | None]:
    """Return the inputs at the size at which the model runs, and the source image at the output size."""
    width, height = request.width, request.height
    if noise is not None and request.image is None:
        noise_height, noise_width = (side * info.latent_stride for side in noise.shape[1:])
        width, height = width or noise_width, height or noise_height
    check_size(width, height, info)
    if request.image is None:
        return prepare_condition_images(request, (width, height), info), None
    if not (width or height):  # The outputs have the source size, so this limit needs no decoding.
        check_output_count(request.n or 1, read_size("image", request.image))
    inputs, source_image = prepare_source_image(request.image, request.mask, (width, height), info, use_alpha_mask)
    conditions = prepare_condition_images(request, (inputs.width, inputs.height), info)
    return replace(conditions, image=inputs.image, mask=inputs.mask), source_image


def _check_side(field: str, side: int, supported: range) -> None:
    if side in supported:
        return
    nearest = " and ".join(map(str, sorted(sorted(supported, key=lambda other: abs(other - side))[:2])))
    rule = f"a multiple of {supported.step}, up to {supported[-1]}. The nearest are " if len(supported) > 1 else ""
    code = "limit" if side > supported[-1] else "invalid_value"
    raise FieldError(field, f"{field}={side} must be {rule}{nearest}.", code)


def _resolve_output(request: GenerateRequest, info: ModelInfo) -> OutputParams:
    output = OutputParams(
        format=request.format or info.defaults.get("format", "png"),
        quality=info.defaults.get("file_quality") if request.file_quality is None else request.file_quality,
        metadata=request.metadata or info.defaults.get("metadata", "settings"),
    )
    if output.format == "png" and output.quality is not None:
        raise FieldError("file_quality", "file_quality does not apply to format=png. Use jpeg or webp.", "conflict")
    return output
