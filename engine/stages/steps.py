"""Steps that work on whole columns."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.channels.chunk import Chunk, size_of
from headrace.channels.failure import Failure
from headrace.formats.columns import Columns, Ints, leaves
from headrace.transforms.fields import AllocateColumn
from headrace.workers.job import ROW, Job, Step


class ColumnStep(Step):
    """Works on many samples at once. When that fails, it halves them until the bad ones stand alone."""

    @abstractmethod
    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns: ...

    def weigh(self, chunk: Chunk) -> Ints | None:
        """The bytes that it will make of each row, if they may vary and it can tell. No row has failed."""
        return None

    def stride(self, allowance: int) -> int:
        """If it cannot `weigh` a chunk, it makes so many rows at a time and weighs those. 0 is all."""
        return 0

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if self.skips(chunk):
            return chunk
        allocate = self.allocator(job)
        if chunk.members is not None:
            batches = zip(chunk.data, chunk.members, strict=True)
            return _within(chunk, job, ([self._apply_to_batch(*batch, allocate)] for batch in batches))
        if job.allowance is not None and not self.light:
            if (weights := self.weights(chunk)) is not None:
                chunk = job.fitting(chunk, weights)
            else:
                stride = 1 if job.strict and chunk.data is None else self.stride(job.allowance)
                if 0 < stride < len(chunk):
                    starts = range(0, len(chunk), stride)
                    parts = (self._make(chunk[at : at + stride], at, job).items() for at in starts)
                    return _within(chunk, job, parts)
        return self._make(chunk, 0, job, allocate)

    def weights(self, chunk: Chunk) -> Ints | None:
        """`weigh`, with 0 for each row that has failed."""
        if not chunk.failed:
            return self.weigh(chunk)
        good, weights = _good_rows(chunk), np.zeros(len(chunk), np.int64)
        if not good or (found := self.weigh(chunk.pick(good))) is None:
            return None
        weights[good] = found
        return weights

    def _make(self, chunk: Chunk, first: int, job: Job, allocate: AllocateColumn | None = None) -> Chunk:
        """`first` is the number in the job of the chunk's first row."""
        if not chunk.failed:
            return self._halving(chunk, range(first, first + len(chunk)), job, allocate)
        items = list(chunk.data)
        if good := _good_rows(chunk):
            made = self._halving(chunk.pick(good), [first + row for row in good], job)
            for row, item in zip(good, made.items(), strict=True):
                items[row] = item
        return chunk.holding(items)

    def _halving(
        self, chunk: Chunk, places: Sequence[int], job: Job, allocate: AllocateColumn | None = None
    ) -> Chunk:
        """`chunk` has no Failure yet, and `places` are its rows' numbers in the job."""
        if len(chunk) == 1 or not job.row_by_row:
            if job.row_by_row:
                job.progress[ROW] = places[0]
            try:
                return chunk.holding(self._apply(chunk, allocate), failed=False)
            except Exception as error:
                if len(chunk) == 1 or Failure(error, self.name).fatal:  # Each half would meet it again.
                    return chunk.holding([Failure(error, self.name)] * len(chunk))
        middle = (len(chunk) + 1) // 2
        first = self._halving(chunk[:middle], places[:middle], job)
        return chunk.holding(first.items() + self._halving(chunk[middle:], places[middle:], job).items())

    def _apply(self, chunk: Chunk, allocate: AllocateColumn | None) -> Columns:
        columns = self.apply(chunk.data, chunk.rows, allocate)
        if (lengths := set(map(len, leaves(columns)))) != {len(chunk)}:
            raise ValueError(
                f"expected columns of {len(chunk)} rows, but their lengths are {sorted(lengths)}"
            )
        return columns

    def _apply_to_batch(self, batch: Any, rows: Rows, allocate: AllocateColumn) -> Any:
        try:
            return batch if type(batch) is Failure else self.apply(batch, rows, allocate)
        except Exception as error:
            return Failure(error, self.name, fatal=True)


def _good_rows(chunk: Chunk) -> list[int]:
    return [row for row, item in enumerate(chunk.data) if type(item) is not Failure]


def _within(chunk: Chunk, job: Job, parts: Iterable[list[Any]]) -> Chunk:
    """The items of `parts`, which are made one by one until they outweigh the job's allowance."""
    items: list[Any] = []
    weight = 0
    for part in parts:
        items += part
        weight += size_of(part)
        if weight > (job.allowance or math.inf) or (type(last := part[-1]) is Failure and last.fatal):
            break
    return job.only(chunk, len(items), weight).holding(items)
