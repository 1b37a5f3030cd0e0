"""A run's Ray actors. Threads feed and replace them, so the loop need not."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.formats.errors import Error
from headrace.formats.source import Source
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Result, Step
from headrace.workers import stamps, wire
from headrace.workers.actor import POLL_SECONDS, Actor, Vanished
from headrace.workers.actor_side import ACTOR, Missing, Reply
from headrace.workers.cluster import callers_group, connection
from headrace.workers.snapshot import Snapshot
from headrace.workers.supervision import (
    GRACE_SECONDS,
    Lost,
    Remote,
    run_with_retries,
    sending_chunk,
    sending_program,
)
from headrace.workers.task import WORKERS_CLOSED, TaskQueue, lower_priority

_WAIT_SECONDS = 60.0
_GROUP_SECONDS = 5.0
_log = logging.getLogger("headrace")


class Actors:
    """A chunk takes whichever actor is free, so it never waits for one that Ray has no room for."""

    def __init__(
        self,
        stages: Sequence[Sequence[Step]],
        sources: Sequence[Source | None],
        count: int,
        timeout: float | None,
    ) -> None:
        """`sources` has what each map stage reads, if anything."""
        self._spare_group = callers_group()
        self._stages, self._sources, self._timeout = stages, sources, timeout
        self._patience = float(os.environ.get("HEADRACE_RAY_WAIT") or _WAIT_SECONDS)
        with sending_program(stages, ACTOR):
            self.snapshot = Snapshot(local=False)
            parcel = self.snapshot.dump(stages)
        files = stamps.stamps_of(
            [*self.snapshot.paths, *(file for each in sources for file in stamps.lasting_files(each))]
        )
        self._program = connection().put((parcel, files, self.snapshot.setup))
        self.queue: TaskQueue[Remote[Actors]] = TaskQueue()
        self._actors: set[Actor] = set()
        self._idle: queue.SimpleQueue[Actor | None] = queue.SimpleQueue()  # None wakes a waiter, to close.
        self._lock, self._first_in_line = threading.Lock(), threading.Lock()
        self._closed_at: float | None = None
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(count):
                self._spawn()
                (
                    thread := threading.Thread(target=self._serve, name="headrace supervisor", daemon=True)
                ).start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def _spawn(self, group: Any = None) -> None:
        with self._lock:
            if self._closed_at is None:
                self._actors.add(actor := Actor(group))
                actor.started.add_done_callback(lambda _: self._idle.put(actor))

    def _serve(self) -> None:
        lower_priority()
        while not self.queue.closed:
            self.queue.serve(self._work)

    def _work(self, stage: "Remote[Actors]", chunk: Chunk, slot: Slot) -> Result:
        steps, began = self._stages[stage.index], time.monotonic()
        with sending_chunk(steps, ACTOR):
            parcel = wire.wrap(chunk)

        def attempt(terms: dict[str, Any]) -> Result:
            while True:
                actor = self._borrow()
                try:
                    with self._using(actor):
                        files = stamps.stamps_of(stamps.files_of(self._sources[stage.index], chunk.ids))
                        reply = self._call(actor, "run", stage.index, parcel, files, terms)
                except Vanished as lost:
                    # A node takes many actors with it, and one chunk may be handed them all in turn.
                    if actor.born > began or self.queue.closed:
                        raise
                    _log.warning("Replacing a worker. It %s", lost)
                else:
                    result = _landed(reply, slot)
                    stamps.check_failures(result.chunk, actor.started.result()[1])
                    return result

        return run_with_retries(attempt, steps, chunk, slot, self._timeout, lambda: self.queue.closed)

    def _borrow(self) -> Actor:
        with self._first_in_line:  # Or a thread that gives one back could take it again, past older chunks.
            deadline = time.monotonic() + self._patience
            while not self.queue.closed:
                connection()
                with contextlib.suppress(queue.Empty):
                    if (actor := self._idle.get(timeout=POLL_SECONDS)) is not None:
                        return actor
                with self._lock:
                    if any(each.started.done() for each in self._actors):
                        deadline = time.monotonic() + self._patience
                waited = time.monotonic() + self._patience - deadline
                if self._spare_group and waited > min(_GROUP_SECONDS, self._patience / 2):
                    # The cluster's only free CPUs may be those that the caller's group has reserved.
                    group, self._spare_group = self._spare_group, None
                    for _ in self._threads:
                        self._spawn(group)
                    deadline = time.monotonic() + self._patience
                if time.monotonic() > deadline:
                    raise Error(
                        f"Ray has had no room for an actor for {self._patience:g} s, and each needs one free "
                        "CPU. Give other runs on this cluster a lower concurrency, add nodes, or set "
                        "HEADRACE_RAY_WAIT to more seconds if nodes are on their way."
                    )
        raise Error(WORKERS_CLOSED)

    @contextlib.contextmanager
    def _using(self, actor: Actor) -> Iterator[None]:
        try:
            if not actor.loaded:
                self._call(actor, "load", self._program)
                actor.loaded = True
            yield
        except Lost:
            with self._lock:
                self._actors.discard(actor)
            actor.kill()
            self._spawn(actor.group)
            raise
        finally:
            if actor in self._actors:
                self._idle.put(actor)

    def _call(self, actor: Actor, *request: Any) -> Any:
        call = partial(actor.call, abandoned=self._abandoned, timeout=self._timeout)
        while isinstance(reply := call(*request), Missing):
            call("learn", reply.request, self.snapshot.answer(reply.request))
        return reply

    def _abandoned(self) -> bool:
        return self._closed_at is not None and time.monotonic() - self._closed_at > GRACE_SECONDS

    def close(self) -> None:
        with self._lock:
            if self._closed_at is not None:
                return
            self._closed_at = time.monotonic()
        self.queue.close()
        self._idle.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        while self._actors:
            self._actors.pop().kill()
        self._program = None


def _landed(reply: Reply, slot: Slot) -> Result:
    """Copied out of the object store, which is read-only, and straight into the batch."""
    blocks = []
    for buffer, column in zip(reply.buffers, reply.columns, strict=True):
        if column is None:
            blocks.append(slot.slab.arena.allocate(len(buffer)))
        else:
            blocks.append(slot.place(*column).reshape(-1).view(np.uint8))
        blocks[-1][:] = buffer
    result: Result = wire.unwrap((reply.payload, blocks), copy=False)
    return result._replace(finished_at=time.perf_counter())  # Another machine has another clock.
