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

from headrace.formats.access import FileAccess
from headrace.formats.folders import cache_folder
from headrace.formats.paths import digest
from headrace.formats.source import Ids

VERSION = 1

_log = logging.getLogger("headrace")


class Table(NamedTuple):
    entries: Ids
    """A row for each record. What the columns mean is up to the format."""
    damage: dict[int, str]
    """What is wrong with each row that stands for a damaged part of the file."""


def stamp_of(paths: Iterable[str], access: FileAccess) -> str:
    """Changes whenever one of the files does."""
    return digest(*map(access.version, paths))


def place_of(kind: str, path: str, access: FileAccess) -> str:
    return cache_folder("indexes", f"{digest(os.fsencode(access.identity(path)))}.{kind}")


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
