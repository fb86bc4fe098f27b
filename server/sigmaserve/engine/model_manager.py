"""The engine's models: it loads, warms up and unloads them, and allocates their batch groups."""

import time
from collections.abc import Callable
from functools import partial

from sigmaserve.engine.batch_group import BatchGroup
from sigmaserve.engine.cached_batch import CachedBatch, CachedPrefilledBatch
from sigmaserve.engine.controlled_batch import ControlledBatch
from sigmaserve.engine.encoder import BatchKey, EncodedInputs, encode_request
from sigmaserve.engine.input_batch import InputBatch, get_slot_bytes
from sigmaserve.engine.prefilled_batch import PrefillCache, PrefilledBatch
from sigmaserve.protocol import CONTROLNET_COST, MAX_OVERFLOW_SLOTS, BatchProfile, EngineRequest, ServedModel
from sigmaserve.runners.base import Runner, make_done_future
from sigmaserve_models.model import Model

# A GPU commits every slot's memory at allocation, so large images get fewer overflow slots.
_MAX_OVERFLOW_BYTES = 2**27
_MIN_OVERFLOW_SLOTS = 8


class ModelManager:
    def __init__(self, create_runner: Callable[[Model], Runner]) -> None:
        self._create_runner = create_runner
        self.loaded: dict[str, tuple[Model, Runner]] = {}
        self.served: dict[str, ServedModel] = {}
        self._prefills = PrefillCache()

    def load(self, model: Model, request: EngineRequest) -> dict[BatchKey, BatchGroup]:
        """Serve `model` as `request.model`, and return the group that is warmed up for `request`'s shape."""
        runner = self._create_runner(model)
        runner.device.start_graph_pool()
        start_time = time.monotonic()
        inputs = encode_request(request, model, runner.device)
        encode_seconds = time.monotonic() - start_time
        input_batch = _create_input_batch(model, runner, inputs, None, self._prefills, is_resizable=False)
        step_runner = runner.warm_up(input_batch)
        profile = step_runner.profile
        max_step_seconds = max(encode_seconds, profile.max_batch_size * profile.seconds_per_row)
        self.loaded[request.model] = model, runner
        self.served[request.model] = ServedModel(
            model.info, runner.name, runner.precision, profile, max_step_seconds=max_step_seconds
        )
        return {inputs.batch_key: BatchGroup(input_batch, make_done_future(step_runner), is_warmed_up=True)}

    def warm_up_shape(self, request: EngineRequest) -> dict[BatchKey, BatchGroup]:
        """Return a group that is warmed up for the shape of `request`, whose model is loaded."""
        model, runner = self.loaded[request.model]
        inputs = encode_request(request, model, runner.device)
        profile = self._estimate_profile(request, inputs)
        input_batch = _create_input_batch(model, runner, inputs, profile, self._prefills, is_resizable=False)
        step_runner = make_done_future(runner.warm_up_shape(input_batch, profile))
        return {inputs.batch_key: BatchGroup(input_batch, step_runner, is_warmed_up=True)}

    def unload(self, name: str) -> Model:
        del self.served[name]
        return self.loaded.pop(name)[0]

    def free_caches(self) -> None:
        loaded = list(self.loaded.values())  # This may run on a background thread.
        self._prefills.clear()
        for model, runner in loaded:
            model.clear_caches()
            if runner.controlnet_loader:
                runner.controlnet_loader.clear_cache()
        for device in {runner.device for _, runner in loaded}:
            device.free_cache()

    def create_group(self, request: EngineRequest, inputs: EncodedInputs) -> BatchGroup:
        """Start preparing a shape that was not warmed up."""
        (model, runner), profile = self.loaded[request.model], self._estimate_profile(request, inputs)
        input_batch = _create_input_batch(model, runner, inputs, profile, self._prefills, is_resizable=True)
        return BatchGroup(input_batch, runner.prepare(input_batch, profile), is_warmed_up=False)

    def _estimate_profile(self, request: EngineRequest, inputs: EncodedInputs) -> BatchProfile:
        """Assume that cost is linear in area."""
        served = self.served[request.model]
        native, area = served.profile, served.get_relative_area(request.image_inputs)
        area *= 1 + CONTROLNET_COST * inputs.batch_key.has_controls
        sizes = [max(2, int(size / area)) for size in (native.max_batch_size, native.low_latency_batch_size)]
        return BatchProfile(sizes[0], sizes[1], native.seconds_per_row * area)


def _create_input_batch(
    model: Model,
    runner: Runner,
    inputs: EncodedInputs,
    profile: BatchProfile | None,
    prefills: PrefillCache,
    *,
    is_resizable: bool,
) -> InputBatch:
    """Return an input batch with slots for the running batch, the next batch and the overflow."""
    shape, condition = inputs.batch_key.state_shape, inputs.embeddings[0].conditional
    batch_size = runner.get_batch_size_limit(shape)
    if profile:
        batch_size = min(batch_size, profile.max_batch_size)
    overflow_slots = max(_MAX_OVERFLOW_BYTES // get_slot_bytes(shape, condition), _MIN_OVERFLOW_SLOTS)
    slot_count = 2 * batch_size + min(overflow_slots, MAX_OVERFLOW_SLOTS)
    batch_class: Callable[..., InputBatch] = ControlledBatch if inputs.batch_key.has_controls else InputBatch
    if inputs.batch_key.prefill_bytes:
        batch_class = partial(CachedPrefilledBatch if inputs.batch_key.has_step_cache else PrefilledBatch, prefills)
    elif inputs.batch_key.has_step_cache:
        batch_class = CachedBatch
    return batch_class(model, runner.device, shape, condition, slot_count, is_resizable=is_resizable)
