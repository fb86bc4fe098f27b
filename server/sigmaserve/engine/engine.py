"""The engine. Each step schedules a batch, executes it on the device, and updates the requests."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sigmaserve.engine.background import BackgroundExecutor
from sigmaserve.engine.decoder import Decoder
from sigmaserve.engine.encoder import EncodedInputs, encode_request
from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.memory import MemoryArbiter
from sigmaserve.engine.model_manager import ModelManager
from sigmaserve.engine.previews import Previewer
from sigmaserve.engine.request import SampleState, group_samples, to_request_failure
from sigmaserve.engine.scheduler import ScheduledBatch, Scheduler
from sigmaserve.engine.warm_up import convert_out_of_memory, make_warm_up_requests
from sigmaserve.engine.weight_cache import WeightCache
from sigmaserve.protocol import EngineOutput, EngineRequest, RequestFailed, SampleFinished, ServedModel
from sigmaserve.runners.base import Device, Runner, is_out_of_memory, make_failed_future
from sigmaserve.runners.controlnet import LoadedControlNet
from sigmaserve.runners.lora import LoadedLoras
from sigmaserve.runners.pause import pause_serving
from sigmaserve_models.loader.lora.header import LoraError
from sigmaserve_models.model import MemoryUsage, Model
from sigmaserve_models.modules.controlnet import ControlNetError
from sigmaserve_models.utils.errors import SetupError

# Short, because the caller may have a new request to add.
_BACKGROUND_WAIT_SECONDS = 0.005


class Engine:
    """Serves any number of models on one device. Call its methods from one thread at a time."""

    def __init__(self, create_runner: Callable[[Model], Runner]) -> None:
        self._models = ModelManager(create_runner)
        self._memory = memory = MemoryArbiter(self._free_caches)
        self._scheduler = Scheduler(self._models.create_group)
        self._encoder = BackgroundExecutor("encode", memory)
        self._loras = WeightCache[LoadedLoras]("lora", max_bytes=2**32, max_entries=64)
        self._controlnets = WeightCache[LoadedControlNet]("controlnet", max_bytes=2**33, max_entries=8)
        self._decoder = Decoder(memory)
        self._previewer = Previewer(memory)
        self._output = EngineOutput()
        self._device: Device | None = None  # Known once a model has been loaded.
        self.served_models = self._models.served

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._scheduler.requests or self._decoder.pending or self._output.events)

    def get_memory_bytes(self) -> int:
        return self._device.get_memory_bytes() if self._device else 0

    def get_memory_usages(self) -> tuple[MemoryUsage, ...]:
        return tuple(model.memory for model, _ in self._models.loaded.values())

    def pause_background(self) -> AbstractContextManager[None]:
        """Wait for the running encoder and decoder calls, and start no other until the block exits."""
        return self._memory.exclusive()

    def get_background_seconds(self) -> float:
        return max(self._encoder.get_running_seconds(), self._decoder.executor.get_running_seconds())

    def load_model(
        self, name: str, model: Model, warmup_sizes: Sequence[tuple[int, int]] = (), target: "Engine | None" = None
    ) -> ServedModel:
        """Warm up `model` at its native resolution and at `warmup_sizes`, and generate one image at each. This blocks.

        `target` is the engine that will take the model over, if any. It may be serving on another thread.
        """
        if name in self.served_models:
            raise ValueError(f"model={name!r} is already loaded.")
        native_request, *further_requests = requests = make_warm_up_requests(name, model.info, warmup_sizes)
        with torch.inference_mode(), convert_out_of_memory(native_request, "set a smaller default size"):
            groups = self._models.load(model, native_request)
        try:
            for request in further_requests:
                with torch.inference_mode(), convert_out_of_memory(request, "remove it from the warm-up sizes"):
                    groups |= self._models.warm_up_shape(request)
            self._scheduler.groups |= groups
            for request, group in zip(requests, groups.values(), strict=True):
                with convert_out_of_memory(request, "set a smaller size"):
                    (target or self)._decoder.autotune(group.input_batch)
                self._run_warm_up_request(request)
        except Exception:
            self.abort_request(native_request.id)
            self.unload_model(name)
            raise
        self._device = self._models.loaded[name][1].device
        self._device.free_cache()  # The next model's loader checks the free memory.
        return self.served_models[name]

    def drop_graphs(self) -> None:
        """Free the graphs that were captured while serving. Any thread may call this."""
        for group in list(self._scheduler.groups.values()):
            group.input_batch.graphs.clear()

    def take_model(self, source: "Engine", name: str) -> None:
        """Take over the only model of `source`, an engine on the same device that has warmed it up."""
        self._models.loaded[name], self.served_models[name] = source._models.loaded[name], source.served_models[name]
        self._scheduler.groups |= source._scheduler.groups
        self._device = source._device

    def remove_model(self, name: str) -> Model:
        """Stop serving a model, which must have no unfinished request, and return it."""
        if count := sum(scheduled.request.model == name for scheduled in self._scheduler.requests.values()):
            raise ValueError(f"model={name!r} has {count} unfinished requests, and must have none to be unloaded.")
        for key in [key for key in self._scheduler.groups if key.model == name]:
            self._scheduler.groups.pop(key).step_runner.cancel()
        self._loras.remove_model(name)
        self._controlnets.remove_model(name)
        return self._models.unload(name)

    def unload_model(self, name: str) -> None:
        """Free a model's weights, buffers and graphs."""
        self.remove_model(name)
        gc.collect()  # A model has reference cycles.

    def add_request(self, request: EngineRequest, indices: Iterable[int] | None = None) -> None:
        """Queue the images at `indices`, by default all. More images of the same request may be added later."""
        start = partial(self._read_loras, request, self._models.loaded[request.model][1])
        self._scheduler.add_request(request, range(request.n) if indices is None else indices, start)

    def abort_request(self, request_id: str) -> None:
        self._scheduler.remove_request(request_id)
        self._decoder.abort_request(request_id)

    def step(self) -> EngineOutput:
        """Advance one batch by one network evaluation, and return the results that have reached the host."""
        self._step()
        output, self._output = self._output, EngineOutput()
        return output

    def _free_caches(self) -> None:
        self.drop_graphs()
        self._models.free_caches()

    def _read_loras(self, request: EngineRequest, runner: Runner) -> Future[EncodedInputs]:
        """Start the first of three stages: reading the LoRAs, reading the ControlNets, and encoding."""
        if not (references := request.conditionings[0].loras):
            return self._read_controlnets(request, runner, [])
        if not (loader := runner.lora_loader):
            cause = f"cannot apply: model={request.model!r} takes no LoRAs"
            return make_failed_future(LoraError(repr(references[0].name), cause))
        entry = tuple((lora.sha256, lora.scale) for lora in references), partial(loader.load, references)
        return self._loras.add_request(request, [entry], partial(self._read_controlnets, request, runner))

    def _read_controlnets(
        self, request: EngineRequest, runner: Runner, loras: list[LoadedLoras]
    ) -> Future[EncodedInputs]:
        def encode(controlnets: list[LoadedControlNet]) -> Future[EncodedInputs]:
            model = self._models.loaded[request.model][0]
            function = partial(encode_request, request, model, runner.device, next(iter(loras), None), controlnets)
            return self._encoder.submit(
                function, runner.device, request.tenant, inline=not model.has_auxiliary_networks
            )

        if not (controls := request.image_inputs.controls):
            return encode([])
        if not (loader := runner.controlnet_loader):
            cause = f"cannot apply: model={request.model!r} takes no ControlNets"
            return make_failed_future(ControlNetError(controls[0].name, cause))
        # A single file's name is part of its config.
        entries = [((control.sha256, control.name), partial(loader.load, control)) for control in controls]
        return self._controlnets.add_request(request, entries, encode)

    @torch.inference_mode()
    def _step(self) -> None:
        if not self._memory.is_retrying:
            self._loras.update(self._scheduler.requests)
            self._controlnets.update(self._scheduler.requests)
        # Steps pause while a background call retries. This method still returns, so that heartbeats continue.
        batch, start_time = None if self._memory.is_retrying else self._scheduler.schedule(), time.monotonic()
        for scheduled, error in list(self._scheduler.failures.items()):
            self._emit(to_request_failure(error, scheduled.request))
        if batch is None:
            self._wait_for_background()
        elif self._execute(batch):
            self._postprocess(batch, self._scheduler.update(batch, start_time))
        for event in self._decoder.collect():
            self._emit(event)
        self._output.progress += self._previewer.collect()
        for group in self._scheduler.groups.values():
            if not group.requests:
                group.input_batch.release_slots()

    def _execute(self, batch: ScheduledBatch) -> bool:
        """Queue the step on the device. If memory runs out, halve the batch size or fail a request: return False."""
        group, samples = batch
        group.input_batch.device.set_current()
        new_samples = [sample for sample in samples if not sample.is_initialized]
        suspects = new_samples
        try:
            if new_samples:
                self._memory.run(partial(group.input_batch.add_samples, new_samples))
            for sample in new_samples:
                sample.is_initialized = True
            group.input_batch.record_trajectories(new_samples)
            suspects = samples
            self._memory.run(partial(group.run_step, samples))
        except Exception as error:
            if len(suspects) > 1 and is_out_of_memory(error):
                group.batch_size_limit = sum(sample.row_count for sample in samples) // 2
            else:
                self._emit(to_request_failure(error, suspects[0].request))
            return False
        return True

    def _postprocess(self, batch: ScheduledBatch, finished: list[SampleState]) -> None:
        """Start the previews and the decoding, before the next step reuses the freed slots."""
        input_batch = batch.group.input_batch
        self._output.batch_sizes.append(len(batch.samples))
        self._previewer.submit(batch.samples, input_batch)
        input_batch.record_trajectories(batch.samples)
        # Hashing a filter's weights would take longer than the rest of an image's bookkeeping.
        groups = group_samples(
            finished, lambda each: (id(each.table.output_filter), each.output_type, each.noise_scale)
        )
        for samples in groups.values():
            self._start_decoding(samples, input_batch)
        input_batch.device.throttle()

    def _start_decoding(self, samples: Sequence[SampleState], input_batch: InputBatch) -> None:
        """Copy the final states out of their slots, one at a time if they do not fit at once, and decode them."""
        request = samples[0].request
        try:
            self._memory.run(partial(input_batch.correct_states, samples))
            states = self._memory.run(partial(input_batch.get_final_states, samples, request.table.output_filter))
        except Exception as error:
            if len(samples) == 1 or not is_out_of_memory(error):
                self._emit(to_request_failure(error, request))
                return
        else:
            self._decoder.submit(samples, states, input_batch, len(samples))
            return
        for sample in samples:
            self._start_decoding([sample], input_batch)

    def _wait_for_background(self) -> None:
        if self._decoder.wait_for_download():
            return
        futures: list[Future[Any]] = [
            *(future for group in self._scheduler.groups.values() for future in group.get_futures()),
            *self._loras.get_futures(),
            *self._controlnets.get_futures(),
            *(future for scheduled in self._scheduler.unassigned.values() for future in scheduled.get_futures()),
            *(call.future for call in self._decoder.pending),
        ]
        wait([future for future in futures if not future.done()], _BACKGROUND_WAIT_SECONDS, FIRST_COMPLETED)

    def _emit(self, event: SampleFinished | RequestFailed) -> None:
        if isinstance(event, RequestFailed):
            self.abort_request(event.request_id)
        self._output.events.append(event)

    @pause_serving()  # Its encoder and decoder calls need the memory that all models share.
    def _run_warm_up_request(self, request: EngineRequest) -> None:
        """Step until `request` ends. The results of other requests stay in the output for the next `step`."""
        start_time, output = time.monotonic(), self._output
        self.add_request(request)
        while not (event := next((each for each in output.events if each.request_id == request.id), None)):
            self._step()
        output.events.remove(event)
        if isinstance(event, RequestFailed):
            raise SetupError(f"{request.model} failed its warm-up image. {event.message}")
        output.batch_sizes.remove(1)
        served = self.served_models[request.model]
        max_step_seconds = max(served.max_step_seconds, time.monotonic() - start_time)
        self.served_models[request.model] = replace(served, max_step_seconds=max_step_seconds)
