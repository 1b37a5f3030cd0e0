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
from headrace.formats.storage.extents import groups_of

Key = TypeVar("Key", bound=Hashable)
Block = TypeVar("Block")


@dataclass(frozen=True, eq=False)
class Blocks:
    """Runs of samples that are decoded together, such as Parquet's row groups. `Source.blocks` returns one.

    A shuffle takes the blocks in a random order, and mixes the samples of `window` of them at a time. Saved
    states depend on both arguments, so the same data must always give the same ones.

    Args:
        starts: The id of each block's first sample, and then the number of samples.
        window: How many blocks are mixed at a time. Up to twice as many are kept in memory.

    Raises:
        ValueError: If `starts` are not whole numbers that rise from 0, or `window` is less than 1.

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

    def __post_init__(self) -> None:
        starts = np.asarray(self.starts)
        if starts.dtype.kind not in "iu" or starts.ndim != 1 or not starts.size or starts[0] != 0:
            raise ValueError(f"starts must be whole numbers that begin with 0, not {starts!r}")
        if (starts[1:] < starts[:-1]).any():
            raise ValueError(f"starts must be in rising order, as cumsum gives them, not {starts!r}")
        if not isinstance(self.window, Integral) or self.window < 1:
            raise ValueError(f"window must be a whole number of blocks, 1 or more, not {self.window!r}")
        object.__setattr__(self, "starts", starts.astype(np.int64, copy=False))


class BlockCache:
    """The blocks that were used last. Threads that need the same ones share the work of making them."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def gather(self, blocks: Blocks, ids: Ints, load: Callable[[int], Columns]) -> Columns:
        """Copies of the samples `ids`, out of the blocks that `load` makes."""
        starts = blocks.starts
        if ids.max() >= starts[-1]:
            raise ValueError(f"the blocks end at {starts[-1]}. `starts` must end with the number of samples.")

        def checked(number: int) -> Columns:
            columns, count = load(number), starts[number + 1] - starts[number]
            if (lengths := set(map(len, leaves(columns)))) != {count}:
                raise ValueError(f"block {number} should have {count} samples, but has {sorted(lengths)}")
            return columns

        groups, parts, order = groups_of(starts.searchsorted(ids, "right") - 1), [], []
        # In order of first use, so that the blocks which the next chunk needs are the last to be evicted.
        numbers = sorted(groups, key=lambda number: groups[number][0])
        for number, columns in self.each(numbers, checked, 2 * blocks.window):
            order.append(groups[number])
            parts.append(map_leaves(partial(_take, ids[groups[number]] - starts[number], True), columns))
        if len(parts) == 1:
            return parts[0]
        return map_leaves(partial(_take, np.concatenate(order).argsort(), False), concatenated(parts))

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
        return BlockCache, ()


def _take(rows: Ints, deep: bool, column: Any) -> Any:
    """With `deep`, objects are copied too, or a map that works in place would change the cached block."""
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        return column[rows]
    if not isinstance(column, list | np.ndarray):
        raise ValueError(f"a block's columns must be NumPy arrays or lists, not {type(column).__name__}")
    items = [column[row] for row in rows.tolist()]
    return [item if type(item) in IMMUTABLE else deepcopy(item) for item in items] if deep else items
