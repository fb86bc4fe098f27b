"""The LRU cache of adapters in a `LoraPool`. Uploads are queued on the steps' stream, so none synchronizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sigmaserve.runners.base import Device
from sigmaserve.runners.lora import Adapter, get_packed_rank
from sigmaserve_models.modules.batched_lora import ALIGNMENT, NO_ADAPTER_SLOT, LoraPool
from sigmaserve_models.modules.lora import balance_factors
from sigmaserve_models.modules.lora_delta import LayerDelta
from sigmaserve_models.sampling.step import Network

_MAX_RANK = 256  # The kernel makes one pass over the activations for every 64.


@dataclass(eq=False)
class PooledAdapter(Adapter):
    factors: Tensor  # [elements]
    entries: Tensor  # [layers, 2]: the rank, and the offset in `factors`.


class _Allocation(NamedTuple):
    start: int
    end: int
    slot: int


class DeviceLoraCache:
    """A step needs only its own adapters on the device. So none is pinned, and no request waits for another to end."""

    def __init__(self, pool: LoraPool, device: Device) -> None:
        self.pool = pool
        self._device = device
        self._step_slots = torch.zeros_like(pool.row_slots)
        # Least recently used first. A key is the `id` of an adapter's `entries`, which the value keeps alive: the
        # adapter itself must be freed when the host cache evicts it.
        self._allocations: dict[int, tuple[_Allocation, Tensor]] = {}

    def pack(self, deltas: dict[str, LayerDelta]) -> PooledAdapter | None:
        """Return None if the kernel cannot apply `deltas`, or if they exceed the pool. This may run on any thread."""
        pool, offsets, element_count = self.pool, {}, 0
        for name, delta in deltas.items():
            rank, rows, columns = get_packed_rank(delta), delta.weight_shape[0], math.prod(delta.weight_shape[1:])
            if name not in pool.layers or not 0 < rank <= _MAX_RANK:
                return None
            offsets[name] = int(rank), element_count
            element_count += math.ceil(rank * (rows + columns) / ALIGNMENT) * ALIGNMENT
        if element_count > len(pool.factors):
            return None

        factors = torch.empty(element_count, dtype=pool.factors.dtype, pin_memory=pool.factors.is_cuda)
        for name, (_, offset) in offsets.items():
            down, up = balance_factors(*deltas[name].to_factors() or ())
            for factor in (down.movedim(1, -1), up.T):
                factors[offset : offset + factor.numel()].view(factor.shape).copy_(factor)
                offset += factor.numel()
        entries = torch.tensor([offsets.get(name, (0, 0)) for name in pool.layers], dtype=torch.int32)
        return PooledAdapter(factors.nbytes, True, element_count / len(pool.factors), factors, entries)

    def assign_rows(self, adapters: Sequence[PooledAdapter | None]) -> None:
        """Set the adapter of each row of the next step, and upload those that are missing. Further rows have none."""
        required = {id(adapter.entries): adapter for adapter in adapters if adapter}
        for key in required.keys() & self._allocations.keys():
            self._allocations[key] = self._allocations.pop(key)
        if not all(self._upload(adapter, required) for adapter in required.values()):
            self._allocations.clear()  # The step's adapters fit, so only their positions were in the way.
            for adapter in required.values():
                self._upload(adapter, required)
        slots = torch.full(self._step_slots.shape, NO_ADAPTER_SLOT, dtype=torch.int32)
        slots.numpy()[: len(adapters)] = [
            self._allocations[id(adapter.entries)][0].slot if adapter else NO_ADAPTER_SLOT for adapter in adapters
        ]
        self._step_slots.copy_(self._device.upload(slots))

    def wrap_network(self, network: Network, wrap: Callable[[Network], Network] = lambda network: network) -> Network:
        """Return `network` with the adapters of `assign_rows`. `wrap` may split the batch into several calls."""

        def run_rows(x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
            with self.pool.activate(condition.pop("lora_slots")):
                return network(x, c_noise, **condition)

        run_batch = wrap(run_rows)
        return lambda x, c_noise, **condition: run_batch(x, c_noise, **condition, lora_slots=self._step_slots[: len(x)])

    def _upload(self, adapter: PooledAdapter, required_keys: Iterable[int]) -> bool:
        """Return False if there is no room even after evicting every adapter that is not required."""
        if id(adapter.entries) in self._allocations:
            return True
        while not (allocation := self._find_allocation(len(adapter.factors))):
            oldest_key = next(iter(self._allocations))
            if oldest_key in required_keys:
                return False
            del self._allocations[oldest_key]
        self.pool.factors[allocation.start : allocation.end].copy_(adapter.factors, non_blocking=True)
        entries = adapter.entries + torch.tensor([0, allocation.start], dtype=torch.int32)
        self.pool.table[:, allocation.slot].copy_(self._device.upload(entries))
        self._allocations[id(adapter.entries)] = allocation, adapter.entries
        return True

    def _find_allocation(self, element_count: int) -> _Allocation | None:
        """Return the first free range that is large enough, and a free slot."""
        allocations = sorted(allocation for allocation, _ in self._allocations.values())
        free_slots = set(range(self.pool.table.shape[1])) - {NO_ADAPTER_SLOT, *(each.slot for each in allocations)}
        starts, ends = [0, *(each.end for each in allocations)], [*(each.start for each in allocations), None]
        for start, end in zip(starts, ends, strict=True):
            if free_slots and start + element_count <= (len(self.pool.factors) if end is None else end):
                return _Allocation(start, start + element_count, min(free_slots))
        return None
