"""Every rule by which a run adapts to its own timings. None of them changes the output."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Executor, Result

_CHUNK_SECONDS = 0.06  # A map stage costs a millisecond or two, since its code has gone cold meanwhile.
_SECONDS_PER_WORKER = 0.004  # More workers get longer chunks, so that the loop's load stays the same.
_HEAVIEST_ROUND = 160 << 20
MOST_ROWS = 65536
_LOOP_SECONDS = 0.004  # For a stage that computes on the loop to spend on a chunk.
FEW_ROWS = 256
_GROWTH = 4

_MOST_GROWTH = 8
_WINDOW_SECONDS = 0.25
_BUSY = 0.7  # The share of the time for which the workers have work, if they set the pace.
_SLEEPY, _AWAKE = 0.6, 0.3  # Shares of that work's time. Two threads that share the GIL sleep for half.
_WORTHWHILE = 1.3

_LONG_STEP_SECONDS = 0.01
_HEAD_START_SECONDS = 0.002
_MOST_TURNS = 64
_QUIET_TURNS = 3


class ChunkLimits(NamedTuple):
    """How large a stage's chunks may grow. The dearer a trip is, the more it should carry."""

    stretch: int = 1
    """Times the usual length."""
    round_bytes: int = 16 << 20
    """For a chunk on every worker, unless a batch each is heavier."""
    batches: int = 1
    """Where more than one is allowed, they too may pass `round_bytes`, up to a higher limit."""


USUAL = ChunkLimits()
BULK = ChunkLimits(round_bytes=48 << 20, batches=2)
"""For steps that make dozens of NumPy calls on a chunk of any size, each of which may hand the GIL over."""
REMOTE = ChunkLimits(stretch=4, round_bytes=64 << 20)


@dataclass
class ChunkTuner:
    """What a stage has learnt about its items."""

    width: int = 1
    """How many chunks it works on at once."""
    scale: int = 1
    """Samples to an item."""
    limits: ChunkLimits = USUAL
    batch: int = 1
    """Items to a batch that the consumer gets."""
    ahead: int = 2
    """Items to keep ready, beyond those being worked on."""
    items: int = 1
    """The best size for a chunk."""
    item_bytes: int = 0
    """What an item weighs; 0 until one has been seen."""
    peak_bytes: int = 0
    """What an item weighs at its heaviest, which may be between two steps."""

    def observe(self, items: int, seconds: float, item_bytes: int, peak_bytes: int = 0) -> None:
        self.item_bytes = max(item_bytes, self.item_bytes * 15 // 16)
        self.peak_bytes = max(peak_bytes, self.item_bytes, self.peak_bytes * 15 // 16)
        wanted_seconds = self.limits.stretch * max(_CHUNK_SECONDS, _SECONDS_PER_WORKER * self.width)
        timely = items * wanted_seconds / max(seconds, 1e-9)
        # Slow samples still travel several at a time, or a batch of them would cost the loop too much.
        several = max(math.ceil(timely), min(self.batch / (4 * self.width), 10 * timely))
        timely = max(timely, min(several, self.batch))
        share = 1 / self.width / self.item_bytes
        batches = min(self.limits.batches * self.batch, _HEAVIEST_ROUND * share)
        light = max(self.limits.round_bytes * share, self.batch, batches)
        self.items = max(int(min(timely, light, max(self.items, _GROWTH * items), MOST_ROWS)), 1)


def next_cut(done: int, wanted: int, batch: int) -> int:
    """The size of the chunk after `done` items: whole batches, or an even share of what is left of one."""
    left = batch - done % batch
    if left == batch and wanted >= batch:
        return wanted // batch * batch
    return math.ceil(left / math.ceil(left / wanted))


def rows_for_consumer(rows: int, seconds: float) -> int:
    """The largest useful chunk for a consumer that took `seconds` over `rows` rows."""
    return max(int(rows * _CHUNK_SECONDS / max(seconds, 1e-9)), FEW_ROWS)


def rows_for_loop(rows: int, seconds: float) -> int:
    """The largest chunk for a stage that blocked the loop for `seconds` over `rows` rows."""
    return max(int(rows * _LOOP_SECONDS / max(seconds, 1e-9)), FEW_ROWS)


class Resizable(Executor, Protocol):
    def resize(self, width: int) -> None: ...

    def native_ids(self) -> list[int]:
        """Of its threads or processes that are ready for work."""


class Autoscaler:
    """Doubles an executor's width for as long as that makes it faster, and halves it once the waits end."""

    def __init__(self, executor: Resizable, tuner: ChunkTuner, ceiling: int) -> None:
        self._executor, self._tuner = executor, tuner
        self._least, self._most = tuner.width, min(ceiling, _MOST_GROWTH * tuner.width)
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
        """From any thread."""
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
        if asleep < _AWAKE * busy:
            self._rate_to_beat = 0
            return max(width // 2, self._least)
        if warm and busy > _BUSY * elapsed * width:  # Or start-up, or another stage, set this rate.
            rate, rate_to_beat, self._rate_to_beat = items / elapsed, self._rate_to_beat, 0
            if rate < rate_to_beat:  # They wait for each other: for the GIL, a lock or a disk.
                self._most = width // 2
                return self._most
            if asleep > _SLEEPY * busy and 2 * width <= self._most:
                self._rate_to_beat = _WORTHWHILE * rate
                return 2 * width
        return width

    def _newly_queued(self) -> float:
        """A worker counts from when it is first seen, since starting up is no part of its work."""
        before, self._queued = self._queued, {id: _queued_seconds(id) for id in self._executor.native_ids()}
        return sum(max(self._queued.get(id, 0) - seconds, 0) for id, seconds in before.items())


def _queued_seconds(native_id: int) -> float:
    """How long it has waited for a CPU, which more workers would not help. Only Linux tells."""
    with suppress(OSError):
        return int(Path(f"/proc/{native_id}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def spare_batches(step_seconds: float) -> int:
    """How many extra batches to prefetch for a consumer whose last step took `step_seconds`."""
    return int(step_seconds > _LONG_STEP_SECONDS)


def refill_delay(step_seconds: float) -> float:
    """Refilling takes the GIL, so a slow consumer gets a moment to launch its own work first."""
    return _HEAD_START_SECONDS if step_seconds > _LONG_STEP_SECONDS else 0


async def spin_until_idle(moves: Callable[[], int]) -> None:
    """Yield to the stages until `moves` stops rising, so that workers have work if the loop then blocks."""
    quiet = 0
    for _ in range(_MOST_TURNS):
        before = moves()
        await asyncio.sleep(0)
        quiet = quiet + 1 if moves() == before else 0
        if quiet == _QUIET_TURNS:
            return
