"""A column of sequences of unequal lengths, which can be padded with no Python for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[bounds[i] : bounds[i + 1]]`. Only a batcher is ever given one."""

    values: NDArray[Any]
    bounds: Ints

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def longest(self) -> int:
        return int(np.diff(self.bounds).max())

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        assert rows.step is None
        span = range(len(self))[rows]
        bounds = self.bounds[span.start : span.start + len(span) + 1]
        return Ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(split(self.values, self.bounds))

    def pad_into(self, column: NDArray[Any], value: Any) -> None:
        """`column` is contiguous, of the values' dtype, and as wide as the longest row."""
        from headrace.formats.storage.padding import pad  # It loads Numba.

        padding = np.empty(column.shape[1], column.dtype)
        padding[...] = value
        pad(self.values.ctypes.data, self.bounds, padding, column)


def split(values: Any, bounds: Ints) -> list[Any]:
    return [values[start:end] for start, end in pairwise(bounds.tolist())]
