"""Files that exist only in memory, and maps of them."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Python's own mmap holds a descriptor for as long as it lives, and a kept batch must not cost one.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


def anonymous_file(name: str) -> int:
    """The descriptor of a file that has no path, and goes when its last user does."""
    if sys.platform == "linux":
        return os.memfd_create(f"headrace-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


class Region:
    """A whole file, mapped for as long as this object or a view of it lives."""

    def __init__(self, descriptor: int, *, private: bool = False) -> None:
        self.size = os.fstat(descriptor).st_size
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        self.address: int = _libc.mmap(
            None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0
        )
        if self.address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {self.size} bytes of shared memory: {os.strerror(code)}")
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

    def offset_of(self, array: NDArray[Any]) -> int | None:
        offset = address_of(array) - self.address
        return offset if 0 <= offset < self.size else None

    def view(self, offset: int, size: int) -> Bytes:
        return np.asarray(Span(self, self.address + offset, size))

    def discard(self, offset: int, size: int) -> None:
        """Give these pages back to the system."""
        if sys.platform == "linux":
            _libc.madvise(self.address + offset, size, mmap.MADV_REMOVE)


class Span:
    """Bytes that NumPy can view. Every such view keeps this object alive, and so its owner."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
