"""A progress bar for long indexing, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_QUIET_SECONDS = 1.0


@contextmanager
def progress(title: str, parts: int) -> Iterator[Callable[[int, list[int]], None]]:
    """Gives a function to tell how many parts are done, and how many records each has shown."""
    due, bar = time.monotonic() + _QUIET_SECONDS, None

    def show(done: int, records: list[int]) -> None:
        nonlocal bar, due
        if time.monotonic() > due and sys.stderr is not None and sys.stderr.isatty():
            bar, due = bar or stack.enter_context(_bar(title, parts)), time.monotonic() + 0.1
            bar.update(bar.task_ids[0], completed=done, records=sum(records))

    with ExitStack() as stack:
        yield show


def _bar(title: str, parts: int) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bar = Progress(
        TextColumn("{task.description:.60}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[records]:,} records"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(title, total=parts if parts > 1 else None, records=0)
    return bar
