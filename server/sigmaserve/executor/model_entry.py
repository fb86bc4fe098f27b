"""The executor's record of one model name, and the leases that keep a model loaded."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sigmaserve.errors import ApiError
from sigmaserve.tenant import Tenant
from sigmaserve_models.spec import ModelSpec

# The directories of an absolute path, but not of a URL.
_DIRECTORIES_PATTERN = re.compile(r"(?<![\w:/])(?:~|\.{1,2})?/(?:[^\s/]+/)+")
_MIN_RETRY_SECONDS = 10.0
_MAX_RETRY_SECONDS = 3600.0


@dataclass(eq=False)
class ModelEntry:
    name: str
    spec: ModelSpec
    error: str | None = None  # Why the last load failed, as clients may read it.
    retry_at: float = math.inf  # From this time, a request ignores `error` and loads the model again.
    retry_seconds: float = 0.0  # The backoff after the last failure, or 0 after a success.
    file_state: object = None  # Of the model's files before the last load. None if it is unknown.
    leases: set["ModelLease"] = field(default_factory=set)
    waiting_leases: set["ModelLease"] = field(default_factory=set)  # They are granted once the model is loaded.
    load_task: asyncio.Task[None] | None = None
    unload_count: int = 0  # Unloads in progress. They hold back new leases, so that traffic cannot starve them.
    last_used: float = 0.0
    load_seconds: float = 0.0

    def set_error(self, reason: str, *, allow_retry: bool) -> None:
        """Record `reason` with each path reduced to its last component, and double the backoff."""
        self.retry_seconds = min(max(2 * self.retry_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        self.retry_at = time.monotonic() + self.retry_seconds if allow_retry else math.inf
        paths = {each for path in get_model_paths(self.spec) for each in (path, path.resolve()) if len(each.parts) > 1}
        for path in sorted(paths, key=lambda path: -len(str(path))):  # Unlike the pattern, this allows spaces.
            reason = reason.replace(str(path), path.name)
        self.error = _DIRECTORIES_PATTERN.sub("", reason)


class ModelLease:
    """Keeps a model loaded, from the moment it is granted until `release`."""

    def __init__(
        self, entry: ModelEntry, tenant: Tenant, image_count: int, on_release: Callable[["ModelLease"], None]
    ) -> None:
        self.entry = entry
        self.tenant = tenant
        self.image_count = image_count
        self._on_release = on_release
        self._error: ApiError | None = None
        self._settled = asyncio.Event()

    def settle(self, error: ApiError | None) -> None:
        """Grant the lease, or fail it with `error`."""
        self._error = error
        self._settled.set()

    async def wait_until_granted(self) -> None:
        await self._settled.wait()
        if self._error:
            raise self._error

    def release(self) -> None:
        self._error = None  # Its traceback refers to this lease.
        self._on_release(self)


def get_model_paths(spec: ModelSpec) -> list[Path]:
    """Return every file and directory that `spec` names. A Hugging Face id gives a path that does not exist."""
    sources = (spec.source, spec.parts, spec.vae, *spec.text_encoders, *(lora.file for lora in spec.loras))
    return [Path(source).expanduser() for source in sources if source]
