"""Shuffling compressed data: its blocks, and then the rows of a window of them. Saved states depend on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.batch import ID, Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.extents import groups_of
from headrace.plan.order import Derived, Order, Shuffled
from headrace.plan.permutation import permute
from headrace.transforms.random import Keys, derive

_FEW_BLOCKS = 10_000  # The loop can lay these out.
_IDS_AT_ONCE = 1 << 20


class _Layout(NamedTuple):
    """An epoch's blocks, in their turns, laid end to end."""

    starts: Ints
    """Where each block starts there, and then the end."""
    shifts: Ints
    """From a block's place there to its place in `members`."""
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
            members, sizes = numbers.argsort(kind="stable"), np.bincount(numbers)
        sizes = sizes[sizes > 0]
        count = len(sizes)
        turns = permute(seed, np.full(count, epoch), np.arange(count), count)
        starts = np.concatenate([[0], sizes[turns].cumsum()])
        windows = -(-count // blocks.window)  # Even ones, so that the last mixes as well as the others.
        shifts = (sizes.cumsum() - sizes)[turns] - starts[:-1]
        return _Layout(starts, shifts, members, starts[np.arange(windows + 1) * count // windows])

    return BlockShuffled(length, seed, inner, layout, heavy=not whole or len(blocks.starts) > _FEW_BLOCKS)
