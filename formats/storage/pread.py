"""Reading many extents in one call, without the GIL."""

import ctypes
import os
import resource
import sys
import threading
from typing import Any

import numpy as np

from headrace.formats.native import call, kernel
from headrace.formats.source import Ids, read_extent
from headrace.formats.storage.extents import Bytes, Extents


def _address(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), name, 0), ctypes.c_void_p).value or 0


_CALLS = tuple(map(_address, ("open", "pread", "posix_fadvise", "close")))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_WILL_NEED = 3
_thread = threading.local()


def read_into(data: Bytes, starts: Ids, extents: Extents, descriptor: int = -1) -> None:
    """Put each extent at its start in `data`. One file is open at a time: `descriptor`, if that is given."""
    names = extents.paths.blob
    columns = np.array([extents.paths.starts(extents.files), extents.offsets, extents.lengths, starts])
    order = extents.files.astype(np.uint16).argsort(kind="stable")  # Keys so short get a radix sort.
    if _reaches_disk():  # Ask for them all at once, or the disk would be given one at a time.
        _read(_CALLS, names, descriptor, columns, order, data, True)
    while len(order := order[_read(_CALLS, names, descriptor, columns, order, data, False) :]):
        # Python says what is wrong with this one. Or it gets past it, as when a signal interrupted the call.
        (file, offset, length), start, order = extents[order[0]], starts[order[0]], order[1:]
        record = read_extent(file, offset, length, descriptor)
        data[start : start + length] = np.frombuffer(record, np.uint8)


def _reaches_disk() -> bool:
    """Whether this thread has read anything that was not in the page cache, since it last asked."""
    blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if sys.platform == "linux" else 0
    before, _thread.blocks = getattr(_thread, "blocks", 0), blocks
    return blocks > before


@kernel
def _read(calls: Any, names: Any, given: Any, columns: Any, order: Any, data: Any, only_ask: bool) -> int:
    """How many of the rows in `order` it read. Those that are neighbours at both ends take one call."""
    open_file, pread, advise, close = calls
    paths, offsets, lengths, starts = columns[0], columns[1], columns[2], columns[3]
    done, failed = 0, False
    while done < len(order) and not failed:
        path, descriptor = paths[order[done]], given
        if given < 0:
            descriptor = np.int32(call(open_file, (np.int64(names.ctypes.data) + path, _FLAGS)))
        failed = descriptor < 0
        while done < len(order) and paths[order[done]] == path and not failed:
            offset, start, size = offsets[order[done]], starts[order[done]], lengths[order[done]]
            end = done + 1
            while end < len(order):
                row = order[end]
                if paths[row] != path or offsets[row] != offset + size or starts[row] != start + size:
                    break
                size, end = size + lengths[row], end + 1
            if not only_ask:
                failed = call(pread, (descriptor, np.int64(data.ctypes.data) + start, size, offset)) != size
            elif size:  # No size would mean the rest of the file.
                call(advise, (descriptor, offset, size, _WILL_NEED))
            done = done if failed else end
        if given < 0 <= descriptor:
            call(close, (descriptor,))
    return done
