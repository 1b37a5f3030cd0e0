"""Parquet files. pyarrow decodes them, from the bytes that `FileAccess` reads."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.arrow_values import pyarrow
from headrace.formats.errors import FormatError
from headrace.formats.source import Extent, Source
from headrace.formats.storage.blocks import BLOCK_BYTES
from headrace.formats.tables import Damaged, Outline, Table, TableFormat

_MAGIC = b"PAR1"
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_TEXT_BYTES = 8  # What a string takes beside its characters.
_LEAST_SLICE = 1024  # Writers put this many values in a page at least, and a reader holds a whole page.
_MOST_READERS = 8
_PAGE_BYTES = 1 << 20  # The usual size of a page and of a dictionary, and how much a slice's reader fetches.


class Parquet(Table):
    """A dict for each row of Parquet files. It needs the extra `arrow`.

    Numbers keep their dtype, a list of numbers is an array, a struct is a dict, and a null is None. Folders
    named `key=value` give columns too, as in Hive.

    Args:
        files: A path, a URL, a glob, a folder or a list of them.
        columns: The names of the columns to read. None means all.
        lanes: How many lanes a shuffle or a shard has (see `Blocks`). By default it follows from the files,
            and suits up to a few dozen ranks. For more, give a multiple of the world size.
        storage_options: Credentials and settings for URLs.

    Raises:
        ImportError: If pyarrow is not installed.
        ValueError: If `columns` or `lanes` is none of those.
        FormatError: On first use, if a file is not Parquet, lacks a column, or has another schema.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"text": ["a", None], "ids": [[1, 2], [3]]}), "rows.parquet")
        >>> formats.Parquet("rows.parquet")[0]
        {'text': 'a', 'ids': array([1, 2])}
    """

    stateless = immutable = fresh_columns = True
    _group_name = "row group"

    def _footer(self, path: str) -> "_Footer":
        return _Footer(self._file_access, path)

    def _outline(self, path: str) -> Outline:
        footer = self._kept(path, self._footer)
        leaves = footer.leaves(self._columns or footer.schema.names)
        groups = [footer.outline(group, leaves) for group in range(footer.metadata.num_row_groups)]
        return Outline(footer.schema, np.array(groups, np.int64).reshape(-1, 3))

    def _decode(self, path: str, group: int, rows: range, names: list[str]) -> Any:
        footer = self._kept(path, self._footer)
        if len(rows) == footer.metadata.row_group(group).num_rows:
            return footer.whole(group, names)

        def slices(_: object) -> _Slices:
            total, _, step = footer.outline(group, footer.leaves(self._columns or footer.schema.names))
            return _Slices(partial(footer.sliced, group, names, step), step, total, self._index.blocks.window)

        # A lane is in one or two groups at a time, and the reader of each holds pages.
        lanes = self._block_cache.lanes or self._index.blocks.lanes
        return next(self._open_groups.each([(path, group, *names)], slices, 2 * lanes + 2))[1].get(rows.start)


def _decoded_size(chunk: Any) -> int:
    size: int = chunk.total_uncompressed_size
    if width := _WIDTHS.get(chunk.physical_type):
        return int(chunk.num_values * width)
    return size + int(chunk.num_values * _TEXT_BYTES)


class _File(io.RawIOBase):
    """A file for pyarrow, which holds no descriptor. `extents` are read at once, and others on demand."""

    def __init__(self, access: FileAccess, path: str, size: int, extents: Sequence[Extent] = ()) -> None:
        self._access, self._path, self._size, self._at = access, path, size, 0
        self._held = dict(zip([extent.offset for extent in extents], access.read(extents), strict=True))
        self.error: BaseException | None = None
        """Why a read failed. pyarrow would make it look like a fault of the bytes."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int | None = -1, /) -> bytes:
        start = self._at
        self._at = self._size if size is None or size < 0 else min(start + size, self._size)
        if not 0 <= start < self._at:
            return b""
        if len(held := self._held.pop(start, b"")) == self._at - start:
            return held
        try:
            return self._access.read([Extent(self._path, start, self._at - start)])[0]
        except BaseException as error:
            self.error = error
            raise

    @contextmanager
    def decoding(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pyarrow().ArrowException) as error:
            if self.error or isinstance(error, MemoryError):
                raise self.error or error from None
            raise Damaged(f"the row group cannot be decoded: {str(error).strip()}") from None


class _Footer:
    """A file's metadata, and the reading of its row groups."""

    def __init__(self, access: FileAccess, path: str) -> None:
        import pyarrow.parquet as pq

        pa, size = pyarrow(), access.size(path)
        # pyarrow would fetch the last 64 KiB, whatever the footer's size.
        tail = access.read([Extent(path, size - 8, 8)])[0] if size >= 12 else b""
        if tail[4:] != _MAGIC or (length := int.from_bytes(tail[:4], "little")) > size - 12:
            why = "it is encrypted" if tail[4:] == b"PARE" else "it is cut short, or in another format"
            raise FormatError(f"{path} cannot be read as Parquet: {why}.")
        footer = access.read([Extent(path, size - 8 - length, length)])[0]
        try:
            file = pq.ParquetFile(pa.BufferReader(_MAGIC + footer + tail))
            self.metadata, self.schema = file.metadata, file.schema_arrow
        except (OSError, ValueError, pa.ArrowException) as error:
            raise FormatError(f"{path} cannot be read as Parquet: {str(error).strip()}") from None
        self._paths: list[list[str]] = file.reader.column_paths
        self._file, self._path, self._size = partial(_File, access, path, size), path, size
        self._reader = partial(
            pq.ParquetFile, metadata=self.metadata, pre_buffer=False, page_checksum_verification=True
        )

    def leaves(self, names: Sequence[str]) -> list[int]:
        """The numbers of the stored columns that make up these columns."""
        wanted = set(names)
        return [leaf for leaf, path in enumerate(self._paths) if path[0] in wanted]

    def outline(self, group: int, leaves: list[int]) -> tuple[int, int, int]:
        """A row of `Outline.groups`. Saved states depend on the slices' length."""
        stored = self.metadata.row_group(group)
        rows, size = stored.num_rows, sum(_decoded_size(stored.column(leaf)) for leaf in leaves)
        slices = min(-(-size // (BLOCK_BYTES // 2)), rows // _LEAST_SLICE) if size > BLOCK_BYTES else 1
        return rows, size, -(-rows // max(slices, 1))

    def _repetitive(self, group: int, names: list[str]) -> list[str]:
        """The columns of a few distinct strings, which could be many times larger if they were expanded."""
        stored = self.metadata.row_group(group)
        chunks = [stored.column(leaf) for leaf in self.leaves(names) if len(self._paths[leaf]) == 1]
        return [
            chunk.path_in_schema
            for chunk in chunks
            if chunk.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and chunk.total_uncompressed_size < _PAGE_BYTES + 2 * chunk.num_values
            and str(self.schema.field(chunk.path_in_schema).type).endswith(("string", "binary"))
        ]

    def whole(self, group: int, names: list[str]) -> Any:
        extents = []
        for chunk in map(self.metadata.row_group(group).column, self.leaves(names)):
            start = min(chunk.dictionary_page_offset or self._size, chunk.data_page_offset)
            if 0 <= start < start + chunk.total_compressed_size <= self._size:
                extents.append(Extent(self._path, start, chunk.total_compressed_size))
        with (file := self._file(extents)).decoding():
            reader = self._reader(file, read_dictionary=self._repetitive(group, names))
            return reader.read_row_group(group, names, use_threads=False)

    def sliced(self, group: int, names: list[str], rows: int) -> Iterator[Any]:
        """The group as tables of this many rows. Only a page of each column is held between them."""
        pa = pyarrow()
        with (file := self._file()).decoding():
            buffer = max(_PAGE_BYTES // len(self.leaves(names)), _PAGE_BYTES // 8)
            reader = self._reader(file, read_dictionary=self._repetitive(group, names), buffer_size=buffer)
            held: list[Any] = []
            for batch in reader.iter_batches(rows, [group], names, use_threads=False):
                held.append(batch)
                if sum(map(len, held)) >= rows:  # A batch ends early where a dictionary changes.
                    table = pa.Table.from_batches(held)
                    held = table.slice(rows).to_batches() if len(table) > rows else []
                    yield table.slice(0, rows)
                    del table
            if held:
                yield pa.Table.from_batches(held)


class _Slices:
    """The slices of a large row group, which can be decoded only from front to back."""

    def __init__(self, start: Callable[[], Iterator[Any]], step: int, total: int, window: int) -> None:
        self._start, self._step, self._total, self._window = start, step, total, window
        self._lock = threading.Lock()
        self._readers: list[tuple[int, Iterator[Any]]] = []
        """Each with its next row. A group has several while lanes read different parts of it."""
        self._passed: dict[int, Any] = {}
        """By first row, the last few slices that were decoded on the way to a later one."""

    def get(self, row: int) -> Any:
        with self._lock:
            if row in self._passed:
                return self._passed.pop(row)
            before = [reader for reader in self._readers if reader[0] <= row]
            at, slices = chosen = max(before, key=lambda reader: reader[0], default=(0, self._start()))
            self._readers = [reader for reader in self._readers if reader is not chosen][-_MOST_READERS:]
            # A window's slices are asked for in any order, and threads may be a window apart.
            near = 2 * self._window * self._step
            self._passed = {first: each for first, each in self._passed.items() if abs(row - first) < near}
            for first in range(at, row + 1, self._step):
                if (table := next(slices, None)) is None:
                    raise Damaged("the row group has fewer rows than the file's metadata says.")
                if row - near < first < row:
                    self._passed[first] = table
            if row + self._step < self._total:
                self._readers.append((row + self._step, slices))
            return table


class ParquetFormat(TableFormat):
    name, signature, extensions = "parquet", rb"PAR1", (".parquet",)

    def open(self) -> Source:
        return Parquet(self.files)
