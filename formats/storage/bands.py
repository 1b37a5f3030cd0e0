"""Writing the banded records of `stored.py`, and reading and checking spans of them in files."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.native import brief_kernel, call, copy_bytes, helper, kernel, pointer
from headrace.formats.storage.crc32c import checksums
from headrace.formats.storage.extents import Bytes, new_bytes
from headrace.formats.storage.pread import CALLS, OPEN_FLAGS, WILL_NEED, reaches_disk
from headrace.formats.storage.stored import BAND, InMemory, Payloads, StoredArrays, sums_size

FILE, OFFSET, LENGTH, START, END = range(5)
"""A span: its record's file and offset, the length of the payload, and the span's bounds in the payload."""

_RUN_BYTES = 1 << 20  # This much is read at once, and used while it is still in the CPU's cache.
_scratch = threading.local()
_sums_size = helper(sums_size)


def pack(columns: Sequence[tuple[NDArray[Any], Ints]]) -> tuple[Bytes, Ints, Ints]:
    """Records back to back, with their offsets and their payloads' lengths.

    A column has one array for each record. It is given as all their elements, contiguous, and their shapes.
    """
    heads = np.hstack([shapes for _, shapes in columns]).astype(np.int64, order="C")
    starts, ends, lengths, _, _ = _lay_out(
        heads, [(values.dtype, shapes.shape[1]) for values, shapes in columns]
    )
    sizes = sums_size(lengths) + lengths
    offsets, data = sizes.cumsum() - sizes, np.zeros(sizes.sum(), np.uint8)
    sources = np.array([heads.ctypes.data, *(values.ctypes.data for values, _ in columns)])
    _write(data, offsets, lengths, sources, starts, ends)
    return data, offsets, lengths


def unpack(payloads: Payloads, count: int, kinds: Sequence[tuple[np.dtype[Any], int]]) -> list[StoredArrays]:
    """The columns of `count` payloads, given the dtype and the number of axes of each."""
    bounds = list(accumulate((axes for _, axes in kinds), initial=0))
    zeros, words = np.zeros(count, np.int64), np.array([[bounds[-1]]])
    heads = StoredArrays(payloads, zeros, zeros + 8 * bounds[-1], words, np.dtype(np.int64), True).read()
    starts, ends, _, shapes, evens = _lay_out(heads, kinds)
    return [
        StoredArrays(payloads, starts[at], ends[at], shapes[bounds[at - 1] : bounds[at]], dtype, evens[at])
        for at, (dtype, _) in enumerate(kinds, 1)
    ]


def _lay_out(
    heads: Any, kinds: Sequence[tuple[np.dtype[Any], int]]
) -> tuple[Ints, Ints, Ints, Ints, list[bool]]:
    """Where the parts of payloads with these heads lie. Part 0 is the head, and the arrays follow.

    Returns each part's starts and ends, the payloads' lengths, a row of lengths for each axis, and whether
    each part has one shape in all the payloads.
    """
    parts = np.array([(heads.shape[1] * 8, 0), *((dtype.itemsize, axes) for dtype, axes in kinds)])
    starts, ends = (
        np.empty((len(parts) + 1, len(heads)), np.int64),
        np.empty((len(parts), len(heads)), np.int64),
    )
    shapes, evens = np.empty(heads.shape[::-1], np.int64), np.ones(len(parts), np.int64)
    _measure(heads, parts, starts, ends, shapes, evens)
    return starts, ends, starts[-1], shapes, list(map(bool, evens))


@dataclass(frozen=True, eq=False)
class InFiles:
    """`Payloads` in any number of files, of which one is open at a time."""

    places: Ints
    """The rows FILE, OFFSET and LENGTH."""
    names: Ints
    """For each file, the address of its path as a C string. The owner may change it, if it renames a file."""
    recover: Callable[[int, bool], Ints]
    """Takes a file that failed, and whether that was a second try. It raises, or gives the latest names."""
    cold: bool = field(default_factory=reaches_disk)
    """The thread's last reads missed the page cache, and so these are expected to."""

    def __getitem__(self, rows: slice | Ints) -> "InFiles":
        return replace(self, places=self.places[:, rows])

    def spans(self, starts: Ints, ends: Ints) -> Iterator[tuple[slice, Ints]]:
        longest = int((ends - starts).max())
        if (size := longest + sums_size(longest) + 4 * BAND) > _RUN_BYTES:
            return self._read(np.vstack([self.places, starts, ends]), new_bytes(size))
        if not hasattr(_scratch, "buffer"):
            _scratch.buffer = np.empty(_RUN_BYTES, np.uint8)
        return self._read(np.vstack([self.places, starts, ends]), _scratch.buffer)

    def in_memory(self) -> InMemory:
        order = self.places[FILE].argsort(kind="stable")  # Each file is then opened once.
        places, addresses = self.places[:, order], np.empty(len(order), np.int64)
        lengths = places[LENGTH]
        data = new_bytes(int((sums_size(lengths) + lengths).sum()))
        ((_, addresses[order]),) = self._read(np.vstack([places, 0 * lengths, lengths]), data)
        return InMemory(addresses, data)

    def _read(self, spans: Ints, data: Bytes) -> Iterator[tuple[slice, Ints]]:
        spans, names, addresses = np.ascontiguousarray(spans), self.names, np.empty(spans.shape[1], np.int64)
        if self.cold:  # Announce every read first, so that the disk has many requests at once.
            _read(CALLS, names, spans, 0, data, addresses, True)
        first, retried = 0, -1
        while first < len(addresses):
            end, failed = _read(CALLS, names, spans, first, data, addresses, False)
            if failed:
                names, retried = self.recover(int(spans[FILE, end]), end <= retried), end
            else:
                yield slice(first, end), addresses[first:end]
                first = end


@helper
def _sum_bands(data: Any, start: int, end: int, sums_at: int) -> bool:
    """Store each band's checksum from `data[sums_at]` on. Returns whether those were there already."""
    sums, same = pointer(np.int64(data.ctypes.data) + sums_at, np.empty(0, np.uint32)), True
    count = (end - start + BAND - 1) // BAND
    for band in range(0, count, 2):
        other = min(band + 1, count - 1)
        at, other_at = start + band * BAND, start + other * BAND
        first, second = checksums(data, at, min(at + BAND, end), other_at, min(other_at + BAND, end))
        same &= sums[band] == first and sums[other] == second
        sums[band], sums[other] = first, second
    return same


@brief_kernel
def _measure(heads: Any, parts: Any, starts: Any, ends: Any, shapes: Any, evens: Any) -> None:
    for row in range(len(heads)):
        start = axis = 0
        for part in range(len(parts)):
            size = parts[part, 0]
            for _ in range(parts[part, 1]):
                shapes[axis, row] = heads[row, axis]
                evens[part] &= heads[row, axis] == heads[0, axis]
                size, axis = size * heads[row, axis], axis + 1
            starts[part, row], ends[part, row] = start, start + size
            start += size + 7 & -8
        starts[len(parts), row] = start


@kernel
def _write(data: Any, offsets: Any, lengths: Any, sources: Any, starts: Any, ends: Any) -> None:
    """Fill each record from the address of each part in `sources`, which moves on."""
    for row in range(len(offsets)):
        payload = offsets[row] + _sums_size(lengths[row])
        for part in range(len(sources)):
            size = ends[part, row] - starts[part, row]
            copy_bytes(np.int64(data.ctypes.data) + payload + starts[part, row], sources[part], size)
            sources[part] += size
        _sum_bands(data, payload, payload + lengths[row], offsets[row])


@helper
def _fill(calls: Any, descriptor: int, target: int, size: int, offset: int, advise_only: bool) -> bool:
    _, pread, advise = calls[:3]
    if advise_only:
        call(advise, (descriptor, offset, size, WILL_NEED))
        return True
    while size:  # One call reads at most 2 GB.
        count = call(pread, (descriptor, target, size, offset))
        if count <= 0:
            return False
        target, size, offset = target + count, size - count, offset + count
    return True


@kernel
def _read(
    calls: Any, names: Any, spans: Any, row: int, data: Any, addresses: Any, advise_only: bool
) -> tuple[int, bool]:
    """Read and check the bands that hold each span, from `row` on, until `data` is full.

    `names` has the address of each file's path. Each span's address goes into `addresses`. Returns the first
    row that was not read, and whether that row failed.
    """
    open_file, close, base = calls[0], calls[3], np.int64(data.ctypes.data)
    used, file, descriptor, good = 0, -1, -1, True
    while row < spans.shape[1] and good:
        offset, length, start, end = (
            spans[OFFSET, row],
            spans[LENGTH, row],
            spans[START, row],
            spans[END, row],
        )
        first = start // BAND * BAND
        size = min((end + BAND - 1) // BAND * BAND, length) - first
        all_sums = _sums_size(length)
        adjoins = first == 0 and all_sums <= BAND  # One call then reads the checksums and the bands.
        sums = all_sums if adjoins else _sums_size(size)
        if used + sums + size > len(data) and not advise_only:
            break
        if start < end:
            if spans[FILE, row] != file:
                if descriptor >= 0:
                    call(close, (descriptor,))
                file = spans[FILE, row]
                descriptor = int(np.int32(call(open_file, (names[file], OPEN_FLAGS))))
            at = base + used
            good = _fill(
                calls, descriptor, at, sums + size * adjoins, offset + first // BAND * 4, advise_only
            )
            if good and not adjoins:
                good = _fill(calls, descriptor, at + sums, size, offset + all_sums + first, advise_only)
            good = good and (advise_only or _sum_bands(data, used + sums, used + sums + size, used))
        addresses[row] = base + used + sums + start - first
        used, row = used + sums + size, row + good
    if descriptor >= 0:
        call(close, (descriptor,))
    return row, not good
