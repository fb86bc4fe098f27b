"""Translates A1111's requests into `GenerateRequest`s, and describes their results as A1111 does."""

import json
import secrets
from dataclasses import replace
from typing import Any

from sigmaserve.api.a1111.images import EditOptions, prepare_edit
from sigmaserve.api.a1111.samplers import find_labels, get_sampling_fields
from sigmaserve.api.a1111.schemas import Img2ImgRequest, Options, Txt2ImgRequest
from sigmaserve.config import Limits
from sigmaserve.errors import FieldError
from sigmaserve.executor.model_registry import ServedModels
from sigmaserve.protocol import SEED_PERIOD
from sigmaserve.service.inputs import processor
from sigmaserve.service.inputs.conditioning import adapt_required_prompt
from sigmaserve.service.inputs.editing import check_output_count
from sigmaserve.service.inputs.parser import validate_model
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import RANDOM_SEED, GenerateRequest
from sigmaserve_models.info import ModelInfo
from sigmaserve_models.sampling.defaults import get_default_guidance

# The fields of `GenerateRequest` that an error may name, in A1111's spelling.
_A1111_FIELDS = {
    "n": "batch_size",
    "sampler": "sampler_name",
    "schedule": "scheduler",
    "image": "init_images",
    "class_label": "prompt",
    "true_cfg_scale": "cfg_scale",
}


def count_images(body: Txt2ImgRequest) -> int:
    """As in A1111, several `init_images` replace `batch_size`."""
    file_count = len(body.init_images) if isinstance(body, Img2ImgRequest) else 0
    return (file_count if file_count > 1 else body.batch_size) * body.n_iter


def split_request(body: Txt2ImgRequest, options: Options, limits: Limits) -> list[GenerateRequest]:
    """Return the fields that need no model: one request, or one for each image if they differ in more than the seed."""
    files = body.init_images if isinstance(body, Img2ImgRequest) else []
    if len(files) > body.batch_size:
        raise FieldError("init_images", f"init_images has {len(files)} images, but batch_size={body.batch_size}.")
    if (n := count_images(body)) > limits.max_images:
        raise FieldError("batch_size", f"batch_size × n_iter = {n} exceeds max_images={limits.max_images}.", "limit")
    seed, subseed = (
        secrets.randbelow(SEED_PERIOD - n) if value == RANDOM_SEED else value for value in (body.seed, body.subseed)
    )
    mask = body.mask if isinstance(body, Img2ImgRequest) else None
    is_split = len(files) > 1 or body.subseed_strength > 0
    return [
        GenerateRequest(
            model=options.sd_model_checkpoint,
            prompt=body.prompt,
            n=1 if is_split else n,
            seed=seed if body.subseed_strength else seed + index,  # Variations share their seed.
            blend_seed=subseed + index if body.subseed_strength else None,
            blend=body.subseed_strength or None,
            image=files[index % len(files)] if files else None,
            mask=mask,
            stream=True,  # For `progress`.
        )
        for index in range(n if is_split else 1)
    ]


def process_request(
    body: Txt2ImgRequest,
    options: Options,
    request: GenerateRequest,
    models: ServedModels,
    limits: Limits,
    request_id: str,
) -> ProcessedRequest:
    """With `body` and `options` bound, the `Processor` of the requests from `split_request`."""
    info = models[str(request.model)].info
    # The dispatcher needs distinct ids, and the requests of one body differ in one of their seeds.
    request_id += f"-{request.seed if request.blend_seed is None else request.blend_seed}"
    try:
        fields = request.get_set_fields() | _get_conditioning_fields(body, options, request, info)
        fields |= {"width": _round_side(body.width, info), "height": _round_side(body.height, info)}
        fields |= get_sampling_fields(body, info, limits.max_steps)
        if not isinstance(body, Img2ImgRequest):
            return processor.process_request(validate_model(GenerateRequest, fields), models, limits, request_id)

        processor.check_size(fields["width"], fields["height"], info)  # Before an image is resized to it.
        assert isinstance(request.image, bytes)
        edit_options = _get_edit_options(body, (fields["width"], fields["height"]))
        inputs, source_image = prepare_edit(request.image, body.mask, edit_options, info)
        check_output_count(count_images(body), source_image.size)
        width, height = inputs.size
        fields |= {"image": inputs.image, "mask": inputs.mask, "width": width, "height": height}
        processed = processor.process_request(validate_model(GenerateRequest, fields), models, limits, request_id)
        return replace(processed, source_image=source_image)
    except FieldError as error:
        if name := _A1111_FIELDS.get(error.param or ""):
            raise FieldError(name, f"{name}: {error}", error.code) from None
        raise


def describe_results(body: Txt2ImgRequest, results: list[tuple[ProcessedRequest, int]]) -> str:
    """Return A1111's `info`, a JSON string, for each image's request and seed."""
    processed = results[0][0]
    parameters, (width, height) = processed.parameters, processed.output_size
    subseeds = [each.parameters.get("blend_seed", RANDOM_SEED) for each, _ in results]
    info = {
        "prompt": body.prompt,
        "negative_prompt": body.negative_prompt,
        "seed": results[0][1],
        "all_seeds": [seed for _, seed in results],
        "subseed": subseeds[0],
        "all_subseeds": subseeds,
        "subseed_strength": body.subseed_strength,
        "width": width,
        "height": height,
        "sampler_name": find_labels(body)[0] or parameters["sampler"],
        "steps": body.steps or parameters.get("steps"),
        "cfg_scale": body.cfg_scale,
        "sd_model_name": parameters["model"],
        "infotexts": [_format_infotext(body, each, seed) for each, seed in results],
        "sigmaserve": processed.describe(),
    }
    return json.dumps(info)


def _get_conditioning_fields(
    body: Txt2ImgRequest, options: Options, request: GenerateRequest, info: ModelInfo
) -> dict[str, Any]:
    """Clients send every field to every model. Keep those that would have an effect."""
    fields: dict[str, Any] = {**adapt_required_prompt(request, info)}
    if info.supports_prompt_weights:
        fields["prompt_syntax"] = "a1111"
    if info.max_clip_skip:
        fields["clip_skip"] = 1 if options.CLIP_stop_at_last_layers == 0 else options.CLIP_stop_at_last_layers
    if info.guidance_mode == "embedded":
        fields["guidance"] = body.distilled_cfg_scale
    if info.guidance_mode == "cfg":
        fields["true_cfg_scale"] = body.cfg_scale
        has_cfg = body.cfg_scale != 1 if body.cfg_scale else get_default_guidance(info) != info.neutral_guidance
        if has_cfg and info.prompt_limits and "negative_prompt" in body.model_fields_set:
            fields["negative_prompt"] = body.negative_prompt
    elif info.prompt_limits and body.cfg_scale not in (None, 1):
        message = f"cfg_scale={body.cfg_scale:g} is unsupported: {request.model} runs without CFG. Set it to 1."
        raise FieldError("cfg_scale", message, "unsupported_field")
    return fields


def _round_side(side: int | None, info: ModelInfo) -> int | None:
    return side and (side // info.stride * info.stride or side)


def _get_edit_options(body: Img2ImgRequest, size: tuple[int | None, int | None]) -> EditOptions:
    blur = (body.mask_blur_x, body.mask_blur_y) if body.mask_blur is None else (body.mask_blur, body.mask_blur)
    padding = body.inpaint_full_res_padding if body.inpaint_full_res else None
    return EditOptions(size, body.resize_mode, blur, body.inpainting_mask_invert, body.inpainting_fill == 0, padding)


def _format_infotext(body: Txt2ImgRequest, processed: ProcessedRequest, seed: int) -> str:
    parameters, inputs = processed.parameters, processed.engine_request.image_inputs
    sampler, scheduler = find_labels(body)
    settings = {
        "Steps": body.steps or parameters.get("steps"),
        "Sampler": sampler or parameters["sampler"],
        "Schedule type": scheduler,
        "CFG scale": body.cfg_scale,
        "Seed": seed,
        "Size": f"{inputs.width}x{inputs.height}",
        "Model": parameters["model"],
        "Variation seed": parameters.get("blend_seed"),
        "Variation seed strength": parameters.get("blend"),
        "Denoising strength": body.denoising_strength if isinstance(body, Img2ImgRequest) else None,
        "Clip skip": parameters.get("clip_skip"),
    }
    last_line = ", ".join(f"{name}: {_quote(value)}" for name, value in settings.items() if value is not None)
    negative_line = body.negative_prompt and f"Negative prompt: {body.negative_prompt}"
    return "\n".join(filter(None, (body.prompt, negative_line, last_line)))


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if set(",:\n") & set(str(value)) else str(value)
