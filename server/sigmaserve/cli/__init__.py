"""The `sigmaserve` command. Commands import numpy, pydantic and torch lazily, which keeps `--help` fast."""

import typer

from sigmaserve.cli import calibrate, doctor, evaluate, generate, inspect, serve, sweep, train

app = typer.Typer(
    help="An inference server for diffusion image generation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(serve.fetch)
app.command()(inspect.inspect)
app.command()(generate.generate)
app.command()(evaluate.evaluate)
app.command()(sweep.sweep)
app.command()(calibrate.calibrate)
app.command()(train.train)
app.command()(doctor.doctor)
