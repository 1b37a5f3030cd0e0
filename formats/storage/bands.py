"""Writing the banded records of `stored.py`, and reading and checking spans of them in files."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.native import call, copy_pieces, helper, kernel, pointer
from headrace.formats.storage.crc32c import checksums
from headrace.formats.storage.extents import Bytes, new_bytes
from headrace.formats.storage.pread import CALLS, OPEN_FLAGS, WILL_NEED, reaches_disk
from headrace.formats.storage.stored import BAND, InMemory, part_bounds, starts_of, sums_size

FILE, OFFSET, LENGTH, START, END = range(5)
"""A span: its record's file and offset, the length of the payload, and the span's bounds in the payload."""

_RUN_BYTES = 1 << 20  # This much is read at once, and used while it is still in the CPU's cache.
_scratch = threading.local()
_sums_size = helper(sums_size)


def pack(parts: Sequence[tuple[NDArray[Any], Ints]]) -> tuple[Bytes, Ints, Ints]:
    """Records back to back, with their offsets and their payloads' lengths.

    Each part is a contiguous array of one piece for each record, with the bytes of each piece.
    """
    *starts, lengths = part_bounds([sizes for _, sizes in parts])
    sums = sums_size(lengths)
    offsets = starts_of(sums + lengths)
    data = np.zeros(offsets[-1] + sums[-1] + lengths[-1], np.uint8)
    payloads = data.ctypes.data + offsets + sums
    for (values, sizes), start in zip(parts, starts, strict=True):
        copy_pieces(payloads + start, values.ctypes.data + starts_of(sizes), sizes)
    _seal(data, offsets, lengths)
    return data, offsets, lengths


@dataclass(frozen=True, eq=False)
class InFiles:
    """`Payloads` in any number of files, of which one is open at a time."""

    places: Ints
    """The rows FILE, OFFSET and LENGTH."""
    names: Ints
    """For each file, the address of its path as a C string. The owner may change it, if it renames a file."""
    recover: Callable[[int, bool], Ints]
    """Takes a file that failed, and whether that was a second try. It raises, or gives the latest names."""

    def __getitem__(self, rows: slice) -> "InFiles":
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
        if reaches_disk():  # Announce every read first, so that the disk has many requests at once.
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


@kernel
def _seal(data: Any, offsets: Any, lengths: Any) -> None:
    """Fill in the checksums of the records at these offsets."""
    for row in range(len(offsets)):
        start = offsets[row] + _sums_size(lengths[row])
        _sum_bands(data, start, start + lengths[row], offsets[row])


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
