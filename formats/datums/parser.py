"""Caffe's Datum message, parsed a chunk at a time. Importing this loads Numba."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.native import helper, kernel
from headrace.formats.source import Ids
from headrace.formats.storage.extents import Bytes, Records
from headrace.formats.wire import FIXED32, FIXED64, SIZED, VARINT, copy, varint

# The columns of `_walk`'s table, numbered as Datum's fields are. `_DATA` and `_FLOATS` hold lengths, and
# `_START` is where `data` begins.
_START, _CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(8)

_OTHER_FORMAT = "It is damaged, or the database holds another kind of record."


def parse_datums(records: Records, *, stacks: bool) -> Columns:
    """The images and labels. Raw images are views of `records`.

    With `stacks`, raw images that have one shape and are evenly spaced come as one array instead of a list.
    """
    data, table = np.require(records.data, requirements="W"), np.empty((len(records), 8), np.int64)
    if not _walk(data, records.starts, records.ends, table, np.empty(0, np.uint8)):
        raise FormatError(f"the value is not a Datum. {_OTHER_FORMAT}")
    _check_sizes(table)
    floats = np.empty(table[:, _FLOATS].sum(), "<f4")
    if len(floats):  # They are copied, since they may be scattered and are seldom aligned.
        _walk(data, records.starts, records.ends, table, floats.view(np.uint8))
    return {"image": _images(table, data, floats, stacks), "label": table[:, _LABEL].tolist()}


def _check_sizes(table: Ids) -> None:
    shapes, encoded = table[:, _CHANNELS:_DATA], table[:, _ENCODED] != 0
    # As in Caffe, `float_data` is used only if `data` is empty.
    counts = np.where(encoded | (table[:, _DATA] > 0), table[:, _DATA], table[:, _FLOATS])
    if not counts.all():
        raise FormatError(f"the value is not a Datum, or is one with no image. {_OTHER_FORMAT}")
    fits = encoded | ((shapes.prod(axis=1, dtype=float) == counts) & (shapes.min(axis=1, initial=1) > 0))
    if not fits.all():
        (channels, height, width), count = shapes[fits.argmin()], counts[fits.argmin()]
        raise FormatError(
            f"the Datum holds {count} values, but its shape is {channels} by {height} by {width}. "
            "It is damaged, or its shape or `encoded` was not set when it was written."
        )


def _images(table: Ids, data: Bytes, floats: NDArray[np.float32], stacks: bool) -> Columns:
    starts = np.where(table[:, _DATA] > 0, table[:, _START], table[:, _FLOATS].cumsum() - table[:, _FLOATS])
    layouts = table[:, [_CHANNELS, _HEIGHT, _WIDTH, _DATA, _ENCODED]]

    def image(start: int, channels: int, height: int, width: int, size: int, encoded: int) -> Any:
        if encoded:
            return data[start : start + size].tobytes()
        values, step = (data, 1) if size else (floats, 4)
        strides = width * step, step, height * width * step
        return np.ndarray((height, width, channels), values.dtype, values, start * step, strides)

    steps = np.diff(starts)
    raw = stacks and len(steps) and not table[0, _ENCODED]
    if raw and (layouts == layouts[0]).all() and (steps == steps[0]).all():
        first = image(starts[0], *layouts[0].tolist())
        return as_strided(first, (len(starts), *first.shape), (steps[0] * first.itemsize, *first.strides))
    return list(map(image, starts.tolist(), *layouts.T.tolist()))


@kernel
def _walk(data: Any, starts: Any, ends: Any, table: Any, floats: Any) -> bool:
    """Fill `table`, and `floats` unless it is empty. False if a record is not a protobuf message."""
    table[:] = 0
    filled = 0
    for row in range(len(table)):
        at, end = starts[row], ends[row]
        while at < end:
            field, wire, value, start, at = _field(data, at, end)
            if at > end:
                return False
            if field == _FLOATS and (wire == SIZED or wire == FIXED32):  # noqa: SIM109
                if (at - start) % 4:
                    return False
                table[row, _FLOATS] += (at - start) // 4
                if len(floats):
                    copy(data, start, floats, filled, at - start)
                    filled += at - start
            elif field == _DATA and wire == SIZED:
                table[row, _START], table[row, _DATA] = start, at - start
            elif field == _ENCODED and wire == VARINT:
                table[row, _ENCODED] = value != 0
            elif (field < _DATA or field == _LABEL) and wire == VARINT:
                table[row, field] = np.int32(value)
    return True


@helper
def _field(data: Any, at: int, end: int) -> tuple[int, int, int, int, int]:
    """The field's number, wire type, varint value, start and end. The end is past `end` if it is malformed.

    Unlike `wire.field`, this is inlined for every wire type, since Caffe stores each float as its own field.
    """
    tag, start = varint(data, at, end)
    wire, value, stop = tag & 7, 0, end + 1
    if wire == VARINT:
        value, stop = varint(data, start, end)
    elif wire == SIZED:
        size, start = varint(data, start, end)
        stop = start + size if 0 <= size <= end else stop
    elif wire == FIXED32:
        stop = start + 4
    elif wire == FIXED64:
        stop = start + 8
    return tag >> 3, wire, value, start, stop if 8 <= tag < 1 << 32 else end + 1
