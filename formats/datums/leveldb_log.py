"""LevelDB's log format, which its manifest has too.

A record is cut into fragments, so that none crosses the end of a 32 KiB page. A fragment is a checksum, two
bytes of size, one for its kind, and its part of the record.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from headrace.formats.errors import FormatError
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.crc32c import checksum

PAGE, HEADER = 32 << 10, 7

_BAD, _WHOLE, _FIRST, _MIDDLE, _LAST = range(5)
_BROKEN = "a record is cut short or damaged"


class _Fragment(NamedTuple):
    offset: int
    kind: int
    data: bytes


class Record:
    """Is read once, front to back, and holds one fragment at a time. Damage raises a FormatError."""

    def __init__(self, fragments: Iterator[_Fragment]) -> None:
        self._fragments = fragments
        self.offset, self._kind, self._data = next(fragments)
        self._at, self._broken = 0, self._kind not in (_WHOLE, _FIRST)

    def _advance(self) -> None:
        self.offset, self._kind, self._data = next(self._fragments, (self.offset, _BAD, b""))
        self._at, self._broken = 0, self._kind == _BAD

    def has_more(self) -> bool:
        """Whether any byte is left."""
        while not self._broken:
            if self._at < len(self._data) or self._kind in (_WHOLE, _LAST):
                return self._at < len(self._data)
            self._advance()
        raise FormatError(_BROKEN)

    def _step(self, size: int) -> int:
        """Move on by `size`, or to the fragment's end. Gives how far that was."""
        if not self.has_more():
            raise FormatError(_BROKEN)
        size = min(size, len(self._data) - self._at)
        self._at += size
        return size

    def take(self, size: int) -> bytes:
        """The next `size` bytes."""
        pieces = []
        while size:
            size -= (step := self._step(size))
            pieces.append(self._data[self._at - step : self._at])
        return b"".join(pieces)

    def skip(self, size: int) -> tuple[int, int, int]:
        """Gives the offset and size of the fragments that it touched, and where it began in the first."""
        self.has_more()
        offset, start = self.offset, self._at
        while size:
            size -= self._step(size)
        return offset, self.offset + HEADER + len(self._data) - offset, start

    def number(self) -> int:
        """The next varint."""
        value = 0
        for shift in range(0, 70, 7):
            self._step(1)
            byte = self._data[self._at - 1]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise FormatError(_BROKEN)

    def string(self) -> bytes:
        """The next bytes that are led by their length."""
        return self.take(self.number())


def records_of(contents: Contents) -> Iterator[Record]:
    """Each record, which is good until the next is asked for. What damage has orphaned counts as one."""
    count, ended = 0, True

    def record_of(fragment: _Fragment) -> int:
        nonlocal count, ended
        count += ended or fragment.kind in (_WHOLE, _FIRST)
        ended = fragment.kind in (_WHOLE, _LAST)
        return count

    return (Record(fragments) for _, fragments in groupby(_fragments(contents), record_of))


def _fragments(contents: Contents) -> Iterator[_Fragment]:
    zeros: int | None = None  # Old writers pad a file's end with them. Anywhere else, they hide records.
    for base in range(0, contents.size(), PAGE):
        page = contents.read(base, PAGE)
        array, used = np.frombuffer(page, np.uint8), len(page.rstrip(b"\0"))
        if used and zeros is not None:
            yield _Fragment(zeros, _BAD, b"")
            zeros = None
        at, faults = 0, 0
        while at < min(used, PAGE - HEADER + 1) and faults < 2:  # After two in a row, the sizes are lost.
            end = at + HEADER + int.from_bytes(page[at + 4 : at + 6], "little")
            expected = int.from_bytes(page[at : at + 4], "little")
            sound = end <= len(page) and checksum(array, at + HEADER - 1, end) == expected
            kind = page[at + HEADER - 1] if sound and page[at + HEADER - 1] <= _LAST else _BAD
            yield _Fragment(base + at, kind, page[at + HEADER : end])
            at, faults = end, faults + 1 if kind == _BAD else 0
        if at <= PAGE - HEADER and zeros is None:
            zeros = base + at
