"""Maps exceptions to an HTTP status, headers and the error body."""

import logging
import re
from typing import Any

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from sigmaserve import errors
from sigmaserve.logs import build_log_fields

logger = logging.getLogger(__name__)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The request field that caused the error, if any.")
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


class HttpError(errors.ApiError):
    """An error of the HTTP layer itself, such as a wrong content type. It carries its own status."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers or {}


_STATUS_BY_ERROR_CLASS: dict[type[errors.ApiError], int] = {
    errors.ModelNotFoundError: 404,
    errors.LoraNotFoundError: 404,
    errors.ControlNetNotFoundError: 404,
    errors.JobNotFoundError: 404,
    errors.TooLargeError: 413,
    errors.FieldError: 422,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}
_REPLICATE_PATH_PATTERN = re.compile(r"/v1/(predictions|files$|models/[^/]+/[^/]+/predictions$)")
_ERROR_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}
_DESCRIPTION_BY_STATUS = {
    400: "A field is invalid or exceeds a limit. `param` names it.",
    401: "The API key is missing or wrong.",
    403: "The request comes from an origin that is not allowed, or needs an admin's key.",
    404: "The model, a LoRA, a ControlNet or the job is unknown.",
    408: "The request body did not arrive within the client timeout.",
    409: "The request was interrupted.",
    413: "The request body is too large.",
    415: "The route does not accept this Content-Type.",
    422: "A field is invalid or exceeds a limit. `param` names it.",
    429: "The queue, a memory budget or the connection limit is full. Retry after `Retry-After` seconds.",
    500: "The request failed permanently. Do not retry it.",
    503: "The server is loading or draining, or its job store is unavailable. Retry after `Retry-After` seconds.",
    504: "The request exceeded its `timeout`.",
}


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries of these error statuses."""
    return {status: {"model": ErrorReply, "description": _DESCRIPTION_BY_STATUS[status]} for status in statuses}


def handle_error(exception: Exception, scope: Scope) -> tuple[dict[str, Any], int, dict[str, str]]:
    """Return the body, status and headers for `exception`, and add its code to the request's log line."""
    error = _to_api_error(exception, scope["state"]["id"])
    scope["state"]["log_fields"]["error"] = error.code
    status, headers = _get_status_and_headers(error)
    if _REPLICATE_PATH_PATTERN.match(scope["path"]):  # Replicate's clients report `detail`.
        return build_error_body(error, status) | {"detail": str(error)}, status, headers
    if status == 422 and scope["path"].startswith("/v1/"):
        status = 400  # OpenAI's clients expect a 400 for an invalid field.
    return build_error_body(error, status), status, headers


def build_error_body(error: errors.ApiError, status: int) -> dict[str, Any]:
    error_type = _ERROR_TYPE_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    detail = ErrorDetail(message=str(error), type=error_type, param=error.param, code=error.code)
    return ErrorReply(error=detail).model_dump()


def _to_api_error(exception: Exception, request_id: str) -> errors.ApiError:
    """Convert any exception. An unexpected one is logged with its traceback, and the client gets no details."""
    if isinstance(exception, errors.ApiError):
        return exception
    if isinstance(exception, ClientDisconnect):  # 499 is nginx's convention. Only the log and the metrics show it.
        return HttpError(499, "client_left", "The client closed the connection.")
    if isinstance(exception, HTTPException):
        code = exception.detail.lower().replace(" ", "_")
        message = f"{exception.detail}. The routes and their methods are listed at /docs."
        return HttpError(exception.status_code, code, message, dict(exception.headers or {}))
    logger.error("Unexpected error", exc_info=exception, extra=build_log_fields(id=request_id))
    return errors.RequestFailedError("internal_error", "Internal error. Search the server log for this request's id.")


def _get_status_and_headers(error: errors.ApiError) -> tuple[int, dict[str, str]]:
    if isinstance(error, HttpError):
        return error.status, error.headers
    if isinstance(error, errors.FlaggedError):
        return 422, {"X-Seed": str(error.seed)}
    for error_class, status in _STATUS_BY_ERROR_CLASS.items():
        if isinstance(error, error_class):
            return status, {} if error.retry_after is None else {"Retry-After": str(error.retry_after)}
    return 500, {"x-should-retry": "false"}  # OpenAI's clients retry a 500 by default.
