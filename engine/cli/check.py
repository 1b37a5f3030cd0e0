"""`headrace check`: read and decode everything."""

from typing import Any

import typer

import headrace as hr
from headrace.cli import options
from headrace.cli.reading import each, reason
from headrace.cli.recognise import recognise
from headrace.cli.text import conclude, counted, say


def check(
    paths: options.Paths,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
) -> None:
    """Read and decode every record, and list the bad ones. Exits 1 if there are any."""
    data = recognise(paths, format, image, label, root)
    bad: list[dict[str, str]] = []

    def verify(record: Any) -> None:
        data.verify(fields := data.fields(record))
        if label is not None and data.label not in fields:
            raise hr.FormatError(f"it has no {data.label!r}")

    def note(error: hr.SampleError) -> None:
        bad.append({"key": str(error.key), "reason": reason(error)})

    count = len(data.source)
    good = sum(1 for _ in each(hr.Pipeline(data.source), verify, note, "Checking", count))
    if data.takes_root and not good:
        data.notes.append("no listed image could be read. --root says where the paths start.")
    if conclude({"format": data.format, "count": count, "good": good, "bad": bad}, data.notes, as_json):
        for record in bad:
            say(f"{record['key']}: {record['reason']}")
        say(f"{counted(count, 'record')}: {good:,} good, {count - good:,} bad")
    raise typer.Exit(0 if good == count else 1)
