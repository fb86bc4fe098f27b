"""Replicate's request and response bodies."""

import re
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.jobs.job import Job, Status
from sigmaserve.service.inputs.json_reader import JsonObject
from sigmaserve.service.inputs.parser import decode_base64_fields, load_json_pairs, parse_fields
from sigmaserve.service.inputs.schemas import GenerateRequest

MAX_WAIT_SECONDS = 60
_PROGRESS_BAR_WIDTH = 10


class Prediction(BaseModel):
    model_config = ConfigDict(extra="allow")  # The hashes of the weights and adapters, as in `/generate`.

    id: str
    model: str
    version: str = Field(description="The served name, like `model`.")
    status: Status
    input: dict[str, Any] = Field(description="The resolved parameters, without files.")
    output: list[str | None] | None = Field(description="The images' URLs in seed order; null for a flagged image.")
    logs: str = Field(description="The progress in denoiser evaluations, as a tqdm line.")
    error: str | None
    error_code: str | None
    metrics: dict[str, float]
    created_at: str | None
    started_at: str | None
    completed_at: str | None
    urls: dict[str, str]

    @classmethod
    def from_job(cls, job: Job, predictions_url: str) -> Self:
        url, description, names = f"{predictions_url}/{job.id}", job.request.description, job.result.outputs
        total = job.image_count * description["evaluations"]
        return cls(
            id=job.id,
            model=job.request.parameters["model"],
            version=job.request.parameters["model"],
            status=job.status,
            input=job.request.parameters,
            output=names and [name and f"{url}/outputs/{name}" for name in names],
            logs=_format_progress(total if names else job.progress, total) if job.started_at and total else "",
            error=job.result.error,
            error_code=job.result.error_code,
            metrics={"predict_time": job.completed_at - job.started_at} if job.started_at and job.completed_at else {},
            created_at=_format_time(job.created_at),
            started_at=_format_time(job.started_at),
            completed_at=_format_time(job.completed_at),
            urls={"get": url, "cancel": f"{url}/cancel"},
            **{name: value for name, value in description.items() if name != "parameters"},
        )


class PredictionPage(BaseModel):
    next: str | None = Field(description="The URL of the page of older jobs.")
    previous: None = None
    results: list[Prediction]


def parse_prediction(body: bytes) -> GenerateRequest:
    """Return the `input` of a body, with `version` as its model."""
    envelope: dict[str, Any] = {}
    for key, value in load_json_pairs(body):
        if key in envelope:
            raise FieldError(key, f"{key} is set twice. Set it once.", "conflict")
        if key.startswith("webhook") and value is not None:
            message = f"{sanitize_text(key)} is not supported: the server opens no URL. Poll urls.get instead."
            raise FieldError(sanitize_text(key), message, "unsupported_field")
        if key in ("version", "input"):
            envelope[key] = value
        elif key != "stream" and value is not None:  # Replicate ignores `stream` too.
            message = f"{sanitize_text(key)} is not a field. Use version and input, which holds a /generate body."
            raise FieldError(sanitize_text(key), message, "unknown_field")
    version, pairs = envelope.get("version"), envelope.get("input")
    if not isinstance(version, str | None):
        raise FieldError("version", "version must be a string: a model name from GET /models.")
    if not isinstance(pairs, JsonObject | None):
        raise FieldError("input", 'input must be a JSON object, such as {"steps": 20}.')
    fields = parse_fields([("model", version), *decode_base64_fields(pairs or ())])
    if fields.stream:
        raise FieldError("stream", "stream=true does not apply to a job. Its logs report the progress.", "conflict")
    return fields


def parse_wait_seconds(prefer_header: str) -> int:
    """Return the seconds of `wait` or `wait=N` (RFC 7240), and 0 without either."""
    if not (match := re.search(r'(?:^|,)\s*wait(?:\s*=\s*"?(\d{1,9})"?)?\s*(?:$|[,;])', prefer_header, re.IGNORECASE)):
        return 0
    return min(int(match[1] or MAX_WAIT_SECONDS), MAX_WAIT_SECONDS)


def _format_progress(current: int, total: int) -> str:
    """Replicate's client parses this line into `prediction.progress`."""
    bar = "#" * (_PROGRESS_BAR_WIDTH * current // total)
    return f"{100 * current // total:3}%|{bar:{_PROGRESS_BAR_WIDTH}}| {current}/{total}"


def _format_time(timestamp: float | None) -> str | None:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ") if timestamp else None
