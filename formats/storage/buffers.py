"""Memory for a chunk's bytes. `malloc` hands megabytes back to the system, to be faulted in again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Any]

_RECYCLED_BYTES = 1 << 20
_BYTE = np.dtype(np.uint8)


class _Supply(threading.local):
    allocate: Allocate | None = None


_supply = _Supply()


def new_bytes(size: int) -> Bytes:
    """Unset bytes, which stay valid for as long as any view of them lives."""
    if _supply.allocate is None or size < _RECYCLED_BYTES:
        return np.empty(size, _BYTE)
    recycled: Bytes = _supply.allocate((int(size),), _BYTE)
    return recycled


@contextmanager
def supplied_by(allocate: Allocate | None) -> Iterator[None]:
    """In this block, this thread's large buffers come from `allocate`."""
    before, _supply.allocate = _supply.allocate, allocate
    try:
        yield
    finally:
        _supply.allocate = before
