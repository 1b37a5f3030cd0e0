"""Executors in this process: inline, on the loop and on threads."""

import asyncio
import atexit
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import raisable
from headrace.runtime.step import (
    NO_ROW,
    STEP,
    STOP,
    Calls,
    Job,
    Result,
    Step,
    Watch,
    not_started,
    numbered,
    result_of,
    run_steps,
    with_rest,
)
from headrace.workers.task import StageQueue, Task, TaskQueue, lower_priority

_JOIN_SECONDS = 0.5
_EXIT_SECONDS = 5.0
_TURN_SECONDS = 0.002  # Calls that never wait give the loop a turn this often.
_LANE_SECONDS = 0.00005  # A turn wakes every lane that has yielded, so many lanes make it this long for each.
_REPORT_SECONDS = 0.01  # While other calls wait for a lane, a finished row waits up to this long for more.


class Inline:
    """Runs steps in the consumer's thread, where a debugger can follow them. `call` hands them over."""

    def __init__(self, steps: Sequence[Step], call: Callable[[Callable[[], None]], None]) -> None:
        self._steps, self._call = steps, call

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        task = Task(chunk, slot)
        self._call(lambda: task.run(self._work, caught=Exception))  # Ctrl-C must reach the consumer.
        return task.future

    def _work(self, task: Task) -> Result:
        return run_steps(self._steps, task.chunk, Job.of(task.slot, owns_globals=True), task.slot.first_step)

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


class _LoopTask(Task):
    """A chunk whose calls are shared out among the lanes of an `OnLoop`."""

    def __init__(self, chunk: Chunk, slot: Slot, step: Step, timeout: float | None) -> None:
        super().__init__(chunk, slot)
        self._step, self._timeout, self._job = step, timeout, Job.of(slot)
        self._calls: Calls | None = None
        self._started, self._total, self._seconds = 0, len(chunk) or 1, 0.0
        self._reported: list[int] = []  # Rows that are done, and that `slot.report` has yet to take.
        self._lanes: set[asyncio.Task[Any]] = set()  # Those that are in one of its calls.
        self.future.add_done_callback(partial(_cancel_all, self._lanes))

    def calls_left(self) -> int:
        return 0 if self._started >= self._total or self.future.done() else self._total - self._started

    async def call_next(self, lane: asyncio.Task[Any], reports: list[Callable[[], None]]) -> None:
        """Make one call. The last call to end sets the future. `reports` gets the calls of `slot.report`."""
        try:
            if self._calls is None:
                if self.slot.is_early():
                    return self.future.set_result(not_started(self.chunk, self.slot))
                self._calls = self._step.calls(numbered(self.chunk), self._job, self._timeout)
                self._total = self._calls.total
            self._lanes.add(lane)
            number, self._started, started_at = self._started, self._started + 1, time.perf_counter()
            try:
                if not await self._calls.make(number):
                    self._total = self._started
            finally:
                self._lanes.remove(lane)
                if self.future.done():  # Only this chunk was cancelled, so the lane goes on to the others.
                    lane.uncancel()
            self._seconds += time.perf_counter() - started_at
            if report := self.slot.report:
                self._reported.append(number)
                if len(self._reported) == 1:
                    reports.append(partial(report, self._take_reported))
            if not self._lanes and self._started == self._total and not self.future.done():
                self.future.set_result(result_of(self.chunk[:0], [], 0) if report else self._whole_result())
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not self.future.done():
                self.future.set_exception(raisable(error))
            if isinstance(error, asyncio.CancelledError) and lane.cancelling():
                raise

    def _whole_result(self) -> Result:
        return with_rest(self._result(None), self.chunk)

    def _take_reported(self) -> tuple[list[int], Result]:
        rows, self._reported = self._reported, []
        return rows, self._result(rows)

    def _result(self, rows: list[int] | None) -> Result:
        """It has the seconds and the retries since the last one."""
        assert self._calls is not None
        done, job = self._calls.finish(rows), self._job
        taken = job.cut or len(rows or self.chunk)
        result = result_of(done, [(taken, self._seconds)], taken, 0, job.peak_bytes, retries=job.retries)
        self._seconds = job.retries = 0
        return result


def _cancel_all(lanes: set[asyncio.Task[Any]], _: Future[Result]) -> None:
    for lane in lanes:
        lane.cancel()


class OnLoop:
    """Runs one step on the pipeline's loop, `width` calls at once, whatever chunks they belong to.

    A lane is an asyncio task that makes one call after another, always the oldest that has not started.
    """

    def __init__(self, step: Step, width: int, timeout: float | None) -> None:
        self._step, self._width, self._timeout = step, width, timeout
        self._waiting: deque[_LoopTask] = deque()
        self._lanes: set[asyncio.Task[None]] = set()
        self._turn_ends: float | None = None  # When the lanes must yield, in this pass of the loop.
        self._reports: list[Callable[[], None]] = []
        self._report_timer: asyncio.TimerHandle | None = None

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        self._waiting.append(task := _LoopTask(chunk, slot, self._step, self._timeout))
        self._add_lanes(len(chunk))
        return task.future

    def resize(self, width: int) -> None:
        self._width = width
        self._add_lanes(width)

    def native_ids(self) -> list[int]:
        return []

    def _add_lanes(self, wanted: int) -> None:
        for _ in range(min(wanted, self._width - len(self._lanes))):
            self._lanes.add(lane := asyncio.create_task(self._serve(), name=f"headrace {self._step.name}"))
            lane.add_done_callback(self._lanes.discard)

    async def _serve(self) -> None:
        lane = asyncio.current_task()
        assert lane is not None
        while self._waiting and len(self._lanes) <= self._width:
            if not self._waiting[0].calls_left():
                self._waiting.popleft()
                continue
            if self._turn_ends is None:
                self._turn_ends = time.perf_counter() + max(_TURN_SECONDS, _LANE_SECONDS * len(self._lanes))
                asyncio.get_running_loop().call_soon(setattr, self, "_turn_ends", None)
            if time.perf_counter() > self._turn_ends:
                await asyncio.sleep(0)
            else:
                await self._waiting[0].call_next(lane, self._reports)
                if self._reports:
                    self._report_soon()
        self._lanes.discard(lane)  # At once, or a chunk that is submitted now would count on this lane.

    def _report_soon(self) -> None:
        """A report has a fixed cost, so finished rows gather while the lanes have other calls to make."""
        spare = self._width // 4
        for task in self._waiting:
            if (spare := spare - task.calls_left()) < 0:
                if self._report_timer is None:
                    self._report_timer = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
                return
        self._report()

    def _report(self) -> None:
        if self._report_timer is not None:
            self._report_timer.cancel()
            self._report_timer = None
        while self._reports:
            self._reports.pop(0)()

    async def drain(self) -> None:
        """Wait for the cancelled calls to run their clean-ups."""
        if self._lanes:
            await asyncio.wait(self._lanes, timeout=_JOIN_SECONDS)

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


class _ThreadTask(Task):
    def __init__(self, chunk: Chunk, slot: Slot, steps: Sequence[Step]) -> None:
        super().__init__(chunk, slot)
        self.steps = steps


class Threads:
    """Runs steps on `width` threads. Each chunk runs inside `context()`, such as a CUDA stream."""

    def __init__(
        self,
        steps: Sequence[Step],
        width: int,
        timeout: float | None,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
        sharing: "Threads | None" = None,
    ) -> None:
        """It takes turns on the threads of `sharing`, if that is given. The two must be closed together."""
        self._steps, self._timeout, self._context = steps, timeout, context
        self._queue: TaskQueue[_ThreadTask] = sharing._queue if sharing else TaskQueue()
        self._tasks: StageQueue[_ThreadTask] = StageQueue(width)
        self._threads: list[tuple[threading.Thread, list[int], Watch]] = sharing._threads if sharing else []
        self._last_steps: dict[threading.Thread, Sequence[Step]] = sharing._last_steps if sharing else {}
        _alive.add(self)

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        future = self._queue.put(self._tasks, _ThreadTask(chunk, slot, self._steps))
        if len(self._threads) < self._tasks.width:
            progress = [0, NO_ROW, 0, 0]
            # A daemon, because a function that never returns must not keep the program from ending.
            thread = threading.Thread(target=self._serve, args=[progress], name="headrace step", daemon=True)
            thread.start()
            self._threads.append((thread, progress, Watch(progress, self._timeout)))
        return future

    def resize(self, width: int) -> None:
        self._queue.resize(self._tasks, width)

    def native_ids(self) -> list[int]:
        return [thread.native_id for thread, _, _ in self._threads if thread.native_id]

    def _serve(self, progress: list[int]) -> None:
        def work(task: _ThreadTask) -> Result:
            self._last_steps[threading.current_thread()] = task.steps
            job = Job.of(task.slot, progress=progress, timed=bool(self._timeout))
            with self._context():
                return run_steps(task.steps, task.chunk, job, task.slot.first_step)

        lower_priority()
        while not self._queue.closed:
            self._queue.run_next(work)

    def check(self) -> None:
        for thread, progress, watch in self._threads:
            if watch.overrun():
                stack = traceback.format_stack(sys._current_frames().get(thread.ident or 0))
                step = self._last_steps[thread][progress[STEP]]
                raise Error(
                    f"{step.name} ran past its timeout of {self._timeout} s "
                    "on a thread, which cannot be stopped. Use on='process' to have it retried. "
                    f"It was at:\n{stack[-1]}"
                )

    def close(self) -> None:
        if self._queue.closed:
            return
        self._queue.close()
        for _, progress, _ in self._threads:
            progress[STOP] = 1
        # A slow thread is left to finish. That is safe, since its views keep its buffers alive.
        _join([thread for thread, _, _ in self._threads], _JOIN_SECONDS)

    def end_before_exit(self) -> None:
        """Wait for built-in steps. A thread that returns from OpenCV during shutdown aborts Python."""
        if not any(step.runs_user_code for step in self._steps):
            self.close()
            _join([thread for thread, _, _ in self._threads], _EXIT_SECONDS)


_alive: weakref.WeakSet[Threads] = weakref.WeakSet()  # An executor stays here while its threads run.
os.register_at_fork(after_in_child=_alive.clear)


@atexit.register
def _end_threads() -> None:
    """This also covers a run that Ctrl-C interrupted as it opened or closed."""
    for threads in list(_alive):
        threads.end_before_exit()


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
