"""Runs the CUDA tests and the benchmarks on the first GPU, with random weights, and prints a summary.

The default stages are limited to ten minutes in total, which is meant for an H100. This module imports only the
standard library, and sigmaserve need not be installed: the stages run in a temporary virtual environment that sees
this checkout and this interpreter's packages.
"""

import argparse
import contextlib
import importlib.metadata
import math
import os
import re
import shlex
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PASSED = "passed"

_DEFAULT_STAGES_TIMEOUT = 570
_INTERRUPT_TIMEOUT = 8
_TEST_REQUIREMENTS = ("aiohttp", "hypothesis", "pytest", "pytest-xdist", "scipy")
_NEVER_INSTALLED = ("torch", "openvino")  # torch is the machine's own, and OpenVINO serves only the CPU.
_DEVICE_PROBE = """
import torch
assert torch.cuda.is_available(), f"torch {torch.__version__} finds no CUDA device"
print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
"""


class Stage(NamedTuple):
    name: str
    timeout: float  # In seconds.
    arguments: str  # For the Python interpreter.


_PYTEST = "-m pytest --verbose --tb=short --durations=5"
_CUDA_TESTS = "tests/runners tests/integration/test_cuda_server.py"
_SPEED = "-m benchmarks.speed --device cuda:0 --random-weights"
_TEXT = "-m benchmarks.text --device cuda:0 --clients 1 16 --requests-per-client 2"
DEFAULT_STAGES = [
    Stage("doctor", 150, "-m sigmaserve doctor --device cuda:0"),
    Stage("cuda-tests", 300, f"{_PYTEST} --numprocesses 8 -m cuda {_CUDA_TESTS}"),  # Compilation dominates.
    Stage("module-tests", 120, f"{_PYTEST} tests/modules"),
    Stage("speed", 420, f"{_SPEED} --rounds 2 --peer-batches 512"),
    Stage("sd15", 300, f"{_TEXT} sd15 --peers plain"),
]
FULL_STAGES = [
    Stage("speed-full", 1800, _SPEED),
    Stage("bulk", 900, "-m benchmarks.bulk --device cuda:0 --random-weights"),
    Stage("training", 900, "-m benchmarks.training --device cuda:0 --image-sizes 32 64"),
    Stage("offload", 3600, "-m benchmarks.offload sdxl flux qwen_image"),
    Stage("quantization", 600, "-m benchmarks.quantization --gpu"),
    Stage("loras", 1800, "-m benchmarks.loras sdxl --device cuda:0 --steps 20 --images 16"),
    Stage("shapes", 900, "-m benchmarks.shapes sd15_checked"),
    Stage("shapes-flux", 1800, "-m benchmarks.shapes flux --clients 1"),
    Stage("sd15-tuned", 3600, f"{_TEXT} sd15"),
    Stage("sdxl", 3600, f"{_TEXT} sdxl"),
    Stage("flux", 5400, f"{_TEXT} flux"),
]


def create_environment(directory: Path) -> Path:
    """Create a virtual environment with sigmaserve's sources, metadata and command. Return its interpreter.

    It inherits `sys.path`. `system_site_packages` would miss the packages of a parent virtual environment.
    """
    venv.create(directory, symlinks=True)
    python, site_packages = directory / "bin/python", _get_site_packages(directory)
    paths = [str(ROOT / "server"), str(ROOT / "models"), *filter(os.path.isdir, sys.path)]
    (site_packages / "parent.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in paths))
    metadata = site_packages / f"sigmaserve-{PROJECT['version']}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: sigmaserve\nVersion: {PROJECT['version']}\n")
    command = python.with_name("sigmaserve")
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -m sigmaserve "$@"\n')
    command.chmod(0o755)
    return python


def find_missing_requirements() -> list[str]:
    """Return the requirements of which this interpreter has no version."""
    missing = []
    for requirement in (*PROJECT["dependencies"], *_TEST_REQUIREMENTS):
        name = re.match(r"[\w.-]+", requirement)[0]
        if name not in _NEVER_INSTALLED and not any(importlib.metadata.distributions(name=name)):
            missing.append(requirement)
    return missing


def run_stages(python: Path, stages: Sequence[Stage], total_timeout: float = math.inf) -> bool:
    """Run every stage, even after a failure, and print a summary. Return whether all of them passed."""
    deadline, results, summary = time.monotonic() + total_timeout, [], []
    for stage in stages:
        print(f"\n=== {stage.name}: python {stage.arguments}", flush=True)
        start = time.monotonic()
        if start < deadline:
            results.append(_run_command([python, *shlex.split(stage.arguments)], min(stage.timeout, deadline - start)))
        else:
            results.append(f"not run: the total timeout of {total_timeout:.0f} s expired; use --only {stage.name}")
        summary.append(f"{stage.name:<14}{time.monotonic() - start:5.0f} s  {results[-1]}")
        print(f"=== {summary[-1]}", flush=True)
    print("\n=== Summary", *summary, sep="\n", flush=True)
    return all(result == PASSED for result in results)


def _run_command(command: list[str | Path], timeout: float) -> str:
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        try:
            exit_code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            _stop_process_tree(process)
            return f"timed out after {timeout:.0f} s"
    return PASSED if exit_code == 0 else f"failed with exit code {exit_code}"


def _stop_process_tree(process: subprocess.Popen) -> None:
    """Send SIGINT, so that pytest reports its failures, and then kill every descendant, so that none keeps VRAM."""
    import psutil

    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_INTERRUPT_TIMEOUT)
    for target in (process, *descendants):
        with contextlib.suppress(psutil.NoSuchProcess):
            target.kill()


def _get_site_packages(environment_directory: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment_directory)}))


def main() -> None:
    stages = {stage.name: stage for stage in (*DEFAULT_STAGES, *FULL_STAGES)}
    parser = argparse.ArgumentParser(description=__doc__)
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--full", action="store_true", help="also run the long benchmarks")
    selection.add_argument("--only", nargs="+", choices=stages, metavar="STAGE", help=f"any of: {', '.join(stages)}")
    parser.add_argument("--timeout-factor", type=float, default=1, help="multiplies every timeout, for a slower GPU")
    parser.add_argument("--install-missing", action="store_true", help="pip-install absent dependencies, never torch")
    options = parser.parse_args()
    names = options.only or (stages if options.full else [stage.name for stage in DEFAULT_STAGES])
    selected = [stages[name]._replace(timeout=stages[name].timeout * options.timeout_factor) for name in names]
    total_timeout = math.inf if options.only or options.full else _DEFAULT_STAGES_TIMEOUT * options.timeout_factor
    # A shell's background job ignores SIGINT, and the stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as directory:
        python = create_environment(Path(directory))
        if subprocess.run([python, "-c", _DEVICE_PROBE]).returncode:
            sys.exit(f"gpu-check needs a CUDA build of torch in {sys.executable}, and a GPU")
        if missing := find_missing_requirements():
            print(f"Not installed: {', '.join(missing)}", flush=True)
            if options.install_missing:
                subprocess.run([python, "-m", "pip", "install", "--quiet", "--retries", "1", *missing])
                site.addsitedir(str(_get_site_packages(Path(directory))))  # For psutil.
        sys.exit(0 if run_stages(python, selected, total_timeout) else 1)


if __name__ == "__main__":
    main()
