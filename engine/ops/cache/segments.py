"""The files of a disk cache. None changes once it has its name, and all their numbers are little-endian.

A segment of format version 2 has:

    the records of `formats/storage/stored.py`, back to back
    the `repr` of a list of layouts
    for each record: key, offset, payload's length and place in that list, as four 64-bit integers
    the length of the `repr`, and the CRC-32 of the `repr` and the entries, as two more
    the number of records and the format version, as two more, and then b"headrace"

In version 1 a record is a pickle, and its entry ends with its CRC-32. The entries are followed only by the
last line above.

A list of dropped records has a key and the `segment_id` of its segment for each, and then their CRC-32.
"""

import ast
import fcntl
import hashlib
import os
import pickle
import struct
import time
import uuid
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError, StoreError
from headrace.formats.storage.stored import sums_size
from headrace.ops.cache.layouts import FILTERED, Layout

VERSION = 2
KEY, OFFSET, LENGTH, LAYOUT, SEGMENT = range(5)
"""An entry of an index. Only a store's index has the last."""
VERSION_1: Layout = ("version 1",)
"""Stands for the layout of a record of that version."""

_MAGIC = b"headrace"
_FOOTER = struct.Struct("<qq8s")
_SUMMARY = struct.Struct("<qq")
_FILTERED_IN_1 = b"-"
_ABANDONED_SECONDS = 60.0


class CacheError(FormatError, StoreError):
    """A cache cannot be read. No sample is at fault, so it ends a run under any `on_error`."""


def damaged(path: Path, remedy: str = "Delete the file, and it will be made again.") -> CacheError:
    return CacheError(f"{path}: this part of the cache is damaged. {remedy}")


class Index(NamedTuple):
    """A segment's entries, one in each column, and the layouts that they number."""

    entries: Ints
    layouts: list[Layout]
    crcs: Ints | None = None
    """In version 1, the offset and the CRC-32 of each record, by offset."""


def index_bytes(index: Index) -> bytes:
    """All that follows the records."""
    text = repr(index.layouts).encode()
    body = text + index.entries[:SEGMENT].T.astype("<i8").tobytes()
    summary = _SUMMARY.pack(len(text), zlib.crc32(body))
    return body + summary + _FOOTER.pack(index.entries.shape[1], VERSION, _MAGIC)


def read_index(path: Path) -> Index:
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)

        def before(size: int) -> bytes:
            nonlocal end
            if not 0 <= size <= end:
                raise damaged(path)
            end = file.seek(end - size)
            if len(data := file.read(size)) != size:
                raise damaged(path)
            return data

        count, version, magic = _FOOTER.unpack(before(_FOOTER.size))
        if magic != _MAGIC:
            raise damaged(path)
        if version not in (1, VERSION):
            raise CacheError(f"{path} has cache format version {version}, but this release reads 1 and 2.")
        text_size, crc = _SUMMARY.unpack(before(_SUMMARY.size)) if version == VERSION else (0, 0)
        table, text = before(32 * count), before(text_size)
    entries = np.frombuffer(table, "<i8").reshape(count, 4).T.astype(np.int64)
    if version == VERSION and zlib.crc32(table, zlib.crc32(text)) != crc:
        raise damaged(path)
    sizes = entries[LENGTH] + (sums_size(entries[LENGTH]) if version == VERSION else 0)
    if (entries[OFFSET:] < 0).any() or (sizes > end - entries[OFFSET]).any():
        raise damaged(path)
    if version == VERSION:
        return Index(entries, ast.literal_eval(text.decode()))
    crcs = entries[[OFFSET, LAYOUT]][:, entries[OFFSET].argsort()]
    entries[LAYOUT] = (entries[LENGTH] == 1) & (entries[LAYOUT] == zlib.crc32(_FILTERED_IN_1))
    return Index(entries, [VERSION_1, FILTERED], crcs)


def read_version_1(path: Path, crcs: Ints, offset: int, length: int) -> Any:
    with path.open("rb") as file:
        file.seek(offset)
        record = file.read(length)
    if zlib.crc32(record) != crcs[1, crcs[0].searchsorted(offset)]:
        raise damaged(path)
    return int(record) if record.isdigit() else pickle.loads(record)  # A recording's length is in digits.


def segment_id(path: Path) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(path.name)).digest()[:8], "little", signed=True)


def dropped_bytes(pairs: Ints) -> bytes:
    data = pairs.astype("<i8").tobytes()
    return data + zlib.crc32(data).to_bytes(16, "little")


def read_dropped(path: Path) -> Ints:
    """A row for each record, with its key and its segment's id."""
    data = path.read_bytes()
    if len(data) % 16 or data[-16:] != zlib.crc32(data[:-16]).to_bytes(16, "little"):
        raise damaged(path, "Delete its folder, and the cache will be made again.")
    return np.frombuffer(data[:-16], "<i8").reshape(-1, 2)


class Draft:
    """A file that is being written. Its writer holds a lock on it, so that others can tell that it lives."""

    def __init__(self, folder: Path, mode: int) -> None:
        self.path = folder / f"{uuid.uuid4().hex}.draft"
        self.size = 0
        self._file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def append(self, data: Any) -> int:
        """Returns the offset of the data, which any reader of the file sees at once."""
        offset, self.size = self.size, self.size + self._file.write(data)
        self._file.flush()
        return offset

    def publish(self, name: str) -> Path:
        os.fsync(self._file.fileno())  # Or a power cut could leave the name on half a file.
        path = self.path.rename(self.path.with_name(name))
        self._file.close()
        return path

    def discard(self) -> None:
        """It does nothing once the file is published."""
        self.path.unlink(missing_ok=True)
        with suppress(OSError):  # The disk is full, and what is buffered is not wanted.
            self._file.close()


def write_whole(folder: Path, mode: int, data: bytes, name: str) -> Path:
    """Write a small file, which gets its name only once it is complete."""
    draft = Draft(folder, mode)
    try:
        draft.append(data)
        return draft.publish(name)
    finally:
        draft.discard()


def remove_if_abandoned(draft: Path) -> None:
    with ExitStack() as stack, suppress(OSError):
        if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
            fcntl.flock(stack.enter_context(draft.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()
