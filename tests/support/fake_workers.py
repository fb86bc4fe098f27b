"""Stand-ins for worker processes. A model's file holds its weights hash, or the fault that loading it causes."""

import asyncio
import math
from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np

from sigmaserve import protocol
from sigmaserve.executor.worker_state import WorkerLostError
from sigmaserve.protocol import BatchProfile, CommandResult, EngineOutput, SampleFinished, ServedModel
from tests.support.mixture import MixtureModel

_MODEL = ServedModel(MixtureModel(labels=()).info, "torch", "fp32", BatchProfile(2, 2, 0.001))


class FakeWorkers:
    def __init__(self, directory):
        self.directory = directory
        self.devices = ("cpu",)
        self.capacity = 2  # In models.
        self.blocked_steps, self.blocked_loads = set(), set()  # Model names.
        self.processes = []  # The living ones, oldest first.
        self.loads = []  # The name of each load that was sent.
        self.specs = {}
        self.spawn_count = self.failure_count = 0

    def get_path(self, name):
        return self.directory / f"{name}.safetensors"

    def get_loaded(self):
        """Return the concatenated model names of each process."""
        return ["".join(sorted(process.models)) for process in self.processes]

    async def spawn(self, config):
        self.spawn_count += 1
        self.processes.append(_FakeProcess(self))
        return self.processes[-1]


class _FakeProcess:
    def __init__(self, workers):
        self.models = {}  # Weights hashes by name.
        self._workers = workers
        self._images = []  # (request, index)
        self._commands = deque()
        self._has_started = False

    def crash(self):
        if self in self._workers.processes:
            self._workers.processes.remove(self)

    async def kill(self):
        self.crash()

    def send(self, message):
        match message:
            case protocol.AddRequest(request, indices):
                assert request.model in self.models
                self._images += [(request, index) for index in indices]
            case protocol.AbortRequest(request_id):
                self._images = [image for image in self._images if image[0].id != request_id]
            case _:
                self._commands.append(message)
        if isinstance(message, protocol.LoadModel):
            self._workers.loads.append(message.name)
            self._workers.specs[message.name] = message.spec

    async def receive(self, timeout_seconds):
        await asyncio.sleep(0.001)
        if not self._has_started:
            self._has_started = True
            return protocol.WorkerStarted(self._workers.devices)
        output = EngineOutput()
        if self._commands and (result := self._run_command(self._commands[0], output)):
            self._commands.popleft()
            output.command_results.append(result)
        if self not in self._workers.processes:
            raise WorkerLostError("exited with code 1")
        for request, index in self._images[:]:
            if request.model not in self._workers.blocked_steps:
                self._images.remove((request, index))
                pixels = np.full((8, 8, 3), ord(self.models[request.model][0]), np.uint8)
                output.events.append(SampleFinished(request.id, index, pixels, 0.0))
        return output

    def _run_command(self, command, output):
        if isinstance(command, protocol.UnloadModel):
            assert all(request.model != command.name for request, _ in self._images)
            del self.models[command.name]
            return CommandResult()
        contents = Path(command.spec.source).read_text()
        if contents == "corrupt":
            self._workers.failure_count += 1
            return CommandResult(error=f"Cannot load {command.spec.source}: see /var/cache/hub/config.json")
        if isinstance(command, protocol.CheckModelFit):
            return CommandResult(len(self.models) < self._workers.capacity)
        assert command.name not in self.models
        if contents == "crash":
            self.crash()
        elif contents == "hang":
            output.command_seconds = math.inf
        elif command.name not in self._workers.blocked_loads:
            assert len(self.models) < self._workers.capacity
            self.models[command.name] = contents
            return CommandResult(replace(_MODEL, info=replace(_MODEL.info, weights_hash=contents)))
        return None
