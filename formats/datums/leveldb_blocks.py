"""How LevelDB stores bytes: the records of its logs, and the blocks of its tables.

A log, like the manifest, is a series of records. Each is cut into fragments, so that none crosses the end of
a 32 KiB page. A fragment is a checksum, two bytes of size, one for its kind, and its part of the record.

A table's block ends with a byte for its compression, and a checksum. In a log, "block" here means the run of
fragments that one value touches.

Snappy is decoded in a kernel, since a shuffle decompresses a small block for every record.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.access import FileAccess, read_extents
from headrace.formats.datums.database import REMEDY
from headrace.formats.errors import FormatError
from headrace.formats.native import helper, kernel
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.crc32c import checksum, load
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records
from headrace.formats.wire import copy, varint

_PAGE, _HEADER = 32 << 10, 7

_BAD, _WHOLE, _FIRST, _MIDDLE, _LAST = range(5)
_BROKEN = "a record is cut short or damaged"


class _Fragment(NamedTuple):
    offset: int
    kind: int
    data: bytes


class Record:
    """A log's record, read once from front to back, one fragment at a time. Damage raises a FormatError."""

    def __init__(self, fragments: Iterator[_Fragment]) -> None:
        self._fragments = fragments
        self.offset, self._kind, self._data = next(fragments)
        self._at, self._broken = 0, self._kind not in (_WHOLE, _FIRST)

    def _advance(self) -> None:
        self.offset, self._kind, self._data = next(self._fragments, (self.offset, _BAD, b""))
        self._at, self._broken = 0, self._kind == _BAD

    def has_more(self) -> bool:
        """Whether any byte is left."""
        while not self._broken:
            if self._at < len(self._data) or self._kind in (_WHOLE, _LAST):
                return self._at < len(self._data)
            self._advance()
        raise FormatError(_BROKEN)

    def _step(self, size: int) -> int:
        """Advance by `size` bytes or to the fragment's end, whichever is nearer. Returns the distance."""
        if not self.has_more():
            raise FormatError(_BROKEN)
        size = min(size, len(self._data) - self._at)
        self._at += size
        return size

    def take(self, size: int) -> bytes:
        """The next `size` bytes."""
        pieces = []
        while size:
            size -= (step := self._step(size))
            pieces.append(self._data[self._at - step : self._at])
        return b"".join(pieces)

    def skip(self, size: int) -> tuple[int, int, int]:
        """Skip a value. Returns the offset and size of its fragments, and its start in the first."""
        self.has_more()
        offset, start = self.offset, self._at
        while size:
            size -= self._step(size)
        return offset, self.offset + _HEADER + len(self._data) - offset, start

    def number(self) -> int:
        """The next varint."""
        value = 0
        for shift in range(0, 70, 7):
            self._step(1)
            byte = self._data[self._at - 1]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise FormatError(_BROKEN)

    def string(self) -> bytes:
        """The next length-prefixed bytes."""
        return self.take(self.number())


def records_of(contents: Contents) -> Iterator[Record]:
    """Each record, valid until the next is taken. Fragments that damage has orphaned count as one record."""
    count, ended = 0, True

    def record_of(fragment: _Fragment) -> int:
        nonlocal count, ended
        count += ended or fragment.kind in (_WHOLE, _FIRST)
        ended = fragment.kind in (_WHOLE, _LAST)
        return count

    return (Record(fragments) for _, fragments in groupby(_fragments(contents), record_of))


def _fragments(contents: Contents) -> Iterator[_Fragment]:
    zeros: int | None = None  # Where zeros began. They are padding at the file's end, and damage elsewhere.
    for base in range(0, contents.size(), _PAGE):
        page = contents.read(base, _PAGE)
        array, used = np.frombuffer(page, np.uint8), len(page.rstrip(b"\0"))
        if used and zeros is not None:
            yield _Fragment(zeros, _BAD, b"")
            zeros = None
        at, faults = 0, 0
        while at < min(used, _PAGE - _HEADER + 1) and faults < 2:  # After two, no size can be trusted.
            end = at + _HEADER + int.from_bytes(page[at + 4 : at + 6], "little")
            expected = int.from_bytes(page[at : at + 4], "little")
            intact = end <= len(page) and checksum(array, at + _HEADER - 1, end) == expected
            kind = page[at + _HEADER - 1] if intact and page[at + _HEADER - 1] <= _LAST else _BAD
            yield _Fragment(base + at, kind, page[at + _HEADER : end])
            at, faults = end, faults + 1 if kind == _BAD else 0
        if at <= _PAGE - _HEADER and zeros is None:
            zeros = base + at


FILE, OFFSET, SIZE, START, LENGTH = range(5)
"""The columns of an index entry: where the block is in its file, and the value in the unpacked block."""
TRAILER = 5

BAD_CHECKSUM, MALFORMED, NOT_SNAPPY, TOO_LONG, BAD_TABLE, BAD_LOG = range(-1, -7, -1)
REASONS = {
    BAD_CHECKSUM: f"the block is damaged: its checksum does not match. {REMEDY}",
    MALFORMED: f"the block is not laid out as LevelDB's are. {REMEDY}",
    NOT_SNAPPY: "the block is compressed, but not with Snappy. Write the database with Snappy, or with none.",
    TOO_LONG: f"the record or its block is over the limit of {MAX_RECORD_BYTES >> 30} GiB.",
    BAD_TABLE: f"the table is cut short, or its end is damaged, so none of it can be read. {REMEDY}",
    BAD_LOG: f"the log is cut short or damaged, and the rest of this write batch is lost. {REMEDY}",
}

_GROUP_BYTES = 1 << 20
_PLAIN, _SNAPPY = 0, 1


def groups_of_blocks(sizes: Ids) -> Iterator[slice]:
    """Slices of consecutive blocks, each of which is small enough to hold in memory at once."""
    cuts = np.flatnonzero(np.diff(sizes.cumsum() // _GROUP_BYTES, prepend=-1))
    return (slice(*span) for span in pairwise([*cuts.tolist(), len(sizes)]))


def unpack(blocks: Extents, access: FileAccess, logs: int = 0) -> tuple[Records, Ids]:
    """Each block's contents, and its error code or 0. The files numbered below `logs` are logs."""
    stored, log_offsets = read_extents(blocks, access), np.where(blocks.files < logs, blocks.offsets, -1)
    data, bounds, faults = _unpack(stored.data, stored.starts, stored.ends, log_offsets)
    return Records(data, bounds[:-1], bounds[1:]), faults


def read_values(paths: PackedStrings, logs: int, entries: Ids, access: FileAccess) -> Records:
    """The values of `entries`. A block that holds several of them is read and unpacked once."""
    values = Records.empty(entries[:, LENGTH], evenly=True)
    order = np.lexsort((entries[:, SIZE], entries[:, OFFSET], entries[:, FILE]))
    entries, targets = entries[order], values.starts[order]
    firsts = np.flatnonzero(np.diff(entries[:, :START], axis=0, prepend=-1).any(axis=1))
    blocks, rows = Extents(paths, *entries[firsts, :START].T), np.append(firsts, len(entries))
    for group in groups_of_blocks(blocks.lengths):
        found, faults = unpack(blocks[group], access, logs)
        spans = rows[group.start : group.stop + 1]
        if faults.any() or not _gather(
            found.data, found.starts, found.ends, spans, entries, targets, values.data
        ):
            raise FormatError(REASONS[int(faults.min()) or MALFORMED])
    return values


@kernel
def _gather(data: Any, starts: Any, ends: Any, spans: Any, entries: Any, targets: Any, out: Any) -> bool:
    """Copy each entry's value from its unpacked block to `out`. False if one runs past its block."""
    for block in range(len(spans) - 1):
        for row in range(spans[block], spans[block + 1]):
            start, length = starts[block] + entries[row, START], entries[row, LENGTH]
            if start + length > ends[block]:
                return False
            copy(data, start, out, targets[row], length)
    return True


@kernel
def _unpack(data: Any, starts: Any, ends: Any, log_offsets: Any) -> Any:
    """`log_offsets` has the file offset of each block that is in a log, and -1 for a block of a table."""
    faults, bounds = np.zeros(len(log_offsets), np.int64), np.zeros(len(log_offsets) + 1, np.int64)
    for row in range(len(log_offsets)):
        start, end = starts[row], ends[row]
        size = end - start if log_offsets[row] >= 0 else _size_in_table(data, start, end - TRAILER)
        faults[row], bounds[row + 1] = min(size, 0), bounds[row] + max(size, 0)
    out = np.empty(bounds[-1], np.uint8)
    for row in range(len(log_offsets)):
        start, end, target = starts[row], ends[row], out[bounds[row] : bounds[row + 1]]
        if faults[row]:
            continue
        if log_offsets[row] >= 0:
            faults[row] = 0 if _join_fragments(data, start, end, log_offsets[row], target) else BAD_CHECKSUM
        elif data[end - TRAILER] == _PLAIN:
            copy(data, start, target, 0, len(target))
        elif not _snappy_inflate(data, start, end - TRAILER, target):
            faults[row] = MALFORMED
    return out, bounds, faults


@helper
def _size_in_table(data: Any, start: int, end: int) -> Any:
    """The unpacked size of a table's block, or an error code. Its trailer starts at `end`."""
    if checksum(data, start, end + 1) != load(data, end + 1, 4):
        return BAD_CHECKSUM
    if data[end] > _SNAPPY:
        return NOT_SNAPPY
    size = _snappy_size(data, start, end) if data[end] == _SNAPPY else end - start
    return MALFORMED if size < 0 else TOO_LONG if size > MAX_RECORD_BYTES else size


@helper
def _join_fragments(data: Any, start: int, end: int, offset: int, out: Any) -> bool:
    """Copy the data of a log's fragments to `out`. False if one is damaged."""
    at, filled = start, 0
    while at + _HEADER <= end:
        size = load(data, at + 4, 2)
        stop = at + _HEADER + size
        if stop > end or checksum(data, at + _HEADER - 1, stop) != load(data, at, 4):
            return False
        copy(data, at + _HEADER, out, filled, size)
        left = -(offset + stop - start) % _PAGE
        at, filled = stop + (left if left < _HEADER else 0), filled + size
    return at >= end


_MAX_SNAPPY_RATIO = 22  # Three compressed bytes give at most 64.


@helper
def _snappy_size(data: Any, start: int, end: int) -> int:
    """The size that the Snappy data in `data[start:end]` declares, or -1 if that is impossible."""
    size, at = varint(data, start, end)
    return size if at <= end and 0 <= size <= _MAX_SNAPPY_RATIO * (end - at) else -1


@helper
def _snappy_inflate(data: Any, start: int, end: int, out: Any) -> bool:
    """Decompress `data[start:end]` into `out`. False unless it is valid and fills `out` exactly."""
    at, filled = varint(data, start, end)[1], 0
    while at < end:
        tag = load(data, at, 1)
        kind, size = tag & 3, (tag >> 2) + 1
        extra = max(size - 60, 0) if kind == 0 else 1 << kind - 1
        if at + 1 + extra > end:
            return False
        number, at = load(data, at + 1, extra), at + 1 + extra
        if kind == 0:  # A literal.
            size = number + 1 if extra else size
            if size > end - at or size > len(out) - filled:
                return False
            copy(data, at, out, filled, size)
            at += size
        else:  # A copy of the output from `number` bytes back.
            if kind == 1:
                size, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
            if not 0 < number <= filled or size > len(out) - filled:
                return False
            copy(out, filled - number, out, filled, size)
        filled += size
    return filled == len(out)
