"""The orders of `shuffle()`: a permutation of all positions, or one that keeps to a few blocks at a time.

`InLanes` has the lanes of such a shuffle, for a `shard` that follows none.

Saved states point into these orders, so they must not change.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.batch import ID, Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.extents import groups_of
from headrace.runtime.order import Derived, Order
from headrace.transforms.random import Keys, derive

_FEW_BLOCKS = 10_000  # Laying out more blocks than this would hold up the loop.
_IDS_AT_ONCE = 1 << 20

Shifts = Callable[[int, Ints | slice, Ints], Ints]
"""What a round of the network adds, for these rows and their coordinates."""
_SORTED_UP_TO = 256  # A Feistel network on so few values is measurably uneven.
_ROUNDS = 6
_TABULATED = 4  # A window is computed whole if one in so many of its positions is asked for.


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

    def span(self, start: int, end: int) -> Ints:
        """The `inner_positions` of all the places of some whole blocks, with no search for each."""
        first, last = self.starts.searchsorted([start, end]).tolist()
        places = np.arange(start, end) + self.shifts[first:last].repeat(
            np.diff(self.starts[first : last + 1])
        )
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
        for epoch, rows in _runs_of(epochs):
            places[rows] = self._places(epoch, positions[rows])
        return self.inner.rows(epochs, places)

    def _places(self, epoch: int, positions: Ints) -> Ints:
        layout, places = self.layout(epoch), np.empty_like(positions)
        for window, rows in _runs_of(layout.windows.searchsorted(positions, "right") - 1):
            start, end = layout.windows[window : window + 2].tolist()
            seed, wanted = derive(derive(self.seed, -1), window), positions[rows] - start
            if _SORTED_UP_TO < end - start <= _TABULATED * len(wanted):
                wanted = _permutation(derive(seed, epoch).item(), end - start).take(wanted)
                places[rows] = layout.span(start, end).take(wanted)
            else:
                wanted = permute(seed, np.full(len(wanted), epoch), wanted, end - start)
                places[rows] = layout.inner_positions(start + wanted)
        return places


@dataclass(frozen=True)
class LaneShuffled(BlockShuffled):
    """The layout is cut into lanes, which take turns to give a sample from a window of their own."""

    lane_count: int

    @property
    def lanes(self) -> int:
        return self.lane_count

    def _places(self, epoch: int, positions: Ints) -> Ints:
        from headrace.ops.lanes import lane_places  # It loads Numba.

        layout, (key,) = self.layout(epoch), derive(derive(self.seed, -1), epoch)
        return layout.inner_positions(lane_places(key, positions, layout.lanes, layout.windows))


@dataclass(frozen=True)
class InLanes(Derived):
    """`inner`, cut into lanes that take turns to give their next sample."""

    lane_count: int

    @property
    def lanes(self) -> int:
        return self.lane_count

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        turns, lanes = np.divmod(positions, self.lane_count)
        return self.inner.rows(epochs, _lane_starts(self.length or 0, self.lane_count)[lanes] + turns)


def shuffled(inner: Order, blocks: Blocks | None, seed: Keys) -> Order:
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

    if blocks.lanes > 1:  # Its kernel may have to be compiled, which must not hold up the loop.
        return LaneShuffled(length, seed, inner, layout, True, blocks.lanes)
    heavy = not whole or len(blocks.starts) > _FEW_BLOCKS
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


@functools.lru_cache(maxsize=2)
def _permutation(key: int, length: int) -> Ints:
    """`permute` of every position, given the key of its seed and epoch."""
    side = math.isqrt(length - 1) + 1
    coordinates = np.arange(side)
    left, right, wrapped = coordinates.repeat(side), np.tile(coordinates, side), np.tile(coordinates, 2)
    for shifts in _hashed(np.array(key, np.uint64), np.arange(_ROUNDS)[:, None], coordinates, side):
        left, right = right, wrapped.take(left + shifts.take(right))
    grid = left * side + right
    result: Ints = grid[:length].copy()
    outside = np.flatnonzero(result >= length)
    while len(outside):
        result[outside] = grid[result[outside]]
        outside = outside[result[outside] >= length]
    return result


def _runs_of(numbers: Ints) -> Iterable[tuple[int, Ints | slice]]:
    """`groups_of`, with slices if the numbers are in order, as a lister's are."""
    if not len(numbers) or (numbers[1:] < numbers[:-1]).any():
        return groups_of(numbers).items()
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return [(numbers.item(start), slice(start, end)) for start, end in pairwise(cuts)]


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
