import threading
import weakref
from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from sigmaserve.engine import Engine
from sigmaserve.engine.input_batch import InputBatch
from sigmaserve.engine.scheduler import MAX_ACTIVE_GROUPS, MAX_CACHED_GROUPS
from sigmaserve.protocol import RequestFailed
from sigmaserve_models.utils.errors import SetupError
from testing.engines import (
    MIXED_REQUESTS,
    FixedProfileRunner,
    create_engine_with_runner,
    create_fixed_profile_engine,
    get_max_rmse,
    make_request,
    run_batch,
    run_request,
    run_to_completion,
    to_pixels,
)
from tests.support import textbook
from tests.support.mixture import PRECONDITIONERS, MixtureModel, exact_denoiser, make_noise_sampler

OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes"),
    MemoryError(),
]


@pytest.fixture
def model():
    return MixtureModel()


@pytest.fixture
def engine(model):
    return create_fixed_profile_engine(model)


def raise_when(model, predicate, error):
    """Make the network raise `error` whenever `predicate(class_labels)` holds."""

    def check_labels(module, args, kwargs):
        if predicate(kwargs["class_labels"]):
            raise error

    model.network.register_forward_pre_hook(check_labels, with_kwargs=True)


def return_nan_when(model, predicate):
    """Make the network return NaN in the rows where `predicate(class_labels)` holds."""

    def mask_rows(module, args, kwargs, output):
        return output.masked_fill(predicate(kwargs["class_labels"]).view(-1, 1, 1, 1), np.nan)

    model.network.register_forward_hook(mask_rows, with_kwargs=True)


def add_request(engine, **fields):
    engine.add_request(request := make_request(engine, **fields))
    return request


def get_finished_ids(engine, step_count):
    return [event.request_id for _ in range(step_count) for event in engine.step().events]


@pytest.mark.parametrize("prediction", PRECONDITIONERS)
@pytest.mark.parametrize(("sampler", "options"), [("heun", {"s_churn": 4}), ("ddim", {"eta": 1}), ("unipc", {})])
def test_engine_matches_textbook_sampler(prediction, sampler, options):
    sigmas = [20, 6, 2, 0.7, 0.2, 0.05, 0]
    engine = create_fixed_profile_engine(MixtureModel(prediction, labels=()))
    actual = run_request(engine, seed=5, n=2, sampler=sampler, sigmas=sigmas, **options)
    sample_noise = make_noise_sampler(6, (1, 3, 8, 8), torch.float32)
    x = PRECONDITIONERS[prediction].get_init_noise_sigma(20) * sample_noise()
    expected = getattr(textbook, sampler)(exact_denoiser, x, sigmas, sample_noise, **options)
    assert get_max_rmse(actual[1:], to_pixels(expected)) < 0.2


def test_different_requests_share_forward_passes(model):
    engine = create_fixed_profile_engine(model, max_batch_size=16)
    requests = [make_request(engine, **fields) for fields in MIXED_REQUESTS]
    calls = model.network.calls
    calls.clear()
    run_batch(engine, MIXED_REQUESTS)
    assert len(calls) == max(len(request.table.steps) for request in requests)
    assert sum(map(len, calls)) == sum(request.n * len(request.table.steps) for request in requests)
    assert len(set(calls[2])) >= 9, "one forward pass holds many different sigmas"


def test_request_joins_and_leaves_batch_between_steps(engine):
    expected = run_request(engine, seed=1, steps=6, eta=1)
    long_request = add_request(engine, seed=1, steps=6, eta=1)
    batch_sizes = [engine.step().batch_sizes for _ in range(2)]
    add_request(engine, steps=2)
    batch_sizes += [engine.step().batch_sizes for _ in range(3)]
    assert batch_sizes == [[1], [1], [2], [2], [1]]
    assert np.array_equal(run_to_completion(engine)[long_request.id], expected)


def test_cfg_uses_two_rows_and_matches_formula(engine, model):
    model.network.calls.clear()
    requests = [{"seed": 1, "class_label": 1, "guidance": 2}, {"seed": 1, "class_label": 2}]
    guided, unguided = run_batch(engine, requests)
    assert {len(call) for call in model.network.calls} == {3}
    assert get_max_rmse(guided, unguided) < 0.2, "label 2 shifts the mean twice as far as label 1"
    unconditional = run_request(engine, seed=1, class_label=0)
    assert np.array_equal(run_request(engine, seed=1, class_label=2, guidance=0), unconditional)
    assert get_max_rmse(unguided, unconditional) > 10


def test_abort_frees_slots_immediately_and_does_not_affect_other_requests(engine):
    expected = run_request(engine, seed=1, steps=300, eta=1)
    other = add_request(engine, seed=1, steps=300, eta=1)
    for _ in range(20):  # Far more images in total than the group has slots.
        aborted = add_request(engine, n=64, steps=100)
        assert engine.step().batch_sizes == [8]
        engine.abort_request(aborted.id)
        assert engine.step().batch_sizes == [1]
    results = run_to_completion(engine)
    assert results.keys() == {other.id}
    assert np.array_equal(results[other.id], expected)


def test_more_images_than_slots_all_finish(engine):
    results = run_batch(engine, [{"n": 64, "seed": 64 * index, "steps": 2} for index in range(12)])
    assert np.array_equal(results[-1][-1:], run_request(engine, seed=767, steps=2))


def test_short_request_runs_at_low_latency_batch_size_beside_long_request(model):
    engine = create_fixed_profile_engine(model, max_batch_size=8, low_latency_batch_size=2)
    add_request(engine, n=64, steps=1000)
    assert engine.step().batch_sizes == [8]
    short_request = add_request(engine, steps=10)
    outputs = [engine.step() for _ in range(10)]
    assert [output.batch_sizes for output in outputs] == [[2]] * 10
    assert [event.request_id for event in outputs[-1].events] == [short_request.id]


def test_short_requests_do_not_starve_long_request(model):
    engine = create_fixed_profile_engine(model, max_batch_size=2)
    long_request = add_request(engine, steps=30, width=12)
    for _ in range(400):
        add_request(engine, steps=1)
        if long_request.id in get_finished_ids(engine, 1):
            return
    pytest.fail("the long request did not finish within 400 steps")


def test_nan_fails_only_its_request_and_does_not_persist_in_slot(engine, model):
    fields = {"seed": 1, "sampler": "unipc", "class_label": 0}
    expected = run_request(engine, **fields)
    return_nan_when(model, lambda labels: labels == 2)
    failure, other = run_batch(engine, [{"class_label": 2, "clip": True, "n": 2}, fields])
    assert failure.code == "not_finite"
    assert np.array_equal(other, expected)
    assert np.array_equal(run_request(engine, **fields), expected)


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=lambda error: type(error).__name__)
def test_out_of_memory_splits_batch_without_changing_pixels(engine, model, error):
    expected = run_batch(engine, MIXED_REQUESTS)
    raise_when(model, lambda labels: len(labels) > 3, error)
    for actual_images, expected_images in zip(run_batch(engine, MIXED_REQUESTS), expected, strict=True):
        assert np.array_equal(actual_images, expected_images)
    add_request(engine, n=3)
    assert engine.step().batch_sizes == [3], "the limit is reset once the group is empty"


def test_out_of_memory_fails_only_request_that_does_not_fit_alone(engine, model):
    raise_when(model, lambda labels: (labels == 2).any(), OUT_OF_MEMORY_ERRORS[0])
    first, too_large, last = run_batch(engine, [{"class_label": label, "seed": 0} for label in (0, 2, 0)])
    assert too_large.code == "out_of_memory"
    assert np.array_equal(first, last)


def test_out_of_memory_in_decoder_splits_batch(engine, model):
    expected = run_request(engine, n=7, seed=0)

    def decode(x):
        if x.numel() > 2 * 3 * 8 * 8:
            raise OUT_OF_MEMORY_ERRORS[0]
        return x

    model.decode = decode
    images, too_large = run_batch(engine, [{"n": 7, "seed": 0}, {"n": 2, "width": 16, "height": 16}])
    assert np.array_equal(images, expected)
    assert too_large.code == "out_of_memory"


@pytest.mark.parametrize(("method", "fields"), [("add_samples", {}), ("__init__", {"width": 12})])
def test_out_of_memory_in_input_batch_fails_only_new_request(engine, monkeypatch, method, fields):
    expected = run_request(engine, seed=1)
    running = add_request(engine, seed=1)
    engine.step()
    monkeypatch.setattr(InputBatch, method, Mock(side_effect=OUT_OF_MEMORY_ERRORS[0]))
    new_request = add_request(engine, **fields)
    results = run_to_completion(engine)
    assert results[new_request.id].code == "out_of_memory"
    assert np.array_equal(results[running.id], expected)


def test_other_errors_propagate_from_step(engine, model):
    raise_when(model, lambda labels: True, torch.AcceleratorError("CUDA error: an illegal memory access"))
    with pytest.raises(torch.AcceleratorError):
        run_request(engine)


def test_error_in_preparing_a_shape_does_not_fail_later_requests(engine, monkeypatch):
    failed_future = Future()
    failed_future.set_exception(ValueError("the shape cannot be compiled"))
    monkeypatch.setattr(FixedProfileRunner, "prepare", lambda *_: failed_future)
    requests = [add_request(engine, width=12) for _ in range(2)]
    with pytest.raises(ValueError, match="cannot be compiled"):
        engine.step()
    for request in requests:
        engine.abort_request(request.id)
    assert run_request(engine).shape == (1, 8, 8, 3)


def test_model_that_fails_warm_up_is_not_served(model):
    return_nan_when(model, lambda labels: labels >= 0)
    engine = Engine(FixedProfileRunner)
    with pytest.raises(SetupError, match="warm-up"):
        engine.load_model("model", model)
    assert not engine.served_models
    assert not engine.has_unfinished_requests


def test_models_load_and_unload_while_requests_run(engine):
    fields, second_fields = {"seed": 1, "eta": 1}, {"seed": 2, "width": 12}
    expected_short, expected_long = (run_request(engine, **fields, steps=steps) for steps in (2, 200))
    expected_second = run_request(create_fixed_profile_engine(MixtureModel("v")), **second_fields)
    short_request, long_request = (add_request(engine, **fields, steps=steps) for steps in (2, 200))
    engine.step()

    second_model = MixtureModel("v")
    engine.load_model("second", second_model)
    second_request = add_request(engine, model="second", **second_fields)
    with pytest.raises(ValueError, match="already loaded"):
        engine.load_model("second", second_model)
    with pytest.raises(ValueError, match="1 unfinished"):
        engine.unload_model("second")
    pixels = {event.request_id: event.pixels for _ in range(100) for event in engine.step().events}
    assert pixels.keys() == {short_request.id, second_request.id}
    assert np.array_equal(pixels[short_request.id], expected_short[0])
    assert np.array_equal(pixels[second_request.id], expected_second[0])

    network_reference = weakref.ref(second_model.network)
    del second_model
    engine.unload_model("second")
    assert network_reference() is None
    assert engine.served_models.keys() == {"model"}
    assert np.array_equal(run_to_completion(engine)[long_request.id], expected_long)


class BlockingRunner(FixedProfileRunner):
    """Completes `prepare` on another thread, once `unblocked` is set."""

    def __init__(self, model):
        super().__init__(model)
        self.unblocked = threading.Event()
        self.prepare_count = 0

    def warm_up(self, batch):
        return super().prepare(batch, self.profile).result()

    def prepare(self, batch, profile):
        self.prepare_count += 1
        prepared, future = super().prepare(batch, profile).result(), Future()
        if self.unblocked.is_set():
            future.set_result(prepared)
        else:
            threading.Thread(target=lambda: self.unblocked.wait() and future.set_result(prepared), daemon=True).start()
        return future


def test_new_shape_waits_for_compilation_while_other_requests_run(model):
    runner = BlockingRunner(model)
    engine = create_engine_with_runner(model, lambda model: runner)
    wide_request, native_request = add_request(engine, width=16, steps=1), add_request(engine, steps=5)
    assert get_finished_ids(engine, 10) == [native_request.id]
    runner.unblocked.set()
    assert run_to_completion(engine)[wide_request.id].shape == (1, 8, 16, 3)


def test_idle_groups_are_evicted_least_recently_used_first(model):
    runner = BlockingRunner(model)
    runner.unblocked.set()
    engine = create_engine_with_runner(model, lambda model: runner)
    sizes = [{"width": width, "height": height, "steps": 2} for width in (4, 12, 16) for height in (4, 12)]
    assert not any(isinstance(run_request(engine, **size), RequestFailed) for size in sizes)
    assert runner.prepare_count == len(sizes)
    run_batch(engine, [*sizes[-MAX_CACHED_GROUPS:], {}])
    assert runner.prepare_count == len(sizes)
    run_batch(engine, sizes[:1])
    assert runner.prepare_count == len(sizes) + 1


def test_new_shape_waits_only_at_max_active_groups(engine):
    sizes = [{"width": width, "height": height} for width in (4, 12, 16) for height in (4, 12, 16)]
    for size in sizes[: MAX_ACTIVE_GROUPS - 1]:
        add_request(engine, **size, steps=100)
    admitted, waiting = add_request(engine, **sizes[-2], steps=2), add_request(engine, **sizes[-1], steps=1)
    assert get_finished_ids(engine, 12) == [admitted.id, waiting.id]
