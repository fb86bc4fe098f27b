"""The state of a queued request."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from sigmaserve.protocol import EngineRequest, SampleFinished, SampleProgress
from sigmaserve.tenant import Tenant


class RequestState:
    """Each image of the request is waiting, assigned to one worker, or finished."""

    def __init__(self, request: EngineRequest, seconds_per_image: float, tenant: Tenant) -> None:
        self.request = request
        self.tenant = tenant
        self.seconds_per_image = seconds_per_image  # Estimated device time.
        # Cached, because a full queue sums both over all requests for each rejection.
        self.unfinished_count = request.n
        self.remaining_seconds = self.unfinished_count * seconds_per_image
        self.waiting_indices = deque(range(self.unfinished_count))
        self.samples: dict[int, SampleFinished] = {}  # By image index, in order of completion.
        self.progress: dict[int, SampleProgress] = {}  # The latest of each image, until a consumer pops it.
        self.crash_count = 0  # Workers that died while running this request, since its last finished image.
        self.error: Exception | None = None
        self.ended = asyncio.Event()  # The request finished, failed or was aborted.
        self.changed = asyncio.Event()
        self.on_ended: Callable[[], None] | None = None
        self._queued_at = time.monotonic()
        self._started_at = self._finished_at = math.inf

    @property
    def running_count(self) -> int:
        return self.unfinished_count - len(self.waiting_indices)

    @property
    def queue_seconds(self) -> float:
        return max(0.0, self._started_at - self._queued_at) if self.samples else 0.0

    @property
    def compute_seconds(self) -> float:
        return self._finished_at - self._started_at if self.samples else 0.0

    def add_sample(self, sample: SampleFinished) -> None:
        self.samples[sample.index] = sample
        self.unfinished_count = self.request.n - len(self.samples)
        self.remaining_seconds = self.unfinished_count * self.seconds_per_image
        self.progress.pop(sample.index, None)
        self.changed.set()
        self.crash_count = 0
        self._finished_at = time.monotonic()
        self._started_at = min(self._started_at, self._finished_at - sample.compute_seconds)

    def update_progress(self, progress: SampleProgress) -> None:
        if progress.index not in self.samples:
            self.progress[progress.index] = progress
            self.changed.set()

    def mark_ended(self, error: Exception | None = None) -> None:
        self.error = error
        self.ended.set()
        self.changed.set()
        if self.on_ended:
            self.on_ended()
