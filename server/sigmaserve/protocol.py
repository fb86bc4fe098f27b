"""The messages between an executor and an engine, and their framing on a worker's socket."""

import copyreg
import io
import pickle
import struct
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from sigmaserve.config import ComputeConfig, Precision
from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo, Noise, Pixels
from sigmaserve_models.sampling.plan import Plan
from sigmaserve_models.sampling.samplers import SamplerStep, SamplerTable
from sigmaserve_models.spec import ModelSpec

# Slots beyond a worker's two full batches. Each takes one image of one request, so long requests cannot starve others.
MAX_OVERFLOW_SLOTS = 64
# An engine runs this many shapes at once, beside the native resolutions. A request for another shape waits.
MAX_ACTIVE_GROUPS = 8
CONTROLNET_COST = 0.4  # Of the denoiser's time. A ControlNet is about a copy of the denoiser's first half.
SEED_PERIOD = 2**32  # torch's CPU generator reads only the low 32 bits of a seed.

ModelState = Literal["loaded", "loading", "unloaded", "failed"]


class NoiseBlend(NamedTuple):
    """Interpolates each image's initial noise toward the noise of `seed`."""

    seed: int
    fraction: float


@dataclass(frozen=True)
class EngineRequest:
    """A validated request with every default resolved. Image i uses `seed + i` and `conditionings[i]`."""

    id: str
    model: str
    table: SamplerTable
    seed: int
    image_inputs: ImageInputs
    conditionings: tuple[Conditioning, ...] = (Conditioning(),)
    clip: bool = False
    initial_noise: Noise | None = None  # Replaces the seed's initial noise.
    blend: NoiseBlend | None = None
    previews: bool = False
    # An inversion returns "noise": the final state divided by `noise_scale`, with no decoding.
    # An "array" is the decoded image before it is clamped and rounded.
    output_type: Literal["image", "array", "noise"] = "image"
    noise_scale: float = 1.0
    has_trajectory: bool = False
    tenant: str = ""  # Tenants share a worker equally. It is empty on a server with only one.

    @property
    def n(self) -> int:
        return len(self.conditionings)

    @property
    def rows_per_image(self) -> int:
        """The maximum of `get_row_counts`."""
        return 1 + self.conditionings[0].do_cfg

    def get_row_counts(self) -> tuple[int, ...]:
        """Return the batch rows of one image in each step."""
        if not (interval := self.conditionings[0].guidance_interval):
            return (self.rows_per_image,) * len(self.table.steps)
        return tuple(1 + (interval[0] <= step.sigma <= interval[1]) for step in self.table.steps)


@dataclass(frozen=True)
class BatchProfile:
    """How one network's step time scales with the batch size on one device, measured at warm-up."""

    max_batch_size: int  # A larger batch does not lower the time per row.
    low_latency_batch_size: int  # Up to this size, a step takes at most about twice as long as with one row.
    seconds_per_row: float  # At `max_batch_size`.

    def estimate_step_seconds(self, batch_size: int) -> float:
        """Estimate a step's device time. One row takes about half as long as `low_latency_batch_size` rows."""
        return self.seconds_per_row * max(batch_size, self.low_latency_batch_size / 2)


@dataclass(frozen=True)
class ServedModel:
    """The API process's record of a loaded model."""

    info: ModelInfo
    runner: str
    precision: Precision
    profile: BatchProfile
    plans: tuple[Plan, ...] = ()  # Attached by the service.
    max_step_seconds: float = 0.0  # The slowest step or encoder call at warm-up. The hang timeout scales with it.

    def get_relative_area(self, image_inputs: ImageInputs) -> float:
        """Return the pixel count, with that of the resized reference images, relative to the native resolution."""
        sizes = [(image_inputs.width, image_inputs.height)]
        if rule := self.info.reference_rule:
            sizes += [rule.get_size(pixels.shape[1], pixels.shape[0]) for pixels in image_inputs.references]
        return sum(width * height for width, height in sizes) / (self.info.width * self.info.height)

    def estimate_image_seconds(self, request: EngineRequest) -> float:
        """Estimate the device time of one image of `request`. What `step_cache` saves is not known ahead."""
        active_count = sum(control.end - control.start for control in request.image_inputs.controls)
        row_count = sum(request.get_row_counts()) * (1 + CONTROLNET_COST * active_count)
        return row_count * self.get_relative_area(request.image_inputs) * self.profile.seconds_per_row


# From the executor to the worker.


@dataclass(frozen=True)
class WorkerConfig:
    compute: ComputeConfig
    device_index: int  # Into the resolved `compute.devices`.


@dataclass(frozen=True)
class AddRequest:
    request: EngineRequest
    indices: list[int]  # The images of the request that this worker computes.


@dataclass(frozen=True)
class AbortRequest:
    request_id: str


@dataclass(frozen=True)
class CheckModelFit:
    """Asks whether a model fits beside the loaded ones with no offloading. It fails if the model cannot fit alone."""

    spec: ModelSpec


@dataclass(frozen=True)
class LoadModel:
    name: str
    spec: ModelSpec


@dataclass(frozen=True)
class UnloadModel:
    name: str


# A worker runs these on a background thread, in order, and answers each with a `CommandResult`.
ModelCommand = CheckModelFit | LoadModel | UnloadModel
WorkerInput = AddRequest | AbortRequest | ModelCommand


# Within a worker, from the thread that loads models to the one that steps.


@dataclass(frozen=True)
class PauseRequest:
    """The engine is not used from `started` until `ended`, or until `max_seconds` have passed."""

    max_seconds: float
    started: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)


# From the worker to the executor.


@dataclass(frozen=True)
class WorkerStarted:
    devices: tuple[str, ...]  # The devices of all workers, with `auto` resolved.


@dataclass(frozen=True)
class WorkerStartFailed:
    reason: str


@dataclass(frozen=True)
class SampleFinished:
    request_id: str
    index: int
    pixels: Pixels | None  # None if the safety checker flagged the image, or unless `output_type` is "image".
    compute_seconds: float
    array: Noise | None = None  # The output of the other types.
    # [evaluations + 1, 2, *shape]: x and the latest denoised sample, at the start and after each evaluation.
    trajectory: Noise | None = None


@dataclass(frozen=True)
class SampleProgress:
    request_id: str
    index: int
    evaluations: int
    preview: Pixels | None  # None if the model has a safety checker, which previews would bypass.


@dataclass(frozen=True)
class RequestFailed:
    request_id: str
    code: str
    message: str


@dataclass(frozen=True)
class CommandResult:
    value: ServedModel | bool | None = None
    error: str | None = None


@dataclass
class EngineOutput:
    """The results since the previous output. An empty output serves as a heartbeat."""

    events: list[SampleFinished | RequestFailed] = field(default_factory=list)
    progress: list[SampleProgress] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)  # The number of images in each step.
    command_results: list[CommandResult] = field(default_factory=list)
    memory_bytes: int = 0
    background_seconds: float = 0.0  # The age of the oldest running encoder or decoder call.
    command_seconds: float = 0.0  # The age of the running `ModelCommand`.
    paused_seconds: float = 0.0  # How long that command has been keeping the engine from stepping.


# Both ends of the socket are sigmaserve's own processes, so pickle is safe.
HEADER = struct.Struct("!Q")
MAX_INTERNED_TABLES = 64
_interned_tables: dict[int, SamplerTable] = {}  # By index. A worker process has one connection.


class InputEncoder:
    """Encodes the messages of one connection to a worker, which must decode all of them in order.

    A plan's table is far larger than the rest of a request. So a table is sent once, and after that only its index.
    """

    def __init__(self) -> None:
        # By `id`, since hashing a table is slow. An entry refers to its table, so that id is not reused.
        self._sent_tables: dict[int, tuple[int, SamplerTable]] = {}
        self._reducers = copyreg.dispatch_table | {SamplerTable: self._reduce_table}

    def encode_message(self, message: WorkerConfig | WorkerInput) -> bytes:
        pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = self._reducers
        pickler.dump(message)
        return _add_header(stream.getvalue())

    def _reduce_table(self, table: SamplerTable) -> tuple[Any, ...]:
        if entry := self._sent_tables.get(id(table)):
            return _get_table, entry[:1]
        if len(self._sent_tables) == MAX_INTERNED_TABLES:
            self._sent_tables.clear()
        index = len(self._sent_tables)
        self._sent_tables[id(table)] = index, table
        # Pickle calls a Python method for each named tuple, which takes several times as long as writing its numbers.
        fields = table._asdict() | {"steps": [*map(tuple, table.steps)]}
        return _intern_table, (index, pickle.dumps(fields, pickle.HIGHEST_PROTOCOL))


def _get_table(index: int) -> SamplerTable:
    return _interned_tables[index]


def _intern_table(index: int, serialized: bytes) -> SamplerTable:
    _interned_tables[index] = _restore_table(serialized)
    return _interned_tables[index]


@lru_cache(maxsize=MAX_INTERNED_TABLES)  # Equal tables are then one object, by which the engine batches requests.
def _restore_table(serialized: bytes) -> SamplerTable:
    fields = pickle.loads(serialized)
    return SamplerTable(**fields | {"steps": tuple(map(SamplerStep._make, fields["steps"]))})


def _reduce_sample(sample: SampleFinished) -> tuple[Any, ...]:
    """Pickling an array takes several times as long as pickling its buffer."""
    request_id, index, pixels, *other_fields = vars(sample).values()
    if pixels is None:
        return SampleFinished, (request_id, index, None, *other_fields)
    return _restore_sample, (request_id, index, bytearray(pixels.data), pixels.shape, *other_fields)


def _restore_sample(
    request_id: str, index: int, data: bytearray, shape: tuple[int, ...], *other_fields: Any
) -> SampleFinished:
    return SampleFinished(request_id, index, np.ndarray(shape, np.uint8, data), *other_fields)


copyreg.pickle(SampleFinished, _reduce_sample)


def encode_message(message: object) -> bytes:
    """Return the length header and the body."""
    return _add_header(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def _add_header(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body


def decode_message(body: bytes) -> Any:
    return pickle.loads(body)
