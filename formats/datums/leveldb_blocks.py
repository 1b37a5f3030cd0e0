"""The checksummed blocks that hold LevelDB's values.

A table's block ends with a byte for its compression, and a checksum. What we call a block of a log is the run
of fragments that one value touches.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.datums.byte_steps import copy
from headrace.formats.datums.database import REMEDY
from headrace.formats.datums.leveldb_log import HEADER, PAGE
from headrace.formats.datums.snappy import inflate, inflated_size
from headrace.formats.errors import FormatError
from headrace.formats.native import helper, kernel
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Ids
from headrace.formats.storage.crc32c import checksum, load
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records, read_extents

FILE, OFFSET, SIZE, START, LENGTH = range(5)
"""An entry's columns: where a block is stored, and where the value is once that has been unpacked."""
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

_WINDOW_BYTES = 1 << 20
_PLAIN, _SNAPPY = 0, 1


def windows_of(sizes: Ids) -> Iterator[slice]:
    """Runs of blocks that are small enough to hold at once."""
    cuts = np.flatnonzero(np.diff(sizes.cumsum() // _WINDOW_BYTES, prepend=-1))
    return (slice(*span) for span in pairwise([*cuts.tolist(), len(sizes)]))


def unpack(blocks: Extents, access: FileAccess, logs: int = 0) -> tuple[Records, Ids]:
    """What each block holds, and its fault or 0. The first `logs` of the files are logs."""
    stored, logged = read_extents(blocks, access), np.where(blocks.files < logs, blocks.offsets, -1)
    data, bounds, faults = _unpack(stored.data, stored.starts, stored.ends, logged)
    return Records(data, bounds[:-1], bounds[1:]), faults


def read_values(paths: PackedStrings, logs: int, entries: Ids, access: FileAccess) -> Records:
    """Values that share a block share the work on it."""
    values = Records.empty(entries[:, LENGTH], evenly=True)
    order = np.lexsort((entries[:, SIZE], entries[:, OFFSET], entries[:, FILE]))
    entries, targets = entries[order], values.starts[order]
    firsts = np.flatnonzero(np.diff(entries[:, :START], axis=0, prepend=-1).any(axis=1))
    blocks, rows = Extents(paths, *entries[firsts, :START].T), np.append(firsts, len(entries))
    for window in windows_of(blocks.lengths):
        found, faults = unpack(blocks[window], access, logs)
        spans = rows[window.start : window.stop + 1]
        if faults.any() or not _gather(
            found.data, found.starts, found.ends, spans, entries, targets, values.data
        ):
            raise FormatError(REASONS[int(faults.min()) or MALFORMED])
    return values


@kernel
def _gather(data: Any, starts: Any, ends: Any, spans: Any, entries: Any, targets: Any, out: Any) -> bool:
    for block in range(len(spans) - 1):
        for row in range(spans[block], spans[block + 1]):
            start, length = starts[block] + entries[row, START], entries[row, LENGTH]
            if start + length > ends[block]:
                return False
            copy(data, start, out, targets[row], length)
    return True


@kernel
def _unpack(data: Any, starts: Any, ends: Any, logged: Any) -> Any:
    """`logged` has the offset of each block that is in a log, and -1 for the others."""
    faults, bounds = np.zeros(len(logged), np.int64), np.zeros(len(logged) + 1, np.int64)
    for row in range(len(logged)):
        start, end = starts[row], ends[row]
        size = end - start if logged[row] >= 0 else _size_in_table(data, start, end - TRAILER)
        faults[row], bounds[row + 1] = min(size, 0), bounds[row] + max(size, 0)
    out = np.empty(bounds[-1], np.uint8)
    for row in range(len(logged)):
        start, end, target = starts[row], ends[row], out[bounds[row] : bounds[row + 1]]
        if faults[row]:
            continue
        if logged[row] >= 0:
            faults[row] = 0 if _join_fragments(data, start, end, logged[row], target) else BAD_CHECKSUM
        elif data[end - TRAILER] == _PLAIN:
            copy(data, start, target, 0, len(target))
        elif not inflate(data, start, end - TRAILER, target):
            faults[row] = MALFORMED
    return out, bounds, faults


@helper
def _size_in_table(data: Any, start: int, end: int) -> Any:
    """The size of what a block holds, or its fault. Its trailer is at `end`."""
    if checksum(data, start, end + 1) != load(data, end + 1, 4):
        return BAD_CHECKSUM
    if data[end] > _SNAPPY:
        return NOT_SNAPPY
    size = inflated_size(data, start, end) if data[end] == _SNAPPY else end - start
    return MALFORMED if size < 0 else TOO_LONG if size > MAX_RECORD_BYTES else size


@helper
def _join_fragments(data: Any, start: int, end: int, offset: int, out: Any) -> bool:
    at, filled = start, 0
    while at + HEADER <= end:
        size = load(data, at + 4, 2)
        stop = at + HEADER + size
        if stop > end or checksum(data, at + HEADER - 1, stop) != load(data, at, 4):
            return False
        copy(data, at + HEADER, out, filled, size)
        left = -(offset + stop - start) % PAGE
        at, filled = stop + (left if left < HEADER else 0), filled + size
    return at >= end
