"""Which files of a LevelDB's folder are part of it. CURRENT names the manifest, which lists the changes."""

import logging
import os
import re
from typing import NamedTuple

from headrace.formats.access import FileAccess
from headrace.formats.datums.database import REMEDY
from headrace.formats.datums.leveldb_log import records_of
from headrace.formats.errors import FormatError
from headrace.formats.storage.contents import Contents

_COMPARATOR, _LOG, _NEXT_FILE, _SEQUENCE, _COMPACTED, _DELETED, _ADDED, _OLD_LOG = 1, 2, 3, 4, 5, 6, 7, 9
_BYTEWISE = b"leveldb.BytewiseComparator"
_log = logging.getLogger("headrace")


class Table(NamedTuple):
    """A file of sorted writes, as the manifest lists it."""

    first_key: bytes
    path: str
    size: int


class Manifest(NamedTuple):
    """Its own path, and the database's live files."""

    path: str
    logs: list[str]
    tables: list[Table]
    """In the order of their first keys."""


def read_manifest(folder: str, access: FileAccess) -> Manifest:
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
    if not logs:  # It may have been empty, unless there is nothing else.
        problem = f"{folder}: {numbers[_LOG]:06}.log is missing. It holds a LevelDB's newest records."
        if not tables:
            raise FormatError(f"{problem} {REMEDY}")
        _log.warning("%s Only the others will be read.", problem)
    return Manifest(path, logs, sorted(tables))


def _replay(manifest: Contents) -> tuple[dict[int, int], dict[tuple[int, int], tuple[int, bytes]], bytes]:
    """The last value of each number; each table's size and first key, by level and number; the comparator."""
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
