"""One tenant's flood against another's request, through a dispatcher and an engine, on a simulated clock."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from sigmaserve.config import Limits
from sigmaserve.engine import Engine
from sigmaserve.errors import OverloadedError
from sigmaserve.executor.dispatcher import Dispatcher
from sigmaserve.executor.worker_state import WorkerState
from sigmaserve.protocol import MAX_ACTIVE_GROUPS, AddRequest
from sigmaserve.tenant import Tenant
from sigmaserve.thread_pool import FairThreadPool
from testing.engines import FixedProfileRunner, make_request
from tests.support.mixture import MixtureModel

FLOODER, VICTIM = Tenant("flooder", has_peers=True), Tenant("victim", has_peers=True)
OTHER_SIZES = [{"width": width, "height": height} for width in (4, 12, 16) for height in (4, 8, 12)]
FLOODS = {
    "many small requests": [{"steps": 2}],
    "many long requests": [{"steps": 1000}],
    "large requests": [{"steps": 1000, "n": 64}],
    "another size": [{"steps": 1000, "width": 12}],
    "every batch group": [{"steps": 1000, **size} for size in OTHER_SIZES],
    "another model": [{"steps": 1000, "model": "other"}],
    "both models": [{"steps": 1000}, {"steps": 1000, "model": "other"}],
}


class Simulation:
    """`clock` is the device time so far, in rows at the native size. A step costs at least `low_latency_size / 2`."""

    clock = 0.0

    def __init__(self, max_batch_size, low_latency_size, min_row_cost=0):
        Simulation.clock, self._min_rows, self._min_row_cost = 0.0, max(1, low_latency_size / 2), min_row_cost
        self._engine = Engine(lambda model: FixedProfileRunner(model, max_batch_size, low_latency_size))
        for name in ("model", "other"):
            self._engine.load_model(name, model := MixtureModel())
            model.network.exact = self._charge_step
        self._dispatcher = Dispatcher(Limits(max_queue=140))
        self._worker = WorkerState(self._receive_message, self._engine.served_models)
        self._dispatcher.workers.append(self._worker)

    def submit(self, tenant, **fields):
        return self._dispatcher.add_request(make_request(self._engine, **fields), 0.001, tenant)

    def fill_queue(self, tenant, requests):
        with pytest.raises(OverloadedError, match="share of max_queue"):  # noqa: PT012
            for fields in requests:
                self.submit(tenant, **fields)

    def step(self):
        for event in self._engine.step().events:
            self._dispatcher.finish_sample(self._worker, event)
        self._dispatcher.dispatch()

    def measure_latency(self, tenant, fields, before_step=lambda: None, max_latency=1e4):
        start, state = self.clock, self.submit(tenant, **fields)
        while state.unfinished_count and self.clock - start <= max_latency:
            before_step()
            self.step()
        return self.clock - start

    def _charge_step(self, x, c_noise):
        Simulation.clock += max(len(x), self._min_rows) * max(x[0, 0].numel() / 64, self._min_row_cost)
        return 0 * x

    def _receive_message(self, message):
        if isinstance(message, AddRequest):
            self._engine.add_request(message.request, message.indices)


@pytest.fixture(autouse=True)
def use_simulated_clock(monkeypatch):
    monkeypatch.setattr("sigmaserve.engine.scheduler.time", SimpleNamespace(monotonic=lambda: Simulation.clock / 1000))


def test_flood_is_charged_for_steps_that_exceed_their_estimate():
    simulation = Simulation(4, 2, min_row_cost=1)
    alone = simulation.measure_latency(VICTIM, {"steps": 64})
    simulation.fill_queue(FLOODER, itertools.repeat({"steps": 1000, "width": 4, "height": 4}))
    assert simulation.measure_latency(VICTIM, {"steps": 64}, max_latency=3 * alone) <= 2.5 * alone


def test_tenant_that_was_idle_starts_without_sharing_its_batch():
    simulation = Simulation(4, 4)
    simulation.fill_queue(FLOODER, itertools.repeat({"steps": 1000}))
    for _ in range(8):
        simulation.step()
    assert simulation.measure_latency(VICTIM, {"steps": 4}) == 4 * 2
    assert simulation.measure_latency(VICTIM, {"steps": 40}) > 1.8 * 40 * 2


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("batch_sizes", [(1, 1), (4, 2), (16, 8)], ids=str)
def test_flood_slows_another_tenant_at_most_three_times(flood, batch_sizes):
    assert len(OTHER_SIZES) > MAX_ACTIVE_GROUPS
    simulation, requests = Simulation(*batch_sizes), itertools.cycle(FLOODS[flood])
    cases = [{"steps": 16}, {"steps": 6, "n": 6}, {"steps": 16, "width": 8, "height": 16}]
    latencies_alone = [simulation.measure_latency(VICTIM, fields) for fields in cases]

    def refill_queue():
        simulation.fill_queue(FLOODER, requests)

    for _ in range(4):
        refill_queue()
        simulation.step()
    for fields, alone in zip(cases, latencies_alone, strict=True):
        assert simulation.measure_latency(VICTIM, fields, refill_queue, 3 * alone) <= 3 * alone, fields


def test_tenant_that_shares_one_group_still_runs_its_other_groups():
    simulation = Simulation(16, 8)
    alone = simulation.measure_latency(FLOODER, {"steps": 8, "model": "other"})
    simulation.submit(VICTIM, steps=1000)
    simulation.submit(FLOODER, steps=1000, n=7)
    assert simulation.measure_latency(FLOODER, {"steps": 8, "model": "other"}, max_latency=6 * alone) <= 6 * alone


def test_tenants_share_a_batch_and_one_alone_fills_it():
    simulation = Simulation(16, 2)
    assert simulation.measure_latency(FLOODER, {"steps": 1, "n": 16}) == 16
    states = [simulation.submit(Tenant(str(index), has_peers=True), steps=1) for index in range(16)]
    simulation.step()
    assert not any(state.unfinished_count for state in states)


def test_thread_pool_alternates_between_tenants():
    thread_pool, started, released, order = FairThreadPool(1, "test"), threading.Event(), threading.Event(), []
    thread_pool.submit(lambda: started.set() or released.wait(60), "a")
    assert started.wait(60)
    names = ["a1", "a2", "a3", "a4", "b1", "b2"]
    futures = [thread_pool.submit(lambda name=name: order.append(name), name[0]) for name in names]
    assert futures.pop(2).cancel()
    failure = thread_pool.submit(lambda: 1 / 0, "c")
    released.set()
    assert isinstance(failure.exception(60), ZeroDivisionError)
    assert [future.result(60) for future in futures] == [None] * 5
    assert order == ["a1", "b1", "a2", "b2", "a4"]
    thread_pool.shutdown()
