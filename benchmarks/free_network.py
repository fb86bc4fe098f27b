"""Runs a `sigmaserve` command with a worker that stands in for the default model and computes nothing.

Usage: python -m benchmarks.free_network serve|generate [OPTIONS]. Everything outside the worker process is unchanged.
"""

import asyncio
import select
import socket
import sys
from functools import cache
from unittest import mock

import numpy as np

from sigmaserve import protocol
from sigmaserve.cli import app
from sigmaserve_models.info import ModelInfo, Pixels
from sigmaserve_models.sampling.preconditioning import Preconditioner
from testing.images import make_smooth_image

_DEFAULT_WEIGHTS_HASH = "1558dbe3fb093b0857d473e376b711eeda1b186c557be5e85b3a56300cd49f0f"  # Selects the shipped plans.
_GPU_PROFILE = protocol.BatchProfile(max_batch_size=256, low_latency_batch_size=32, seconds_per_row=15e-6)
_HEARTBEAT_SECONDS = 0.25


@cache
def make_images(side: int) -> list[Pixels]:
    """Return 64 smooth images with grain, which PNG compresses about as little as generated ones."""
    grain = np.random.default_rng(0).normal(0, 6, (side, side, 3))
    images = (np.asarray(make_smooth_image(side, side, seed)) + grain for seed in range(64))
    return [image.clip(0, 255).astype(np.uint8) for image in images]


def run_worker(file_descriptor: int) -> None:
    """Answer all pending messages with one output, as the engine loop does after a step."""
    connection = socket.socket(fileno=file_descriptor)
    preconditioner = Preconditioner.from_alphas_cumprod("epsilon", np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)))
    info = ModelInfo("unet2d", _DEFAULT_WEIGHTS_HASH, preconditioner, 32, 32, 8)
    output = protocol.EngineOutput()
    while True:
        if select.select([connection], [], [], 0 if output != protocol.EngineOutput() else _HEARTBEAT_SECONDS)[0]:
            if not (header := connection.recv(protocol.HEADER.size, socket.MSG_WAITALL)):
                return
            match protocol.decode_message(connection.recv(*protocol.HEADER.unpack(header), socket.MSG_WAITALL)):
                case protocol.WorkerConfig():
                    connection.sendall(protocol.encode_message(protocol.WorkerStarted(("cpu",))))
                case protocol.LoadModel():
                    model = protocol.ServedModel(info, "none", "fp32", _GPU_PROFILE)
                    output.command_results.append(protocol.CommandResult(model))
                case protocol.AddRequest(request, indices):
                    images = make_images(request.image_inputs.width)
                    # Pickle would send a repeated array only once.
                    samples = ((index, images[(request.seed + index) % len(images)].copy()) for index in indices)
                    output.events += [protocol.SampleFinished(request.id, *sample, 0.0) for sample in samples]
                    output.batch_sizes = [len(output.events)] * len(request.table.steps)
        else:
            connection.sendall(protocol.encode_message(output))
            output = protocol.EngineOutput()


def run_command() -> None:
    create_subprocess = asyncio.create_subprocess_exec

    def create_free_worker(executable: str, *arguments: str, **options: object) -> object:
        return create_subprocess(executable, "-m", __spec__.name, "worker", arguments[-1], **options)

    with mock.patch("asyncio.create_subprocess_exec", create_free_worker):
        app(prog_name="sigmaserve")


if __name__ == "__main__":
    run_worker(int(sys.argv[2])) if sys.argv[1] == "worker" else run_command()
