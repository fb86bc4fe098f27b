"""The engine's bookkeeping for a request and for each of its samples."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sigmaserve.engine.encoder import EncodedInputs
from sigmaserve.engine.sample_tensors import SampleTensors
from sigmaserve.protocol import EngineRequest, RequestFailed
from sigmaserve.runners.base import is_out_of_memory
from sigmaserve_models.loader.lora.header import LoraError
from sigmaserve_models.modules.controlnet import ControlNetError

Key = TypeVar("Key")


@dataclass(eq=False)
class ScheduledRequest:
    """The images of one request that this engine computes. Other workers may compute the rest."""

    request: EngineRequest
    inputs: Future[EncodedInputs]
    arrival_time: float
    last_scheduled_step: int  # The scheduler's step count when it last ran, or when it arrived.
    waiting: deque[int] = field(default_factory=deque)  # The indices of images that have no slot yet.
    running: list["SampleState"] = field(default_factory=list)

    def get_futures(self) -> list[Future[Any]]:
        """Return what the request waits for before it joins a group."""
        if not self.inputs.done() or self.inputs.exception():
            return [self.inputs]
        return [control.network for control in self.inputs.result().controls]

    def count_remaining_rows(self) -> int:
        """Return the batch rows that the whole request still needs, including those on other workers."""
        oldest = self.running[0]
        remaining = oldest.templates.remaining_row_counts
        return (len(self.request.conditionings) - oldest.index - 1) * remaining[0] + remaining[oldest.step_index]


class SampleState(SampleTensors):
    """The progress of one image that occupies a slot of an `InputBatch`."""

    is_initialized = False  # Whether the slot holds this sample's state.
    preview_time = 0.0

    def __init__(self, parent: ScheduledRequest, inputs: EncodedInputs, index: int, slot: int) -> None:
        super().__init__()
        self.parent = parent
        self.request = parent.request
        self.inputs = inputs
        self.templates = inputs.templates
        self.prefill = inputs.embeddings[index].prefill
        self.index = index
        self.slot = slot
        self.step_index = 0  # Of the next step in the sampler table.
        self.row_count = inputs.templates.row_counts[0]  # In that step. It is 0 after the last one.
        self.start_time = 0.0

    @property
    def is_finished(self) -> bool:
        return not self.row_count


def group_samples(
    samples: Iterable[SampleState], get_key: Callable[[EngineRequest], Key]
) -> dict[Key, list[SampleState]]:
    """Group samples by a property of their request, so that each group is processed as one batch."""
    groups: dict[Key, list[SampleState]] = {}
    for sample in samples:
        groups.setdefault(get_key(sample.request), []).append(sample)
    return groups


def to_request_failure(error: BaseException, request: EngineRequest) -> RequestFailed:
    """Convert an invalid LoRA or ControlNet, or an out-of-memory error, into a failure of `request`.

    Any other error is raised again, because it may have left the CUDA context unusable.
    """
    if isinstance(error, LoraError | ControlNetError):
        code, message = "invalid_lora" if isinstance(error, LoraError) else "invalid_controlnet", str(error)
        if error.__context__ and is_out_of_memory(error.__context__):  # The file is not to blame.
            code, message = "out_of_memory", f"{message}. The worker ran out of memory while reading it"
        return RequestFailed(request.id, code, f"{message[0].upper()}{message[1:]}.")
    if not is_out_of_memory(error):
        raise error
    inputs = request.image_inputs
    counts = {"reference_images": len(inputs.references), "controlnets": len(inputs.controls)}
    size = f"width={inputs.width}, height={inputs.height}"
    size += "".join(f" and {count} in {field}" for field, count in counts.items() if count)
    if step_cache := request.conditionings[0].step_cache:
        size += f" and step_cache={step_cache:g}"
    return RequestFailed(request.id, "out_of_memory", f"One image with {size} exceeds the device's memory.")
