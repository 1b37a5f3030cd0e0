"""Kernels that read Examples from protobuf's wire format, a chunk at a time.

An Example's field 1 holds entries (1), each a key (1) and a Feature (2). A Feature holds a list, whose field
number is its kind, and a list holds values (1). Any field may be repeated, absent or unknown.
Every position is checked against the end of the message around it before it is read.
"""

from typing import Any

import numpy as np

from headrace.formats.native import copy_row, end_streams, helper, kernel, prefetch
from headrace.formats.storage.crc32c import load
from headrace.formats.wire import (
    BAD,
    FIXED32,
    SIZED,
    VARINT,
    byte_at,
    field,
    uncounted,
    varint,
)

BYTES, FLOAT, INT64 = 1, 2, 3
MISSING = -1
"""The count of a key that a record lacks. A list of the wrong kind has the count `MISSING - kind`."""

# The tags of length-prefixed fields 1 to 3, and of an int64 or a float that is not packed.
_FIRST, _SECOND, _THIRD = (number << 3 | SIZED for number in (1, 2, 3))
_ONE_INT, _ONE_FLOAT = 1 << 3 | VARINT, 1 << 3 | FIXED32
_AHEAD = 8  # Prefetch this many records ahead. They lie too far apart for the hardware's prefetcher.


@helper
def _key_word(data: Any, at: int, end: int) -> Any:
    """Up to eight bytes of a key."""
    size = min(end - at, 8)
    if at + 8 > len(data):
        return load(data, at, size)
    return load(data, at, 8) & ~(-256 << 8 * size - 8)


@helper
def _slot(data: Any, start: int, end: int, names: Any, table: Any) -> Any:
    """The row of `table` that has the key `data[start:end]`, or else the free one where it belongs."""
    mixed = 0
    for at in range(start, end, 8):
        mixed = (mixed ^ mixed >> 32 ^ _key_word(data, at, end)) * 0x2545F4914F6CDD1D
    slot = (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1D >> 40
    while True:
        slot &= len(table) - 1
        if table[slot, 0] < 0:
            return slot
        name, name_end, at = table[slot, 1], table[slot, 2], start
        if name_end - name == end - start:
            while at < end and _key_word(data, at, end) == _key_word(names, name, name_end):
                at, name = at + 8, name + 8
            if at >= end:
                return slot
        slot += 1


@kernel
def key_table(names: Any, starts: Any, ends: Any) -> Any:
    """A hash table of the keys in `names`: each one's number, start and end."""
    size = 4
    while size < 4 * (len(starts) + 1):
        size *= 2
    table = np.full((size, 3), -1, np.int64)
    for key in range(len(starts)):
        slot = _slot(names, starts[key], ends[key], names, table)
        table[slot, 0], table[slot, 1], table[slot, 2] = key, starts[key], ends[key]
    return table


@helper
def _find_entries(data: Any, at: int, end: int, names: Any, table: Any, places: Any, row: int) -> bool:
    """Store in `places` where the last entry of each wanted key is. False if the record is no Example."""
    has_features = is_other_message = False
    while at < end:
        tag, entry_end, at = field(data, at, end)
        if tag == BAD:
            return False
        has_features |= tag == _FIRST
        is_other_message |= tag >> 3 == 1  # Protobuf would read a TensorBoard event as an empty Example.
        while tag == _FIRST and entry_end < at:
            entry_tag, entry, entry_end = field(data, entry_end, at)
            if entry_tag == BAD:
                return False
            if entry_tag != _FIRST:
                continue
            name, name_end, stop, values = 0, 0, entry, entry_end
            while stop < entry_end:
                part = stop
                part_tag, start, stop = field(data, part, entry_end)
                if part_tag == BAD:
                    return False
                if part_tag == _FIRST:
                    name, name_end = start, stop
                else:
                    values = min(values, part)
            key = table[_slot(data, name, name_end, names, table), 0]
            if key >= 0:
                places[row, key, 0], places[row, key, 1] = values, entry_end
    return has_features or not is_other_message


@helper
def _read_run(
    data: Any, at: int, end: int, kind: int, integers: Any, floats: Any, to: int, limit: int
) -> int:
    """Store one field's values from index `to` up to `limit`, and count the rest.

    Returns the index after the last value, or `BAD`. A bytes value takes two integers: its start and end.
    """
    if kind == BYTES:
        if to < limit:
            integers[np.uint64(to)], integers[np.uint64(to + 1)] = at, end
        return to + 2
    if kind == FLOAT:
        for index in range(min((end - at) >> 2, limit - to)):
            floats[np.uint64(to + index)] = load(data, at + 4 * index, 4)
        return BAD if (end - at) & 3 else to + ((end - at) >> 2)
    if at < end and byte_at(data, end - 1) >= 0x80:
        return BAD
    value = shift = longest = 0
    while at < end and to < limit:  # No branch on a number's length, which cannot be predicted.
        byte = byte_at(data, at)
        integers[np.uint64(to)] = value = value | (byte & 0x7F) << (shift & 63)
        more, longest = -(byte >> 7), max(longest, shift)
        value, shift, to, at = value & more, (shift + 7) & more, to + 1 + more, at + 1
    for index in range(end - at):
        to += 1 - (byte_at(data, at + index) >> 7)
    return BAD if longest > 63 else to


@helper
def _read_list(
    data: Any, at: int, end: int, kind: int, integers: Any, floats: Any, to: int, limit: int
) -> int:
    """Like `_read_run`, for a list that has any number of fields."""
    unpacked = _ONE_INT if kind == INT64 else _ONE_FLOAT if kind == FLOAT else _FIRST
    while at < end and to != BAD:
        tag, start, at = field(data, at, end)
        if tag == _FIRST or tag == unpacked:  # noqa: SIM109
            to = _read_run(data, start, at, kind, integers, floats, to, limit)
        elif tag == BAD:
            return BAD
        while kind == INT64 and to != BAD and at < end and byte_at(data, at) == _ONE_INT:
            value, at = varint(data, at + 1, end)
            if to < limit:
                integers[np.uint64(to)] = value
            to += 1
        while kind == FLOAT and to != BAD and at + 5 <= end and byte_at(data, at) == _ONE_FLOAT:
            if to < limit:
                floats[np.uint64(to)] = load(data, at + 1, 4)
            at, to = at + 5, to + 1
    return to if at == end else BAD


@uncounted
def _read_entry(data: Any, at: int, end: int, wanted: int, into: Any, first: int, limit: int) -> Any:
    """Read an entry in any encoding. Returns its kind (0 for none), and the index after its last value.

    As in protobuf, lists of one kind are joined, and a list of another kind replaces them.
    """
    kind, to, (integers, floats) = 0, first, into
    while at < end:
        tag, list_end, at = field(data, at, end)
        while tag == _SECOND and list_end < at:
            list_tag, start, list_end = field(data, list_end, at)
            if list_tag & 7 == SIZED and list_tag <= _THIRD:
                if list_tag >> 3 != kind:
                    kind, to = list_tag >> 3, first
                to = _read_list(data, start, list_end, kind, integers, floats, to, limit * (kind == wanted))
            if list_tag == BAD or to == BAD:
                return BAD, first
    return kind, to


@helper
def _only_run(data: Any, at: int, end: int, kind: int) -> int:
    """Where the values start, if they are all in one packed field as writers store them. Otherwise 0."""
    for depth in range(3):
        tag, at, stop = field(data, at, end)
        if tag != (_SECOND if depth == 0 else kind << 3 | SIZED if depth == 1 else _FIRST) or stop != end:
            return 0
    return at


@uncounted
def _count(data: Any, starts: Any, ends: Any, keys: Any, places: Any, counts: Any, into: Any) -> bool:
    """The first pass: fill `counts` and `places`. False if a record is malformed.

    Where `_only_run` finds an entry's values, its place starts at their position, negated.
    """
    (names, table, kinds), (integers, floats) = keys, into
    for row in range(len(starts)):
        prefetch(np.int64(data.ctypes.data) + starts[min(row + _AHEAD, len(starts) - 1)])
        prefetch(np.int64(data.ctypes.data) + ends[min(row + _AHEAD, len(starts) - 1)] - 32)
        inside = 0 <= starts[row] <= ends[row] <= len(data)
        if not inside or not _find_entries(data, starts[row], ends[row], names, table, places, row):
            return False
        for key in range(len(kinds)):
            start, end, kind = places[row, key, 0], places[row, key, 1], kinds[key]
            run = _only_run(data, start, end, kind)
            if run:
                places[row, key, 0], size = -run, _read_run(data, run, end, kind, integers, floats, 0, 0)
            else:
                kind, size = _read_entry(data, start, end, 0, into, 0, 0)
            if kind == BAD or size == BAD:
                return False
            counts[row, key] = size >> (kind == BYTES) if kind == kinds[key] else MISSING - kind
    return True


@uncounted
def _fill(data: Any, kinds: Any, places: Any, counts: Any, cursors: Any, into: Any) -> bool:
    """The second pass: store each key's values in `into`, from that key's index in `cursors`."""
    integers, floats = into
    for row in range(len(counts)):
        for key in range(len(kinds)):
            start, end, kind, first = places[row, key, 0], places[row, key, 1], kinds[key], cursors[key]
            prefetch(np.int64(data.ctypes.data) + abs(places[min(row + _AHEAD, len(counts) - 1), key, 0]))
            limit = cursors[key] = first + (max(counts[row, key], 0) << (kind == BYTES))
            if start < 0:
                if _read_run(data, -start, end, kind, integers, floats, first, limit) == BAD:
                    return False
            elif first < limit and _read_entry(data, start, end, kind, into, first, limit)[0] == BAD:
                return False
    return True


@kernel
def read_examples(data: Any, starts: Any, ends: Any, names: Any, table: Any, kinds: Any) -> Any:
    """Read the keys in `table`, which are expected to have the `kinds`.

    Returns:
        valid: Whether all the records are Examples.
        counts: Each record's number of values for each key.
        summary: For each key, its least and greatest count, and the start and end of its values.
        integers: Key by key, the int64 values, and the start and end in `data` of each bytes value.
        floats: Key by key, the bits of the float32 values.
    """
    places = np.zeros((len(starts), len(kinds), 2), np.int64)
    counts, summary = np.empty((len(starts), len(kinds)), np.int64), np.zeros((len(kinds), 4), np.int64)
    integers, floats = np.empty(0, np.int64), np.empty(0, np.uint32)
    if not _count(data, starts, ends, (names, table, kinds), places, counts, (integers, floats)):
        return False, counts, summary, integers, floats
    cursors, sizes = np.empty(len(kinds), np.int64), np.zeros(2, np.int64)
    for key in range(len(kinds)):
        least, most, total, array = 1 << 62, 0, 0, int(kinds[key] == FLOAT)
        for row in range(len(counts)):
            count = counts[row, key]
            least, most, total = min(least, count), max(most, count), total + max(count, 0)
        cursors[key] = summary[key, 2] = sizes[array]
        sizes[array] += total << (kinds[key] == BYTES)
        summary[key, 0], summary[key, 1], summary[key, 3] = least, most, sizes[array]
    integers, floats = np.empty(sizes[0], np.int64), np.empty(sizes[1], np.uint32)
    return _fill(data, kinds, places, counts, cursors, (integers, floats)), counts, summary, integers, floats


@kernel
def measure(spans: Any) -> tuple[int, int, int]:
    """The least, the greatest and the total length of bytes values that `read_examples` found."""
    least, most, total = 1 << 62, 0, 0
    for index in range(0, len(spans), 2):
        size = spans[index + 1] - spans[index]
        least, most, total = min(least, size), max(most, size), total + size
    return least, most, total


@kernel
def join(data: Any, spans: Any, joined: Any) -> None:
    """Copy the bytes values at `spans` into `joined`, back to back."""
    to, origin = np.int64(joined.ctypes.data), np.int64(data.ctypes.data)
    for index in range(0, len(spans), 2):
        start, size = spans[index], spans[index + 1] - spans[index]
        copy_row(to, origin + start, size, len(joined), origin + spans[min(index + 4, len(spans) - 2)])
        to += size
    end_streams()
