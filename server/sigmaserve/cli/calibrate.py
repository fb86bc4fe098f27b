"""The options of `sigmaserve calibrate`. Heavy imports are deferred, so that `--help` is fast."""

import re
from typing import Annotated

import typer

from sigmaserve.cli import options
from sigmaserve.config import ServerConfig, get_default_plan_dir, split_list
from sigmaserve_models.utils.errors import SetupError

_MAX_PLAN_STEPS = 50
_MAX_CORRECTED_STEPS = 6  # Half of the step count of the corrections' teacher.


def _parse_step_counts(text: str) -> list[int]:
    matches = [re.fullmatch(r"(\d\d?)(?:\s*-\s*(\d\d?))?", entry) for entry in split_list(text)]
    counts = sorted({n for match in matches if match for n in range(int(match[1]), int(match[2] or match[1]) + 1)})
    if not (all(matches) and counts and 1 <= counts[0] <= counts[-1] <= _MAX_PLAN_STEPS):
        raise SetupError(f"--steps {text[:72]!r} must list counts from 1 to {_MAX_PLAN_STEPS}, such as 4,6,10 or 4-8")
    return counts


def calibrate(
    models: options.ModelsArgument = None,
    steps: Annotated[str, typer.Option(help="Step counts, such as 4,6,10 or 4-8.")] = "4,6,10",
    effort: Annotated[int, typer.Option(help="The budget of network evaluations per step count.", min=0)] = 6000,
    correction_seeds: Annotated[
        int, typer.Option(help="Train small networks on this many seeds to correct each step.", min=0, max=10_000)
    ] = 0,
    settings: options.SettingsOption = None,
    lora: options.LoraOption = None,
    plan_dir: options.PlanDirOption = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "fp32",
    cache_dir: options.CacheDirOption = None,
    max_device_memory: options.MaxDeviceMemoryOption = None,
    quantization: options.QuantizationOption = "none",
) -> None:
    """Fit plans: sampler coefficients that need fewer steps for the same images. `serve` loads them automatically."""
    from sigmaserve.service.inputs.model_defaults import parse_model_defaults

    with options.exit_on_setup_error():
        step_counts = _parse_step_counts(steps)
        if correction_seeds and step_counts[-1] > _MAX_CORRECTED_STEPS:
            raise SetupError(f"--correction-seeds requires --steps up to {_MAX_CORRECTED_STEPS}, not {step_counts[-1]}")
        compute = options.get_compute_config(device, precision, False, cache_dir, max_device_memory)
        specs = options.get_model_specs(models, settings, lora, no_safety_checker=True, quantization=quantization)
        config = parse_model_defaults(ServerConfig(specs, plan_dir=plan_dir or get_default_plan_dir(), compute=compute))

        from sigmaserve.cli.calibrate_run import calibrate_model

        for name in config.models:
            calibrate_model(config, name, step_counts, effort, correction_seeds)
