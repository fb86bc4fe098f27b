"""Text encoders and VAEs run on background threads while steps continue."""

import threading

import numpy as np
import pytest
import torch

from testing.engines import (
    create_fixed_profile_engine,
    make_request,
    run_batch,
    run_request,
    run_to_completion,
)
from tests.support.mixture import MixtureModel

for_each_method = pytest.mark.parametrize("method", ["encode_conditioning", "decode"])


@pytest.fixture
def model():
    model = MixtureModel()
    model.has_auxiliary_networks = True
    return model


def block_calls(model, method):
    """Block calls of `method` until the returned event is set. Also return the list of calls that started."""
    unblocked, calls, original = threading.Event(), [], getattr(model, method)

    def call_when_unblocked(*arguments):
        calls.append(arguments)
        unblocked.wait()
        return original(*arguments)

    setattr(model, method, call_when_unblocked)
    return unblocked, calls


@for_each_method
def test_steps_continue_during_slow_call(model, method):
    engine = create_fixed_profile_engine(model)
    expected = run_request(engine, seed=1, steps=1)
    engine.add_request(make_request(engine, steps=1000))
    while not engine.step().batch_sizes:
        pass
    unblocked, calls = block_calls(model, method)
    engine.add_request(blocked_request := make_request(engine, seed=1, steps=1))
    while not calls:
        engine.step()
    outputs = [engine.step() for _ in range(20)]
    blocked_seconds = engine.get_background_seconds()
    unblocked.set()
    assert all(output.batch_sizes and not output.events for output in outputs)
    assert blocked_seconds > 0
    assert np.array_equal(run_to_completion(engine)[blocked_request.id], expected)


@for_each_method
def test_abort_cancels_queued_background_calls(model, method):
    engine = create_fixed_profile_engine(model)
    unblocked, calls = block_calls(model, method)
    requests = [make_request(engine, steps=1, n=2, class_label=0) for _ in range(4)]
    for request in requests:
        engine.add_request(request)
    evaluation_count = 0
    while not calls or (method == "decode" and evaluation_count < 8):
        evaluation_count += sum(engine.step().batch_sizes)
    for request in requests:
        engine.abort_request(request.id)
    unblocked.set()
    run_request(engine, steps=1)  # The thread runs calls in order, so this one follows any that was left queued.
    assert len(calls) == 2


@for_each_method
def test_out_of_memory_fails_only_its_request_and_other_errors_propagate(model, method):
    engine, original = create_fixed_profile_engine(model), getattr(model, method)
    error = torch.OutOfMemoryError("CUDA out of memory")

    def raise_when_wide(*arguments):
        if (arguments[0].shape[-1] if method == "decode" else arguments[1].width) > 8:
            raise error
        return original(*arguments)

    setattr(model, method, raise_when_wide)
    too_large, native = run_batch(engine, [{"width": 16, "n": 2}, {"n": 2}])
    assert (too_large.code, native.shape) == ("out_of_memory", (2, 8, 8, 3))
    error = torch.AcceleratorError("CUDA error")
    with pytest.raises(torch.AcceleratorError):
        run_request(engine, width=16)
