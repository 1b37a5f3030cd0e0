"""Steps, and how a map stage's steps are run on one chunk, wherever that happens."""

import copy
import math
import time
from abc import ABCMeta, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, MutableSequence, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.errors import Error
from headrace.memory.arena import SMALL_BYTES, Slot
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.failure import Failure
from headrace.runtime.witness import Seen, Witnesses, witnessed

# A job's progress: which step and row it is at, and how many runs of rows it has begun. With STOP set,
# it gives up at the next row.
STEP, ROW, LAP, STOP = range(4)
NO_ROW = -1
AUTO = 0
"""As a concurrency: the map stage is to find its own width."""
NO_ROWS = np.empty((0, 0), np.int64)


class Stopped(BaseException):
    """The run was closed. Not an Exception, so that it never passes for a bad sample."""


@dataclass
class Job:
    """One trip of a chunk through a map stage's steps, and what the executor offers those steps."""

    place: Callable[[Hashable | None, tuple[int, ...], np.dtype[Any]], NDArray[Any]]
    slab_rows: int
    byte_limit: int | None
    """A step may stop short once it has made more bytes than this. It then sets `cut`."""
    progress: MutableSequence[int] = field(default_factory=lambda: [0, NO_ROW, 0, 0])
    strict: bool = False
    """The byte limit is kept even where measuring sizes is slow."""
    owns_globals: bool = False
    """Nothing else uses the global random generators meanwhile, so they can be seeded."""
    owns_input: bool = False
    """The chunk is a copy, so a retry is safe even if a step changes it in place."""
    timed: bool = False
    """Each call is timed, so steps show which row they are at."""
    row_by_row: bool = False
    """A worker died on this chunk, so every step shows which row it is at."""
    poisoned: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """Why each of these pairs of step and row is not to be tried again."""
    cut: int | None = None
    """The first of its rows that a step left undone."""
    peak_bytes: int = 0
    """The mean size of a row, after the step that made it largest."""
    retries: int = 0
    """How many times a function was called again after an exception."""
    _placed: dict[Hashable, NDArray[Any]] = field(default_factory=dict)

    @staticmethod
    def of(slot: Slot, **settings: Any) -> "Job":
        """For an executor in this process."""
        return Job(slot.place, slot.slab.rows, slot.byte_limit, strict=slot.strict, **settings)

    def only(self, chunk: Chunk, done: int, weight: int) -> Chunk:
        """The first `done` rows, of which a step made `weight` bytes. The other rows are submitted again."""
        self.peak_bytes = max(self.peak_bytes, weight // done)
        if done == len(chunk):
            return chunk
        self.cut = done
        return chunk[:done]

    def fitting(self, chunk: Chunk, weights: Ints) -> Chunk:
        """The rows that a step is to do, given the bytes that it will make of each."""
        done, weight = len(chunk), int(weights.sum())
        if self.byte_limit is not None and weight > self.byte_limit:
            done = min(int(weights.cumsum().searchsorted(self.byte_limit)) + 1, done)
            weight = int(weights[:done].sum())
        return self.only(chunk, done, weight)

    def allocate(self, path: Hashable | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The chunk's rows of its batch's column at `path`, the same each time. With no path, a new array."""
        rows = shape[0] if path is None else self.slab_rows
        if dtype.hasobject or rows * math.prod(shape[1:]) * dtype.itemsize < SMALL_BYTES:
            return np.empty(shape, dtype)
        if path is None:
            return self.place(None, shape, dtype)
        if (path, shape, dtype) not in self._placed:
            self._placed[path, shape, dtype] = self.place(path, shape, dtype)
        return self._placed[path, shape, dtype]


class Calls(NamedTuple):
    """A step's work on one chunk, as calls that may wait side by side on the loop."""

    total: int
    make: Callable[[int], Awaitable[bool]]
    """Makes the call with this number. The calls start in order, and no more start after one gives False."""
    finish: Callable[[list[int] | None], Chunk]
    """The output of these calls, which have ended. With None, that of every call that started."""


class _FrozenWhenMade(ABCMeta):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        step = super().__call__(*arguments, **keywords)
        step._frozen = True
        return step


class Step(metaclass=_FrozenWhenMade):
    """Chunk to chunk. A bad sample becomes a Failure in its row; any error that is raised ends the run.

    If `chunk.failed`, some items are Failures, which a step must pass on as they are. They stand for bad
    samples, and for rows that a later cache already has.

    Its public attributes cannot change once it is made. `replace` gives a copy with other values.
    """

    name: str
    on: str | None = None
    """Where it asks to run. With None, it runs with its neighbours."""
    concurrency: int | None = None
    runs_user_code = False
    cached = False
    """Its output is kept by sample, so it draws as in epoch 0, and marks the rows that it would drop."""
    witnesses = Witnesses()
    """Those of the disk caches that keep its output by sample."""
    drops_rows = False
    """It may give fewer rows than it gets."""
    light = False
    """It is so cheap that it can join a map stage of any concurrency."""
    calls_by_row = False
    """On the loop, it makes one call for each row."""
    asks_source = False
    """It makes one call of a source for many rows. Such a call may have a fixed cost."""
    fills_batch = False
    """Its output is the batch's, so it may write there."""
    outlives_job = False
    """A source or a later function may keep what it makes."""
    takes_unread: Collection[Hashable] = ()
    """The fields of images that it can take as `StoredArrays`, to read only the pixels that it needs."""
    leaves_unread: Collection[Hashable] = ()
    """The fields that the next step of its job can take so."""

    _frozen = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and not name.startswith("_"):
            raise FrozenInstanceError(f"cannot assign to {name!r} of a step")
        super().__setattr__(name, value)

    def replace(self, **changes: Any) -> Self:
        step = copy.copy(self)
        vars(step).update(changes)
        return step

    def allocator(self, job: Job) -> Callable[[Any, tuple[int, ...], np.dtype[Any]], NDArray[Any]]:
        if self.outlives_job and job.owns_input:  # A worker process has a block only until it replies.
            return lambda _, shape, dtype: np.empty(shape, dtype)
        return lambda path, shape, dtype: job.allocate(path if self.fills_batch else None, shape, dtype)

    def prepare(self) -> None:
        """Before it runs in this process, off the loop: in a run, and in each of a Loader's epochs."""

    @abstractmethod
    def __call__(self, chunk: Chunk, job: Job) -> Chunk: ...

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        return self(chunk, job)

    def calls(self, chunk: Chunk, job: Job, timeout: float | None) -> Calls:
        """Its work on the loop. By default that is one call of `on_loop`."""
        made: list[Chunk] = []

        async def make(_: int) -> bool:
            made.append(await self.on_loop(chunk, job, timeout))
            return True

        return Calls(1, make, lambda _: made.pop())

    def skips(self, chunk: Chunk) -> bool:
        """True if it would leave the chunk as it is, so that it need not be submitted."""
        return False


def name_of(steps: Sequence[Step]) -> str:
    """What an error calls a map stage: the steps that the user would know it by."""
    return ", ".join(step.name for step in steps if not step.light) or steps[-1].name


class Rest(NamedTuple):
    """Rows that a job left undone, with their numbers in it for cursors."""

    first_step: int
    chunk: Chunk


class Result(NamedTuple):
    chunk: Chunk
    """It lacks rows and cursors. The map stage keeps those, since they can be larger than the data."""
    kept: slice | Ints
    """Which of the submitted rows it has."""
    work: list[tuple[int, float]]
    """The items that each step took, and its seconds."""
    item_bytes: int
    taken: int
    """How many of the submitted rows this accounts for."""
    finished_at: float
    """By `perf_counter`, which all the processes of a machine share."""
    cpu_seconds: float
    peak_bytes: int = 0
    rests: Sequence[Rest] = ()
    """The other rows, in order. They must be submitted again."""
    retries: int = 0
    seen: Seen | None = None
    """What a worker saw of the steps, if their task has witnesses."""

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.work)


class Executor(Protocol):
    """Runs one map stage's steps. Work goes on from `submit` to the result with no help from the loop."""

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]: ...

    def check(self) -> None:
        """Raise if a call has overrun the run's timeout, and cannot be stopped."""

    def close(self) -> None: ...


def run_steps(steps: Sequence[Step], chunk: Chunk, job: Job, first_step: int = 0) -> Result:
    taken, chunk, cpu_before = len(chunk), numbered(chunk), time.thread_time()
    work: list[tuple[int, float]] = [(0, 0)] * first_step
    rests: list[Rest] = []
    for index, step in enumerate(steps[first_step:], first_step):
        job.progress[ROW], job.progress[STEP] = NO_ROW, index
        for (at, row), reason in job.poisoned.items():
            if at == index and row < len(chunk):
                items = list(chunk.items())
                items[row] = Failure(Error(reason), step.name, fatal=chunk.members is not None)
                chunk = chunk.holding(items)
        given, started = chunk, time.perf_counter()
        with witnessed(step.witnesses) if step.witnesses else nullcontext():
            chunk = step(given, job) if len(given) else given
        work.append((job.cut or len(given), time.perf_counter() - started))
        if job.cut is not None:
            # Values between two steps may not pickle, so a worker process's rows start again instead.
            if not job.owns_input:
                rests.insert(0, Rest(index, given[job.cut :]))
            taken, job.cut = int(given.cursors[job.cut, 0]), None
        del given
    job.progress[ROW] = NO_ROW
    return result_of(chunk, work, taken, time.thread_time() - cpu_before, job.peak_bytes, rests, job.retries)


def with_rest(result: Result, chunk: Chunk, first_step: int = 0) -> Result:
    """With the rows of the submitted `chunk` that it does not account for."""
    if result.taken == len(chunk):
        return result
    return result._replace(rests=[Rest(first_step, numbered(chunk)[result.taken :])])


def not_started(chunk: Chunk, slot: Slot) -> Result:
    return with_rest(result_of(chunk[:0], [], 0), chunk, slot.first_step)


def numbered(chunk: Chunk) -> Chunk:
    """With row numbers for cursors, so that each row can be traced back through a filter."""
    return chunk.at(chunk.rows, np.arange(len(chunk))[:, None])


def result_of(
    chunk: Chunk,
    work: list[tuple[int, float]],
    taken: int,
    cpu_seconds: float = 0,
    peak_bytes: int = 0,
    rests: Sequence[Rest] = (),
    retries: int = 0,
) -> Result:
    kept = slice(taken) if len(chunk) == taken else chunk.cursors[:, 0]
    finished_at, item_bytes = time.perf_counter(), bytes_per_item(chunk.data, len(chunk))
    data = chunk.at(NO_ROWS, NO_ROWS)
    return Result(data, kept, work, item_bytes, taken, finished_at, cpu_seconds, peak_bytes, rests, retries)


class Watch:
    """Tells when one call of a function has gone on for too long, from a job's progress."""

    def __init__(self, progress: Sequence[int], timeout: float | None) -> None:
        self._progress, self._timeout = progress, timeout
        self._seen: tuple[int, ...] = ()
        self._since = 0.0

    def overrun(self, *, frozen: bool = False) -> bool:
        """Time between calls counts only if the job's process is `frozen`."""
        now, seen = time.monotonic(), tuple(self._progress)
        if seen != self._seen:
            self._seen, self._since = seen, now
        timed = frozen or seen[ROW] != NO_ROW
        return timed and self._timeout is not None and now - self._since > self._timeout
