"""Kernels that look at JSON Lines without parsing them, and without the GIL."""

from typing import Any

import numpy as np

from headrace.formats.native import helper, kernel

_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'
_SQUARE = 0x20  # The bit in which a square bracket differs from a curly one.


@kernel
def written_lines(units: Any, ends: Any, at: int, line: Any) -> Any:
    """The offset, length and number of each line that ends in a window of a file, and is not blank.

    `units` are the window's code units, from the byte `at` on, and `ends` the places that follow its line
    endings. `line` is the open line's offset, its number and whether it has text. It is updated.
    """
    entries, count, place = np.empty((len(ends), 3), np.int64), 0, 0
    for row in range(len(ends) + 1):
        end = ends[row] if row < len(ends) else len(units)
        while place < end and not line[2]:
            line[2] = not _is_filler(units, place, at + place * units.itemsize - line[0])
            place += 1
        if row < len(ends):
            stop = at + end * units.itemsize
            entries[count, 0], entries[count, 1], entries[count, 2] = line[0], stop - line[0], line[1]
            count, place = count + line[2], end
            line[0], line[1], line[2] = stop, line[1] + 1, 0
    return entries[:count]


@helper
def _is_filler(units: Any, place: int, column: int) -> bool:
    """Whitespace, the record separator, Ctrl-Z, or a BOM at the start of a line."""
    unit = np.int64(units[place])
    if unit == 0x20 or 0x09 <= unit <= 0x0D or unit == 0x1A or unit == 0x1E:
        return True
    if units.itemsize > 1:
        return bool(column == 0 and unit == 0xFEFF)
    return bool(column < 3 and unit == (0xBFBBEF >> 8 * column) & 0xFF)


@kernel
def too_deep(data: Any, starts: Any, ends: Any, most: int) -> Any:
    """Whether each line has over `most` brackets open at once. A parser would recurse into each."""
    found = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        line, opened = data[starts[row] : ends[row]], np.int32(0)
        for at in range(len(line)):  # This loop vectorises, and clears nearly every line.
            opened = np.int32(opened + np.int32(np.uint8(line[at] | _SQUARE) == np.uint8(_OPEN)))
        found[row] = opened > most and _depth(line) > most
    return found


@helper
def _depth(line: Any) -> int:
    at = depth = deepest = 0
    quoted = False
    while at < len(line):
        if line[at] == _QUOTE:
            quoted = not quoted
        elif quoted:
            at += line[at] == _BACKSLASH
        else:
            depth += int(line[at] | _SQUARE == _OPEN) - int(line[at] | _SQUARE == _CLOSE)
            deepest = max(deepest, depth)
        at += 1
    return deepest
