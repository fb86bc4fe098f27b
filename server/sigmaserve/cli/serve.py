"""`sigmaserve serve` and `sigmaserve fetch`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sigmaserve.cli import options
from sigmaserve.config import (
    JobConfig,
    Limits,
    ServerConfig,
    get_default_plan_dir,
    parse_origin,
    parse_root_path,
    split_list,
)
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.named_files import resolve_directory

_network_option = partial(options.create_option, panel="Network")
_limit_option = partial(options.create_option, panel="Limits")
_job_option = partial(options.create_option, panel="Jobs")


def serve(
    models: options.ModelsArgument = None,
    settings: options.SettingsOption = None,
    lora: options.LoraOption = None,
    model_dir: Annotated[
        Path | None, options.create_option("model-dir", "Further models, which load on first use.", "Models")
    ] = None,
    lora_dir: options.LoraDirOption = None,
    controlnet_dir: options.ControlNetDirOption = None,
    plan_dir: options.PlanDirOption = None,
    no_safety_checker: options.NoSafetyCheckerOption = False,
    host: Annotated[str, _network_option("host", "A non-loopback address requires an API key.")] = ServerConfig.host,
    port: Annotated[int, _network_option("port", "0 selects a free port.", min=0, max=65535)] = ServerConfig.port,
    api_key: Annotated[str, _network_option("api-key", "The bearer token that clients must send.")] = "",
    api_keys: Annotated[Path | None, _network_option("api-keys", "A TOML file with one table per tenant.")] = None,
    no_auth: Annotated[bool, _network_option("no-auth", "Allow a non-loopback --host with no API key.")] = False,
    allow_host: Annotated[str, _network_option("allow-host", "Comma-separated host names to accept on loopback.")] = "",
    cors_origin: Annotated[
        list[str] | None, _network_option("cors-origin", "An origin whose pages may call the API. Repeatable.")
    ] = None,
    root_path: Annotated[str, _network_option("root-path", "The prefix under which a proxy serves the API.")] = "",
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "auto",
    deterministic: options.DeterministicOption = False,
    cache_dir: options.CacheDirOption = None,
    max_device_memory: options.MaxDeviceMemoryOption = None,
    offload: options.OffloadOption = "auto",
    quantization: options.QuantizationOption = "none",
    warmup_size: Annotated[
        list[str] | None, options.create_option("warmup-size", "A WxH to prepare at load. Repeatable.", "Models")
    ] = None,
    max_steps: Annotated[int, _limit_option("max-steps", "Maximum steps per request.", min=1)] = Limits.max_steps,
    max_images: Annotated[int, _limit_option("max-images", "Maximum images per request.", min=1)] = Limits.max_images,
    max_queue: Annotated[int, _limit_option("max-queue", "Maximum queued images.", min=0)] = Limits.max_queue,
    max_wait: Annotated[float, _limit_option("max-wait", "Maximum queue time in seconds.", min=0)] = Limits.max_wait,
    max_body_mb: Annotated[int, _limit_option("max-body-mb", "Maximum body size in MB.", min=1)] = Limits.max_body_mb,
    max_memory_mb: Annotated[
        int, _limit_option("max-memory-mb", "Memory in MB for the inputs and outputs of all open requests.", min=1)
    ] = Limits.max_memory_mb,
    max_connections: Annotated[
        int, _limit_option("max-connections", "Maximum open connections.", min=16)
    ] = Limits.max_connections,
    client_timeout: Annotated[
        float, _limit_option("client-timeout", "Seconds for a client to send a request or read a response.", min=1)
    ] = Limits.client_timeout,
    hang_timeout: Annotated[
        float, _limit_option("hang-timeout", "Heartbeat timeout of a worker in seconds, plus its step time.", min=1)
    ] = Limits.hang_timeout,
    drain_timeout: Annotated[
        float, _limit_option("drain-timeout", "Seconds to finish accepted requests after SIGTERM.", min=0)
    ] = Limits.drain_timeout,
    load_timeout: Annotated[
        float, _limit_option("load-timeout", "Seconds for a model to load while the server runs.", min=1)
    ] = Limits.load_timeout,
    job_store: Annotated[
        str, _job_option("job-store", "sqlite:///FILE, postgresql://... or none.", show_default="a SQLite file")
    ] = "",
    job_store_mb: Annotated[int, _job_option("job-store-mb", "Maximum stored data in MB.", min=1)] = JobConfig.max_mb,
    job_ttl: Annotated[float, _job_option("job-ttl", "Seconds to keep a job that has ended.", min=1)] = JobConfig.ttl,
    job_lease: Annotated[
        float, _job_option("job-lease", "Seconds until a silent replica's jobs are taken over.", min=2)
    ] = JobConfig.lease,
) -> None:
    """Serve image generation over HTTP."""
    from sigmaserve.api.server import run_server
    from sigmaserve.settings_file import parse_sizes, resolve_settings

    with options.exit_on_setup_error():
        model_dir, sources = resolve_directory("--model-dir", model_dir), options.get_model_sources(models)
        sizes = parse_sizes("--warmup-size", warmup_size or ())
        default_spec = ModelSpec(
            "", safety_checker=not no_safety_checker, quantization=quantization, warmup_sizes=sizes
        )
        specs, model_settings = resolve_settings(sources, settings, lora or (), default_spec, model_dir)
        config = ServerConfig(
            models=specs,
            model_dir=model_dir,
            model_settings=model_settings,
            default_spec=default_spec,
            host=host.strip().strip("[]"),
            port=port,
            api_key=api_key.strip() or None,
            api_keys=api_keys and api_keys.expanduser().absolute(),
            no_auth=no_auth,
            allowed_hosts=split_list(allow_host),
            cors_origins=tuple(map(parse_origin, split_list(",".join(cors_origin or ())))),
            root_path=parse_root_path(root_path),
            plan_dir=plan_dir or get_default_plan_dir(),
            compute=options.get_compute_config(
                device, precision, deterministic, cache_dir, max_device_memory, offload, lora_dir, controlnet_dir
            ),
            jobs=JobConfig(job_store.strip(), job_ttl, job_lease, job_store_mb),
            limits=Limits(
                max_steps=max_steps,
                max_images=max_images,
                max_queue=max_queue,
                max_wait=max_wait,
                max_body_mb=max_body_mb,
                max_memory_mb=max_memory_mb,
                max_connections=max_connections,
                client_timeout=client_timeout,
                hang_timeout=hang_timeout,
                drain_timeout=drain_timeout,
                load_timeout=load_timeout,
            ),
        )
        run_server(config)


def fetch(
    models: options.ModelsArgument = None,
    settings: options.SettingsOption = None,
    no_safety_checker: options.NoSafetyCheckerOption = False,
    precision: options.PrecisionOption = "auto",
) -> None:
    """Download every file that the models need, so that `serve` can start offline."""
    from sigmaserve_models.loader.load import fetch_model

    with options.exit_on_setup_error():
        for name, spec in options.get_model_specs(models, settings, None, no_safety_checker).items():
            fetch_model(spec, prefer_fp16=precision != "fp32")
            typer.echo(f"All files of {name} are on disk.")
