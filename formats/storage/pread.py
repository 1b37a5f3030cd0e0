"""Reading many extents, or the status of many files, in one call, without the GIL."""

import ctypes
import os
import resource
import sys
import threading
from functools import partial
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.native import call, helper, kernel
from headrace.formats.paths import PackedStrings
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import Bytes, Extents, check_length
from headrace.formats.storage.versions import Versions, row_of


def _address(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), name, 0), ctypes.c_void_p).value or 0


CALLS = tuple(map(_address, ("open", "pread", "posix_fadvise", "close", "statx")))
OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC
WILL_NEED, _AT_FDCWD, _AT_EMPTY_PATH, _BASIC_STATS = 3, -100, 0x1000, 0x7FF
_INODE, _SIZE, _CTIME, _MTIME, _STATX_WORDS = 4, 5, 12, 14, 32  # In `struct statx`, on every architecture.
_LINKS, _OWNER, _GROUP, _MODE, _DEVICE = 4, 5, 6, 14, 34  # In its units of 32 bits, but 16 for the mode.
_INT63 = 2**63 - 1
_NOTHING_PASSED = np.empty((0, 4), np.int64)
_FIRST_ROW = np.zeros(1, np.int64)
_thread = threading.local()


def read_into(data: Bytes, starts: Ints, extents: Extents, versions: Versions) -> None:
    """Put each extent at its start in `data`. One file is open at a time."""
    columns, passed = _columns(starts, extents), versions.passed(extents.paths)
    order = extents.files.astype(np.uint16).argsort(kind="stable")  # NumPy radix-sorts 16-bit keys.
    read = partial(_read, CALLS, extents.paths.blob, -1, passed, columns)
    if reaches_disk():  # Announce every read first, so that the disk has many requests at once.
        read(order, data, True)
    while len(order := order[read(order, data, False) :]):
        # The kernel stops at a file that fails or whose status is new. Python checks and reads that file.
        ours = extents.files[order] == (file := extents.files[order[0]])
        contents, rows, order = Contents(extents.paths[file], versions), order[ours], order[~ours]
        read_contents(data, starts[rows], extents[rows], contents)
        contents.check()
        passed[file] = row_of(contents.status)


def read_contents(data: Bytes, starts: Ints, extents: Extents, contents: Contents) -> None:
    """As `read_into`, from one file that is open. The caller checks its version afterwards."""
    columns, order = _columns(starts, extents), np.arange(len(extents))
    read = partial(_read, CALLS, extents.paths.blob, contents.descriptor, _NOTHING_PASSED, columns)
    if reaches_disk():
        read(order, data, True)
    while len(order := order[read(order, data, False) :]):
        # Python raises the error, or gets past it, as when a signal interrupted the call.
        extent, start, order = extents[order[0]], starts[order[0]], order[1:]
        record = check_length(extent, contents.read(extent.offset, extent.length))
        data[start : start + len(record)] = np.frombuffer(record, np.uint8)


def read_one(paths: PackedStrings, file: int, versions: Versions, offset: int, length: int) -> Bytes:
    """`read_into` for a single extent, without the NumPy calls that cost more than a short read."""
    data, name = np.empty(length, np.uint8), paths.starts(file)
    columns = np.array([[file], [name], [offset], [length], [0]])
    if not _read(CALLS, paths.blob, -1, versions.passed(paths), columns, _FIRST_ROW, data, False):
        files, _, offsets, lengths, starts = columns
        read_into(data, starts, Extents(paths, files, offsets, lengths), versions)
    return data


def stat_into(table: Ints, names: Bytes, starts: Ints) -> int:
    """Put the `Status` of each path at `starts` in a row of `table`. Returns the rows before any failure."""
    done: int = _stat(CALLS[-1], names, starts, table)
    return done


def _columns(starts: Ints, extents: Extents) -> Ints:
    names = extents.paths.starts(extents.files)
    return np.array([extents.files, names, extents.offsets, extents.lengths, starts])


def reaches_disk() -> bool:
    """Whether this thread has read anything that was not in the page cache, since it last asked."""
    blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if sys.platform == "linux" else 0
    before, _thread.blocks = getattr(_thread, "blocks", 0), blocks
    return blocks > before


@kernel
def _read(
    calls: Any, names: Any, given: Any, passed: Any, columns: Any, order: Any, data: Any, advise_only: bool
) -> int:
    """Read the rows in `order`, and return how many were read. Adjacent extents share one call.

    Unless a descriptor is `given`, a file's rows count only if its status is then still as in `passed`.
    """
    open_file, pread, advise, close, statx = calls
    files, paths, offsets, lengths, starts = columns[0], columns[1], columns[2], columns[3], columns[4]
    done, failed, status = 0, False, np.empty(_STATX_WORDS, np.int64)
    while done < len(order) and not failed:
        first, file, descriptor = done, files[order[done]], given
        if given < 0 and (advise_only or passed[file, 1] >= 0):
            descriptor = np.int32(
                call(open_file, (np.int64(names.ctypes.data) + paths[order[done]], OPEN_FLAGS))
            )
        failed = descriptor < 0
        while done < len(order) and files[order[done]] == file and not failed:
            offset, start, size = offsets[order[done]], starts[order[done]], lengths[order[done]]
            end = done + 1
            while end < len(order):
                row = order[end]
                if files[row] != file or offsets[row] != offset + size or starts[row] != start + size:
                    break
                size, end = size + lengths[row], end + 1
            if not advise_only:
                failed = call(pread, (descriptor, np.int64(data.ctypes.data) + start, size, offset)) != size
            elif size:  # A size of 0 would mean the rest of the file.
                call(advise, (descriptor, offset, size, WILL_NEED))
            done = done if failed else end
        if given < 0 <= descriptor:
            # `names` starts with a NUL, which is the empty path that `statx` wants with a descriptor.
            if not advise_only and (failed or not _is_as(passed[file], statx, descriptor, names, status)):
                done, failed = first, True
            call(close, (descriptor,))
    return done


@helper
def _is_as(row: Any, statx: int, descriptor: int, empty: Any, status: Any) -> bool:
    path, place = np.int64(empty.ctypes.data), np.int64(status.ctypes.data)
    if not statx or np.int32(call(statx, (descriptor, path, _AT_EMPTY_PATH, _BASIC_STATS, place))):
        return False
    mtime, ctime = _date(status, _MTIME), _date(status, _CTIME)
    differences = (status[_INODE] ^ row[0]) | (status[_SIZE] ^ row[1]) | (mtime ^ row[2]) | (ctime ^ row[3])
    return bool(differences << 1 == 0)  # `row_of` drops the top bit.


@helper
def _date(status: Any, at: int) -> Any:
    return (status[at] * 1_000_000_000 + status.view(np.uint32)[2 * at + 2]) & _INT63


@kernel
def _stat(statx: int, names: Any, starts: Any, table: Any) -> int:
    status = np.empty(_STATX_WORDS, np.int64)
    fields, place = status.view(np.uint32), np.int64(status.ctypes.data)
    for at in range(len(starts)):
        path, row = np.int64(names.ctypes.data) + starts[at], table[at]
        if not statx or np.int32(call(statx, (_AT_FDCWD, path, 0, _BASIC_STATS, place))):
            return at
        row[0], row[1] = status[_INODE] & _INT63 if fields[_DEVICE] else 0, status[_SIZE]
        row[2], row[3] = _date(status, _MTIME), _date(status, _CTIME)
        row[4] = status.view(np.uint16)[_MODE]
        row[5], row[6], row[7] = fields[_OWNER], fields[_GROUP], fields[_LINKS]
    return len(starts)
