"""`shuffle`: one of the orders in `permutations.py`, or a buffer that items pass through.

Saved states point into the buffer's order, so it must not change.
"""

import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import NO_RECEIPT, RECEIPT, ROW_WIDTH
from headrace.formats.columns import Columns, leaves, map_leaves
from headrace.formats.storage.blocks import Blocks
from headrace.ops.permutations import shuffled
from headrace.ops.repeat import Restarting, has_place
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.runtime.chunk import Chunk, detached
from headrace.runtime.cursor import Deferred, encode, needs_notes, number_of, reach
from headrace.runtime.graph import Chunks, Context
from headrace.runtime.order import Order
from headrace.runtime.waiting import in_thread
from headrace.transforms.random import Keys, derive

_MOST_ITEMS = 1024  # In one chunk, when the buffer is emptied at the end.
_ENTRY = np.dtype(
    [("row", np.int64, ROW_WIDTH), ("item", object), ("members", object), ("arrival", np.int64)]
)
_LEAST_STRIDE = 1024  # The items between two marks, unless the buffer is larger.

Entries = NDArray[np.void]


@dataclass(frozen=True)
class Shuffle(OrderOp):
    buffer: int | None

    name = "shuffle"
    reorders = commutes_with_cache = True

    @property
    def folds(self) -> bool:  # type: ignore[override]
        return self.buffer is None

    @property
    def drops_samples(self) -> bool:  # type: ignore[override]
        """A buffer carries samples over into the next epoch."""
        return self.buffer is not None

    def items_held(self, outputs: int) -> int:
        return outputs + (self.buffer or 0)

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return shuffled(order, blocks, seeds("Shuffle"))

    def build(self, planner: Planner) -> None:
        assert self.buffer is not None
        planner.flush()
        width, planner.plan.cursor_width = planner.plan.cursor_width, 0
        planner.add(ShuffleBuffer(self.buffer, planner.seeds("Window"), width, planner.built()))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"shuffle({self.buffer or ''})"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        if self.buffer is None:
            return None
        earlier = (recipe := replace(recipe, operations=tuple(before))).resuming()
        if recipe.one_shot:
            return f"{earlier}; {self.describe()} gets the items that it held again, in another order"
        stride = max(self.buffer, _LEAST_STRIDE)
        back = float(f"{self.buffer * (math.log(self.buffer) + 1) + stride:.2g}")
        return (
            f"{earlier}; {self.describe()} starts about {back:,.0f} items earlier, to fill its buffer again"
        )


class _Mark(NamedTuple):
    """A place in a shuffle buffer's input."""

    seen: int
    cursor: Sequence[Any]

    def place(self, ended: bool) -> list[int]:
        return [self.seen, int(ended), *map(number_of, self.cursor)]


class _Replay:
    """How a buffer resumes: it is filled again from a mark that is no later than its oldest item.

    An arrival's slot depends only on its number, so the same items go out. The delivered ones are dropped.
    """

    def __init__(self, stage: "ShuffleBuffer", context: Context) -> None:
        self._stage, self._saved, self._count = stage, context.note or {}, context.count
        self.marks = deque([_Mark(0, stage.cursor_before(context))])
        """From the last one that the oldest item comes after."""
        self.ended = False
        self._begin()

    def _begin(self) -> None:
        """Set `stride`, the arrivals between marks, and `position`, the outputs before the first mark."""
        size, seen = self._stage.size, self._saved.get("seen", 0)
        if type(seen) is not int or not (seen == 0 or size <= seen <= self._count + size):
            raise ValueError(f"the state is damaged: the note of {self._stage.name} is {self._saved!r:.200}")
        self.marks[0] = self.marks[0]._replace(seen=seen)
        self.stride, self.position = max(size, _LEAST_STRIDE), max(seen - size, 0)

    def mark(self, mark: _Mark, oldest: int) -> None:
        self.marks.append(mark)
        while len(self.marks) > 1 and self.marks[1].seen <= oldest:
            self.marks.popleft()

    def counts(self, cursors: Any) -> NDArray[Any]:
        """The counts for the last of the next outputs, which are those that were not delivered before.

        `cursors` are those of the arrivals that sent them out.
        """
        before, start, last, ended = self.position, self.marks[0], self.marks[-1], self.ended
        self.position += len(cursors)
        if before < self._count <= self.position and self._saved:
            self.check(self._saved.get("place") == last.place(ended))
        numbers = np.arange(max(before, self._count), self.position) + 1
        if not (last.seen or start.cursor or (len(cursors) and reach(cursors[-1]))):
            return numbers

        def note(number: int) -> Any:
            place = {"from": encode(start.cursor), "seen": start.seen, "place": last.place(ended)}
            return place | reach(cursors[number - before - 1], ended=self._stage.name if ended else None)

        needed = itertools.repeat(needs_notes(last.cursor))
        return np.fromiter(
            map(Deferred, numbers.tolist(), itertools.repeat(note), needed), object, len(numbers)
        )

    def check(self, arrived: bool) -> None:
        if not arrived:
            raise ValueError(
                f"the state does not fit: {self._stage.name} was replayed, and did not arrive at the saved "
                "place. The steps before it must give the same items as when the state was saved."
            )


class _Restart(_Replay):
    """After a one-shot stream the buffer starts empty, since the items that it held come again.

    A combination before it still goes back to a mark, so that a `concat` has not passed those items.
    """

    def _begin(self) -> None:
        self.position, self._saved = self._count, {}
        self.stride = max(self._stage.size, _LEAST_STRIDE) if self._stage.combines else sys.maxsize


class ShuffleBuffer(Restarting):
    """Each arrival takes a random slot, and the item that was there goes out."""

    summary = "shuffle: through a buffer"

    def __init__(self, size: int, seed: Keys, width: int, before: Recipe) -> None:
        super().__init__(f"shuffle({size})", width, has_place(before), metered=False)
        self.size, self._seed, self.combines = size, seed, bool(before.inputs)

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        size, seed, ledger = self.size, derive(self._seed, context.epoch), context.shared.ledger
        replay = (_Replay if context.shared.replays else _Restart)(self, context)
        (seen, cursor), stride, item_bytes = replay.marks[0], replay.stride, 0
        # Grown in pieces, since `size` may be far more than the data has. A replay starts with blanks.
        held = [np.zeros(min(seen, size), _ENTRY)]
        held[0]["arrival"], held[0]["row"][:, RECEIPT] = seen, NO_RECEIPT

        async def send(parts: list[tuple[Entries, NDArray[Any]]]) -> None:
            entries, counts = map(np.concatenate, zip(*parts, strict=True))
            parts.clear()
            ledger.drop(entries["row"][: (delivered := len(entries) - len(counts))])
            if len(entries := entries[delivered:]):
                members = None if entries["members"][0] is None else entries["members"].tolist()
                chunk = Chunk(entries["row"].copy(), counts[:, None], members=members, item_bytes=item_bytes)
                await outbox.send(chunk.holding(entries["item"].tolist()))
            await anyio.lowlevel.checkpoint()  # Or a channel's worth of chunks would hold up the loop.

        async for chunk in inbox:
            if _holds_views(chunk):  # One view in the buffer would keep its whole base array in memory.
                chunk = chunk.holding(await in_thread(partial(map_leaves, _copied, chunk.data)), chunk.failed)
            item_bytes, started, done, parts = chunk.item_bytes, time.perf_counter(), 0, []
            while done < len(chunk):
                part = chunk[done : done + stride - seen % stride]
                entries, room = _entries(part, seen), max(size - seen, 0)
                seen, done, cursor = seen + len(part), done + len(part), part.cursors[-1].tolist()
                if room:
                    held.append(entries[:room])
                    held = [np.concatenate(held)] if seen >= size else held
                slots = derive(seed, entries["arrival"][room:]) % np.uint64(size)
                entries = _swap(held[0], slots, entries[room:])
                parts.append((entries, replay.counts(part.cursors[room:])))
                if seen % stride == 0:
                    replay.mark(_Mark(seen, cursor), held[0]["arrival"].min())
                del part, entries
            context.shared.budget.held_loop("window", len(chunk), time.perf_counter() - started)
            if parts:
                await send(parts)
            del chunk
        rest, replay.ended = np.concatenate(held), True
        replay.mark(_Mark(seen, cursor), -1)
        replay.check(replay.position + len(rest) >= context.count)
        order = derive(seed, seen + np.arange(len(rest))).argsort()[::-1]
        del held
        for start in range(0, len(rest), _MOST_ITEMS):
            leaving = order[start : start + _MOST_ITEMS]
            await send([(rest[leaving], replay.counts([cursor] * len(leaving)))])
            rest["item"][leaving] = None  # Free them now, since the next epoch's buffer is filling.


def _holds_views(chunk: Chunk) -> bool:
    """Whether its items have arrays that are small parts of larger ones. Only the first item is checked."""
    return any(
        isinstance(leaf, np.ndarray) and getattr(leaf.base, "nbytes", 0) > 2 * leaf.nbytes
        for item in chunk[:1].items()
        for leaf in leaves(item)
    )


def _copied(column: Columns) -> Columns:
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return [row.copy("K") for row in column]
    return detached(column)


def _entries(chunk: Chunk, seen: int) -> Entries:
    entries = np.empty(len(chunk), _ENTRY)
    entries["arrival"] = np.arange(seen, seen + len(chunk))
    entries["row"], entries["item"] = chunk.rows, np.fromiter(chunk.items(), object)
    if chunk.members is not None:
        entries["members"] = np.fromiter(chunk.members, object)
    return entries


def _swap(held: Entries, slots: NDArray[np.uint64], arriving: Entries) -> Entries:
    """Put each arrival in its slot, in turn, and return what each one displaced."""
    by_slot = slots.argsort(kind="stable")
    again = slots[by_slot[1:]] == slots[by_slot[:-1]]
    earlier, later = by_slot[:-1][again], by_slot[1:][again]
    leaving = held[slots]
    leaving[later] = arriving[earlier]
    held[np.delete(slots, earlier)] = np.delete(arriving, earlier)
    return leaving
