"""The parser: from a chunk's bytes to its samples."""

from headrace.batch import ID, Rows
from headrace.formats.columns import Columns
from headrace.formats.source import Source
from headrace.stages.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn


class Parse(ColumnStep):
    name = "parser"

    def __init__(self, source: Source, on: str | None, *, reads: bool) -> None:
        self._source, self.on, self._reads = source, on, reads

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        return self._source.parse(columns if self._reads else (), rows[:, ID].copy())
