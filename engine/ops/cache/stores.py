"""Where a cache keeps its records: in memory, or in a folder of segments.

A segment is a file that never changes once it has its name. All its numbers are little-endian:

    the records, back to back
    for each record: key, offset, length and CRC-32, as four 64-bit integers
    the number of records and the format version, as two more, and then b"headrace"
"""

import fcntl
import os
import struct
import threading
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.formats.writer import naming

VERSION = 1

_MAGIC = b"headrace"
_FOOTER = struct.Struct("<qq8s")
_KEY, _OFFSET, _LENGTH, _CRC, _SEGMENT = range(5)
_SEGMENT_BYTES = 256 << 20
_SEGMENT_SECONDS = 30.0  # About the most work that a kill can cost.
_STALE_SECONDS = 60.0


class Store(Protocol):
    """Records by 64-bit key. What was put is seen at once by this object, and by others once published."""

    def open(self) -> None:
        """Before any other call. Until then it has touched no file."""

    def has(self, keys: Sequence[int]) -> list[bool]:
        """Does no I/O, and never waits for any."""

    def lengths(self, keys: Sequence[int]) -> Ints:
        """Of records that it has."""

    def get(self, keys: Sequence[int]) -> list[bytes]: ...

    def put(self, records: dict[int, bytes]) -> None: ...

    def sync(self) -> None:
        """Now and then, publish what was put and look for what others have published."""

    def publish(self) -> None: ...

    def discard(self) -> None:
        """Forget what was put but not published."""


class MemoryStore:
    def __init__(self, published: dict[int, bytes]) -> None:
        self._published = published
        self._draft: dict[int, bytes] = {}

    def open(self) -> None:
        pass

    def has(self, keys: Sequence[int]) -> list[bool]:
        return [key in self._draft or key in self._published for key in keys]

    def lengths(self, keys: Sequence[int]) -> Ints:
        return np.fromiter(map(len, self.get(keys)), np.int64, len(keys))

    def get(self, keys: Sequence[int]) -> list[bytes]:
        return [self._draft.get(key) or self._published[key] for key in keys]

    def put(self, records: dict[int, bytes]) -> None:
        self._draft.update(records)

    def sync(self) -> None:
        pass

    def publish(self) -> None:
        self._published.update(self._draft)
        self.discard()

    def discard(self) -> None:
        self._draft = {}


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._segments: list[Path] = []
        self._index = np.empty((5, 0), np.int64)  # Sorted by key, and among equals, by when it was found.
        self._file: BinaryIO | None = None
        self._draft: dict[int, tuple[int, int, int, int]] = {}
        self._synced_at = time.monotonic()
        self._torn = False  # A write to the draft failed, so it is never published.

    def open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.glob("*.draft"):
            _remove_if_abandoned(path)
        self._scan()

    def _scan(self) -> None:
        self._synced_at, indexes = time.monotonic(), [self._index]
        for path in sorted(set(self._folder.glob("*.segment")) - set(self._segments)):
            entries = _read_index(path)
            indexes.append(np.vstack([entries.T, np.full(len(entries), len(self._segments))]))
            self._segments.append(path)
        if len(indexes) > 1:
            index = np.hstack(indexes)
            self._index = np.ascontiguousarray(index[:, index[_KEY].argsort(kind="stable")])

    def has(self, keys: Sequence[int]) -> list[bool]:
        # The draft first: `publish` adds to the index before it empties the draft.
        drafted, known = [key in self._draft for key in keys], self._index[_KEY]
        published = known.searchsorted(keys, "right") > known.searchsorted(keys)
        return list(map(bool, published | drafted))

    def lengths(self, keys: Sequence[int]) -> Ints:
        draft = self._draft  # Before the index, as in `has`.
        lengths = np.array([draft[key][_LENGTH] if key in draft else -1 for key in keys], np.int64)
        index, published = self._index, lengths < 0
        lengths[published] = index[_LENGTH, index[_KEY].searchsorted(np.array(keys, np.int64)[published])]
        return lengths

    def get(self, keys: Sequence[int]) -> list[bytes]:
        records = {}
        with self._lock, naming(self._folder):
            if self._file is not None:
                self._file.flush()
                drafted = (key for key in keys if key in self._draft)
                records = {key: _read_record(self._file, *self._draft[key][1:]) for key in drafted}
            index = self._index
        entries = index[:, index[_KEY].searchsorted([key for key in keys if key not in records])]
        for number in np.unique(entries[_SEGMENT]).tolist():
            with self._segments[number].open("rb", buffering=0) as file:
                for key, *place, _ in entries[:, entries[_SEGMENT] == number].T.tolist():
                    records[key] = _read_record(file, *place)
        return [records[key] for key in keys]

    def put(self, records: dict[int, bytes]) -> None:
        with self._lock, self._writing():
            for key, record in records.items():
                if self._file is None:
                    self._file = (self._folder / f"{uuid.uuid4().hex}.draft").open("x+b")
                    with suppress(OSError):  # Some network file systems have no locks.
                        fcntl.flock(self._file, fcntl.LOCK_EX)
                offset = self._file.tell()
                self._draft[key] = key, offset, self._file.write(record), zlib.crc32(record)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with naming(self._folder):
                yield
        except OSError:
            self._torn = True
            raise

    def sync(self) -> None:
        with self._lock:
            full = self._file is not None and self._file.tell() > _SEGMENT_BYTES
            if not self._torn and (full or time.monotonic() - self._synced_at > _SEGMENT_SECONDS):
                self.publish()

    def publish(self) -> None:
        with self._lock:
            if (file := self._file) is not None and not self._torn:
                with self._writing():
                    file.write(np.array(list(self._draft.values()), "<i8").tobytes())
                    file.write(_FOOTER.pack(len(self._draft), VERSION, _MAGIC))
                    file.flush()
                    os.fsync(file.fileno())  # Or a power cut could leave the name on half a file.
                    os.rename(file.name, Path(file.name).with_suffix(".segment"))
            self._scan()
            self.discard()

    def discard(self) -> None:
        with self._lock:
            file, self._file, self._draft, self._torn = self._file, None, {}, False
            if file is not None:
                Path(file.name).unlink(missing_ok=True)
                with suppress(OSError):  # The disk is full, and what is buffered is not wanted.
                    file.close()


def _remove_if_abandoned(draft: Path) -> None:
    """A writer holds a lock on its draft for as long as it lives."""
    with ExitStack() as stack, suppress(OSError):
        if time.time() - draft.stat().st_mtime > _STALE_SECONDS:
            fcntl.flock(stack.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


def _read_index(path: Path) -> Ints:
    with path.open("rb") as file:
        end = file.seek(max(file.seek(0, os.SEEK_END) - _FOOTER.size, 0))
        count, version, magic = _FOOTER.unpack(file.read().ljust(_FOOTER.size))
        if magic == _MAGIC and version != VERSION:
            raise FormatError(f"{path} has cache format version {version}, but this release reads {VERSION}.")
        if magic != _MAGIC or not 0 <= 32 * count <= end:
            raise _damaged(path)
        end = file.seek(end - 32 * count)
        entries = np.frombuffer(file.read(32 * count), "<i8").reshape(count, 4)
    if (entries[:, _OFFSET:] < 0).any() or (entries[:, _LENGTH] > end - entries[:, _OFFSET]).any():
        raise _damaged(path)
    return entries


def _read_record(file: BinaryIO, offset: int, length: int, crc: int) -> bytes:
    record = os.pread(file.fileno(), length, offset)
    if zlib.crc32(record) != crc:
        raise _damaged(file.name)
    return record


def _damaged(path: object) -> FormatError:
    return FormatError(
        f"{path}: this part of the cache is damaged. Delete the file, and it will be made again."
    )
