"""Memory maps: mapping files that exist only in memory, and finding the file behind an address."""

import bisect
import ctypes
import errno
import mmap
import os
import re
import resource
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from headrace.formats.storage.extents import Bytes as Bytes

# libc is called directly because Python's `mmap` holds a descriptor, and a kept batch must not cost one.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_MREMAP_MAYMOVE_FIXED = 3
_MAPS_LINE = re.compile(r"^(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_ANONYMOUS = ("/memfd:headrace", "/dev/zero", "/SYSV", "/anon_hugepage")


def anonymous_file(name: str) -> int:
    """The descriptor of a new file that has no path, and is freed when nothing has it open or mapped."""
    # From libc, since conda's Python is built without `os.memfd_create`.
    if hasattr(_libc, "memfd_create"):
        if (descriptor := int(_libc.memfd_create(f"headrace-{name}".encode(), _MFD_CLOEXEC))) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextmanager
def growing_file() -> Iterator[None]:
    """Explain an error from growing a file in memory, which `ulimit -f` limits like any other file."""
    try:
        yield
    except OSError as error:
        remedy = ". Raise `ulimit -f`" if error.errno == errno.EFBIG else ""
        raise OSError(error.errno, f"cannot grow shared memory: {error.strerror}{remedy}") from None


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def _map(address: int | None, size: int, flags: int, descriptor: int, offset: int = 0) -> int:
    mapped: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
    if mapped == _MAP_FAILED:
        code = ctypes.get_errno()
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        under = "" if limit == resource.RLIM_INFINITY else f" under `ulimit -v {limit >> 10}`"
        raise OSError(code, f"cannot map {size:,} bytes of memory{under}: {os.strerror(code)}")
    return mapped


class Region:
    """A file, or `size` bytes of it from `start`, mapped for as long as this object or a view of it lives."""

    def __init__(self, descriptor: int, start: int = 0, size: int = 0, *, private: bool = False) -> None:
        self.start, self.size = start, size or os.fstat(descriptor).st_size
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        self.address = _map(None, self.size, flags, descriptor, start)
        self._unmap_later()

    def _unmap_later(self) -> None:
        self._unmap = weakref.finalize(self, _libc.munmap, self.address, self.size)
        self._unmap.atexit = False  # A daemon thread may still be writing here.

    def shrink(self, size: int) -> None:
        """Unmap all but the first `size` bytes, a whole number of pages."""
        self._unmap.detach()
        spare, self.size = self.size - size, size
        _libc.munmap(self.address + size, spare)
        self._unmap_later()

    def view(self, offset: int, size: int) -> Bytes:
        return np.asarray(Span(self, self.address + offset, size))

    def unshare(self, offset: int, size: int) -> None:
        """Replace these pages with private memory, since only private memory can have huge pages."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        # A failed MAP_FIXED can leave the range unmapped, so first check that this much can be mapped.
        _libc.munmap(_map(None, size, flags, -1), size)
        _map(self.address + offset, size, flags | _MAP_FIXED, -1)
        if sys.platform == "linux":
            _libc.madvise(self.address + offset, size, mmap.MADV_HUGEPAGE)

    def discard(self, offset: int, size: int, *, shared: bool) -> None:
        """Give these pages back to the system."""
        if sys.platform == "linux":
            _libc.madvise(self.address + offset, size, mmap.MADV_REMOVE if shared else mmap.MADV_DONTNEED)


class Regions:
    """The parts of a growing file that this process has mapped. Offsets are the file's."""

    def __init__(self) -> None:
        self.mapped: list[Region] = []

    def holding(self, offset: int) -> Region | None:
        for region in self.mapped:
            if 0 <= offset - region.start < region.size:
                return region
        return None

    def offset_of(self, array: NDArray[Any]) -> int | None:
        address = address_of(array)
        for region in self.mapped:
            if 0 <= address - region.address < region.size:
                return region.start + address - region.address
        return None


class ForkCopy(Region):
    """A private copy of parts of a region, at the same offsets, which a fork then copies on write."""

    def __init__(self, of: Region, size: int) -> None:
        self._of, self.size = of, size
        self.address = _map(None, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        self._unmap_later()

    def take(self, offset: int, size: int) -> None:
        ours, theirs = self.address + offset, self._of.address + offset
        if _libc.memcmp(ours, theirs, size):  # Unwritten pages stay shared with earlier children.
            ctypes.memmove(ours, theirs, size)

    def replace_region(self) -> None:
        """Move these pages to the region's address, in this process only."""
        if sys.platform == "linux":
            size, target = ctypes.c_size_t(self.size), ctypes.c_void_p(self._of.address)
            _libc.mremap.restype = ctypes.c_void_p
            moved = _libc.mremap(ctypes.c_void_p(self.address), size, size, _MREMAP_MAYMOVE_FIXED, target)
            if moved != _MAP_FAILED:
                self._unmap.detach()
                return
        self._of.unshare(0, self.size)
        ctypes.memmove(self._of.address, self.address, self.size)


class Span:
    """A range of addresses that NumPy can view. Each view keeps this object, and so its owner, alive."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


class FileMap(NamedTuple):
    """A mapped file, from one line of `/proc/self/maps`."""

    start: int
    end: int
    offset: int
    mode: str
    """As for `np.memmap`: "r", "r+", or "c" for copy on write."""
    inode: int
    path: str
    """As the kernel gives it, with " (deleted)" after a name that is no longer this file's."""


class FileMaps:
    """This process's mapped files, read once on first use. Outside Linux there appear to be none."""

    @cached_property
    def all(self) -> list[FileMap]:
        modes = {"rw-s": "r+", "rw-p": "c"}
        return [
            FileMap(int(start, 16), int(end, 16), int(offset, 16), modes.get(access, "r"), int(inode), path)
            for start, end, access, offset, inode, path in _MAPS_LINE.findall(_read_proc("maps"))
            if not path.startswith(_ANONYMOUS)
        ]

    @cached_property
    def _written(self) -> set[str]:
        """The paths of private maps that no longer equal their files."""
        lines = _MAPS_LINE.split(_read_proc("smaps"))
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


def _read_proc(name: str) -> str:
    with suppress(OSError):
        return os.fsdecode(Path("/proc/self", name).read_bytes())
    return ""


def span_of(array: NDArray[Any]) -> Bytes:
    """The memory from an array's lowest byte to its highest, whatever its strides."""
    low, high = byte_bounds(array)
    return np.asarray(Span(array, low, high - low))
