"""A simulated CUDA device, which runs the GPU code path on a machine with no GPU.

    with SimulatedCudaDevice() as device:
        model = load_model(source, Placement(str(device.torch)))
        runner = TorchRunner(model, device, "fp32", deterministic=False)

Its tensors report the device `meta:0` and hold real values on the CPU. It enforces CUDA's rules:

- An operation that mixes host and device tensors raises `DeviceMismatchError`.
- A host synchronization with the steps' stream is recorded in `synchronizations`. During a graph capture it raises
  `CaptureError`, as does any transfer except from `allocate_pinned` memory. A replay repeats the captured operations
  without running Python.
- An upload on a side stream destroys its target at once, and completes only when it is awaited.
- A download is not valid until it has been awaited or polled to completion.
- An allocation beyond `capacity_bytes` raises `torch.OutOfMemoryError`. Live tensors and graph memory pools count. A
  pool is as large as its largest capture, until its last graph is freed. There is no fragmentation and no workspace.

Timing is not modeled, and autocast covers only linear layers and 2D convolutions. `torch.compile` is
disabled, and torch code replaces the Triton kernels.
"""

import contextlib
import importlib.util
import math
import threading
import weakref
from unittest import mock

import torch
from torch import Tensor

from sigmaserve.runners.base import Device, Download
from testing import simulated_kernels
from testing.simulated_modes import DispatchMode, FunctionMode
from testing.simulated_tensor import (
    DEVICE,
    CapturedGraph,
    DeviceMismatchError,
    SimulatedTensor,
    iterate_tensors,
    map_leaves,
    unwrap_tensor,
)

aten = torch.ops.aten

_INDEX_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These accept a zero-dimensional host tensor as a scalar, as all pointwise operations do.
_SCALAR_OPS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_, aten.floor_divide, *_INDEX_OPS}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CaptureError(RuntimeError):
    """An operation would fail or be replayed incorrectly in a CUDA graph."""


class SimulatedCudaDevice(Device):
    """A context manager that enables the simulation in the current thread and in threads started inside it."""

    supports_fusion = True
    supports_graphs = True

    def __init__(self, capacity_bytes=math.inf):
        super().__init__(str(DEVICE))
        self.capacity_bytes = capacity_bytes
        self.live_bytes = 0
        self.peak_bytes = 0
        self.synchronizations = []  # (thread name, cause), for each implicit one.
        self.replay_count = 0
        self.pending_copy_count = 0
        self._pools = weakref.WeakValueDictionary()
        self._storage_ids = set()
        self._lock = threading.RLock()  # Reentrant, because a finalizer can run during an allocation.
        self._thread_state = threading.local()
        self._pending_downloads = []
        self._pinned_storages = weakref.WeakSet()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for context in (*_create_patches(self), self.enable_modes()):
                stack.enter_context(context)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._exit_stack.close()

    def limit_memory(self, byte_count):
        self.capacity_bytes = min(self.capacity_bytes, byte_count)

    def upload(self, tensor):
        return tensor.to(self.torch, non_blocking=True)

    def download(self, tensor):
        """The result holds zeros until `wait` or the second `is_done`, which also complete all earlier downloads."""
        values = tensor.to("cpu", non_blocking=True)
        host_tensor, polls = torch.zeros_like(values), iter([False])
        with self._lock:
            self._pending_downloads.append((host_tensor, values))
        return Download(host_tensor, lambda: next(polls, True) and self._complete_downloads(), self._complete_downloads)

    def allocate_pinned(self, byte_count):
        tensor = torch.zeros(byte_count, dtype=torch.uint8)
        self._pinned_storages.add(tensor.untyped_storage())
        return tensor

    def start_copy(self, target, source):
        """Implement `offload_transfer.CopyStream`, with the earliest start and the latest end that CUDA permits."""
        assert source.untyped_storage() in self._pinned_storages, "an asynchronous upload needs pinned memory"
        target.fill_(0xFF)  # NaN in every floating-point dtype.
        self.pending_copy_count += 1

        def wait():
            self.pending_copy_count -= 1
            target.copy_(source, non_blocking=True)

        return wait

    def start_graph_pool(self):
        self._pools.pop("model", None)

    def bind_to_side_stream(self, function):
        def run_on_side_stream():
            self._thread_state.has_side_stream = True
            try:
                return function()
            finally:
                self._thread_state.has_side_stream = False

        return run_on_side_stream

    def capture(self, step, padding, pool="model"):
        static_inputs, graph = self.upload(padding), CapturedGraph()
        graph.pool = _GraphPool(self) if pool == "temporary" else self._pools.setdefault(pool, _GraphPool(self))
        self._thread_state.graph = graph
        self.live_bytes -= graph.pool.byte_count  # Only a capture can use the pool's memory.
        try:
            graph.pool.byte_count = max(graph.pool.byte_count, self.measure_peak_bytes(lambda: step(static_inputs)))
        finally:
            self._thread_state.graph = None
            self.live_bytes += graph.pool.byte_count

        def replay(step_inputs):
            assert step_inputs.shape == padding.shape, f"captured {padding.shape}, but replayed {step_inputs.shape}"
            static_inputs.copy_(step_inputs, non_blocking=True)
            graph.replay()
            self.replay_count += 1

        return replay

    def measure_peak_bytes(self, function):
        initial_bytes, previous_peak_bytes = self.live_bytes, self.peak_bytes
        self.peak_bytes = initial_bytes
        try:
            function()
            return self.peak_bytes - initial_bytes
        finally:
            self.peak_bytes = max(self.peak_bytes, previous_peak_bytes)

    def get_memory_bytes(self):
        return self.live_bytes

    def record_synchronization(self, cause):
        self._check_not_capturing(cause)
        if not getattr(self._thread_state, "has_side_stream", False):
            self.synchronizations.append((threading.current_thread().name, cause))

    def run_operation(self, func, args, kwargs):
        """Check one ATen operation that involves the device, and run it on the CPU."""
        tensors = list(iterate_tensors((*args, *kwargs.values())))
        target_device = kwargs.get("device")
        is_output_on_device = target_device in (None, DEVICE)
        self._check_operation(func, args, kwargs, tensors)

        cpu_kwargs = kwargs | {"device": torch.device("cpu")} if target_device else kwargs
        result = func(*map_leaves(unwrap_tensor, args), **map_leaves(unwrap_tensor, cpu_kwargs))
        inputs_by_id = {id(unwrap_tensor(tensor)): tensor for tensor in tensors}

        def wrap(value):
            if not isinstance(value, Tensor):
                return value
            if (original := inputs_by_id.get(id(value))) is not None:  # An in-place operation.
                assert original.shape == value.shape, f"{func} changes a shape in place, which is not simulated"
                return original
            return self._allocate(value) if is_output_on_device else value

        result = map_leaves(wrap, result)
        if graph := getattr(self._thread_state, "graph", None):
            graph.record(func, args, cpu_kwargs, result)
        return result

    def _check_operation(self, func, args, kwargs, tensors):
        operation = func.overloadpacket
        host_tensors = [tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor)]
        if operation is aten._to_copy:
            if host_tensors or kwargs.get("device") not in (None, DEVICE):
                self._record_transfer(is_blocking=not kwargs.get("non_blocking"))
            return
        if operation is aten.copy_:
            is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            if host_tensors and (is_blocking or host_tensors[0].untyped_storage() not in self._pinned_storages):
                self._record_transfer(is_blocking)
            return
        if operation in _INDEX_OPS and isinstance(args[0], SimulatedTensor):
            indices = [index for index in args[1] if index is not None]
            host_tensors = [tensor for tensor in host_tensors if not any(tensor is index for index in indices)]
            if not all(isinstance(index, SimulatedTensor) for index in indices):
                self.record_synchronization("host index")
            # CUDA lowers the assignment of a host scalar through one mask to `masked_fill_`.
            is_masked_fill = len(indices) == 1 and bool(host_tensors)
            if any(index.dtype == torch.bool for index in indices) and not is_masked_fill:
                self.record_synchronization("boolean mask index")
        elif _SYNCHRONIZING_TAGS.intersection(func.tags) and kwargs.get("output_size") is None:
            self.record_synchronization("item" if operation is aten._local_scalar_dense else operation.__name__)

        accepts_scalars = torch.Tag.pointwise in func.tags or operation in _SCALAR_OPS
        for tensor in host_tensors:
            is_written = func._schema.is_mutable and tensor is kwargs.get("out", args[0])
            is_template = "device" in kwargs  # As in `zeros_like(host_tensor, device=...)`.
            if (tensor.dim() or is_written or not accepts_scalars) and not is_template:
                raise DeviceMismatchError(f"{func} mixes devices: shape {list(tensor.shape)} is on {tensor.device}")
        if kwargs.get("generator") is not None:
            raise DeviceMismatchError(f"{func} mixes devices: its generator is on the CPU")

    def _record_transfer(self, is_blocking):
        if is_blocking:
            self.record_synchronization("blocking copy")
        self._check_not_capturing("host transfer")  # A replay would read or write a stale host address.

    def _check_not_capturing(self, cause):
        if getattr(self._thread_state, "graph", None):
            raise CaptureError(f"{cause} is not permitted during graph capture")

    def _allocate(self, values):
        storage = values.untyped_storage()
        with self._lock:
            if id(storage) not in self._storage_ids:
                byte_count = storage.nbytes()
                if self.live_bytes + byte_count > self.capacity_bytes:
                    usage = f"{self.live_bytes} of capacity_bytes={self.capacity_bytes} in use"
                    raise torch.OutOfMemoryError(f"CUDA out of memory: {byte_count} bytes requested, {usage}")
                self._storage_ids.add(id(storage))
                self.live_bytes += byte_count
                self.peak_bytes = max(self.peak_bytes, self.live_bytes)
                weakref.finalize(storage, self._free, id(storage), byte_count)
        return SimulatedTensor(values)

    def _free(self, storage_id, byte_count):
        with self._lock:
            self._storage_ids.remove(storage_id)
            self.live_bytes -= byte_count

    def _complete_downloads(self):
        with self._lock, torch.inference_mode():
            for host_tensor, values in self._pending_downloads:
                host_tensor.copy_(values)
            self._pending_downloads.clear()
        return True

    @contextlib.contextmanager
    def enable_modes(self):
        """Intercept torch operations in the calling thread."""
        with FunctionMode(self), DispatchMode(self):
            yield


class _GraphPool:
    def __init__(self, device):
        self._device = device
        self.byte_count = 0

    def __del__(self):
        self._device.live_bytes -= self.byte_count


def _create_patches(device):
    """Yield the patches for code that would bypass the modes, or that rejects the device type `meta`."""
    run_thread, init_autocast = threading.Thread.run, torch.autocast.__init__

    def run_simulated_thread(thread):  # Modes are thread-local.
        with device.enable_modes():
            run_thread(thread)

    def init_simulated_autocast(context, device_type, dtype=None, enabled=True, cache_enabled=None):
        init_autocast(context, "cpu" if device_type == DEVICE.type else device_type, dtype, enabled, cache_enabled)

    def get_memory_info(_):
        capacity_bytes = min(device.capacity_bytes, 2**60)
        return capacity_bytes - device.live_bytes, capacity_bytes

    yield mock.patch.object(threading.Thread, "run", run_simulated_thread)
    yield mock.patch.object(torch.autocast, "__init__", init_simulated_autocast)
    yield mock.patch.object(torch.cuda, "mem_get_info", get_memory_info)
    yield mock.patch.object(torch.cuda, "memory_reserved", side_effect=lambda _: device.live_bytes)
    yield mock.patch("sigmaserve_models.loader.placement.DRIVER_BYTES", 0)
    transfer = {"allocate_pinned": device.allocate_pinned, "CopyStream": lambda _: device}
    yield mock.patch.multiple("sigmaserve_models.modules.offload_transfer", **transfer)
    yield mock.patch.object(torch, "compile", lambda function: function)
    if importlib.util.find_spec("triton"):
        importlib.import_module("testing.simulated_lora")
        kernels = {"group_norm": simulated_kernels.group_norm, "add_bias": simulated_kernels.add_bias}
        yield mock.patch.multiple("sigmaserve_models.modules.kernels", **kernels)
