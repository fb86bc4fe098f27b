"""Inference with compiled OpenVINO models."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import openvino as ov
import torch
from torch import Tensor

from sigmaserve.runners.openvino.conversion import cast_input
from sigmaserve_models.model import NetworkInputs

_STEADY_USE_SECONDS = 0.5  # A shape that runs for less would lose more to another compilation than it gains.


class CompiledNetwork:
    """One compiled model. A batch is split evenly among its streams, which run concurrently."""

    def __init__(self, model: ov.CompiledModel, input_names: Sequence[str], stream_count: int) -> None:
        self._model, self._input_names = model, input_names
        self._requests = [model.create_infer_request() for _ in range(stream_count)]

    def __call__(self, inputs: NetworkInputs) -> Tensor:
        shards = (cast_input(inputs[name]).chunk(len(self._requests)) for name in self._input_names)
        for request, *shard in zip(self._requests, *shards, strict=True):
            request.start_async([tensor.numpy() for tensor in shard])
        for request in self._requests:
            request.wait()
        return torch.cat([torch.from_numpy(request.get_output_tensor().data) for request in self._requests])

    def release_activations(self) -> None:
        """Free the buffers of intermediate values. The next call allocates them again."""
        self._model.release_memory()


CompileFunction = Callable[[NetworkInputs], Future[CompiledNetwork]]


class BucketedNetwork:
    """Runs any batch size as a sum of compiled sizes, with no padding: 7 rows run as 4 + 2 + 1."""

    def __init__(self, single_row: CompiledNetwork) -> None:
        self._buckets = {1: single_row}
        self._deferred_seconds: dict[int, float] = {}  # By batch size: the duration of the calls that would use it.
        self._compile_async: CompileFunction
        self._compiling: tuple[Future[CompiledNetwork], NetworkInputs] | None = None

    def __call__(self, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        inputs, start_time = {"x": x, "c_noise": c_noise, **condition}, time.monotonic()
        output = self._run_buckets(inputs)
        self._update_deferred_buckets(inputs, time.monotonic() - start_time)
        return output

    def add_bucket(self, compiled: CompiledNetwork, inputs: NetworkInputs) -> bool:
        """Add `compiled` if it is bitwise equal to the smaller buckets on `inputs`, and return whether it was added.

        This check makes an image independent of the batch that it is computed in.
        """
        is_equal = torch.equal(self._run_buckets(inputs), compiled(inputs))
        if is_equal:
            self._buckets[len(inputs["x"])] = compiled
        return is_equal

    def defer_buckets(self, batch_sizes: Iterable[int], compile_async: CompileFunction) -> None:
        """Compile each of these buckets in the background, once the calls that would use it have taken a while."""
        self._deferred_seconds, self._compile_async = dict.fromkeys(batch_sizes, 0.0), compile_async

    def _run_buckets(self, inputs: NetworkInputs) -> Tensor:
        outputs, start, row_count = [], 0, len(inputs["x"])
        while start < row_count:
            size = max(size for size in self._buckets if start + size <= row_count)
            outputs.append(self._buckets[size]({name: tensor[start : start + size] for name, tensor in inputs.items()}))
            start += size
        return torch.cat(outputs)

    def _update_deferred_buckets(self, inputs: NetworkInputs, seconds: float) -> None:
        if self._compiling:
            future, example_inputs = self._compiling
            if future.done():
                self._compiling = None
                if not future.exception():
                    self.add_bucket(future.result(), example_inputs)
            return
        batch_size = max(size for size in (*self._buckets, *self._deferred_seconds) if size <= len(inputs["x"]))
        if batch_size in self._deferred_seconds:
            self._deferred_seconds[batch_size] += seconds
            if self._deferred_seconds[batch_size] >= _STEADY_USE_SECONDS:
                del self._deferred_seconds[batch_size]
                example_inputs = {name: tensor[:batch_size].clone() for name, tensor in inputs.items()}
                self._compiling = self._compile_async(example_inputs), example_inputs
