"""Data-parallel training under `torchrun`. Without it, the world size is 1."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

from sigmaserve_models.utils.errors import SetupError

T = TypeVar("T")


class DistributedContext(NamedTuple):
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process reads and writes checkpoints, so the nodes need no shared file system."""
        return self.rank == 0

    def barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()

    def all_gather(self, value: T) -> list[T]:
        """Return every process's `value`, by rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main process's `value`."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]


@contextlib.contextmanager
def init_distributed(devices: tuple[str, ...]) -> Iterator[DistributedContext]:
    """Select one of `devices` by LOCAL_RANK, and join the process group if `torchrun` started this process."""
    device = torch.device(devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)])
    if device.type == "cuda":
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > len(set(devices)):
            raise SetupError(f"Each process needs its own GPU; use --nproc-per-node {len(set(devices))}")
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()
