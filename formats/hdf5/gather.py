"""Copying rows out of many blocks in one call, without the GIL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.native import copy_row, end_streams, kernel
from headrace.formats.source import Ids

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
