"""A hash table that takes a chunk of keys at a time, where a dict would hold the GIL for each key."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.native import brief_kernel, helper, kernel, prefetch

ABSENT = -1

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_AHEAD = 16  # How many keys ahead a lookup asks for memory, since each key misses the CPU's cache.


class HashTable:
    """Entries of `width` integers, of which the first is the key. An array has an entry in each column.

    A key keeps the first entry that is added for it. Any thread may call any method.
    """

    def __init__(self, width: int) -> None:
        self._lock = threading.Lock()
        self._rows, self._count = np.empty((0, width), np.int64), 0
        # Each row's number, at its key's hash or the next free cell.
        self._cells = np.full(1, ABSENT, np.int32)
        # These calls load the kernels, which an event loop cannot wait for.
        self.add(self.find(none := np.empty(0, np.int64)))
        self.has(none)

    def entries(self) -> Ints:
        with self._lock:
            return self._rows[: self._count].T

    def find(self, keys: Ints) -> Ints:
        """Each key's entry. A key with none has ABSENT for the other numbers."""
        found = np.empty((self._rows.shape[1], len(keys)), np.int64)
        with self._lock:
            _find(self._rows, self._cells, np.ascontiguousarray(keys, np.int64), found)
        return found

    def has(self, keys: Ints) -> NDArray[np.bool_]:
        found = np.empty(len(keys), bool)
        with self._lock:
            _has(self._rows, self._cells, np.ascontiguousarray(keys, np.int64), found)
        return found

    def add(self, entries: Ints) -> None:
        with self._lock:
            if 2 * (needed := self._count + entries.shape[1]) > len(self._cells):
                self._rebuild(self._rows[: self._count], needed)
            self._count = _add(self._rows, self._cells, self._count, np.ascontiguousarray(entries.T))

    def remove(self, column: int, values: Ints) -> None:
        """Remove the entries that have one of `values` as their number `column`."""
        with self._lock:
            rows = self._rows[: self._count]
            self._rebuild(rows[~np.isin(rows[:, column], values)], self._count)

    def _rebuild(self, rows: Ints, room: int) -> None:
        room = 1 << room.bit_length()
        self._rows = np.empty((room, rows.shape[1]), np.int64)  # Rows take memory only once they are written.
        self._cells = np.full(2 * room, ABSENT, np.int32)
        self._count = _add(self._rows, self._cells, 0, rows)


@helper
def _hash(key: int, cells: Any) -> Any:
    return np.int64(np.uint64(key) * _MIXER >> np.uint64(32)) & len(cells) - 1


@helper
def _cell_of(key: int, rows: Any, cells: Any) -> Any:
    """The cell that has the key's row, or else the free cell for it."""
    cell = _hash(key, cells)
    while cells[cell] != ABSENT and rows[cells[cell], 0] != key:
        cell = (cell + 1) & len(cells) - 1
    return cell


@helper
def _row_of(keys: Any, at: int, rows: Any, cells: Any) -> Any:
    """The row of `keys[at]`, or ABSENT. It prefetches what later keys will need."""
    last = len(keys) - 1
    prefetch(np.int64(cells.ctypes.data) + 4 * _hash(keys[min(at + 2 * _AHEAD, last)], cells))
    prefetch(np.int64(rows.ctypes.data) + rows.strides[0] * cells[_hash(keys[min(at + _AHEAD, last)], cells)])
    return cells[_cell_of(keys[at], rows, cells)]


@brief_kernel
def _has(rows: Any, cells: Any, keys: Any, found: Any) -> None:
    for at in range(len(keys)):
        found[at] = _row_of(keys, at, rows, cells) != ABSENT


@kernel
def _find(rows: Any, cells: Any, keys: Any, found: Any) -> None:
    for at in range(len(keys)):
        row = _row_of(keys, at, rows, cells)
        found[0, at] = keys[at]
        for column in range(1, len(found)):
            found[column, at] = ABSENT if row == ABSENT else rows[row, column]


@kernel
def _add(rows: Any, cells: Any, count: int, new: Any) -> int:
    for at in range(len(new)):
        cell = _cell_of(new[at, 0], rows, cells)
        if cells[cell] == ABSENT:
            for column in range(new.shape[1]):
                rows[count, column] = new[at, column]
            cells[cell], count = count, count + 1
    return count
