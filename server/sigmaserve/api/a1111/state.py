"""What A1111 keeps globally, and this server for each tenant: the options, and the requests in progress."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from sigmaserve.api.a1111.schemas import Options
from sigmaserve.api.dependencies import TenantDependency
from sigmaserve.service.inputs.processor import ProcessedRequest
from sigmaserve.service.request_handle import EncodedImage, RequestHandle
from sigmaserve_models.info import Pixels


@dataclass(eq=False)
class Generation:
    """One call of txt2img or img2img."""

    image_count: int
    scope: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    started_at: float = field(default_factory=time.monotonic)
    results: list[tuple[ProcessedRequest, EncodedImage]] = field(default_factory=list)
    step_count: int = 0
    step_indices: dict[int, int] = field(default_factory=dict)  # Of the running images, by seed.
    preview: Pixels | None = None

    @property
    def progress(self) -> float:
        running_fraction = sum(self.step_indices.values()) / max(1, self.step_count)
        return (len(self.results) + running_fraction) / self.image_count

    async def collect_images(self, handle: RequestHandle) -> None:
        """Add the images of `handle` to `results` as they finish, in seed order."""
        request, start = handle.processed.engine_request, len(self.results)
        self.step_count = len(request.table.steps)
        try:
            async for output in handle.stream_outputs():
                if isinstance(output, EncodedImage):
                    self.results.append((handle.processed, output))
                    self.step_indices.pop(output.seed, None)
                else:
                    self.step_indices[request.seed + output.index] = output.evaluations
                    self.preview = output.preview
        finally:
            self.results[start:] = sorted(self.results[start:], key=lambda result: result[1].seed)


@dataclass
class TenantState:
    options: Options = field(default_factory=Options)
    generations: list[Generation] = field(default_factory=list)  # Oldest first.

    @contextlib.asynccontextmanager
    async def track_generation(self, image_count: int) -> AsyncIterator[Generation]:
        """`interrupt` ends the block early, with no error."""
        generation = Generation(image_count)
        try:
            async with generation.scope:
                self.generations.append(generation)
                yield generation
        except TimeoutError:
            if not generation.scope.expired():
                raise
        finally:
            with contextlib.suppress(ValueError):
                self.generations.remove(generation)

    def interrupt(self) -> None:
        """Stop the oldest generation. A1111 runs only that one, and lets its queue continue."""
        if self.generations:
            self.generations.pop(0).scope.reschedule(0)


async def _get_state(request: Request, tenant: TenantDependency) -> TenantState:
    states: dict[str, TenantState] = request.app.state.a1111_states
    return states.setdefault(tenant.name, TenantState())


StateDependency = Annotated[TenantState, Depends(_get_state)]
