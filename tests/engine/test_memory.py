"""Out-of-memory errors outside the network: each call is retried alone, and fails at most its own request."""

import itertools
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from sigmaserve.engine.input_batch import InputBatch
from testing.engines import create_fixed_profile_engine, make_request, run_batch, run_request, run_to_completion
from tests.support.mixture import MixtureModel

FIELDS = {"seed": 1, "eta": 1, "steps": 4, "stream": True}


@pytest.fixture
def model():
    model = MixtureModel()
    model.has_auxiliary_networks, model.clear_caches = True, Mock()
    return model


@pytest.fixture
def engine(model):
    return create_fixed_profile_engine(model)


def raise_after_call(monkeypatch, owner, method, predicate):
    """Make `method` run out of memory, after all of its side effects, whenever `predicate(*arguments)` holds."""
    original = getattr(owner, method)

    def call_and_raise(*arguments):
        result = original(*arguments)
        if predicate(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(owner, method, call_and_raise)


@pytest.mark.parametrize(
    "method", ["encode_conditioning", "add_samples", "execute_step", "get_denoised", "get_final_states", "decode"]
)
def test_passing_pressure_changes_no_pixel(engine, model, monkeypatch, method):
    expected = run_request(engine, **FIELDS)
    if method == "execute_step":  # Its last operation writes the state, so the error must come earlier.
        owner, method = model, "apply_guidance"
    else:
        owner = model if hasattr(model, method) else InputBatch
    raise_after_call(monkeypatch, owner, method, lambda *_: not model.clear_caches.called)
    assert np.array_equal(run_request(engine, **FIELDS), expected)
    assert model.clear_caches.call_count == 1


@pytest.mark.parametrize("method", ["add_samples", "get_final_states"])
def test_samples_that_do_not_fit_at_once_are_split(engine, monkeypatch, method):
    requests = [FIELDS | {"n": 3}, FIELDS | {"class_label": 1}, FIELDS | {"seed": 666}]
    expected = run_batch(engine, requests)

    def is_too_large(batch, samples, *_):
        return len(samples) > 1 or samples[0].request.seed == 666

    raise_after_call(monkeypatch, InputBatch, method, is_too_large)
    *results, failure = run_batch(engine, requests)
    assert failure.code == "out_of_memory"
    assert all(map(np.array_equal, results, expected))


def test_preview_that_never_fits_is_omitted(engine, monkeypatch):
    raise_after_call(monkeypatch, InputBatch, "get_denoised", lambda *_: True)
    engine.add_request(make_request(engine, **FIELDS))
    progress, events = [], []
    while engine.has_unfinished_requests:
        output = engine.step()
        progress += output.progress
        events += output.events
    assert [(each.evaluations, each.preview) for each in progress] == [(1, None), (2, None), (3, None)]
    assert [event.pixels.shape for event in events] == [(8, 8, 3)]


def test_steps_pause_while_decoder_retries(engine, model, monkeypatch):
    is_retrying, unblocked, attempts = threading.Event(), threading.Event(), itertools.count()

    def fail_then_block(x):
        if (attempt := next(attempts)) == 1:
            is_retrying.set()
            unblocked.wait()
        return attempt == 0

    raise_after_call(monkeypatch, model, "decode", fail_then_block)
    engine.add_request(long_request := make_request(engine, steps=1000))
    engine.add_request(short_request := make_request(engine, steps=1))
    while not is_retrying.is_set():
        assert not engine.step().events
    outputs = [engine.step() for _ in range(5)]
    unblocked.set()
    assert not any(output.batch_sizes for output in outputs)
    results = run_to_completion(engine)
    assert results[short_request.id].shape == results[long_request.id].shape == (1, 8, 8, 3)
