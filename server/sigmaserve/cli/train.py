"""The options of `sigmaserve train`. `train_run.py` has the code that imports torch."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from sigmaserve.cli.options import DeviceOption, PrecisionOption, exit_on_setup_error, get_compute_config
from sigmaserve_models.training.config import NoiseName, TrainedPrediction, TrainingConfig, Weighting
from sigmaserve_models.utils.errors import SetupError


def _noise_option(help_text: str, show_default: str | bool = True, **kwargs: Any) -> Any:
    return typer.Option(help=help_text, show_default=show_default, rich_help_panel="Noise and loss", **kwargs)


def _run_option(help_text: str, show_default: str | bool = True, **kwargs: Any) -> Any:
    return typer.Option(help=help_text, show_default=show_default, rich_help_panel="Run", **kwargs)


def train(
    context: typer.Context,
    images: Annotated[Path, typer.Argument(help="A directory of images, or an .npz file.")],
    out: Annotated[Path, typer.Option(help="The .safetensors file to write. Rerun the command to resume.")],
    init: Annotated[str | None, typer.Option(help="A pixel-space model to fine-tune.", metavar="MODEL")] = None,
    lora_rank: Annotated[int | None, typer.Option(help="Train a LoRA for --init.", min=1, max=512, metavar="R")] = None,
    classes: Annotated[bool, typer.Option("--classes", help="Use subdirectories or .npz labels as classes.")] = False,
    size: Annotated[str | None, typer.Option(help="For example 32 or 48x32.", show_default="median, up to 64")] = None,
    flip: Annotated[bool, typer.Option("--flip", help="Flip images horizontally at random.")] = False,
    steps: Annotated[int, _run_option("The number of optimizer steps.", min=1)] = TrainingConfig.steps,
    batch_size: Annotated[int | None, _run_option("Images per process.", "32, or 128 on CUDA", min=1)] = None,
    learning_rate: Annotated[float | None, _run_option("The peak learning rate.", "by network width")] = None,
    network_width: Annotated[int | None, _run_option("Channels at full resolution.", "by image size", min=16)] = None,
    seed: Annotated[int, _run_option("Seeds the weights and the batches.", min=0, max=2**32 - 1)] = TrainingConfig.seed,
    checkpoint_seconds: Annotated[float, _run_option("The maximum interval between checkpoints.", min=0)] = 120,
    prediction: Annotated[
        TrainedPrediction | None, _noise_option("The network's prediction type.", "edm", case_sensitive=False)
    ] = None,
    weighting: Annotated[
        Weighting, _noise_option("The loss weighting over σ.", case_sensitive=False)
    ] = TrainingConfig.weighting,
    noise: Annotated[NoiseName, _noise_option("The distribution of σ.", case_sensitive=False)] = TrainingConfig.noise,
    log_mean: Annotated[float | None, _noise_option("The mean of ln σ in lognormal.", "-0.4", min=-10, max=10)] = None,
    log_std: Annotated[float | None, _noise_option("The std of ln σ in lognormal.", "1.6", min=0.1, max=100)] = None,
    shift: Annotated[float | None, _noise_option("The median σ of cosine.", "1")] = None,
    rho: Annotated[float | None, _noise_option("ρ of karras.", "7", min=0.1, max=100)] = None,
    sigma_min: Annotated[float | None, _noise_option("The minimum σ.", "0.002")] = None,
    sigma_max: Annotated[float | None, _noise_option("The maximum σ.", "80")] = None,
    sigma_data: Annotated[float | None, _noise_option("The images' root mean square.", "measured")] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Train or fine-tune a denoiser on images. `serve`, `generate` and `calibrate` load the result."""
    with exit_on_setup_error():
        # Every field has an option of the same name.
        values = {field.name: context.params[field.name] for field in dataclasses.fields(TrainingConfig)}
        values["size"] = None if size is None else _parse_size(size)
        config = TrainingConfig(**values)

        from sigmaserve.cli.train_run import run_training

        compute = get_compute_config(device, precision, deterministic=False, cache_dir=None)
        run_training(images.expanduser(), out.expanduser(), config, compute, checkpoint_seconds)


def _parse_size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"\s*([1-9]\d{0,3})\s*(?:[xX×]\s*([1-9]\d{0,3})\s*)?", text)
    if not sides:
        raise SetupError(f"--size must be SIDE or WIDTHxHEIGHT, such as 32 or 48x32; got {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])
