"""The outputs of a sweep: a CSV, a plot of quality against NFE, and a labelled image grid."""

import csv
import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from sigmaserve.bulk.exports import read_rgb
from sigmaserve.errors import sanitize_text
from sigmaserve.research.cells import Cell
from sigmaserve_models.utils.files import atomic_write
from sigmaserve_models.utils.image_grid import make_image_grid

_GRID_COLUMNS = 8
_MAX_LEGEND_ENTRIES = 20
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass
class CellResult:
    cell: Cell
    description: dict[str, Any]  # The response of `POST /resolve`.
    directory: Path
    image_paths: list[Path]
    seconds_per_image: float | None
    scores: dict[str, Any] = field(default_factory=dict)

    @property
    def evaluations(self) -> int:
        return int(self.description["evaluations"])


def write_reports(directory: Path, results: list[CellResult]) -> None:
    _write_csv(directory / "results.csv", results)
    with rc_context({"text.parse_math": False}):  # A prompt may contain dollar signs.
        for filename, figure in (("quality.png", _plot_quality(results)), ("grid.png", _plot_images(results))):
            with atomic_write(directory / filename) as temporary_path:
                figure.savefig(temporary_path, format="png", dpi=100, bbox_inches="tight")
    print(f"Wrote results.csv, quality.png and grid.png in {directory}")


def _write_csv(path: Path, results: list[CellResult]) -> None:
    rows = []
    for result in results:
        settings = {
            name: value for name, value in result.description["parameters"].items() if name not in ("seed", "n")
        }
        # A grid field keeps its resolved value. One with none, such as a file, keeps its label.
        row = {name: settings.get(name, text) for name, text in result.cell.labels.items()}
        row |= {"nfe": result.evaluations, "images": len(result.image_paths)}
        row |= {"seconds_per_image": result.seconds_per_image, **result.scores, **settings}
        # `precision` is a score.
        row |= {"weights_hash": result.description["weights_hash"], "dtype": result.description["precision"]}
        rows.append(row | {"directory": result.directory.relative_to(path.parent).as_posix()})
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: _format_value(value) for name, value in row.items()} for row in rows)


def _format_value(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"  # Otherwise a spreadsheet would evaluate it.
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _plot_quality(results: list[CellResult]) -> Figure:
    """Plot against NFE, or against the first grid field if all cells have the same."""
    first = results[0]
    has_nfe_axis = len({result.evaluations for result in results}) > 1
    x_field = "steps" if has_nfe_axis else next(iter(first.cell.labels))
    metric = "kid" if any("kid" in result.scores for result in results) else "rmse"
    series: dict[tuple[tuple[str, str], ...], list[CellResult]] = {}  # By labels, because titles are truncated.
    for result in sorted(results, key=lambda result: result.evaluations):
        if result.scores.get(metric) is not None:
            labels = tuple((name, text) for name, text in result.cell.labels.items() if name != x_field)
            series.setdefault(labels, []).append(result)
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplots()
    for labels, points in series.items():
        title = Cell(dict(labels), {}).title
        x = [each.evaluations if has_nfe_axis else sanitize_text(each.cell.labels[x_field]) for each in points]
        errors = [each.scores.get("kid_stderr", 0) for each in points]
        axes.errorbar(x, [each.scores[metric] for each in points], errors, label=title, marker="o", capsize=3)
    y_label = f"KID in {first.scores.get('features')}" if metric == "kid" else "RMSE from the longest run, 8-bit units"
    axes.set(xlabel="Network evaluations (NFE)" if has_nfe_axis else x_field, ylabel=y_label)
    axes.grid(alpha=0.3)
    if any(series) and len(series) <= _MAX_LEGEND_ENTRIES:
        axes.legend()
    return figure


def _plot_images(results: list[CellResult]) -> Figure:
    """One row for each cell, with its first images."""
    figure = Figure(figsize=(_GRID_COLUMNS, len(results)))
    rows = figure.subplots(len(results), squeeze=False, gridspec_kw={"hspace": 0.05})[:, 0]
    for axes, result in zip(rows, results, strict=True):
        axes.set_axis_off()
        axes.text(-0.02, 0.5, textwrap.fill(result.cell.title, 30), transform=axes.transAxes, ha="right", va="center")
        if paths := result.image_paths[:_GRID_COLUMNS]:
            axes.imshow(make_image_grid(map(read_rgb, paths), _GRID_COLUMNS))
    return figure
