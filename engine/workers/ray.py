"""Workers that are Ray actors. Messages are actor calls, and arrays go through Ray's object store."""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.errors import Error
from headrace.formats.source import Ids, Source, overrides
from headrace.memory.arena import Slot
from headrace.memory.region import Bytes, address_of
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import Failure, describe
from headrace.runtime.step import Result, Step, Stopped, Watch
from headrace.workers import wire
from headrace.workers.inherited import worker_variables
from headrace.workers.overlay import Setup
from headrace.workers.supervisor import (
    GRACE_SECONDS,
    Message,
    Program,
    RemoteTask,
    Server,
    Status,
    StatusFile,
    Supervisor,
    Worker,
    WorkerLost,
)
from headrace.workers.task import WORKERS_CLOSED

Column = tuple[Hashable | None, tuple[int, ...], np.dtype[Any]]
"""The path, shape and dtype of a chunk's rows in one column of a batch."""
Stamps = dict[str, tuple[int, int, int] | None]
"""The size, mtime and ctime of each file, or None if it cannot be read. A copy has another ctime."""

_POLL_SECONDS = 0.2
_WAIT_SECONDS = 60.0  # For a first actor.
_GROUP_SECONDS = 5.0  # For a first actor outside the caller's placement group.
_STATUS_SECONDS = 30.0  # A node that takes longer to read a status file is taken to be gone.
_CHECKS_PER_TIMEOUT = 4


def attached() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def connection() -> Any:
    """The `ray` module. Call this at every use: with no connection, Ray's functions would start a cluster."""
    if attached():
        return sys.modules["ray"]
    if find_spec("ray") is None:
        raise Error("on='ray' needs Ray, which is not installed. Run: pip install 'headrace[ray]'")
    raise Error(
        "on='ray' needs a connection to Ray, and headrace starts no cluster itself. "
        "Call ray.init() before the run opens, and ray.shutdown() only after it closes."
    )


def cluster_cpus() -> int:
    """0 with no connection."""
    return int(connection().cluster_resources().get("CPU", 0)) if attached() else 0


@functools.cache
def _remote(definition: Any) -> Any:
    return connection().remote(definition)


class RayProgram(Program):
    """A program whose pickle is in the object store. It has its own actors, which end when it closes."""

    recipient = "a Ray actor"

    def __init__(
        self, stages: Sequence[Sequence[Step]], sources: Sequence[Source | None], timeout: float | None
    ) -> None:
        """`sources` has the source that each stage reads, if any."""
        group = connection().util.get_current_placement_group()
        super().__init__(Supervisor(lambda _: Actor()), stages, timeout)
        self.sources = sources
        parcel = self._pickle(local=False)
        # Every file of records bears on the ids, so all of them are checked before the first chunk.
        files = [os.fspath(file) for source in sources if source is not None for file in source.data_files()]
        stamps = _stamps([*self.snapshot.paths, *files])
        self.reference = connection().put((parcel, stamps, self.snapshot.setup))
        self._group = group if group and any(each.get("CPU", 0) >= 1 for each in group.bundle_specs) else None
        self._patience = float(os.environ.get("HEADRACE_RAY_WAIT") or _WAIT_SECONDS)
        self._starved_since, self._longest_starved = time.monotonic(), 0.0

    def spare_group(self, waiting_since: float) -> Any:
        """For an actor that waits for a CPU: the caller's placement group, once it is time to try that too.

        The only free CPUs may be those that the group has reserved, as for a Tune trial.

        Raises:
            Error: If tasks have waited too long with no actor at all.
        """
        if self.closed:
            raise Error(WORKERS_CLOSED)
        actors = (worker for worker in self.supervisor.workers() if isinstance(worker, Actor))
        if any(actor.node for actor in actors) or not self.supervisor.queue.has_tasks():
            self._starved_since = time.monotonic()
        starved = time.monotonic() - max(self._starved_since, waiting_since)
        self._longest_starved = max(self._longest_starved, starved)  # Every waiting actor then acts alike.
        if self._longest_starved > self._patience:
            raise Error(
                f"Ray has had no room for an actor for {self._patience:g} s, and each needs one free "
                "CPU. Give other runs on this cluster a lower concurrency, add nodes, or set "
                "HEADRACE_RAY_WAIT to more seconds if nodes are on their way."
            )
        return self._group if self._longest_starved > min(_GROUP_SECONDS, self._patience / 2) else None

    def close(self) -> None:
        super().close()
        self.supervisor.close(GRACE_SECONDS)  # An actor that is killed in a chunk leaves its status file.
        self.reference = None


class Node(NamedTuple):
    """Where an actor runs."""

    id: str
    host: str
    pid: int


class Reply(NamedTuple):
    payload: bytes
    buffers: list[Bytes]
    columns: list[Column | None]
    """For each buffer, the column of the batch that it belongs in, if any."""


class Actor(Worker):
    """An actor belongs to this process, so Ray ends it if this process is killed."""

    def __init__(self) -> None:
        super().__init__()
        self.node: Node | None = None
        """None until Ray has found room for the actor."""
        self._name = f"headrace-actor-{uuid.uuid4().hex}"
        self._reply: Future[Message] = Future()
        self._checked_at, self._killed = 0.0, False
        self._handles: dict[Future[Node], Any] = {}
        self._request_cpu("DEFAULT")  # With no strategy, it would wait for CPUs that the caller holds.

    def _request_cpu(self, strategy: Any) -> None:
        options = {"num_cpus": 1, "runtime_env": {"env_vars": worker_variables()}}
        handle = _remote(ActorServer).options(**options, scheduling_strategy=strategy).remote(self._name)
        self._handles = {**self._handles, handle.node.remote().future(): handle}

    def _wait_for_cpu(self, program: RayProgram) -> None:
        """Keep whichever actor starts first: one outside the caller's placement group, or one in it."""
        while not (done := wait(self._handles, _POLL_SECONDS, FIRST_COMPLETED).done):
            strategies = connection().util.scheduling_strategies
            if (group := program.spare_group(self.started_at)) and len(self._handles) == 1:
                self._request_cpu(strategies.PlacementGroupSchedulingStrategy(group))
        if (error := (first := done.pop()).exception()) is not None:
            raise WorkerLost(f"could not start: {describe(error)}", Status())
        for other in self._handles.keys() - {first}:
            connection().kill(self._handles[other])
        self._handle, self.node = self._handles[first], first.result()

    def load(self, program: RayProgram) -> None:
        self._wait_for_cpu(program)
        self.call(program, ("load", program.number, program.reference))

    def run(self, program: RayProgram, task: RemoteTask) -> Result:
        assert self.node is not None
        with program.sending_chunk(task.stage):
            parcel = wire.wrap(task.chunk)
        stamps = _stamps(_sample_files(program.sources[task.stage], task.chunk.ids))
        reply = self.call(program, ("run", program.number, task.stage, parcel, stamps, task.job_options()))
        result = _copy_into(task.slot, reply)
        _check_missing_files(result.chunk, self.node.host)
        return result

    def _send(self, request: Message, attachments: Sequence[Any]) -> None:
        connection()
        self._reply = self._handle.serve.remote(attachments, *request).future()
        self._checked_at = time.monotonic()

    def _send_answer(self, request: Message, question: Message, value: Any) -> None:
        """An actor cannot wait for an answer during a call, so the call is repeated with the answer."""
        self._send(request, [(question, value)])

    def _receive(self) -> Message | None:
        assert self.node is not None
        if not wait([self._reply], _POLL_SECONDS).done:
            connection()
            return None
        reply, self._reply = self._reply, Future()  # A kept reply would pin its arrays in the object store.
        if (error := reply.exception()) is not None:  # The server returns its own errors, so this is Ray's.
            raise self._lost(f"died on {self.node.host}: {describe(error)}")
        return reply.result()

    def _has_overrun(self, watch: Watch, timeout: float) -> bool:
        if time.monotonic() - self._checked_at < timeout / _CHECKS_PER_TIMEOUT:
            return False
        self._progress[:] = self._status(self._reply).progress
        self._checked_at = time.monotonic()
        return watch.overrun()

    def _lost(self, how: str, *, dump: bool = False) -> WorkerLost:
        return WorkerLost(how, self._status(Future(), dump=dump, remove=True))

    def _status(self, unless: Future[Any], *, dump: bool = False, remove: bool = False) -> Status:
        """A task on the actor's node reads the status file, since a stuck or dead actor cannot."""
        assert self.node is not None
        strategies = connection().util.scheduling_strategies
        there = strategies.NodeAffinitySchedulingStrategy(self.node.id, soft=False)
        task = _remote(_read_status_file).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        status: Future[Status] = task.remote(self._name, self.node.pid, dump, remove).future()
        deadline = time.monotonic() + _STATUS_SECONDS
        while not wait([status], _POLL_SECONDS).done:
            if self._killed or unless.done() or time.monotonic() > deadline:
                return Status()
        return Status() if status.exception() else status.result()

    def kill(self) -> None:
        self._killed = True
        if attached():  # Otherwise the actor ended with the connection.
            for handle in self._handles.values():
                connection().kill(handle)


def _copy_into(slot: Slot, reply: Reply) -> Result:
    """The object store is read-only, so copy the arrays out, straight into the batch if they fit there."""
    blocks = []
    for buffer, column in zip(reply.buffers, reply.columns, strict=True):
        if column is None:
            blocks.append(slot.slab.arena.allocate(len(buffer)))
        else:
            blocks.append(slot.place(*column).reshape(-1).view(np.uint8))
        blocks[-1][:] = buffer
    result: Result = wire.unwrap((reply.payload, blocks), copy=False)
    return result._replace(finished_at=time.perf_counter())  # Another machine has another clock.


class ActorServer(Server):
    """The class that Ray runs as an actor."""

    name = RayProgram.recipient

    def __init__(self, status_name: str) -> None:
        super().__init__()
        self._status_name = status_name
        self._answers: dict[Message, Any] = {}
        self._question: Message | None = None

    def node(self) -> Node:
        return Node(connection().get_runtime_context().get_node_id(), socket.gethostname(), os.getpid())

    def serve(self, answers: Sequence[tuple[Message, Any]], *request: Any) -> Message:
        self._answers.update(answers)
        self._question = None
        reply = self.handle(*request)
        return self._question or reply

    def _ask(self, *question: Any) -> Any:
        if question not in self._answers:
            self._question = question
        if (answer := self._answers.get(question)) is None:
            raise Stopped
        return answer

    def load(self, number: int, program: tuple[wire.Parcel, Stamps, Setup]) -> None:
        parcel, self._stamps, setup = program
        _check_stamps(self._stamps)
        self._load(number, setup, partial(wire.unwrap, parcel))

    def run(
        self, number: int, stage: int, parcel: wire.Parcel, stamps: Stamps, options: dict[str, Any]
    ) -> Any:
        columns: dict[tuple[int, int], Column] = {}  # By address and size.
        arrays = []  # Kept alive, so that no other array gets one of those addresses.

        def place(path: Hashable | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            array = np.empty(shape, dtype)
            if path is not None:
                columns[address_of(array), array.nbytes] = path, shape, dtype
                arrays.append(array)
            return array

        def pack(result: Result) -> tuple[Reply, bool]:
            payload, buffers = wire.wrap(result)
            placed = [columns.get((address_of(buffer), len(buffer))) for buffer in buffers]
            return Reply(payload, buffers, placed), result.chunk.failed

        with _status_file(self._status_name) as progress:
            unpack = partial(wire.unwrap, parcel)
            reply, failed = self._run(number, stage, unpack, pack, place=place, progress=progress, **options)
        # The check comes last, so that it also notices a mount that went away during the chunk.
        _check_stamps(stamps | self._stamps if failed else stamps)
        return reply


@contextlib.contextmanager
def _status_file(name: str) -> Iterator[Any]:
    """Gives a job's progress, in a file that is removed unless the actor dies during the job."""
    with open(path := os.path.join(tempfile.gettempdir(), name), "x+b", buffering=0) as file:
        try:
            try:
                (status := StatusFile(file.fileno())).start()
            except OSError as error:  # Name the folder that is full.
                raise OSError(error.errno, error.strerror, tempfile.gettempdir()) from None
            status.take_stacks()
            yield status.map_progress()
        finally:
            faulthandler.disable()
            faulthandler.unregister(signal.SIGUSR1)
            if isinstance(sys.exception(), Exception | Stopped | None):  # `sys.exit` is a death too.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)


def _read_status_file(name: str, pid: int, dump: bool, remove: bool) -> Status:
    """There is no file while the actor is between jobs."""
    path = os.path.join(tempfile.gettempdir(), name)
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        if remove:
            os.unlink(path)
        return StatusFile(file.fileno()).read(pid if dump else None)
    return Status()


def _stamps(paths: Iterable[str]) -> Stamps:
    return {path: _stamp(path) for path in paths}


def _stamp(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        if os.access(path, os.R_OK):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _sample_files(source: Source | None, ids: Ids) -> Iterator[str]:
    """A source with a file for each sample may have millions, so each file is checked when it is read."""
    if source is None or overrides(source, "data_files"):
        return
    try:
        yield from [os.fspath(file) for file, *_ in source.locate(ids)]
    except Exception:  # Skip the bad samples. The reader reports them.
        if middle := len(ids) // 2:
            yield from _sample_files(source, ids[:middle])
            yield from _sample_files(source, ids[middle:])


def _check_stamps(stamps: Stamps) -> None:
    """In an actor: raise unless this node sees the very files that the stamps were taken from."""
    for path, stamp in stamps.items():
        if (found := _stamp(path)) != stamp:
            how = "cannot be read" if found is None else "is another file, or has changed,"
            raise _not_shared(path, how, socket.gethostname())


def _check_missing_files(chunk: Chunk, host: str) -> None:
    """If the user's code could not open a file on `host` that exists here, the sample is not at fault."""
    for item in chunk.data if chunk.failed else ():
        if type(item) is Failure and isinstance(item.error, FileNotFoundError | PermissionError):
            path = item.error.filename
            if isinstance(path, str | os.PathLike) and _stamp(os.fspath(path)) is not None:
                raise _not_shared(os.fspath(path), "cannot be read", host) from item.error


def _not_shared(path: str, how: str, host: str) -> Error:
    return Error(
        f"{path} {how} on the Ray node {host}. Mount one shared file system at that "
        "path on every node, or read it on this machine: give on='ray' to later steps only."
    )
