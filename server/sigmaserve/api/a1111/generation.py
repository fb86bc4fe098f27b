"""txt2img and img2img, and the routes that act on them: options, progress and interrupt."""

import asyncio
import base64
import re
import time
from collections import deque
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from sigmaserve.api.a1111 import schemas
from sigmaserve.api.a1111.schemas import Img2ImgRequest, Options, Txt2ImgRequest
from sigmaserve.api.a1111.state import Generation, StateDependency, TenantState
from sigmaserve.api.a1111.translation import count_images, describe_results, process_request, split_request
from sigmaserve.api.dependencies import ContextDependency, RequestContext
from sigmaserve.api.errors import HttpError, describe_errors
from sigmaserve.api.responses import Base64, StreamedJsonResponse, describe_request_body
from sigmaserve.errors import FlaggedError, ModelNotFoundError, OverloadedError
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.encoding import encode_image
from sigmaserve.service.request_handle import RequestHandle
from sigmaserve.service.service import Processor
from sigmaserve_models.utils.images import pixels_to_image

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])

_BODY_ERRORS = (404, 408, 413, 415, 422, 429, 503)
_RESPONSES = describe_errors(*_BODY_ERRORS, 409, 500)
_HASH_SUFFIX = re.compile(r" \[[0-9a-f]{8,12}\]$")  # A1111 appends one to a checkpoint's title.
_MIN_PROGRESS = 0.01  # Clients take 0 to mean idle.
_QUEUE_RETRY_SECONDS = 1  # Each attempt prepares its part again.


def _describe_body(schema: type[Options | Txt2ImgRequest]) -> dict[str, Any]:
    document = schema.model_json_schema()
    if definitions := document.pop("$defs", None):  # A reference would be resolved against the OpenAPI document.
        document["properties"]["override_settings"] = definitions["Options"]
    return describe_request_body(document)


@router.post("/txt2img", name="txt2img", responses=_RESPONSES, openapi_extra=_describe_body(Txt2ImgRequest))
async def generate_from_text(context: ContextDependency, state: StateDependency) -> Response:
    """Generate images. The response has `images` in base64, `parameters`, and `info`, which is a JSON string."""
    return await _run_request(context, state, await context.body.read_json(schemas.parse_txt2img))


@router.post("/img2img", name="img2img", responses=_RESPONSES, openapi_extra=_describe_body(Img2ImgRequest))
async def generate_from_image(context: ContextDependency, state: StateDependency) -> Response:
    """Run img2img or, with `mask`, inpainting."""
    return await _run_request(context, state, await context.body.read_json(schemas.parse_img2img))


@router.get("/options", responses=describe_errors(404))
async def get_options(context: ContextDependency, state: StateDependency) -> Options:
    model = state.options.sd_model_checkpoint or await context.service.catalog.find_name(None, context.tenant)
    return Options(sd_model_checkpoint=model, CLIP_stop_at_last_layers=state.options.CLIP_stop_at_last_layers)


@router.post("/options", responses=describe_errors(*_BODY_ERRORS), openapi_extra=_describe_body(Options))
async def set_options(context: ContextDependency, state: StateDependency) -> None:
    """Change the defaults of this tenant's txt2img and img2img, until the server restarts."""
    changes = await _resolve_checkpoint(context, await context.body.read_json(schemas.parse_options))
    state.options = state.options.merge(changes)


@router.get("/progress")
async def get_progress(state: StateDependency, skip_current_image: bool = False) -> dict[str, Any]:
    """Describe this tenant's oldest txt2img or img2img. `state.job_count` counts all of them."""
    counts = {"job_count": len(state.generations), "job_no": 0, "sampling_step": 0, "sampling_steps": 0}
    body: dict[str, Any] = {"progress": 0.0, "eta_relative": 0.0, "current_image": None, "textinfo": None}
    if state.generations:
        generation = state.generations[0]
        progress = max(_MIN_PROGRESS, generation.progress)
        body |= {"progress": progress, "eta_relative": (time.monotonic() - generation.started_at) * (1 / progress - 1)}
        counts["sampling_step"] = min(generation.step_indices.values(), default=0)
        counts["sampling_steps"] = generation.step_count
        if generation.preview is not None and not skip_current_image:
            body["current_image"] = base64.b64encode(encode_image(pixels_to_image(generation.preview), "png")).decode()
    return body | {"state": counts | {"interrupted": False, "skipped": False, "job": ""}}


@router.post("/interrupt")
async def interrupt_generation(state: StateDependency) -> dict[str, Any]:
    """Stop this tenant's oldest txt2img or img2img, which returns the images that it has finished."""
    state.interrupt()
    return {}


async def _resolve_checkpoint(context: RequestContext, options: Options) -> Options:
    if not (title := options.sd_model_checkpoint):
        return options
    try:
        name = await context.service.catalog.find_name(title, context.tenant)
    except ModelNotFoundError:
        name = await context.service.catalog.find_name(_HASH_SUFFIX.sub("", title), context.tenant)
    return options.model_copy(update={"sd_model_checkpoint": name})


async def _run_request(context: RequestContext, state: TenantState, body: Txt2ImgRequest) -> Response:
    overrides = await _resolve_checkpoint(context, body.override_settings)
    options = state.options.merge(Options(CLIP_stop_at_last_layers=body.clip_skip)).merge(overrides)
    requests = split_request(body, options, context.service.config.limits)
    async with state.track_generation(count_images(body)) as generation:
        await _generate_images(context, generation, requests, partial(process_request, body, options))
    if not body.override_settings_restore_afterwards:
        state.options = state.options.merge(overrides)
    if not generation.results:
        raise HttpError(409, "interrupted", "POST /sdapi/v1/interrupt stopped the request before its first image.")
    results = [(processed, image.seed, image.data) for processed, image in generation.results if image.data]
    if not results:
        raise FlaggedError(generation.results[0][1].seed)
    document = {
        "images": [Base64(data) for *_, data in results if body.send_images],
        "parameters": body.model_dump(exclude={"init_images", "mask"}),
        "info": describe_results(body, [(processed, seed) for processed, seed, _ in results]),
    }
    return StreamedJsonResponse(document)


async def _generate_images(
    context: RequestContext, generation: Generation, requests: list[GenerateRequest], processor: Processor
) -> None:
    """Keep as many of `requests` queued as the limits allow. All at once may exceed them even on an idle server."""
    remaining = deque(requests)
    handles: deque[RequestHandle] = deque()
    while remaining or handles:
        try:
            while remaining:
                handles.append(await context.submit(remaining[0], processor))
                remaining.popleft()
        except OverloadedError as error:
            if error.code != "queue_full" or not (handles or generation.results):
                raise
        if handles:
            await generation.collect_images(handles.popleft())
        else:  # Other clients have filled the queue. A 429 would lose the finished images.
            await context.wait_for(asyncio.sleep(_QUEUE_RETRY_SECONDS))
