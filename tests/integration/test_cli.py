"""The `sigmaserve` command's help."""

import subprocess
import sys

import pytest

from testing.server import get_environment


@pytest.mark.parametrize(
    "command", [[], ["serve"], ["fetch"], ["inspect"], ["generate"], ["calibrate"], ["train"], ["doctor"]], ids=str
)
def test_help_imports_no_heavy_dependency(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "sigmaserve", *command, "--help"]
    result = subprocess.run(arguments, env=get_environment(), capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"numpy", "torch", "fastapi", "sigmaserve.service"}
    assert command or "pydantic" not in modules  # Typer itself imports pydantic to parse a subcommand's options.
