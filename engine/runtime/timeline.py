"""A run's timeline, in the JSON trace format that Perfetto and Chrome open."""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_SLACK = 5  # Microseconds by which rounding may put a start before the last end.

Span = tuple[str, int, float]
"""A name, a count of items, and seconds."""


class Timeline:
    """Written as the run goes, so it takes no memory. Viewers accept one that a kill has left unclosed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "w", encoding="ascii")  # noqa: SIM115
        self._lock = threading.Lock()
        self._lanes: dict[str, dict[int, int]] = {}  # When each lane of each track is free.
        self._file.write('[{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "headrace"}}')

    def add(self, track: str, spans: Sequence[Span], end: float) -> None:
        """Spans that followed each other up to `end`. Those that overlap others get a lane of their own."""
        # In whole microseconds, so that rounding never makes neighbours overlap.
        durations = [round(seconds * 1e6) for *_, seconds in spans]
        start = int(end * 1e6) - sum(durations)
        # A full disk, or work that ends after the run has, must not cost the run anything.
        with self._lock, suppress(OSError, ValueError):
            lane, start = self._lane(track, start, sum(durations))
            for (name, items, _), duration in zip(spans, durations, strict=True):
                self._write(ph="X", tid=lane, name=name, ts=start, dur=duration, args={"items": items})
                start += duration

    def _lane(self, track: str, start: int, duration: int) -> tuple[int, int]:
        """A lane's number, and when it can start."""
        lanes = self._lanes.setdefault(track, {})
        lane = next((lane for lane, free in lanes.items() if free <= start + _SLACK), None)
        if lane is None:
            lane = sum(map(len, self._lanes.values())) + 1
            self._write(ph="M", tid=lane, name="thread_name", args={"name": track})
        start = max(start, lanes.get(lane, 0))
        lanes[lane] = start + duration
        return lane, start

    def _write(self, **event: Any) -> None:
        self._file.write(f",\n{json.dumps({'pid': 1, **event})}")

    def close(self) -> None:
        with self._lock, suppress(OSError), self._file:
            self._file.write("]\n")
