"""The results of a sweep, and reruns with other arguments."""

import asyncio
import contextlib
import csv
import signal
from functools import partial

import numpy as np
import pytest

from sigmaserve.bulk.clients import ServiceClient
from sigmaserve.bulk.config import BulkConfig
from sigmaserve.cli.sweep import _parse_grid
from sigmaserve.config import ComputeConfig, ServerConfig
from sigmaserve.executor.in_process import InProcessExecutor
from sigmaserve.library import ModelSpec, OwnNetwork, SetupError
from sigmaserve.research.evaluator import EvaluationConfig, Evaluator
from sigmaserve.research.sweep import run_sweep
from sigmaserve.service.service import Service
from testing.images import make_smooth_image
from tests.support.feature_models import save_feature_model
from tests.test_library import HookedNetwork


@contextlib.asynccontextmanager
async def open_client():
    model = OwnNetwork(HookedNetwork(), prediction="edm", size=16).to_model()
    config = ServerConfig({"own": ModelSpec("own")}, compute=ComputeConfig(("cpu",), "fp32"))
    async with Service(config, partial(InProcessExecutor, model_loader=lambda *_: model)).start() as service:
        yield ServiceClient(service)


def get_sweep_rows(directory, entry, seed_count=4, evaluator=None, rows=None, **fields):
    config = BulkConfig(fields, [range(seed_count)], directory, rows)
    asyncio.run(run_sweep(_parse_grid([entry]), evaluator, config, open_client()))
    with (directory / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluator")
    np.savez(root / "reference.npz", np.stack([make_smooth_image(16, 16, seed=seed) for seed in range(6)]))
    return Evaluator(EvaluationConfig(root / "reference.npz", save_feature_model(root / "model"), None, ("cpu",), root))


def test_rerun_scores_only_its_own_seeds(evaluator, tmp_path):
    (first,), (longer,), (rerun,) = (get_sweep_rows(tmp_path, "steps=2", count, evaluator) for count in (4, 6, 4))
    assert (rerun["images"], longer["images"]) == ("4", "6")
    assert first["kid"] == rerun["kid"] != longer["kid"]
    assert 0 <= float(first["precision"]) <= 1
    assert first["dtype"] == "fp32"


def test_rerun_with_other_defaults_runs_no_cell(tmp_path):
    get_sweep_rows(tmp_path, "steps=2", sampler="euler", s_churn=1)
    with pytest.raises(SetupError, match=r"steps=2 was started with .*s_churn was 1\.0, now 0"):
        get_sweep_rows(tmp_path, "steps=3,2", sampler="euler")
    assert not (tmp_path / "cells/steps=3").exists()


def test_prompts_file_cannot_override_the_grid(tmp_path):
    with pytest.raises(SetupError, match="steps is set both by --grid and by the prompts file"):
        get_sweep_rows(tmp_path, "steps=2,3", rows={1: {"prompt": "fox", "steps": 9}})


def test_first_sigint_stops_feature_extraction(evaluator, tmp_path, monkeypatch):
    def interrupt_extraction(image_count):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The extraction continued")

    monkeypatch.setattr(evaluator, "prepare_reference", interrupt_extraction)
    with pytest.raises(KeyboardInterrupt):
        get_sweep_rows(tmp_path, "steps=2", evaluator=evaluator)
