"""Sharing the device between batch groups."""

import itertools
from concurrent.futures import Future

import pytest

from sigmaserve.engine import Engine
from sigmaserve.engine.scheduler import MAX_CACHED_GROUPS
from sigmaserve.protocol import MAX_ACTIVE_GROUPS, BatchProfile
from testing.engines import FixedProfileRunner, create_fixed_profile_engine, make_request
from tests.support.mixture import MixtureModel

SLOWDOWN = 64


@pytest.fixture
def models():
    return {"fast": MixtureModel(), "slow": MixtureModel()}


@pytest.fixture
def engine(models):
    def create_runner(model):
        runner = FixedProfileRunner(model)
        runner.profile = BatchProfile(2, 2, SLOWDOWN if model is models["slow"] else 1)
        return runner

    engine = Engine(create_runner)
    for name, model in models.items():
        engine.load_model(name, model)
    return engine


def count_rows(engine, models, step_count):
    """Return the batch rows that each model evaluates in the next steps."""
    for model in models.values():
        model.network.calls.clear()
    for _ in range(step_count):
        engine.step()
    return {name: sum(map(len, model.network.calls)) for name, model in models.items()}


def test_models_share_the_device_by_time_not_by_steps(engine, models):
    engine.add_request(make_request(engine, model="slow", steps=1000))
    count_rows(engine, models, 20)
    engine.add_request(make_request(engine, model="fast", steps=1000))
    assert count_rows(engine, models, SLOWDOWN) == {"fast": SLOWDOWN, "slow": 0}
    assert count_rows(engine, models, 3 * (SLOWDOWN + 1)) == {"fast": 3 * SLOWDOWN, "slow": 3}


def test_idle_group_earns_no_credit(engine, models):
    engine.add_request(make_request(engine, model="fast", steps=1000))
    count_rows(engine, models, 5 * SLOWDOWN)
    engine.add_request(make_request(engine, model="slow", steps=1000))
    assert count_rows(engine, models, SLOWDOWN)["slow"] == 1


def test_group_share_is_proportional_to_its_requests(engine, models):
    for model in ("slow", "fast", "fast", "fast", "fast"):
        engine.add_request(make_request(engine, model=model, steps=1000))
    rows = count_rows(engine, models, 3 * (2 * SLOWDOWN + 1))
    assert rows["fast"] == 4 * SLOWDOWN * rows["slow"]


def test_queued_compilations_of_aborted_requests_are_cancelled(monkeypatch):
    engine, futures = create_fixed_profile_engine(MixtureModel()), []
    monkeypatch.setattr(FixedProfileRunner, "prepare", lambda *_: futures.append(Future()) or futures[-1])
    sizes = [{"width": width, "height": height} for width in (4, 12, 16) for height in (4, 12, 16)]
    for size in sizes:
        engine.add_request(request := make_request(engine, **size))
        engine.step()
        engine.abort_request(request.id)
    assert len(futures) > MAX_ACTIVE_GROUPS
    assert sum(not future.cancelled() for future in futures) <= MAX_CACHED_GROUPS


@pytest.mark.parametrize("model", ["fast", "slow"])
def test_one_step_requests_at_many_sizes_do_not_starve_a_running_request(engine, model):
    """Each of these requests gets a new group, because the previous group of its size has been evicted."""
    engine.add_request(long_request := make_request(engine, model=model, steps=3))
    sizes = itertools.cycle(itertools.product((4, 12, 16), repeat=2))
    for width, height in itertools.islice(sizes, 2 * SLOWDOWN * (MAX_CACHED_GROUPS + 1)):
        engine.add_request(make_request(engine, model="fast", steps=1, width=width, height=height))
        if any(event.request_id == long_request.id for event in engine.step().events):
            return
    pytest.fail("The running request did not finish")
