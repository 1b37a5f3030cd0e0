"""Small steps over bytes that the kernels of Datums and their databases share."""

from typing import Any

import numpy as np

from headrace.formats.native import helper


@helper
def varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """A base-128 number and where it ends. That is past `end` if it is cut short or too long."""
    value: Any = 0
    for shift in range(0, 70, 7):
        if at >= end:
            break
        byte = np.int64(data[np.uint64(at)])
        value, at = value | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return value, at
    return 0, end + 1


@helper
def copy(source: Any, start: int, target: Any, at: int, size: int) -> None:
    """Front to back, so a target that overlaps its source repeats it."""
    for index in range(size):  # Unsigned indices let this use vectors.
        target[np.uint64(at) + np.uint64(index)] = source[np.uint64(start) + np.uint64(index)]
