"""`sigmaserve sweep`."""

import csv
import inspect
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sigmaserve.cli import options
from sigmaserve.cli.evaluate import DEFAULT_FEATURE_MODEL, FeaturesOption, ResolutionOption
from sigmaserve.cli.generate import convert_option, generate
from sigmaserve_models.utils.errors import SetupError

_REPEATABLE_FIELDS = ("loras", "reference_images", "controlnets")


def sweep(
    context: typer.Context,
    *,
    grid: Annotated[
        list[str], typer.Option(help="A request field and its values. Repeatable.", metavar="FIELD=VALUE,VALUE")
    ],
    reference: Annotated[Path | None, typer.Option(help="Score each cell against these images.")] = None,
    features: FeaturesOption = DEFAULT_FEATURE_MODEL,
    resolution: ResolutionOption = None,
    **arguments: Any,
) -> None:
    """Generate the same seeds for each cell of a grid. Write a CSV, a plot and an image grid."""
    from sigmaserve.research.sweep import run_sweep

    with options.exit_on_setup_error():
        axes, evaluator = _parse_grid(grid), None
        if reference:
            from sigmaserve.research.evaluator import EvaluationConfig, Evaluator

            compute = options.get_compute_config(arguments["device"], "fp32", False, arguments["cache_dir"])
            evaluator = Evaluator(EvaluationConfig(reference, features, resolution, compute.devices, compute.cache_dir))
    context.obj = partial(run_sweep, axes, evaluator)
    generate(context, **arguments)


def _parse_grid(entries: list[str]) -> dict[str, dict[str, Any]]:
    """The values are one line of CSV, so one with a comma is quoted. An empty one leaves its field unset."""
    from sigmaserve.service.inputs.parser import find_field

    grid: dict[str, dict[str, Any]] = {}
    for entry in entries:
        key, _, line = entry.partition("=")
        name = find_field(key.strip().removeprefix("--"))
        texts = [text.strip() for row in csv.reader(line.splitlines(), skipinitialspace=True) for text in row]
        if not (name and any(texts)) or name in ("seed", "n", "stream"):
            raise SetupError(f"--grid takes a request field except seed and n, as in steps=10,20; got {entry!r:.80}")
        if name in grid or len(set(texts)) < len(texts):
            raise SetupError(f"--grid repeats {name}, or one of its values")
        values = (text and convert_option(name, [text] if name in _REPEATABLE_FIELDS else text) for text in texts)
        grid[name] = {text: value or None for text, value in zip(texts, values, strict=True)}
    return grid


# Typer reads the options from the signature. `sweep` takes all those of `generate`.
_own = [each for each in inspect.signature(sweep).parameters.values() if each.kind is each.KEYWORD_ONLY]
_signature = inspect.signature(generate)
sweep.__signature__ = _signature.replace(parameters=[*_signature.parameters.values(), *_own])  # type: ignore[attr-defined]
sweep.__annotations__ |= generate.__annotations__
