"""One Ray actor, as its supervisors see it."""

import functools
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from headrace.runtime.failure import Failure, describe, raisable
from headrace.runtime.step import NO_ROW, ROW, STEP, Watch
from headrace.workers.actor_side import Host, Status, look
from headrace.workers.cluster import attached, connection
from headrace.workers.inherited import worker_variables
from headrace.workers.supervision import Lost

POLL_SECONDS = 0.2

_LOOK_SECONDS = 30.0  # A node that takes longer to answer is taken to be gone.
_LOOKS_PER_TIMEOUT = 4


class Vanished(Lost):
    """It was lost with its node, or between jobs, so nothing points to the chunk."""


@functools.cache
def _remote(definition: Any) -> Any:
    return connection().remote(definition)


class Actor:
    """It belongs to this process, so Ray ends it if we are killed."""

    def __init__(self, group: Any = None) -> None:
        """It takes its CPU from the placement group `group`, or else from outside any."""
        strategies = connection().util.scheduling_strategies
        self.group, self.born, self.loaded = group, time.monotonic(), False
        self._name = f"headrace-actor-{uuid.uuid4().hex}"
        options = _remote(Host).options(
            num_cpus=1,
            runtime_env={"env_vars": worker_variables()},
            # With no strategy it would join the caller's group, whose CPUs the caller may hold.
            scheduling_strategy=strategies.PlacementGroupSchedulingStrategy(group) if group else "DEFAULT",
        )
        self._handle = options.remote(self._name)
        self.started: Future[tuple[str, str]] = self._handle.whereabouts.remote().future()
        """Its node's id and name, once Ray has found room for it."""

    def call(
        self, method: str, *arguments: Any, abandoned: Callable[[], bool], timeout: float | None = None
    ) -> Any:
        """Raises `Lost` if it never replies."""
        if (error := self.started.exception()) is not None:
            raise Vanished(f"could not start: {describe(error)}", (0, NO_ROW))
        connection()
        reference = getattr(self._handle, method).remote(*arguments)
        reply, progress = reference.future(), [0, NO_ROW, 0, 0]
        watch, looked_at = Watch(progress, timeout), time.monotonic()
        while not wait([reply], POLL_SECONDS).done:
            connection()
            if abandoned():
                raise self._lost("was no longer needed", abandoned)
            if timeout and time.monotonic() - looked_at > timeout / _LOOKS_PER_TIMEOUT:
                status = self._look(lambda: reply.done() or abandoned())
                progress[:], looked_at = status.progress if status else [0, NO_ROW, 0, 0], time.monotonic()
                if watch.overrun():
                    raise self._lost(f"ran past the timeout of {timeout} s", abandoned, dump=True)
        if (error := reply.exception()) is not None:
            raise self._lost(f"died on {self.started.result()[1]}: {describe(error)}", abandoned)
        if isinstance(answer := reply.result(), Failure):
            raise raisable(answer.error)
        return answer

    def _look(self, give_up: Callable[[], bool], **options: bool) -> Status | None:
        """By a task of its own, since an actor that is stuck or dead cannot say where."""
        strategies = connection().util.scheduling_strategies
        there = strategies.NodeAffinitySchedulingStrategy(self.started.result()[0], soft=False)
        task = _remote(look).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        seen: Future[Status | None] = task.remote(self._name, **options).future()
        deadline = time.monotonic() + _LOOK_SECONDS
        while not wait([seen], POLL_SECONDS).done:
            if give_up() or time.monotonic() > deadline:
                return None
        return None if seen.exception() else seen.result()

    def _lost(self, how: str, abandoned: Callable[[], bool], dump: bool = False) -> Lost:
        if (status := self._look(abandoned, dump=dump, remove=True)) is None:
            return Vanished(how, (0, NO_ROW))
        return Lost(f"{how}\n{status.stack}".rstrip(), (status.progress[STEP], status.progress[ROW]))

    def kill(self) -> None:
        if attached():  # Else it went with the connection.
            connection().kill(self._handle)
