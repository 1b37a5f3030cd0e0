"""Reading rows by whole blocks, which are cached for the rows that are asked for next."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.formats.hdf5.index import RowIndex
from headrace.formats.native import copy_row, end_streams, kernel
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import BlockCache, Blocks

_FIRST, _END, _ADDRESS = range(3)


class _Run:
    """Consecutive rows in C order, starting at the id `first`."""

    __slots__ = ("place", "values")

    def __init__(self, first: int, values: NDArray[Any]) -> None:
        self.values = np.ascontiguousarray(values)
        # Getting an array's address is slow, so do it once.
        self.place = first, first + len(values), self.values.__array_interface__["data"][0]


def _gather(target: NDArray[Any], ids: Ids, runs: list[_Run]) -> None:
    """Fill the rows of `target` whose ids are in `runs`. The runs are sorted, and have the target's dtype."""
    if target.dtype.hasobject:
        for run in runs:
            inside = (run.place[_FIRST] <= ids) & (ids < run.place[_END])
            target[inside] = run.values[ids[inside] - run.place[_FIRST]]
    elif runs:
        _copy(target.ctypes.data, ids, np.array([run.place for run in runs]), target.nbytes // len(target))


@kernel
def _copy(target: int, ids: Any, runs: Any, size: int) -> None:
    sources = np.zeros(len(ids) + 1, np.int64)
    for row, id in enumerate(ids):
        run, count = 0, len(runs)
        while count > 1:  # A binary search with no branch to mispredict.
            run += count // 2 * (runs[run + count // 2, _FIRST] <= id)
            count -= count // 2
        if runs[run, _FIRST] <= id < runs[run, _END]:
            sources[row] = runs[run, _ADDRESS] + (id - runs[run, _FIRST]) * size
    for row in range(len(ids)):
        if sources[row]:
            copy_row(target + row * size, sources[row], size, len(ids) * size, sources[row + 1])
    end_streams()


_BLOCKS_IN_ORDER = 8
_LONG_RUN_BYTES = 1 << 20


@dataclass
class BlockReader:
    """Reads the columns that `index.in_blocks` names."""

    index: RowIndex
    blocks: Blocks
    cache: BlockCache
    long_runs: BlockCache
    """A cache for small chunks that span several blocks, as chunks of labels often do."""
    in_order: bool

    def rows(self, ids: Ids) -> dict[str, NDArray[Any]]:
        """These rows of each column."""
        columns, starts, window = self.index.columns, self.blocks.starts, self.blocks.window
        values = {name: columns[name].empty(len(ids)) for name in self.index.in_blocks}
        numbers = starts.searchsorted(ids, "right") - 1
        distinct, damaged = np.unique(numbers).tolist(), []
        capacity = min(window, _BLOCKS_IN_ORDER) if self.in_order else 2 * window
        for first in range(0, len(distinct), capacity):  # Hold no more blocks at once than the cache does.
            wanted = distinct[first : first + capacity]
            found = dict(self.cache.each(wanted, self._block, capacity))
            damaged += [number for number in wanted if not found[number]]
            for name, target in values.items():
                _gather(target, ids, [found[number][name] for number in wanted if found[number]])
            del found
        if damaged:  # Read these rows singly, so that only those in the damaged chunk fail.
            unread = np.isin(numbers, damaged)
            for name, target in values.items():
                target[unread] = columns[name].rows(*self.index.place(ids[unread]))
        return values

    def _block(self, number: int) -> dict[str, _Run]:
        """A block's rows of each column, or an empty dict if a chunk is damaged."""
        start, stop = self.blocks.starts[number : number + 2].tolist()
        file = bisect_right(self.index.starts, start) - 1  # `searchsorted` would release the GIL.
        first, end = self.index.starts[file : file + 2].tolist()
        try:
            return {
                name: _Run(start, self._run(name, file, start - first, stop - first, end - first))
                for name in self.index.in_blocks
            }
        except FormatError:
            return {}

    def _run(self, name: str, file: int, start: int, stop: int, count: int) -> NDArray[Any]:
        """Rows `start` to `stop` of a file that has `count` rows."""
        column = self.index.columns[name]
        step = column.steps.item(file)
        if step <= stop - start or step * column.row_bytes > _LONG_RUN_BYTES or stop - start == count:
            return column.run(file, start, stop)

        def read(key: tuple[str, int, int]) -> NDArray[Any]:
            return column.run(file, key[2], min(key[2] + step, count))

        firsts = range(start - start % step, stop, step)
        runs = dict(self.long_runs.each([(name, file, at) for at in firsts], read, self.blocks.window))
        return np.concatenate([runs[name, file, at][max(start - at, 0) : stop - at] for at in firsts])
