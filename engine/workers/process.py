"""Worker processes on this machine. Messages go over a socket, and arrays through the run's shared arena."""

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, Self

from headrace.formats.errors import Error
from headrace.memory.arena import Arena
from headrace.memory.region import anonymous_file
from headrace.runtime.step import Result, Step, Watch
from headrace.workers import wire
from headrace.workers.inherited import worker_variables
from headrace.workers.launchers import usable_cpus
from headrace.workers.supervisor import (
    Message,
    Program,
    RemoteTask,
    StatusFile,
    Supervisor,
    Worker,
    WorkerLost,
)

_POLL_SECONDS = 0.05
_STALL = struct.pack("ll", 10, 0)  # A worker that stalls for 10 s in the middle of a message is lost.


class Pool:
    """Worker processes that several runs can share, so that each run need not start its own.

    The workers start when the pool is entered or first used. A worker that dies is replaced.

    Args:
        workers: How many processes. The default is one for each CPU that this rank may use.

    Raises:
        ValueError: If `workers` is not a whole number of at least 1.

    Example:
        >>> with hr.Pool(2) as pool:
        ...     list(hr.Pipeline([-1, -2]).map(abs).open(workers=pool))
        ...     list(hr.Pipeline([3, 4]).map(str).open(workers=pool))
        [1, 2]
        ['3', '4']
    """

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise ValueError(f"a Pool needs at least 1 worker, not {workers!r}")
        self.workers = workers or usable_cpus()
        self._supervisor, self._pid = Supervisor(Process), os.getpid()
        self._close = weakref.finalize(self, _close, self._supervisor, self._pid)

    def __enter__(self) -> Self:
        _start(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A run that still needs them fails."""
        self._close()


def _start(pool: Pool) -> Supervisor:
    if os.getpid() != pool._pid:
        raise Error("this Pool belongs to the process that made it. Make another in the forked one")
    if pool._supervisor.queue.closed:
        raise Error("the Pool is closed")
    pool._supervisor.grow(pool.workers)
    return pool._supervisor


def _close(supervisor: Supervisor, owner: int) -> None:
    if os.getpid() == owner:
        supervisor.close()


class ProcessProgram(Program):
    """A program whose pickle is in a file that every worker maps, so they share a data set's arrays."""

    recipient = "a worker process"

    def __init__(
        self, pool: Pool, stages: Sequence[Sequence[Step]], arena: Arena, timeout: float | None
    ) -> None:
        super().__init__(_start(pool), stages, timeout)  # The workers start while the steps are pickled.
        self.arena, self._lock = arena, threading.Lock()
        self._descriptor, self.spans = wire.write_program(self._pickle(local=True))

    def descriptors(self, cleanup: contextlib.ExitStack) -> list[int]:
        """Duplicates of the pickle's and the arena's descriptors, which `close` could close in mid-send."""
        copies = []
        with self._lock:
            if self.closed:
                raise Error("the run is closed")
            for descriptor in (self._descriptor, self.arena.descriptor):
                copies.append(os.dup(descriptor))
                cleanup.callback(os.close, copies[-1])
        return copies

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                super().close()
                os.close(self._descriptor)


class Process(Worker):
    """A child process that runs `__main__.py`."""

    pid: int

    def __init__(self, number: int) -> None:
        super().__init__()
        self._reaping, self._killed = threading.Lock(), False
        try:
            with contextlib.ExitStack() as resources:
                self._spawn(number, resources)
                self._resources = resources.pop_all()
        except OSError as error:
            raise Error(f"a worker process could not be started: {error}") from error

    def _spawn(self, number: int, resources: contextlib.ExitStack) -> None:
        self._status = StatusFile(status := anonymous_file("status"))
        resources.callback(os.close, status)
        self._status.start()
        self._progress = self._status.map_progress()
        ours, theirs = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, _STALL)
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._connection = resources.enter_context(Connection(ours.detach()))
        # The connection's own `poll` and `send` are slow: each call makes a selector or a pickler's table.
        self._replies = select.poll()
        self._replies.register(self._connection, select.POLLIN)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs, open(os.dup(2), "wb", buffering=0) as stderr:
            descriptors = theirs.fileno(), status, stderr.fileno()
            # `multiprocessing` would import the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace.workers", *map(str, [*descriptors, number])],
                stdin=subprocess.DEVNULL,
                stderr=status,  # Only during start-up, so that a failure to start can be reported.
                pass_fds=descriptors,
                process_group=0,  # The worker gets no Ctrl-C, and its children can be killed with it.
                env={**os.environ, **worker_variables(), "PYTHONPATH": path},
            )
        self.pid = self._process.pid

    def load(self, program: ProcessProgram) -> None:
        with contextlib.ExitStack() as cleanup:
            request = "load", program.number, program.spans, program.snapshot.setup
            self.call(program, request, attachments=program.descriptors(cleanup))

    def run(self, program: ProcessProgram, task: RemoteTask) -> Result:
        arena = program.arena
        lent: list[Any] = []  # The worker may write to these arrays until it has replied or died.

        def allocate(sizes: list[int]) -> list[Any]:
            lent.extend(blocks := [arena.allocate(size) for size in sizes])
            return blocks

        def answer(kind: str, *question: Any) -> Any:
            if kind == "region":
                return arena.region_at(*question)
            if kind == "place":
                lent.append(array := task.slot.place(*question))
                return arena.regions.offset_of(array), array.nbytes
            return [(arena.regions.offset_of(block), len(block)) for block in allocate(*question)]

        with program.sending_chunk(task.stage):
            packed = wire.pack(task.chunk, arena.regions, allocate)
        request = "run", program.number, task.stage, packed, task.job_options()
        payload, spans = self.call(program, request, answer)
        result: Result = wire.unpack(payload, spans, arena.view)
        return result

    def _send(self, request: Any, attachments: Sequence[int] = ()) -> None:
        try:
            self._connection.send_bytes(pickle.dumps(request))
            for descriptor in attachments:
                send_handle(self._connection, descriptor, self.pid)
        except OSError:
            raise self._lost() from None

    def _send_answer(self, request: Message, question: Message, value: Any) -> None:
        self._send(value)

    def _receive(self) -> Message | None:
        with contextlib.suppress(EOFError, OSError):
            if self._replies.poll(1000 * _POLL_SECONDS):
                message: Message = self._connection.recv()
                return message
            with self._reaping:  # A dead worker's child may hold the socket open, so check the process too.
                if self._process.poll() is None:
                    return None
        raise self._lost()

    def _has_overrun(self, watch: Watch, timeout: float) -> bool:
        stopped = None  # By SIGSTOP.
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                stopped = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        return watch.overrun(frozen=stopped is not None)

    def _lost(self, how: str = "", *, dump: bool = False) -> WorkerLost:
        if not how:
            with self._reaping, contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2 * _POLL_SECONDS)  # The socket closes just before the process ends.
        status = self._status.read(self.pid if dump else None)
        self.kill()
        code = self._process.returncode
        how = how or (f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}")
        return WorkerLost(how, status, exited=code >= 0)

    def kill(self) -> None:
        with self._reaping:
            if not self._killed:  # Even if the worker has exited, its children may not have.
                self._killed = True
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._process.kill()
                self._process.wait()

    def close(self) -> None:
        self.kill()
        self._resources.close()


def _signal_name(number: int) -> str:
    """Most real-time signals have no name."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
