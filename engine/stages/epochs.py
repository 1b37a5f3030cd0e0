"""A Loader's repeat. It marks where each epoch ends, and the consumer can send it to any place."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from headrace.runtime.chunk import Chunk
from headrace.runtime.graph import Chunks, Context, Stage, helpers
from headrace.runtime.step import NO_ROWS
from headrace.runtime.waiting import call_soon
from headrace.stages.passes import Started, passes


class Place(NamedTuple):
    epoch: int
    cursor: tuple[int, ...] = ()


class Leg(NamedTuple):
    """One reading of an epoch."""

    trip: int
    """Goes up with each jump, since an epoch may be read again."""
    place: Place


class Boundary(Chunk):
    """Goes before each leg's chunks, and so ends the leg before. It carries that one's error, if any."""

    def __init__(self, following: Leg, error: Exception | None = None) -> None:
        super().__init__(NO_ROWS, NO_ROWS)
        self.following, self.error = following, error

    @property
    def weight(self) -> int:
        return 1  # Taking it must wake the stages that wait for the consumer to take something.


class Epochs(Stage):
    """Never ends. What it sent before a `go_to` is for the consumer to drop, up to the wanted leg."""

    def __init__(self) -> None:
        super().__init__()
        self.wanted = Leg(0, Place(0))
        self._stages: Sequence[Stage] = ()
        self._cursor_width, self._can_run_ahead = 0, False
        self.on_running_ahead: Callable[[], None] = lambda: None
        self.runs_ahead = True
        """Whether to start on the next epoch early, if it can. It is read again at each `go_to`."""
        self._sending: Started | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._redirected, self._more_due = asyncio.Event(), asyncio.Event()

    def repeat(self, stages: Sequence[Stage], cursor_width: int, *, can_run_ahead: bool) -> None:
        self._stages, self._cursor_width, self._can_run_ahead = stages, cursor_width, can_run_ahead

    def go_to(self, place: Place) -> None:
        """From any thread. If `place` was coming next anyway, what has been made of it is kept."""
        trip, (epoch, _) = self.wanted
        self.wanted = Leg(trip if place == Place(epoch + 1) else trip + 1, place)
        if self._loop is not None:
            call_soon(self._loop, self._redirected.set)

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        self._loop = asyncio.get_running_loop()
        while True:
            first, self._sending = self.wanted, None
            if (width := len(first.place.cursor)) not in (0, self._cursor_width):
                raise ValueError(
                    f"the state does not fit: its cursor has {width} numbers, not {self._cursor_width}"
                )
            async with helpers() as tasks:
                tasks.start_soon(self._send_from, first, outbox, context)
                while self.wanted.trip == first.trip:
                    self._cut_short()
                    await self._redirected.wait()
                    self._redirected.clear()
                    self._more_due.set()

    def _cut_short(self) -> None:
        if self._sending is not None and self._sending.epoch < self.wanted.place.epoch:
            self._sending.scope.cancel()

    async def _until_due(self, epoch: int) -> None:
        while epoch > self.wanted.place.epoch + (self._can_run_ahead and self.runs_ahead):
            self._more_due.clear()
            await self._more_due.wait()
        if epoch > self.wanted.place.epoch:
            self.on_running_ahead()

    async def _send_from(self, first: Leg, outbox: Chunks, context: Context) -> None:
        epochs, start = itertools.count(first.place.epoch), replace(context, cursor=first.place.cursor)
        await outbox.send(Boundary(first))
        async with passes(self._stages, epochs, self.meter, start, self._until_due) as next_pass:
            while current := await next_pass():
                self._sending, failure = current, None
                self._cut_short()
                try:
                    async for chunk in current.output:
                        current.output.release()
                        await outbox.send(chunk)
                        del chunk
                except Exception as error:  # The consumer may have left this epoch, and then never meets it.
                    failure = current.output.as_sent(error)
                await outbox.send(Boundary(Leg(first.trip, Place(current.epoch + 1)), failure))
