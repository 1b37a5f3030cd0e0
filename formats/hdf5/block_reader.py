"""Reading rows through whole blocks, which are kept for the rows that are asked for next."""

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


class Run:
    """Neighbouring rows in C order, from the id `first` on."""

    __slots__ = ("place", "values")

    def __init__(self, first: int, values: NDArray[Any]) -> None:
        self.values = np.ascontiguousarray(values)
        # NumPy is slow to tell an address, so it is asked once.
        self.place = first, first + len(values), self.values.__array_interface__["data"][0]


def gather(target: NDArray[Any], ids: Ids, runs: list[Run]) -> None:
    """Fill the rows of `target` whose ids are in `runs`, which are in order and of its dtype and shape."""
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
        while count > 1:  # A search with no branch to mispredict.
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
    """Reads the columns that `index` keeps together."""

    index: RowIndex
    blocks: Blocks
    cache: BlockCache
    long_runs: BlockCache
    """Small chunks that span several blocks, as those of labels often do."""
    in_order: bool

    def rows(self, ids: Ids) -> dict[str, NDArray[Any]]:
        """These rows of each column."""
        columns, (starts, window) = self.index.columns, self.blocks
        values = {name: columns[name].empty(len(ids)) for name in self.index.together}
        numbers = starts.searchsorted(ids, "right") - 1
        distinct, damaged = np.unique(numbers).tolist(), []
        capacity = min(window, _BLOCKS_IN_ORDER) if self.in_order else 2 * window
        for first in range(0, len(distinct), capacity):  # No more blocks are held than the cache would hold.
            wanted = distinct[first : first + capacity]
            found = dict(self.cache.each(wanted, self._block, capacity))
            damaged += [number for number in wanted if not found[number]]
            for name, target in values.items():
                gather(target, ids, [found[number][name] for number in wanted if found[number]])
            del found
        if damaged:  # Alone, the good rows of a damaged block get by.
            unread = np.isin(numbers, damaged)
            for name, target in values.items():
                target[unread] = columns[name].rows(*self.index.place(ids[unread]))
        return values

    def _block(self, number: int) -> dict[str, Run]:
        """A run of each column, or nothing if a chunk is damaged."""
        start, stop = self.blocks.starts[number : number + 2].tolist()
        file = bisect_right(self.index.starts, start) - 1  # `searchsorted` would hand the GIL over.
        first, end = self.index.starts[file : file + 2].tolist()
        try:
            return {
                name: Run(start, self._run(name, file, start - first, stop - first, end - first))
                for name in self.index.together
            }
        except FormatError:
            return {}

    def _run(self, name: str, file: int, start: int, stop: int, count: int) -> NDArray[Any]:
        """Neighbouring rows of a file that has `count`."""
        column = self.index.columns[name]
        step = column.steps.item(file)
        if step <= stop - start or step * column.row_bytes > _LONG_RUN_BYTES or stop - start == count:
            return column.run(file, start, stop)

        def read(key: tuple[str, int, int]) -> NDArray[Any]:
            return column.run(file, key[2], min(key[2] + step, count))

        firsts = range(start - start % step, stop, step)
        runs = dict(self.long_runs.each([(name, file, at) for at in firsts], read, self.blocks.window))
        return np.concatenate([runs[name, file, at][max(start - at, 0) : stop - at] for at in firsts])
