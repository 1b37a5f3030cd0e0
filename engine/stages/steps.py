"""Steps that work on whole columns."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Columns, Ints, leaves, like, to_samples
from headrace.runtime.chunk import Chunk, size_of
from headrace.runtime.failure import Failure
from headrace.runtime.step import ROW, Job, Step
from headrace.transforms.fields import AllocateColumn

_LEAST_STRIDE, _SECONDS_PER_ROW = 128, 1e-6


class ColumnStep(Step):
    """Works on many samples at once. When that fails, it halves them until the bad ones stand alone."""

    opaque = False
    """Nothing tells what its rows will weigh, and each call may have a fixed cost, such as a row group."""
    _quickest: float | None = None  # Of its calls, in seconds. The first are for one row.

    @abstractmethod
    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns: ...

    def weigh(self, chunk: Chunk) -> Ints | None:
        """The bytes that it will make of each row, if they may vary and it can tell. No row has failed."""
        return None

    def stride(self, byte_limit: int) -> int:
        """If it cannot `weigh` a chunk, it makes so many rows at a time and weighs those. 0 is all."""
        if not self.opaque:
            return 0
        repaying = 0 if self._quickest is None else int(self._quickest / _SECONDS_PER_ROW)
        return max(repaying, _LEAST_STRIDE)

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if self.skips(chunk):
            return chunk
        allocate = self.allocator(job)
        if chunk.members is not None:
            batches = zip(chunk.data, chunk.members, strict=True)
            made = (chunk[:1].holding([self._apply_to_batch(*batch, allocate)]) for batch in batches)
            return _within(chunk, job, made)
        if job.byte_limit is not None and not self.light:
            if (weights := self.weights(chunk)) is not None:
                chunk = job.fitting(chunk, weights)
            else:
                stride = 1 if job.strict and chunk.data is None else self.stride(job.byte_limit)
                if 0 < stride < len(chunk):
                    starts = range(0, len(chunk), stride)
                    parts = (self._make(chunk[at : at + stride], at, job) for at in starts)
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
        started = time.perf_counter()
        columns = self.apply(chunk.data, chunk.rows, allocate)
        if self.opaque:
            self._quickest = min(time.perf_counter() - started, self._quickest or math.inf)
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


def _within(chunk: Chunk, job: Job, parts: Iterable[Chunk]) -> Chunk:
    """The data of `parts`, which are made one by one until they outweigh the job's allowance."""
    done: list[Chunk] = []
    weight = 0
    for part in parts:
        done.append(part)
        weight += size_of(part.data)
        fatal = part.failed and type(last := part.data[-1]) is Failure and last.fatal
        if weight > (job.byte_limit or math.inf) or fatal:
            break
    chunk = job.only(chunk, sum(map(len, done)), weight)
    return chunk.holding(_joined([part.data for part in done]), any(part.failed for part in done))


def _joined(parts: list[Columns]) -> Columns:
    """Field by field where they are alike, since taking columns apart into samples is slow."""
    first = parts[0]
    if all(type(part) is type(first) for part in parts):
        if type(first) is dict and all(list(part) == list(first) for part in parts):
            return {name: _joined([part[name] for part in parts]) for name in first}
        if isinstance(first, tuple) and all(len(part) == len(first) for part in parts):
            return like(first, map(_joined, map(list, zip(*parts, strict=True))))
        if type(first) is np.ndarray and len({(part.shape[1:], part.dtype) for part in parts}) == 1:
            return np.concatenate(parts, dtype=first.dtype)
    return [sample for part in parts for sample in to_samples(part)]
