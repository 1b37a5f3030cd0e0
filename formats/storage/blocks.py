"""Blocks: runs of samples that must be decoded together, and a cache of those that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from headrace.formats.columns import IMMUTABLE, Columns, Ints, concatenated, leaves, map_leaves
from headrace.formats.paths import digest
from headrace.formats.storage.extents import groups_of

Key = TypeVar("Key", bound=Hashable)
Block = TypeVar("Block")

# Saved states depend on these numbers, through `in_lanes`.
BLOCK_BYTES = 8 << 20
"""The decoded size to which a source should cut its blocks, if it can."""
_MIXED_BYTES = 192 << 20  # The decoded blocks of all lanes' windows.
_LANE_COUNTS = 24, 48, 96, 192  # Multiples of the usual world sizes.
_LEAST_LANES = 8
_GROUPS_IN_LANE = 16  # The group at a lane's end is decoded twice, so a lane should have many.
_FEW_GROUPS = 64


@dataclass(frozen=True, eq=False)
class Blocks:
    """Runs of samples that are decoded together, such as Parquet's row groups. `Source.blocks` returns one.

    A shuffle takes the blocks in a random order, and mixes the samples of `window` of them at a time. Saved
    states depend on every argument, so the same data must always give the same ones.

    Args:
        starts: The id of each block's first sample, and then the number of samples.
        window: How many blocks are mixed at a time, in each lane. Up to twice as many are kept in memory.
        lanes: A shuffle deals the blocks into this many lanes, and takes a sample from each lane in turn. If
            the world size divides it, each rank of a later `shard` decodes only the blocks of its own lanes.
            A `shard` that follows no shuffle cuts the samples into as many lanes, and keeps each in order.
        groups: For runs of blocks that can be decoded only from front to back: the number of each run's
            first block, and then the number of blocks. A shuffle keeps each run in order.

    Raises:
        ValueError: If `starts` or `groups` are not whole numbers that rise from 0, or `window` or `lanes` is
            less than 1.

    Example:
        >>> class Pages(formats.Source):
        ...     def __len__(self):
        ...         return 300
        ...
        ...     def blocks(self):
        ...         return formats.Blocks([0, 100, 200, 300], window=1)
        ...
        ...     def parse(self, records, ids):
        ...         return self.from_blocks(ids, lambda page: [f"page {page}"] * 100)
        >>> len(set(hr.Pipeline(Pages()).shuffle().take(100)))
        1
    """

    starts: Ints
    window: int = 4
    lanes: int = 1
    groups: Ints | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", _rising(self.starts, "starts"))
        if not isinstance(self.window, Integral) or self.window < 1:
            raise ValueError(f"window must be a whole number of blocks, 1 or more, not {self.window!r}")
        check_lanes(self.lanes)
        if self.groups is not None:
            object.__setattr__(self, "groups", groups := _rising(self.groups, "groups"))
            if groups[-1] != (count := len(self.starts) - 1):
                raise ValueError(f"groups must end with the number of blocks, {count}, not {groups[-1]}")

    @property
    def group_starts(self) -> Ints:
        """`groups`, or else each block as a group of its own."""
        return np.arange(len(self.starts)) if self.groups is None else self.groups

    def token(self) -> str:
        """A hash of all that a shuffle depends on, for a source's `fingerprint`."""
        return digest(
            b"%d %d" % (self.window, self.lanes), self.starts.tobytes(), self.group_starts.tobytes()
        )


def _rising(given: Any, name: str) -> Ints:
    values = np.asarray(given)
    if values.dtype.kind not in "iu" or values.ndim != 1 or not values.size or values[0] != 0:
        raise ValueError(f"{name} must be whole numbers that begin with 0, not {values!r}")
    if (values[1:] < values[:-1]).any():
        raise ValueError(f"{name} must be in rising order, as cumsum gives them, not {values!r}")
    return values.astype(np.int64, copy=False)


def check_lanes(lanes: Any) -> None:
    if not isinstance(lanes, Integral) or lanes < 1:
        raise ValueError(f"lanes must be a whole number, 1 or more, not {lanes!r}")


def in_lanes(starts: Ints, block_bytes: int, groups: Ints | None = None, lanes: int | None = None) -> Blocks:
    """Blocks of this decoded size, with as many lanes and as wide a window as memory allows.

    The choice follows from the data alone, so that the order is the same at every world size.
    """
    blocks, fitting = len(starts) - 1, max(_MIXED_BYTES // max(block_bytes, 1), 2)
    count = blocks if groups is None else len(groups) - 1
    if lanes is None:
        if count < _FEW_GROUPS and blocks <= fitting:
            return Blocks(starts, max(blocks, 1))
        most = min(fitting // 2, count // _GROUPS_IN_LANE)
        least = _LEAST_LANES if count >= _FEW_GROUPS else min(_LEAST_LANES, count, fitting)
        lanes = max((each for each in _LANE_COUNTS if each <= most), default=least)
    # Every block of the windows is decoded before the first batch, so the windows stay narrow.
    mixed = min(max(fitting // 8, 32), 128, fitting)
    window = max(mixed // lanes, 2 if block_bytes <= BLOCK_BYTES else 1)
    return Blocks(starts, window, lanes, groups)


class BlockCache:
    """The blocks that were used last. Threads that need the same ones share the work of making them."""

    def __init__(self, lanes: int | None = None) -> None:
        self.lanes = lanes
        """How many of the source's lanes are read through this cache. None means all."""
        self._blocks: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def gather(self, blocks: Blocks, ids: Ints, load: Callable[[int], Columns]) -> Columns:
        """Copies of the samples `ids`, out of the blocks that `load` makes."""
        starts = blocks.starts

        def checked(number: int) -> Columns:
            columns, count = load(number), starts[number + 1] - starts[number]
            if (lengths := set(map(len, leaves(columns)))) != {count}:
                raise ValueError(f"block {number} should have {count} samples, but has {sorted(lengths)}")
            return columns

        parts, order = [], []
        for columns, rows, places in self._parts(blocks, ids, checked):
            order.append(places)
            parts.append(map_leaves(partial(_take, rows, True), columns))
        if len(parts) == 1:
            return parts[0]
        return map_leaves(partial(_take, np.concatenate(order).argsort(), False), concatenated(parts))

    def _parts(
        self, blocks: Blocks, ids: Ints, load: Callable[[int], Block]
    ) -> Iterator[tuple[Block, Ints, Ints]]:
        """Each block that holds some of `ids`, their rows in the block, and their places among `ids`."""
        starts = blocks.starts
        if ids.max() >= starts[-1]:
            raise ValueError(f"the blocks end at {starts[-1]}. `starts` must end with the number of samples.")
        places = groups_of(starts.searchsorted(ids, "right") - 1)
        # In order of first use, so that the blocks which the next chunk needs are the last to be evicted.
        numbers = sorted(places, key=lambda number: places[number][0])
        for number, block in self.each(numbers, load, self.capacity(blocks)):
            yield block, ids[places[number]] - starts[number], places[number]

    def capacity(self, blocks: Blocks) -> int:
        """Two windows for each lane, since a chunk may reach into the next window."""
        return 2 * blocks.window * (self.lanes or blocks.lanes)

    def each(
        self, keys: Iterable[Key], make: Callable[[Key], Block], capacity: int
    ) -> Iterator[tuple[Key, Block]]:
        """Each key with its block. The blocks that another thread is still making come last."""
        awaited = []
        for key in keys:
            with self._lock:
                if ours := key not in self._blocks:
                    self._blocks[key] = Future()
                future = self._blocks[key]
                self._blocks.move_to_end(key)
                while len(self._blocks) > capacity:
                    self._blocks.popitem(last=False)
            if ours:
                self._make(key, make, future)
            if future.done():
                yield key, future.result()
            else:
                awaited.append((key, future))
        for key, future in awaited:
            yield key, future.result()

    def _make(self, key: Key, make: Callable[[Key], Block], future: Future[Block]) -> None:
        try:
            future.set_result(make(key))
        except BaseException as error:
            with self._lock:
                self._blocks.pop(key, None)  # A later call tries again.
            future.set_exception(error)

    def clear(self) -> None:
        """Drop every block."""
        with self._lock:
            self._blocks.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self.lanes,)


def _take(rows: Ints, deep: bool, column: Any) -> Any:
    """With `deep`, objects are copied too, or a map that works in place would change the cached block."""
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return column[rows]
    if not isinstance(column, list | np.ndarray):
        raise ValueError(f"a block's columns must be NumPy arrays or lists, not {type(column).__name__}")
    items = [column[row] for row in rows.tolist()]
    return [item if type(item) in IMMUTABLE else deepcopy(item) for item in items] if deep else items
