"""The parser: from a chunk's bytes to its samples."""

import numpy as np
from numpy.typing import NDArray

from headrace.batch import ID, Rows
from headrace.channels.chunk import Chunk
from headrace.formats.columns import Columns
from headrace.formats.source import Source
from headrace.formats.storage.stored import Stored
from headrace.stages.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn


class Parse(ColumnStep):
    name = "parser"

    def __init__(self, source: Source, on: str | None, *, reads: bool) -> None:
        self._source, self.on, self._reads = source, on, reads

    def weigh(self, chunk: Chunk) -> NDArray[np.int64] | None:
        return self._source.weigh(chunk.ids) if isinstance(self._source, Stored) else None

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        return self._source.parse(columns if self._reads else (), rows[:, ID].copy())
