"""Arrays that are already in memory, or mapped into it."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.formats.columns import Columns
from headrace.formats.paths import digest
from headrace.formats.source import Ids, Source


class Arrays(Source):
    """A sample is a dict with one row of each array. Rows are copies, and a memmap is read row by row.

    Args:
        **arrays: Arrays, memmaps, lists or CPU tensors of one length, by the names of their fields.

    Raises:
        ValueError: If there is no array, the lengths differ, or a value cannot be made into an array.

    Example:
        >>> source = formats.Arrays(point=np.array([[1, 2], [3, 4]]), name=["a", "b"])
        >>> source[1]
        {'point': array([3, 4]), 'name': 'b'}
    """

    stateless = fresh_columns = True

    def __init__(self, /, **arrays: ArrayLike) -> None:
        if not arrays:
            raise ValueError("Arrays needs at least one array, as in Arrays(image=images, label=labels).")
        self._arrays = {name: _as_array(name, values) for name, values in arrays.items()}
        lengths = {array.shape[:1] for array in self._arrays.values()}
        if len(lengths) > 1 or () in lengths:
            shapes = ", ".join(f"{name} is {array.shape}" for name, array in self._arrays.items())
            raise ValueError(f"Each array needs a first axis, all of the same length, but {shapes}.")

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {name: _gather(array, ids) for name, array in self._arrays.items()}

    def weigh(self, ids: Ids) -> Ids | None:
        if any(array.dtype.hasobject for array in self._arrays.values()):
            return None
        return np.full(len(ids), sum(array[:1].nbytes for array in self._arrays.values()))

    def fingerprint(self) -> str:
        fields = sorted(f"{name} {array.shape} {array.dtype.str}" for name, array in self._arrays.items())
        return digest(*map(str.encode, fields))

    def __repr__(self) -> str:
        fields = (f"{name}={array.dtype}{list(array.shape)}" for name, array in self._arrays.items())
        return f"Arrays({', '.join(fields)})"


def _as_array(name: str, values: ArrayLike) -> NDArray[Any]:
    if isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes):
        # NumPy's string types pad every item to the longest, and drop the NULs that an item ends in.
        return np.array(values, object)
    try:
        return np.asanyarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # Ragged rows, or a tensor on a GPU or with grad.
        raise ValueError(f"{name} cannot be made into an array: {error}") from error


def _gather(array: NDArray[Any], ids: Ids) -> Any:
    rows = array[ids]
    if rows.dtype.kind == "O":
        # Indexing copied only the references, and a map that works in place would change the user's data.
        return [copy.deepcopy(row) for row in rows.tolist()]
    return rows.tolist() if rows.dtype.kind in "SUT" else rows
