"""The options of `sigmaserve inspect`. `inspect_run.py` has the code that imports torch."""

from typing import Annotated

import typer

from sigmaserve.cli import options


def inspect(
    model: Annotated[str, typer.Argument(metavar="FILE_OR_MODEL", help="A weight file, a directory or a Hub id.")],
    settings: options.SettingsOption = None,
    lora: options.LoraOption = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = "auto",
    max_device_memory: options.MaxDeviceMemoryOption = None,
    offload: options.OffloadOption = "auto",
    quantization: options.QuantizationOption = "none",
) -> None:
    """Say what a file or model is, what was detected or assumed, and the memory that it needs. No weights are loaded.

    With --max-device-memory, it plans for a GPU with bf16 and that much free memory, unless --device is cpu.
    """
    with options.exit_on_setup_error():
        compute = options.get_compute_config(device, precision, False, None, max_device_memory, offload)

        from sigmaserve.cli.inspect_run import print_report, select_spec

        print_report(select_spec(model, settings, lora or [], quantization), compute)
