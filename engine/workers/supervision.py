"""What worker processes and Ray actors share: an executor, and what is done when a worker is lost."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

from headrace.formats.errors import Error
from headrace.memory.arena import Slot
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import describe
from headrace.runtime.machine import is_machines
from headrace.runtime.step import NO_ROW, Result, Step, name_of, with_rest
from headrace.workers.task import WORKERS_CLOSED, StageQueue, TaskQueue

GRACE_SECONDS = 1.0
"""For a worker to finish a closed run's chunk."""

REMEDY = "Have each process make its own on first use, or pass workers=0."

_LIVES = 3
_log = logging.getLogger("headrace")


class Lost(Exception):
    """The worker died, or had to be killed. The message says how, and `at` is its step and row."""

    def __init__(self, message: str, at: tuple[int, int], by_signal: bool = False) -> None:
        super().__init__(message)
        self.at, self.by_signal = at, by_signal


class Served(Protocol):
    """A run's map stages, whose chunks workers take from a backlog."""

    @property
    def queue(self) -> TaskQueue[Any]: ...

    def close(self) -> None: ...


P = TypeVar("P", bound=Served)


class Remote(Generic[P]):
    """The executor of one of a program's map stages."""

    def __init__(self, program: P, index: int, width: int) -> None:
        self.program, self.index = program, index
        self._stage_queue = StageQueue(self, width)

    def submit(self, chunk: Chunk, slot: Slot) -> Future[Result]:
        return self.program.queue.add(self._stage_queue, chunk, slot)

    def check(self) -> None:
        pass

    def close(self) -> None:
        self.program.close()
        self.program.queue.withdraw(self._stage_queue)


def run_with_retries(
    attempt: Callable[[dict[str, Any]], Result],
    steps: Sequence[Step],
    chunk: Chunk,
    slot: Slot,
    timeout: float | None,
    closed: Callable[[], bool],
) -> Result:
    """Run a chunk, on as many workers as it takes. `attempt` is given the terms of its Job."""
    deaths: Counter[tuple[int, int]] = Counter()
    poisoned: dict[tuple[int, int], str] = {}
    terms = {
        "slab_rows": slot.slab.rows,
        "byte_limit": slot.byte_limit,
        "strict": slot.strict,
        "timed": bool(timeout),
    }
    while not closed():
        try:
            return with_rest(attempt(terms | {"row_by_row": bool(deaths), "poisoned": poisoned}), chunk)
        except Lost as lost:
            if closed():
                break
            deaths[lost.at] += 1
            step, row = lost.at
            if row != NO_ROW:
                _log.warning("Replacing a worker. In %s, it %s", steps[step].name, lost)
                if deaths[lost.at] == _LIVES:
                    poisoned[lost.at] = f"it cost {_LIVES} workers. The last {lost}"
            elif deaths[lost.at] <= _LIVES:
                level = logging.WARNING if deaths[lost.at] == 1 else logging.DEBUG
                _log.log(level, "Replacing a worker. It %s", lost)
            else:
                raise Error(f"workers keep dying outside any one sample. The last {lost}") from None
    raise Error(WORKERS_CLOSED)


@contextlib.contextmanager
def _explained(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_machines(error):  # The remedy would be the wrong one.
            raise
        raise Error(f"{what}: {describe(error)}{remedy and '. '}{remedy}") from error


def sending_program(stages: Sequence[Sequence[Step]], worker: str) -> contextlib.AbstractContextManager[None]:
    return _explained(f"{', '.join(map(name_of, stages))} cannot be sent to {worker}", REMEDY)


def loading_program(worker: str) -> contextlib.AbstractContextManager[None]:
    return _explained(f"{worker} could not load the pipeline's functions")


def sending_chunk(steps: Sequence[Step], worker: str) -> contextlib.AbstractContextManager[None]:
    return _explained(f"a sample for {name_of(steps)} cannot be sent to {worker}", "Pass workers=0.")


def sending_result(steps: Sequence[Step], worker: str) -> contextlib.AbstractContextManager[None]:
    remedy = "Return something that pickles, or pass workers=0."
    return _explained(f"what {name_of(steps)} returned cannot leave {worker}", remedy)
