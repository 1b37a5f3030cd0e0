"""Extents, and a whole chunk's extents and records as a few arrays, which a kernel can read in one call."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings
from headrace.formats.urls import public

Bytes: TypeAlias = NDArray[np.uint8]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Any]

MAX_RECORD_BYTES = 1 << 30

_RECYCLED_BYTES = 1 << 20
_BYTE = np.dtype(np.uint8)
_SLACK_BYTES = 16  # How much the lengths of evenly spaced records may differ, as their labels do.


class Extent(NamedTuple):
    """A run of bytes in a file. `Source.locate` returns one for each sample.

    Args:
        file: A path or a URL.
        offset: Where the run starts.
        length: How many bytes it has. With None, it runs to the end of the file.

    Example:
        >>> _ = open("greeting.txt", "w").write("hello, world")
        >>> formats.Files("greeting.txt").read([formats.Extent("greeting.txt", 7, 5)])
        [b'world']
    """

    file: str | os.PathLike[str]
    offset: int = 0
    length: int | None = None


def check_length(extent: Extent, data: bytes) -> bytes:
    """Return `data`, or raise if it is shorter than `extent`."""
    file, offset, length = extent
    if length is not None and len(data) < length:
        raise FormatError(
            f"{public(os.fsdecode(file))}: expected {length} bytes at byte {offset}, "
            f"but the file ends after {len(data)} of them."
        )
    return data


@dataclass(frozen=True, eq=False)
class Extents(Sequence[Extent]):
    """Many extents. `files` are indices into `paths`. The caller has checked that each fits in its file."""

    paths: PackedStrings
    files: Ints
    offsets: Ints
    lengths: Ints

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice | np.ndarray):
            return Extents(self.paths, self.files[rows], self.offsets[rows], self.lengths[rows])
        return Extent(self.paths[self.files[rows]], int(self.offsets[rows]), int(self.lengths[rows]))

    def __iter__(self) -> Iterator[Extent]:
        files, which = np.unique(self.files, return_inverse=True)
        paths = map(self.paths.take(files).__getitem__, which.tolist())
        return map(Extent, paths, self.offsets.tolist(), self.lengths.tolist())


@dataclass(frozen=True, eq=False)
class Records(Sequence[bytes]):
    """Record i is `data[starts[i] : ends[i]]`. They lie back to back, unless they were asked for `evenly`."""

    data: Bytes
    starts: Ints
    ends: Ints

    @staticmethod
    def empty(lengths: Ints, *, evenly: bool = False) -> "Records":
        """`evenly` spaces records of nearly one length, so that a part of each can be viewed as one array."""
        if evenly and len(lengths) and 0 < (room := int(lengths.max())) <= lengths.min() + _SLACK_BYTES:
            starts = np.arange(0, room * len(lengths), room)
            return Records(new_bytes(room * len(lengths)), starts, starts + lengths)
        ends = lengths.cumsum()
        return Records(new_bytes(ends[-1] if len(ends) else 0), ends - lengths, ends)

    @staticmethod
    def of(records: Sequence[bytes]) -> "Records":
        """`records` in this form. A parser gets a plain list if its chunk was halved or partly cached."""
        if isinstance(records, Records):
            return records
        bounds = np.cumsum([0, *map(len, records)], dtype=np.int64)
        return Records(np.frombuffer(bytearray().join(records), np.uint8), bounds[:-1], bounds[1:])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Any:
        starts, ends = self.starts[rows], self.ends[rows]
        if not isinstance(rows, slice):
            return self.data[starts:ends].tobytes()
        if rows.step not in (None, 1) or not len(starts):
            return bytes_between(self.data, starts, ends)
        return Records(self.data[starts[0] : ends[-1]], starts - starts[0], ends - starts[0])

    def __iter__(self) -> Iterator[bytes]:
        return iter(bytes_between(self.data, self.starts, self.ends))


def bytes_between(data: Bytes, starts: Ints, ends: Ints) -> list[bytes]:
    view = data.data
    return [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def groups_of(numbers: Ints) -> dict[int, Ints]:
    """For each distinct number, the indices at which it occurs."""
    order = numbers.argsort(kind="stable")
    ranked = numbers[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    return {ranked.item(start): order[start:end] for start, end in pairwise(cuts) if start < end}


class _Supply(threading.local):
    allocate: Allocate | None = None


_supply = _Supply()


def new_bytes(size: int) -> Bytes:
    """Uninitialised bytes, which stay valid for as long as any view of them lives.

    Large buffers are recycled if possible, since `malloc` would return their pages to the system each time.
    """
    if _supply.allocate is None or size < _RECYCLED_BYTES:
        return np.empty(size, _BYTE)
    recycled: Bytes = _supply.allocate((int(size),), _BYTE)
    return recycled


@contextmanager
def supplied_by(allocate: Allocate | None) -> Iterator[None]:
    """In this block, this thread's large buffers come from `allocate`."""
    before, _supply.allocate = _supply.allocate, allocate
    try:
        yield
    finally:
        _supply.allocate = before
