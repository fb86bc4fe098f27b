"""The entry point of `python -m sigmaserve` and `torchrun -m sigmaserve`."""

from sigmaserve.cli import app

app(prog_name="sigmaserve")
