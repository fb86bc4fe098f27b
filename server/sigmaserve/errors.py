"""The errors that reject or fail a request. `api.errors` maps each class to an HTTP status."""

_MAX_QUOTED_LENGTH = 60


class ApiError(Exception):
    """A rejected or failed request.

    Attributes:
        code: A stable, machine-readable identifier.
        param: The request field that caused the error, if any.
        retry_after: Seconds until the same request may succeed, or None if a retry cannot help.
    """

    def __init__(self, code: str, message: str, param: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.retry_after = retry_after


class FieldError(ApiError):
    """An invalid request field. The message names the field, its value and the constraint."""

    def __init__(self, param: str | None, message: str, code: str = "invalid_value") -> None:
        super().__init__(code, message, param)


class FlaggedError(FieldError):
    """The safety checker flagged an image, and the result type cannot omit it."""

    def __init__(self, seed: int) -> None:
        message = f"The model's safety checker flagged the image of seed={seed}. Try another prompt or seed."
        super().__init__("prompt", message, "flagged")
        self.seed = seed


class ModelNotFoundError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__("model_not_found", message, "model")


class LoraNotFoundError(ApiError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__("lora_not_found", message, param)


class ControlNetNotFoundError(ApiError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__("controlnet_not_found", message, param)


class JobNotFoundError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__("job_not_found", message)


class TooLargeError(ApiError):
    """A request body or an input image exceeds its size limit."""


class _RetryableError(ApiError):
    def __init__(self, code: str, message: str, retry_after: int = 2) -> None:
        super().__init__(code, message, retry_after=retry_after)


class OverloadedError(_RetryableError):
    """The queue or a memory budget is full."""


class UnavailableError(_RetryableError):
    """The service is loading, restarting, draining or broken. Another replica may accept the request."""


class ModelChangedError(UnavailableError):
    def __init__(self, model: str) -> None:
        super().__init__("model_changed", f"model={model} was reloaded from changed files. Send the request again.")


class JobStoreError(UnavailableError):
    """The job store cannot be used. `cause` may name hosts and files, so only the log shows it."""

    def __init__(
        self,
        code: str = "job_store_unavailable",
        message: str = "The job store is unavailable. The server log has the cause.",
        cause: str = "",
    ) -> None:
        super().__init__(code, message)
        self.cause = cause


class DeadlineExceededError(ApiError):
    def __init__(self, timeout: float) -> None:
        message = f"The request did not finish within timeout={timeout:g} s. Increase timeout or reduce steps."
        super().__init__("deadline_passed", message, "timeout")


class RequestFailedError(ApiError):
    """An accepted request failed permanently."""


class ModelLoadError(RequestFailedError):
    """A model cannot be loaded. An immediate retry fails too, unless its files change or it is loaded explicitly."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__("model_failed", f"model={model} failed to load. {reason}", "model")


def sanitize_text(text: str) -> str:
    """Truncate client text and replace its unprintable characters, so that a message can quote it."""
    quoted = "".join(char if char.isprintable() else "\ufffd" for char in text[:_MAX_QUOTED_LENGTH])
    return quoted + "…" * (len(text) > _MAX_QUOTED_LENGTH)
