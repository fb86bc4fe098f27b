"""Previews of the denoised sample, which the engine emits for streaming requests."""

import numpy as np

from testing.engines import create_fixed_profile_engine, make_request, run_request
from tests.support.mixture import MixtureModel


def test_only_streaming_requests_get_previews_of_the_denoised_sample():
    engine = create_fixed_profile_engine(MixtureModel())
    streaming, other = (make_request(engine, seed=0, steps=40, sampler="ddim", stream=flag) for flag in (True, False))
    engine.add_request(streaming)
    engine.add_request(other)
    updates, finished = [], []
    while engine.has_unfinished_requests:
        output = engine.step()
        updates += output.progress
        finished += output.events
    assert {update.request_id for update in updates} == {streaming.id}
    assert {1, 10, 20, 30} <= {update.evaluations for update in updates}
    assert np.array_equal(finished[0].pixels, finished[1].pixels)
    sigmas = [step.sigma for step in streaming.table.steps]
    for update in updates:  # A request whose sigmas end at this step returns this step's denoised sample.
        (expected,) = run_request(engine, seed=0, sampler="ddim", sigmas=sigmas[: update.evaluations])
        assert np.array_equal(update.preview, expected)
