"""What runs on Ray's nodes: an actor, and the task that looks at one from outside."""

import contextlib
import faulthandler
import os
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.memory.region import Bytes, Region, address_of
from headrace.runtime.failure import Failure
from headrace.runtime.step import NO_ROW, Job, Stopped, run_steps
from headrace.workers import stamps, wire
from headrace.workers.overlay import Overlay, Request, Setup
from headrace.workers.supervision import loading_program, sending_result

ACTOR = "a Ray actor"

_HEAD = struct.Struct("5q")  # A job's progress, and the actor's pid.
_DUMP_SECONDS = 0.05

Column = tuple[Hashable | None, tuple[int, ...], np.dtype[Any]]


class Reply(NamedTuple):
    payload: bytes
    buffers: list[Bytes]
    columns: list[Column | None]
    """For each buffer that is a chunk's rows of its batch, what to ask the slot for."""


class Missing(NamedTuple):
    """An actor cannot ask in the middle of a call. It is told the answer, and called again."""

    request: Request


class Status(NamedTuple):
    progress: list[int]
    stack: str


class Host:
    """An actor. An error of ours comes back as a Failure, so any that Ray raises means that it is lost."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._answers: dict[Request, wire.Parcel] = {}
        self._missing: Request | None = None

    def whereabouts(self) -> tuple[str, str]:
        import ray

        return ray.get_runtime_context().get_node_id(), socket.gethostname()

    def learn(self, request: Request, answer: wire.Parcel) -> None:
        self._answers[request] = answer

    def _fetch(self, request: Request) -> Callable[[], Any]:
        if request not in self._answers:
            self._missing = request
            raise Stopped
        return partial(wire.unwrap, self._answers[request])

    def _attempt(self, work: Callable[[], Any]) -> Any:
        self._missing = None
        try:
            with self._overlay.in_place():
                outcome = work()
        except (Exception, Stopped) as error:
            outcome = Failure(error, "actor")
        return Missing(self._missing) if self._missing else outcome

    def load(self, program: tuple[wire.Parcel, stamps.Stamps, Setup]) -> Failure | Missing | None:
        parcel, self._stamps, setup = program
        self._overlay = Overlay(setup, self._fetch)

        def work() -> None:
            stamps.check(self._stamps)
            with loading_program(ACTOR):
                self._stages = self._overlay.load(partial(wire.unwrap, parcel))

        failure: Failure | Missing | None = self._attempt(work)
        return failure

    def run(
        self, stage: int, parcel: wire.Parcel, files: stamps.Stamps, terms: dict[str, Any]
    ) -> Reply | Failure | Missing:
        placed: dict[
            tuple[int, int], tuple[Column, Any]
        ] = {}  # With the array, so no other gets its address.

        def place(path: Hashable | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            array = np.empty(shape, dtype)
            if path is not None:
                placed[address_of(array), array.nbytes] = (path, shape, dtype), array
            return array

        def work() -> Reply:
            job = Job(place, progress=progress, owns_globals=True, owns_input=True, **terms)
            result = run_steps(self._stages[stage], wire.unwrap(parcel), job)
            # Afterwards, so that a mount which went away meanwhile is noticed too.
            stamps.check(files | self._stamps if result.chunk.failed else files)
            with sending_result(self._stages[stage], ACTOR):
                payload, buffers = wire.wrap(result)
            columns = [placed.get((address_of(buffer), len(buffer)), [None])[0] for buffer in buffers]
            return Reply(payload, buffers, columns)

        try:
            with _reporting(self._name) as progress:
                reply: Reply | Failure | Missing = self._attempt(work)
        except OSError as error:  # Such as a full temporary folder, which another actor would meet too.
            error.filename = error.filename or tempfile.gettempdir()
            return Failure(error, "actor")
        return reply


def _status_file(name: str) -> str:
    return os.path.join(tempfile.gettempdir(), name)


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[Any]:
    """A job's progress, and any stack that we dump, in a file that outlasts us if we die in the job."""
    with open(_status_file(name), "x+b", buffering=0) as file:
        try:
            file.write(_HEAD.pack(0, NO_ROW, 0, 0, os.getpid()))
        except OSError:
            os.unlink(file.name)
            raise
        faulthandler.enable(file)
        faulthandler.register(signal.SIGUSR1, file)
        yield Region(file.fileno()).view(0, 32).data.cast("q")
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR1)
    with contextlib.suppress(FileNotFoundError):  # Not in a `finally`: `sys.exit` is a death too.
        os.unlink(file.name)


def look(name: str, *, dump: bool = False, remove: bool = False) -> Status | None:
    """Where an actor of this node is in its job, or was when it died. None if it has no job."""
    try:
        with open(_status_file(name), "rb", buffering=0) as file:
            if remove:
                os.unlink(file.name)
            *progress, pid = _HEAD.unpack(file.read(_HEAD.size))
            if dump:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGUSR1)
                time.sleep(_DUMP_SECONDS)
            return Status(progress, file.read().decode(errors="replace"))
    except (FileNotFoundError, struct.error):
        return None
