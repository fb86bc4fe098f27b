"""Reads requests' LoRAs or ControlNets on background threads, and keeps them in an LRU cache in host memory."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from sigmaserve.engine.encoder import EncodedInputs
from sigmaserve.engine.request import ScheduledRequest
from sigmaserve.protocol import EngineRequest

_READER_COUNT = 2


class _Weights(Protocol):
    @property
    def byte_count(self) -> int: ...


Weights = TypeVar("Weights", bound=_Weights)


class _CacheKey(NamedTuple):
    model: str
    identity: Hashable


@dataclass
class _WaitingRequest(Generic[Weights]):
    keys: list[_CacheKey]
    loaders: dict[_CacheKey, Callable[[], Weights]]
    resume: Callable[[list[Weights]], Future[EncodedInputs]]
    placeholder: Future[EncodedInputs]  # The request's `inputs` until it resumes.


class _Read(NamedTuple):
    future: Future[Any]
    placeholder: Future[EncodedInputs]  # Of the request that started it.


class WeightCache(Generic[Weights]):
    """Only the engine's thread calls it, so it needs no locks.

    Entries that requests use are never evicted. Once they alone exceed `max_bytes`, further reads wait.
    """

    def __init__(self, name: str, max_bytes: int, max_entries: int) -> None:
        self.max_bytes, self.max_entries = max_bytes, max_entries
        self._executor = ThreadPoolExecutor(_READER_COUNT, name)
        self._cache: dict[_CacheKey, Weights] = {}  # Least recently used first.
        self._waiting: dict[str, _WaitingRequest[Weights]] = {}  # By request id, oldest first.
        self._resumed = weakref.WeakKeyDictionary[ScheduledRequest, list[_CacheKey]]()
        self._reads: dict[_CacheKey, _Read] = {}

    def get_futures(self) -> list[Future[Any]]:
        return [read.future for read in self._reads.values()]

    def add_request(
        self,
        request: EngineRequest,
        entries: Sequence[tuple[Hashable, Callable[[], Weights]]],
        resume: Callable[[list[Weights]], Future[EncodedInputs]],
    ) -> Future[EncodedInputs]:
        """Return a placeholder for the request's `inputs`, which `update` fails or replaces with `resume`'s result.

        `entries` has the identity of each entry that the request needs, and a function that reads it.
        """
        loaders = [(_CacheKey(request.model, identity), load) for identity, load in entries]
        self._waiting[request.id] = _WaitingRequest([key for key, _ in loaders], dict(loaders), resume, Future())
        return self._waiting[request.id].placeholder

    def remove_model(self, name: str) -> None:
        """Drop everything that refers to a model with no unfinished request."""
        self._cache = {key: weights for key, weights in self._cache.items() if key.model != name}
        self._reads = {key: read for key, read in self._reads.items() if key.model != name}
        self._waiting = {key: waiting for key, waiting in self._waiting.items() if waiting.keys[0].model != name}

    def update(self, requests: Mapping[str, ScheduledRequest]) -> None:
        """Resume the requests whose entries are cached, and start reading the others', oldest first."""
        self._collect_reads()
        is_full = False  # If so, later requests wait too. Otherwise cache hits could keep it full forever.
        older_keys: set[_CacheKey] = set()  # A request that still waits keeps the entries that it already has.
        for request_id, waiting in list(self._waiting.items()):
            if waiting.placeholder.done():  # It failed or was aborted.
                del self._waiting[request_id]
            elif is_full:
                continue
            elif all(key in self._cache for key in waiting.keys):
                for key in waiting.keys:
                    self._cache[key] = self._cache.pop(key)
                self._resumed[requests[request_id]] = self._waiting.pop(request_id).keys
                requests[request_id].inputs = waiting.resume([self._cache[key] for key in waiting.keys])
            else:
                key = next(key for key in waiting.keys if key not in self._cache)
                if key not in self._reads and len(self._reads) < _READER_COUNT:
                    is_full = not self._evict_idle_entries(older_keys | self._get_used_keys(requests), waiting.keys)
                    if not is_full:
                        self._reads[key] = _Read(self._executor.submit(waiting.loaders[key]), waiting.placeholder)
                older_keys.update(waiting.keys)

    def _collect_reads(self) -> None:
        """A failure belongs to one request: its message has that request's names, and its files may be gone."""
        for key, (future, placeholder) in list(self._reads.items()):
            if future.done():
                del self._reads[key]
                if not (error := future.exception()):
                    self._cache[key] = future.result()
                elif not placeholder.done():
                    placeholder.set_exception(error)

    def _get_used_keys(self, requests: Mapping[str, ScheduledRequest]) -> set[_CacheKey]:
        return {key for scheduled in requests.values() for key in self._resumed.get(scheduled, ())}

    def _evict_idle_entries(self, used_keys: set[_CacheKey], own_keys: list[_CacheKey]) -> bool:
        """Make room for one more entry of a request. Return False if other requests' entries fill the cache."""
        requested_keys = {key for waiting in self._waiting.values() for key in waiting.keys}
        byte_count = sum(weights.byte_count for weights in self._cache.values())
        for key in sorted(self._cache, key=requested_keys.__contains__):
            has_extra_entries = len(self._cache) >= self.max_entries and key not in requested_keys
            if key not in used_keys and key not in own_keys and (byte_count >= self.max_bytes or has_extra_entries):
                byte_count -= self._cache.pop(key).byte_count
        return sum(weights.byte_count for key, weights in self._cache.items() if key not in own_keys) < self.max_bytes
