"""The writes that LevelDB's files hold, and which of them are in force."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.datums.leveldb_blocks import BAD_LOG, LENGTH, TOO_LONG
from headrace.formats.datums.leveldb_log import Record, records_of
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES

PUT = 1
"""A write's kind. A deletion's is 0."""
LOST = -1
"""The tag of a row that stands for damage. It has the key of the write before it."""

_Row = tuple[int, ...]


class Writes(NamedTuple):
    """Puts and deletions: for each, its key, its tag, and the entry that locates its value."""

    keys: NDArray[np.object_]
    tags: Ids
    """A write's sequence number times 256, plus its kind."""
    entries: Ids

    def at(self, rows: slice | Ids) -> "Writes":
        """Those in these rows."""
        return Writes(self.keys[rows], self.tags[rows], self.entries[rows])

    def split(self, key: bytes | None) -> tuple["Writes", "Writes"]:
        """Of sorted writes, those before `key` and the rest. None comes after every key."""
        count = len(self.keys) if key is None else int(self.keys.searchsorted(np.array(key, object)))
        return self.at(slice(count)), self.at(slice(count, None))


def joined(parts: list[Writes]) -> Writes:
    """In key order."""
    writes = Writes(*map(np.concatenate, zip(*parts, strict=True)))
    return writes.at(writes.keys.argsort(kind="stable"))


def in_force(writes: Writes) -> Ids:
    """Of sorted writes, the entry of each key whose newest write is a put. And those of all damage."""
    starts_key = np.ones(len(writes.keys), bool)
    starts_key[1:] = writes.keys[1:] != writes.keys[:-1]
    _, tags, entries = writes.at(np.lexsort((~writes.tags, starts_key.cumsum())))
    return entries.compress((starts_key & (tags & 0xFF == PUT)) | (tags == LOST), axis=0)


def writes_of_log(file: int, log: Contents) -> Writes:
    """In key order, with a row for each damaged batch. Their entries have the number `file`."""
    keys, rows = [], []
    for batch in records_of(log):
        with suppress(FormatError):
            for key, row in _read_batch(file, batch):
                keys.append(key)
                rows.append(row)
            continue
        keys.append(keys[-1] if keys else b"")
        rows.append((LOST, file, batch.offset, 0, 0, BAD_LOG))
    table = np.array(rows, np.int64).reshape(-1, LENGTH + 2)
    return joined([Writes(np.array(keys, object), table[:, 0], table[:, 1:])])


def _read_batch(file: int, batch: Record) -> Iterator[tuple[bytes, _Row]]:
    first, count = int.from_bytes(batch.take(8), "little"), int.from_bytes(batch.take(4), "little")
    for sequence in range(first, first + count):
        if (kind := batch.number()) > PUT or sequence >> 55:
            raise FormatError("not a write")
        key, length = batch.string(), batch.number() if kind == PUT else 0
        place = batch.skip(length)
        yield key, (sequence << 8 | kind, file, *place, length if length <= MAX_RECORD_BYTES else TOO_LONG)
    if batch.has_more():
        raise FormatError("more writes than it counts")
