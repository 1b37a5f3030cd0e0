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

_LOCAL = FileAccess()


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
    """Records back to back in `data`. Record i is from `bounds[i]` to `bounds[i + 1]`."""

    data: Bytes
    bounds: Ids

    @staticmethod
    def empty(lengths: Ids) -> "Records":
        bounds = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=bounds[1:])
        return Records(new_bytes(bounds[-1]), bounds)

    @staticmethod
    def of(records: Sequence[bytes]) -> "Records":
        """A parser is given a plain list once its chunk has been taken apart."""
        if isinstance(records, Records):
            return records
        bounds = np.cumsum([0, *map(len, records)], dtype=np.int64)
        return Records(np.frombuffer(bytearray().join(records), np.uint8), bounds)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, rows: Any) -> Any:
        span = range(len(self))[rows]
        if isinstance(span, int):
            return self.data[self.bounds[span] : self.bounds[span + 1]].tobytes()
        if span.step != 1 or not span:
            return [self[row] for row in span]
        bounds = self.bounds[span.start : span.stop + 1]
        return Records(self.data[bounds[0] : bounds[-1]], bounds - bounds[0])

    def __iter__(self) -> Iterator[bytes]:
        return iter(bytes_between(self.data, self.bounds[:-1], self.bounds[1:]))


def bytes_between(data: Bytes, starts: Ids, ends: Ids) -> list[bytes]:
    view = data.data
    return [view[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def groups_of(numbers: Ids) -> dict[int, Ids]:
    """The rows that have each number."""
    order = numbers.argsort(kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    spans = pairwise([*starts.tolist(), len(order)])
    return {number: order[slice(*span)] for number, span in zip(distinct.tolist(), spans, strict=True)}


def read_extents(extents: Extents, access: FileAccess = _LOCAL) -> Records:
    """The bytes of extents in files that are not compressed."""
    records = Records.empty(extents.lengths)
    access.read_into(records.data, records.bounds[:-1], extents)
    return records
