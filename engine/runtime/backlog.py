"""What outlives a run over a one-shot stream: the items that it took and did not deliver."""

import asyncio
import gc
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from headrace.runtime.failure import describe
from headrace.runtime.ledger import Scope, Window

lock = threading.RLock()  # The garbage collector may close a run on a thread that holds the lock.
_backlogs: dict[int, "Backlog"] = {}
_pinned: dict[int, Any] = {}  # Streams that allow no weak reference. Holding them keeps their ids unique.
_MISSING = object()


@dataclass
class Backlog:
    """One stream object's part in all the runs that read it. It does not refer to the stream."""

    waiting: deque[tuple[dict[int, Any], int]] = field(default_factory=deque)
    """Where each item is kept, oldest first. A run that delivers one while it is closed removes it there."""
    stragglers: set[Future[None]] = field(default_factory=set)
    """The readers of closed runs that are still in a call of the stream."""
    failure: str | None = None
    """Why the stream stopped early, if no consumer has been told."""
    loop: asyncio.AbstractEventLoop | None = None
    """The loop of an async generator that has started and not ended."""

    def pop(self) -> list[Any]:
        """The first item, in a list that is empty if there is none."""
        while self.waiting:
            kept, key = self.waiting.popleft()
            if (item := kept.pop(key, _MISSING)) is not _MISSING:
                return [item]
        return []

    def items(self) -> list[Any]:
        found = (kept.get(key, _MISSING) for kept, key in self.waiting)
        return [item for item in found if item is not _MISSING]


def backlog_of(stream: Any) -> Backlog:
    """It lasts for as long as the stream does."""
    with lock:
        _forget_unused()
        if (key := id(stream)) not in _backlogs:
            _backlogs[key] = Backlog()
            try:
                weakref.finalize(stream, _backlogs.pop, key).atexit = False
            except TypeError:
                _pinned[key] = stream
                if _after_collection not in gc.callbacks:
                    gc.callbacks.append(_after_collection)
        return _backlogs[key]


def _forget_unused() -> None:
    for key in list(_pinned):
        if sys.getrefcount(_pinned.get(key)) <= 2:  # The dict's reference, and the argument.
            del _backlogs[key], _pinned[key]


def _after_collection(phase: str, details: dict[str, int]) -> None:
    if _pinned and phase == "stop" and details["generation"] and lock.acquire(blocking=False):
        try:
            _forget_unused()
        finally:
            lock.release()


class Custody(Window):
    """A one-shot stream's window. It keeps the items themselves, and puts them in the backlog at the end."""

    def __init__(self, stream: Any, limit: float, needed: int) -> None:
        super().__init__(limit, needed)
        self.backlog = backlog_of(stream)
        self.taken: deque[Any] = deque()
        """The items that have no receipt yet. The reader appends them."""
        self.reader: Future[None] | None = None
        """Done when the reader has made its last call of the stream."""
        self.failure: BaseException | None = None
        """The error that ended a generator, until the consumer has had it."""
        self.closed = False
        self._left: list[Any] = []

    def record(self, receipts: range, scopes: tuple[Scope, ...]) -> None:
        """The first of `taken` get the receipts."""
        self.open.update(zip(receipts, list(self.taken), strict=False))

    def left_in(self, scope: Scope) -> list[int]:
        return []

    def undelivered(self) -> list[Any]:
        with lock:
            if self.closed:
                return self._left.copy()
            return [*self.open.copy().values(), *self.taken.copy(), *self.backlog.items()]

    def close(self) -> None:
        with lock:
            self.closed, backlog = True, self.backlog
            if (reader := self.reader) is not None:
                backlog.stragglers.add(reader)
                reader.add_done_callback(backlog.stragglers.discard)
            unsent = dict(enumerate(self._drain()))
            backlog.waiting.extendleft((unsent, key) for key in reversed(list(unsent)))
            backlog.waiting.extendleft((self.open, key) for key in reversed(list(self.open)))
            self._left = backlog.items()
            self.hand_in_late()

    def hand_in_late(self) -> None:
        """After `close`, pass on what the reader has received since."""
        with lock:
            late = dict(enumerate(self._drain()))
            self.backlog.waiting.extend((late, key) for key in late)
            self._left += late.values()
            if self.failure is not None:  # As text, since a traceback could keep the stream alive.
                self.backlog.failure, self.failure = describe(self.failure), None

    def _drain(self) -> list[Any]:
        return [self.taken.popleft() for _ in range(len(self.taken))]
