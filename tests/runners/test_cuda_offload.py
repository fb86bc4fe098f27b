"""Offloading on a real GPU, where uploads and kernels run concurrently."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from sigmaserve.config import ComputeConfig
from sigmaserve.runners.factory import create_backend
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.modules.offload_transfer import allocate_pinned
from sigmaserve_models.spec import ModelSpec
from testing.engines import NATIVE_SIDE, create_engine_with_runner, run_request
from tests.support.offloading import STREAMED_FAMILIES, create_planner, find_streaming_budget, save_deep_pipeline

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("fixed_batch_profile")]


@pytest.mark.parametrize(
    ("family", "quantization"), [*((family, "none") for family in STREAMED_FAMILIES), ("flux", "fp8")]
)
def test_offloaded_model_has_resident_pixels(tmp_path, caplog, monkeypatch, family, quantization):
    torch.compiler.reset()
    save_deep_pipeline(family, tmp_path)
    spec = ModelSpec(str(tmp_path), quantization=quantization)
    create_plan = create_planner(spec)
    placement, create_runner = create_backend(("cuda:0",), 0, ComputeConfig())
    results = []
    for budget in (2**40, find_streaming_budget(lambda budget: create_plan(placement, budget))):
        plan = create_plan(placement, budget)
        monkeypatch.setattr("sigmaserve_models.loader.components.plan_memory", lambda *_, plan=plan: plan)
        model = load_model(spec, placement)
        model.info = replace(model.info, width=NATIVE_SIDE, height=NATIVE_SIDE)
        engine = create_engine_with_runner(model, create_runner)
        other = {"prompt": "a fox", "width": 24, "height": 8} if model.info.prompt_limits else {"class_label": 1}
        results.append([run_request(engine, seed=0, steps=4, **fields) for fields in ({}, other)])
    assert "_block_streamer" in vars(model.network)
    assert all(np.array_equal(*pair) for pair in zip(*results, strict=True))
    assert "Running without" not in caplog.text


def test_pinned_memory_is_unregistered_when_freed():
    for _ in range(3):  # The kernel reuses the address, which CUDA would refuse to register twice.
        tensor = allocate_pinned(3 * 2**20 + 512)
        assert tensor[512:].is_pinned()
        del tensor
        gc.collect()
