"""A chunk's extents and records as a few arrays, so that reading them takes no Python for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.buffers import Bytes as Bytes
from headrace.formats.storage.buffers import new_bytes

MAX_RECORD_BYTES = 1 << 30

_SLACK_BYTES = 16  # More than a label's length can vary.


@dataclass(frozen=True, eq=False)
class Extents(Sequence[Extent]):
    """`files` are numbers into `paths`. Whoever makes these has checked the lengths against the files."""

    paths: PackedStrings
    files: Ids
    offsets: Ids
    lengths: Ids

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice | np.ndarray):
            return Extents(self.paths, self.files[rows], self.offsets[rows], self.lengths[rows])
        return Extent(self.paths[self.files[rows]], int(self.offsets[rows]), int(self.lengths[rows]))

    def __iter__(self) -> Iterator[Extent]:
        files, which = np.unique(self.files, return_inverse=True)
        paths = map(self.paths.take(files).__getitem__, which.tolist())
        return map(Extent, paths, self.offsets.tolist(), self.lengths.tolist())


@dataclass(frozen=True, eq=False)
class Records(Sequence[bytes]):
    """Record i is `data[starts[i] : ends[i]]`. They lie back to back, unless they were asked for `evenly`."""

    data: Bytes
    starts: Ids
    ends: Ids

    @staticmethod
    def empty(lengths: Ids, *, evenly: bool = False) -> "Records":
        """`evenly` spaces records of nearly one length, so that a part of each can be viewed as one array."""
        if evenly and len(lengths) and 0 < (room := int(lengths.max())) <= lengths.min() + _SLACK_BYTES:
            starts = np.arange(0, room * len(lengths), room)
            return Records(new_bytes(room * len(lengths)), starts, starts + lengths)
        ends = lengths.cumsum()
        return Records(new_bytes(ends[-1] if len(ends) else 0), ends - lengths, ends)

    @staticmethod
    def of(records: Sequence[bytes]) -> "Records":
        """A parser is given a plain list once its chunk has been taken apart."""
        if isinstance(records, Records):
            return records
        bounds = np.cumsum([0, *map(len, records)], dtype=np.int64)
        return Records(np.frombuffer(bytearray().join(records), np.uint8), bounds[:-1], bounds[1:])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Any:
        starts, ends = self.starts[rows], self.ends[rows]
        if not isinstance(rows, slice):
            return self.data[starts:ends].tobytes()
        if rows.step not in (None, 1) or not len(starts):
            return bytes_between(self.data, starts, ends)
        return Records(self.data[starts[0] : ends[-1]], starts - starts[0], ends - starts[0])

    def __iter__(self) -> Iterator[bytes]:
        return iter(bytes_between(self.data, self.starts, self.ends))


def bytes_between(data: Bytes, starts: Ids, ends: Ids) -> list[bytes]:
    view = data.data
    return [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def groups_of(numbers: Ids) -> dict[int, Ids]:
    """The rows that have each number."""
    order = numbers.argsort(kind="stable")
    ranked = numbers[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    return {ranked.item(start): order[start:end] for start, end in pairwise(cuts) if start < end}


def read_extents(extents: Extents, access: FileAccess, *, evenly: bool = False) -> Records:
    """The bytes of extents in files that are not compressed."""
    records = Records.empty(extents.lengths, evenly=evenly)
    access.read_into(records.data, records.starts, extents)
    return records
