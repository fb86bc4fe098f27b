"""The sampler step and the sampling loop."""

import numpy as np
import pytest
import torch

from sigmaserve_models.model import tensor_to_pixels
from sigmaserve_models.sampling.step import Coefficients, sample_loop, sampler_step
from testing.engines import create_fixed_profile_engine, make_request, run_request
from tests.support.mixture import MixtureModel, make_noise_sampler


def test_step_postprocesses_denoised_before_update_and_shifts_history():
    def network(x, c_noise, bias):
        return x * c_noise + bias

    x, noise, bias, *history = torch.tensor([1.0, 2, 3, 10, 20, 30])[:, None]
    coefficients = Coefficients(*torch.tensor([2.0, 3, 5, 7, 1, 2, 3, 4, 5, 6]))
    state = sampler_step(network, x, history, noise, coefficients, {"bias": bias}, postprocess=torch.neg)
    denoised = -(3 * 1 + 5 * (2 * 1 * 7 + 3))
    assert state.x.item() == 1 * 1 + 2 * denoised + 3 * 10 + 4 * 20 + 5 * 30 + 6 * 2
    assert [entry.item() for entry in state.history] == [denoised, 10, 20]


@pytest.mark.parametrize("sampler", ["unipc", "dpmpp_2m_sde"])
def test_sample_loop_matches_engine(sampler):
    model = MixtureModel("epsilon")
    engine, preconditioner = create_fixed_profile_engine(model), model.info.preconditioner
    fields = {"seed": 3, "steps": 6, "sampler": sampler, "class_label": 2, "guidance": 1}
    table = make_request(engine, **fields).table
    sample_noise = make_noise_sampler(3, (1, 3, 8, 8), torch.float32)
    x = sample_noise() * preconditioner.get_init_noise_sigma(table.initial_sigma)
    x = sample_loop(
        model.network, x, table, preconditioner, {"class_labels": torch.tensor([2])}, lambda _: sample_noise()
    )
    assert np.array_equal(tensor_to_pixels(x), run_request(engine, **fields))
