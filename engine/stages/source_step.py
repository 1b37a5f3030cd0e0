"""What the reader and the parser share: they call a source, which may be waiting for a store."""

from abc import abstractmethod
from contextlib import suppress
from functools import partial

from headrace.batch import ID, Rows
from headrace.formats.columns import Columns, Ints
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Ids, Source, is_ours
from headrace.formats.storage.buffers import supplied_by
from headrace.formats.storage.stored import Stored
from headrace.runtime.chunk import Chunk
from headrace.runtime.step import Job
from headrace.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn


class SourceStep(ColumnStep):
    outlives_job = True
    by_blocks = False
    """Its source inflates blocks of records."""
    remote = False
    """It waits for a store, which takes about as long for a chunk as for one sample."""

    def __init__(self, source: Source, waits: Waits, on: str | None, concurrency: int | None = None) -> None:
        self._source, self._waits, self.on, self.concurrency = source, waits, on, concurrency
        self.runs_user_code = not is_ours(type(source))

    @abstractmethod
    def _ask(self, columns: Columns, ids: Ids) -> Columns: ...

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        with supplied_by(allocate and partial(allocate, None)):
            return self._ask(columns, rows[:, ID].copy())

    def weigh(self, chunk: Chunk) -> Ints | None:
        with suppress(Exception):  # Reading finds whose error it is.
            return self._source.weigh(chunk.ids) if isinstance(self._source, Stored) else None
        return None

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        return self._waits.call(super().__call__, chunk, job)
