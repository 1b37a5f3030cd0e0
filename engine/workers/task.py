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


class Task(NamedTuple):
    chunk: Chunk
    slot: Slot
    future: Future[Result]

    def run(self, work: Callable[[Chunk, Slot], Result]) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result((not_started if self.slot.is_early() else work)(self.chunk, self.slot))
            except BaseException as error:
                self.future.set_exception(raisable(error))


class StageQueue(Generic[H]):
    """One map stage's tickets. At most `width` of them are served at once."""

    def __init__(self, stage: H, width: int) -> None:
        self.stage, self.width, self.serving = stage, width, 0
        self.tasks: deque[Task] = deque()

    @property
    def has_room(self) -> bool:
        return self.serving < self.width


class TaskQueue(Generic[H]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._stage_queues: deque[StageQueue[H]] = deque()  # Those with tickets.
        self.closed = False

    def add(self, stage_queue: StageQueue[H], chunk: Chunk, slot: Slot) -> Future[Result]:
        task = Task(chunk, slot, Future())
        with self._changed:
            if self.closed:
                raise Error(WORKERS_CLOSED)
            if not stage_queue.tasks:
                self._stage_queues.append(stage_queue)
            stage_queue.tasks.append(task)
            self._changed.notify()
        return task.future

    def serve(self, work: Callable[[H, Chunk, Slot], Result], called_away: Callable[[], bool] = bool) -> None:
        """Wait for one ticket and fulfil it, unless the backlog closes or we are `called_away` first."""
        with self._changed:
            while (
                stage_queue := next(
                    (stage_queue for stage_queue in self._stage_queues if stage_queue.has_room), None
                )
            ) is None:
                if self.closed or called_away():
                    return
                self._changed.wait()
            task = stage_queue.tasks.popleft()
            stage_queue.serving += 1
            self._stage_queues.remove(stage_queue)
            if stage_queue.tasks:
                self._stage_queues.append(stage_queue)
        task.run(lambda chunk, slot: work(stage_queue.stage, chunk, slot))
        with self._changed:
            stage_queue.serving -= 1
            if stage_queue.tasks and len(self._stage_queues) > 1:  # This thread may now turn to another lane.
                self._changed.notify()

    def resize(self, stage_queue: StageQueue[H], width: int) -> None:
        with self._changed:
            stage_queue.width = width
            self._changed.notify_all()

    def withdraw(self, stage_queue: StageQueue[H]) -> None:
        with self._changed:
            if stage_queue.tasks:
                self._stage_queues.remove(stage_queue)
            tasks, stage_queue.tasks = stage_queue.tasks, deque()
            self._changed.notify_all()
        for task in tasks:
            task.run(_refuse)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for stage_queue in list(self._stage_queues):
                self.withdraw(stage_queue)
            self._changed.notify_all()


def _refuse(chunk: Chunk, slot: Slot) -> Result:
    raise Error(WORKERS_CLOSED)


def lower_priority() -> None:
    """Stop this thread from preempting others when it wakes, above all the one that just gave it work."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
