"""The worker's host time for a step of 256 rows of the default model's size, with a device that costs nothing.

Usage: python -m benchmarks.worker [--baseline DIR]. DIR is another checkout, and the two are measured in turn.

Everything from a request's message to its images' message is counted. A step replays no graph, and device tensors are
cropped to one pixel, so that an operation on them costs about as much as its launch on a GPU.
"""

import argparse
import gc
import itertools
import json
import os
import queue
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.report import print_table
from sigmaserve import protocol
from sigmaserve.engine import input_batch
from sigmaserve.runners.base import Device, Download, StepRunner
from sigmaserve.worker import EngineLoop
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.sampling.plan import Plan
from testing.engines import FixedProfileRunner, create_engine_with_runner, make_request

_BATCH_SIZE, _SIDE = 256, 32
_PLAN_DIRECTORY = Path("models/sigmaserve_models/sampling/plans")
_WARM_UP_STEP_COUNT = 20
_WORKLOADS = {  # The images in each request, and whether it has a plan.
    "5-step plan, n = 1": (1, True),
    "5-step plan, n = 64": (64, True),
    "DDIM-5, n = 1": (1, False),
    "DDIM-5, n = 64": (64, False),
}


class _FreeDevice(Device):
    _staging = None

    def allocate_staging(self, shape):
        self._staging = torch.empty(shape)
        return self._staging

    def upload(self, tensor):
        pinned = tensor if tensor is self._staging else tensor.clone()
        return pinned[..., :1, :1] if pinned.shape[-2:] == (_SIDE, _SIDE) else pinned

    def download(self, tensor):
        is_image = tensor.ndim == 4
        return Download(torch.empty(len(tensor), _SIDE, _SIDE, 3, dtype=tensor.dtype) if is_image else tensor)


class _FreeStepRunner(StepRunner):
    def run(self, step_inputs):
        step_inputs.clone()  # Into pinned memory.


class _FreeRunner(FixedProfileRunner):
    def warm_up(self, batch):
        self.device = batch.device = _FreeDevice()
        return _FreeStepRunner(batch, None, self.profile)


class _Identity(torch.nn.Module):
    def forward(self, x, c_noise):
        return x


def create_free_engine():
    model = OwnNetwork(_Identity(), prediction="epsilon", size=_SIDE, betas=np.linspace(1e-4, 0.02, 1000)).to_model()
    initialize = input_batch.InputBatch.__init__

    def initialize_cropped(self, model, device, shape, *arguments, **options):
        initialize(self, model, device, (shape[0], 1, 1), *arguments, **options)

    with mock.patch.object(input_batch.InputBatch, "__init__", initialize_cropped):
        return create_engine_with_runner(model, partial(_FreeRunner, max_batch_size=_BATCH_SIZE))


def load_plan_table():
    return Plan.load(min(_PLAN_DIRECTORY.glob("*-5-*.json"))).table


def measure_step_seconds(n, has_plan, step_count):
    """Return the CPU time for each 256 rows. Like the dispatcher, this keeps two full batches on the worker."""
    engine, inbox = create_free_engine(), queue.SimpleQueue()
    request = make_request(engine, n=n, sampler="ddim", steps=5)
    request = replace(request, table=load_plan_table()) if has_plan else request
    request_count = (_BATCH_SIZE * (_WARM_UP_STEP_COUNT + step_count) // 5 + 4 * _BATCH_SIZE) // n
    requests = (replace(request, id=str(index), seed=index * n) for index in range(request_count))
    encoder = protocol.InputEncoder() if hasattr(protocol, "InputEncoder") else protocol  # A baseline may have none.
    bodies = iter([encoder.encode_message(protocol.AddRequest(each, list(range(n)))) for each in requests])
    pending_count, row_counts, times = 0, [], []

    def exchange_messages(output):
        nonlocal pending_count
        protocol.encode_message(output)
        pending_count -= len(output.events)
        row_counts.append(sum(output.batch_sizes))
        times.append(time.process_time())
        if sum(row_counts) >= _BATCH_SIZE * (_WARM_UP_STEP_COUNT + step_count):
            return inbox.put(None)
        while pending_count + n <= 2 * _BATCH_SIZE:
            inbox.put(protocol.decode_message(next(bodies)[protocol.HEADER.size :]))
            pending_count += n
        return None

    gc.freeze()  # As the worker does.
    exchange_messages(protocol.EngineOutput())
    EngineLoop(engine, inbox, exchange_messages).run()
    totals = list(itertools.accumulate(row_counts))
    first = next(index for index, total in enumerate(totals) if total >= _BATCH_SIZE * _WARM_UP_STEP_COUNT)
    return (times[-1] - times[first]) / (totals[-1] - totals[first]) * _BATCH_SIZE


def measure_checkout(directory, step_count):
    """Return the seconds of each workload, from a new process that imports the server and models in `directory`."""
    paths = os.pathsep.join(str(directory.resolve() / package) for package in ("server", "models"))
    command = [sys.executable, "-m", __spec__.name, "--steps", str(step_count), "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--json", action="store_true", help="Measure once, in this process.")
    arguments = parser.parse_args()
    if arguments.json:
        torch.set_num_threads(1)
        return print(json.dumps([measure_step_seconds(*each, arguments.steps) for each in _WORKLOADS.values()]))
    directories = [Path(), *filter(None, [arguments.baseline])]
    rounds = [[measure_checkout(each, arguments.steps) for each in directories] for _ in range(arguments.rounds)]
    current, *baseline = 1e3 * np.median(rounds, axis=0)
    columns = {"ms a step": current} | ({"Baseline": baseline[0], "Ratio": current / baseline[0]} if baseline else {})
    cells = ([f"{value:.2f}" for value in column] for column in columns.values())
    return print_table(["Requests", *columns], zip(_WORKLOADS, *cells, strict=True))


if __name__ == "__main__":
    main()
