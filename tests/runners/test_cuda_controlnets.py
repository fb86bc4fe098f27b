"""ControlNets on a real GPU, beside fused and compiled blocks."""

import numpy as np
import pytest
import torch

from testing.engines import create_engine, get_max_rmse, load_small_model
from tests.support.controlnets import Control

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("family", "control"), [("sdxl", Control("union", mode=1)), ("flux", Control("flux_union", mode=1))]
)
def test_cached_and_streamed_controlnets_match_diffusers(get_controlnet_case, caplog, family, control):
    torch.compiler.reset()
    case = get_controlnet_case(family)
    model = load_small_model(case.directory, "cuda:0")
    engine, results = create_engine(model, "cuda:0", precision="fp32", controlnet_dir=case.root), []
    for reserve in (2**30, 0):
        model.memory = model.memory._replace(controlnet_bytes=reserve)
        engine._controlnets.remove_model("model")
        results.append(case.generate([control], engine))
    assert np.array_equal(*results)
    assert get_max_rmse(results[0], case.generate_reference([control])) <= 0.5
    assert "Running without" not in caplog.text
