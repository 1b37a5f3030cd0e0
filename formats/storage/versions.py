"""Holding a source to the version of each local file that it first found.

Every read of a local file ends with a check of the open descriptor's status. That comes after the read,
because a write changes a file's dates before it changes its bytes.
"""

import os
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.formats.remote.stamps import number_of
from headrace.formats.storage.locks import Lock

CHANGED = "has changed since this source found it: it was replaced, written or touched. Make a new source."

_TICK_NS = 10_000_000  # The longest step of the clock that Linux dates files by.
_RECENT_FILES = 4096
_INT63 = 2**63 - 1


class _Version(NamedTuple):
    """32-bit hashes of a file's status."""

    written: int
    """Of its size and mtime."""
    inode: int
    """0 where the file system has no device, since FUSE and SMB may number a file anew."""
    ctime: int
    access: int
    """Of its mode, its owners and its number of links."""

    @staticmethod
    def of(status: os.stat_result) -> "_Version":
        return _Version(
            hash((status.st_size, status.st_mtime_ns)) & 0xFFFFFFFF,
            status.st_ino % 0xFFFFFFFF + 1 if os.major(status.st_dev) else 0,
            hash((status.st_ctime_ns,)) & 0xFFFFFFFF,
            hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink)) & 0xFFFFFFFF,
        )

    def matches(self, other: "_Version") -> bool:
        """A new ctime shows a write that put the mtime back, unless a `chmod` or a link explains it."""
        return (
            self.written == other.written
            and (self.inode == other.inode or not (self.inode and other.inode))
            and (self.ctime == other.ctime or self.access != other.access)
        )


class Versions:
    """A source may have millions of files, so all but the latest are kept in arrays, at 24 bytes each."""

    def __init__(self) -> None:
        self._recent: dict[int, _Version] = {}  # By the hash of the path, as are the arrays.
        self._sorted = np.empty(0, np.int64), np.empty((0, len(_Version._fields)), np.uint32)
        self._lock = Lock()
        self._passed: weakref.WeakKeyDictionary[Any, NDArray[np.int64]] = weakref.WeakKeyDictionary()

    def check(self, path: str, status: os.stat_result) -> None:
        """Raise unless `status` is that of the version that was first found at `path`."""
        if not self.first(path, status).matches(_Version.of(status)):
            raise FormatError(f"{path} {CHANGED}")

    def first(self, path: str, status: os.stat_result) -> _Version:
        """The version that was first found, which is this one if the file is new to us."""
        key = number_of(path)
        with self._lock.here():
            if known := self._recent.get(key):
                return known
            keys, versions = self._sorted
            if (at := keys.searchsorted(key)) < len(keys) and keys.item(at) == key:
                return _Version(*versions[at].tolist())
            self._recent[key] = version = _Version.of(status)
            if len(self._recent) > max(_RECENT_FILES, len(keys) // 32):
                self._pack()
        if 0 <= (age := time.time_ns() - status.st_ctime_ns) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)  # Or a second write in this tick would leave the same dates.
        return version

    def _pack(self) -> None:
        keys, versions = self._sorted
        new = sorted(self._recent)
        places = keys.searchsorted(new)
        rows = np.array([self._recent[key] for key in new], np.uint32)
        self._sorted, self._recent = (np.insert(keys, places, new), np.insert(versions, places, rows, 0)), {}

    def passed(self, paths: Any) -> NDArray[np.int64]:
        """For the read kernel: the `row_of` each of `paths` when it last passed `check`, or else -1."""
        if (rows := self._passed.get(paths)) is None:
            rows = self._passed[paths] = np.full((len(paths), 4), -1, np.int64)
        return rows

    def __getstate__(self) -> Any:
        with self._lock.here():
            if self._recent:
                self._pack()
            return self._sorted

    def __setstate__(self, state: Any) -> None:
        Versions.__init__(self)
        self._sorted = state


def row_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """While these stay the same, so does the outcome of `check`."""
    return status.st_ino & _INT63, status.st_size, status.st_mtime_ns & _INT63, status.st_ctime_ns & _INT63
