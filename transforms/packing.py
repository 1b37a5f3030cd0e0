"""The packing kernel: which pieces of which documents go in each row, and the copy that makes the rows.

Saved states point into these layouts, so they must not change.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.formats.native import copy_bytes, kernel


class Layout(NamedTuple):
    """Pieces of documents, row by row."""

    documents: Ints
    """For each piece, the number of its document."""
    starts: Ints
    """Where each piece starts in its document."""
    sizes: Ints
    bounds: Ints
    """The first piece of each row, and then the number of pieces."""

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    def span(self, first: int, stop: int) -> "Layout":
        """Only these rows."""
        pieces, bounds = slice(self.bounds[first], self.bounds[stop]), self.bounds[first : stop + 1]
        return Layout(self.documents[pieces], self.starts[pieces], self.sizes[pieces], bounds - bounds[0])


def lay_out(lengths: Ints, length: int, how: str, taken: int = 0) -> Layout:
    """Rows of `length` for documents of these `lengths`. For "concat", the first has `taken` in use."""
    if how == "concat":
        documents, starts, sizes, rows = _cut(lengths, length, taken, True)
        return Layout(documents, starts, sizes, np.flatnonzero(np.diff(rows, prepend=-1, append=-1)))
    documents, starts, sizes, _ = _cut(lengths, length, 0, False)
    order, bounds = _best_fit(sizes, length)
    return Layout(documents[order], starts[order], sizes[order], bounds)


@kernel
def _cut(lengths: Any, length: int, taken: int, joined: bool) -> Any:
    """Each piece's document, start, size and row. Unless `joined`, a cut counts from the document's start."""
    pieces = np.empty((4, len(lengths) + (lengths.sum() + taken) // length), np.int64)
    count = row = 0
    for document in range(len(lengths)):
        start = 0
        while start < lengths[document]:
            size = min(lengths[document] - start, length - taken)
            pieces[0, count], pieces[1, count], pieces[2, count], pieces[3, count] = (
                document,
                start,
                size,
                row,
            )
            count, start, taken = count + 1, start + size, taken + size
            if taken == length or not joined:
                row, taken = row + 1, 0
    return pieces[0, :count], pieces[1, :count], pieces[2, :count], pieces[3, :count]


@kernel
def _best_fit(sizes: Any, length: int) -> Any:
    """Best fit decreasing: each piece, the longest first, goes in the fullest row that has room for it.

    It gives the pieces' numbers row by row, and the rows' bounds. Rows come in the order in which their
    longest pieces did, or every window would run from long documents to short ones.
    """
    count = len(sizes)
    places = np.zeros(length + 2, np.int64)  # For a counting sort.
    for size in sizes:
        places[length - size + 1] += 1
    for at in range(length):
        places[at + 1] += places[at]
    longest_first = np.empty(count, np.int64)
    for piece in range(count):
        longest_first[places[length - sizes[piece]]] = piece
        places[length - sizes[piece]] += 1

    # A row is named by its first piece. The rows with the same room are a linked list.
    heads, links = np.full(length + 64, -1, np.int64), np.empty(count, np.int64)
    open_rows = np.zeros(length // 64 + 2, np.int64)  # For each 64 sizes of room, to pass over them at once.
    row_of, members = np.empty(count, np.int64), np.zeros(count, np.int64)
    for turn in range(count):
        piece = int(longest_first[turn])
        room = sizes[piece]
        while room < length and heads[room] < 0:
            room = room + 1 if open_rows[room >> 6] else (room | 63) + 1
        if room < length:
            row = heads[room]
            heads[room] = links[row]
            open_rows[room >> 6] -= 1
        else:
            row, room = piece, length
        row_of[piece] = row
        members[row] += 1
        room -= sizes[piece]
        heads[room], links[row] = row, heads[room]
        open_rows[room >> 6] += 1

    bounds, order, rows = np.zeros(count + 1, np.int64), np.empty(count, np.int64), 0
    for row in range(count):
        if members[row]:
            bounds[rows + 1] = bounds[rows] + members[row]
            members[row], rows = bounds[rows], rows + 1
    for piece in range(count):
        order[members[row_of[piece]]] = piece
        members[row_of[piece]] += 1
    return order, bounds[: rows + 1]


def fill(column: NDArray[Any], layout: Layout, values: NDArray[Any], firsts: Ints, padding: Any) -> None:
    """Write the rows into a contiguous `column`. `firsts` has each document's start in `values`."""
    values, spare = np.ascontiguousarray(values, column.dtype), np.empty(column.shape[1:], column.dtype)
    spare[...] = padding
    width = spare.nbytes // len(spare)
    sources = values.ctypes.data + (firsts[layout.documents] + layout.starts) * width
    _fill(column.ctypes.data, sources, layout.sizes * width, layout.bounds, spare.ctypes.data, spare.nbytes)


@kernel
def _fill(target: int, sources: Any, sizes: Any, bounds: Any, padding: int, row_bytes: int) -> None:
    for row in range(len(bounds) - 1):
        at = 0
        for piece in range(bounds[row], bounds[row + 1]):
            copy_bytes(target + row * row_bytes + at, sources[piece], sizes[piece])
            at += sizes[piece]
        copy_bytes(target + row * row_bytes + at, padding + at, row_bytes - at)


@kernel
def number(segments: Any, positions: Any, sizes: Any, bounds: Any) -> None:
    """Number each row's pieces from 1, and each piece's tokens from 0. Padding gets 0 in both."""
    for row in range(len(bounds) - 1):
        at = 0
        for piece in range(bounds[row], bounds[row + 1]):
            own, places = segments[row, at : at + sizes[piece]], positions[row, at : at + sizes[piece]]
            for token in range(sizes[piece]):
                own[token], places[token] = piece - bounds[row] + 1, token
            at += sizes[piece]
        for token in range(at, segments.shape[1]):
            segments[row, token] = positions[row, token] = 0
