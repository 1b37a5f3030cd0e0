"""Holding a source to the version of each file or object that it first found.

Every read of a local file ends with a check of the open descriptor's status. The check comes after the read,
because a write changes a file's dates before it changes its bytes.
"""

import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.formats.errors import FormatError
from headrace.formats.paths import number_of

Version = TypeVar("Version", bound=NamedTuple)

CHANGED = "has changed since this source found it: it was replaced, written or touched. Make a new source."
_ONLY_CTIME = (
    "has changed since this source found it, though only its ctime shows that. It was written and its date "
    "put back, or chmod, chown, setfattr or a link left it as it was. Make a new source."
)

_TICK_NS = 10_000_000  # The longest step of the clock that Linux dates files by.
_SKEW_NS = 300 * 10**9  # How far a file server's clock may be ahead of ours.
_MOST_RECENT = 4096
_INT63 = 2**63 - 1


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
            self._insert(rows, "right")

    def pack(self, *, always: bool = False) -> None:
        """Move the dict to the arrays, if it is large. This is too slow to be done on the loop."""
        if len(self._recent) > (0 if always else max(_MOST_RECENT, len(self._sorted[0]) // 32)):
            with self._lock.here():
                if rows := [(key, *version) for key, version in self._recent.items()]:
                    self._insert(np.array(rows, np.int64), "left")
                self._recent = {}

    def _insert(self, new: NDArray[np.int64], side: Any) -> None:
        """A search finds the leftmost of equal keys, so `side` decides whether old or new rows win."""
        new, (keys, rows) = new[new[:, 0].argsort(kind="stable")], self._sorted
        places = keys.searchsorted(new[:, 0], side)
        self._sorted = np.insert(keys, places, new[:, 0]), np.insert(rows, places, new[:, 1:], 0)

    def __getstate__(self) -> dict[str, Any]:
        self.pack(always=True)
        return vars(self) | {"_recent": {}}


class _FileVersion(NamedTuple):
    """32-bit hashes of a local file's status."""

    written: int
    """Of the size and the mtime."""
    inode: int
    """0 where the file system has no device, since FUSE and SMB may give a file a new inode number."""
    ctime: int
    access: int
    """Of the mode, the owners and the number of links."""

    @staticmethod
    def of(status: os.stat_result) -> "_FileVersion":
        return _FileVersion(
            hash((status.st_size, status.st_mtime_ns)) & 0xFFFFFFFF,
            status.st_ino % 0xFFFFFFFF + 1 if os.major(status.st_dev) else 0,
            hash((status.st_ctime_ns,)) & 0xFFFFFFFF,
            hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink)) & 0xFFFFFFFF,
        )


class Versions:
    """The versions of one source's local files."""

    def __init__(self) -> None:
        self._table, self._begun = VersionTable(_FileVersion, np.uint32), 0
        self._passed: weakref.WeakKeyDictionary[Any, NDArray[np.int64]] = weakref.WeakKeyDictionary()

    def check(self, path: str, status: os.stat_result) -> None:
        """Raise unless `status` is that of the version that was first found at `path`."""
        found = _FileVersion.of(status)
        if (known := self._table.get(path) or self._add(path, found, status)) == found:
            return
        if known is None or known.written != found.written or 0 != known.inode != found.inode != 0:
            raise FormatError(f"{path} {CHANGED}")
        if known.ctime != found.ctime and known.access == found.access:
            raise FormatError(f"{path} {_ONLY_CTIME}")
        self._table.replace(path, found)  # A `chmod` or a link explains this ctime, but not a later one.
        self._table.pack()

    def note(self, path: str, status: os.stat_result) -> None:
        """Hold the file to this version, unless it has been seen before."""
        if not self._table.get(path):
            self._add(path, _FileVersion.of(status), status)

    def begin(self) -> None:
        """For files that are too many to look at first. Any that is written or replaced from now on fails."""
        self._begun = self._begun or time.time_ns()

    def _add(self, path: str, version: _FileVersion, status: os.stat_result) -> _FileVersion | None:
        """Returns the version that is kept, or None if the file has changed since `begin`."""
        now = time.time_ns()
        if self._begun and self._is_newer(path, status, now):
            return None
        version = self._table.add(path, version)
        self._table.pack()
        if 0 <= (age := now - status.st_ctime_ns) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)  # A second write in this tick would leave the same dates.
        return version

    def _is_newer(self, path: str, status: os.stat_result, now: int) -> bool:
        """Whether the file was written or moved into place after `begin`."""
        begun = self._begun + (0 if os.major(status.st_dev) else _SKEW_NS)
        if status.st_ctime_ns <= begun:
            return False
        # A write sets both dates. An archive or a camera may give a file any mtime, but not its ctime.
        if begun < status.st_mtime_ns <= min(status.st_ctime_ns, now):
            return True
        # A rename and a `chmod` both set only the file's ctime, but a rename also writes to the folder.
        with suppress(OSError):
            return begun < os.stat(os.path.dirname(os.path.realpath(path))).st_mtime_ns <= time.time_ns()
        return True

    def passed(self, paths: Any) -> NDArray[np.int64]:
        """For the read kernel: the `row_of` each of `paths` when it last passed `check`, or else -1."""
        if (rows := self._passed.get(paths)) is None:
            rows = self._passed[paths] = np.full((len(paths), 4), -1, np.int64)
        return rows

    def __getstate__(self) -> Any:
        return self._table, self._begun

    def __setstate__(self, state: Any) -> None:
        Versions.__init__(self)
        self._table, self._begun = state


def row_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """The fields of a status that decide the outcome of `check`."""
    return status.st_ino & _INT63, status.st_size, status.st_mtime_ns & _INT63, status.st_ctime_ns & _INT63
