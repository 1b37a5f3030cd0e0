"""What the command puts out: lines, tables, JSON and progress bars, and the file or folder OUT."""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

import headrace as hr
from headrace import formats
from headrace.formats import urls
from headrace.formats.description import sample_files
from headrace.formats.writer import copy_permissions

_TICK_SECONDS = 0.1
_WRITTEN_HERE = re.compile(r"(data|lock)\.mdb|part-\d+-of-\d+\.(tfrecord|lmdb|h5)")


def printable(text: str) -> str:
    """`text` on one line, with control characters and lone surrogates escaped.

    Every printed line comes through here, so this is also where URLs lose their secrets.
    """
    text = urls.scrubbed(text)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str) -> None:
    """Print a line of the result."""
    print(printable(line), flush=True)


def warn(line: str) -> None:
    """Print a note or an error, on stderr."""
    print(f"headrace: {printable(line)}", file=sys.stderr)


def conclude(result: Mapping[str, Any], notes: Iterable[str], as_json: bool) -> bool:
    """Print the notes, and with `as_json` the result. Returns True if the caller must print the result."""
    notes = list(notes)
    for note in notes:
        warn(note)
    if as_json:
        print(json.dumps(_scrubbed({**result, "notes": notes}), indent=2))
    return not as_json


def _scrubbed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_scrubbed(key): _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_scrubbed, value))
    return urls.scrubbed(value) if isinstance(value, str) else value


def show_table(words: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. `words` are the headings of columns that may wrap, and `numbers` of those after them."""
    columns = [Column(name, overflow="fold") for name in words]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def show_stats(stats: Mapping[str, Any]) -> None:
    """Print a run's `stats().as_dict()`, without the stages that did under 1% of the work."""
    times = ("busy", "starved", "blocked")
    least = sum(stage["busy_seconds"] for stage in stats["stages"]) / 100
    rows = (
        [stage["name"], f"{stage['items']:,}", *(f"{stage[f'{time}_seconds']:.2f}" for time in times)]
        for stage in stats["stages"]
        if stage["busy_seconds"] >= least
    )
    show_table(["stage"], ["items", *(f"{time} s" for time in times)], rows)
    say(f"Bottleneck: {stats['bottleneck']}")
    say(stats["advice"])


@contextmanager
def progress(title: str | None, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a bar if stderr is a terminal. Gives the function to call with how much is done."""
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


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Silence C libraries such as libpng, whose warnings name no file. Python's stderr still shows."""
    with (
        open(os.devnull, "wb") as nowhere,
        _redirected(2, nowhere.fileno()) as saved,
        open(saved, "w", 1, getattr(sys.stderr, "encoding", None), "backslashreplace", closefd=False) as real,
        redirect_stderr(real if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        yield


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, here or in a worker, out of the result on stdout."""
    with _redirected(1, 2), redirect_stdout(sys.stderr):
        yield


@contextmanager
def _redirected(descriptor: int, target: int) -> Iterator[int]:
    """Point `descriptor` at `target`. Gives a duplicate of the original."""
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield saved
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


def shard_name(index: int, shards: int, suffix: str) -> str:
    """Such as "part-00002-of-00008.h5"."""
    return f"part-{index:05d}-of-{shards:05d}{suffix}"


@contextmanager
def drafting(
    out: Path, data: formats.Format | None, force: bool, *, over_folder: bool = False
) -> Iterator[Path]:
    """Gives a path to write a file or a folder at, which replaces `out` if the block raises nothing.

    `out` must not hold any of `data`, and may be an existing folder only with `over_folder`.
    """
    place = Path(os.path.realpath(out.expanduser()))
    _check(place, data, force, over_folder)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".headrace-", place.parent) as folder:
        new, old = Path(folder, "new"), Path(folder, "old")
        try:
            yield new
        except OSError as error:
            if error.filename is not None:  # The draft's name would mean nothing to the user.
                error.filename = str(error.filename).replace(str(new), str(place))
            raise
        _check(place, data, force, over_folder)  # `out` may have appeared while the draft was written.
        for part in new.iterdir() if new.is_dir() else ():
            copy_permissions(place / part.name, part)
        copy_permissions(place, new)
        try:
            if place.exists() and (place.is_dir() or new.is_dir()):  # Only a file replaces a file atomically.
                place.rename(old)
            new.replace(place)
        finally:
            if old.exists() and not place.exists():
                old.rename(place)


def _check(place: Path, data: formats.Format | None, force: bool, over_folder: bool) -> None:
    """Raise unless `place` may be replaced."""
    if not place.exists():
        return
    if not (place.is_dir() or place.is_file()):
        raise hr.Error(f"{place} is not a file or a folder")
    if place.is_dir() and not over_folder:
        raise hr.Error(f"{place} is a folder, but a file is to be written. Name the file.")
    if os.path.ismount(place):
        raise hr.Error(f"{place} is a mount point, so it cannot be replaced. Choose a new name.")
    replaced = set()
    for path in place.rglob("*") if place.is_dir() else [place]:
        if path != place and not _WRITTEN_HERE.fullmatch(path.name):
            raise hr.Error(
                f"{place} is a folder with other things in it, such as {path.name}. Choose a new name."
            )
        replaced.add(_identity(path))
    if _identity(os.curdir) in {_identity(place), *replaced}:
        raise hr.Error(f"replacing {place} would delete the working directory. Choose a new name.")
    if replaced and not force:
        raise hr.Error(f"{place} exists. Pass --force to replace it.")
    if replaced and data and not replaced.isdisjoint(filter(None, map(_identity, _inputs(data)))):
        raise hr.Error(f"{place} is being read, so it cannot be replaced. Choose a new name.")


def _inputs(data: formats.Format) -> Iterator[str]:
    """Every file that is read."""
    yield from data.files
    yield from data.source.data_files() or sample_files(data.source)


def _identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
