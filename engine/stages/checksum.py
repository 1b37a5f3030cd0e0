"""The checksum by which a resume knows that a stream's replay gave the same items as before."""

import zlib
from bisect import bisect_left
from typing import Any

from headrace.sketch import sketch
from headrace.workers.launchers import world


class Checksum:
    """Of one epoch of a stream. It covers each of the first items, and then four for each doubling."""

    def __init__(self, key: str, epoch: int) -> None:
        """`key` names the stream in a state."""
        self._key, self._epoch, self._rank = key, epoch, world().rank or 0
        self.start_again()

    def start_again(self) -> None:
        self._count, self._next = 0, 0
        self._places, self._sums = list[int](), [0]

    def add(self, item: Any) -> None:
        """Call it as the item is yielded, since the stream may go on to change what the item refers to."""
        if self._count == self._next:
            self._sums.append(zlib.crc32(sketch(item).to_bytes(4), self._sums[-1]))
            self._places.append(self._count)
            self._next += self._count // 5 + 1
        self._count += 1

    def adopt(self, copy: "Checksum") -> None:
        """Go on from where a worker's copy has got to."""
        vars(self).update(vars(copy))

    def note(self, count: int) -> dict[str, Any]:
        """For the cursor after that many items. See `cursor.reach`."""
        return {"streams": {self._key: [self._epoch, count, self._rank, self._sum(count)]}}

    def _sum(self, count: int) -> int:
        return self._sums[bisect_left(self._places, count)]

    def check(self, streams: dict[str, list[int]], *, ended: bool) -> None:
        """Another rank's checksum says nothing, since a stream may give each rank items of its own."""
        epoch, count, rank, saved = streams.get(self._key, [-1] * 4)
        if (epoch, rank) == (self._epoch, self._rank) and (
            ended if self._count < count else self._sum(count) != saved
        ):
            raise ValueError(
                "the state does not fit: the stream was replayed, and did not give the items that it gave "
                "before, so a resume could lose some and repeat others. If the stream draws random numbers, "
                "pass on='process' to Pipeline, which seeds it. To go on all the same, set "
                "state['check_replays'] = False (for a Loader, in state['run'])."
            )
