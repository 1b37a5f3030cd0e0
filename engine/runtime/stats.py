"""Where a run's time goes: its stages' meters, the summary and advice for the user, and the trace."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

_LEAST_WAIT = 0.1  # A consumer that waits for a smaller share of its time is the bottleneck itself.
_MOSTLY = 0.5
DATALOADER, DATALOADER_INLINE = "dataloader", "dataloader inline"
"""`Meter.place` for a DataLoader, with workers and without. Its advice names torch's options."""
_SLACK = 5  # Microseconds by which rounding may put a start before the last end.

Span = tuple[str, int, float]
"""A name, a count of items, and seconds."""


class Stopwatch:
    """A context manager that adds up the time for which at least one task is inside it."""

    def __init__(self) -> None:
        self._state = 0.0, 0, 0.0  # Total, tasks inside, start. One tuple, so any thread can read it.

    def __enter__(self) -> None:
        total, inside, since = self._state
        self._state = total, inside + 1, since if inside else time.perf_counter()

    def __exit__(self, *_: object) -> None:
        total, inside, since = self._state
        self._state = total + (time.perf_counter() - since if inside == 1 else 0), inside - 1, since

    @property
    def seconds(self) -> float:
        total, inside, since = self._state
        return total + (time.perf_counter() - since if inside else 0)


@dataclass
class Work:
    """The totals of one step."""

    name: str
    runs_user_code: bool = False
    items: int = 0
    seconds: float = 0.0


@dataclass
class Meter:
    """A stage's totals. Each of its steps has a `Work`, and the steps share the waiting times."""

    works: list[Work] = field(default_factory=list)
    width: int = 1
    starved: Stopwatch = field(default_factory=Stopwatch)
    blocked: Stopwatch = field(default_factory=Stopwatch)
    place: str = ""
    cpu_seconds: float = 0.0
    load: float = 0.0
    """Busy seconds, divided by the number of workers."""
    trace: Callable[[list[Span], float], None] | None = None
    retries: int = 0
    """How many times its functions were called again after an exception."""
    depth: int = 0
    """How many of its items wait in channels now."""

    def resume(self, earlier: "Meter") -> None:
        """Continue from the totals of the same stage in an earlier run."""
        if [work.name for work in self.works] == [work.name for work in earlier.works]:
            self.works, self.starved, self.blocked = earlier.works, earlier.starved, earlier.blocked
            self.cpu_seconds, self.load, self.retries = earlier.cpu_seconds, earlier.load, earlier.retries

    def add(self, *done: tuple[int, float], end: float | None = None) -> None:
        """Add the items and seconds of each step. The steps ran one after another until `end`, or now."""
        for work, (items, seconds) in zip(self.works, done, strict=True):
            work.items += items
            work.seconds += seconds
            self.load += seconds / self.width
        if self.trace is not None:
            spans = [(work.name, *each) for work, each in zip(self.works, done, strict=True)]
            self.trace(spans, end or time.perf_counter())


@dataclass(frozen=True)
class StageStats:
    """One step's totals.

    Attributes:
        name: The step's name, as in `Pipeline.explain`. Later steps of the same name end in " #2" and so on.
        items: How many items the step has taken.
        busy_seconds: The time spent working, summed over the workers.
        starved_seconds: The time spent waiting for input.
        blocked_seconds: The time spent waiting for room downstream.
        depth: How many of the step's results wait in the channel after it now.
    """

    name: str
    items: int
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float
    depth: int


@dataclass(frozen=True)
class Stats:
    """A run's figures so far, from `Run.stats`. Printing them gives a table.

    Attributes:
        stages: The totals of each step, in order.
        bottleneck: The name of the slowest step, or `"consumer"`.
        advice: One sentence on what would make the run faster.
        errors: How many times `on_error` has let a bad sample through.
        retries: How many times a function was called again, under `retries`.
        replaced_workers: How many worker processes or actors were replaced, because they died or hung.

    Example:
        >>> with hr.Pipeline(range(5)).map(abs, on="thread").open() as run:
        ...     items = list(run)
        >>> {stage.name: stage.items for stage in run.stats().stages}["transformer(abs)"]
        5
    """

    stages: tuple[StageStats, ...]
    bottleneck: str
    advice: str
    errors: int
    retries: int
    replaced_workers: int

    def as_dict(self) -> dict[str, Any]:
        """The same figures as dicts and lists, ready for JSON."""
        return asdict(self) | {"stages": [asdict(stage) for stage in self.stages]}

    def __str__(self) -> str:
        width = max(len(name) for name in ["stage", *(stage.name for stage in self.stages)])
        lines = [f"{'stage':<{width}} {'items':>11} {'busy s':>9} starved s blocked s {'depth':>9}"]
        lines += [
            f"{stage.name:<{width}} {stage.items:>11,} {stage.busy_seconds:>9.2f} "
            f"{stage.starved_seconds:>9.2f} {stage.blocked_seconds:>9.2f} {stage.depth:>9,}"
            for stage in self.stages
        ]
        if self.errors or self.retries or self.replaced_workers:
            lines.append(
                f"errors: {self.errors:,}, retries: {self.retries:,}, "
                f"replaced workers: {self.replaced_workers:,}"
            )
        return "\n".join([*lines, f"bottleneck: {self.bottleneck}", self.advice])


def summarise(
    meters: Sequence[Meter],
    waiting: float,
    working: float,
    cpus: int,
    *,
    fetched: int,
    errors: int,
    replaced_workers: int,
) -> Stats:
    """`waiting` and `working` are the consumer's seconds since its first item.

    `fetched` is the number of finished items that are in no channel of `meters`, and not yet delivered.
    """
    stages: list[StageStats] = []
    names: dict[int, str] = {}  # By the `id` of each Work.
    uses: Counter[str] = Counter()
    for each in meters:
        for work in each.works:
            uses[work.name] += 1
            names[id(work)] = name = work.name + (f" #{uses[work.name]}" if uses[work.name] > 1 else "")
            waits = each.starved.seconds, each.blocked.seconds
            stages.append(StageStats(name, work.items, work.seconds, *waits, 0))
        # A stage with no row of its own, such as the error policy, passes on the previous step's results.
        stages[-1] = replace(stages[-1], depth=stages[-1].depth + each.depth)
    stages[-1] = replace(stages[-1], depth=stages[-1].depth + fetched)
    elapsed, slowest = waiting + working, None
    meter = max((meter for meter in meters if meter.works), key=lambda meter: meter.load, default=None)
    if meter is not None and waiting >= _LEAST_WAIT * elapsed and meter.load >= working:
        work, load = max(meter.works, key=lambda work: work.seconds), meter.load or 1e-9
        busy, cores = load / (elapsed or load), meter.cpu_seconds / load
        slowest = Slowest(names[id(work)], meter.place, meter.width, busy, cores, work.runs_user_code)
    advice = advise(slowest, waiting / elapsed if elapsed else None, cpus)
    bottleneck = "consumer" if slowest is None else slowest.step
    retries = sum(meter.retries for meter in meters)
    return Stats(tuple(stages), bottleneck, advice, errors, retries, replaced_workers)


class Slowest(NamedTuple):
    """The busiest stage, and its slowest step."""

    step: str
    place: str
    """A map stage's `on`. It is empty for other stages."""
    width: int
    busy: float
    """The share of the run for which the stage's workers had work."""
    cores: float
    """How many CPUs the workers used together while they had work."""
    runs_user_code: bool
    """The user's code may hold the GIL. Built-in steps release it."""


def advise(slowest: Slowest | None, waited: float | None, cpus: int) -> str:
    """`waited` is the share of the time that the consumer has waited, or None if it is not known yet."""
    if waited is None:
        return "Too little has been delivered to tell what limits this run."
    if slowest is None:
        return f"Your loop sets the pace, and waits for data {waited:.0%} of the time, so speed up its work."
    step, place, width, busy, cores, runs_user_code = slowest
    if place in (DATALOADER, DATALOADER_INLINE):
        return _for_dataloader(slowest, cpus)
    if busy < _MOSTLY and place == "ray":
        return (
            f"{step} has work under way in its {width} Ray actors only {busy:.0%} of the time, so check that "
            "the cluster has a free CPU for each, send less data to and fro, or raise any memory_limit."
        )
    if busy < _MOSTLY:
        return (
            f"Even the busiest stage, {step}, works only {busy:.0%} of the time, and the rest goes on "
            "handing items on, so batch earlier, or raise any memory_limit."
        )
    if not place:
        return f"{step} works on one item at a time, so move what you can out of it into a map."
    if place == "inline":
        return f"{step} runs in your own thread, because workers=0, so open the run with workers."
    if place == "device":
        return f"{step} keeps the CUDA streams busy, so send uint8, and convert it after to_device."
    if place == "loop":
        return (
            f"{step} has up to {width} calls under way, so raise its concurrency if they wait, "
            "or move it off the loop if they compute."
        )
    if place == "ray" and cores >= _MOSTLY * width:
        return f"{step} keeps its {width} Ray actors busy, so raise its concurrency, or add nodes."
    if place == "thread" and runs_user_code and width > 1 and _MOSTLY < cores < 1.2 and cpus > 1:
        return (
            f"{step} gets {cores:.1f} CPUs from {width} threads, as if held by the GIL, so try on='process'."
        )
    if place == "ray" or cores < _MOSTLY * min(width, cpus):
        return (
            f"{step} waits for {1 - cores / width:.0%} of its time, on storage, a network or a busy machine, "
            "so run more of it at once, or cache its output."
        )
    if width < cpus:
        return f"{step} computes on {width} of {cpus} CPUs, so raise workers, or its concurrency."
    return f"{step} keeps all {cpus} CPUs busy, so make it cheaper, cache its output, or add cores."


def _for_dataloader(slowest: Slowest, cpus: int) -> str:
    step, place, width, busy, cores, _ = slowest
    if place == DATALOADER_INLINE:
        return f"{step} runs in your own thread, because num_workers=0, so raise num_workers."
    if busy < _MOSTLY:
        return (
            f"The workers are busy only {busy:.0%} of the time, and the rest goes on handing batches on, "
            "so raise batch_size or prefetch_factor, or try num_workers=0."
        )
    if cores < _MOSTLY * min(width, cpus):
        return (
            f"{step} waits for {1 - cores / width:.0%} of its time, on storage, a network or a busy machine, "
            "so raise num_workers."
        )
    if width < cpus:
        return f"{step} computes on {width} of {cpus} CPUs, so raise num_workers."
    return f"{step} keeps all {cpus} CPUs busy, so make it cheaper, or add cores."


class Timeline:
    """A trace in the JSON format that Perfetto and Chrome open.

    It is written as the run goes, so it takes no memory. Viewers accept a file that was never closed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "w", encoding="ascii")  # noqa: SIM115
        self._lock = threading.Lock()
        self._rows: dict[str, dict[int, int]] = {}  # For each track, when each of its rows is free.
        self._file.write('[{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "headrace"}}')

    def add(self, track: str, spans: Sequence[Span], end: float) -> None:
        """Add spans that ran one after another until `end`. Overlapping spans go on separate rows."""
        # In whole microseconds, so that rounding never makes neighbours overlap.
        durations = [round(seconds * 1e6) for *_, seconds in spans]
        start = int(end * 1e6) - sum(durations)
        # A full disk, or work that ends after the run has, must not raise an error.
        with self._lock, suppress(OSError, ValueError):
            row, start = self._free_row(track, start, sum(durations))
            for (name, items, _), duration in zip(spans, durations, strict=True):
                self._write(ph="X", tid=row, name=name, ts=start, dur=duration, args={"items": items})
                start += duration

    def _free_row(self, track: str, start: int, duration: int) -> tuple[int, int]:
        """A free row of the track, and the time at which the spans can start on it."""
        rows = self._rows.setdefault(track, {})
        row = next((row for row, free in rows.items() if free <= start + _SLACK), None)
        if row is None:
            row = sum(map(len, self._rows.values())) + 1
            self._write(ph="M", tid=row, name="thread_name", args={"name": track})
        start = max(start, rows.get(row, 0))
        rows[row] = start + duration
        return row, start

    def _write(self, **event: Any) -> None:
        self._file.write(f",\n{json.dumps({'pid': 1, **event})}")

    def close(self) -> None:
        with self._lock, suppress(OSError), self._file:
            self._file.write("]\n")
