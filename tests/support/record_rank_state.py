"""Runs `sigmaserve` under torchrun. Each rank saves the weights and the batch of its last gradient computation."""

import os

import torch
from safetensors.torch import save_file

from sigmaserve.cli import app
from sigmaserve_models.training.trainer import Trainer

compute_gradients = Trainer.compute_gradients


def record_and_compute_gradients(trainer, x0, sigmas, condition):
    if trainer.step == int(os.environ.get("TEST_EXIT_AT_STEP", -1)):
        os._exit(1)
    tensors = trainer.network.state_dict() | {"batch": torch.cat([x0.flatten(), torch.tensor(sigmas)])}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, f"rank-{os.environ['RANK']}.safetensors")
    return compute_gradients(trainer, x0, sigmas, condition)


Trainer.compute_gradients = record_and_compute_gradients
app()
