"""A sweep: one bulk run for each cell of a grid, and then their scores and the reports."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sigmaserve.bulk.clients import Client
from sigmaserve.bulk.config import BulkConfig
from sigmaserve.bulk.exports import read_rgb
from sigmaserve.bulk.manifest import get_defaulted_settings
from sigmaserve.bulk.output_directory import OutputDirectory
from sigmaserve.bulk.runner import call_with_retry, run_bulk
from sigmaserve.research.cells import Cell, Grid, list_cells, pin_defaults
from sigmaserve.research.report import CellResult, write_reports
from sigmaserve_models.utils.errors import SetupError, check_settings_unchanged
from sigmaserve_models.utils.files import atomic_write, lock_directory

if TYPE_CHECKING:  # It imports torch, which a sweep with no reference does not need.
    from sigmaserve.research.evaluator import Evaluator

_TIMING_FILENAME = "timing.json"
_MAX_COMPARED_IMAGES = 256


async def run_sweep(
    grid: Grid, evaluator: "Evaluator | None", config: BulkConfig, open_client: AbstractAsyncContextManager[Client]
) -> None:
    """Start or resume the sweep in `config.output_directory`. Every cell is validated before any runs."""
    cells, root = list_cells(grid, config.request_fields), config.output_directory
    if conflicts := [name for name in grid if any(name in row for row in (config.rows or {}).values())]:
        raise SetupError(f"{conflicts[0]} is set both by --grid and by the prompts file")
    if evaluator:
        with _raise_on_sigint():
            evaluator.prepare_reference(config.image_count)
    with lock_directory(root):
        async with open_client as client:
            pinned = await pin_defaults(cells, partial(call_with_retry, config.retry_timeout, client.resolve))
            for cell, description in pinned:
                _check_defaults_unchanged(root / "cells" / cell.directory_name, description["parameters"])
            results = []
            for number, (cell, description) in enumerate(pinned, 1):
                print(f"Cell {number} of {len(cells)}: {cell.title}", flush=True)
                directory = root / "cells" / cell.directory_name
                cell_config = replace(config, request_fields=cell.fields, output_directory=directory)
                seconds = await _run_cell(cell_config, client)
                results.append(CellResult(cell, description, directory, _list_images(cell_config), seconds))
        with _raise_on_sigint():
            for result in results:
                result.scores |= _compare_with_longest_run(result, results)
                if evaluator:
                    result.scores |= evaluator.score_files(result.image_paths, root / "features")
            write_reports(root, results)


@contextlib.contextmanager
def _raise_on_sigint() -> Iterator[None]:
    """asyncio turns Ctrl-C into a cancellation, which synchronous code would not notice."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _check_defaults_unchanged(directory: Path, parameters: dict[str, Any]) -> None:
    """A bulk run would resume with its stored defaults, and so differ from the other cells and from its CSV row."""
    if stored := OutputDirectory(directory).get_started_settings().get(None):
        check_settings_unchanged(get_defaulted_settings(stored), get_defaulted_settings(parameters), str(directory))


async def _run_cell(config: BulkConfig, client: Client) -> float | None:
    """Return the seconds per image, of the last run that generated any."""
    directory, start_time = config.output_directory, time.monotonic()
    existing_count = len(_list_images(config))
    await run_bulk(config, contextlib.nullcontext(client))
    if new_count := len(_list_images(config)) - existing_count:
        timing = {"format": 1, "seconds_per_image": (time.monotonic() - start_time) / new_count}
        with atomic_write(directory / _TIMING_FILENAME) as temporary_path:
            temporary_path.write_text(json.dumps(timing), encoding="utf-8")
    with contextlib.suppress(FileNotFoundError):  # A kill can come between the last image and this file.
        return float(json.loads((directory / _TIMING_FILENAME).read_bytes())["seconds_per_image"])
    return None


def _list_images(config: BulkConfig) -> list[Path]:
    return OutputDirectory(config.output_directory).select_images(config.rows or [None], config.seeds)


def _compare_with_longest_run(result: CellResult, results: list[CellResult]) -> dict[str, Any]:
    """Return the RMSE from the same seeds in the cell with the most evaluations, among those of the same series."""
    series = [each for each in results if _get_series(each.cell) == _get_series(result.cell)]
    longest = max(series, key=lambda each: each.evaluations)
    expected_paths = {path.stem: path for path in longest.image_paths}
    errors = []
    for path in result.image_paths[:_MAX_COMPARED_IMAGES]:
        if expected_path := expected_paths.get(path.stem):
            actual, expected = (np.asarray(read_rgb(each), float) for each in (path, expected_path))
            if actual.shape == expected.shape:
                errors.append(np.sqrt(np.square(actual - expected).mean()))
    return {"rmse": float(np.mean(errors)) if errors else None, "rmse_baseline": longest.cell.title}


def _get_series(cell: Cell) -> dict[str, str]:
    """Cells that differ only in `steps` form a series. Without that field, the whole grid does."""
    return cell.labels | {"steps": ""} if "steps" in cell.labels else {}
