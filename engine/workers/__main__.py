"""A worker process. It answers its supervisor's requests, one at a time, until its socket closes."""

import ctypes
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
from headrace.runtime.step import Stopped
from headrace.workers import wire
from headrace.workers.inherited import LOW_DESCRIPTORS, become_worker, mirror_descriptors
from headrace.workers.overlay import Setup
from headrace.workers.process import ProcessProgram
from headrace.workers.supervisor import Server, StatusFile
from headrace.workers.task import lower_priority

_PR_SET_PDEATHSIG = 1


class SharedArena(Regions):
    """A run's arena, as a worker sees it. It owns the descriptor, and maps each region on first use."""

    def __init__(self, descriptor: int, region_at: Callable[[int], tuple[int, int]]) -> None:
        super().__init__()
        self._descriptor, self._region_at = descriptor, region_at
        weakref.finalize(self, os.close, descriptor)

    def view(self, offset: int, size: int) -> Bytes:
        if (region := self.holding(offset)) is None:
            self.mapped.append(region := Region(self._descriptor, *self._region_at(offset)))
        return region.view(offset - region.start, size)


class ProcessServer(Server):
    name = ProcessProgram.recipient

    def __init__(self, supervisor: Connection, progress: Any) -> None:
        super().__init__()
        self._supervisor, self._progress = supervisor, progress
        self._arenas: dict[int, SharedArena] = {}
        # The user's threads may ask questions too. The lock makes them wait between requests.
        self._socket_lock = threading.Lock()

    def serve(self) -> None:
        self._socket_lock.acquire()
        while True:
            request = self._supervisor.recv()
            self._socket_lock.release()
            reply = self.handle(*request)
            sys.stdout.flush()
            self._socket_lock.acquire()
            self._supervisor.send(reply)

    def load(self, number: int, spans: wire.Spans, setup: Setup) -> None:
        program, descriptor = (_renumbered(recv_handle(self._supervisor)) for _ in range(2))
        arena = SharedArena(descriptor, partial(self._ask, "region"))
        try:
            mirror_descriptors()
            self._load(number, setup, partial(wire.read_program, program, spans))
            self._arenas[number] = arena
        finally:
            os.close(program)

    def forget(self, number: int) -> None:
        super().forget(number)
        del self._arenas[number]

    def run(self, number: int, stage: int, packed: tuple[bytes, wire.Spans], options: dict[str, Any]) -> Any:
        arena = self._arenas[number]

        def place(path: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            return arena.view(*self._ask("place", path, shape, dtype)).view(dtype).reshape(shape)

        def allocate(sizes: list[int]) -> list[Bytes]:
            return [arena.view(*span) for span in self._ask("allocate", sizes)]

        # The input is copied, so that a function which changes it and then dies does not spoil the retry.
        unpack = partial(wire.unpack, *packed, lambda offset, size: arena.view(offset, size).copy())
        pack = partial(wire.pack, arena=arena, allocate=allocate)
        return self._run(number, stage, unpack, pack, place=place, progress=self._progress, **options)

    def _ask(self, *question: Any) -> Any:
        with self._socket_lock:
            self._supervisor.send(question)
            if (
                answer := self._supervisor.recv()
            ) is None:  # The supervisor failed, and raises its own error.
                raise Stopped
            return answer


def _renumbered(descriptor: int) -> int:
    """Move a descriptor above the low numbers, which `mirror_descriptors` needs."""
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
        # The kernel kills this process, even in a stuck call, when the thread that supervises it ends.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lower_priority()
    become_worker(number)
    socket, status_file = _renumbered(socket), StatusFile(_renumbered(status))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    status_file.take_stacks()
    try:
        ProcessServer(Connection(socket), status_file.map_progress()).serve()
    except (EOFError, ConnectionError):
        os._exit(0)  # Without waiting for threads that a function may have started.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
