"""Running steps in other processes, local or in Ray, and replacing the workers that die or hang.

A `Supervisor` has a thread for each `Worker`. The thread sends one request at a time to the worker's
`Server`: ("load", ...) for a run's `Program`, ("run", ...) for a chunk, or ("forget", ...). The server may
ask questions, such as ("fetch", name) for a global that it lacks, and ends with ("done", value) or
("failed", failure). `process.py` and `ray.py` carry these messages.
"""

import contextlib
import faulthandler
import itertools
import logging
import os
import signal
import struct
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.memory.region import Region
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import Failure, describe, raisable
from headrace.runtime.machine import is_machines
from headrace.runtime.step import (
    NO_ROW,
    ROW,
    STEP,
    Job,
    Result,
    Step,
    Stopped,
    Watch,
    name_of,
    run_steps,
    with_rest,
)
from headrace.runtime.witness import Seen, Witness, witnessed
from headrace.workers import audit, wire
from headrace.workers.overlay import Overlay, Setup
from headrace.workers.snapshot import REMEDY, Snapshot
from headrace.workers.task import WORKERS_CLOSED, Retry, StageQueue, Task, TaskQueue, lower_priority

Message = tuple[Any, ...]

GRACE_SECONDS = 1.0
"""How long a worker may take to finish a closed run's chunk."""

_MOST_DEATHS = 3  # After killing this many workers, a sample is poison.
_DUMP_SECONDS = 0.05
_PROGRESS = struct.Struct("4q")
_log = logging.getLogger("headrace")
_program_numbers = itertools.count()


class Status(NamedTuple):
    progress: Sequence[int] = (0, NO_ROW, 0, 0)
    stack: str = ""


class WorkerLost(Exception):
    """The worker died, or must be killed. The message says how, as in "died of SIGKILL"."""

    def __init__(self, how: str, status: Status, *, exited: bool = False) -> None:
        super().__init__(f"{how}\n{status.stack}".rstrip())
        self.step, self.row = status.progress[STEP], status.progress[ROW]
        self.exited = exited
        """The process exited by itself, and was not ended by a signal."""


class Program:
    """The steps of a run's map stages, pickled once for all the workers."""

    recipient: str
    """What errors call a worker."""

    def __init__(
        self, supervisor: "Supervisor", stages: Sequence[Sequence[Step]], timeout: float | None
    ) -> None:
        self.supervisor, self.stages, self.timeout = supervisor, stages, timeout
        self.number = next(_program_numbers)
        self.replaced_workers = 0
        self._counting = threading.Lock()
        self._closed_at: float | None = None

    def count_replacement(self) -> None:
        with self._counting:
            self.replaced_workers += 1

    def _pickle(self, *, local: bool) -> wire.Parcel:
        names = ", ".join(map(name_of, self.stages))
        with _explained(f"{names} cannot be sent to {self.recipient}", REMEDY):
            self.snapshot = Snapshot(local=local)
            return self.snapshot.dump(self.stages)

    def sending_chunk(self, stage: int) -> contextlib.AbstractContextManager[None]:
        problem = f"a sample for {name_of(self.stages[stage])} cannot be sent to {self.recipient}"
        return _explained(problem, "Pass workers=0.")

    @property
    def closed(self) -> bool:
        return self._closed_at is not None

    def grace_is_over(self) -> bool:
        return self._closed_at is not None and time.monotonic() - self._closed_at > GRACE_SECONDS

    def close(self) -> None:
        self._closed_at = self._closed_at or time.monotonic()


class RemoteTask(Task):
    """A task, with its record of the workers that died on it."""

    def __init__(self, chunk: Chunk, slot: Slot, program: Program, stage: int) -> None:
        super().__init__(chunk, slot)
        self.program, self.stage = program, stage
        self._told = self.witnesses + program.stages[stage][0].witnesses
        self._first_death_at: float | None = None
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._poisoned: dict[tuple[int, int], str] = {}

    def job_options(self) -> dict[str, Any]:
        return {
            "slab_rows": self.slot.slab.rows,
            "byte_limit": self.slot.byte_limit,
            "strict": self.slot.strict,
            "timed": bool(self.program.timeout),
            "row_by_row": self._first_death_at is not None,
            "poisoned": self._poisoned,
            "has_witnesses": bool(self._told),
        }

    def report(self, seen: Seen) -> None:
        """Tell its witnesses what the worker saw. A cache checks its stamps on this machine."""
        if not self.program.snapshot.local:
            seen = seen._replace(files={path: it and audit.stamp_of(path) for path, it in seen.files.items()})
        for witness in self._told:
            witness.tell(seen)

    def record_death(self, lost: WorkerLost, worker_started_at: float) -> None:
        """Raises if the task should not be tried again."""
        self._first_death_at, at = self._first_death_at or time.monotonic(), (lost.step, lost.row)
        if lost.row != NO_ROW:
            step = self.program.stages[self.stage][lost.step]
            _log.warning("Replacing a worker. In %s, it %s", step.name, lost)
            self._deaths[at] += 1
            if self._deaths[at] == _MOST_DEATHS:
                self._poisoned[at] = f"it cost {_MOST_DEATHS} workers. The last {lost}"
        elif worker_started_at < self._first_death_at:
            # This death does not count. A lost node ends many workers, and one task may meet them all.
            _log.warning("Replacing a worker. It %s", lost)
        else:
            self._deaths[at] += 1
            if self._deaths[at] == _MOST_DEATHS:
                raise Error(f"workers keep dying outside any one sample. The last {lost}") from None
            _log.debug("Replacing a worker. It %s", lost)


class Worker(ABC):
    """The supervisor's end of one worker. Its requests raise `WorkerLost` if no reply comes."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.pid: int | None = None
        """None for a worker on another machine."""
        self.loaded: set[Program] = set()
        self._progress: MutableSequence[int] = [0, NO_ROW, 0, 0]

    @abstractmethod
    def load(self, program: Any) -> None: ...

    @abstractmethod
    def run(self, program: Any, task: RemoteTask) -> Result: ...

    @abstractmethod
    def kill(self) -> None:
        """Any thread may call this."""

    def close(self) -> None:
        self.kill()

    def call(
        self,
        program: Program,
        request: Message,
        answer: Callable[..., Any] | None = None,
        attachments: Sequence[Any] = (),
    ) -> Any:
        """Make a request and return the reply. `answer` is for the questions other than "fetch"."""
        self._progress[ROW] = NO_ROW
        refusal: Exception | None = None
        self._send(request, attachments)
        while True:
            kind, *content = message = self._wait(program)
            if kind == "done":
                return content[0]
            if kind == "failed":
                raise refusal or raisable(content[0].error)
            try:
                value = answer(*message) if answer and kind != "fetch" else program.snapshot.answer(*content)
            except Exception as error:  # Such as a closed run's arena. The worker can still serve other runs.
                value, refusal = None, error
            self._send_answer(request, message, value)

    def _wait(self, program: Program) -> Message:
        watch = Watch(self._progress, program.timeout)
        while (message := self._receive()) is None:
            if program.grace_is_over():
                raise self._lost("was no longer needed")
            if program.timeout and self._has_overrun(watch, program.timeout):
                raise self._lost(f"ran past the timeout of {program.timeout} s", dump=True)
        return message

    @abstractmethod
    def _send(self, request: Message, attachments: Sequence[Any]) -> None: ...

    @abstractmethod
    def _send_answer(self, request: Message, question: Message, value: Any) -> None: ...

    @abstractmethod
    def _receive(self) -> Message | None:
        """The worker's next message, or None after a short wait."""

    @abstractmethod
    def _has_overrun(self, watch: Watch, timeout: float) -> bool: ...

    @abstractmethod
    def _lost(self, how: str, *, dump: bool = False) -> WorkerLost:
        """The error to raise, with the worker's last status. `dump` first makes it write its stack."""


class Supervisor:
    """A queue of tasks and the threads that feed them to workers, so that the loop does not have to."""

    def __init__(self, spawn: Callable[[int], Worker]) -> None:
        """`spawn` starts the worker with a given number, without waiting for it."""
        self.spawn = spawn
        self.queue: TaskQueue[RemoteTask] = TaskQueue()
        self._threads: list[_WorkerThread] = []
        self._growing = threading.Lock()

    def grow(self, count: int, program: Program | None = None) -> None:
        """Have at least `count` workers. A new one takes no task until it has loaded `program`."""
        with self._growing:
            for number in range(len(self._threads), count):
                self._threads.append(_WorkerThread(self, number, program))

    def workers(self) -> list[Worker]:
        return [worker for thread in self._threads if (worker := thread.worker)]

    def close(self, grace_seconds: float = 0) -> None:
        self.queue.close()
        threads = [thread for thread in self._threads if thread is not threading.current_thread()]
        deadline = time.monotonic() + grace_seconds
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for worker in self.workers():
            worker.kill()
        for thread in threads:
            thread.join()


class _WorkerThread(threading.Thread):
    def __init__(self, supervisor: Supervisor, number: int, program: Program | None) -> None:
        super().__init__(name="headrace supervisor", daemon=True)
        self._queue, self._spawn = supervisor.queue, partial(supervisor.spawn, number)
        self.worker: Worker | None = None
        self._needs_start, self._preload = True, program
        self.start()

    def run(self) -> None:
        lower_priority()
        try:
            while not self._queue.closed:
                self._forget_closed()
                if self._needs_start:
                    # Start before taking a task, or the task would wait while other workers are free.
                    # A task meets any error again, and can report it.
                    with contextlib.suppress(Exception):
                        try:
                            self._ready_worker(self._preload)
                        except WorkerLost:  # As when its run has closed. The next run must not find it dead.
                            self._end_worker()
                    self._needs_start, self._preload = False, None
                self._queue.run_next(self._work, lambda: bool(self._closed_programs()))
        finally:
            self._end_worker()

    def _work(self, task: RemoteTask) -> Result:
        try:
            self._check_open(task.program)
            result = self._ready_worker(task.program).run(task.program, task)
            if result.seen is not None:
                task.report(result.seen)
            return with_rest(result, task.chunk)
        except WorkerLost as lost:
            started_at = self.worker.started_at if self.worker else 0
            self._end_worker()
            self._check_open(task.program)
            task.program.count_replacement()
            task.record_death(lost, started_at)
            self._needs_start, self._preload = True, task.program
            raise Retry from None

    def _check_open(self, program: Program | None) -> None:
        if self._queue.closed or (program and program.closed):
            raise Error(WORKERS_CLOSED)

    def _ready_worker(self, program: Program | None) -> Worker:
        if self.worker and program in self.worker.loaded:
            return self.worker
        self._forget_closed()  # A closed run's data set may hold what a process can open only once.
        worker = self.worker = self.worker or self._spawn()
        self._check_open(program)  # `Supervisor.close` may have missed the new worker.
        if program:
            try:
                worker.load(program)
            except WorkerLost as lost:
                if not lost.exited:  # A signal may be bad luck, but an exit would happen again.
                    raise
                self._end_worker()
                raise Error(f"{program.recipient} could not start. It {lost}") from None
            worker.loaded.add(program)
        return worker

    def _closed_programs(self) -> list[Program]:
        return [program for program in self.worker.loaded if program.closed] if self.worker else []

    def _forget_closed(self) -> None:
        try:
            for program in self._closed_programs():
                assert self.worker is not None
                self.worker.loaded.remove(program)
                self.worker.call(program, ("forget", program.number))
        except WorkerLost:
            self._end_worker()

    def _end_worker(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            worker.close()


class RemoteExecutor:
    """The executor of one of a program's map stages."""

    def __init__(self, program: Program, stage: int, width: int) -> None:
        self._supervisor, self._program, self._stage = program.supervisor, program, stage
        self._tasks: StageQueue[RemoteTask] = StageQueue(width)

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        return self._supervisor.queue.put(self._tasks, RemoteTask(chunk, slot, self._program, self._stage))

    def resize(self, width: int) -> None:
        """This may add workers, so the run must own the supervisor."""
        self._supervisor.grow(width, self._program)
        self._supervisor.queue.resize(self._tasks, width)

    def native_ids(self) -> list[int]:
        workers = self._supervisor.workers()
        return [worker.pid for worker in workers if worker.pid and self._program in worker.loaded]

    def check(self) -> None:
        pass

    def close(self) -> None:
        self._program.close()
        self._supervisor.queue.cancel(self._tasks)


class Server(ABC):
    """The worker's own end. A subclass adds `load` and `run`, which unpack what its transport sends."""

    name: str
    """What errors call the worker."""

    def __init__(self) -> None:
        self._programs: dict[int, tuple[Sequence[Sequence[Step]], Overlay]] = {}

    def handle(self, kind: str, *arguments: Any) -> Message:
        try:
            return "done", getattr(self, kind)(*arguments)
        except (Exception, Stopped) as error:
            return "failed", Failure(error, kind)

    def forget(self, number: int) -> None:
        del self._programs[number]

    @abstractmethod
    def _ask(self, *question: Any) -> Any:
        """The supervisor's answer. Raises `Stopped` if there is none."""

    def _load(self, number: int, setup: Setup, unpickle: Callable[[], Any]) -> None:
        overlay = Overlay(setup, lambda request: partial(wire.unwrap, self._ask("fetch", request)))
        with _explained(f"{self.name} could not load the pipeline's functions"), overlay.in_place():
            self._programs[number] = overlay.load(unpickle), overlay

    def _run(
        self,
        number: int,
        stage: int,
        unpack: Callable[[], Chunk],
        pack: Callable[[Result], Any],
        has_witnesses: bool,
        **options: Any,
    ) -> Any:
        stages, overlay = self._programs[number]
        with overlay.in_place():
            run = partial(run_steps, stages[stage], job=Job(owns_globals=True, owns_input=True, **options))
            result = _with_what_was_seen(run, unpack()) if has_witnesses else run(unpack())
            problem = f"what {name_of(stages[stage])} returned cannot leave {self.name}"
            with _explained(problem, "Return something that pickles, or pass workers=0."):
                return pack(result)


def _with_what_was_seen(run: Callable[[Chunk], Result], chunk: Chunk) -> Result:
    audit.watch_for_witnesses()
    with witnessed([witness := Witness()]):
        return run(chunk)._replace(seen=witness.take())


class StatusFile:
    """A worker's progress and then any dump of its stack. It can be read when the worker is stuck or dead."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def start(self) -> None:
        os.write(self.descriptor, _PROGRESS.pack(0, NO_ROW, 0, 0))

    def map_progress(self) -> Any:
        return Region(self.descriptor).view(0, _PROGRESS.size).data.cast("q")

    def take_stacks(self) -> None:
        """In the worker: dump the stack here on a crash, or when `read` asks for it."""
        faulthandler.enable(self.descriptor)
        faulthandler.register(signal.SIGUSR1, self.descriptor)

    def read(self, dump_pid: int | None = None) -> Status:
        """The process `dump_pid` is first made to dump its stack."""
        if dump_pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(dump_pid, signal.SIGUSR1)
            time.sleep(_DUMP_SECONDS)
        if len(data := os.pread(self.descriptor, 1 << 16, 0)) < _PROGRESS.size:  # Not started yet.
            return Status()
        return Status(_PROGRESS.unpack_from(data), data[_PROGRESS.size :].decode(errors="replace"))


@contextlib.contextmanager
def _explained(problem: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machines(error):  # The remedy would be wrong for a full disk, for example.
            raise
        raise Error(f"{problem}: {describe(error)}{remedy and '. '}{remedy}") from error
