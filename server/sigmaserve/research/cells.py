"""The cells of a sweep: the product of its grid, with the defaults that would differ between cells held fixed."""

import hashlib
import itertools
import math
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from sigmaserve.errors import ApiError, sanitize_text
from sigmaserve.service.inputs.parser import parse_fields
from sigmaserve_models.sampling.params import SAMPLER_OR_SCHEDULE_FIELDS
from sigmaserve_models.utils.errors import SetupError

MAX_CELL_COUNT = 500

Fields = dict[str, Any]
Grid = dict[str, dict[str, Any]]  # For each request field, its values by the text that the user wrote.
Resolve = Callable[[Fields], Awaitable[dict[str, Any]]]  # Returns the response of `POST /resolve`.

# What `auto` chooses by the step count, the size and the guidance.
_AUTO_FIELDS = ("plan", "sampler", "schedule", "sigma_min", "sigma_max")


class Cell(NamedTuple):
    labels: dict[str, str]  # By grid field.
    fields: Fields

    @property
    def title(self) -> str:
        return ", ".join(f"{name}={sanitize_text(text)}" for name, text in self.labels.items())

    @property
    def directory_name(self) -> str:
        """It depends on the labels alone, so a sweep can be extended. The hash separates them on any file system."""
        name = ",".join(f"{name}={text}" for name, text in sorted(self.labels.items()))
        if re.fullmatch(r"[a-z0-9_=,.+-]{1,100}", name):
            return name
        digest = hashlib.sha256(repr(sorted(self.labels.items())).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_=,.+-]+', '_', name)[:80]}-{digest[:12]}"


def list_cells(grid: Grid, shared_fields: Fields) -> list[Cell]:
    """Raise `SetupError` for a value that no model accepts."""
    if conflicts := [name for name in grid if shared_fields.get(name) is not None]:
        raise SetupError(f"{conflicts[0]} is set both by --grid and by its own option")
    if (count := math.prod(map(len, grid.values()))) > MAX_CELL_COUNT:
        raise SetupError(f"The grid has {count:,} cells, which exceeds the limit of {MAX_CELL_COUNT}")
    cells = []
    for texts in itertools.product(*grid.values()):
        labels = dict(zip(grid, texts, strict=True))
        cell = Cell(labels, shared_fields | {name: grid[name][text] for name, text in labels.items()})
        try:
            cells.append(cell._replace(fields=parse_fields(cell.fields.items()).get_set_fields()))
        except ApiError as error:
            raise SetupError(f"{cell.title}: {error}") from None
    return cells


async def pin_defaults(cells: list[Cell], resolve: Resolve) -> list[tuple[Cell, dict[str, Any]]]:
    """Return each cell with the pinned fields added, and its description. Raise `SetupError` if one is rejected."""

    async def resolve_cells(pinned: Fields) -> list[dict[str, Any]]:
        descriptions = []
        for cell in cells:
            try:
                descriptions.append(await resolve(cell.fields | pinned))
            except ApiError as error:
                hint = f" The sweep holds {error.param} fixed. Set it, or --sampler auto" * (error.param in pinned)
                raise SetupError(f"{cell.title}: {error}{hint}") from None
        return descriptions

    def is_varying(name: str) -> bool:
        return name not in set_names and len({repr(each["parameters"].get(name)) for each in descriptions}) > 1

    set_names = {name for cell in cells for name in cell.fields}
    pinned: Fields = {}
    descriptions = await resolve_cells(pinned)
    if set_names.isdisjoint(("plan", *SAMPLER_OR_SCHEDULE_FIELDS)) and any(map(is_varying, _AUTO_FIELDS)):
        # No plan clips, so this reveals the sampler that `auto` uses without one. Its longest run suits all.
        baseline = max(await resolve_cells({"clip": True}), key=lambda each: each["evaluations"])["parameters"]
        pinned = {name: baseline[name] for name in SAMPLER_OR_SCHEDULE_FIELDS if name in baseline and name != "shift"}
        pinned |= {} if "clip" in set_names else {"clip": False}
        descriptions = await resolve_cells(pinned)
    if is_varying("clip"):  # Only DDIM and DDPM clip by default.
        pinned["clip"] = False
    if is_varying("steps") and set_names.isdisjoint(("sigmas", "plan")):
        pinned["steps"] = descriptions[0]["parameters"]["steps"]
    pinned_cells = [cell._replace(fields=cell.fields | pinned) for cell in cells]
    return list(zip(pinned_cells, await resolve_cells(pinned), strict=True))
