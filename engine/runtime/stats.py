"""Where a run's time goes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from headrace.runtime.advice import Slowest, advise
from headrace.runtime.timeline import Span

_SATISFIED = 0.1  # A consumer that waits for less of its time than this is the bottleneck itself.


class Stopwatch:
    """The time for which at least one task has been inside it."""

    def __init__(self) -> None:
        self._state = 0.0, 0, 0.0  # Total, tasks inside, since when: one value, so any thread can read it.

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
    name: str
    runs_user_code: bool = False
    items: int = 0
    seconds: float = 0.0


@dataclass
class Meter:
    """A stage's accounts. Steps that share a stage each have their own work, and share its waits."""

    works: list[Work] = field(default_factory=list)
    width: int = 1
    starved: Stopwatch = field(default_factory=Stopwatch)
    blocked: Stopwatch = field(default_factory=Stopwatch)
    place: str = ""
    cpu_seconds: float = 0.0
    load: float = 0.0
    """Busy seconds for each of its workers."""
    trace: Callable[[list[Span], float], None] | None = None

    def resume(self, earlier: "Meter") -> None:
        """Go on from the accounts of the same stage in an earlier run."""
        if [work.name for work in self.works] == [work.name for work in earlier.works]:
            self.works, self.starved, self.blocked = earlier.works, earlier.starved, earlier.blocked
            self.cpu_seconds, self.load = earlier.cpu_seconds, earlier.load

    def add(self, *done: tuple[int, float], end: float | None = None) -> None:
        """The items and seconds of each of its works, which ran in turn until `end`, or until now."""
        for work, (items, seconds) in zip(self.works, done, strict=True):
            work.items += items
            work.seconds += seconds
            self.load += seconds / self.width
        if self.trace is not None:
            spans = [(work.name, *each) for work, each in zip(self.works, done, strict=True)]
            self.trace(spans, end or time.perf_counter())


@dataclass(frozen=True)
class StageStats:
    """Busy time is summed over workers. Starved is waiting for input, and blocked is waiting for room."""

    name: str
    items: int
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float


@dataclass(frozen=True)
class Stats:
    """A run's figures so far. `bottleneck` is a stage's name, or `"consumer"`. It prints as a table.

    `advice` is one sentence on what would make the run faster.
    """

    stages: tuple[StageStats, ...]
    bottleneck: str
    advice: str

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"stages": [asdict(stage) for stage in self.stages]}

    def __str__(self) -> str:
        width = max(len(name) for name in ["stage", *(stage.name for stage in self.stages)])
        lines = [f"{'stage':<{width}} {'items':>11} {'busy s':>9} {'starved s':>9} {'blocked s':>9}"]
        lines += [
            f"{stage.name:<{width}} {stage.items:>11,} {stage.busy_seconds:>9.2f} "
            f"{stage.starved_seconds:>9.2f} {stage.blocked_seconds:>9.2f}"
            for stage in self.stages
        ]
        return "\n".join([*lines, f"bottleneck: {self.bottleneck}", self.advice])


def summarise(meters: Sequence[Meter], waiting: float, working: float, cpus: int) -> Stats:
    """`waiting` and `working` are the consumer's seconds since its first item."""
    stages = tuple(
        StageStats(work.name, work.items, work.seconds, meter.starved.seconds, meter.blocked.seconds)
        for meter in meters
        for work in meter.works
    )
    elapsed, slowest = waiting + working, None
    meter = max((meter for meter in meters if meter.works), key=lambda meter: meter.load, default=None)
    if meter is not None and waiting >= _SATISFIED * elapsed and meter.load >= working:
        work, load = max(meter.works, key=lambda work: work.seconds), meter.load or 1e-9
        busy, cores = load / (elapsed or load), meter.cpu_seconds / load
        slowest = Slowest(work.name, meter.place, meter.width, busy, cores, work.runs_user_code)
    advice = advise(slowest, waiting / elapsed if elapsed else None, cpus)
    return Stats(stages, "consumer" if slowest is None else slowest.step, advice)
