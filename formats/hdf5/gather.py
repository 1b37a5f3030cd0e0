"""Copying rows out of many blocks in one call, without the GIL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.native import copy_row, end_streams, kernel
from headrace.formats.source import Ids
from headrace.formats.storage.extents import groups_of


class Run:
    """Rows in C order. NumPy is slow to tell their address, so it is asked once."""

    __slots__ = ("address", "values")

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = np.ascontiguousarray(values)
        self.address = self.values.__array_interface__["data"][0]


def gather(target: NDArray[Any], places: Ids, runs: list[Run], which: Ids, rows: Ids) -> None:
    """Row `rows[i]` of `runs[which[i]]` goes to `target[places[i]]`. All have one dtype and row shape."""
    if target.dtype.hasobject:
        for run, some in groups_of(which).items():
            target[places[some]] = runs[run].values[rows[some]]
    else:
        addresses = np.array([run.address for run in runs], np.int64)
        _copy(target.ctypes.data, places, addresses, which, rows, target.nbytes // len(target))


@kernel
def _copy(target: int, places: Any, addresses: Any, which: Any, rows: Any, size: int) -> None:
    sources = addresses[which] + rows * size
    for index, place in enumerate(places):
        following = sources[min(index + 1, len(places) - 1)]
        copy_row(target + place * size, sources[index], size, len(places) * size, following)
    end_streams()
