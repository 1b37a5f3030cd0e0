"""What the steps before a disk cache are seen to do: the files that they open, and whether they draw.

Code that runs inside `witnessed` reports to its witnesses. `engine/workers/audit.py` reports the files.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from headrace.transforms.random import on_draw

T = TypeVar("T")


class Opened(NamedTuple):
    """A file, as it was when it was opened."""

    stamp: int
    ctime_ns: int


class Seen(NamedTuple):
    files: dict[str, Opened | None]
    """A file that the code wrote has None. Such a file is an output, even if the code also reads it."""
    packages: set[str]
    """The libraries that were imported."""
    drew: bool


class Witness:
    """Collects what it is told, from any thread. Each file is kept once."""

    def __init__(self) -> None:
        self.drew = False
        self._lock = threading.RLock()  # A finalizer that opens a file may run while it is held.
        self._files: dict[str, Opened | None] = {}
        self._packages: set[str] = set()
        self._known: set[int] = set()  # Hashes, since there may be millions of paths.

    def knows(self, path: str) -> bool:
        return hash(path) in self._known

    def tell(self, seen: Seen) -> None:
        with self._lock:
            for path, opened in seen.files.items():
                if opened is None or not self.knows(path):
                    self._known.add(hash(path))
                    self._files[path] = opened
            self._packages |= seen.packages
            self.drew |= seen.drew

    def opened(self) -> list[str]:
        """The files that were read since the last `take`."""
        catch_up()
        with self._lock:
            return [path for path, opened in self._files.items() if opened is not None]

    def take(self) -> Seen:
        """What is new since the last call."""
        catch_up()
        with self._lock:
            seen, self._files, self._packages = Seen(self._files, self._packages, self.drew), {}, set()
        return seen


class Witnesses(tuple[Witness, ...]):
    """A step's witnesses. They stay in this process, and a worker sends what it saw with each result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Witnesses, ()


current: ContextVar[tuple[Witness, ...]] = ContextVar("witnesses", default=())
late_reporters: list[Callable[[], None]] = []
"""These report past events by their threads, so they are called whenever a thread's witnesses change."""
_busy: Counter[tuple[int, Witness]] = Counter()  # By thread.
_busy_lock = threading.RLock()
os.register_at_fork(
    before=_busy_lock.acquire, after_in_parent=_busy_lock.release, after_in_child=_busy_lock.release
)


@contextmanager
def witnessed(witnesses: Sequence[Witness], *, alone: bool = False) -> Iterator[None]:
    """Add witnesses for this block and the asyncio tasks that it starts. `alone` sets the others aside."""
    tokens = current.set((*(() if alone else current.get()), *witnesses)), on_draw.set(note_draw)
    thread = threading.get_ident()
    _count_busy(thread, witnesses, 1)
    try:
        yield
    finally:
        _count_busy(thread, witnesses, -1)
        current.reset(tokens[0])
        on_draw.reset(tokens[1])


def _count_busy(thread: int, witnesses: Sequence[Witness], change: int) -> None:
    with _busy_lock:
        catch_up()
        for witness in witnesses:
            _busy[thread, witness] += change
            if not _busy[thread, witness]:
                del _busy[thread, witness]
        catch_up()


def catch_up() -> None:
    with _busy_lock:
        for report in late_reporters:
            report()


def busy(thread: int | None = None) -> tuple[Witness, ...]:
    """The witnesses of one thread, or of every thread."""
    return tuple({witness for owner, witness in tuple(_busy) if thread in (None, owner)})


def keeping_witnesses(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, for another thread to call with the witnesses that this one has now."""
    if not (witnesses := current.get()):
        return function

    def call(*arguments: Any) -> T:
        with witnessed(witnesses):
            return function(*arguments)

    return call


def note_draw() -> None:
    for witness in current.get():
        witness.drew = True


def awaits_draw() -> bool:
    """Whether any witness has yet to see a draw."""
    return not all(witness.drew for witness in current.get())
