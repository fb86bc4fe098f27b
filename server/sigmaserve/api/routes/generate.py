"""POST /generate, and the routes that take the same fields: /resolve and /invert."""

import re
from functools import lru_cache, partial
from typing import Any, get_args

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from sigmaserve.api.dependencies import ContextDependency
from sigmaserve.api.errors import describe_errors
from sigmaserve.api.responses import JSON_MEDIA_TYPE, Base64, StreamedJsonResponse, describe_request_body
from sigmaserve.api.sse import SSE_MEDIA_TYPE, Events, EventStreamResponse
from sigmaserve.errors import FieldError, FlaggedError
from sigmaserve.service.inputs.inversion import process_inversion
from sigmaserve.service.inputs.noise import serialize_noise
from sigmaserve.service.inputs.parser import parse_json
from sigmaserve.service.inputs.schemas import EXAMPLES, GenerateRequest, ImageFormat, InvertRequest
from sigmaserve.service.outputs.encoding import encode_image
from sigmaserve.service.outputs.schemas import GenerateReply, InvertReply, ResolveReply
from sigmaserve.service.request_handle import EncodedImage, RequestHandle
from sigmaserve_models.info import Pixels
from sigmaserve_models.utils.images import pixels_to_image

router = APIRouter(responses=describe_errors(404, 408, 413, 415, 422, 429, 500, 503, 504))

_FORMAT_BY_MEDIA_TYPE: dict[str, ImageFormat] = {f"image/{name}": name for name in get_args(ImageFormat)}
_REF_TEMPLATE = "#/components/schemas/{model}"
_BODY = describe_request_body({"$ref": _REF_TEMPLATE.format(model=GenerateRequest.__name__)}, EXAMPLES)
_INVERT_SCHEMA = InvertRequest.model_json_schema(ref_template=_REF_TEMPLATE)
_INVERT_BODY = describe_request_body({key: value for key, value in _INVERT_SCHEMA.items() if key != "$defs"})
_SUCCESS_DESCRIPTION = "The images as JSON; one image file if `Accept` names an image type; or SSE if `stream` is set."
_OTHER_CONTENT: dict[str, Any] = {media_type: {} for media_type in (*_FORMAT_BY_MEDIA_TYPE, SSE_MEDIA_TYPE)}
_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"description": _SUCCESS_DESCRIPTION, "content": _OTHER_CONTENT}}


@router.post("/generate", name="generate", response_model=GenerateReply, responses=_RESPONSES, openapi_extra=_BODY)
async def generate_images(context: ContextDependency) -> Response:
    """Generate images. Every field has a default, so `{}` is a valid request."""
    fields = await context.body.read_json(parse_json)
    media_type = _negotiate_media_type(context.request.scope["state"]["headers"].get("accept", ""), fields)
    if media_type != JSON_MEDIA_TYPE:
        if fields.stream:
            raise FieldError("stream", f"stream=true conflicts with Accept: {media_type}. Omit one.", "conflict")
        fields.format = _FORMAT_BY_MEDIA_TYPE[media_type]
    handle = await context.submit(fields)
    if fields.stream:
        return EventStreamResponse(_generate_events(handle), context.request.scope)
    images = await handle.get_images()
    if media_type == JSON_MEDIA_TYPE:
        return StreamedJsonResponse(handle.get_summary() | {"images": [_serialize_image(handle, i) for i in images]})
    (image,) = images
    if image.data is None:
        raise FlaggedError(image.seed)
    return Response(image.data, media_type=media_type, headers={"X-Seed": str(image.seed)})


@router.post("/resolve", name="resolve", response_model=ResolveReply, openapi_extra=_BODY)
async def resolve_request(context: ContextDependency) -> Response:
    """Validate a `/generate` request and return its resolved parameters, without generating an image."""
    processed = await context.resolve(await context.body.read_json(parse_json))
    sigmas = [step.sigma for step in processed.engine_request.table.steps]
    return JSONResponse(processed.describe() | {"levels": sigmas})


@router.post("/invert", name="invert", response_model=InvertReply, openapi_extra=_INVERT_BODY)
async def invert_image(context: ContextDependency) -> Response:
    """Return an image's initial noise by DDIM inversion. The default is 50 steps with no guidance."""
    handle = await context.submit(await context.body.read_json(parse_json), process_inversion)
    noise = await handle.get_noise()
    return StreamedJsonResponse(handle.get_summary() | {"noise": Base64(serialize_noise(noise))})


async def _generate_events(handle: RequestHandle) -> Events:
    request = handle.processed.engine_request
    yield "queued", {"id": request.id, "model": request.model, **handle.processed.describe()}
    async for output in handle.stream_outputs():
        if isinstance(output, EncodedImage):
            yield "image", _serialize_image(handle, output)
        else:
            seed, total = request.seed + output.index, len(request.table.steps)
            pixels = output.preview
            preview = None if pixels is None else await handle.run_encoder(partial(_encode_preview, pixels))
            yield "progress", {"seed": seed, "step": output.evaluations, "total": total, "preview": preview}
    yield "done", handle.get_summary()


def _serialize_image(handle: RequestHandle, image: EncodedImage) -> dict[str, Any]:
    entry: dict[str, Any] = {"b64": None if image.data is None else Base64(image.data), "seed": image.seed}
    if handle.processed.served_model.info.has_safety_checker:
        entry["flagged"] = image.data is None
    return entry


def _encode_preview(pixels: Pixels) -> Base64:
    return Base64(encode_image(pixels_to_image(pixels), "png"))


def _negotiate_media_type(accept: str, fields: GenerateRequest) -> str:
    """Return the most preferred media type in `accept` that is compatible with `fields.n` and `fields.format`."""
    media_types = _parse_accept(accept)
    is_single_image = fields.n in (None, 1)
    for media_type in media_types:
        if media_type in (JSON_MEDIA_TYPE, "application/*", "*/*"):
            return JSON_MEDIA_TYPE
        if is_single_image and media_type == "image/*":
            return f"image/{fields.format or 'png'}"
        image_format = _FORMAT_BY_MEDIA_TYPE.get(media_type)
        if is_single_image and image_format and fields.format in (None, image_format):
            return media_type
    if not any(media_type in (*_FORMAT_BY_MEDIA_TYPE, "image/*") for media_type in media_types):
        return JSON_MEDIA_TYPE
    if not is_single_image:
        message = f"n={fields.n} conflicts with an image type in Accept. Use n=1, or Accept: application/json."
        raise FieldError("n", message, "conflict")
    raise FieldError("format", f"format={fields.format} conflicts with the Accept header. Omit one.", "conflict")


@lru_cache(maxsize=16)
def _parse_accept(accept: str) -> list[str]:
    """Return the media types with a nonzero q-value: highest q first, and then the most specific first."""
    weights = {}
    for entry in accept.lower().split(","):
        match = re.search(r";\s*q=([01](?:\.\d*)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(match[1]) if match else 1.0
    return sorted(filter(weights.get, weights), key=lambda media_type: (-weights[media_type], media_type.count("*")))
