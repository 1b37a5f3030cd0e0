"""LevelDB's tables: blocks of sorted writes, a block that lists those, and a footer that points to it."""

from typing import Any

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.datums.leveldb_blocks import BAD_TABLE, MALFORMED, TRAILER, unpack, windows_of
from headrace.formats.datums.leveldb_manifest import Table
from headrace.formats.datums.leveldb_writes import LOST, Writes, joined
from headrace.formats.native import helper, kernel
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Ids
from headrace.formats.storage.crc32c import load
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records
from headrace.formats.tfrecord.wire_fields import varint

_FOOTER = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_TAG = 8  # The bytes that follow the user's key.
_MOST_SHARING = 256  # Keys are stored whole every 16 or so, and so cannot far outweigh their block.
_BLOCK, _SHARED, _KEY, _VALUE, _LENGTH = range(5)


def writes_of_table(file: int, table: Table, access: FileAccess) -> Writes:
    """In key order, with a row for each damaged block. Their entries have the number `file`."""
    if (blocks := _list_blocks(table, access)) is None:
        entry = [file, 0, 0, 0, BAD_TABLE]
        return Writes(np.array([table.first_key], object), np.array([LOST]), np.array([entry]))
    parts, last_key = [], table.first_key
    for window in windows_of(blocks.lengths):
        found, faults = unpack(part := blocks[window], access)
        rows = _walk(found.data, found.starts, found.ends, faults)
        keys, tags = _keys(found, rows, last_key)
        block, length = rows[:, _BLOCK], rows[:, _LENGTH]
        place = [np.full(len(rows), file), part.offsets[block], part.lengths[block]]
        entries = np.column_stack([*place, rows[:, _VALUE] - found.starts[block], length])
        parts.append(Writes(np.array(keys, object), np.where(length < 0, LOST, tags), entries))
        last_key = keys[-1]
    return joined(parts)


def _list_blocks(table: Table, access: FileAccess) -> Extents | None:
    if not _FOOTER <= table.size <= access.size(table.path):
        return None
    footer = access.contents(table.path).read(table.size - _FOOTER, _FOOTER)
    paths = PackedStrings([table.path])

    def blocks_at(places: Ids) -> Extents | None:
        """If they lie in the file, one after another, so that no byte is read twice."""
        offsets, sizes = places[:, 0], places[:, 1] + TRAILER
        if places.min() < 0 or places.max() > table.size or sizes.max() > MAX_RECORD_BYTES:
            return None
        in_order = (offsets + sizes <= np.append(offsets[1:], table.size)).all()
        return Extents(paths, np.zeros(len(places), np.int64), offsets, sizes) if in_order else None

    numbers = _numbers(np.frombuffer(bytearray(footer), np.uint8), np.array([0]), np.array([_FOOTER]), 4)
    if not footer.endswith(_MAGIC) or (listing := blocks_at(numbers[:, 2:])) is None:
        return None
    found, faults = unpack(listing, access)
    rows = _walk(found.data, found.starts, found.ends, faults)
    return blocks_at(_numbers(found.data, rows[:, _VALUE].copy(), rows[:, _VALUE] + rows[:, _LENGTH], 2))


def _keys(blocks: Records, rows: Ids, last_key: bytes) -> tuple[list[bytes], Ids]:
    """Each row's key and tag. A row that stands for damage repeats those before it."""
    data, key, keys = blocks.data.data, last_key + bytes(_TAG), []
    for shared, start, end in zip(*rows[:, _SHARED:_LENGTH].T.tolist(), strict=True):
        key = key[:shared] + data[start:end] if shared >= 0 else key
        keys.append(key)
    return [key[:-_TAG] for key in keys], np.frombuffer(b"".join([key[-_TAG:] for key in keys]), "<i8")


@kernel
def _numbers(data: Any, starts: Any, ends: Any, count: int) -> Any:
    """The first `count` varints of each span, with -1 for those that are not there."""
    numbers = np.empty((len(starts), count), np.int64)
    for row in range(len(starts)):
        at = starts[row]
        for column in range(count):
            number, at = varint(data, at, ends[row])
            numbers[row, column] = number if at <= ends[row] else -1
    return numbers


@kernel
def _walk(data: Any, starts: Any, ends: Any, faults: Any) -> Any:
    """A row for each key of the blocks. A bad block has one, with its fault for the value's length."""
    counts, nowhere = np.empty(len(faults), np.int64), np.empty((0, 5), np.int64)
    for block in range(len(faults)):
        counts[block] = faults[block] or _walk_block(data, starts[block], ends[block], nowhere)
    rows, first = np.empty((np.maximum(counts, 1).sum(), 5), np.int64), 0
    for block, count in enumerate(counts):
        own = rows[first : first + (count if count > 0 else 1)]
        if count > 0:
            _walk_block(data, starts[block], ends[block], own)
        else:
            own[0, _SHARED], own[0, _KEY], own[0, _VALUE], own[0, _LENGTH] = -1, 0, starts[block], count
        own[:, _BLOCK], first = block, first + len(own)
    return rows


@helper
def _walk_block(data: Any, start: int, end: int, rows: Any) -> int:
    """How many keys it has, or MALFORMED. It fills `rows` unless that is empty."""
    if end - start < 4:
        return MALFORMED
    at, count, key, budget = start, 0, 0, _MOST_SHARING * (end - start)
    end -= 4 + 4 * load(data, end - 4, 4)  # The offsets of the whole keys, and their count.
    while at < end:
        shared, at = varint(data, at, end)
        own, at = varint(data, at, end)
        length, at = varint(data, at, end)
        if not (0 <= shared <= key and 0 <= own <= end - at and 0 <= length <= end - at - own):
            return MALFORMED
        key, budget = shared + own, budget - shared - own
        if key < _TAG or budget < 0:
            return MALFORMED
        if len(rows):
            row = rows[count]
            row[_SHARED], row[_KEY], row[_VALUE], row[_LENGTH] = shared, at, at + own, length
        at, count = at + own + length, count + 1
    return count or MALFORMED
