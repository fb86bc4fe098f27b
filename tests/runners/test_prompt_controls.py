"""Prompt weights, clip_skip, guidance_rescale and the SDE samplers on the simulated CUDA device."""

import pytest

from testing.engines import make_request
from testing.tiny_pipelines import save_pipeline
from tests.families.test_prompts import FACTORIES, REQUEST
from tests.runners.test_simulated_cuda import STEP_COUNT, assert_matches_cpu


@pytest.mark.slow
@pytest.mark.usefixtures("fixed_batch_profile")
def test_mixed_controls_match_cpu_without_synchronizing(tmp_path):
    def make_requests(engine):
        controls = {"prompt": "a (red:1.4) fox", "clip_skip": 2, "guidance_rescale": 0.7, "sampler": "dpmpp_sde"}
        variants = [controls, {"prompt": "a BREAK fox", "sampler": "dpmpp_3m_sde", "schedule": "beta"}, {}]
        return [make_request(engine, **REQUEST | {"steps": STEP_COUNT} | variant) for variant in variants]

    save_pipeline(FACTORIES["sd1"], tmp_path)
    assert_matches_cpu(tmp_path, make_requests)
