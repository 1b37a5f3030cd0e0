"""The parser: from a chunk's bytes to its samples."""

from headrace.formats.columns import Columns
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Ids, Source, is_ours
from headrace.stages.source_step import SourceStep


class Parse(SourceStep):
    name = "parser"

    def __init__(self, source: Source, waits: Waits, on: str | None, *, reads: bool) -> None:
        super().__init__(source, waits, on)
        self._reads = reads
        self.is_ours = is_ours(type(source).parse)
        """Then nothing else holds the arrays that it makes."""

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        source = self._source
        parse = source._parse_for_batch if self.fills_batch and self.is_ours else source.parse
        return parse(columns if self._reads else (), ids)
