"""Chunks that wait for a thread or a worker. Hops take turns, so that runs share a pool fairly."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import raisable
from headrace.runtime.step import Result, not_started

H = TypeVar("H")

WORKERS_CLOSED = "the workers were closed while the run still needed them"


class Ticket(NamedTuple):
    chunk: Chunk
    slot: Slot
    future: Future[Result]

    def fulfil(self, work: Callable[[Chunk, Slot], Result]) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result((not_started if self.slot.is_early() else work)(self.chunk, self.slot))
            except BaseException as error:
                self.future.set_exception(raisable(error))


class Lane(Generic[H]):
    """One map stage's tickets. At most `width` of them are served at once."""

    def __init__(self, stage: H, width: int) -> None:
        self.stage, self.width, self.serving = stage, width, 0
        self.tickets: deque[Ticket] = deque()

    @property
    def has_room(self) -> bool:
        return self.serving < self.width


class Backlog(Generic[H]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lanes: deque[Lane[H]] = deque()  # Those with tickets.
        self.closed = False

    def add(self, lane: Lane[H], chunk: Chunk, slot: Slot) -> Future[Result]:
        ticket = Ticket(chunk, slot, Future())
        with self._changed:
            if self.closed:
                raise Error(WORKERS_CLOSED)
            if not lane.tickets:
                self._lanes.append(lane)
            lane.tickets.append(ticket)
            self._changed.notify()
        return ticket.future

    def serve(self, work: Callable[[H, Chunk, Slot], Result], called_away: Callable[[], bool] = bool) -> None:
        """Wait for one ticket and fulfil it, unless the backlog closes or we are `called_away` first."""
        with self._changed:
            while (lane := next((lane for lane in self._lanes if lane.has_room), None)) is None:
                if self.closed or called_away():
                    return
                self._changed.wait()
            ticket = lane.tickets.popleft()
            lane.serving += 1
            self._lanes.remove(lane)
            if lane.tickets:
                self._lanes.append(lane)
        ticket.fulfil(lambda chunk, slot: work(lane.stage, chunk, slot))
        with self._changed:
            lane.serving -= 1
            if lane.tickets and len(self._lanes) > 1:  # This thread may now turn to another lane.
                self._changed.notify()

    def resize(self, lane: Lane[H], width: int) -> None:
        with self._changed:
            lane.width = width
            self._changed.notify_all()

    def withdraw(self, lane: Lane[H]) -> None:
        with self._changed:
            if lane.tickets:
                self._lanes.remove(lane)
            tickets, lane.tickets = lane.tickets, deque()
            self._changed.notify_all()
        for ticket in tickets:
            ticket.fulfil(_refuse)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for lane in list(self._lanes):
                self.withdraw(lane)
            self._changed.notify_all()


def _refuse(chunk: Chunk, slot: Slot) -> Result:
    raise Error(WORKERS_CLOSED)


def give_way() -> None:
    """Stop this thread from preempting others when it wakes, above all the one that just gave it work."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
