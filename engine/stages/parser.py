"""The parser: from a chunk's bytes to its samples."""

from headrace.formats.columns import Columns
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Ids, Source
from headrace.stages.source_step import SourceStep


class Parse(SourceStep):
    name = "parser"

    def __init__(self, source: Source, waits: Waits, on: str | None, *, reads: bool) -> None:
        super().__init__(source, waits, on)
        self._reads = reads
        self.makes_new_arrays = type(source).parse.__module__.startswith("headrace.formats.")

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        return self._source.parse(columns if self._reads else (), ids)
