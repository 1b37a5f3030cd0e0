"""`shuffle`: a permutation of all positions or of blocks, or a buffer that items pass through.

Saved states point into these orders, so they must not change.
"""

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import ID, NO_RECEIPT, RECEIPT, ROW_WIDTH, Rows
from headrace.formats.columns import Columns, Ints, leaves, map_leaves
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.extents import groups_of
from headrace.ops.repeat import Restarting, has_place
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.runtime.chunk import Chunk, detached
from headrace.runtime.cursor import Noted, encode, needs_notes, number_of
from headrace.runtime.graph import Chunks, Context
from headrace.runtime.order import Derived, Order
from headrace.runtime.waiting import in_thread
from headrace.transforms.random import Keys, derive

_FEW_BLOCKS = 10_000  # Laying out more blocks than this would hold up the loop.
_IDS_AT_ONCE = 1 << 20
_MOST_ITEMS = 1024  # In one chunk, when the buffer is emptied at the end.
_ENTRY = np.dtype(
    [("row", np.int64, ROW_WIDTH), ("item", object), ("members", object), ("arrival", np.int64)]
)
_LEAST_STRIDE = 1024  # The items between two marks, unless the buffer is larger.

Entries = NDArray[np.void]
Shifts = Callable[[int, Ints | slice, Ints], Ints]
"""What a round of the network adds, for these rows and their coordinates."""
_SORTED_UP_TO = 256  # A Feistel network on so few values is measurably uneven.
_ROUNDS = 6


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
        return _shuffled(order, blocks, seeds("Shuffle"))

    def build(self, planner: Planner) -> None:
        assert self.buffer is not None
        planner.flush()
        width, planner.plan.cursor_width = planner.plan.cursor_width, 0
        planner.add(ShuffleBuffer(self.buffer, planner.seeds("Window"), width, has_place(planner.recipe)))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"shuffle({self.buffer or ''})"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        if self.buffer is None:
            return None
        earlier = replace(recipe, operations=tuple(before)).resuming()
        if recipe.one_shot:
            return f"{earlier}; {self.describe()} starts afresh, without the items that it held"
        back = round(self.buffer * (math.log(self.buffer) + 1) + max(self.buffer, _LEAST_STRIDE), -2)
        return (
            f"{earlier}; {self.describe()} starts about {back:,.0f} items earlier, to fill its buffer again"
        )


@dataclass(frozen=True)
class Shuffled(Derived):
    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(epochs, permute(self.seed, epochs, positions, self.length or 0))


class _Layout(NamedTuple):
    """An epoch's blocks, laid end to end in their shuffled order."""

    starts: Ints
    """Where each block starts in the layout, and then the end."""
    shifts: Ints
    """From a block's start in the layout to its start in `members`."""
    members: Ints | None
    """The inner order's positions, sorted by block. None if they already are."""
    windows: Ints
    """Where each window starts, and then the end."""


@dataclass(frozen=True)
class BlockShuffled(Derived):
    """`inner`, shuffled so that only a window of blocks is in use at a time."""

    layout: Callable[[int], _Layout]
    heavy: bool

    @property
    def slow(self) -> bool:
        return self.heavy

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        places = np.empty_like(positions)
        for epoch, rows in groups_of(epochs).items():
            places[rows] = self._places(epoch, positions[rows])
        return self.inner.rows(epochs, places)

    def _places(self, epoch: int, positions: Ints) -> Ints:
        layout, places = self.layout(epoch), np.empty_like(positions)
        for window, rows in groups_of(layout.windows.searchsorted(positions, "right") - 1).items():
            start, end = layout.windows[window : window + 2].tolist()
            seed = derive(derive(self.seed, -1), window)
            places[rows] = start + permute(
                seed, np.full(len(rows), epoch), positions[rows] - start, end - start
            )
        places += layout.shifts[layout.starts.searchsorted(places, "right") - 1]
        return places if layout.members is None else layout.members[places]


def _shuffled(inner: Order, blocks: Blocks | None, seed: Keys) -> Order:
    """A shuffle of `inner`: by blocks, or by rows if there are none or they all fit in one window."""
    if blocks is None or len(blocks.starts) - 1 <= blocks.window or not inner.length:
        return Shuffled(inner.length, seed, inner)
    length = inner.length
    whole = type(inner) is Order and length == blocks.starts[-1]  # A subclass may have a length of its own.

    @functools.lru_cache(maxsize=2)
    def layout(epoch: int) -> _Layout:
        members, sizes = None, np.diff(blocks.starts)
        if not whole:
            pieces = np.array_split(np.arange(length), length // _IDS_AT_ONCE + 1)
            ids = (inner.rows(np.full(len(piece), epoch), piece)[:, ID] for piece in pieces)
            numbers = np.concatenate([blocks.starts.searchsorted(piece, "right") - 1 for piece in ids])
            members, sizes = numbers.argsort(kind="stable"), np.bincount(numbers)
        sizes = sizes[sizes > 0]
        count = len(sizes)
        turns = permute(seed, np.full(count, epoch), np.arange(count), count)
        starts = np.concatenate([[0], sizes[turns].cumsum()])
        windows = -(-count // blocks.window)  # Of equal sizes, so that the last mixes as well as the rest.
        shifts = (sizes.cumsum() - sizes)[turns] - starts[:-1]
        return _Layout(starts, shifts, members, starts[np.arange(windows + 1) * count // windows])

    return BlockShuffled(length, seed, inner, layout, heavy=not whole or len(blocks.starts) > _FEW_BLOCKS)


class _Mark(NamedTuple):
    """A place in a shuffle buffer's input."""

    seen: int
    cursor: Sequence[Any]


class _Place(Noted):
    """A count of outputs. Its note is the mark to resume from, the last mark, and whether the input ended."""

    __slots__ = ()

    def saved(self) -> Any:
        start, latest, ended = self.note
        return {"from": encode(start.cursor), "seen": start.seen, "place": _place(latest, ended)}


def _place(mark: _Mark, ended: bool) -> list[int]:
    return [mark.seen, int(ended), *map(number_of, mark.cursor)]


class ShuffleBuffer(Restarting):
    """Each arrival takes a slot that depends only on its number, and the item that was there goes out.

    So the buffer can be filled again from any mark that is no later than its oldest item. To resume, it
    starts from such a mark, and drops the outputs that were delivered.
    """

    summary = "shuffle: through a buffer"

    def __init__(self, size: int, seed: Keys, width: int, has_place: bool) -> None:
        super().__init__(f"shuffle({size})", width, has_place, metered=False)
        self._size, self._seed = size, seed

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        size, seed, replays = self._size, derive(self._seed, context.epoch), context.shared.replays
        saved, stride, item_bytes = context.note, max(size, _LEAST_STRIDE), 0
        seen = saved.get("seen") if saved and replays else 0
        if type(seen) is not int or not 0 <= seen <= context.count + size or 0 < seen < size:
            raise ValueError(f"the state is damaged: the note of {self.name} is {saved!r:.200}")
        marks = deque([latest := _Mark(seen, self.cursor_before(context))])
        position = max(seen - size, 0) if replays else context.count
        # Grown in pieces, since `size` may be far more than the data has.
        held = [np.zeros(min(seen, size), _ENTRY)]
        held[0]["arrival"], held[0]["row"][:, RECEIPT], ended = seen, NO_RECEIPT, False

        async def send(entries: Entries, cursors: Any) -> None:
            """`cursors` are those of the arrivals that sent the entries out."""
            nonlocal position
            first, position = max(position, context.count) + 1, position + len(entries)
            arrives = position - len(entries) < context.count <= position
            if arrives and saved and saved.get("place") != _place(marks[-1], ended):
                raise self._misfit()
            count = max(position + 1 - first, 0)
            context.shared.ledger.drop(entries["row"][: len(entries) - count])
            if count:
                entries, numbers = entries[-count:], range(first, position + 1)
                members = None if entries["members"][0] is None else entries["members"].tolist()
                if not replays and self.has_place:  # Nothing comes again, so the input goes on where it was.
                    notes = ((_Mark(0, cursor), latest, ended) for cursor in cursors.tolist())
                    counts = np.fromiter(map(_Place, numbers, notes), object, count)
                elif replays and (len(marks) > 1 or marks[0].seen or ended):
                    note, needed = (marks[0], marks[-1], ended), needs_notes(marks[-1].cursor)
                    places = map(_Place, numbers, itertools.repeat(note), itertools.repeat(needed))
                    counts = np.fromiter(places, object, count)
                else:
                    counts = np.arange(first, position + 1)
                chunk = Chunk(entries["row"].copy(), counts[:, None], members=members, item_bytes=item_bytes)
                await outbox.send(chunk.holding(entries["item"].tolist()))
            await anyio.lowlevel.checkpoint()  # Or a channel's worth of chunks would hold up the loop.

        async for chunk in inbox:
            if _holds_views(chunk):  # One view in the buffer would keep its whole base array in memory.
                chunk = chunk.holding(await in_thread(partial(map_leaves, _copied, chunk.data)), chunk.failed)
            item_bytes, seconds = chunk.item_bytes, 0.0
            for start, stop in itertools.pairwise(
                [0, *range(stride - seen % stride, len(chunk), stride), None]
            ):
                started, part = time.perf_counter(), chunk[start:stop]
                entries, room = _entries(part, seen), max(size - seen, 0)
                seen += len(part)
                if room:
                    held.append(entries[:room])
                    held = [np.concatenate(held)] if seen >= size else held
                slots = derive(seed, entries["arrival"][room:]) % np.uint64(size)
                entries = _swap(held[0], slots, entries[room:])
                seconds += time.perf_counter() - started
                await send(entries, part.cursors[room:])
                latest = _Mark(seen, part.cursors[-1].tolist())
                if replays and seen % stride == 0:
                    marks.append(latest)
                    oldest = held[0]["arrival"].min()
                    while len(marks) > 1 and marks[1].seen <= oldest:
                        marks.popleft()
            context.shared.budget.held_loop("window", len(chunk), seconds)
            del chunk, part, entries
        rest, ended = np.concatenate(held), True
        marks.append(latest)
        if position + len(rest) < context.count:
            raise self._misfit()
        order = derive(seed, seen + np.arange(len(rest))).argsort()[::-1]
        del held
        for start in range(0, len(rest), _MOST_ITEMS):
            leaving = order[start : start + _MOST_ITEMS]
            await send(rest[leaving], np.array([latest.cursor] * len(leaving)))
            rest["item"][leaving] = None  # Free them now, since the next epoch's buffer is filling.

    def _misfit(self) -> ValueError:
        return ValueError(
            f"the state does not fit: {self.name} was replayed, and did not arrive at the saved place. "
            "The steps before it must give the same items as when the state was saved."
        )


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


def permute(seed: Keys, epochs: Ints, positions: Ints, length: int) -> Ints:
    """Where each position goes in its epoch's permutation of `range(length)`, in constant memory."""
    if length <= _SORTED_UP_TO:
        distinct, which = np.unique(epochs, return_inverse=True)
        return derive(derive(seed, distinct)[:, None], np.arange(length)).argsort(axis=1)[which, positions]
    side = math.isqrt(length - 1) + 1
    shifts = _shifter(seed, epochs, side)
    result = _feistel(shifts, slice(None), positions, side)
    # The network's domain is a little larger than ours. Applying it again leads back inside.
    while len(outside := np.flatnonzero(result >= length)):
        result[outside] = _feistel(shifts, outside, result[outside], side)
    return result


def _shifter(seed: Keys, epochs: Ints, side: int) -> Shifts:
    if side < len(epochs) and (epochs == epochs[0]).all():  # Then a table of them all is less work.
        table = _hashed(derive(seed, epochs[0]), np.arange(_ROUNDS)[:, None], np.arange(side), side)
        return lambda round_number, _, coordinates: table[round_number].take(coordinates)
    keys = derive(seed, epochs)
    return lambda round_number, rows, coordinates: _hashed(keys[rows], round_number, coordinates, side)


def _hashed(keys: Keys, round_numbers: Ints | int, coordinates: Ints, side: int) -> Ints:
    bits = derive(keys, coordinates * _ROUNDS + round_numbers) >> np.uint64(32)
    return (bits * np.uint64(side) >> np.uint64(32)).view(np.int64)


def _feistel(shifts: Shifts, rows: Ints | slice, values: Ints, side: int) -> Ints:
    """A permutation of a square grid: each round adds a hash of one coordinate to the other."""
    left = values // side
    right = values - left * side
    for round_number in range(_ROUNDS):
        moved = (left + shifts(round_number, rows, right)).view(np.uint64)
        left, right = right, np.minimum(moved, moved - np.uint64(side)).view(np.int64)  # Modulo `side`.
    return left * side + right
