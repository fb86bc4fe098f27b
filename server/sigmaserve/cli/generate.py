"""`sigmaserve generate`."""

import re
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from sigmaserve.cli import options
from sigmaserve.config import DEFAULT_MODEL, ServerConfig, get_default_plan_dir
from sigmaserve.errors import FieldError
from sigmaserve_models.utils.errors import SetupError, format_option

_LOCAL_ONLY_OPTIONS = (
    *("settings", "lora", "lora_dir", "controlnet_dir", "plan_dir", "no_safety_checker"),
    *("device", "precision", "deterministic", "quantization", "max_device_memory", "offload"),
)


def _field(help_text: str, *names: str, **kwargs: Any) -> Any:
    """Declare the option of a request field. Its value stays a string, so that the request parser validates it."""
    return typer.Option(*names, help=help_text, rich_help_panel="Request", **kwargs)


def generate(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The output directory. Rerun the command to resume.")],
    model: Annotated[
        str | None, typer.Argument(help="As for serve; with --server, a served name.", show_default=DEFAULT_MODEL)
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="For example 0-49999 or 3,7,10-12.", show_default="0")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Plain lines, CSV, TSV or JSON Lines. Each row runs for every seed.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The prompts file's encoding, such as cp1252 or gbk.", show_default="UTF-8")
    ] = None,
    npz: Annotated[bool, typer.Option(help="Also write all images as one array, for FID tools.")] = True,
    server: Annotated[
        list[str] | None, typer.Option(help="Use this server. Repeatable.", metavar="URL", rich_help_panel="Servers")
    ] = None,
    api_key: Annotated[str, options.create_option("api-key", "The servers' API key.", "Servers")] = "",
    retry_timeout: Annotated[
        float,
        typer.Option("--patience", help="Seconds to retry unreachable servers.", min=0, rich_help_panel="Servers"),
    ] = 600,
    settings: options.SettingsOption = None,
    lora: options.LoraOption = None,
    lora_dir: options.LoraDirOption = None,
    controlnet_dir: options.ControlNetDirOption = None,
    plan_dir: options.PlanDirOption = None,
    no_safety_checker: options.NoSafetyCheckerOption = False,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "auto",
    deterministic: options.DeterministicOption = False,
    quantization: options.QuantizationOption = "none",
    max_device_memory: options.MaxDeviceMemoryOption = None,
    offload: options.OffloadOption = "auto",
    cache_dir: options.CacheDirOption = None,
    # The fields of `GenerateRequest`, which is too slow to import for `--help`. `_read_request_fields` collects them.
    prompt: Annotated[str | None, _field("The prompt, for a text-conditioned model.")] = None,
    negative_prompt: Annotated[str | None, _field("The prompt that guidance (CFG) steers away from.")] = None,
    prompt_syntax: Annotated[str | None, _field("weighted (the default), a1111, or literal for plain text.")] = None,
    clip_skip: Annotated[str | None, _field("The CLIP layer: 1 is the last, 2 the one before.")] = None,
    loras: Annotated[
        list[str] | None, _field("LoRAs from --lora-dir, as in style:0.8,detail. Repeatable.", metavar="NAME[:SCALE]")
    ] = None,
    class_label: Annotated[str | None, _field("An index or name. Default: the seed modulo the class count.")] = None,
    guidance: Annotated[str | None, _field("The guidance (CFG) scale. Default: the model's.")] = None,
    guidance_scale: Annotated[str | None, _field("--guidance as the model's diffusers pipeline defines it.")] = None,
    true_cfg_scale: Annotated[str | None, _field("The CFG scale, never a distilled one. 1 disables CFG.")] = None,
    guidance_rescale: Annotated[str | None, _field("Counters the overexposure of CFG, from 0 to 1.")] = None,
    guidance_interval: Annotated[
        str | None, _field("The sigmas between which CFG applies.", metavar="LOW,HIGH")
    ] = None,
    step_cache: Annotated[str | None, _field("The threshold for reusing a transformer's blocks; 0 is off.")] = None,
    n: Annotated[str | None, _field("The number of images, instead of --seeds.")] = None,
    seed: Annotated[str | None, _field("The first seed, instead of --seeds. -1 is random.")] = None,
    width: Annotated[str | None, _field("A multiple of the model's stride, up to twice the native width.")] = None,
    height: Annotated[str | None, _field("A multiple of the model's stride, up to twice the native height.")] = None,
    steps: Annotated[str | None, _field("The number of sampling steps.")] = None,
    sampler: Annotated[str | None, _field("auto uses a calibrated plan or the baseline sampler.")] = None,
    schedule: Annotated[str | None, _field("The spacing of the sigmas.", "--schedule", "--scheduler")] = None,
    rho: Annotated[str | None, _field("ρ of the karras schedule; 7 by default.")] = None,
    sigma_min: Annotated[str | None, _field("The last sigma before 0. Default: the model's minimum.")] = None,
    sigma_max: Annotated[str | None, _field("The first sigma. Default: the model's maximum.")] = None,
    shift: Annotated[str | None, _field("Shifts the cosine and flow schedules toward high noise.")] = None,
    log_mean: Annotated[str | None, _field("The mean of ln σ in lognormal; −1.2 by default.")] = None,
    log_std: Annotated[str | None, _field("The standard deviation of ln σ in lognormal; 1.2 by default.")] = None,
    sigmas: Annotated[str | None, _field("Decreasing sigmas, instead of --steps and --schedule.")] = None,
    eta: Annotated[str | None, _field("η, the noise added by ddim (default 0) and the SDE samplers (1).")] = None,
    variance: Annotated[str | None, _field("The step variance of ddpm. large needs hundreds of steps.")] = None,
    s_churn: Annotated[str | None, _field("The amount of churn in euler and heun; 0 by default.")] = None,
    s_tmin: Annotated[str | None, _field("The minimum sigma at which churn applies.")] = None,
    s_tmax: Annotated[str | None, _field("The maximum sigma at which churn applies.")] = None,
    s_noise: Annotated[str | None, _field("The scale of the churn noise; 1 by default.")] = None,
    plan: Annotated[str | None, _field("The id of a calibrated plan.")] = None,
    clip: Annotated[bool | None, _field("Clamp each denoised sample to the data range.")] = None,
    image: Annotated[str | None, _field("The source image for img2img or inpainting.", metavar="FILE")] = None,
    strength: Annotated[str | None, _field("The denoising strength: 0.8 by default, 1 with a mask.")] = None,
    mask: Annotated[str | None, _field("The inpainting mask. White is repainted.", metavar="FILE")] = None,
    reference_images: Annotated[
        list[str] | None, _field("An image for an instruction-editing model. Repeatable.", metavar="FILE")
    ] = None,
    controlnets: Annotated[
        list[str] | None,
        _field(
            "From --controlnet-dir. Further keys: scale, start, end, mode. Repeatable.", metavar="name=…,image=FILE"
        ),
    ] = None,
    noise: Annotated[str | None, _field("The initial noise: a safetensors tensor named noise.", metavar="FILE")] = None,
    blend_seed: Annotated[str | None, _field("Interpolate the initial noise toward this seed's.")] = None,
    blend: Annotated[str | None, _field("The interpolation fraction toward --blend-seed; 0.5 by default.")] = None,
    format: Annotated[str | None, _field("The output file format; png by default.")] = None,
    file_quality: Annotated[str | None, _field("For jpeg (95 by default) and webp (lossless by default).")] = None,
    metadata: Annotated[str | None, _field("What each file stores. The default, settings, omits the prompts.")] = None,
    timeout: Annotated[str | None, _field("The deadline of each request, in seconds.")] = None,
) -> None:
    """Generate images into a directory, on this machine's devices or on servers."""
    import uvloop

    from sigmaserve.bulk.clients import open_service_client
    from sigmaserve.bulk.config import BulkConfig
    from sigmaserve.bulk.http_client import open_http_client
    from sigmaserve.bulk.prompts import read_prompts
    from sigmaserve.bulk.runner import run_bulk

    run = context.obj or run_bulk  # `sweep` passes its own.
    with options.exit_on_setup_error():
        seed_ranges = _parse_seed_options(seeds, seed, n)
        fields = _read_request_fields(context.params) | ({"model": model} if server else {})
        rows = read_prompts(prompts.expanduser(), encoding) if prompts else None
        config = BulkConfig(fields, seed_ranges, out.expanduser(), rows, npz, retry_timeout)
        if server:
            _reject_local_options(context)
            uvloop.run(run(config, open_http_client(server, api_key.strip())))
        else:
            specs = options.get_model_specs([model] if model else None, settings, lora, no_safety_checker, quantization)
            name, spec = next(iter(specs.items()))
            compute = options.get_compute_config(
                device, precision, deterministic, cache_dir, max_device_memory, offload, lora_dir, controlnet_dir
            )
            server_config = ServerConfig({name: spec}, plan_dir=plan_dir or get_default_plan_dir(), compute=compute)
            uvloop.run(run(config, open_service_client(server_config)))


def _parse_seed_options(seeds: str | None, seed: str | None, n: str | None) -> list[range]:
    from sigmaserve.bulk.config import parse_seeds

    if seeds is not None:
        if seed or n:
            raise SetupError("--seeds cannot be combined with --seed or --n")
        return parse_seeds(seeds)
    seed, n = seed or "0", n or "1"
    if seed.strip() == "-1":
        seed = str(secrets.randbelow(2**31))
    if not all(text.strip().isdecimal() and len(text) < 19 for text in (seed, n)):
        raise SetupError("--seed and --n must be non-negative integers of at most 18 digits")
    return [range(int(seed), int(seed) + int(n))]


def _read_request_fields(params: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that all requests share."""
    from sigmaserve.service.inputs.schemas import GenerateRequest

    names = (name for name in GenerateRequest.model_fields if name not in ("model", "seed", "n", "stream"))
    return {name: convert_option(name, params[name]) for name in names if params[name] not in (None, (), [])}


def convert_option(name: str, value: Any) -> Any:
    """Return the request field for an option's text, or its list of texts. A file's path becomes its bytes."""
    from sigmaserve.bulk.rows import split_sigmas
    from sigmaserve.service.inputs.lora_syntax import parse_lora_list
    from sigmaserve.service.inputs.parser import map_files
    from sigmaserve.service.inputs.schemas import SIGMA_LIST_FIELDS

    if name in SIGMA_LIST_FIELDS:
        value = split_sigmas(value)
    elif name == "controlnets":
        value = list(map(_parse_controlnet, value))
    elif name == "loras":
        try:
            value = [lora for text in value for lora in parse_lora_list(text)]
        except FieldError as error:
            raise SetupError(str(error)) from None
    return map_files(name, value, lambda _, path: _read_file(path))


def _parse_controlnet(text: str) -> dict[str, str]:
    """Only a comma before `KEY=` separates, so a name or a path may have one."""
    pairs = [item.partition("=") for item in re.split(r",\s*(?=\w+=)", text)]
    entry = {key.strip(): value for key, _, value in pairs}
    if len(entry) < len(pairs) or not entry.keys() >= {"name", "image"}:
        raise SetupError(f"--controlnets takes each key once, as in name=canny,image=edges.png,scale=0.8; got {text!r}")
    return entry


def _read_file(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None


def _reject_local_options(context: typer.Context) -> None:
    """Only the command line is checked, because the environment may configure a server on this machine."""
    for name in _LOCAL_ONLY_OPTIONS:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise SetupError(f"{format_option(name)} configures local workers and cannot be combined with --server")
