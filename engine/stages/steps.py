"""Steps that work on whole columns."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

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
        """The bytes that a first step will make of each row, if it can tell beforehand."""
        return None

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if self.skips(chunk):
            return chunk
        allocate = self.allocator(job)
        if chunk.members is not None:
            batches = zip(chunk.data, chunk.members, strict=True)
            return chunk.holding([self._apply_to_batch(*batch, allocate) for batch in batches])
        if job.allowance is not None and chunk.data is None and not self.light:
            if (weights := self.weigh(chunk)) is None:
                return self._read_within(job.allowance, chunk, job)
            chunk = job.only(chunk, min(int(weights.cumsum().searchsorted(job.allowance)) + 1, len(chunk)))
        if not chunk.failed:
            return self._halving(chunk, range(len(chunk)), job, allocate)
        items = list(chunk.data)
        good = [row for row, item in enumerate(items) if type(item) is not Failure]
        for row, item in zip(good, self._halving(chunk.pick(good), good, job).items(), strict=True):
            items[row] = item
        return chunk.holding(items)

    def _read_within(self, room: int, chunk: Chunk, job: Job) -> Chunk:
        """Ids say nothing of what their records weigh, so take one at a time."""
        items: list[Any] = []
        while (row := len(items)) < len(chunk) and room >= 0:
            items += self._halving(chunk[row : row + 1], [row], job).items()
            room -= size_of(items[-1])
        return job.only(chunk, len(items)).holding(items)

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
