"""The status of many local files at once."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.paths import PackedStrings
from headrace.formats.storage.versions import Status

_KERNEL_FILES = 32768  # For fewer files, loading Numba takes longer than the kernel saves.
_BLOCK_FILES, _KERNEL_BLOCK_FILES = 64, 1024
_SLOW_SECONDS = 0.004  # A small block that takes this long is waiting for a disk or a server.
_THREADS = 32


def statuses_of(paths: list[str], check_wanted: Callable[[], None]) -> Status[Ints]:
    """A column for each field of the files' status. A file that cannot be reached has zeros."""
    table = np.zeros((len(paths), len(Status._fields)), np.int64)
    if with_kernel := len(paths) >= _KERNEL_FILES:
        from headrace.formats.storage.pread import stat_into  # It loads Numba.

        packed = PackedStrings(paths)
        starts = packed.starts(np.arange(len(paths)))

    size = _KERNEL_BLOCK_FILES if with_kernel else _BLOCK_FILES

    def fill(start: int) -> None:
        stop = min(start + size, len(paths))
        if with_kernel:  # The kernel stops at a file that fails, and at once on a system without `statx`.
            start += stat_into(table[start:stop], packed.blob, starts[start:stop])
        for at in range(start, stop):
            with suppress(OSError, ValueError):
                table[at] = Status.of(os.stat(paths[at]))

    blocks = iter(range(0, len(paths), size))
    for start in blocks:
        began = time.perf_counter()
        fill(start)
        if with_kernel or time.perf_counter() - began > _SLOW_SECONDS:  # The kernel releases the GIL.
            threads = ThreadPoolExecutor(_THREADS, "headrace stat")
            try:
                for _ in threads.map(fill, blocks):
                    check_wanted()
            finally:
                threads.shutdown(cancel_futures=True)
    return Status._make(table.T)


def stamps_of(statuses: Status[Ints]) -> Ints:
    """A hash of each file's inode, size and dates, which disk caches keep. It is 0 for a missing file."""
    stamps = np.zeros(len(statuses.size), np.uint64)
    for column in statuses.inode, statuses.size, statuses.mtime, statuses.ctime:
        stamps = (stamps ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        stamps ^= stamps >> np.uint64(32)
    return stamps.view(np.int64)
