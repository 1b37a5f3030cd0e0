"""Every rule by which a run adapts to its own timings. None of them changes the output."""

import math
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Executor, Result

_CHUNK_SECONDS = 0.06  # The work in a chunk. Sending a chunk to a worker and back costs 1 to 2 ms.
_SECONDS_PER_WORKER = 0.004  # More workers get longer chunks, so that the loop's load stays the same.
_LOOP_SECONDS = 0.004  # How long a stage may block the loop with one chunk.
_GROWTH = 4  # The most that chunks grow after one result.
_FIXED_COSTS = 4  # A chunk may take this many times as long as its source's quickest call.
_LEAST_FIXED_SECONDS = 0.002  # A quicker call costs no more than sending the chunk does.
_LEAST_ROWS = 16  # `ChunkLimits.total_rows` never caps a chunk below this.
_INTERMEDIATE_BYTES = 64 << 20  # What a chunk may hold between two steps, beyond its results.
MOST_ROWS = 65536
FEW_ROWS = 256  # The consumer and the loop never cap a chunk below this.

_MOST_SCALING = 8  # Times the starting width.
_WINDOW_SECONDS = 0.25
_BUSY = 0.7  # Workers that have work for this share of the time are the bottleneck.
# Shares of that time spent asleep. Two threads that share the GIL sleep for half, which lies between them.
_SLEEP_TO_GROW, _SLEEP_TO_SHRINK = 0.6, 0.3
_LEAST_SPEED_UP = 1.3  # A doubling that gains less is undone.


class ChunkLimits(NamedTuple):
    """How large a stage's chunks may grow. Stages with a high cost for each chunk get larger chunks."""

    time_factor: int = 1
    """Multiplies the seconds of work in a chunk."""
    total_bytes: int = 16 << 20
    """The cap over all workers' chunks. One batch for each worker is always allowed."""
    total_rows: float = math.inf
    """The cap on the rows of all workers' chunks."""


USUAL = ChunkLimits()
BULK = ChunkLimits(total_bytes=48 << 20)
"""For steps that make dozens of NumPy calls on a chunk of any size. Each call may give up the GIL."""
REMOTE = ChunkLimits(time_factor=4, total_bytes=64 << 20)
"""For Ray and URLs."""


@dataclass
class ChunkTuner:
    """Chooses a stage's chunk size from the time and the bytes that its items take."""

    width: int = 1
    """How many chunks the stage works on at once."""
    scale: int = 1
    """Samples in an item."""
    limits: ChunkLimits = USUAL
    batch: int = 1
    """Items in a batch that the consumer gets."""
    ahead: int = 2
    """Items to keep ready, beyond those being worked on."""
    items: int = 1
    """The best size for a chunk."""
    item_bytes: int = 0
    """The size of an item, or 0 until one has been seen."""
    peak_bytes: int = 0
    """The size of an item at its largest, which may be between two steps."""
    least_items: int = 0
    """The size of a chunk that repays the fixed cost of a call of its source."""
    fixed_seconds: float = math.inf
    """The quickest call of its source so far, which is the most that a call's fixed cost can be."""

    def observe(self, items: int, seconds: float, item_bytes: int, peak_bytes: int = 0) -> None:
        self.item_bytes = max(item_bytes, self.item_bytes * 15 // 16)
        self.peak_bytes = max(peak_bytes, self.item_bytes, self.peak_bytes * 15 // 16)
        wanted_seconds = self.limits.time_factor * max(_CHUNK_SECONDS, _SECONDS_PER_WORKER * self.width)
        by_time = items * wanted_seconds / max(seconds, 1e-9)
        # Slow samples still go several to a chunk. Their time may be a round trip that a chunk pays once.
        several = max(math.ceil(by_time), min(self.batch / (4 * self.width), 10 * by_time))
        # If the quickest call was just one slow sample, this allows only a few samples.
        has_fixed_cost = _LEAST_FIXED_SECONDS < self.fixed_seconds < math.inf
        repaying = items * _FIXED_COSTS * self.fixed_seconds / max(seconds, 1e-9) if has_fixed_cost else 0
        by_time = max(by_time, min(several, self.batch), repaying)
        by_bytes = max(self.limits.total_bytes / self.width / self.item_bytes, self.batch)
        by_rows = min(max(self.limits.total_rows / self.width, _LEAST_ROWS), MOST_ROWS)
        self.items = max(int(min(by_time, by_bytes, max(self.items, _GROWTH * items), by_rows)), 1)
        self.least_items = min(int(repaying), self.items)

    @property
    def most_items(self) -> int:
        """The largest chunk to submit. The budget counts only results, so this bounds what comes before."""
        fitting = _INTERMEDIATE_BYTES // max(self.peak_bytes - self.item_bytes, 1)
        return min(2 * self.items, max(fitting, 1))

    def least_rows(self, row_bytes: int) -> int:
        """The rows that the lister should send at once, even if a later stage cuts its chunks smaller."""
        return min(self.least_items * self.scale, self.limits.total_bytes // self.width // row_bytes)


def next_cut(done: int, wanted: int, batch: int) -> int:
    """The size of the chunk after `done` items: whole batches, or an even share of what is left of one."""
    left = batch - done % batch
    if left == batch and wanted >= batch:
        return wanted // batch * batch
    return math.ceil(left / math.ceil(left / wanted))


def rows_for_consumer(rows: int, seconds: float) -> int:
    """The largest chunk for a consumer that took `seconds` over `rows` rows. More only takes memory."""
    return max(int(rows * _CHUNK_SECONDS / max(seconds, 1e-9)), FEW_ROWS)


def rows_for_loop(rows: int, seconds: float) -> int:
    """The largest chunk for a stage that blocked the loop for `seconds` over `rows` rows."""
    return max(int(rows * _LOOP_SECONDS / max(seconds, 1e-9)), FEW_ROWS)


class Resizable(Executor, Protocol):
    def resize(self, width: int) -> None: ...

    def native_ids(self) -> list[int]:
        """The kernel's ids of the threads or processes that are ready for work."""


class Autoscaler:
    """Wraps an executor. Doubles its workers while they wait for I/O, and halves them once they compute."""

    def __init__(self, executor: Resizable, tuner: ChunkTuner, ceiling: int) -> None:
        self._executor, self._tuner = executor, tuner
        self._least, self._most = tuner.width, min(ceiling, _MOST_SCALING * tuner.width)
        self._results: list[tuple[int, float, float]] = []
        self._since = time.perf_counter()
        self._queued: dict[int, float] = {}
        self._rate_to_beat, self._warm = 0.0, False

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        if (width := self._best_width()) != self._tuner.width:
            self._tuner.width = width
            self._executor.resize(width)
        future = self._executor.submit(chunk, slot)
        future.add_done_callback(self._observe)
        return future

    def check(self) -> None:
        self._executor.check()

    def close(self) -> None:
        self._executor.close()

    def _observe(self, future: Future[Result]) -> None:
        """Runs on the thread that finished the chunk."""
        if not future.cancelled() and future.exception() is None:
            result = future.result()
            self._results.append((result.taken, result.seconds, result.cpu_seconds))

    def _best_width(self) -> int:
        width, now = self._tuner.width, time.perf_counter()
        if (elapsed := now - self._since) < _WINDOW_SECONDS or len(self._results) < 2 * width:
            return width
        results, self._results = self._results, []
        items, busy, computing = map(sum, zip(*results, strict=True))
        asleep = busy - computing - self._newly_queued()
        self._since, warm, self._warm = now, self._warm, True
        if asleep < _SLEEP_TO_SHRINK * busy:
            self._rate_to_beat = 0
            return max(width // 2, self._least)
        if warm and busy > _BUSY * elapsed * width:  # Otherwise start-up or another stage set the rate.
            rate, rate_to_beat, self._rate_to_beat = items / elapsed, self._rate_to_beat, 0
            if rate < rate_to_beat:  # The workers compete for the GIL, a lock or a disk.
                self._most = width // 2
                return self._most
            if asleep > _SLEEP_TO_GROW * busy and 2 * width <= self._most:
                self._rate_to_beat = _LEAST_SPEED_UP * rate
                return 2 * width
        return width

    def _newly_queued(self) -> float:
        """The workers' waits for a CPU since the last call. A new worker's start-up is left out."""
        before, self._queued = self._queued, {id: _queued_seconds(id) for id in self._executor.native_ids()}
        return sum(max(self._queued.get(id, 0) - seconds, 0) for id, seconds in before.items())


def _queued_seconds(native_id: int) -> float:
    """How long a thread has waited for a CPU, which is not sleep. Only Linux reports this."""
    with suppress(OSError):
        return int(Path(f"/proc/{native_id}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
