"""The process pool. A thread supervises each worker, feeding and replacing it, so the loop need not."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from headrace.formats.errors import Error
from headrace.memory.arena import Arena, Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Result, Step
from headrace.workers import wire
from headrace.workers.launchers import usable_cpus
from headrace.workers.process import Process
from headrace.workers.snapshot import Snapshot
from headrace.workers.supervision import (
    GRACE_SECONDS,
    Lost,
    Remote,
    run_with_retries,
    sending_chunk,
    sending_program,
)
from headrace.workers.task import TaskQueue, lower_priority

_WORKER = "a worker process"
_numbers = itertools.count()


class Pool:
    """Worker processes that several runs can share: `with Pool(4) as pool: pipe.open(workers=pool)`."""

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise ValueError(f"a Pool needs at least 1 worker, not {workers!r}")
        self.workers = workers or usable_cpus()
        self._queue: TaskQueue[Remote[Program]] = TaskQueue()
        self._supervisors: list[_Supervisor] = []
        self._starting = threading.Lock()
        self._pid = os.getpid()
        self._close = weakref.finalize(self, _close, self._queue, self._supervisors, self._pid)

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A run that still needs them fails."""
        self._close()

    def _start(self, first: "Program | None" = None) -> "TaskQueue[Remote[Program]]":
        if os.getpid() != self._pid:
            raise Error("this Pool belongs to the process that made it. Make another in the forked one")
        with self._starting:
            if self._queue.closed:
                raise Error("the Pool is closed")
            for number in range(len(self._supervisors), self.workers):  # If one fails, `close` ends the rest.
                self._supervisors.append(_Supervisor(self._queue, number, first))
        return self._queue


def _close(queue: "TaskQueue[Remote[Program]]", supervisors: list["_Supervisor"], owner: int) -> None:
    if os.getpid() == owner:
        queue.close()
        for supervisor in supervisors:
            if (process := supervisor.process) is not None:
                process.kill()
        for supervisor in supervisors:
            if supervisor is not threading.current_thread():
                supervisor.join()


class Program:
    """The steps of one run's process map stages, pickled once for all the workers."""

    def __init__(
        self, pool: Pool, stages: Sequence[Sequence[Step]], arena: Arena, timeout: float | None
    ) -> None:
        self.queue = pool._start()  # First, so that the workers start up while we pickle.
        self.number, self.stages, self.arena, self.timeout = next(_numbers), stages, arena, timeout
        with sending_program(stages, _WORKER):
            self.snapshot = Snapshot(local=True)
            self._descriptor, spans = wire.write_program(self.snapshot.dump(stages))
        self.request = "load", self.number, spans, self.snapshot.setup
        self._closed_at: float | None = None
        self._lock = threading.Lock()

    def descriptors(self) -> tuple[int, int]:
        """Copies for the caller to close, since ours could be closed, and reused, while it sends them."""
        with self._lock:
            if self.closed:
                raise Error("the run is closed")
            with ExitStack() as undo:
                undo.callback(os.close, program := os.dup(self._descriptor))
                arena = os.dup(self.arena.descriptor)
                undo.pop_all()
            return program, arena

    @property
    def closed(self) -> bool:
        return self._closed_at is not None

    def abandoned(self) -> bool:
        return self._closed_at is not None and time.monotonic() - self._closed_at > GRACE_SECONDS

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self._closed_at = time.monotonic()
                os.close(self._descriptor)


class InPool(Remote[Program]):
    """The executor of a stage in processes. Resizing may enlarge the pool, so the run must own it."""

    def __init__(self, pool: Pool, program: Program, index: int, width: int) -> None:
        super().__init__(program, index, width)
        self._pool = pool

    def resize(self, width: int) -> None:
        self._pool.workers = max(self._pool.workers, width)
        self._pool._start(self.program).resize(self._stage_queue, width)

    def native_ids(self) -> list[int]:
        ready = [each.process for each in self._pool._supervisors if self.program in each.loaded]
        return [process.pid for process in ready if process]


class _Supervisor(threading.Thread):
    def __init__(self, queue: TaskQueue[Remote[Program]], number: int, first: Program | None) -> None:
        """It takes no chunk until it has loaded `first`, whose run would have to wait for that chunk."""
        super().__init__(name="headrace supervisor", daemon=True)
        self._queue, self._number, self._first = queue, number, first
        self.process: Process | None = None
        self.loaded: set[Program] = set()
        self.start()

    def run(self) -> None:
        lower_priority()
        try:
            self._prepare()
            while not self._queue.closed:
                self._queue.serve(self._work, lambda: any(program.closed for program in self.loaded))
                self._forget_closed()
        finally:
            self._dismiss()

    def _prepare(self) -> None:
        try:
            self.process = Process(self._number)
            if self._first is not None:
                self._ready_for(self._first)
        except Exception:  # The first chunk tries again, and has someone to tell.
            self._dismiss()

    def _dismiss(self) -> None:
        process, self.process = self.process, None
        self.loaded.clear()
        if process is not None:
            process.close()

    def _forget_closed(self) -> None:
        for program in [program for program in self.loaded if program.closed]:
            self.loaded.discard(program)
            try:
                if self.process is not None:
                    self.process.call(("forget", program.number), abandoned=program.abandoned)
            except Lost:
                self._dismiss()

    def _work(self, stage: Remote[Program], chunk: Chunk, slot: Slot) -> Result:
        def attempt(terms: dict[str, Any]) -> Result:
            try:
                return self._attempt(stage, chunk, slot, terms)
            except Lost:
                self._dismiss()
                raise

        program = stage.program
        steps = program.stages[stage.index]
        return run_with_retries(
            attempt, steps, chunk, slot, program.timeout, lambda: self._queue.closed or program.closed
        )

    def _attempt(self, stage: Remote[Program], chunk: Chunk, slot: Slot, terms: dict[str, Any]) -> Result:
        program, arena = stage.program, stage.program.arena
        process = self._ready_for(program)
        lent: list[Any] = []  # What the worker may write to, kept from reuse until it has replied or died.

        def lend(array: Any) -> Any:
            lent.append(array)
            return array

        def allocate(sizes: list[int]) -> list[Any]:
            return [lend(arena.allocate(size)) for size in sizes]

        def answer(kind: str, *request: Any) -> Any:
            if kind == "fetch":
                return program.snapshot.answer(*request)
            if kind == "region":
                return arena.region_at(*request)
            if kind == "place":
                return arena.regions.offset_of(array := lend(slot.place(*request))), array.nbytes
            return [(arena.regions.offset_of(block), len(block)) for block in allocate(*request)]

        with sending_chunk(program.stages[stage.index], _WORKER):
            packed = wire.pack(chunk, arena.regions, allocate)
        payload, spans = process.call(
            ("run", program.number, stage.index, packed, terms),
            abandoned=lambda: self._queue.closed or program.abandoned(),
            answer=answer,
            timeout=program.timeout,
        )
        result: Result = wire.unpack(payload, spans, arena.view)
        return result

    def _ready_for(self, program: Program) -> Process:
        if program not in self.loaded:
            self._forget_closed()  # Its data set may hold what a process can open only once.
        if self.process is None:
            try:
                self.process = Process(self._number)
            except OSError as error:
                raise Error(f"a worker process could not be started: {error}") from error
        if program not in self.loaded:
            descriptors = program.descriptors()
            try:
                self.process.call(
                    program.request,
                    descriptors=descriptors,
                    answer=lambda _, request: program.snapshot.answer(request),
                    timeout=program.timeout,
                    abandoned=lambda: self._queue.closed or program.abandoned(),
                )
            except Lost as lost:
                if lost.by_signal:  # That may have been bad luck, but an exit would only happen again.
                    raise
                self._dismiss()
                raise Error(f"a worker process could not start. It {lost}") from None
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            self.loaded.add(program)
        return self.process
