"""How many threads an elastic hop gets. Those that mostly wait, as for a server, get company."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from headrace.channels.budget import Pace
from headrace.workers.job import Result

_MOST_THREADS, _MOST_GROWTH = 32, 8
_WINDOW_SECONDS = 0.25
_BUSY = 0.7  # The share of the time for which the threads have work, if they set the pace.
_SLEEPY, _AWAKE = 0.6, 0.3  # Shares of that work's time. Two threads that share the GIL sleep for half.
_WORTHWHILE = 1.3


class Staffing:
    """Doubles `pace.width` for as long as that makes the hop faster, and halves it once the waits end."""

    def __init__(self, pace: Pace) -> None:
        self._pace, self._least = pace, pace.width
        self._most = min(_MOST_THREADS, _MOST_GROWTH * pace.width)
        self._results: list[tuple[int, float, float]] = []
        self._since, self._queued = time.perf_counter(), 0.0
        self._rate_to_beat, self._warm = 0.0, False

    def observe(self, result: Result) -> None:
        """From any thread."""
        self._results.append((result.taken, sum(seconds for _, seconds in result.work), result.cpu_seconds))

    def revise(self, threads: Iterable[Thread]) -> None:
        pace, now = self._pace, time.perf_counter()
        if (elapsed := now - self._since) < _WINDOW_SECONDS or len(self._results) < 2 * pace.width:
            return
        results, self._results, queued = self._results, [], sum(map(_queued_seconds, threads))
        items, busy, computing = map(sum, zip(*results, strict=True))
        asleep = busy - computing - (queued - self._queued)
        self._since, self._queued, warm, self._warm = now, queued, self._warm, True
        if asleep < _AWAKE * busy:
            pace.width, self._rate_to_beat = max(pace.width // 2, self._least), 0
        elif warm and busy > _BUSY * elapsed * pace.width:  # Or start-up, or another stage, set this rate.
            rate, rate_to_beat, self._rate_to_beat = items / elapsed, self._rate_to_beat, 0
            if rate < rate_to_beat:  # They wait for each other: for the GIL, a lock or a disk.
                pace.width = self._most = pace.width // 2
            elif asleep > _SLEEPY * busy and 2 * pace.width <= self._most:
                pace.width, self._rate_to_beat = 2 * pace.width, _WORTHWHILE * rate


def _queued_seconds(thread: Thread) -> float:
    """How long it has waited for a CPU, which more threads would not help. Only Linux tells."""
    with suppress(OSError):
        return int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
