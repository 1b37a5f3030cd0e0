"""What outlives a run over a one-shot stream: the items that it took and did not deliver."""

import asyncio
import gc
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from anyio.abc import ByteReceiveStream, UnreliableObjectReceiveStream

from headrace.runtime.chunk import size_of
from headrace.runtime.failure import describe
from headrace.runtime.ledger import Demand, Pieces, Scope, Window
from headrace.runtime.ledger import lock as lock
from headrace.runtime.originals import Objects, Original, as_taken

_backlogs: dict[int, "Backlog"] = {}
_pinned: dict[int, Any] = {}  # Streams that allow no weak reference. Holding them keeps their ids unique.
_MISSING = object()
_HEAD_ITEMS, _MOST_HEAD_ITEMS = 8, 64  # A state has more than the first count only while all are equal.
MOST_KEPT_BYTES = 256 << 20
"""Of items that may be of no further use: those that a step has dropped, or that a stage has passed over."""
ITEM_BYTES = 256
"""What keeping an item costs, beside its own size."""
# These cannot start again. The last is the type of `iter(queue.get, None)`.
_CHANNELS = UnreliableObjectReceiveStream, ByteReceiveStream, asyncio.StreamReader, type(iter(int, 0))


@dataclass
class Backlog:
    """One stream object's part in all the runs that read it. It does not refer to the stream."""

    waiting: deque[tuple[dict[int, Any], int, bool]] = field(default_factory=deque)
    """Where each item is kept, oldest first, and whether only a run that resumes from a state needs it.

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
    head_left: list[int] = field(default_factory=lambda: list(range(_MOST_HEAD_ITEMS)))
    """The places of those that no run has delivered or dropped. The next run takes them first."""
    head_spent: set[int] = field(default_factory=set)
    """Those of the places that only a run with a state takes."""
    refusals: dict[bool, str] = field(default_factory=dict)
    """Why the next run would lose items, by whether that run has a state."""

    def pop(self) -> list[Any]:
        """The first item, in a list that is empty if there is none."""
        while self.waiting:
            kept, key, _ = self.waiting.popleft()
            if (item := kept.pop(key, _MISSING)) is not _MISSING:
                return [as_taken(item)]
        return []

    def items(self) -> list[Any]:
        """As they are kept, which may be in an `Original`."""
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

    def __init__(self, stream: Any, limit: float, demand: Demand, hash: Callable[[Any], str]) -> None:
        super().__init__(limit, demand)
        self.claims = Window(0, demand)  # A window apart, because a claim has no item to keep.
        self.claims.waiters = self.waiters
        self.backlog, self._hash = backlog_of(stream), hash
        self._is_channel = isinstance(stream, _CHANNELS)
        self._head_receipts: dict[int, int] = {}  # By place.
        self._head_left_at_close: list[int] | None = None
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
        self.begun: dict[int, tuple[str, Pieces]] = {}
        """From a state: the hash of an item and what is settled of it, by its place among the next items."""
        self.spent: dict[int, Any] | None = None
        """While the last state counts on them, the items that were settled since that state was taken."""
        self.spent_bytes = 0
        self.closed = False
        self._objects: Objects | None = None  # From the first item on that has any.
        self._recorded = 0
        self._kept: dict[int, Any] = {}  # After `close`, those of `open` and `spent` that are in the backlog.
        self._left: list[Any] = []

    def notice(self) -> None:
        """The reader has met an item with an object that is neither a container nor an array."""
        self._objects = self._objects or Objects()

    def room(self) -> float:
        with lock:
            return super().room() + self.claims.room()

    def hash(self, kept: Any) -> str:
        return self._hash(as_taken(kept))

    def record(self, receipts: range, scopes: tuple[Scope, ...]) -> dict[int, Pieces]:
        """The first of `taken` get the receipts."""
        items = list(self.taken)[: len(receipts)]
        if self._objects is not None:
            items = [Original(item, self._objects) for item in items]
        self.open.update(zip(receipts, items, strict=False))
        for place, receipt in zip(self.backlog.head_left[len(self._head_receipts) :], receipts, strict=False):
            self._head_receipts[place], self.backlog.head[place] = receipt, self.hash(self.open[receipt])
        due = [at for at in self.begun if at - self._recorded < len(receipts)]
        begun = {receipts[at - self._recorded]: self.begun.pop(at) for at in due}
        self._recorded += len(receipts)
        # A caller that has lost the undelivered items gives others, and nothing of those is settled.
        return {each: pieces for each, (hash, pieces) in begun.items() if self.hash(self.open[each]) == hash}

    def settle(self, receipt: int) -> None:
        if self.spent is None and not self.closed and self.limit == math.inf:  # The usual case, for speed.
            del self.open[receipt]
        else:
            self.settle_all((receipt,))

    def settle_all(self, receipts: Collection[int]) -> None:
        if self.spent is not None:
            for receipt in receipts:
                self.spent[receipt] = item = self.open[receipt]
                self.spent_bytes += size_of(item) + ITEM_BYTES
            if self.spent_bytes > MOST_KEPT_BYTES and not self.closed:
                self.spent = None
        elif self.closed:
            for receipt in receipts:
                self._kept.pop(receipt, None)
        super().settle_all(receipts)

    def keep_spent(self, *, keep: bool) -> None:
        """Let go of the items settled since the last state. `keep` says whether to keep later ones."""
        for receipt in self.spent or ():
            self._kept.pop(receipt, None)
        self.spent, self.spent_bytes = {} if keep else None, 0

    def saved_pieces(self, settled: Callable[[int], Pieces | None]) -> list[Any]:
        """For a state: the place, hash and settled pieces of each undelivered item that has any."""
        found = ((at, item, settled(receipt)) for at, (receipt, item) in enumerate(self.open.items()))
        later = ([at - self._recorded + len(self.open), *each] for at, each in self.begun.items())
        return [*([at, self.hash(item), pieces] for at, item, pieces in found if pieces), *later]

    def start(self, head: str | None) -> None:
        """Go on from a state with this `head`, or from none. A stream that has given items goes on too."""
        backlog = self.backlog
        if head is None:
            with lock:
                backlog.waiting = deque(each for each in backlog.waiting if not each[2])
                backlog.head_left = [at for at in backlog.head_left if at not in backlog.head_spent]
            return
        self._saved_head = head.split()
        if not self._is_channel and len(backlog.head_left) == _MOST_HEAD_ITEMS:
            self.restart = self._saved_head

    def head(self) -> str:
        """For a state: the hashes of the first items, up to the last of them that will not come again."""
        with lock:
            gone = set(range(_MOST_HEAD_ITEMS)).difference(self._head_left())
            head = self._saved_head or [self.backlog.head[at] for at in range(max(gone, default=-1) + 1)]
        # A stream that gives one value again and again looks the same wherever it starts.
        other = next((at for at, hash in enumerate(head) if hash != head[0]), None)
        if self._is_channel or (other is None and len(head) > 1):
            return ""
        return " ".join(head[: max(_HEAD_ITEMS, (other or 0) + 1)])

    def _head_left(self) -> list[int]:
        if self._head_left_at_close is not None:
            return self._head_left_at_close
        spent = self.spent or {}
        gone = self._head_places(lambda receipt: receipt not in self.open and receipt not in spent)
        return [place for place in self.backlog.head_left if place not in gone]

    def _head_places(self, chosen: Callable[[int], bool]) -> set[int]:
        return {place for place, receipt in self._head_receipts.items() if chosen(receipt)}

    def left_in(self, scope: Scope) -> list[int]:
        return []

    def undelivered(self) -> list[Any]:
        with lock:
            if self.closed:
                return list(map(as_taken, self._left))
            return list(
                map(as_taken, [*self._unsettled().values(), *self.taken.copy(), *self.backlog.items()])
            )

    def _unsettled(self) -> dict[int, Any]:
        return dict(sorted(chain(self.open.items(), self.spent.items()))) if self.spent else self.open.copy()

    def close(self) -> None:
        """Call it once `closed` is set."""
        with lock:
            backlog = self.backlog
            backlog.head_left = self._head_left_at_close = self._head_left()
            spent = self.spent or {}
            backlog.head_spent = self._head_places(spent.__contains__)
            self.on_close()
            if (reader := self.reader) is not None:
                backlog.stragglers.add(reader)
                reader.add_done_callback(backlog.stragglers.discard)
            kept, unsent = self._unsettled(), dict(enumerate(self._drain()))
            places = [*((kept, key, key in spent) for key in kept), *((unsent, key, False) for key in unsent)]
            backlog.waiting.extendleft(reversed(places))
            self._kept = kept
            self._left = backlog.items()
            self.hand_in_late()

    def hand_in_late(self) -> None:
        """After `close`, pass on what the reader has received since."""
        with lock:
            late = dict(enumerate(self._drain()))
            self.backlog.waiting.extend((late, key, False) for key in late)
            self._left += late.values()
            if self.failure is not None:  # As text, since a traceback could keep the stream alive.
                self.backlog.failure, self.failure = describe(self.failure), None

    def _drain(self) -> list[Any]:
        return [self.taken.popleft() for _ in range(len(self.taken))]
