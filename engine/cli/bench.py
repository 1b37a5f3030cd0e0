"""`headrace bench`: how fast a pipeline is, and what holds it back."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.dataset import Dataset, Skipped, distinct_bad
from headrace.cli.options import open_dataset
from headrace.cli.output import (
    conclude,
    output_to_stderr,
    progress,
    quiet_decoders,
    say,
    show_stats,
    show_table,
)
from headrace.cli.reference import blamed_on, is_reference, load
from headrace.cli.values import augmentation
from headrace.formats.columns import leaves

_LARGEST_CROP = 224
_BATCH, _VIDEO_BATCH = 64, 8
_MEMORY_SAMPLE_SECONDS = 0.5


def bench(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="A source, or module:pipeline.")],
    workers: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N,...", help="The worker counts to try. By default, one a CPU."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to run each, after its first batch.")] = 5,
    batch: Annotated[
        int | None, typer.Option(min=1, help="The batch size, for a source. By default 64, or 8 for video.")
    ] = None,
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
    is_code = is_reference(paths)
    with output_to_stderr() if is_code else quiet_decoders():
        if is_code:
            make = load(paths[0])
        else:
            data = open_dataset(paths, format, image, label, root)
            if data.image is None:
                data.find_clips()
            usual = _clip_pipeline if data.clip_media else _usual_pipeline
            notes, make = data.notes, lambda: usual(data, batch)
        with blamed_on(paths[0]), distinct_bad() as bad:
            if len(counts) > 1:  # Warm up, or the first count would pay for loading what all of them use.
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
    with _watching_memory() as peak, progress("Running", seconds) as show:
        started = now = time.perf_counter()
        with run:
            for _ in run:
                now, rows = time.perf_counter(), int(np.count_nonzero(run.mask))
                items, later = items + rows, later + rows * bool(first)
                if not first:
                    first, memory = now, peak()  # Sample now, since a short run's workers exit with it.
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


def _clip_pipeline(data: Dataset, batch: int | None) -> hr.Pipeline:
    """Decode a clip of the first video field, or else of the first audio field. Video is augmented too."""
    name = max(data.clip_media, key=lambda name: data.clip_media[name] == "video")
    medium = data.clip_media[name]
    pipe = hr.Pipeline(data.source).repeat()
    pipe = pipe.map(lambda sample: {medium: data.format.fields(sample).get(name)}, on="thread")
    if medium == "audio":
        return pipe.map(T.DecodeAudio(16000, 1, seconds=5)).batch(batch or _BATCH)
    finishing = T.Normalize(115, 64, field=medium), T.ChannelsFirst(field=medium)
    steps = T.DecodeVideo(16, stride=2), *augmentation(_LARGEST_CROP, medium), *finishing
    return pipe.map(*steps).batch(batch or _VIDEO_BATCH)


def _usual_pipeline(data: Dataset, batch: int | None) -> hr.Pipeline:
    """Decode, crop, flip and normalise. With no image, only read and batch."""
    (source, key), batch = data.format.for_training(), batch or _BATCH
    pipe = hr.Pipeline(source).repeat()
    if data.image is None or not data.peeked:
        # JSON's lists stay lists, and `batch` refuses to pad those.
        has_arrays = any(isinstance(leaf, np.ndarray) for sample in data.samples for leaf in leaves(sample))
        return pipe.batch(batch, pad_value=0 if has_arrays or not data.format.documents else None)
    fields = next(fields for fields in data.peeked if data.image in fields)
    picture, stored = data.picture(fields), fields[data.image]
    encoded = isinstance(picture, bytes)
    has_key = source is not data.source or any(isinstance(it, dict) and key in it for it in data.samples)
    if key is None or not has_key or type(picture) is not type(stored) or data.is_planar(stored):
        pipe = pipe.map(lambda sample: {"image": data.picture(data.format.fields(sample))}, on="thread")
    elif key != "image" or data.uneven:
        pipe = pipe.select(image=key)
    side = _LARGEST_CROP if isinstance(picture, bytes) else min(*picture.shape[:2], _LARGEST_CROP)
    decoding = [T.DecodeImage()] if encoded else []
    only_image = dict.fromkeys(fields) | {"image": "image"}  # Any boxes and masks are left alone.
    moving = augmentation(side, only_image)
    return pipe.map(*decoding, *moving, T.Normalize(115, 64), T.ChannelsFirst()).batch(batch)


@contextmanager
def _watching_memory() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the peak memory of this process and its descendants, in bytes."""
    peak, done = 0, threading.Event()

    def look() -> int:
        nonlocal peak
        peak = max(_bytes_under(str(os.getpid())), peak)
        return peak

    def watch() -> None:
        while not done.wait(_MEMORY_SAMPLE_SECONDS):
            look()

    thread = threading.Thread(target=watch, name="headrace memory", daemon=True)
    thread.start()
    try:
        yield look
    finally:
        done.set()
        thread.join()


def _bytes_under(root: str) -> int:
    """The summed PSS of a process and its descendants, so that shared pages count once."""
    children: dict[str, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # The process has ended.
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(parent.decode(), []).append(pid)
    total, pending = 0, [root]
    while pending:
        pending += children.get(pid := pending.pop(), [])
        with suppress(OSError):
            maps = Path("/proc", pid, "smaps_rollup").read_bytes()
            total += 1024 * sum(map(int, re.findall(rb"^Pss: +(\d+)", maps, re.MULTILINE)))
    return total
