"""The queue of chunks that wait for a thread or a worker."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import raisable
from headrace.runtime.step import Result, not_started
from headrace.runtime.witness import current, witnessed

WORKERS_CLOSED = "the workers were closed while the run still needed them"


class Retry(Exception):
    """Puts the task that raised it back at the front of its queue."""


class Task:
    """A chunk to work on, and the future of its result."""

    def __init__(self, chunk: Chunk, slot: Slot) -> None:
        self.chunk, self.slot = chunk, slot
        self.future: Future[Result] = Future()
        self.witnesses = current.get()

    def run(self, work: Callable[[Self], Result], caught: type[BaseException] = BaseException) -> None:
        """Set the future, unless `work` raises `Retry`. An error that is not `caught` is also raised."""
        if self.future.running() or self.future.set_running_or_notify_cancel():
            try:
                # Inline work on the caller's loop starts in the context of an earlier task.
                same = self.witnesses == current.get()
                with contextlib.nullcontext() if same else witnessed(self.witnesses, alone=True):
                    result = not_started(self.chunk, self.slot) if self.slot.is_early() else work(self)
            except Retry:
                pass
            except BaseException as error:
                self.future.set_exception(raisable(error))
                if not isinstance(error, caught):
                    raise
            else:
                self.future.set_result(result)


T = TypeVar("T", bound=Task)


class StageQueue(Generic[T]):
    """One map stage's tasks. At most `width` of them run at once."""

    def __init__(self, width: int) -> None:
        self.width, self.running = width, 0
        self.tasks: deque[T] = deque()


class TaskQueue(Generic[T]):
    """The tasks of several stages. The stages take turns, so that runs share a pool fairly."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._stages: deque[StageQueue[T]] = deque()  # Only the stages that have tasks waiting.
        self.closed = False

    def has_tasks(self) -> bool:
        return bool(self._stages)

    def put(self, stage: StageQueue[T], task: T, *, first: bool = False) -> Future[Result]:
        with self._changed:
            if self.closed:
                task.run(_refuse)
            else:
                if not stage.tasks:
                    self._stages.append(stage)
                stage.tasks.insert(0 if first else len(stage.tasks), task)
                self._changed.notify()
        return task.future

    def run_next(self, work: Callable[[T], Result], interrupted: Callable[[], bool] = bool) -> None:
        """Wait for one task and run it. Return early if the queue closes, or `interrupted()` is true."""
        with self._changed:
            while (stage := next((each for each in self._stages if each.running < each.width), None)) is None:
                if self.closed or interrupted():
                    return
                self._changed.wait()
            task = stage.tasks.popleft()
            stage.running += 1
            self._stages.remove(stage)
            if stage.tasks:
                self._stages.append(stage)
        task.run(work)
        with self._changed:
            stage.running -= 1
            if not task.future.done():
                self.put(stage, task, first=True)
            elif stage.tasks and len(self._stages) > 1:  # This thread may take another stage's task next.
                self._changed.notify()

    def resize(self, stage: StageQueue[T], width: int) -> None:
        with self._changed:
            stage.width = width
            self._changed.notify_all()

    def cancel(self, stage: StageQueue[T]) -> None:
        """Fail the stage's waiting tasks, and wake every thread to check whether it is interrupted."""
        with self._changed:
            if stage.tasks:
                self._stages.remove(stage)
            tasks, stage.tasks = stage.tasks, deque()
            self._changed.notify_all()
        for task in tasks:
            task.run(_refuse)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for stage in list(self._stages):
                self.cancel(stage)
            self._changed.notify_all()


def _refuse(task: Task) -> Result:
    raise Error(WORKERS_CLOSED)


def lower_priority() -> None:
    """Stop this thread from preempting others when it wakes. It would delay the loop that gave it work."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
