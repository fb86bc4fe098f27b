"""Repeats measurements, and prints results as Markdown tables for docs/benchmarks.md."""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain


def measure_medians(measurements: dict[str, Callable[[], float]], round_count: int) -> dict[str, float]:
    """Return each measurement's median. They are interleaved, so that drift in machine speed affects all equally."""
    rounds = []
    for index in range(round_count):
        rounds.append({name: measure() for name, measure in measurements.items()})
        values = ", ".join(f"{name}={value:.4g}" for name, value in rounds[-1].items())
        print(f"Round {index + 1} of {round_count}: {values}", file=sys.stderr, flush=True)
    return {name: statistics.median(results[name] for results in rounds) for name in measurements}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
