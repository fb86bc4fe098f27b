"""Options and error handling that several commands share."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sigmaserve.config import DEFAULT_MODEL, ComputeConfig, Offload, PrecisionChoice, split_list
from sigmaserve.logs import configure_logging, log_unexpected_cause
from sigmaserve_models.spec import ModelSpec, Quantization
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.named_files import resolve_directory


def create_option(name: str, help_text: str, panel: str, **kwargs: Any) -> Any:
    """Declare the option `--<name>`, which falls back to the environment variable SIGMASERVE_<NAME>."""
    variable = f"SIGMASERVE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=help_text, envvar=variable, rich_help_panel=panel, **kwargs)


ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[MODEL]...",
        help="Hugging Face ids, diffusers directories, or .safetensors or .gguf files. "
        "NAME=MODEL sets the served name. Falls back to the comma-separated SIGMASERVE_MODELS.",
        show_default=DEFAULT_MODEL,
    ),
]
SettingsOption = Annotated[Path | None, create_option("settings", "A TOML file with one table per model.", "Models")]
LoraOption = Annotated[
    list[str] | None,
    create_option("lora", "A LoRA to merge into the first model. Repeatable.", "Models", metavar="FILE[:SCALE]"),
]
LoraDirOption = Annotated[Path | None, create_option("lora-dir", "The LoRAs that requests may name.", "Models")]
ControlNetDirOption = Annotated[
    Path | None, create_option("controlnet-dir", "The ControlNets that requests may name.", "Models")
]
QuantizationOption = Annotated[
    Quantization, create_option("quantization", "Quantize the denoiser at load.", "Compute", case_sensitive=False)
]
MaxDeviceMemoryOption = Annotated[
    float | None,
    create_option(
        "max-device-memory", "The memory budget of each device.", "Compute", metavar="GB", show_default="what is free"
    ),
]
OffloadOption = Annotated[
    Offload,
    create_option("offload", "auto keeps in host memory what exceeds the budget.", "Compute", case_sensitive=False),
]
PlanDirOption = Annotated[Path | None, create_option("plan-dir", "The directory of calibrated plans.", "Models")]
NoSafetyCheckerOption = Annotated[bool, create_option("no-safety-checker", "Disable the safety checker.", "Models")]
DeviceOption = Annotated[str, create_option("device", "auto, cpu, cuda, or a list with one per worker.", "Compute")]
PrecisionOption = Annotated[
    PrecisionChoice,
    create_option("precision", "auto selects the fastest numerically safe dtype.", "Compute", case_sensitive=False),
]
DeterministicOption = Annotated[
    bool, create_option("deterministic", "On CUDA, make the output independent of the rest of the batch.", "Compute")
]
CacheDirOption = Annotated[Path | None, create_option("cache-dir", "The cache of converted networks.", "Compute")]


@contextlib.contextmanager
def exit_on_setup_error() -> Iterator[None]:
    """Configure logging, and turn a `SetupError` into one log line and exit code 1."""
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack σ or the characters of a prompt.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except SetupError as error:
        log_unexpected_cause(error)
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None


def get_model_sources(entries: list[str] | None) -> Sequence[str]:
    return entries or split_list(os.environ.get("SIGMASERVE_MODELS", ""))


def get_model_specs(
    entries: list[str] | None,
    settings_path: Path | None,
    loras: list[str] | None,
    no_safety_checker: bool,
    quantization: Quantization = "none",
) -> dict[str, ModelSpec]:
    """Return the models that the options select, by served name."""
    from sigmaserve.settings_file import resolve_model_specs

    sources = get_model_sources(entries)
    return resolve_model_specs(sources, settings_path, loras or (), not no_safety_checker, quantization)


def get_compute_config(
    device: str,
    precision: PrecisionChoice,
    deterministic: bool,
    cache_dir: Path | None,
    max_device_memory: float | None = None,
    offload: Offload = "auto",
    lora_dir: Path | None = None,
    controlnet_dir: Path | None = None,
) -> ComputeConfig:
    devices, cache_dir = split_list(device.lower()), cache_dir or ComputeConfig().cache_dir
    directories = resolve_directory("--lora-dir", lora_dir), resolve_directory("--controlnet-dir", controlnet_dir)
    return ComputeConfig(devices, precision, deterministic, cache_dir, max_device_memory, offload, *directories)
