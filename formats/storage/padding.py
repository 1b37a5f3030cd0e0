"""The kernel that pads a ragged column."""

from typing import Any

import numpy as np

from headrace.formats.native import copy_bytes, kernel


@kernel
def pad(values: int, bounds: Any, padding: Any, column: Any) -> None:
    """Fill each row of `column` from the address `values`, and the rest of it from `padding`."""
    width = column.shape[1] * column.itemsize
    for row in range(len(column)):
        to, size = (
            np.int64(column.ctypes.data) + row * width,
            (bounds[row + 1] - bounds[row]) * column.itemsize,
        )
        copy_bytes(to, values + bounds[row] * column.itemsize, size)
        copy_bytes(to + size, np.int64(padding.ctypes.data) + size, width - size)
