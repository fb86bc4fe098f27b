"""The implementation of `sigmaserve calibrate`."""

import tempfile
from collections.abc import Sequence
from functools import partial

import torch
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from sigmaserve.config import ServerConfig
from sigmaserve.runners.base import prepare_network
from sigmaserve.runners.factory import create_backend, resolve_devices
from sigmaserve_models.calibration.calibrator import Calibrator
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.sampling.plan import Quality
from sigmaserve_models.utils.errors import SetupError


def calibrate_model(
    config: ServerConfig, name: str, step_counts: Sequence[int], evaluation_budget: int, correction_seed_count: int
) -> None:
    """Fit a plan for each step count, with the runner that `serve` uses. Save those that beat the baseline."""
    try:  # Fail now, not after minutes of fitting.
        config.plan_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.plan_dir).close()
    except OSError as error:
        raise SetupError(f"Cannot write plans to --plan-dir {config.plan_dir}: {error.strerror}") from None
    placement, create_runner = create_backend(resolve_devices(config.compute.devices)[:1], 0, config.compute)
    model = load_model(config.models[name], placement)
    network = prepare_network(create_runner(model), model)

    columns = SpinnerColumn(), "{task.description}: {task.completed:,.0f} evaluations", TimeElapsedColumn()
    with Progress(*columns, transient=True) as progress, torch.inference_mode():
        task = progress.add_task("Teacher trajectories", total=None)
        calibrator = Calibrator(
            name, model, network, partial(progress.advance, task), max(step_counts), correction_seed_count
        )
        for steps in step_counts:
            progress.reset(task, description=f"{steps} steps")
            plan = calibrator.fit_plan(steps, evaluation_budget)
            result = f"Saved as {plan.save(config.plan_dir)}" if plan.outperforms_baseline else "Not saved"
            quality, baseline = _format_quality(plan.quality), _format_quality(plan.baseline_quality)
            summary = f"{quality} (best baseline: {baseline}), for {plan.describe_sizes()}"
            print(f"{steps} steps on held-out seeds: {summary}. {result}.", flush=True)


def _format_quality(quality: Quality) -> str:
    return f"error {quality.error:.1f}, detail {quality.detail:.2f}"
