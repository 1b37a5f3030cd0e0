"""Executors in this process: inline, on the loop and on threads."""

import asyncio
import atexit
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

import anyio

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import raisable
from headrace.runtime.step import (
    NO_ROW,
    STEP,
    STOP,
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


class OnLoop:
    """Runs one step as tasks on the pipeline's loop: `width` chunks at once, and one call for each."""

    def __init__(self, step: Step, width: int, timeout: float | None) -> None:
        self._step, self._timeout = step, timeout
        self._limiter = anyio.CapacityLimiter(width)
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        future: Future[Result] = Future()
        task = asyncio.create_task(self._work(chunk, slot, future), name=f"headrace {self._step.name}")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        future.add_done_callback(lambda future: future.cancelled() and task.cancel())
        return future

    def resize(self, width: int) -> None:
        self._limiter.total_tokens = width

    def native_ids(self) -> list[int]:
        return []

    async def _work(self, chunk: Chunk, slot: Slot, future: Future[Result]) -> None:
        try:
            async with self._limiter:
                if slot.is_early():
                    return future.set_result(not_started(chunk, slot))
                job, started = Job.of(slot), time.perf_counter()
                done = await self._step.on_loop(numbered(chunk), job, self._timeout)
            taken = job.cut or len(chunk)
            work = [(taken, time.perf_counter() - started)]
            future.set_result(with_rest(result_of(done, work, taken, 0, job.peak_bytes), chunk))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not future.done():
                future.set_exception(raisable(error))

    async def drain(self) -> None:
        """Wait for the cancelled tasks to run their clean-ups."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_JOIN_SECONDS)

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


class Threads:
    """Runs steps on `width` threads. Each chunk runs inside `context()`, such as a CUDA stream."""

    def __init__(
        self,
        steps: Sequence[Step],
        width: int,
        timeout: float | None,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._steps, self._timeout, self._context = steps, timeout, context
        self._queue: TaskQueue[Task] = TaskQueue()
        self._tasks: StageQueue[Task] = StageQueue(width)
        self._threads: list[tuple[threading.Thread, list[int], Watch]] = []
        _alive.add(self)

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        future = self._queue.put(self._tasks, Task(chunk, slot))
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
        def work(task: Task) -> Result:
            job = Job.of(task.slot, progress=progress, timed=bool(self._timeout))
            with self._context():
                return run_steps(self._steps, task.chunk, job, task.slot.first_step)

        lower_priority()
        while not self._queue.closed:
            self._queue.run_next(work)

    def check(self) -> None:
        for thread, progress, watch in self._threads:
            if watch.overrun():
                stack = traceback.format_stack(sys._current_frames().get(thread.ident or 0))
                raise Error(
                    f"{self._steps[progress[STEP]].name} ran past its timeout of {self._timeout} s "
                    "on a thread, which cannot be stopped. Use on='process' to have it retried. "
                    f"It was at:\n{stack[-1]}"
                )

    def close(self) -> None:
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
