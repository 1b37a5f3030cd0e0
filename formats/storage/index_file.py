"""Indexes in the user's cache folder. One that is missing, stale or damaged is simply not found.

A file is a line of JSON (`version`, `stamp`, `shape`, `damage`), the table as little-endian 64-bit integers,
and the CRC-32 of both.
"""

import json
import logging
import os
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from headrace.formats.paths import digest
from headrace.formats.source import Ids

VERSION = 1

_STAMPED_BYTES = 16 << 10
_log = logging.getLogger("headrace")


class Table(NamedTuple):
    entries: Ids
    """A row for each record. What the columns mean is up to the format."""
    damage: dict[int, str]
    """What is wrong with each row that stands for a damaged part of the file."""


def stamp_of(paths: Iterable[str]) -> str:
    """Changes whenever one of the files does. Dates can miss a quick rewrite, which first bytes do not."""
    marks = []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            status, head = os.fstat(file.fileno()), file.read(_STAMPED_BYTES)
        marks.append(
            b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(head))
        )
    return digest(*marks)


def place_of(kind: str, path: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "headrace", "indexes", f"{digest(os.fsencode(os.path.realpath(path)))}.{kind}")


def load(place: str, stamp: str) -> Table | None:
    with suppress(OSError, ValueError, LookupError, TypeError), open(place, "rb") as file:
        header = json.loads(line := file.readline())
        if (header["version"], header["stamp"]) == (VERSION, stamp):
            rest = memoryview(file.read())
            if zlib.crc32(rest[:-4], zlib.crc32(line)) == int.from_bytes(rest[-4:], "little"):
                return Table(np.frombuffer(rest[:-4], "<i8").reshape(header["shape"]), dict(header["damage"]))
    return None


def save(place: str, stamp: str, table: Table) -> None:
    """Ranks may do this together: each publishes the same bytes, by a rename."""
    header = {
        "version": VERSION,
        "stamp": stamp,
        "shape": table.entries.shape,
        "damage": [*table.damage.items()],
    }
    line, entries = (
        f"{json.dumps(header)}\n".encode(),
        np.ascontiguousarray(table.entries, "<i8").ravel().data,
    )
    draft = f"{place}.{uuid.uuid4().hex}"
    try:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        with open(draft, "xb") as file:
            file.writelines([line, entries, zlib.crc32(entries, zlib.crc32(line)).to_bytes(4, "little")])
        os.replace(draft, place)
    except OSError as error:
        _log.info("An index cannot be saved, so it will be built again next time: %s", error)
    finally:
        with suppress(OSError):
            os.unlink(draft)
