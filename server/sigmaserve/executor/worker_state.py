"""The executor's record of one worker: its models, its images and its unanswered commands."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

from sigmaserve.executor.request_state import RequestState
from sigmaserve.protocol import MAX_OVERFLOW_SLOTS, CommandResult, ModelCommand, ServedModel, UnloadModel, WorkerInput
from sigmaserve.tenant import Usage
from sigmaserve_models.utils.errors import SetupError


class WorkerLostError(Exception):
    """The worker crashed or hung. The message completes the sentence "A worker ..."."""


class CommandTimeoutError(WorkerLostError):
    """A model command exceeded its timeout. A thread cannot be interrupted, so the worker is replaced."""


class WorkerState:
    def __init__(self, send: Callable[[WorkerInput], None], models: Mapping[str, ServedModel]) -> None:
        self.send = send
        self.models = dict(models)
        self.assigned: dict[RequestState, set[int]] = {}  # Image indices by request.
        self.load_seconds = 0.0  # The estimated device time of the assigned images.
        self._row_counts: Counter[tuple[str, str]] = Counter()  # By tenant and model.
        self._request_counts = Usage()
        # The result and the timeout of each unanswered command, oldest first.
        self._commands: deque[tuple[asyncio.Future[CommandResult | WorkerLostError], float]] = deque()
        self._lost_error: WorkerLostError | None = None

    @property
    def command_timeout(self) -> float | None:
        """The timeout of the running command in seconds, or None if there is none."""
        return self._commands[0][1] if self._commands else None

    def has_capacity(self, state: RequestState) -> bool:
        """A worker holds two full batches for each tenant and model. Beyond those, a request may use one slot."""
        model = state.request.model
        if model not in self.models:
            return False
        if self._row_counts[state.tenant.name, model] < 2 * self.models[model].profile.max_batch_size:
            return True
        return state not in self.assigned and self._request_counts.get_load(state.tenant) < MAX_OVERFLOW_SLOTS

    def assign_image(self, state: RequestState) -> int:
        """Assign the request's next waiting image, and return its index."""
        index = state.waiting_indices.popleft()
        self._request_counts.add(state.tenant, state not in self.assigned)
        self.assigned.setdefault(state, set()).add(index)
        self._update_load(state, 1)
        return index

    def release_images(self, state: RequestState, indices: set[int]) -> None:
        self._update_load(state, -len(indices))
        self.assigned[state] -= indices
        if not self.assigned[state]:
            del self.assigned[state]
            self._request_counts.add(state.tenant, -1)

    async def run_command(self, command: ModelCommand, timeout_seconds: float = math.inf) -> Any:
        """Return the command's value. Raise `SetupError` if it fails, or `WorkerLostError`."""
        result = await self._send_command(command, timeout_seconds)
        if isinstance(result, WorkerLostError):
            raise result
        if result.error:
            raise SetupError(result.error)
        return result.value

    def unload_model(self, name: str, timeout_seconds: float) -> asyncio.Future[Any]:
        """Stop using a model now. The future completes once the worker has freed it, or is lost."""
        self.models.pop(name, None)
        return self._send_command(UnloadModel(name), timeout_seconds)

    def finish_command(self, result: CommandResult | WorkerLostError) -> None:
        future, _ = self._commands.popleft()
        if not future.cancelled():
            future.set_result(result)

    def raise_if_lost(self) -> None:
        if self._lost_error:
            raise self._lost_error

    def mark_lost(self, error: WorkerLostError) -> None:
        """Fail the running command with `error`, and all later ones with no blame for a timeout."""
        self._lost_error = WorkerLostError(str(error))
        while self._commands:
            self.finish_command(error)
            error = self._lost_error

    def _send_command(
        self, command: ModelCommand, timeout_seconds: float
    ) -> asyncio.Future[CommandResult | WorkerLostError]:
        future = asyncio.get_running_loop().create_future()
        if self._lost_error:
            future.set_result(self._lost_error)
        else:
            self._commands.append((future, timeout_seconds))
            self.send(command)
        return future

    def _update_load(self, state: RequestState, image_count: int) -> None:
        self._row_counts[state.tenant.name, state.request.model] += image_count * state.request.rows_per_image
        self.load_seconds += image_count * state.seconds_per_image
