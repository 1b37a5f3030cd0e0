"""Holding a source to the version of each local file that it first found.

Every read of a local file ends with a check of the open descriptor's status. That comes after the read,
because a write changes a file's dates before it changes its bytes.
"""

import os
import time
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.formats.remote.stamps import number_of
from headrace.formats.storage.locks import Lock

CHANGED = "has changed since this source found it: it was replaced, written or touched. Make a new source."
_ONLY_CTIME = (
    "has changed since this source found it, though only its ctime shows that. It was written and its date "
    "put back, or chmod, chown, setfattr or a link left it as it was. Make a new source."
)

_TICK_NS = 10_000_000  # The longest step of the clock that Linux dates files by.
_SKEW_NS = 300 * 10**9  # How far a file server's clock may be ahead of ours.
_RECENT_FILES = 4096
_INT63 = 2**63 - 1

_Version = tuple[int, int, int, int]


def _version(status: os.stat_result) -> _Version:
    """32-bit hashes: of the size and mtime; the inode; the ctime; the mode, owners and number of links.

    The inode's is 0 where the file system has no device, since FUSE and SMB may number a file anew.
    """
    return (
        hash((status.st_size, status.st_mtime_ns)) & 0xFFFFFFFF,
        status.st_ino % 0xFFFFFFFF + 1 if os.major(status.st_dev) else 0,
        hash((status.st_ctime_ns,)) & 0xFFFFFFFF,
        hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink)) & 0xFFFFFFFF,
    )


class Versions:
    """A source may have millions of files, so all but the latest are kept in arrays, at 24 bytes each."""

    def __init__(self) -> None:
        self._recent: dict[int, _Version] = {}  # By the hash of the path, as are the arrays. These go first.
        self._sorted = np.empty(0, np.int64), np.empty((0, 4), np.uint32)
        self._lock, self._begun = Lock(), 0
        self._passed: weakref.WeakKeyDictionary[Any, NDArray[np.int64]] = weakref.WeakKeyDictionary()

    def check(self, path: str, status: os.stat_result) -> None:
        """Raise unless `status` is that of the version that was first found at `path`."""
        key, found = number_of(path), _version(status)
        if (known := self._get(key) or self._add(key, found, status)) == found:
            return
        if known is None:
            raise FormatError(f"{path} {CHANGED}")
        (written, inode, ctime, access), (new_written, new_inode, new_ctime, new_access) = known, found
        if written != new_written or (inode != new_inode and inode and new_inode):
            raise FormatError(f"{path} {CHANGED}")
        if ctime != new_ctime and access == new_access:
            raise FormatError(f"{path} {_ONLY_CTIME}")
        with self._lock.here():  # A `chmod` or a link explains this ctime, but must not excuse a later one.
            self._recent[key] = found

    def note(self, path: str, status: os.stat_result) -> None:
        """If the file is new to us, hold it to this version."""
        self._add(number_of(path), _version(status), status)

    def begin(self) -> None:
        """For files that are too many to look at first: one that is written from now on has changed."""
        self._begun = self._begun or time.time_ns()

    def _get(self, key: int) -> _Version | None:
        if known := self._recent.get(key):
            return known
        keys, versions = self._sorted
        at = keys.searchsorted(key)
        return tuple(versions[at].tolist()) if at < len(keys) and keys.item(at) == key else None

    def _add(self, key: int, version: _Version, status: os.stat_result) -> _Version | None:
        """Gives the version that is kept, or None if the file was written after `begin`."""
        now, skew = time.time_ns(), 0 if os.major(status.st_dev) else _SKEW_NS
        # A write sets both dates. An archive or a camera may give a file any mtime, but not its ctime.
        if self._begun and self._begun + skew < status.st_mtime_ns <= min(status.st_ctime_ns, now):
            return self._get(key)
        with self._lock.here():
            if known := self._get(key):
                return known
            self._recent[key] = version
            if len(self._recent) > max(_RECENT_FILES, len(self._sorted[0]) // 32):
                self._pack()
        if 0 <= (age := now - status.st_ctime_ns) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)  # Or a second write in this tick would leave the same dates.
        return version

    def _pack(self) -> None:
        """A key that is there already goes before its old entry, where a search finds it."""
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
            return self._sorted, self._begun

    def __setstate__(self, state: Any) -> None:
        Versions.__init__(self)
        self._sorted, self._begun = state


def row_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """While these stay the same, so does the outcome of `check`."""
    return status.st_ino & _INT63, status.st_size, status.st_mtime_ns & _INT63, status.st_ctime_ns & _INT63
