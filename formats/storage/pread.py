"""Reading many extents in one call, without the GIL."""

import ctypes
import os
from typing import Any

import numpy as np

from headrace.formats.native import call, kernel
from headrace.formats.source import Ids, read_extent
from headrace.formats.storage.extents import Bytes, Extents

_LIBC = ctypes.CDLL(None)
_CALLS = tuple(ctypes.cast(_LIBC[name], ctypes.c_void_p).value for name in ("open", "pread", "close"))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC


def read_into(data: Bytes, starts: Ids, extents: Extents, descriptor: int = -1) -> None:
    """Put each extent at its start in `data`. One file is open at a time: `descriptor`, if that is given."""
    columns = np.array([extents.paths.starts(extents.files), extents.offsets, extents.lengths, starts])
    order = extents.files.argsort(kind="stable")
    while len(order := order[_read(_CALLS, extents.paths.blob, descriptor, columns, order, data) :]):
        # Python says what is wrong with this one. Or it gets past it, as when a signal interrupted the call.
        (file, offset, length), start, order = extents[order[0]], starts[order[0]], order[1:]
        record = read_extent(file, offset, length, descriptor)
        data[start : start + length] = np.frombuffer(record, np.uint8)


@kernel
def _read(calls: Any, names: Any, given: Any, columns: Any, order: Any, data: Any) -> int:
    """How many of the rows in `order` it read. Those that are neighbours at both ends take one call."""
    open_file, pread, close = calls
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
            for row in order[end:]:
                if paths[row] != path or offsets[row] != offset + size or starts[row] != start + size:
                    break
                size, end = size + lengths[row], end + 1
            failed = call(pread, (descriptor, np.int64(data.ctypes.data) + start, size, offset)) != size
            done = done if failed else end
        if given < 0 <= descriptor:
            call(close, (descriptor,))
    return done
