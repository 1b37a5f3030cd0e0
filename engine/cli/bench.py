"""`headrace bench`: how fast a pipeline is, and what holds it back."""

import importlib
import operator
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.dataset import Dataset
from headrace.cli.descriptors import output_to_stderr, quiet_decoders
from headrace.cli.pixels import augmentation
from headrace.cli.progress import progress
from headrace.cli.reading import Skipped, hearing_of_bad
from headrace.cli.recognise import recognise
from headrace.cli.survey import form_of
from headrace.cli.text import conclude, say, show_stats, show_table
from headrace.cli.tree_memory import watching_memory
from headrace.formats.errors import unadvised

_LARGEST_CROP = 224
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
    bad: dict[str | int, hr.SampleError] = {}  # By key, since each epoch meets it again.
    with output_to_stderr() if is_code else quiet_decoders():
        if is_code:
            make = _load(paths[0])
        else:
            data = recognise(paths, format, image, label, root)
            notes, make = data.notes, lambda: _usual_pipeline(data, batch)
        with _blamed_on(paths[0]), hearing_of_bad(lambda error: bad.update({error.key: error})):
            if len(counts) > 1:  # Or the first count would pay for loading what they all use.
                _measure(make(), counts[0], 0, skip_bad)
            runs = [_measure(pipe := make(), count, seconds, skip_bad) for count in counts]
    notes += Skipped(bad.values()).notes()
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


def _usual_pipeline(data: Dataset, batch: int) -> hr.Pipeline:
    """Decode, crop, flip and normalise. With no image, only read and batch."""
    source, name = data.source, data.image
    if name is None or not data.peeked:
        if data.examples:
            forms = {key: form_of(value)[0] for fields in data.peeked[::-1] for key, value in fields.items()}
            kinds = {key: kind for key, kind in forms.items() if kind in ("int64", "float32", "bytes")}
            source = formats.TFRecord(data.files, {k: formats.VarLen(v) for k, v in kinds.items()} or None)
        return hr.Pipeline(source).repeat().batch(batch, pad_value=0)
    fields = next(fields for fields in data.peeked if name in fields)
    picture, stored = data.picture(fields), fields[name]
    encoded = isinstance(picture, bytes)
    if data.examples and encoded:
        pipe = hr.Pipeline(formats.TFRecord(data.files, {name: formats.Fixed("bytes")})).repeat()
    else:
        pipe = hr.Pipeline(source).repeat()
    if data.format == "images" or (encoded and data.examples):
        pipe = pipe.select(image="data" if data.format == "images" else name)
    elif data.format in ("tar", "tfrecord") or data.is_planar(stored) or (encoded and picture is not stored):

        def find_image(record: Any) -> dict[str, Any]:
            return {"image": data.picture(data.fields(record))}

        pipe = pipe.map(find_image, on="thread")
    elif data.format == "hdf5":
        pipe = pipe.select(image=name)
    side = _LARGEST_CROP if isinstance(picture, bytes) else min(*picture.shape[:2], _LARGEST_CROP)
    decoding = [T.DecodeImage()] if encoded else []
    return pipe.map(*decoding, *augmentation(side), T.Normalize(115, 64), T.ChannelsFirst()).batch(batch)


def _load(reference: str) -> Callable[[], hr.Pipeline]:
    path, _, name = reference.partition(":")
    sys.path.insert(0, os.getcwd())
    with _blamed_on(reference):
        module = os.path.relpath(os.path.expanduser(path)).removesuffix(".py")
        if "." in os.path.dirname(module):  # As in "..". No module's name leads there from here.
            if not os.path.exists(f"{module}.py") and not os.path.isdir(module):
                raise hr.Error(f"{path}: there is no such file")
            folder, module = os.path.split(os.path.abspath(module))
            sys.path.insert(0, folder)
        found = operator.attrgetter(name)(importlib.import_module(module.replace("/", ".")))

    def make() -> hr.Pipeline:
        pipe = found() if callable(found) else found
        if not isinstance(pipe, hr.Pipeline):
            raise hr.Error(f"{reference} gives a {type(pipe).__name__}, not a Pipeline")
        return pipe

    return make


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    """The user's code may raise anything."""
    try:
        yield
    except hr.SampleError as error:
        raise hr.Error(f"{unadvised(error)} See --skip-bad.") from None
    except hr.Error:
        raise
    except Exception as error:
        raise hr.Error(f"{name}: {type(error).__name__}: {error}") from None
