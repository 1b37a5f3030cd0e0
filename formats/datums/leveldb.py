"""Reading a LevelDB without the library, which locks and rewrites any database that it opens.

CURRENT names the manifest, which lists the live logs and tables. Both kinds of file hold writes, and the
newest write of each key counts. A table is blocks of sorted writes, an index block that lists those, and a
footer that points to the index block.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess
from headrace.formats.datums.database import REMEDY, with_damage
from headrace.formats.datums.leveldb_blocks import (
    BAD_LOG,
    BAD_TABLE,
    FILE,
    LENGTH,
    MALFORMED,
    OFFSET,
    REASONS,
    SIZE,
    TOO_LONG,
    TRAILER,
    Record,
    groups_of_blocks,
    read_values,
    records_of,
    unpack,
)
from headrace.formats.errors import FormatError
from headrace.formats.indexed import Damage
from headrace.formats.native import helper, kernel
from headrace.formats.paths import PackedStrings, digest
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.crc32c import load
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records
from headrace.formats.wire import varint

_log = logging.getLogger("headrace")

_COMPARATOR, _LOG, _NEXT_FILE, _SEQUENCE, _COMPACTED, _DELETED, _ADDED, _OLD_LOG = 1, 2, 3, 4, 5, 6, 7, 9
_BYTEWISE = b"leveldb.BytewiseComparator"


class Table(NamedTuple):
    """A file of sorted writes, as the manifest lists it."""

    first_key: bytes
    path: str
    size: int


class Manifest(NamedTuple):
    """The manifest's path, and the live files that it lists."""

    path: str
    logs: list[str]
    tables: list[Table]
    """In the order of their first keys."""


def _read_manifest(folder: str, access: FileAccess) -> Manifest:
    """Find the live files. A database that is incomplete, or of another kind, is refused."""
    current = os.path.join(folder, "CURRENT")
    name = access.contents(current).read(0, 100).strip()
    if not re.fullmatch(rb"MANIFEST-\d+", name):
        raise FormatError(f"{current} should name a LevelDB's manifest, but does not. {REMEDY}")
    if not os.path.isfile(path := os.path.join(folder, name.decode())):
        raise FormatError(f"{path} is missing from its LevelDB. {REMEDY}")
    try:
        numbers, live, comparator = _replay(access.contents(path))
    except FormatError as error:
        raise FormatError(f"{path}: {error}. {REMEDY}") from error
    if comparator != _BYTEWISE:
        raise FormatError(
            f"{folder} orders its keys by {comparator[:100].decode(errors='replace')!r}, unlike Caffe's. "
            "Copy its records to a LevelDB with the default comparator."
        )
    matches = (re.fullmatch(r"([0-9]+)\.(log|ldb|sst)", name) for name in sorted(os.listdir(folder)))
    files = {(int(match[1]), match[2]): os.path.join(folder, match[0]) for match in matches if match}
    tables = []
    for (_, number), (size, first_key) in live.items():
        if not (table := files.get((number, "ldb")) or files.get((number, "sst"))):
            raise FormatError(f"{folder}: the table {number:06}.ldb (or .sst) is missing. {REMEDY}")
        tables.append(Table(first_key, table, size))
    logs = [
        log
        for (number, kind), log in files.items()
        if kind == "log" and (number >= numbers[_LOG] or number == numbers.get(_OLD_LOG))
    ]
    if not logs:  # A missing log may have been empty, so it is an error only if there are no tables either.
        problem = f"{folder}: {numbers[_LOG]:06}.log is missing. It holds a LevelDB's newest records."
        if not tables:
            raise FormatError(f"{problem} {REMEDY}")
        _log.warning("%s Only the others will be read.", problem)
    return Manifest(path, logs, sorted(tables))


def _replay(manifest: Contents) -> tuple[dict[int, int], dict[tuple[int, int], tuple[int, bytes]], bytes]:
    """Apply the manifest's edits.

    Returns the last value of each numeric field, each table's size and first key by its level and number, and
    the comparator's name.
    """
    numbers, tables, comparator = {}, {}, _BYTEWISE
    for record in records_of(manifest):
        while record.has_more():
            tag = record.number()
            if tag == _COMPARATOR:
                comparator = record.string()
            elif tag in (_LOG, _NEXT_FILE, _SEQUENCE, _OLD_LOG):
                numbers[tag] = record.number()
            elif tag == _COMPACTED:
                record.number(), record.string()
            elif tag == _ADDED:
                level, number, size = record.number(), record.number(), record.number()
                tables[level, number], _ = (size, record.string()[:-8]), record.string()
            elif tag == _DELETED:
                tables.pop((record.number(), record.number()), None)
            else:
                raise FormatError(f"it has a field, {tag}, that LevelDB lacks, as RocksDB's do")
    if not numbers.keys() >= {_LOG, _NEXT_FILE, _SEQUENCE}:
        raise FormatError("it is cut short")
    return numbers, tables, comparator


_PUT = 1
"""A write's kind. A deletion's is 0."""
_LOST = -1
"""The tag of a row that marks damage. The row has the previous write's key, so it sorts after that write."""

_Row = tuple[int, ...]


class Writes(NamedTuple):
    """Puts and deletions: for each, its key, its tag, and the entry that locates its value."""

    keys: NDArray[np.object_]
    tags: Ids
    """A write's sequence number times 256, plus its kind."""
    entries: Ids

    def at(self, rows: slice | Ids) -> "Writes":
        """The writes in these rows."""
        return Writes(self.keys[rows], self.tags[rows], self.entries[rows])

    def split(self, key: bytes | None) -> tuple["Writes", "Writes"]:
        """Split sorted writes into those before `key` and the rest. None sorts after every key."""
        count = len(self.keys) if key is None else int(self.keys.searchsorted(np.array(key, object)))
        return self.at(slice(count)), self.at(slice(count, None))


def _merged(parts: list[Writes]) -> Writes:
    """All the writes, in key order."""
    writes = Writes(*map(np.concatenate, zip(*parts, strict=True)))
    return writes.at(writes.keys.argsort(kind="stable"))


def _live_entries(writes: Writes) -> Ids:
    """From sorted writes, the entry of each key whose newest write is a put, and those that mark damage."""
    starts_key = np.ones(len(writes.keys), bool)
    starts_key[1:] = writes.keys[1:] != writes.keys[:-1]
    _, tags, entries = writes.at(np.lexsort((~writes.tags, starts_key.cumsum())))
    return entries.compress((starts_key & (tags & 0xFF == _PUT)) | (tags == _LOST), axis=0)


def _writes_of_log(file: int, log: Contents) -> Writes:
    """The writes of log number `file`, in key order, with a `_LOST` row for each damaged write batch."""
    keys, rows = [], []
    for batch in records_of(log):
        with suppress(FormatError):
            for key, row in _read_batch(file, batch):
                keys.append(key)
                rows.append(row)
            continue
        keys.append(keys[-1] if keys else b"")
        rows.append((_LOST, file, batch.offset, 0, 0, BAD_LOG))
    table = np.array(rows, np.int64).reshape(-1, LENGTH + 2)
    return _merged([Writes(np.array(keys, object), table[:, 0], table[:, 1:])])


def _read_batch(file: int, batch: Record) -> Iterator[tuple[bytes, _Row]]:
    first, count = int.from_bytes(batch.take(8), "little"), int.from_bytes(batch.take(4), "little")
    for sequence in range(first, first + count):
        if (kind := batch.number()) > _PUT or sequence >> 55:
            raise FormatError("not a write")
        key, length = batch.string(), batch.number() if kind == _PUT else 0
        place = batch.skip(length)
        yield key, (sequence << 8 | kind, file, *place, length if length <= MAX_RECORD_BYTES else TOO_LONG)
    if batch.has_more():
        raise FormatError("more writes than it counts")


_FOOTER = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_TAG_BYTES = 8  # In a table, the tag follows the user's key.
_MAX_KEY_EXPANSION = (
    256  # A limit on the keys' bytes per byte of block. About every 16th key is stored whole.
)
_BLOCK, _SHARED, _KEY, _VALUE, _LENGTH = range(5)


def _writes_of_table(file: int, table: Table, access: FileAccess) -> Writes:
    """The writes of table number `file`, in key order, with a `_LOST` row for each damaged block."""
    if (blocks := _list_blocks(table, access)) is None:
        entry = [file, 0, 0, 0, BAD_TABLE]
        return Writes(np.array([table.first_key], object), np.array([_LOST]), np.array([entry]))
    parts, last_key = [], table.first_key
    for group in groups_of_blocks(blocks.lengths):
        found, faults = unpack(part := blocks[group], access)
        rows = _walk(found.data, found.starts, found.ends, faults)
        keys, tags = _keys(found, rows, last_key)
        block, length = rows[:, _BLOCK], rows[:, _LENGTH]
        place = [np.full(len(rows), file), part.offsets[block], part.lengths[block]]
        entries = np.column_stack([*place, rows[:, _VALUE] - found.starts[block], length])
        parts.append(Writes(np.array(keys, object), np.where(length < 0, _LOST, tags), entries))
        last_key = keys[-1]
    return _merged(parts)


def _list_blocks(table: Table, access: FileAccess) -> Extents | None:
    """The table's data blocks, or None if its footer or index block is damaged."""
    if not _FOOTER <= table.size <= access.size(table.path):
        return None
    footer = access.contents(table.path).read(table.size - _FOOTER, _FOOTER)
    paths = PackedStrings([table.path])

    def blocks_at(places: Ids) -> Extents | None:
        """The blocks at these offsets and sizes. None if they overlap or run past the file."""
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
    """Each row's key and tag. A row that marks damage repeats those of the row before."""
    data, key, keys = blocks.data.data, last_key + bytes(_TAG_BYTES), []
    for shared, start, end in zip(*rows[:, _SHARED:_LENGTH].T.tolist(), strict=True):
        key = key[:shared] + data[start:end] if shared >= 0 else key
        keys.append(key)
    return [key[:-_TAG_BYTES] for key in keys], np.frombuffer(
        b"".join([key[-_TAG_BYTES:] for key in keys]), "<i8"
    )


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
    """A row for each key in the blocks. A damaged block gets one row, with an error code as its length."""
    counts, count_only = np.empty(len(faults), np.int64), np.empty((0, 5), np.int64)
    for block in range(len(faults)):
        counts[block] = faults[block] or _walk_block(data, starts[block], ends[block], count_only)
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
    """The block's number of keys, or MALFORMED. It also fills `rows`, unless that is empty."""
    if end - start < 4:
        return MALFORMED
    at, count, key, budget = start, 0, 0, _MAX_KEY_EXPANSION * (end - start)
    end -= 4 + 4 * load(data, end - 4, 4)  # Skip the restart offsets and their count.
    while at < end:
        shared, at = varint(data, at, end)
        own, at = varint(data, at, end)
        length, at = varint(data, at, end)
        if not (0 <= shared <= key and 0 <= own <= end - at and 0 <= length <= end - at - own):
            return MALFORMED
        key, budget = shared + own, budget - shared - own
        if key < _TAG_BYTES or budget < 0:
            return MALFORMED
        if len(rows):
            row = rows[count]
            row[_SHARED], row[_KEY], row[_VALUE], row[_LENGTH] = shared, at, at + own, length
        at, count = at + own + length, count + 1
    return count or MALFORMED


_FINGERPRINT_BYTES = 64 << 10


@dataclass(frozen=True, eq=False)
class Values(Sequence[Extent]):
    """Located values. An item is the extent of the value's block, but `lengths` are those of the values."""

    paths: PackedStrings
    entries: Ids

    @property
    def lengths(self) -> Ids:
        return self.entries[:, LENGTH]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, rows: Any) -> Any:
        if (found := self.entries[rows]).ndim > 1:
            return Values(self.paths, found)
        return Extent(self.paths[found[FILE]], int(found[OFFSET]), int(found[SIZE]))


class LevelDbFolder:
    """A LevelDB. Index entries number its files from 0: first the logs, and then the tables."""

    backend = "leveldb"

    def __init__(self, folder: str, access: FileAccess) -> None:
        self._access = access
        manifest, self._logs, self._tables = _read_manifest(folder, access)
        self._paths = PackedStrings([*self._logs, *(table.path for table in self._tables)])
        self.files = [os.path.join(folder, "CURRENT"), manifest, *self._paths]

    def sizes(self) -> dict[str, int]:
        """Omits the manifest and empty logs, which the library replaces whenever it opens the folder."""
        return {path: size for path in self._paths if (size := self._access.size(path))}

    def fingerprint(self) -> str:
        sizes = self.sizes()
        heads = [self._access.contents(path).read(0, _FINGERPRINT_BYTES) for path in list(sizes)[:1]]
        return digest(" ".join(map(str, sizes.values())).encode(), *heads)

    def scan(self) -> Iterator[Ids | Damage]:
        """Yield each key as soon as no unread table can hold it, so that reading starts during the scan."""
        waiting = [_writes_of_log(file, self._access.contents(path)) for file, path in enumerate(self._logs)]
        for file, table in enumerate([*self._tables, None], len(self._logs)):
            halves = [writes.split(table.first_key if table else None) for writes in waiting]
            if halves:
                yield from with_damage(_live_entries(_merged([settled for settled, _ in halves])), REASONS)
            waiting = [rest for _, rest in halves if len(rest.keys)]
            if table:
                waiting.append(_writes_of_table(file, table, self._access))

    def locate(self, entries: Ids) -> Values:
        return Values(self._paths, entries)

    def read(self, extents: Values) -> Records:
        return read_values(self._paths, len(self._logs), extents.entries, self._access)

    def key(self, record: int, entry: Ids) -> str:
        return f"{self._paths[entry[FILE]]}: record {record} in the block at byte {entry[OFFSET]}"
