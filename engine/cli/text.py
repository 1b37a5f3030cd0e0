"""Printing, with text that comes from the user's files left as text."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from headrace.formats import urls


def printable(text: str) -> str:
    """`text` on one line, with what a terminal would act on, or could not encode, spelt out.

    All that is printed comes through here, so this is also where URLs lose their secrets.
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


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few, with "..." if there are more."""
    shown = list(islice(names, most + 1))
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most))


def counted(count: int, noun: str) -> str:
    """Such as "1 record" or "1,200 records"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def conclude(result: Mapping[str, Any], notes: Iterable[str], as_json: bool) -> bool:
    """Print the notes, and the result if it is wanted as JSON. True if it is still to be put in words."""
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
    """Columns of `words`, folded to fit the terminal, and then of `numbers`."""
    columns = [Column(name, overflow="fold") for name in words]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def show_stats(stats: Mapping[str, Any]) -> None:
    """A run's `stats().as_dict()`."""
    times = ("busy", "starved", "blocked")
    rows = (
        [stage["name"], f"{stage['items']:,}", *(f"{stage[f'{time}_seconds']:.2f}" for time in times)]
        for stage in stats["stages"]
    )
    show_table(["stage"], ["items", *(f"{time} s" for time in times)], rows)
    say(f"Bottleneck: {stats['bottleneck']}")
    say(stats["advice"])
