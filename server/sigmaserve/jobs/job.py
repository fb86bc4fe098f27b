"""A stored job. This module does not import SQLAlchemy, so the server starts without it."""

import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

Status = Literal["starting", "processing", "succeeded", "failed", "canceled"]
Files = dict[str, bytes]  # By name.

PENDING_STATUSES = ("starting", "processing")
JOB_ID_PATTERN = "[0-9a-f]{32}"
# Files are stored and sent in chunks, so a slow client holds little memory. A multiple of 3 needs no base64 padding.
CHUNK_BYTES = 3 * 2**17
# A job that was running on this many replicas when they died runs alone, so that its neighbors are not blamed again.
ISOLATION_CRASH_COUNT = 2
MAX_CRASH_COUNT = 4


class JobRequest(BaseModel):
    """What was acknowledged."""

    description: dict[str, Any]  # `ProcessedRequest.describe()`: the resolved parameters, and the hashes.
    timeout: float | None
    input_sizes: dict[str, int]  # In bytes, by file name.
    has_data_urls: bool  # Whether its client needs the outputs as `data:` URLs.

    @property
    def parameters(self) -> dict[str, Any]:
        parameters: dict[str, Any] = self.description["parameters"]
        return parameters


class JobResult(BaseModel):
    outputs: list[str | None] | None = None  # File names in seed order. None is an image that was flagged.
    error: str | None = None
    error_code: str | None = None


@dataclass(frozen=True)
class Job:
    """Times are seconds since the epoch, on the database's clock."""

    id: str
    tenant: str
    status: Status
    request: JobRequest
    result: JobResult
    image_count: int
    progress: int  # Denoiser evaluations, summed over the images.
    crash_count: int
    rejection_count: int  # How often a replica could not resolve it as it was acknowledged.
    lease: str | None
    created_at: float
    started_at: float | None
    completed_at: float | None

    @property
    def is_pending(self) -> bool:
        return self.status in PENDING_STATUSES

    @property
    def is_isolated(self) -> bool:
        return self.crash_count >= ISOLATION_CRASH_COUNT


def create_job_id() -> str:
    """Return an id that sorts by time, so that it is also the queue order and the pagination cursor."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"
