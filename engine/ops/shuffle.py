"""`shuffle`: a permutation of all positions or of blocks, or a buffer that items pass through.

Saved states point into these orders, so they must not change.
"""

import functools
import itertools
import math
import sys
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
from headrace.runtime.cursor import Noted, encode, needs_notes, number_of, reach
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
    lanes: Ints
    """Where each lane starts."""

    def inner_positions(self, places: Ints) -> Ints:
        places = places + self.shifts[self.starts.searchsorted(places, "right") - 1]
        return places if self.members is None else self.members[places]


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
        return layout.inner_positions(places)


@dataclass(frozen=True)
class LaneShuffled(BlockShuffled):
    """The layout is cut into lanes, which take turns to give a sample from a window of their own."""

    lane_count: int

    @property
    def lanes(self) -> int:
        return self.lane_count

    def _places(self, epoch: int, positions: Ints) -> Ints:
        layout, turns = self.layout(epoch), positions // self.lanes
        places = layout.lanes[positions - turns * self.lanes] + turns
        windows = layout.windows.searchsorted(places, "right") - 1
        starts = layout.windows[windows]
        keys = derive(derive(derive(self.seed, -1), epoch), windows)
        places = starts + _permute_each(keys, places - starts, layout.windows[windows + 1] - starts)
        return layout.inner_positions(places)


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
            members, sizes = numbers.argsort(kind="stable"), np.bincount(numbers, minlength=len(sizes))
        turns = _block_order(seed, epoch, sizes, blocks.group_starts)
        starts = np.concatenate([[0], sizes[turns].cumsum()])
        shifts = (sizes.cumsum() - sizes)[turns] - starts[:-1]
        lanes = _lane_starts(length, int(blocks.lanes))
        return _Layout(starts, shifts, members, _windows(starts, lanes, blocks.window), lanes)

    heavy = not whole or len(blocks.starts) > _FEW_BLOCKS
    if blocks.lanes > 1:
        return LaneShuffled(length, seed, inner, layout, heavy, blocks.lanes)
    return BlockShuffled(length, seed, inner, layout, heavy)


def _block_order(seed: Keys, epoch: int, sizes: Ints, groups: Ints) -> Ints:
    """The blocks that have samples: their groups in a random order, and each group from front to back."""
    numbers = np.flatnonzero(sizes)
    firsts = np.flatnonzero(np.diff(groups.searchsorted(numbers, "right"), prepend=0))
    count = len(firsts)
    turns = permute(seed, np.full(count, epoch), np.arange(count), count)
    counts = np.diff(firsts, append=len(numbers))[turns]
    blocks: Ints = numbers[firsts[turns].repeat(counts) + _ranks_within(counts)]
    return blocks


def _ranks_within(counts: Ints) -> Ints:
    """`range(count)` for each count, end to end."""
    ranks: Ints = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return ranks


def _lane_starts(length: int, count: int) -> Ints:
    """Lanes lie in the order of their reversed bits, so that the lanes of one rank are neighbours.

    Two ranks then share a block only at the two ends of each one's part of the layout.
    """
    lanes = np.arange(count)
    laid = np.lexsort(lanes >> np.arange(count.bit_length())[::-1, None] & 1)
    sizes, starts = (length - laid + count - 1) // count, np.empty(count, np.int64)
    starts[laid] = sizes.cumsum() - sizes
    return starts


def _windows(starts: Ints, lanes: Ints, window: int) -> Ints:
    """A lane's windows have equally many blocks, so that its last mixes as well as the rest."""
    pieces = np.union1d(starts, lanes)
    firsts = pieces.searchsorted(np.sort(lanes))
    blocks = np.diff(firsts, append=len(pieces) - 1)
    counts = -(-blocks // window)
    within = _ranks_within(counts) * blocks.repeat(counts) // counts.repeat(counts)
    return np.append(pieces[firsts.repeat(counts) + within], starts[-1])


class _Mark(NamedTuple):
    """A place in a shuffle buffer's input."""

    seen: int
    cursor: Sequence[Any]

    def place(self, ended: bool) -> list[int]:
        return [self.seen, int(ended), *map(number_of, self.cursor)]


class _Lazy(Noted):
    """Its note is a function from the number to the note."""

    __slots__ = ()

    def saved(self) -> Any:
        return self.note(self.number)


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
        return np.fromiter(map(_Lazy, numbers.tolist(), itertools.repeat(note), needed), object, len(numbers))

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


def _permute_each(keys: Keys, positions: Ints, lengths: Ints) -> Ints:
    """As `permute`, where each position has a key and a length of its own."""
    sides = np.sqrt(lengths - 1).astype(np.int64) + 1
    result = _feistel(lambda number, _, at: _hashed(keys, number, at, sides), slice(None), positions, sides)
    if len(outside := np.flatnonzero(result >= lengths)):
        result[outside] = _permute_each(keys[outside], result[outside], lengths[outside])
    return result


def _shifter(seed: Keys, epochs: Ints, side: int) -> Shifts:
    if side < len(epochs) and (epochs == epochs[0]).all():  # Then a table of them all is less work.
        table = _hashed(derive(seed, epochs[0]), np.arange(_ROUNDS)[:, None], np.arange(side), side)
        return lambda round_number, _, coordinates: table[round_number].take(coordinates)
    keys = derive(seed, epochs)
    return lambda round_number, rows, coordinates: _hashed(keys[rows], round_number, coordinates, side)


def _hashed(keys: Keys, round_numbers: Ints | int, coordinates: Ints, side: Ints | int) -> Ints:
    bits = derive(keys, coordinates * _ROUNDS + round_numbers) >> np.uint64(32)
    return (bits * np.uint64(side) >> np.uint64(32)).view(np.int64)


def _feistel(shifts: Shifts, rows: Ints | slice, values: Ints, side: Ints | int) -> Ints:
    """A permutation of a square grid: each round adds a hash of one coordinate to the other."""
    left = values // side
    right = values - left * side
    for round_number in range(_ROUNDS):
        moved = (left + shifts(round_number, rows, right)).view(np.uint64)
        left, right = right, np.minimum(moved, moved - np.uint64(side)).view(np.int64)  # Modulo `side`.
    return left * side + right
