"""The progress bar of long-running commands. Without a terminal, it prints one line per minute instead."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_LOG_INTERVAL_SECONDS = 60


@contextlib.contextmanager
def progress_bar(unit: str, total: int, completed: int = 0, *, quiet: bool = False) -> Iterator[Callable[..., None]]:
    """Show a bar on stderr, and yield `advance(count=1, suffix="")`. The rate excludes the initial `completed`."""
    console = Console(stderr=True, quiet=quiet)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    start_time = last_log_time = time.monotonic()

    def advance(count: int = 1, suffix: str = "") -> None:
        nonlocal last_log_time
        now, current = time.monotonic(), progress.tasks[0].completed + count
        rate = (current - completed) / (now - start_time)
        remaining = timedelta(seconds=round((total - current) / rate))
        description = f"{rate:,.2f} {unit}/s, {remaining} remaining{suffix}"
        progress.update(task_id, completed=current, description=description)
        if not console.is_terminal and now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            console.out(f"{current}/{total} {description}")

    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        task_id = progress.add_task("", total=total, completed=completed)
        yield advance
