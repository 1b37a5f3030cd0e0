"""A run's timeline, in the JSON trace format that Perfetto and Chrome open."""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Span = tuple[str, int, float]
"""A name, a count of items, and seconds."""


class Timeline:
    """Written as the run goes, so it takes no memory. Viewers accept one that a kill has left unclosed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "w", encoding="ascii")  # noqa: SIM115
        self._lock = threading.Lock()
        self._lanes: dict[str, list[tuple[int, float]]] = {}  # Each one's number, and when it is free.
        self._count = 0
        self._file.write('[{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "headrace"}}')

    def add(self, track: str, spans: Sequence[Span], end: float) -> None:
        """Spans that followed each other up to `end`. Those that overlap others get a lane of their own."""
        start = end - sum(seconds for *_, seconds in spans)
        # A full disk, or work that ends after the run has, must not cost the run anything.
        with self._lock, suppress(OSError, ValueError):
            lane = self._lane(track, start, end)
            for name, items, seconds in spans:
                # Whole microseconds, so that rounding never makes neighbours overlap.
                first, last = int(start * 1e6), int((start + seconds) * 1e6)
                self._write(ph="X", tid=lane, name=name, ts=first, dur=last - first, args={"items": items})
                start += seconds

    def _lane(self, track: str, start: float, end: float) -> int:
        lanes = self._lanes.setdefault(track, [])
        index = next((index for index, (_, free) in enumerate(lanes) if free <= start + 1e-7), len(lanes))
        if index == len(lanes):
            self._count += 1
            lanes.append((self._count, end))
            self._write(ph="M", tid=self._count, name="thread_name", args={"name": track})
        lanes[index] = lanes[index][0], end
        return lanes[index][0]

    def _write(self, **event: Any) -> None:
        self._file.write(f",\n{json.dumps({'pid': 1, **event})}")

    def close(self) -> None:
        with self._lock, suppress(OSError), self._file:
            self._file.write("]\n")
