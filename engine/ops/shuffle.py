"""`shuffle`: a permutation of all positions or of blocks, or a buffer that items pass through.

Saved states point into these orders, so they must not change.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import ID, ROW_WIDTH, Rows
from headrace.formats.columns import Columns, Ints, leaves, map_leaves
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.extents import groups_of
from headrace.ops.repeat import replayed
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.runtime.chunk import Chunk, detached
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.order import Derived, Order
from headrace.runtime.waiting import in_thread
from headrace.transforms.random import Keys, derive

_FEW_BLOCKS = 10_000  # Laying out more blocks than this would hold up the loop.
_IDS_AT_ONCE = 1 << 20
_MOST_ITEMS = 1024  # In one chunk, when the buffer is emptied at the end.
_ENTRY = np.dtype([("row", np.int64, ROW_WIDTH), ("item", object), ("members", object)])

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
        planner.plan.cursor_width = 0
        planner.add(ShuffleBuffer(self.buffer, planner.seeds("Window")))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"shuffle({self.buffer or ''})"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        return None if self.folds else f"replays the {replayed(before)} so far, because of {self.describe()}"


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


class ShuffleBuffer(Stage):
    """Its cursor is a count of its output. To resume, it starts the epoch again and drops that many items."""

    summary = "shuffle: through a buffer"
    counts = True

    def __init__(self, size: int, seed: Keys) -> None:
        super().__init__()
        self._size, self._seed = size, seed

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        seed, seen, item_bytes = derive(self._seed, context.epoch), 0, 0
        position = context.count - context.replayed
        held = [np.empty(0, _ENTRY)]  # Grown in pieces, since `size` may be far more than the data has.

        async def send(entries: Entries) -> None:
            nonlocal position
            position += len(entries)
            delivered = max(len(entries) - (position - context.count), 0)
            context.shared.ledger.drop(entries["row"][:delivered])
            if len(entries := entries[delivered:]):
                cursors = np.arange(position - len(entries), position)[:, None] + 1
                members = None if entries["members"][0] is None else entries["members"].tolist()
                chunk = Chunk(entries["row"].copy(), cursors, members=members, item_bytes=item_bytes)
                await outbox.send(chunk.holding(entries["item"].tolist()))
            await anyio.lowlevel.checkpoint()  # Or a channel's worth of chunks would hold up the loop.

        async for chunk in inbox:
            if _holds_views(chunk):  # One view in the buffer would keep its whole base array in memory.
                chunk = chunk.holding(await in_thread(partial(map_leaves, _copied, chunk.data)), chunk.failed)
            started = time.perf_counter()
            entries, room = _entries(chunk), max(self._size - seen, 0)
            numbers = np.arange(seen + room, seen + len(chunk))
            seen, item_bytes = seen + len(chunk), chunk.item_bytes
            if room:
                held.append(entries[:room])
                held = [np.concatenate(held)] if seen >= self._size else held
            slots = derive(seed, numbers) % np.uint64(self._size)
            entries = _swap(held[0], slots, entries[room:])
            context.shared.budget.held_loop("window", len(chunk), time.perf_counter() - started)
            await send(entries)
            del chunk, entries
        rest = np.concatenate(held)
        order = derive(seed, seen + np.arange(len(rest))).argsort()[::-1]
        del held
        for start in range(0, len(rest), _MOST_ITEMS):
            leaving = order[start : start + _MOST_ITEMS]
            await send(rest[leaving])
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


def _entries(chunk: Chunk) -> Entries:
    entries = np.empty(len(chunk), _ENTRY)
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
