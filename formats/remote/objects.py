"""An object as a file, for scans and for libraries, which read it a little at a time."""

import io
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from headrace.formats.storage.contents import Contents

_BLOCK_BYTES = 64 << 10
_MOST_AHEAD = 64  # Blocks.
_KEPT = _MOST_AHEAD + 32  # A scan steps back by a megabyte at most.


class ObjectContents(Contents):
    """Reading from front to back fetches further and further ahead, and each byte once. For one thread."""

    def __init__(self, url: str, size: int, fetch: Callable[[int, int], bytes], *, hops: bool) -> None:
        """A scan reads on when it has skipped a record. A reader that `hops` about has moved elsewhere."""
        self.path, self._size, self._fetch = url, size, fetch
        self._gap = _MOST_AHEAD // 8 if hops else _MOST_AHEAD
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._next, self._ahead = 0, 0

    def reach(self, end: int) -> int:
        return min(end, self._size)

    def read(self, offset: int, length: int | None = None) -> bytes:
        if (end := self.size() if length is None else self.reach(offset + length)) <= offset:
            return b""
        numbers = range(offset // _BLOCK_BYTES, (end - 1) // _BLOCK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            self._load(missing[0], missing[-1] + 1)
        data = b"".join([self._blocks[number] for number in numbers])
        for number in numbers:
            self._blocks.move_to_end(number)
        while len(self._blocks) > _KEPT:
            self._blocks.popitem(last=False)
        return data[offset % _BLOCK_BYTES : offset % _BLOCK_BYTES + end - offset]

    def _load(self, first: int, stop: int) -> None:
        onward = 0 <= first - self._next <= self._gap
        self._ahead = min(4 * self._ahead or 1, _MOST_AHEAD) if onward else 1
        self._next = max(stop, first + self._ahead)
        start = first * _BLOCK_BYTES
        data = self._fetch(start, self.reach(self._next * _BLOCK_BYTES) - start)
        for number, at in enumerate(range(0, len(data), _BLOCK_BYTES), first):
            self._blocks[number] = data[at : at + _BLOCK_BYTES]


class Stream(io.RawIOBase):
    """Contents as a file object."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._at = contents, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._contents.size())[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._contents.read(self._at, len(view))
        view[: len(data)] = data
        self._at += len(data)
        return len(data)
