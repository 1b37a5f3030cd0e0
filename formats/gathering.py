"""Kernels that find rows in decoded blocks and copy them out, in any order and without the GIL."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.formats.columns import Ints, Ragged
from headrace.formats.native import copy_bytes, helper, kernel, pointer, prefetch
from headrace.formats.storage.extents import new_bytes

_ROWS_AHEAD, _BYTES_AHEAD, _LINE_BYTES = 12, 256, 64  # Shuffled rows miss the CPU's caches.


@helper
def place_in(starts: Any, value: int) -> int:
    """The last place in `starts` that has `value` or less. It has no branch for random values to mislead."""
    low, count = 0, len(starts)
    while count > 1:
        half = count >> 1
        low += half * (starts[np.uint64(low + half)] <= value)
        count -= half
    return low


@kernel
def find_rows(starts: Any, ids: Any) -> Any:
    """The blocks of `ids` in order of first use, and each id's place among those blocks and its row."""
    places, count = np.full(len(starts), -1, np.int32), 0
    blocks, which, rows = np.empty_like(ids), np.empty_like(ids), np.empty_like(ids)
    for at in range(len(ids)):
        block = place_in(starts, ids[at])
        if places[block] < 0:
            places[block], blocks[count] = count, block
            count += 1
        which[at], rows[at] = places[block], ids[at] - starts[block]
    return blocks[:count], which, rows


def gather_rows(columns: Sequence[Any], which: Ints, rows: Ints) -> Ragged:
    """Copies of `columns[which[i]][rows[i]]`, flattened. Each column is a `Ragged` or a contiguous array."""
    places = [
        (it.values.ctypes.data, it.bounds.ctypes.data, 0)
        if type(it) is Ragged
        else (it.ctypes.data, 0, math.prod(it.shape[1:]))
        for it in columns
    ]
    dtype = getattr(columns[0], "values", columns[0]).dtype
    addresses, bounds = _find_values(np.array(places, np.int64), dtype.itemsize, which, rows)
    values = new_bytes(bounds[-1] * dtype.itemsize).view(dtype)
    _copy_values(values.ctypes.data, addresses, bounds, dtype.itemsize)
    return Ragged(values, bounds)


@kernel
def _find_values(columns: Any, item_bytes: int, which: Any, rows: Any) -> Any:
    """The address of each row's values, and the bounds of the rows if their values are laid end to end.

    For each block, `columns` has the address of its values, that of its bounds or 0, and else a row's length.
    """
    addresses, bounds = np.empty_like(rows), np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        block, row = which[at], rows[at]
        first, count = row * columns[block, 2], columns[block, 2]
        if columns[block, 1]:
            stored = pointer(columns[block, 1], bounds)
            first, count = stored[row], stored[row + 1] - stored[row]
        addresses[at], bounds[at + 1] = columns[block, 0] + first * item_bytes, bounds[at] + count
    return addresses, bounds


@kernel
def _copy_values(target: int, addresses: Any, bounds: Any, item_bytes: int) -> None:
    """Copy what `_find_values` found to the address `target`."""
    for at in range(len(addresses)):
        later = at + _ROWS_AHEAD
        if later < len(addresses):
            size = min((bounds[later + 1] - bounds[later]) * item_bytes, _BYTES_AHEAD)
            for offset in range(0, size, _LINE_BYTES):
                prefetch(addresses[later] + offset)
        copy_bytes(
            target + bounds[at] * item_bytes, addresses[at], (bounds[at + 1] - bounds[at]) * item_bytes
        )
