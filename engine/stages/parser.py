"""The parser: from a chunk's bytes to its samples."""

from headrace.formats.columns import Columns, Ints
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Ids, Source, overrides, promises
from headrace.runtime.chunk import Chunk
from headrace.stages.reader import SourceStep

_STRIDES = 4  # How many calls should fill the byte limit.


class Parse(SourceStep):
    """Calls a source's `parse`. Unless a reader comes first (`reads`), the source finds its own bytes."""

    name = "parser"

    def __init__(self, source: Source, waits: Waits, on: str | None, *, reads: bool) -> None:
        super().__init__(source, waits, on)
        self._reads, self._row_bytes = reads, 0
        self.opaque = not reads
        self.fresh_columns = promises(source, "fresh_columns")
        """Nothing else holds the arrays that it makes."""

    def weigh(self, chunk: Chunk) -> Ints | None:
        return None if self._reads else super().weigh(chunk)  # The reader has cut the chunk already.

    def stride(self, byte_limit: int) -> int:
        """A call that opens files is costly, so it takes many rows, judged by their mean stored size."""
        if self._reads or not overrides(source := self._source, "data_files"):
            return super().stride(byte_limit)
        if not self._row_bytes:
            stored_bytes = int(source._file_access.sizes(list(source.data_files())).sum())
            self._row_bytes = stored_bytes // len(source) + 1
        return max(byte_limit // (_STRIDES * self._row_bytes), 1)

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        parse = self._source._parse_for_batch if self.fills_batch else self._source.parse
        return parse(columns if self._reads else (), ids)
