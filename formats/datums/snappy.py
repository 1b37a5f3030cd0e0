"""Snappy's raw format, for kernels to call: a shuffle inflates a small block for each record."""

from typing import Any

from headrace.formats.datums.byte_steps import copy
from headrace.formats.native import helper
from headrace.formats.storage.crc32c import load
from headrace.formats.tfrecord.wire_fields import varint

_MOST_GROWTH = 22  # Three bytes stand for at most 64.


@helper
def inflated_size(data: Any, start: int, end: int) -> int:
    """-1 if the size that `data[start:end]` claims is impossible."""
    size, at = varint(data, start, end)
    return size if at <= end and 0 <= size <= _MOST_GROWTH * (end - at) else -1


@helper
def inflate(data: Any, start: int, end: int, out: Any) -> bool:
    """Whether `data[start:end]` is sound, and fills `out` exactly."""
    at, filled = varint(data, start, end)[1], 0
    while at < end:
        tag = load(data, at, 1)
        kind, size = tag & 3, (tag >> 2) + 1
        extra = max(size - 60, 0) if kind == 0 else 1 << kind - 1
        if at + 1 + extra > end:
            return False
        number, at = load(data, at + 1, extra), at + 1 + extra
        if kind == 0:  # Bytes as they are.
            size = number + 1 if extra else size
            if size > end - at or size > len(out) - filled:
                return False
            copy(data, at, out, filled, size)
            at += size
        else:  # A repeat of what came `number` bytes before.
            if kind == 1:
                size, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
            if not 0 < number <= filled or size > len(out) - filled:
                return False
            copy(out, filled - number, out, filled, size)
        filled += size
    return filled == len(out)
