"""`headrace bench`: how fast a pipeline is, and what holds it back."""

import os
import re
import time
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace.cli import options
from headrace.cli.bench_pipelines import blamed_on, load, usual_pipeline
from headrace.cli.descriptors import output_to_stderr, quiet_decoders
from headrace.cli.progress import progress
from headrace.cli.reading import Skipped, distinct_bad
from headrace.cli.recognise import recognise
from headrace.cli.text import conclude, say, show_stats, show_table
from headrace.cli.tree_memory import watching_memory

_REFERENCE = re.compile(r"([\w./-]+|[^:]+\.py):[\w.]+")


def bench(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="A source, or module:pipeline.")],
    workers: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N,...", help="The worker counts to try. By default, one a CPU."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to run each, after its first batch.")] = 5,
    batch: Annotated[int, typer.Option(min=1, help="The batch size, for a source.")] = 64,
    skip_bad: options.SkipBad = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
) -> None:
    """Time a usual training pipeline over a source, or a pipeline of your own."""
    words = ",".join(workers or ()).replace(",", " ").split()
    if workers and not (words and all(map(str.isdecimal, words))):
        raise typer.BadParameter("give counts, such as 1,2,4", param_hint="--workers")
    counts: list[int | None] = [*map(int, words)] or [None]
    notes: list[str] = []
    is_code = len(paths) == 1 and _REFERENCE.fullmatch(paths[0]) and not os.path.exists(paths[0])
    with output_to_stderr() if is_code else quiet_decoders():
        if is_code:
            make = load(paths[0])
        else:
            data = recognise(paths, format, image, label, root)
            notes, make = data.notes, lambda: usual_pipeline(data, batch)
        with blamed_on(paths[0]), distinct_bad() as bad:
            if len(counts) > 1:  # Or the first count would pay for loading what they all use.
                _measure(make(), counts[0], 0, skip_bad)
            runs = [_measure(pipe := make(), count, seconds, skip_bad) for count in counts]
    notes += Skipped(bad).notes()
    if any(run["ended"] for run in runs):
        notes.append(
            "the pipeline ended early, so its speed includes its start. Add .repeat() to leave that out."
        )
    if conclude({"pipeline": repr(pipe), "runs": runs}, notes, as_json):
        _show(repr(pipe), runs)


def _show(recipe: str, runs: list[dict[str, Any]]) -> None:
    say(" ".join(recipe.split()))
    rows = [
        [
            "default" if run["workers"] is None else str(run["workers"]),
            f"{run['items_per_second']:,.0f}",
            f"{run['first_batch_seconds']:.2f}",
            f"{run['memory_bytes'] / 1e6:,.0f}",
        ]
        for run in runs
    ]
    show_table([], ["workers", "items a second", "first batch s", "memory MB"], rows)
    best = max(runs, key=lambda run: run["items_per_second"])
    if len(runs) > 1:
        say(f"The fastest, with workers={best['workers']}:")
    show_stats(best["stats"])


def _measure(pipe: hr.Pipeline, workers: int | None, seconds: float, skip_bad: bool) -> dict[str, Any]:
    run = pipe.open(workers=workers, on_error="skip" if skip_bad else "raise", max_errors=None)
    items, later, first, ended = 0, 0, 0.0, True
    with watching_memory() as peak, progress("Running", seconds) as show:
        started = now = time.perf_counter()
        with run:
            for _ in run:
                now, rows = time.perf_counter(), int(np.count_nonzero(run.mask))
                items, later = items + rows, later + rows * bool(first)
                if not first:
                    first, memory = now, peak()  # A run that ends soon takes its workers with it.
                show(now - first)
                if later and now - first >= seconds:
                    ended = False
                    break
            if not first:
                raise hr.Error("the pipeline gave no items")
            stats, memory = run.stats().as_dict(), peak()
    return {
        "workers": workers,
        "items": items,
        "items_per_second": items / (now - started) if ended else later / (now - first),
        "first_batch_seconds": first - started,
        "memory_bytes": memory,
        "ended": ended,
        "stats": stats,
    }
