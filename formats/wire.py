"""Helpers for kernels that parse bytes: varints, protobuf fields and copies. None reads at or past `end`."""

from typing import Any

import numpy as np
from numba import njit

from headrace.formats.native import helper

VARINT, FIXED64, SIZED, _GROUP, _GROUP_END, FIXED32 = range(6)
BAD = -1
"""Returned instead of a tag or a position when the bytes are malformed."""

uncounted = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
"""Compiles a function that only kernels call and that allocates nothing, without reference counting.

Counting references to its arrays would take most of its time.
"""


@helper
def byte_at(data: Any, at: int) -> Any:
    return np.int64(data[np.uint64(at)])  # An unsigned index skips Numba's test for a negative one.


@helper
def varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """The varint at `at`, and the position after it, which is past `end` if the varint is malformed."""
    value, shift = 0, 0
    while at < end and shift < 70:
        byte = byte_at(data, at)
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at
    return 0, end + 1


@uncounted
def _any_field(data: Any, at: int, end: int) -> tuple[int, int, int]:
    first, depth = 0, 0
    while True:  # It loops only to skip the fields inside a group.
        tag, start = varint(data, at, end)
        wire = tag & 7
        if wire in (VARINT, SIZED):
            size, at = varint(data, start, end)
            if wire == SIZED:
                start, at = at, at + size if 0 <= size <= end else end + 1
        else:
            at = start + (8 if wire == FIXED64 else 4 if wire == FIXED32 else 0)
            depth += (wire == _GROUP) - (wire == _GROUP_END)
        if at > end or wire > FIXED32 or depth < 0 or not (0 if first else 8) <= tag < 1 << 32:
            return BAD, end, end
        if depth == 0:
            return tag if not first or tag == first + 1 else BAD, start, at
        first = first or tag


@helper
def field(data: Any, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or `BAD`, and where its value starts and stops."""
    if at + 2 <= end:  # The fast path: nearly every field is length-prefixed and under 16 KiB.
        tag, size = byte_at(data, at), byte_at(data, at + 1)
        if tag & 0x87 == SIZED and tag >= 8 and at + 2 + (size & 0x7F) <= end:
            if size < 0x80:
                return tag, at + 2, at + 2 + size
            if at + 2 < end and byte_at(data, at + 2) < 0x80:
                stop = at + 3 + (size & 0x7F | byte_at(data, at + 2) << 7)
                return (tag, at + 3, stop) if stop <= end else (BAD, end, end)
    return _any_field(data, at, end)  # type: ignore[no-any-return]


@helper
def copy(source: Any, start: int, target: Any, at: int, size: int) -> None:
    """Copy front to back, so an overlapping target repeats the source's bytes, as Snappy needs."""
    for index in range(size):  # Unsigned indices let LLVM vectorize the loop.
        target[np.uint64(at) + np.uint64(index)] = source[np.uint64(start) + np.uint64(index)]
