"""The parser: from a chunk's bytes to its samples."""

from headrace.formats.columns import Columns, Ints
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Ids, Source, is_ours
from headrace.formats.storage.stored import Stored
from headrace.runtime.chunk import Chunk
from headrace.stages.reader import SourceStep

_STRIDES = 4


class Parse(SourceStep):
    name = "parser"

    def __init__(self, source: Source, waits: Waits, on: str | None, *, reads: bool) -> None:
        super().__init__(source, waits, on)
        self._reads, self._row_bytes = reads, 0
        self.opaque = self.runs_user_code and not reads
        self.is_ours = is_ours(type(source).parse)
        """Then nothing else holds the arrays that it makes."""

    def weigh(self, chunk: Chunk) -> Ints | None:
        return None if self._reads else super().weigh(chunk)  # A reader has cut the chunk already.

    def stride(self, byte_limit: int) -> int:
        """Each call is dear, so at the files' average size it takes a fair part of the allowance."""
        if self._reads or not isinstance(source := self._source, Stored):
            return super().stride(byte_limit)
        if not self._row_bytes:
            self._row_bytes = int(source._file_access.sizes(list(source.files())).sum()) // len(source) + 1
        return max(byte_limit // (_STRIDES * self._row_bytes), 1)

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        source = self._source
        parse = source._parse_for_batch if self.fills_batch and self.is_ours else source.parse
        return parse(columns if self._reads else (), ids)
