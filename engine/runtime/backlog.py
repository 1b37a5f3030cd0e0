"""What outlives a run over a one-shot stream: the items that it took and did not deliver."""

import asyncio
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from anyio.abc import ByteReceiveStream, UnreliableObjectReceiveStream

from headrace.runtime.failure import describe
from headrace.runtime.ledger import Ledger, Pieces, Scope, Window

lock = threading.RLock()  # The garbage collector may close a run on a thread that holds the lock.
_backlogs: dict[int, "Backlog"] = {}
_pinned: dict[int, Any] = {}  # Streams that allow no weak reference. Holding them keeps their ids unique.
_MISSING = object()
_HEAD_ITEMS = 8
# These cannot start again. The last is the type of `iter(queue.get, None)`.
_CHANNELS = UnreliableObjectReceiveStream, ByteReceiveStream, asyncio.StreamReader, type(iter(int, 0))


@dataclass
class Backlog:
    """One stream object's part in all the runs that read it. It does not refer to the stream."""

    waiting: deque[tuple[dict[int, Any], int, Pieces]] = field(default_factory=deque)
    """Where each item is kept, oldest first, and which of the items that `flat_map` made of it are settled.

    A run that delivers an item while it is closed removes it from where it is kept.
    """
    stragglers: set[Future[None]] = field(default_factory=set)
    """The readers of closed runs that are still in a call of the stream."""
    failure: str | None = None
    """Why the stream stopped early, if no consumer has been told."""
    loop: asyncio.AbstractEventLoop | None = None
    """The loop of an async generator that has started and not ended."""
    head: dict[int, str] = field(default_factory=dict)
    """A hash of each of the stream's first items, by its place."""
    head_left: list[int] = field(default_factory=lambda: list(range(_HEAD_ITEMS)))
    """The places of those that no run has delivered or dropped. The next run takes them first."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many items each `skip` has dropped, in the last run and in those that it resumed."""

    def pop(self, begun: deque[Pieces]) -> list[Any]:
        """The first item, in a list that is empty if there is none. Its settled pieces go into `begun`."""
        while self.waiting:
            kept, key, pieces = self.waiting.popleft()
            if (item := kept.pop(key, _MISSING)) is not _MISSING:
                begun.append(pieces)
                return [item]
        return []

    def items(self) -> list[Any]:
        found = (kept.get(key, _MISSING) for kept, key, _ in self.waiting)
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


def awaited_on(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether an async generator that is still in use would end with this loop."""
    return any(backlog.loop is loop for backlog in _backlogs.copy().values())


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

    def __init__(self, stream: Any, limit: float, needed: int, hash: Callable[[Any], str]) -> None:
        super().__init__(limit, needed)
        self.backlog, self.hash = backlog_of(stream), hash
        self._is_channel = isinstance(stream, _CHANNELS)
        self._head_receipts: dict[int, int] = {}  # By place.
        self._saved_head: list[str] = []
        self.restart: list[str] = []
        """If the stream's first items have these hashes, it has started again since the state was saved."""
        self.taken: deque[Any] = deque()
        """The items that have no receipt yet. The reader appends them."""
        self.reader: Future[None] | None = None
        """Done when the reader has made its last call of the stream."""
        self.failure: BaseException | None = None
        """The error that ended a generator, until the consumer has had it."""
        self.on_close: Callable[[], object] = bool
        """Keeps the reader from making another call."""
        self.skipped: dict[str, int] = {}
        """This run's entries for `Backlog.skipped`."""
        self.closed = False
        self._left: list[Any] = []

    def record(self, receipts: range, scopes: tuple[Scope, ...]) -> None:
        """The first of `taken` get the receipts."""
        self.open.update(zip(receipts, list(self.taken), strict=False))
        for place, receipt in zip(self.backlog.head_left[len(self._head_receipts) :], receipts, strict=False):
            self._head_receipts[place], self.backlog.head[place] = receipt, self.hash(self.open[receipt])

    def resume(self, head: str) -> None:
        """Go on from a state with this `head`. A stream that has already given items is going on too."""
        self._saved_head = head.split()
        if not self._is_channel and len(self.backlog.head_left) == _HEAD_ITEMS:
            self.restart = self._saved_head

    @property
    def began_elsewhere(self) -> bool:
        """Whether the state shows that some items are gone, and no run has had any from this object."""
        return bool(self._saved_head and self.restart)

    def head(self) -> str:
        """For a state: the hashes of the first items, up to the last of them that will not come again."""
        with lock:
            gone = set(range(_HEAD_ITEMS)).difference(self._head_left())
            head = self._saved_head or [self.backlog.head[at] for at in range(max(gone, default=-1) + 1)]
        # A stream that gives one value again and again looks the same wherever it starts.
        return "" if self._is_channel or len(head) > len(set(head)) == 1 else " ".join(head)

    def _head_left(self) -> list[int]:
        if self.closed:
            return self._head_left_at_close
        gone = {place for place, receipt in self._head_receipts.items() if receipt not in self.open}
        return [place for place in self.backlog.head_left if place not in gone]

    def left_in(self, scope: Scope) -> list[int]:
        return []

    def undelivered(self) -> list[Any]:
        with lock:
            if self.closed:
                return self._left.copy()
            return [*self.open.copy().values(), *self.taken.copy(), *self.backlog.items()]

    def close(self, ledger: Ledger) -> None:
        with lock:
            backlog = self.backlog
            backlog.head_left = self._head_left_at_close = self._head_left()
            for name, count in backlog.skipped.items() if ledger.resumed else ():
                self.skipped.setdefault(name, count)
            backlog.skipped = self.skipped  # Shared, since a `skip` may drop more before it is cancelled.
            self.closed = True
            self.on_close()
            if (reader := self.reader) is not None:
                backlog.stragglers.add(reader)
                reader.add_done_callback(backlog.stragglers.discard)
            unsent = dict(enumerate(self._drain()))
            opened = list(self.open)
            places = [*((self.open, key) for key in opened), *((unsent, key) for key in unsent)]
            pieces = chain(ledger.pieces_settled(opened), self.begun, repeat({}))
            backlog.waiting.extendleft(reversed([(*place, next(pieces)) for place in places]))
            self._left = backlog.items()
            self.hand_in_late()

    def hand_in_late(self) -> None:
        """After `close`, pass on what the reader has received since."""
        with lock:
            late = dict(enumerate(self._drain()))
            self.backlog.waiting.extend((late, key, {}) for key in late)
            self._left += late.values()
            if self.failure is not None:  # As text, since a traceback could keep the stream alive.
                self.backlog.failure, self.failure = describe(self.failure), None

    def _drain(self) -> list[Any]:
        return [self.taken.popleft() for _ in range(len(self.taken))]
