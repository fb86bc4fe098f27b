"""The OpenAI-compatible Images API and model list."""

import time
from collections import Counter
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from sigmaserve.api.dependencies import ContextDependency, RequestContext, ServiceDependency, TenantDependency
from sigmaserve.api.errors import describe_errors
from sigmaserve.api.responses import JSON_MEDIA_TYPE, Base64, StreamedJsonResponse, describe_request_body
from sigmaserve.api.routes.openai_schemas import OpenAiOptions, is_model_alias, parse_openai_form, parse_openai_json
from sigmaserve.api.sse import SSE_MEDIA_TYPE, Event, Events, EventStreamResponse
from sigmaserve.errors import FieldError, FlaggedError, ModelNotFoundError
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.encoding import encode_resized
from sigmaserve.service.request_handle import EncodedImage, RequestHandle
from sigmaserve.service.service import Service
from sigmaserve.tenant import Tenant

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_VARIATION_STRENGTH = 0.6
_START_TIMESTAMP = int(time.time())
_ZERO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
_ZERO_USAGE = _ZERO_TOKENS | {"input_tokens_details": {"image_tokens": 0, "text_tokens": 0}}
_RESPONSE_QUALITY = {"auto": "medium", "standard": "medium", "hd": "high"}  # These three occur only in requests.

_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {SSE_MEDIA_TYPE: {}}},
    **describe_errors(400, 403, 404, 408, 413, 415, 429, 500, 503, 504),
}
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_GENERATE_PROPERTIES = GenerateRequest.model_json_schema()["properties"]
_PROPERTIES = {
    **{name: _GENERATE_PROPERTIES[name] for name in ("prompt", "model", "n", "stream")},
    "output_format": _GENERATE_PROPERTIES["format"],
    **OpenAiOptions.model_json_schema()["properties"],
}
_JSON_SCHEMA = {"type": "object", "properties": _PROPERTIES}
_IMAGE_SCHEMA = _FILE_SCHEMA | {"description": "An edit takes several, on a model that takes reference images."}
_FORM_PROPERTIES = {"image": _IMAGE_SCHEMA, "mask": _FILE_SCHEMA, **_PROPERTIES}
_FORM_SCHEMA = {"type": "object", "required": ["image"], "properties": _FORM_PROPERTIES}
_JSON_BODY = describe_request_body(_JSON_SCHEMA, {"A good image": {"prompt": "anything"}})
_IMAGE_URL_PROPERTIES = {"image_url": {"type": "string", "description": "A `data:` URL."}}
_REFERENCE_SCHEMA = {"type": "object", "required": ["image_url"], "properties": _IMAGE_URL_PROPERTIES}
_JSON_EDIT_PROPERTIES = {"images": {"type": "array", "items": _REFERENCE_SCHEMA}, "mask": _REFERENCE_SCHEMA}
_EDIT_BODY = describe_request_body(_FORM_SCHEMA, media_type="multipart/form-data")
_EDIT_BODY["requestBody"]["content"][JSON_MEDIA_TYPE] = {
    "schema": {"type": "object", "required": ["images"], "properties": _JSON_EDIT_PROPERTIES | _PROPERTIES}
}


@router.post("/images/generations", name="generations", responses=_RESPONSES, openapi_extra=_JSON_BODY)
async def generate_images(context: ContextDependency) -> Response:
    """Generate images. Every field of `POST /generate` is accepted too."""
    fields, options = await context.body.read_json(parse_openai_json)
    return await _run_request(context, fields, options, "image_generation")


@router.post("/images/edits", name="edits", responses=_RESPONSES, openapi_extra=_EDIT_BODY)
async def edit_image(context: ContextDependency) -> Response:
    """Send the images as references, if the model takes them.

    Any other model inpaints the transparent pixels of `mask`, or else those of `image`. With none, it runs img2img.
    """
    fields, options = await _read_edit(context)
    return await _run_request(context, fields, options, "image_edit", use_references=True)


@router.post("/images/variations", name="variations", responses=_RESPONSES, openapi_extra=_EDIT_BODY)
async def create_variations(context: ContextDependency) -> Response:
    """Run img2img on `image`. `strength` defaults to 0.6."""
    fields, options = await _read_edit(context)
    if fields.strength is None:
        fields.strength = _VARIATION_STRENGTH
    return await _run_request(context, fields, options, "image_edit", use_alpha_mask=bool(fields.mask))


@router.get("/models", responses=describe_errors(503))
async def list_models(service: ServiceDependency, tenant: TenantDependency) -> dict[str, Any]:
    service.check_accepting()
    entries = await service.catalog.list_entries(tenant)
    return {"object": "list", "data": [_describe_model(entry.name) for entry in entries]}


@router.get("/models/{name:path}", responses=describe_errors(400, 404, 503))
async def retrieve_model(name: str, service: ServiceDependency, tenant: TenantDependency) -> dict[str, Any]:
    service.check_accepting()
    return _describe_model(await service.catalog.find_name(await _resolve_model_alias(name, service, tenant), tenant))


async def _resolve_model_alias(name: str | None, service: Service, tenant: Tenant) -> str | None:
    """OpenAI's model names, which some clients always send, select the default model unless they are served."""
    if not is_model_alias(name):
        return name or None
    try:
        return await service.catalog.find_name(name, tenant)
    except ModelNotFoundError:
        return None


def _describe_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _START_TIMESTAMP, "owned_by": "sigmaserve"}


async def _read_edit(context: RequestContext) -> tuple[GenerateRequest, OpenAiOptions]:
    body = context.body
    is_json = body.media_type == JSON_MEDIA_TYPE
    fields, options = await (body.read_json(parse_openai_json) if is_json else body.read_form(parse_openai_form))
    if fields.image is None:
        message = 'image is required: a file in a form, or "images": [{"image_url": "data:..."}] in JSON.'
        raise FieldError("image", message, "missing_field")
    return fields, options


async def _run_request(
    context: RequestContext,
    fields: GenerateRequest,
    options: OpenAiOptions,
    kind: str,
    *,
    use_alpha_mask: bool = True,
    use_references: bool = False,
) -> Response:
    fields.model = await _resolve_model_alias(fields.model, context.service, context.tenant)
    processor = partial(options.process_request, use_alpha_mask=use_alpha_mask, use_references=use_references)
    handle = await context.submit(fields, processor)
    if fields.stream:
        return EventStreamResponse(_generate_events(handle, options, kind), context.request.scope)
    images = await handle.get_images()
    if all(image.data is None for image in images):
        raise FlaggedError(images[0].seed)
    return StreamedJsonResponse(_build_body(handle, options, images))


def _build_body(handle: RequestHandle, options: OpenAiOptions, images: list[EncodedImage]) -> dict[str, Any]:
    key = options.response_format
    prefix = f"data:image/{handle.processed.output.format};base64," if key == "url" else ""
    data = [{key: Base64(image.data, prefix), "seed": image.seed} for image in images if image.data]
    body = {"created": int(time.time()), "data": data}
    if flagged_seeds := [image.seed for image in images if image.data is None]:
        body["flagged_seeds"] = flagged_seeds
    return body | _describe_output(handle.processed, options) | handle.get_summary()


async def _generate_events(handle: RequestHandle, options: OpenAiOptions, kind: str) -> Events:
    """Yield only `<kind>.partial_image` and `<kind>.completed`: OpenAI's clients pass every event to the caller."""
    processed, request = handle.processed, handle.processed.engine_request

    def build_event(suffix: str, data: bytes, **extra_fields: Any) -> Event:
        name = f"{kind}.{suffix}"
        body = {"type": name, "b64_json": Base64(data), "created_at": int(time.time())}
        return name, body | _describe_output(processed, options) | extra_fields

    partial_counts = Counter[int]()  # By image index.
    flagged_seeds = []
    async for output in handle.stream_outputs():
        if isinstance(output, EncodedImage):
            if output.data is None:
                flagged_seeds.append(output.seed)
            else:
                yield build_event("completed", output.data, usage=_ZERO_USAGE, seed=output.seed)
            continue
        # Partial images are evenly spaced over the steps.
        partial_index = partial_counts[output.index]
        is_due = output.evaluations / len(request.table.steps) >= (partial_index + 1) / (options.partial_images + 1)
        if is_due and output.preview is not None:
            partial_counts[output.index] += 1
            encode = partial(encode_resized, output.preview, processed.output_size, processed.output.format)
            data = await handle.run_encoder(encode)
            seed = request.seed + output.index
            yield build_event("partial_image", data, partial_image_index=partial_index, seed=seed)
    if flagged_seeds:
        raise FlaggedError(flagged_seeds[0])


def _describe_output(processed: ProcessedRequest, options: OpenAiOptions) -> dict[str, str]:
    return {
        "size": "{}x{}".format(*processed.output_size),
        "quality": _RESPONSE_QUALITY.get(options.quality, options.quality),
        "background": "transparent" if processed.served_model.info.channels == 4 else "opaque",
        "output_format": processed.output.format,
    }
