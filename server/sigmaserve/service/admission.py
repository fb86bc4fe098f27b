"""Admission control: the open requests that the drain waits for, and the memory and threads that they use."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sigmaserve.config import Limits
from sigmaserve.errors import OverloadedError, TooLargeError, UnavailableError
from sigmaserve.service.cancellation import RequestCancelledError, call_cancellable
from sigmaserve.service.image_process import enable_image_process
from sigmaserve.tenant import Tenant, Usage
from sigmaserve.thread_pool import FairThreadPool

Result = TypeVar("Result")

# All uploads in progress may together hold this many bodies of `max_body_mb`.
_MAX_CONCURRENT_BODIES = 4
# A body up to this size is exempt from that budget, so large uploads cannot block small requests.
_SMALL_BODY_BYTES = 2**16
_THREADS_PER_POOL = 2  # This bounds the working memory: decoding one large image can take a gigabyte.


class ThreadPools(NamedTuple):
    """One pool for each kind of work, so that a slow kind cannot delay the others."""

    default: FairThreadPool  # Requests with no input image.
    body: FairThreadPool  # Parsing.
    image: FairThreadPool
    large_image: FairThreadPool  # Each thread waits for its own image process.


class AdmissionController:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.is_draining = False
        self.upload_bytes = Usage()  # Held by the bodies that are being received or parsed.
        self.request_bytes = Usage()  # Reserved for the inputs and outputs of submitted requests.
        self.reservations: set[Reservation] = set()
        self.thread_pools = ThreadPools(
            FairThreadPool(None, "sigmaserve-request"),
            FairThreadPool(_THREADS_PER_POOL, "sigmaserve-body"),
            FairThreadPool(_THREADS_PER_POOL, "sigmaserve-image"),
            FairThreadPool(_THREADS_PER_POOL, "sigmaserve-large-image", enable_image_process),
        )
        self._released = asyncio.Event()

    def release(self, reservation: "Reservation") -> None:
        self.reservations.discard(reservation)
        if self.is_draining:
            self._released.set()

    async def drain(self) -> None:
        """Wait for the open reservations. Abort those that remain after `drain_timeout`, or on cancellation."""
        self.is_draining = True
        try:
            async with asyncio.timeout(self.limits.drain_timeout):
                while self.reservations:
                    self._released.clear()
                    await self._released.wait()
        except TimeoutError:
            pass
        finally:
            for reservation in list(self.reservations):
                reservation.abort(UnavailableError("draining", "The server shut down before the request finished."))


class Reservation:
    """One phase of a request. Its work can be aborted, and its memory counts until it is closed and that work ends."""

    def __init__(self, admission: AdmissionController, tenant: Tenant, thread_pool: FairThreadPool) -> None:
        self.tenant = tenant
        self._admission = admission
        self._thread_pool = thread_pool
        self._aborted = asyncio.get_running_loop().create_future()  # Cancelled by `abort`.
        self._error: Exception | None = None
        self._is_closed = False
        self._thread_calls: set[asyncio.Future[Any]] = set()

    def abort(self, error: Exception | None = None) -> None:
        """Stop all work. Every current and later wait raises the first `error`."""
        if self._aborted.cancel():
            self._error = error

    def close(self) -> None:
        """Cancel any unfinished work and release the resources. Idempotent."""
        if self._is_closed:
            return
        self._is_closed = True
        self.abort()
        # The traceback of a raised error refers to this object, and the cycle would keep the images in memory.
        self._error = None
        self._release_if_idle()

    async def wait_for(self, future: asyncio.Future[Result]) -> Result:
        """Return the result of `future`. An abort ends the wait and cancels `future`."""
        try:
            await asyncio.wait([future, self._aborted], return_when=asyncio.FIRST_COMPLETED)
            self._raise_if_aborted()
            return future.result()
        finally:
            future.cancel()
            del future  # It refers to its exception, whose traceback refers to this frame.

    async def run_in_thread(self, function: Callable[[], Result]) -> Result:
        """Call `function` in the thread pool. An abort ends the wait and cancels the call."""
        self._raise_if_aborted()
        call = self._thread_pool.submit(partial(call_cancellable, function, self._aborted.done), self.tenant.name)
        future = asyncio.wrap_future(call)
        self._thread_calls.add(future)
        future.add_done_callback(self._remove_thread_call)
        try:
            return await self.wait_for(asyncio.shield(future))
        finally:
            call.cancel()
            del call, future

    def _raise_if_aborted(self) -> None:
        if self._aborted.done():
            raise self._error or RequestCancelledError()

    def _remove_thread_call(self, future: asyncio.Future[Any]) -> None:
        if not future.cancelled():
            future.exception()  # Otherwise asyncio logs the exception of an aborted call as never retrieved.
        self._thread_calls.remove(future)
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        if self._is_closed and not self._thread_calls:
            self._release_resources()
            self._admission.release(self)

    def _release_resources(self) -> None:
        raise NotImplementedError


class Upload(Reservation):
    """A request body that is being received or parsed. It is accepted during a drain only if it began earlier."""

    def __init__(self, admission: AdmissionController, tenant: Tenant) -> None:
        super().__init__(admission, tenant, admission.thread_pools.body)
        self.started_at = time.monotonic()
        self.byte_count = 0
        if not admission.is_draining:
            admission.reservations.add(self)

    @property
    def is_admitted(self) -> bool:
        return self in self._admission.reservations and not self._aborted.done()

    def check_size(self, byte_count: int) -> None:
        max_body_mb = self._admission.limits.max_body_mb
        if byte_count > max_body_mb * 2**20:
            raise TooLargeError("body_too_large", f"A body of {byte_count} bytes exceeds max_body_mb={max_body_mb}.")

    def add_bytes(self, byte_count: int) -> None:
        """Account for one received chunk. Raise if a limit is exceeded or the upload was aborted."""
        self._raise_if_aborted()
        self.byte_count += byte_count
        usage = self._admission.upload_bytes
        usage.add(self.tenant, byte_count)
        self.check_size(self.byte_count)
        budget_mb = _MAX_CONCURRENT_BODIES * self._admission.limits.max_body_mb
        if self.byte_count > _SMALL_BODY_BYTES and usage.get_load(self.tenant) > budget_mb * 2**20:
            raise OverloadedError("uploads_full", f"The uploads in progress exceed their budget of {budget_mb} MB.")

    def _release_resources(self) -> None:
        self._admission.upload_bytes.add(self.tenant, -self.byte_count)
        self.byte_count = 0
