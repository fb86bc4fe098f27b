"""Low-resolution previews of the denoised samples, for streaming requests. Nothing here waits for the device."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.nn.functional import avg_pool2d

from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.memory import MemoryArbiter
from sigmaserve.engine.request import SampleState
from sigmaserve.protocol import SampleProgress
from sigmaserve.runners.base import Download, is_out_of_memory
from sigmaserve_models.model import tensor_to_pixels

_MAX_SIDE = 128
# A sample gets a preview after each of this many equal fractions of its steps, and after each interval.
_FRACTION_COUNT = 4
_INTERVAL_SECONDS = 0.2


class Previewer:
    def __init__(self, memory: MemoryArbiter) -> None:
        self._memory = memory
        # The request id, image index and step index of each preview, with the download of their pixels.
        self._pending: deque[tuple[list[tuple[str, int, int]], Download | None]] = deque()

    def submit(self, samples: Sequence[SampleState], input_batch: InputBatch) -> None:
        """Start the previews that are due after the step that advanced `samples`."""
        now = time.monotonic()
        due = [sample for sample in samples if sample.request.previews and _is_due(sample, now)]
        if not due:
            return
        download = None
        if decode := due[0].inputs.preview_decoder:
            try:
                download = self._memory.run(partial(_render_previews, due, input_batch, decode))
            except Exception as error:
                if not is_out_of_memory(error):  # Otherwise the progress is reported with no preview.
                    raise
        for sample in due:
            sample.preview_time = now
        self._pending.append(([(sample.request.id, sample.index, sample.step_index) for sample in due], download))

    def collect(self) -> list[SampleProgress]:
        """Return the previews that have reached the host, in order."""
        progress: list[SampleProgress] = []
        while self._pending:
            headers, download = self._pending[0]
            if download and not download.is_done():
                break
            self._pending.popleft()
            previews = list(download.tensor.numpy().copy()) if download else [None] * len(headers)
            progress += (SampleProgress(*header, preview) for header, preview in zip(headers, previews, strict=True))
        return progress


def _render_previews(samples: Sequence[SampleState], batch: InputBatch, decode: Callable[[Tensor], Tensor]) -> Download:
    images = decode(batch.get_denoised(samples))
    downsampled = avg_pool2d(images, math.ceil(max(images.shape[2:]) / _MAX_SIDE), ceil_mode=True)
    return batch.device.download(tensor_to_pixels(downsampled))


def _is_due(sample: SampleState, now: float) -> bool:
    step_index, step_count = sample.step_index, len(sample.request.table.steps)
    ends_fraction = step_index * _FRACTION_COUNT // step_count > (step_index - 1) * _FRACTION_COUNT // step_count
    return not sample.is_finished and (ends_fraction or now - sample.preview_time >= _INTERVAL_SECONDS)
