"""The ledger: which source items a run has taken, and has neither delivered nor dropped.

It is kept only for one-shot streams and under `max_ahead`. The lister then gives each row a receipt, which is
a number in the row. Receipts are settled one by one, so a stage may reorder its rows freely. A stage that
drops rows settles them, and one that makes new items from others joins or splits their receipts. An open
receipt counts towards `max_ahead` unless it has been set aside.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from headrace.batch import NO_RECEIPT, RECEIPT, Rows
from headrace.formats.columns import Ints
from headrace.runtime.stats import Stopwatch
from headrace.runtime.waiting import call_soon

lock = threading.RLock()  # The garbage collector may close a run on a thread that holds the lock.
"""Guards every ledger and backlog, so that a state sees them at one moment."""

Holds = Callable[[int], int]
"""How many of an operation's inputs must be in flight for this many of its outputs to be."""


class Demand(NamedTuple):
    """What the later operations ask of a source."""

    holds: Sequence[tuple[int, Holds]]
    """The `id` of each operation and what it holds, from the last operation to the first."""
    most: float
    """They use no more items than this in all, if no sample is skipped."""

    def least(self, seen: Mapping[int, Holds]) -> int:
        """The items that must be in flight for one to be delivered. `seen` is for the custom stages."""
        count = 1
        for key, holds in self.holds:
            count = seen.get(key, holds)(count)
        return count


Pieces = dict[str, Any]
"""What is settled of an open item, fit for JSON. It is empty if nothing is.

An item that was split has, by each piece's number, None if the piece is settled or else its own `Pieces`. One
that was joined has `"joined"`: the group's name, its place in the group and the group's size. The group's own
`Pieces` are under `"group"`, in the first member alone. One that was cut has spans, such as `"0:512"`, in
place of the numbers.
"""


def refusal(cause: str) -> ValueError:
    """For a state that would lose or repeat items. `cause` ends with a remedy."""
    return ValueError(
        f"this state cannot resume exactly, because a one-shot stream cannot be replayed: {cause}, or open "
        "the pipeline without this state."
    )


class Owner(Protocol):
    """Is told what becomes of its receipts."""

    def settle(self, receipt: int) -> None: ...

    def set_aside(self, receipt: int) -> None: ...

    def counts(self, receipt: int) -> bool:
        """False if the receipt is known to be set aside."""

    def parts_of(self, receipt: int) -> Collection[int]:
        """The receipts that this one stands for."""


@dataclass(eq=False)
class Scope:
    """An epoch. When it ends, the items that are left in its stages will never be delivered."""

    ended: bool = False


class Window:
    """One source's open receipts. Any thread may settle one, or ask for the room."""

    def __init__(self, limit: float, demand: Demand) -> None:
        """At most `limit` receipts may count."""
        self.limit, self.demand = limit, demand
        self.open: dict[int, Any] = {}
        """For each receipt, the scopes that it was issued in."""
        self.claims = self
        """The window that `Ledger.claim` issues this source's receipts in."""
        self._aside: set[int] = set()
        self.waiters: set[Callable[[], None]] = set()
        """Each is called once, on any thread, when there may be more room."""

    def room(self) -> float:
        """How many more items may be taken."""
        with lock:
            return self.limit + len(self._aside) - len(self.open)

    async def wait_for_room(self, blocked: Stopwatch) -> float:
        while self.room() <= 0:
            changed = asyncio.Event()
            self.waiters.add(partial(call_soon, asyncio.get_running_loop(), changed.set))
            if self.room() <= 0:  # The consumer's thread may have settled a receipt just now.
                with blocked:
                    await changed.wait()
        return self.room()

    def record(self, receipts: range, scopes: tuple[Scope, ...]) -> dict[int, Pieces]:
        """Returns what earlier runs settled of these items."""
        self.open.update(dict.fromkeys(receipts, scopes))
        return {}

    def settle(self, receipt: int) -> None:
        self.settle_all((receipt,))

    def settle_all(self, receipts: Collection[int]) -> None:
        if self._aside:
            self._aside.difference_update(receipts)
        for receipt in receipts:
            self.open.pop(receipt, None)
        if self.waiters:
            self._wake()

    def set_aside(self, receipt: int) -> None:
        self._aside.add(receipt)
        self._wake()

    def counts(self, receipt: int) -> bool:
        return receipt not in self._aside

    def parts_of(self, receipt: int) -> Collection[int]:
        return ()

    def left_in(self, scope: Scope) -> list[int]:
        return [receipt for receipt, scopes in self.open.copy().items() if scope in scopes]

    def _wake(self) -> None:
        for waiter in self.waiters.copy():
            self.waiters.discard(waiter)
            waiter()


class Joint:
    """The receipts of some items, `parts`, which are settled once those of all that came of them are."""

    __slots__ = "_counting", "_ledger", "names", "open", "parts", "pieces", "whole"

    def __init__(self, ledger: "Ledger", parts: Collection[int], pieces: range = range(0)) -> None:
        """`pieces` are the receipts of the items that its one part was split into, if it was."""
        self._ledger, self.parts, self.pieces = ledger, parts, pieces
        self.names: Sequence[Any] = range(len(pieces))  # As text, their keys in `Pieces`.
        self.whole = NO_RECEIPT  # The receipt of the one item that its parts were joined into, if they were.
        self.open: set[int] = set()
        self._counting: set[int] = set()  # The open receipts that are not set aside.

    def share(self) -> int:
        """A receipt for an item that came of the parts."""
        self.open.add(receipt := self._ledger.receipt(self))
        self._counting.add(receipt)
        return receipt

    def share_pieces(self) -> None:
        self.open = set(self._ledger.receipts(self, len(self.pieces)))
        self._counting = self.open.copy()

    def settle(self, receipt: int) -> None:
        if len(self.open) == len(self.parts) == 1:
            self._ledger.settle_one(*self.parts)
        elif len(self.open) == 1:
            self._ledger.settle(self.parts)
        else:
            self.set_aside(receipt)
        self.open.remove(receipt)

    def set_aside(self, receipt: int) -> None:
        if receipt in self._counting:
            self._counting.remove(receipt)
            if not self._counting:
                self._ledger.set_aside(self.parts)

    def counts(self, receipt: int) -> bool:
        return receipt in self._counting

    def parts_of(self, receipt: int) -> Collection[int]:
        return self.parts


class Ledger:
    """Receipts are issued on the loop, and may be settled on any thread. Settling twice does nothing."""

    def __init__(self, windows: dict[Any, Window]) -> None:
        self.windows = windows
        """By lister. With none, no row has a receipt."""
        self.limited = any(window.limit < math.inf for window in windows.values())
        self._all_windows = list({each: None for own in windows.values() for each in (own, own.claims)})
        self._owners: dict[int, Owner] = {}  # A window's receipts are only in its own `open`, for speed.
        self._issued = 0
        self._tied: dict[int, int] = {}  # See `tie`.
        self.stage_holds: dict[int, Any] = {}
        """By the `id` of a custom stage's operation, the `Holds` that the run has seen of that stage."""
        self.begun: dict[int, Pieces] = {}
        """By receipt, what earlier runs settled of an item that this run has yet to split or join."""

    def receipt(self, owner: Owner) -> int:
        self._owners[receipt := self._issued] = owner
        self._issued += 1
        return receipt

    def receipts(self, owner: Owner, count: int) -> range:
        receipts = range(self._issued, self._issued + count)
        self._issued += count
        self._owners.update(dict.fromkeys(receipts, owner))
        return receipts

    def _owner(self, receipt: int) -> Owner | None:
        if (owner := self._owners.get(receipt)) is not None:
            return owner
        for window in self._all_windows:
            if receipt in window.open:
                return window
        return None

    def issue(self, window: Window, count: int, scopes: tuple[Scope, ...]) -> Ints:
        """Receipts for the next items of a source."""
        if any(scope.ended for scope in scopes):  # The lister is about to meet its cancellation.
            return np.full(count, NO_RECEIPT)
        with lock:
            receipts = range(self._issued, self._issued + count)
            self._issued += count
            self.begun |= window.record(receipts, scopes)
        return np.arange(receipts.start, receipts.stop)

    def settle(self, receipts: Collection[int]) -> None:
        with lock:
            for window in self._all_windows if len(receipts) > 1 else ():
                if all(map(window.open.__contains__, receipts)):  # The usual batch: no call for each row.
                    window.settle_all(receipts)
                    return
            for receipt in receipts:
                self.settle_one(receipt)

    def settle_one(self, receipt: int) -> None:
        """Hold the lock."""
        if (owner := self._owners.pop(receipt, None) or self._owner(receipt)) is not None:
            owner.settle(receipt)
        if receipt in self._tied:
            self.settle_one(self._tied.pop(receipt))

    def set_aside(self, receipts: Iterable[int]) -> None:
        """These items stay open, and no longer count towards `max_ahead`."""
        if self.limited:
            with lock:
                for receipt in receipts:
                    if (owner := self._owner(receipt := self._tied.get(receipt, receipt))) is not None:
                        owner.set_aside(receipt)

    def claim(self, receipt: int, scopes: tuple[Scope, ...]) -> list[int]:
        """Set an item aside, and return new receipts that count in the place of its source items.

        The item can then be settled, as when a stage's state has it, and still count towards `max_ahead`.
        """
        with lock:
            claims = [int(self.issue(each.claims, 1, scopes)[0]) for each in self._counted_in(receipt)]
            self.set_aside((receipt,))
        return claims

    def _counted_in(self, receipt: int) -> list[Window]:
        """The window of each source item that counts for this item."""
        if (owner := self._owner(receipt := self._tied.get(receipt, receipt))) is None:
            return []
        if not owner.counts(receipt):
            return []
        if isinstance(owner, Window):
            return [owner]
        return [window for part in owner.parts_of(receipt) for window in self._counted_in(part)]

    def tie(self, receipt: int, claim: int) -> None:
        """Have `claim` count in the place of `receipt`, and be settled with it."""
        self._tied[receipt] = claim

    def drop(self, rows: Rows, *kept: Rows) -> None:
        """Settle rows that a stage leaves out on purpose: `rows`, except for those in `kept`."""
        if self.windows and len(rows) > sum(map(len, kept)):
            self.settle(set(receipts_of(rows)).difference(*map(receipts_of, kept)))

    def joined(self, rows: Rows, groups: Iterable[Rows]) -> Rows:
        """`rows`, each with a receipt that stands for those of its group."""
        if not self.windows:
            return rows
        rows = rows.copy()
        rows[:, RECEIPT] = [self.join(receipts_of(group)).whole for group in groups]
        return rows

    def join(self, parts: list[int]) -> Joint:
        """Make one item of these. What an earlier run settled of that item needs the same parts again."""
        with lock:
            joint = Joint(self, parts)
            joint.whole = joint.share()
            if self.begun and any(found := [self.begun.pop(part, {}) for part in parts]):
                name = found[0].get("joined", [None])[0]
                if any(each.get("joined") != [name, at, len(parts)] for at, each in enumerate(found)):
                    raise refusal(
                        "it is partway through the new items that flat_map made of a group, such as a batch, "
                        "and other items now make up that group. Put flat_map before the step that groups"
                    )
                self.begun[joint.whole] = found[0]["group"]
            return joint

    def standing_for(self, rows: Rows, groups: Rows) -> Rows:
        """As `joined`, where each row is one of its group. The group's others are set aside."""
        if self.limited:
            self.set_aside(set(groups[..., RECEIPT].ravel().tolist()).difference(receipts_of(rows)))
        return self.joined(rows, groups)

    def split(self, rows: Rows, counts: Sequence[int]) -> Ints | None:
        """Receipts for `counts` new items in the place of each row, or None if no ledger is kept.

        An item that an earlier run delivered or dropped gets `NO_RECEIPT`.
        """
        if not self.windows:
            return None
        first, settled = self._issued, []
        with lock:
            for receipt, count in zip(receipts_of(rows), counts, strict=True):
                pieces, begun = range(self._issued, self._issued + count), self.begun.pop(receipt, None)
                if count:
                    Joint(self, [receipt], pieces).share_pieces()
                else:
                    self.settle([receipt])
                if begun:
                    settled += self.go_on(pieces, [begun.get(str(at), {}) for at in range(count)])
        receipts = np.arange(first, self._issued)
        receipts[[receipt - first for receipt in settled]] = NO_RECEIPT
        return receipts

    def cut(self, receipt: int, spans: Sequence[tuple[int, int]]) -> range:
        """Receipts for spans of one item's tokens. Unlike with `split`, a later run may cut elsewhere."""
        with lock:
            joint = Joint(self, [receipt], range(self._issued, self._issued + len(spans)))
            joint.names = [f"{start}:{stop}" for start, stop in spans]
            joint.share_pieces()
        return joint.pieces

    def spans_left(self, receipt: int, length: int) -> list[tuple[int, int, int]]:
        """The receipt, start and stop of each span of an item's tokens that no earlier run has settled."""
        with lock:
            if not (done := sorted(_settled_spans(self.begun.pop(receipt, {})))):
                return [(receipt, 0, length)]
            starts, stops = zip(*done, strict=True)
            left = [gap for gap in zip([0, *stops], [*starts, length], strict=True) if gap[0] < gap[1]]
            receipts = self.cut(receipt, left + done)
            self.settle(receipts[len(left) :])
        return [(own, *span) for own, span in zip(receipts, left, strict=False)]

    def go_on(self, receipts: Iterable[int], earlier: Iterable[Pieces | None]) -> list[int]:
        """Take over what an earlier run settled of these items. Returns those that it settled whole."""
        pairs = list(zip(receipts, earlier, strict=False))
        self.begun.update((receipt, pieces) for receipt, pieces in pairs if pieces)
        self.settle(settled := [receipt for receipt, pieces in pairs if pieces is None])
        return settled

    def tracer(self) -> Callable[[int], Pieces | None]:
        """Tells what is settled of an item, or None if all is. Hold the lock while making and using it."""
        joints = [joint for joint in set(self._owners.copy().values()) if isinstance(joint, Joint)]
        made = {
            part: (joint, at)
            for joint in joints
            if joint.pieces or joint.whole in joint.open
            for at, part in enumerate(joint.parts)
        }

        @cache
        def settled(receipt: int) -> Pieces | None:
            if not self.is_open(receipt):
                return None
            if receipt not in made:
                return self.begun.get(receipt, {})
            joint, at = made[receipt]
            if joint.pieces:
                found = zip(joint.names, map(settled, joint.pieces), strict=True)
                return {str(name): inner for name, inner in found if inner != {}}
            if not (group := settled(joint.whole)):
                return {}
            return {"joined": [joint.whole, at, len(joint.parts)], **({} if at else {"group": group})}

        return settled

    def admit(self, key: int, holds: Holds) -> int:
        """Put what a custom stage holds in `stage_holds`, or return how much `max_ahead` lacks for that."""
        seen = self.stage_holds | {key: holds}
        if (lacking := max(each.demand.least(seen) - each.limit for each in self.windows.values())) > 0:
            return int(lacking) * len(self.windows)  # The sources get equal shares of any more.
        self.stage_holds = seen
        return 0

    def is_open(self, receipt: int) -> bool:
        return self._owner(receipt) is not None

    def still_open(self, receipts: Iterable[int]) -> list[int]:
        return list(filter(self.is_open, receipts))

    def abandon(self, scope: Scope, passed_on: Iterable[int]) -> None:
        """End an epoch. Settle what it took, unless that is a part of the items that it has `passed_on`."""
        scope.ended = True
        if not self.windows:
            return
        kept, unseen = set(), list(passed_on)
        while unseen:
            if (receipt := unseen.pop()) not in kept:
                kept.add(receipt)
                unseen += owner.parts_of(receipt) if (owner := self._owners.get(receipt)) else ()
                unseen.append(self._tied.get(receipt, receipt))
        for window in self._all_windows:
            self.settle(set(window.left_in(scope)) - kept)
        for receipt, owner in self._owners.copy().items():  # Each joint comes after its parts.
            if isinstance(owner, Joint) and owner.parts and not any(map(self.is_open, owner.parts)):
                self._owners.pop(receipt, None)


def _settled_spans(pieces: Pieces) -> Iterator[tuple[int, int]]:
    for name, inner in pieces.items():
        if ":" not in name:
            raise refusal(
                "it is partway through the new items that were made of a packed row, and other documents may "
                "now make up that row. Split the items before pack"
            )
        start, stop = map(int, name.split(":"))
        yield from [(start, stop)] if inner is None else _settled_spans(inner)


def receipts_of(rows: Rows) -> list[int]:
    return rows[:, RECEIPT].tolist()  # type: ignore[no-any-return]
