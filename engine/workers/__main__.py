"""A worker process. It answers its supervisor's requests, one at a time, until its socket closes."""

import ctypes
import faulthandler
import fcntl
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np

from headrace.memory.region import Bytes, Region, Regions
from headrace.runtime.failure import Failure
from headrace.runtime.step import Job, Stopped, run_steps
from headrace.workers import wire
from headrace.workers.inherited import LOW_DESCRIPTORS, become_worker, mirror_descriptors
from headrace.workers.overlay import Overlay, Setup
from headrace.workers.supervision import loading_program, sending_result
from headrace.workers.task import lower_priority

_PR_SET_PDEATHSIG = 1


class SharedArena(Regions):
    """A run's arena, as a worker sees it. It owns the descriptor, and maps each region at its first use."""

    def __init__(self, descriptor: int, region_at: Callable[[int], tuple[int, int]]) -> None:
        super().__init__()
        self._descriptor, self._region_at = descriptor, region_at
        weakref.finalize(self, os.close, descriptor)

    def view(self, offset: int, size: int) -> Bytes:
        if (region := self.holding(offset)) is None:
            self.mapped.append(region := Region(self._descriptor, *self._region_at(offset)))
        return region.view(offset - region.start, size)


class Worker:
    def __init__(self, supervisor: Connection, progress: Any) -> None:
        self._supervisor, self._progress = supervisor, progress
        self._programs: dict[int, tuple[Any, SharedArena, Overlay]] = {}
        self._talking = threading.Lock()  # A thread of the user's may ask too, but only during a request.

    def serve(self) -> None:
        self._talking.acquire()
        while True:
            request, *arguments = self._supervisor.recv()
            self._talking.release()
            try:
                reply = "done", getattr(self, request)(*arguments)
            except (Exception, Stopped) as error:
                reply = "failed", Failure(error, request)
            sys.stdout.flush()
            self._talking.acquire()
            self._supervisor.send(reply)

    def load(self, number: int, spans: wire.Spans, setup: Setup) -> None:
        program, descriptor = (_out_of_the_way(recv_handle(self._supervisor)) for _ in range(2))
        arena = SharedArena(descriptor, partial(self._ask, "region"))
        overlay = Overlay(setup, lambda request: partial(wire.unwrap, self._ask("fetch", request)))
        try:
            mirror_descriptors()
            with loading_program("a worker"), overlay.in_place():
                stages = overlay.load(partial(wire.read_program, program, spans))
                self._programs[number] = stages, arena, overlay
        finally:
            os.close(program)

    def forget(self, number: int) -> None:
        del self._programs[number]

    def run(
        self, number: int, stage: int, packed: tuple[bytes, wire.Spans], terms: dict[str, Any]
    ) -> tuple[bytes, wire.Spans]:
        stages, arena, overlay = self._programs[number]

        def place(path: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            return arena.view(*self._ask("place", path, shape, dtype)).view(dtype).reshape(shape)

        def allocate(sizes: list[int]) -> list[Bytes]:
            return [arena.view(*span) for span in self._ask("allocate", sizes)]

        with overlay.in_place():
            # Copied, so that a function which changes its input and dies leaves it whole for the next try.
            chunk = wire.unpack(*packed, lambda offset, size: arena.view(offset, size).copy())
            job = Job(place, progress=self._progress, owns_globals=True, owns_input=True, **terms)
            result = run_steps(stages[stage], chunk, job)
            with sending_result(stages[stage], "a worker process"):
                return wire.pack(result, arena, allocate)

    def _ask(self, *request: Any) -> Any:
        with self._talking:
            self._supervisor.send(request)
            if (answer := self._supervisor.recv()) is None:  # Refused. The supervisor knows why.
                raise Stopped
            return answer


def _out_of_the_way(descriptor: int) -> int:
    """The low numbers are for the parent's files."""
    with suppress(OSError):  # The limit on open files may be lower.
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, LOW_DESCRIPTORS)
        os.close(descriptor)
        return moved
    os.set_inheritable(descriptor, False)
    return descriptor


def main(socket: int, status: int, stderr: int, number: int) -> None:
    os.dup2(stderr, 2)
    os.close(stderr)
    if sys.platform == "linux":
        # Even if stuck in a call. It fires when the thread that started us ends, which is our supervisor.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lower_priority()
    become_worker(number)
    socket, status = _out_of_the_way(socket), _out_of_the_way(status)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # The status file holds our progress, and after that any stack that we dump.
    faulthandler.enable(status)
    faulthandler.register(signal.SIGUSR1, status)
    try:
        Worker(Connection(socket), Region(status).view(0, 32).data.cast("q")).serve()
    except (EOFError, ConnectionError):
        os._exit(0)  # Without waiting for threads that a function may have started.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
