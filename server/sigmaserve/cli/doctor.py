"""The options of `sigmaserve doctor`. Heavy imports are deferred, so that `--help` is fast."""

import logging

import typer

from sigmaserve.cli import options


def doctor(device: options.DeviceOption = "auto", precision: options.PrecisionOption = "auto") -> None:
    """Check the driver, the GPUs, torch and the compiler, then run a self-test on tiny models. Downloads nothing."""
    with options.exit_on_setup_error():
        from sigmaserve.cli.doctor_run import run_doctor

        logging.getLogger("sigmaserve").setLevel(logging.WARNING)  # Progress lines would interrupt the report.
        if not run_doctor(options.get_compute_config(device, precision, deterministic=False, cache_dir=None)):
            raise typer.Exit(1)
