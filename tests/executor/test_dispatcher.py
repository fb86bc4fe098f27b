"""Queue limits, load balancing and crash isolation, with fake workers."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmaserve.config import Limits
from sigmaserve.errors import OverloadedError, RequestFailedError
from sigmaserve.executor.dispatcher import Dispatcher
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.protocol import (
    MAX_ACTIVE_GROUPS,
    MAX_OVERFLOW_SLOTS,
    AbortRequest,
    AddRequest,
    BatchProfile,
    EngineRequest,
    SampleFinished,
    ServedModel,
)
from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo

MAX_BATCH_SIZE = 4
MODELS = {
    "model": ServedModel(
        ModelInfo("test", "hash", None, 8, 8, 1), "torch", "fp32", BatchProfile(MAX_BATCH_SIZE, 2, 0.01)
    )
}


class FakeWorker:
    def __init__(self, dispatcher):
        self.images = []  # (request id, image index)
        self.dispatcher = dispatcher
        self.state = WorkerState(self.receive_message, MODELS)
        dispatcher.workers.append(self.state)
        dispatcher.dispatch()

    def receive_message(self, message):
        match message:
            case AddRequest(request, indices):
                self.images += [(request.id, index) for index in indices]
            case AbortRequest(request_id):
                self.images = [image for image in self.images if image[0] != request_id]

    def finish_image(self):
        request_id, index = self.images.pop(0)
        self.dispatcher.finish_sample(self.state, SampleFinished(request_id, index, np.array(index), 0.0))
        self.dispatcher.dispatch()

    def get_request_ids(self):
        return {request_id for request_id, _ in self.images}


def add_request(dispatcher, request_id, n=1, seconds_per_image=1.0, width=8):
    request = EngineRequest(request_id, "model", None, 0, ImageInputs(width, 8), (Conditioning(),) * n)
    return dispatcher.add_request(request, seconds_per_image)


def test_max_queue_bounds_images_beyond_one_batch():
    dispatcher = Dispatcher(Limits(max_queue=3))
    worker = FakeWorker(dispatcher)
    add_request(dispatcher, "running", MAX_BATCH_SIZE)
    add_request(dispatcher, "waiting", 3)
    with pytest.raises(OverloadedError, match="depth of 4 images would exceed max_queue=3") as rejection:
        add_request(dispatcher, "rejected")
    assert (rejection.value.code, rejection.value.retry_after) == ("queue_full", 3)
    worker.finish_image()
    add_request(dispatcher, "accepted")
    assert dispatcher.get_queue_depth() == 3


def test_empty_queue_accepts_any_request():
    dispatcher = Dispatcher(Limits(max_queue=0, max_wait=0))
    FakeWorker(dispatcher)
    assert add_request(dispatcher, "large", 64).running_count == 2 * MAX_BATCH_SIZE


def test_max_wait_rejects_long_request_but_accepts_short_one():
    dispatcher = Dispatcher(Limits(max_wait=100))
    worker = FakeWorker(dispatcher)
    add_request(dispatcher, "long", 64, seconds_per_image=20)
    with pytest.raises(OverloadedError, match="wait of 1280 s would exceed max_wait=100 s") as rejection:
        add_request(dispatcher, "also long", 64, seconds_per_image=20)
    assert rejection.value.retry_after == 60
    add_request(dispatcher, "short")
    assert "short" in worker.get_request_ids()


def test_max_wait_counts_the_wait_for_a_slot():
    dispatcher = Dispatcher(Limits(max_wait=10_000))
    FakeWorker(dispatcher)
    for index in range(MAX_OVERFLOW_SLOTS - 1):
        add_request(dispatcher, f"long-{index}", seconds_per_image=159)
    add_request(dispatcher, "in the last slot", seconds_per_image=0.01)
    dispatcher.end_request("in the last slot")
    add_request(dispatcher, "long", seconds_per_image=158)
    with pytest.raises(OverloadedError, match="max_wait=10000"):
        add_request(dispatcher, "short", seconds_per_image=0.01)


@pytest.mark.parametrize(("seconds_per_image", "is_rejected"), [(10, True), (0.1, False)])
def test_size_beyond_max_active_groups_runs_soon_or_is_rejected(seconds_per_image, is_rejected):
    dispatcher = Dispatcher(Limits())
    FakeWorker(dispatcher)
    for index in range(MAX_ACTIVE_GROUPS):
        add_request(dispatcher, f"size-{index}", seconds_per_image=seconds_per_image, width=9 + index)
    add_request(dispatcher, "native size", seconds_per_image=0.01)
    add_request(dispatcher, "running size", seconds_per_image=0.01, width=9)
    with pytest.raises(OverloadedError, match="8 other image sizes") if is_rejected else contextlib.nullcontext():
        add_request(dispatcher, "new size", seconds_per_image=0.01, width=7)
    assert ("new size" not in dispatcher.requests) == is_rejected


def test_images_go_to_least_loaded_worker():
    dispatcher = Dispatcher(Limits())
    first, second = FakeWorker(dispatcher), FakeWorker(dispatcher)
    add_request(dispatcher, "long", seconds_per_image=10)
    for request_id in "abc":
        add_request(dispatcher, request_id)
    assert (first.get_request_ids(), second.get_request_ids()) == ({"long"}, {"a", "b", "c"})


def test_large_request_uses_every_worker():
    dispatcher = Dispatcher(Limits())
    workers = FakeWorker(dispatcher), FakeWorker(dispatcher)
    add_request(dispatcher, "large", 10)
    assert [len(worker.images) for worker in workers] == [5, 5]


def test_request_that_crashes_workers_fails_in_isolation():
    dispatcher = Dispatcher(Limits())
    states = {request_id: add_request(dispatcher, request_id, 3) for request_id in ("before", "crashing", "after")}
    crash_count = 0
    while dispatcher.requests:
        worker = FakeWorker(dispatcher)
        while worker.images and "crashing" not in worker.get_request_ids():
            worker.finish_image()
        if worker.images:
            crash_count += 1
            dispatcher.remove_worker(worker.state)
    assert crash_count == 3
    assert states.pop("crashing").error.code == "worker_crashed"
    assert [(state.error, state.unfinished_count) for state in states.values()] == [(None, 0)] * 2


ACTIONS = st.tuples(st.sampled_from(["add", "add", "finish", "finish", "abort", "kill"]), st.integers(0, 63))


@given(st.lists(ACTIONS, max_size=80))
def test_every_request_ends_and_releases_its_workers(actions):
    dispatcher = Dispatcher(Limits(max_queue=100))
    workers, states = [FakeWorker(dispatcher), FakeWorker(dispatcher)], []
    for action_index, (action, argument) in enumerate(actions):
        worker = workers[argument % 2]
        if action == "add":
            with contextlib.suppress(OverloadedError):
                states.append(add_request(dispatcher, str(action_index), 1 + argument % 12))
        elif action == "finish" and worker.images:
            worker.finish_image()
        elif action == "abort" and states:
            dispatcher.end_request(states[argument % len(states)].request.id, RequestFailedError("cancelled", ""))
            dispatcher.dispatch()
        elif action == "kill":
            dispatcher.remove_worker(worker.state)
            workers[argument % 2] = FakeWorker(dispatcher)
        assigned = [image for worker in workers for image in worker.images]
        assert len(assigned) == len(set(assigned)), "an image is assigned twice"
        assert all(len(worker.images) <= 2 * MAX_BATCH_SIZE + MAX_OVERFLOW_SLOTS for worker in workers)

    while busy_workers := [worker for worker in workers if worker.images]:
        busy_workers[0].finish_image()
    assert not dispatcher.requests
    assert all(not worker.assigned and worker.load_seconds == pytest.approx(0) for worker in dispatcher.workers)
    for state in states:
        assert state.ended.is_set()
        if not state.error:
            actual = {index: sample.pixels for index, sample in state.samples.items()}
            assert actual == {index: index for index in range(state.request.n)}
