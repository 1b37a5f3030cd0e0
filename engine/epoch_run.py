"""The run behind a Loader. It outlives its epochs, and can be sent to any place in any of them."""

import asyncio
import enum
import os
import time
from collections import deque
from typing import Any

from headrace.plan.state import identity
from headrace.run import Run
from headrace.runtime.chunk import Chunk
from headrace.stages.epochs import Boundary, Epochs, Leg, Place


class Sign(enum.Enum):
    """What an `EpochRun` yields in place of an item."""

    END = "the epoch has ended"
    STALE = "something was dropped, which was made before the last `go_to`"


class EpochRun(Run):
    def __init__(self, unstarted: Run, loop: asyncio.AbstractEventLoop | None) -> None:
        """It takes the place of `unstarted`, on `loop` or else on a private one."""
        super().__init__(unstarted._runtime)
        self._epochs = self._runtime.epochs = Epochs()
        self._reached: Leg | None = None
        self._before: tuple[Chunk, int] | None = None
        self._fresh = True  # No item has been delivered since the last `go_to`.
        self._home = os.getpid(), loop

    def serves(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it can still be read, from this process and that loop."""
        return not self._closed and self._home == (os.getpid(), loop)

    def is_stale(self, place: Place) -> bool:
        """Whether it would give other batches from `place` than a new run would. It blocks."""
        if not self._runtime.prepared:
            return False
        changes, follows = self._runtime.changes, place == Place(self._epochs.wanted.place.epoch + 1)
        if changes.any() or (changes.samples and not follows):
            return True
        if changes.has_users_data:  # A run that reads it in this process is kept, however it has changed.
            self._runtime.identity = identity(self._runtime.recipe)
        self._epochs.runs_ahead = True
        self._runtime.prepare_steps()
        return False

    def follow(self, stale: "EpochRun") -> None:
        """Take the place of a run that is about to be closed. What changed once may change every epoch."""
        self._runtime.follow(stale._runtime)
        self._waiting, self._working, self._epochs.runs_ahead = stale._waiting, stale._working, False

    def go_to(self, place: Place) -> None:
        self._epochs.go_to(place)
        self._items, self._before, self._fresh = deque(), None, True

    @property
    def place_before(self) -> Place:
        """Where it stood before its last item."""
        start, last = self._epochs.wanted.place, self._before
        return start if last is None else Place(start.epoch, tuple(last[0].cursors[last[1]].tolist()))

    @property
    def place(self) -> Place:
        """Where it stands, if an item has been delivered since the last `go_to`."""
        return Place(self._epochs.wanted.place.epoch, tuple(self.state_dict()["cursor"]))

    def _receive(self, chunk: Chunk | None, asked_at: float) -> None:
        wanted = self._reached == self._epochs.wanted
        if chunk is None or (wanted and not isinstance(chunk, Boundary)):
            return super()._receive(chunk, asked_at)
        if isinstance(chunk, Boundary):
            self._reached = chunk.following
            if wanted and chunk.error is not None:
                raise chunk.error
        self._items = deque([Sign.END if wanted else Sign.STALE])
        if self._chunk is not None:  # Or the wait would count as the consumer's own work.
            waited = time.perf_counter() - asked_at
            self._waiting, self._fetched_at = self._waiting + waited, self._fetched_at + waited

    def _deliver(self) -> Any:
        if type(self._items[0]) is Sign:
            return self._items.popleft()
        self._before, self._fresh = None if self._fresh else self._last, False
        return super()._deliver()
