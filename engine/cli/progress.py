"""A progress bar, for a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_TICK_SECONDS = 0.1


@contextmanager
def progress(title: str | None, total: float | None) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and the function that tells it how much is done."""
    if title is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    amount = TaskProgressColumn(text_format_no_percentage="{task.completed:,} records")
    columns = TextColumn(title), BarColumn(), amount, TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task, due = bar.add_task("", total=total), 0.0

        def show(done: float) -> None:
            nonlocal due
            if (now := time.monotonic()) > due:
                bar.update(task, completed=done)
                due = now + _TICK_SECONDS

        yield show
