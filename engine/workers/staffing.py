"""The autoscaler: it adds workers to a stage while they wait for input or output."""

import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from headrace.memory.arena import Slot
from headrace.runtime.budget import ChunkTuner
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Executor, Result

_MOST_GROWTH = 8
_WINDOW_SECONDS = 0.25
_BUSY = 0.7  # The share of the time for which the workers have work, if they set the pace.
_SLEEPY, _AWAKE = 0.6, 0.3  # Shares of that work's time. Two threads that share the GIL sleep for half.
_WORTHWHILE = 1.3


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
