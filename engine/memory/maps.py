"""Which file, if any, lies behind an address of this process."""

import bisect
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from headrace.memory.region import Bytes, Span

_LINE = re.compile(r"^(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_ANONYMOUS = ("/memfd:headrace", "/dev/zero", "/SYSV", "/anon_hugepage")


class FileMap(NamedTuple):
    start: int
    end: int
    offset: int
    mode: str
    """As for `np.memmap`: "r", "r+", or "c" for copy on write."""
    inode: int
    path: str
    """As the kernel gives it, with " (deleted)" after a name that is no longer this file's."""


class FileMaps:
    """The maps at the time of the first question. Only Linux tells."""

    @cached_property
    def all(self) -> list[FileMap]:
        modes = {"rw-s": "r+", "rw-p": "c"}
        return [
            FileMap(int(start, 16), int(end, 16), int(offset, 16), modes.get(access, "r"), int(inode), path)
            for start, end, access, offset, inode, path in _LINE.findall(_read("maps"))
            if not path.startswith(_ANONYMOUS)
        ]

    @cached_property
    def _written(self) -> set[str]:
        """The paths of private maps that no longer equal their files."""
        lines = _LINE.split(_read("smaps"))
        pairs = zip(lines[6::7], lines[7::7], strict=True)
        own = re.compile(r"^(?:Anonymous|Swap): +(\d+)", re.MULTILINE)
        return {path for path, sizes in pairs if any(map(int, own.findall(sizes)[:2]))}

    def behind(self, data: Bytes) -> FileMap | None:
        """The map that `data` lies in, if its file has the same bytes."""
        address = data.ctypes.data
        index = bisect.bisect(self.all, address, key=lambda each: each.start)
        if not index or address >= (found := self.all[index - 1]).end:
            return None
        return None if found.mode == "c" and found.path in self._written else found


def _read(name: str) -> str:
    with suppress(OSError):
        return os.fsdecode(Path("/proc/self", name).read_bytes())
    return ""


def span_of(array: NDArray[Any]) -> Bytes:
    """The memory from an array's lowest byte to its highest, whatever its strides."""
    low, high = byte_bounds(array)
    return np.asarray(Span(array, low, high - low))
