"""A fault-injection model, and the launcher of a server for it. A request's class label selects the fault.

Flag files in the model's directory control loading:

- `block_loading`: loading creates `loading_blocked`, and waits until `block_loading` is removed.
- `fail_loading`: loading raises OSError.
- `crash_loading`: loading aborts the process.
- `different_weights`: the model reports another weights hash.
- `hang_in_decoder`: the first decoder call above the native width hangs.
- `no_classes`: the model has no classes, so no request has a fault.
- `large`: the native resolution is 512×512.
- `seconds_per_row`: contains the duration of a forward pass for each row.
"""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch

from testing.server import Server
from tests.support.mixture import MixtureModel, MixtureNetwork

FAULTS = ("none", "crash", "hang", "nan", "out_of_memory", "sticky_once", "slow")


class FaultyNetwork(MixtureNetwork):
    def __init__(self, preconditioner, directory):
        super().__init__(preconditioner)
        self.denoiser = torch.nn.Identity()  # Where a server with --lora-dir looks for layers.
        self.directory = directory
        self.has_sticky_error = False
        delay_file = directory / "seconds_per_row"
        self.seconds_per_row = float(delay_file.read_text()) if delay_file.exists() else 0.002

    def forward(self, x, c_noise, class_labels):
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            raise NotImplementedError("fault injection requires eager execution")
        faults = {FAULTS[index] for index in class_labels.tolist()}
        time.sleep(len(x) * (0.05 if "slow" in faults else self.seconds_per_row))
        if "crash" in faults:
            os.kill(os.getpid(), signal.SIGABRT)
        if "hang" in faults and self.create_marker("hung"):
            time.sleep(3600)
        if "out_of_memory" in faults:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if "sticky_once" in faults and self.create_marker("sticky_error"):
            self.has_sticky_error = True
        if self.has_sticky_error:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        return self.exact(x, c_noise) * (torch.nan if "nan" in faults else 1)

    def create_marker(self, name):
        """Return False if the marker file already exists, so that a fault occurs once across worker restarts."""
        marker = self.directory / name
        is_new = not marker.exists()
        marker.touch()
        return is_new


def load_model(source):
    directory = Path(source)
    while (directory / "block_loading").exists():
        (directory / "loading_blocked").touch()
        time.sleep(0.02)
    if (directory / "fail_loading").exists():
        raise OSError("the volume is not mounted")
    if (directory / "crash_loading").exists():
        os.abort()
    model = MixtureModel(labels=() if (directory / "no_classes").exists() else FAULTS)
    model.network = network = FaultyNetwork(model.info.preconditioner, directory)
    if (directory / "hang_in_decoder").exists():
        model.has_auxiliary_networks = True
        model.decode = lambda x: time.sleep(3600) if x.shape[-1] > 8 and network.create_marker("hung") else x
    if (directory / "different_weights").exists():
        model.info = replace(model.info, weights_hash="1" * 64)
    if (directory / "large").exists():
        model.info = replace(model.info, width=512, height=512)
    return model


def start_faulty_server(directory, *arguments, env=None, **options):
    """Serve the fault-injection model as `faulty`. The variable makes `sitecustomize` replace the loader."""
    arguments = (f"faulty={directory}", "--device", "cpu", "--precision", "fp32", *arguments)
    return Server(*arguments, env={"TEST_FAULTY_MODEL": "1"} | (env or {}), **options)
