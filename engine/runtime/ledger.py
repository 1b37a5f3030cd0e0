"""The ledger: which source items a run has taken, and has neither delivered nor dropped.

It is kept only for one-shot streams and under `max_ahead`. The lister then gives each row a receipt, which is
a number in the row. Receipts are settled one by one, so a stage may reorder its rows freely. A stage that
drops rows settles them, and one that makes new items from others joins or splits their receipts.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from headrace.batch import NO_RECEIPT, RECEIPT, Rows
from headrace.formats.columns import Ints
from headrace.runtime.stats import Stopwatch
from headrace.runtime.waiting import call_soon

_MOST_HELD_BYTES = 256 << 20  # Of the items that a custom stage has taken since it last yielded.
_RECEIPT_BYTES = 256


class Demand(NamedTuple):
    """What the later stages ask of a source."""

    least: int
    """With fewer of its items in flight, they might never deliver one."""
    most: float
    """They use no more items than this in all, if no sample is skipped."""


Pieces = dict[Any, "Pieces | None"]
"""Of the pieces that an item was split into, by number: None for one that is settled, or its own `Pieces`.

An item that was joined with others has the group's `Pieces`, under its place and the group's size.
"""


@dataclass(eq=False)
class Scope:
    """An epoch. When it ends, the items that are left in its stages will never be delivered."""

    ended: bool = False


class Window:
    """One source's open receipts. Any thread may settle one, or ask for the room."""

    def __init__(self, limit: float, needed: int) -> None:
        """At most `limit` may be open. The later stages need `needed` items to deliver anything."""
        self.limit, self._needed = limit, needed
        self.open: dict[int, Any] = {}
        """For each receipt, the scopes that it was issued in."""
        self.begun: deque[Pieces] = deque()
        """What earlier runs settled of each of the source's next items."""
        self.absorbed: set[int] = set()
        self.waiters: set[Callable[[], None]] = set()
        """Each is called once, on any thread, when there may be more room."""

    def room(self) -> float:
        """How many more items may be taken.

        A custom stage may have dropped the items that it absorbed. Those therefore stop counting where the
        others are too few to deliver anything.
        """
        absorbed = len(self.absorbed)
        return max(self.limit, self._needed + absorbed) - len(self.open)

    async def wait_for_room(self, blocked: Stopwatch) -> float:
        while self.room() <= 0:
            changed = asyncio.Event()
            self.waiters.add(partial(call_soon, asyncio.get_running_loop(), changed.set))
            if self.room() <= 0:  # The consumer's thread may have settled a receipt just now.
                with blocked:
                    await changed.wait()
        return self.room()

    def record(self, receipts: range, scopes: tuple[Scope, ...]) -> None:
        self.open.update(dict.fromkeys(receipts, scopes))

    def settle(self, receipt: int) -> None:
        self.absorbed.discard(receipt)
        self.open.pop(receipt, None)
        if self.waiters:
            self._wake()

    def settle_all(self, receipts: Collection[int]) -> None:
        self.absorbed.difference_update(receipts)
        deque(map(self.open.pop, receipts, repeat(None)), 0)
        self._wake()

    def mark(self, receipt: int, *, absorbed: bool) -> None:
        if not absorbed:
            self.absorbed.discard(receipt)
        elif self.limit < math.inf:
            self.absorbed.add(receipt)
            self._wake()

    def left_in(self, scope: Scope) -> list[int]:
        return [receipt for receipt, scopes in self.open.copy().items() if scope in scopes]

    def _wake(self) -> None:
        for waiter in self.waiters.copy():
            self.waiters.discard(waiter)
            waiter()


class _Joint:
    """The receipts of some items, `parts`, which are settled once those of all that came of them are."""

    __slots__ = "_ledger", "busy", "counted", "open", "parts", "pieces", "whole"

    def __init__(self, ledger: "Ledger", parts: Collection[int], pieces: range = range(0)) -> None:
        """`pieces` are the receipts of the items that its one part was split into, if it was."""
        self._ledger, self.parts, self.pieces = ledger, parts, pieces
        self.whole = NO_RECEIPT  # The receipt of the one item that its parts were joined into, if they were.
        self.counted = parts  # Those that are not absorbed while the joint is busy.
        self.open: set[int] = set()
        self.busy: set[int] = set()  # Open, and not absorbed.

    def settle(self, receipt: int) -> None:
        self.open.discard(receipt)
        if self.open:
            self.mark(receipt, absorbed=True)
        else:
            self._ledger.settle(self.parts)

    def mark(self, receipt: int, *, absorbed: bool) -> None:
        was_busy = bool(self.busy)
        (self.busy.discard if absorbed else self.busy.add)(receipt)
        if bool(self.busy) != was_busy:
            self._ledger.mark(self.parts if absorbed else self.counted, absorbed=absorbed)


class Ledger:
    """Receipts are issued on the loop, and may be settled on any thread. Settling twice does nothing."""

    def __init__(self, windows: dict[Any, Window], *, resumed: bool = False) -> None:
        self.windows = windows
        """By lister. With none, no row has a receipt."""
        self.resumed = resumed
        """The run goes on from a state, even if that state has no place yet for some of its streams."""
        self._owners: dict[int, Window | _Joint] = {}
        self._issued = 0
        self.begun: dict[int, Pieces] = {}
        """By receipt, what earlier runs settled of an item that this run has yet to split."""

    def _issue(self, owner: Window | _Joint, count: int) -> range:
        receipts = range(self._issued, self._issued + count)
        self._issued += count
        self._owners.update(dict.fromkeys(receipts, owner))
        return receipts

    def issue(self, window: Window, count: int, scopes: tuple[Scope, ...]) -> Ints:
        """Receipts for the next items of a source."""
        if any(scope.ended for scope in scopes):  # The lister is about to meet its cancellation.
            return np.full(count, NO_RECEIPT)
        window.record(receipts := self._issue(window, count), scopes)
        for receipt in receipts[: len(window.begun)]:
            if pieces := window.begun.popleft():
                self.begun[receipt] = pieces
        return np.arange(receipts.start, receipts.stop)

    def share(self, joint: _Joint, count: int = 1) -> int:
        """The first of `count` consecutive receipts, for items that came of the joint's parts."""
        receipts = self._issue(joint, count)
        joint.open.update(receipts)
        joint.busy.update(receipts)
        return receipts.start

    def settle(self, receipts: Collection[int]) -> None:
        owners = set(map(self._owners.get, receipts)) if len(receipts) > 1 else None
        if owners and isinstance(window := owners.pop(), Window) and not owners:
            deque(map(self._owners.pop, receipts, repeat(None)), 0)  # The usual batch: no call for each row.
            window.settle_all(receipts)
            return
        for receipt in receipts:
            if (owner := self._owners.pop(receipt, None)) is not None:
                owner.settle(receipt)

    def mark(self, receipts: Iterable[int], *, absorbed: bool) -> None:
        """An item is `absorbed` if a custom stage has taken it, and may have dropped it."""
        for receipt in receipts:
            if (owner := self._owners.get(receipt)) is not None:
                owner.mark(receipt, absorbed=absorbed)

    def drop(self, rows: Rows, *kept: Rows) -> None:
        """Settle rows that a stage leaves out on purpose: `rows`, except for those in `kept`."""
        if self.windows and len(rows) > sum(map(len, kept)):
            self.settle(set(receipts_of(rows)).difference(*map(receipts_of, kept)))

    def joined(self, rows: Rows, groups: Iterable[Rows]) -> Rows:
        """`rows`, each with a receipt that stands for those of its group."""
        if not self.windows:
            return rows
        rows = rows.copy()
        rows[:, RECEIPT] = [self._join(receipts_of(group)) for group in groups]
        return rows

    def _join(self, parts: list[int]) -> int:
        joint = _Joint(self, parts)
        joint.whole = self.share(joint)
        if self.begun:  # An earlier run's pieces apply only if the same items are joined in the same order.
            found = [self.begun.pop(part, {}).get((at, len(parts))) for at, part in enumerate(parts)]
            if found[0] and all(pieces is found[0] for pieces in found):
                self.begun[joint.whole] = found[0]
        return joint.whole

    def standing_for(self, rows: Rows, groups: Iterable[Rows]) -> Rows:
        """As `joined`, where each row is one of its group. The group's others count as absorbed."""
        joined = self.joined(rows, groups)
        for own, receipt in zip(receipts_of(rows), receipts_of(joined), strict=True):
            if isinstance(joint := self._owners.get(receipt), _Joint):
                joint.counted = [own]
                self.mark(set(joint.parts) - {own}, absorbed=True)
        return joined

    def split(self, rows: Rows, counts: Sequence[int]) -> Ints | None:
        """Receipts for `counts` new items in the place of each row, or None if no ledger is kept.

        In a resumed run, an item that an earlier run delivered or dropped gets `NO_RECEIPT`.
        """
        if not self.windows:
            return None
        first, settled = self._issued, []
        for receipt, count in zip(receipts_of(rows), counts, strict=True):
            pieces, begun = range(self._issued, self._issued + count), self.begun.pop(receipt, {})
            if count:
                self.share(_Joint(self, [receipt], pieces), count)
            else:
                self.settle([receipt])
            for number, inner in begun.items() if self.resumed else ():
                if number in range(count) and inner is None:
                    settled.append(pieces[number])
                elif number in range(count) and inner:
                    self.begun[pieces[number]] = inner
        self.settle(settled)
        receipts = np.arange(first, self._issued)
        receipts[[receipt - first for receipt in settled]] = NO_RECEIPT
        return receipts

    def pieces_settled(self, receipts: Iterable[int]) -> list[Pieces]:
        """For each of these open items, which of its pieces are settled, in this run or an earlier."""
        joints = [joint for joint in set(self._owners.copy().values()) if isinstance(joint, _Joint)]
        splits = {part: joint for joint in joints if joint.pieces for part in joint.parts}
        joins = {
            part: ((at, len(joint.parts)), joint.whole)
            for joint in joints
            if joint.whole != NO_RECEIPT
            for at, part in enumerate(joint.parts)
        }
        groups: dict[int, Pieces] = {}  # The members of a group share one object, which `_join` checks.

        def settled(receipt: int) -> Pieces:
            if receipt in joins:
                place, whole = joins[receipt]
                if whole not in groups:
                    groups[whole] = settled(whole)
                return {place: groups[whole]} if groups[whole] else {}
            if (joint := splits.get(receipt)) is None:
                return self.begun.get(receipt, {})
            found = (settled(piece) if piece in joint.open else None for piece in joint.pieces)
            return {number: inner for number, inner in enumerate(found) if inner != {}}

        return list(map(settled, receipts))

    def still_open(self, receipts: Iterable[int]) -> list[int]:
        return list(filter(self._owners.__contains__, receipts))

    def abandon(self, scope: Scope, passed_on: Iterable[int]) -> None:
        """End an epoch. Settle what it took, unless that is a part of the items that it has `passed_on`."""
        scope.ended = True
        if not self.windows:
            return
        kept, unseen = set(), list(passed_on)
        while unseen:
            if (receipt := unseen.pop()) not in kept:
                kept.add(receipt)
                unseen += getattr(self._owners.get(receipt), "parts", ())
        for window in self.windows.values():
            self.settle(set(window.left_in(scope)) - kept)
        for receipt, owner in self._owners.copy().items():  # Each joint comes after its parts.
            if isinstance(owner, _Joint) and self._owners.keys().isdisjoint(owner.parts):
                self._owners.pop(receipt, None)


def receipts_of(rows: Rows) -> list[int]:
    return rows[:, RECEIPT].tolist()  # type: ignore[no-any-return]


class Attribution:
    """Tells which inputs of a custom stage its outputs come of, by the order in which it takes and yields.

    An output comes of the inputs that were taken since the previous output or, if there are none, of the same
    inputs as that one. An output that is one of those inputs does not come of any later input.
    """

    def __init__(self, ledger: Ledger, *, saves_inputs: bool) -> None:
        """If the stage `saves_inputs` in the run's state, their first output settles them."""
        self._ledger, self._saves_inputs = ledger, saves_inputs
        self._taken: deque[tuple[int, int, Any]] = deque()  # The receipt, size and item of each unused input.
        self._bytes = 0
        self._joint: _Joint | None = None
        self._hold = NO_RECEIPT  # Keeps the joint open while the stage may yield more.
        self._outputs: deque[int] = deque()

    def inputs(self, rows: Rows, items: Iterable[Any], item_bytes: int) -> Iterable[Any]:
        """A chunk's items, to be handed to the stage one at a time."""
        return self._inputs(rows, items, item_bytes + _RECEIPT_BYTES) if self._ledger.windows else items

    def _inputs(self, rows: Rows, items: Iterable[Any], size: int) -> Iterator[Any]:
        for receipt, item in zip(receipts_of(rows), items, strict=True):
            self._taken.append((receipt, size, item))
            self._bytes += size
            yield item
            self._ledger.settle([self._hold])  # The stage has asked for its next input.
            self._joint = None
            if self._taken:
                self._ledger.mark([receipt], absorbed=True)
            while self._bytes > _MOST_HELD_BYTES:  # A stage that adds up its inputs must not fill memory.
                oldest, freed, _ = self._taken.popleft()
                self._bytes -= freed
                self._ledger.settle([oldest])

    def yielded(self, item: Any, *, dropped: bool, reads_ahead: bool) -> None:
        """Record an output, which is `dropped` if an earlier run has delivered it.

        A stage `reads_ahead` if other tasks take its inputs. Each output then comes of one input alone.
        """
        count = len(self._taken)
        if count > 1 and not self._saves_inputs:  # It may be passing on an item that it has held back.
            same = (count - at for at, taken in enumerate(reversed(self._taken)) if taken[2] is item)
            count = 1 if reads_ahead else next(same, count)
        if count:
            self._ledger.settle([self._hold])
            used = [self._taken.popleft() for _ in range(count)]
            self._bytes -= sum(size for _, size, _ in used)
            self._joint = _Joint(self._ledger, [receipt for receipt, _, _ in used])
            self._joint.counted = used[-1][:1]
            self._ledger.mark(self._joint.counted, absorbed=False)
            self._hold = self._ledger.share(self._joint)
        if not dropped:
            self._outputs.append(NO_RECEIPT if self._joint is None else self._ledger.share(self._joint))
        if self._saves_inputs or reads_ahead:
            self._ledger.settle([self._hold])
            self._joint = None

    def stamp(self, rows: Rows) -> None:
        """Give the next outputs their receipts."""
        if self._ledger.windows:
            rows[:, RECEIPT] = [self._outputs.popleft() for _ in range(len(rows))]

    def returned(self, *, read_all: bool) -> None:
        """The stage has ended. If it had `read_all` its input, it has dropped what it did not use."""
        self._ledger.settle([self._hold, *(receipt for receipt, _, _ in self._taken if read_all)])
