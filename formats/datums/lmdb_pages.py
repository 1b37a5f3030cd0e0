"""The branch and leaf pages of LMDB's tree.

A page's header starts with its number, and ends with its flags and the bounds of its free space. The offsets
of its nodes follow. A node is 4 bytes of size, 2 of flags, 2 of key size, the key and the value. In a branch,
the first 6 are the number of the child.
"""

from typing import Any

import numpy as np

from headrace.formats.native import helper, kernel
from headrace.formats.storage.crc32c import load
from headrace.formats.storage.extents import MAX_RECORD_BYTES

OLD_HEADER, NEW_HEADER = 16, 24
"""The bytes of a page's header in LMDB 0.9 and 1.0."""
BAD_PAGE, PAST_END, TOO_LONG, NAMED = -1, -2, -3, -4
"""What an entry may have for its length. The last is a named database, which is no record."""
MOST_PAGES = 1 << 46
"""A damaged page number is cut to this, so that its offset cannot overflow."""

_BRANCH, _LEAF, _KINDS = 1, 2, 0x6F
_OVERFLOWS, _IS_DATABASE = 1, 2
_NODE = 8


@kernel
def read_nodes(pages: Any, numbers: Any, header: int, leaves: bool, file_bytes: int, seen: Any) -> Any:
    """The offset and length of each value of leaves, or of each child of branches. A bad page is one entry.

    `seen` marks the pages that were visited, so that a tree that leads back into itself ends.
    """
    size, count = pages.shape[1], 0
    entries = np.empty((pages.size // _NODE, 2), np.int64)
    for row, number in enumerate(numbers):
        page, found = pages[row], -1
        kind = load(page, header - 6, 2) & _KINDS
        if load(page, 0, 8) == number and kind == (_LEAF if leaves else _BRANCH) and not seen[number]:
            seen[number] = True
            found = _read_page(page, number * size, header, leaves, file_bytes, entries[count:])
        if found < 0:
            entries[count, 0], entries[count, 1], found = number * size, BAD_PAGE, 1
        count += found
    return entries[:count].copy()


@helper
def _read_page(page: Any, origin: int, header: int, leaf: bool, file_bytes: int, entries: Any) -> Any:
    """How many nodes it has, or -1 if it is unsound."""
    size, base = len(page), header if header == NEW_HEADER else 0
    lower, upper = base + load(page, header - 4, 2), base + load(page, header - 2, 2)
    count = (lower - header) // 2
    if count < 1 or not lower <= upper <= size - count * _NODE:
        return -1
    for index in range(count):
        node = base + load(page, header + 2 * index, 2)
        if not upper <= node <= size - _NODE:
            return -1
        length, flags, key = load(page, node, 4), load(page, node + 4, 2), load(page, node + 6, 2)
        value = node + _NODE + key + (key & 1 if header == NEW_HEADER else 0)
        if not leaf:
            offset, length = (length | flags << 32) % MOST_PAGES * size, size
        elif flags > _IS_DATABASE or value + (8 if flags == _OVERFLOWS else length) > size:
            return -1
        elif flags == _OVERFLOWS:
            offset = load(page, value, 8) % MOST_PAGES * size + header
        else:
            offset, length = origin + value, NAMED if flags else length
        if offset < 2 * size:  # The meta pages.
            return -1
        if length > MAX_RECORD_BYTES:
            length = TOO_LONG
        elif offset + length > file_bytes:
            length = PAST_END
        entries[index, 0], entries[index, 1] = offset, length
    return count
