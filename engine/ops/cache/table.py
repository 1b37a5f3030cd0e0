"""Cached samples that are all alike, kept as columns, so that a chunk of them is one gather."""

import mmap
import os
import resource
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from headrace.formats.columns import IMMUTABLE, Columns, Ints, leaves, map_leaves
from headrace.transforms.fields import AllocateColumn

ABSENT = -1
_CELLS_TO_A_KEY = 4  # At least. Each further probe is a round of NumPy calls.
_MOST_ROWS = 1 << 27
_TABLES_IN_A_ULIMIT = 32  # `ulimit -v` counts all that is reserved. Samples past that are pickled.


class Slots:
    """A hash table from well-mixed keys to rows. It takes whole chunks, where a dict would hold the GIL.

    A key's row is the count of the keys added before it. One thread may add while others find.
    """

    def __init__(self) -> None:
        self.count = 0
        self._table: tuple[Ints, Ints] = np.zeros(1, np.int64), np.full(_CELLS_TO_A_KEY, ABSENT)
        """The keys by row, and the rows by the low bits of their keys, or else in the next free cell."""

    def find(self, keys: Ints) -> Ints:
        """Each key's row, or ABSENT."""
        known, cells = self._table
        rows, asking, probe = np.empty(len(keys), np.int64), np.arange(len(keys)), 0
        while len(asking):
            rows[asking] = found = cells.take(keys + probe & len(cells) - 1)
            (others,) = ((known.take(found) != keys) & (found != ABSENT)).nonzero()
            asking, keys, probe = asking[others], keys[others], probe + 1
        return rows

    def add(self, keys: Ints) -> None:
        """A key that is added again may keep either row."""
        (known, cells), start, end = self._table, self.count, self.count + len(keys)
        first = start
        if end > len(known):
            known, first = np.resize(known, 1 << end.bit_length()), 0
            cells = np.full(_CELLS_TO_A_KEY * len(known), ABSENT)
        known[start:end] = keys
        rows, probe = np.arange(first, end), 0
        while len(rows):
            places = known[rows] + probe & len(cells) - 1
            free = cells[places] == ABSENT
            # A cell is written once, or a key could be found and then be lost for a moment.
            taken, takers = np.unique(places[free], return_index=True)
            cells[taken] = rows[free][takers]
            rows, probe = rows[known[cells[places]] != known[rows]], probe + 1
        self._table, self.count = (known, cells), end


class _Unlike(Exception):
    pass


class Table:
    """The first samples set its layout. It takes only those that would come back exactly as they are."""

    def __init__(self) -> None:
        self.slots = Slots()
        self._columns: Columns = None
        self._capacity = 0
        self._lock = threading.Lock()

    def put(self, keys: Ints, samples: Columns) -> bool:
        """Whether they were taken: all of them, or none."""
        try:
            columns = _tabulated(samples)
            with self._lock:
                if self._columns is None:
                    self._reserve(columns)
                start, end = self.slots.count, self.slots.count + len(keys)
                if _layout(columns) != _layout(self._columns) or end > self._capacity:
                    return False
                for ours, theirs in zip(leaves(self._columns), leaves(columns), strict=True):
                    ours[start:end] = theirs
                self.slots.add(keys)
        except (_Unlike, MemoryError):
            return False
        return True

    def _reserve(self, columns: Columns) -> None:
        """Only the pages that are written take memory, so it never has to move to grow."""
        row_bytes = sum(leaf[:1].nbytes for leaf in leaves(columns) if isinstance(leaf, np.ndarray))
        room = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit // _TABLES_IN_A_ULIMIT)
        rows = min(room // max(row_bytes, 1), _MOST_ROWS)
        self._columns = map_leaves(
            lambda leaf: [] if isinstance(leaf, list) else np.empty((rows, *leaf.shape[1:]), leaf.dtype),
            columns,
        )
        self._capacity = rows

    def get(self, slots: Ints, allocate: AllocateColumn) -> Columns:
        """Copies of these rows, in arrays from `allocate`."""

        def gather(column: Columns, path: tuple[Hashable, ...]) -> Columns:
            if isinstance(column, dict):
                return {name: gather(branch, (*path, name)) for name, branch in column.items()}
            if isinstance(column, tuple):
                return tuple(gather(branch, (*path, at)) for at, branch in enumerate(column))
            if isinstance(column, list):
                return list(map(column.__getitem__, slots.tolist()))
            # Any other mode makes a copy on the way.
            return column.take(
                slots, 0, allocate(path, (len(slots), *column.shape[1:]), column.dtype), "clip"
            )

        return gather(self._columns, ())

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, ()


def _tabulated(columns: Columns) -> Columns:
    """With an array of numbers, or a list of immutable values, for every leaf."""
    kind = type(columns)
    if kind is dict and columns:
        return {name: _tabulated(column) for name, column in columns.items()}
    if kind is tuple and columns:
        return tuple(map(_tabulated, columns))
    if kind is np.ndarray and columns.dtype.kind in "buifc":
        return columns
    if kind is not list:
        raise _Unlike
    kinds, first = set(map(type, columns)), columns[0]
    if kinds <= IMMUTABLE:
        return columns
    if kinds == {dict} and all(list(sample) == list(first) for sample in columns):
        return _tabulated({name: [sample[name] for sample in columns] for name in first})
    if kinds == {tuple} and len(set(map(len, columns))) == 1:
        return _tabulated(tuple(map(list, zip(*columns, strict=True))))
    # An array with no axes would come back as a scalar.
    numpy = isinstance(first, np.generic) or (type(first) is np.ndarray and first.ndim > 0)
    if len(kinds) == 1 and numpy and len({(value.shape, value.dtype) for value in columns}) == 1:
        return _tabulated(np.array(columns, first.dtype))
    raise _Unlike


def _layout(columns: Columns) -> str:
    return repr(
        map_leaves(lambda leaf: None if isinstance(leaf, list) else (leaf.shape[1:], leaf.dtype), columns)
    )
