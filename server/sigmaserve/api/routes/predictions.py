"""Asynchronous jobs in Replicate's convention."""

import hashlib
import json
import re
import time
from base64 import b64encode
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from sigmaserve.api.dependencies import ContextDependency, RequestContext, get_base_url
from sigmaserve.api.errors import describe_errors
from sigmaserve.api.form import FormFields
from sigmaserve.api.responses import JSON_MEDIA_TYPE, Base64, StreamedJsonResponse, describe_request_body
from sigmaserve.api.routes.predictions_schemas import Prediction, PredictionPage, parse_prediction, parse_wait_seconds
from sigmaserve.errors import FieldError, JobNotFoundError, ModelNotFoundError, sanitize_text
from sigmaserve.jobs.job import JOB_ID_PATTERN, Job
from sigmaserve.jobs.manager import JobManager
from sigmaserve.service.inputs.schemas import GenerateRequest

router = APIRouter(prefix="/v1", responses=describe_errors(404, 422, 429, 503))

_PAGE_SIZE = 100
_NO_STORE = {"Cache-Control": "no-store"}
_PROPERTIES = {"version": {"type": "string"}, "input": {"$ref": f"#/components/schemas/{GenerateRequest.__name__}"}}
_CREATE_OPTIONS: dict[str, Any] = {
    "status_code": 201,
    "response_model": Prediction,
    "responses": describe_errors(408, 413, 415, 500),
    "openapi_extra": describe_request_body({"type": "object", "properties": _PROPERTIES}, {"Defaults": {"input": {}}}),
}
_FILE_SCHEMA = {"type": "object", "properties": {"content": {"type": "string", "format": "binary"}}}
_FILE_BODY = describe_request_body(_FILE_SCHEMA, media_type="multipart/form-data")
_IMAGE_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"image/*": {}}}}


@router.post("/predictions", **_CREATE_OPTIONS)
async def create_prediction(context: ContextDependency) -> Response:
    """Validate and commit a job. With the header `Prefer: wait`, wait up to 60 s for it to end."""
    return await _create_job(context, None)


@router.post("/models/{owner}/{name}/predictions", **_CREATE_OPTIONS)
async def create_model_prediction(owner: str, name: str, context: ContextDependency) -> Response:
    """Like `POST /v1/predictions`, for the model served as `owner/name`, or else as `name`."""
    try:
        model = await context.service.catalog.find_name(f"{owner}/{name}", context.tenant)
    except ModelNotFoundError:
        model = await context.service.catalog.find_name(name, context.tenant)
    return await _create_job(context, model)


@router.get("/predictions")
async def list_predictions(request: Request, cursor: str | None = None) -> PredictionPage:
    """List your jobs, newest first, 100 to a page."""
    if cursor is not None and not re.fullmatch(JOB_ID_PATTERN, cursor):
        raise FieldError("cursor", f"cursor={sanitize_text(cursor)} is invalid. Follow the URL in next.")
    jobs, url = await _get_manager(request).list_jobs(request.state.tenant, cursor, _PAGE_SIZE + 1), _get_url(request)
    next_url = f"{url}?cursor={jobs[_PAGE_SIZE - 1].id}" if len(jobs) > _PAGE_SIZE else None
    return PredictionPage(next=next_url, results=[Prediction.from_job(job, url) for job in jobs[:_PAGE_SIZE]])


@router.get("/predictions/{job_id}", response_model=Prediction)
async def get_prediction(job_id: str, request: Request) -> Response:
    """Return a job's status, progress and output URLs."""
    return _build_response(request, await _get_manager(request).get_job(request.state.tenant, job_id))


@router.post("/predictions/{job_id}/cancel", response_model=Prediction)
async def cancel_prediction(job_id: str, request: Request) -> Response:
    """Cancel a job, unless it has ended."""
    return _build_response(request, await _get_manager(request).cancel_job(request.state.tenant, job_id))


@router.get("/predictions/{job_id}/outputs/{name}", response_class=Response, responses=_IMAGE_RESPONSES)
async def get_prediction_output(job_id: str, name: str, request: Request) -> Response:
    """Return one image file of a job that has succeeded."""
    manager = _get_manager(request)
    job = await manager.get_job(request.state.tenant, job_id)
    if name not in (job.result.outputs or ()):
        raise JobNotFoundError(f"The job has no output {sanitize_text(name)}. Its status is {job.status}.")
    chunks = manager.read_output(job, name)
    first_chunk = await anext(chunks)  # Before the status is sent.

    async def generate_chunks() -> AsyncIterator[bytes]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(generate_chunks(), media_type=_get_media_type(job), headers=_NO_STORE)


@router.post("/files", status_code=201, responses=describe_errors(403, 408, 413, 415), openapi_extra=_FILE_BODY)
async def create_file(context: ContextDependency) -> Response:
    """Return an upload as a `data:` URL, and store nothing. Replicate's clients call this for each input file."""
    response = StreamedJsonResponse(await context.body.read_form(_describe_file))
    response.status_code = 201
    return response


async def _create_job(context: RequestContext, model: str | None) -> Response:
    request, started_at = context.request, time.monotonic()
    wait_seconds = parse_wait_seconds(",".join(request.headers.getlist("prefer")))
    fields = await context.body.read_json(parse_prediction)
    if model and fields.model and await context.service.catalog.find_name(fields.model, context.tenant) != model:
        raise FieldError("model", f"model={sanitize_text(fields.model)} conflicts with {model} in the URL.", "conflict")
    fields.model = model or fields.model
    # `replicate.run` waits, and turns only `https:` and `data:` URLs into file objects.
    has_data_urls = bool(wait_seconds) and _is_python_client(request) and _get_url(request).startswith("http:")
    manager = _get_manager(request)
    job = await manager.create_job(context.tenant, fields, await context.resolve(fields), has_data_urls=has_data_urls)
    request.state.log_fields["job"] = job.id
    del fields
    context.close()  # The wait needs neither the inputs nor the model.
    if wait_seconds:
        # An unfinished job is reported as `starting`: Replicate's clients take any other status here as final.
        remaining_seconds = started_at + wait_seconds - time.monotonic()
        job = await context.wait_for(manager.wait_until_ended(context.tenant, job, remaining_seconds))
    return _build_response(request, job, 201)


def _build_response(request: Request, job: Job, status: int = 200) -> Response:
    prediction = Prediction.from_job(job, _get_url(request))
    if job.request.has_data_urls and job.result.outputs and _is_python_client(request):
        body = _generate_inline_json(_get_manager(request), job, prediction)
        return StreamingResponse(body, status, _NO_STORE, JSON_MEDIA_TYPE)
    return Response(json.dumps(prediction.model_dump()), status, _NO_STORE, JSON_MEDIA_TYPE)


async def _generate_inline_json(manager: JobManager, job: Job, prediction: Prediction) -> AsyncIterator[bytes]:
    """Yield the JSON of `prediction` with `data:` URLs as its output, one stored chunk at a time."""
    yield json.dumps(prediction.model_dump(exclude={"output"})).removesuffix("}").encode()
    for index, name in enumerate(job.result.outputs or ()):
        yield b"," if index else b',"output":['
        if name is None:
            yield b"null"
            continue
        yield f'"data:{_get_media_type(job)};base64,'.encode()
        async for chunk in manager.read_output(job, name):
            yield b64encode(chunk)
        yield b'"'
    yield b"]}"


def _describe_file(fields: FormFields) -> dict[str, Any]:
    if not isinstance(content := dict(fields).get("content"), bytes):
        raise FieldError("content", "content must be a file.")
    sha256, media_type = hashlib.sha256(content).hexdigest(), "application/octet-stream"
    return {
        **dict.fromkeys(("id", "name", "etag"), sha256),
        "content_type": media_type,
        "size": len(content),
        "checksums": {"sha256": sha256},
        "metadata": {},
        "created_at": datetime.now(UTC).isoformat(),
        "urls": {"get": Base64(content, f"data:{media_type};base64,")},
    }


def _get_manager(request: Request) -> JobManager:
    manager: JobManager = request.app.state.jobs
    return manager


def _get_url(request: Request) -> str:
    return f"{get_base_url(request)}/v1/predictions"


def _get_media_type(job: Job) -> str:
    return f"image/{job.request.parameters['format']}"


def _is_python_client(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("replicate-python/")
