"""Holding a source to the version of each file or object that it first found.

Every read of a local file ends with a check of the open descriptor's status. The check comes after the read,
because a write changes a file's dates before it changes its bytes.
"""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.formats.errors import FormatError
from headrace.formats.paths import number_of

Version = TypeVar("Version", bound=NamedTuple)
Number = TypeVar("Number")

CHANGED = "has changed since this source found it: it was replaced, written or touched. Make a new source."
_ONLY_CTIME = (
    "has changed since this source found it, though only its ctime shows that. It was written and its date "
    "put back, or chmod, chown, setfattr or a link left it as it was. Make a new source."
)

TICK_NS = 10_000_000  # The longest step of the clock that Linux dates files by.
_MOST_RECENT = 4096
_INT63 = 2**63 - 1
_PRIME = 2**32 - 5


class Lock:
    """A lock for each process. torch's DataLoader may fork a source while another thread holds its lock."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def here(self) -> "threading.Lock":
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


class VersionTable(Generic[Version]):
    """The first version that was seen of each path or URL, as a named tuple of integers.

    A source may have millions of files, so `pack` moves the entries from a dict to arrays, where each takes
    a tenth of the memory. Both are keyed by the name's hash, and the dict is searched first.
    """

    def __init__(self, kind: type[Version], dtype: DTypeLike) -> None:
        self._kind, self._lock = kind, Lock()
        self._recent: dict[int, Version] = {}
        self._sorted = np.empty(0, np.int64), np.empty((0, len(kind._fields)), dtype)

    def get(self, name: str) -> Version | None:
        if known := self._recent.get(key := number_of(name)):
            return known
        keys, rows = self._sorted
        at = keys.searchsorted(key)
        return self._kind._make(rows[at].tolist()) if at < len(keys) and keys.item(at) == key else None

    def get_many(self, names: Sequence[str]) -> list[Sequence[int] | None]:
        """`get` for each name, with one search for them all. A version may come as a plain list."""
        wanted, recent, (keys, rows) = list(map(number_of, names)), self._recent, self._sorted
        if not len(keys):
            return list(map(recent.get, wanted))
        places = keys.searchsorted(wanted)
        found = keys.take(places, mode="clip").tolist(), rows.take(places, 0, mode="clip").tolist()
        return [
            recent.get(key, row if key == nearest else None)
            for key, nearest, row in zip(wanted, *found, strict=True)
        ]

    def add(self, name: str, version: Version) -> Version:
        """Keep `version` unless `name` has one already. Returns the version that is kept."""
        with self._lock.here():
            return self.get(name) or self._recent.setdefault(number_of(name), version)

    def replace(self, name: str, version: Version) -> None:
        with self._lock.here():
            self._recent[number_of(name)] = version

    def add_rows(self, buffer: Any) -> None:
        """`add` for many. `buffer` has 64-bit integers: each name's `number_of`, and then its version."""
        rows = np.frombuffer(buffer, np.int64).reshape(-1, 1 + len(self._kind._fields))
        with self._lock.here():
            if len(keys := self._sorted[0]):
                rows = rows[keys.take(keys.searchsorted(rows[:, 0]), mode="clip") != rows[:, 0]]
            if len(rows) > _MOST_RECENT:
                return self._insert(rows)
            for key, *version in rows.tolist():  # Inserting a few rows would copy all the others.
                self._recent.setdefault(key, self._kind._make(version))
        self.pack()

    def pack(self, *, always: bool = False) -> None:
        """Move the dict to the arrays, if it is large. This is too slow to be done on the loop."""
        if len(self._recent) > (0 if always else max(_MOST_RECENT, len(self._sorted[0]) // 32)):
            with self._lock.here():
                if rows := [(key, *version) for key, version in self._recent.items()]:
                    self._insert(np.array(rows, np.int64))
                self._recent = {}

    def _insert(
        self,
        new: NDArray[np.int64],
    ) -> None:
        """A new row hides an old one with its key, since a search finds the leftmost of equal keys."""
        new, (keys, rows) = new[new[:, 0].argsort(kind="stable")], self._sorted
        places = keys.searchsorted(new[:, 0])
        self._sorted = np.insert(keys, places, new[:, 0]), np.insert(rows, places, new[:, 1:], 0)

    def __getstate__(self) -> dict[str, Any]:
        self.pack(always=True)
        return vars(self) | {"_recent": {}}


class Status(NamedTuple, Generic[Number]):
    """What we use of a local file's status: an int for each field, or a column for many files."""

    inode: Number
    """0 where the file system has no device, since FUSE and SMB may give a file a new inode number."""
    size: Number
    mtime: Number
    ctime: Number
    mode: Number
    owner: Number
    group: Number
    links: Number

    @staticmethod
    def of(status: os.stat_result) -> "Status[int]":
        inode, size, mtime, ctime = row_of(status)
        access = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return Status(inode if os.major(status.st_dev) else 0, size, mtime, ctime, *access)


class _FileVersion(NamedTuple):
    """A local file's status, with 32 bits for each field."""

    size: int
    mtime: int
    ctime: int
    inode: int
    access: int
    """A hash of the mode, the owners and the number of links."""

    @staticmethod
    def of(status: Status[Any]) -> "_FileVersion":
        """The arithmetic gives the same for ints and for int64 columns, since nothing overflows."""
        inode, size, mtime, ctime, access, *others = status
        for other in others:
            access = (access * 1_000_003 + other) % _PRIME
        return _FileVersion(size % _PRIME, mtime % _PRIME, ctime % _PRIME, inode % _PRIME, access)


class Versions:
    """The versions of one source's local files."""

    def __init__(self) -> None:
        self._table = VersionTable(_FileVersion, np.uint32)
        self._passed: weakref.WeakKeyDictionary[Any, NDArray[np.int64]] = weakref.WeakKeyDictionary()

    def check(self, path: str, status: os.stat_result) -> None:
        """Raise unless `status` is that of the version that was first found at `path`."""
        found = _FileVersion.of(Status.of(status))
        if (known := self.note(path, status)) == found:
            return
        if (known.size, known.mtime) != (found.size, found.mtime) or 0 != known.inode != found.inode != 0:
            raise FormatError(f"{path} {CHANGED}")
        if known.ctime != found.ctime and known.access == found.access:
            raise FormatError(f"{path} {_ONLY_CTIME}")
        self._table.replace(path, found)  # A `chmod` or a link explains this ctime, but not a later one.
        self._table.pack()

    def note(self, path: str, status: os.stat_result) -> _FileVersion:
        """Hold the file to this version, unless it has been seen before. Returns the version that is kept."""
        if (known := self._table.get(path)) is None:
            known = self._table.add(path, _FileVersion.of(Status.of(status)))
            self._table.pack()
            _outwait(status.st_ctime_ns)
        return known

    def hold(self, paths: Sequence[str], statuses: Status[NDArray[np.int64]]) -> None:
        """`note` for many files. Those that are missing are passed over."""
        keys = np.fromiter(map(number_of, paths), np.int64, len(paths))
        self._table.add_rows(np.stack([keys, *_FileVersion.of(statuses)], 1)[statuses.mode != 0])
        _outwait(int(statuses.ctime.max(initial=0, where=statuses.ctime <= time.time_ns())))

    def read_unchanged(self, extents: Sequence[tuple[Any, int, int | None]]) -> list[bytes | None]:
        """The bytes of each extent, in four system calls. None means that it takes a read with a `check`."""
        paths = [os.fsdecode(extent[0]) for extent in extents]
        records: list[bytes | None] = [None] * len(paths)
        for at, known in enumerate(self._table.get_many(paths)):
            if known is None:
                continue
            (size, mtime, ctime, inode, _), (_, offset, length) = known, extents[at]
            wanted = size - offset if length is None else length
            if not 0 <= wanted <= size:  # A false length must allocate nothing large.
                continue
            try:
                descriptor = os.open(paths[at], os.O_RDONLY)
                try:
                    data, status = os.pread(descriptor, wanted, offset), os.fstat(descriptor)
                finally:
                    os.close(descriptor)
            except OSError:
                continue
            if (
                status.st_ctime_ns % _PRIME == ctime
                and status.st_mtime_ns % _PRIME == mtime
                and status.st_size % _PRIME == size
                and (status.st_ino % _PRIME == inode or not inode)
                and len(data) == (status.st_size - offset if length is None else length)
            ):
                records[at] = data
        return records

    def passed(self, paths: Any) -> NDArray[np.int64]:
        """For the read kernel: the `row_of` each of `paths` when it last passed `check`, or else -1."""
        if (rows := self._passed.get(paths)) is None:
            rows = self._passed[paths] = np.full((len(paths), 4), -1, np.int64)
        return rows

    def __getstate__(self) -> Any:
        return self._table

    def __setstate__(self, state: Any) -> None:
        Versions.__init__(self)
        self._table = state


def _outwait(ctime: int) -> None:
    """Wait until the clock has left `ctime`'s tick, in which a second write would leave the same dates."""
    if 0 <= (age := time.time_ns() - ctime) < TICK_NS:
        time.sleep((TICK_NS - age) / 1e9)


def row_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """The fields of a status that decide the outcome of `check`."""
    return status.st_ino & _INT63, status.st_size, status.st_mtime_ns & _INT63, status.st_ctime_ns & _INT63
