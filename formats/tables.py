"""What Parquet and Arrow files share: listing, schemas, Hive folders, and rows out of decoded blocks."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from headrace.formats import arrow_values as values
from headrace.formats.access import DataFiles, FileAccess, FileStamps, StorageOptions
from headrace.formats.columns import Columns, Ints, field_names
from headrace.formats.description import Fields, Format, flatten, some
from headrace.formats.errors import FormatError
from headrace.formats.indexed import for_each_file, saved_entries
from headrace.formats.paths import Path, digest, file_in, is_file_struct
from headrace.formats.source import Ids, Source, keeps_samples
from headrace.formats.storage.blocks import BlockCache, Blocks, check_lanes, in_lanes

Result = TypeVar("Result")

SIDECARS = r"_.*|cache-.*\.arrow|.*\.(json|md|txt|crc|lock|ya?ml|py)|LICENSE"
"""What Spark and Hugging Face leave beside a table. `cache-*.arrow` holds the rows again, after a map."""

_FILES_KEPT = 16
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Damaged(FormatError):
    """Bytes that were read, and that pyarrow cannot decode. Reading them again would not help."""


class Outline(NamedTuple):
    """What one file holds."""

    schema: Any
    groups: Ints
    """For each row group: its rows, about how many bytes the wanted columns take decoded, and the rows of
    each of its blocks."""


class _Index(NamedTuple):
    kinds: dict[str, Any]
    """The Arrow type of each field that is read from the files."""
    partitions: dict[str, list[Any]]
    """For each field that comes from the names of folders, its value for each file."""
    names: list[str]
    places: Ints
    """For each block: its file, its row group, its first row in the group, and the bytes of a row."""
    blocks: Blocks


class _TableFiles(DataFiles):
    sidecars = SIDECARS

    def partitions(self) -> dict[str, list[Any]]:
        """The values of the `key=value` folders above each file, up to a plain folder that was named."""
        top = self._patterns[0] if len(self._patterns) == 1 else ""
        given = {part for pattern in self._patterns for part in pattern.split("/")}
        found: list[dict[str, str]] = []
        for path in self.paths:
            found.append(keys := {})
            for folder in reversed(path.removeprefix(top).split("/")[:-1]):
                key, equals, value = folder.partition("=")
                if key and equals:
                    keys[unquote(key)] = unquote(value)
                elif folder in given:
                    break
        names = dict.fromkeys(name for keys in found for name in reversed(keys))
        return {name: _typed([keys.get(name, _HIVE_NULL) for keys in found]) for name in names}


def _typed(texts: list[str]) -> list[Any]:
    """As pyarrow infers: int32 if every value is one, and otherwise text."""
    known = [text for text in texts if text != _HIVE_NULL]
    whole = all(re.fullmatch(r"-?[0-9]{1,18}", text) and -(2**31) <= int(text) < 2**31 for text in known)
    return [None if text == _HIVE_NULL else np.int32(text) if whole else text for text in texts]


class Table(Source):
    """The base of `Parquet` and `Arrow`. A subclass outlines a file, and decodes rows of a row group."""

    _group_name: ClassVar[str]

    def __init__(
        self,
        files: Path | Iterable[Path],
        columns: str | Iterable[str] | None = None,
        *,
        lanes: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        values.pyarrow()
        if lanes is not None:
            check_lanes(lanes)
        self._file_access = FileAccess(storage_options)
        self._files = _TableFiles(files, self._file_access)
        self._columns, self._lanes = field_names(columns, "columns"), lanes

    @abstractmethod
    def _outline(self, path: str) -> Outline: ...

    @abstractmethod
    def _decode(self, path: str, group: int, rows: range, names: list[str]) -> Any:
        """These rows and columns of a row group, as a pyarrow Table. It raises `Damaged` for bad bytes."""

    @cached_property
    def _index(self) -> _Index:
        paths, partitions = list(self._files.paths), self._files.partitions()
        self._file_access.sizes(paths)
        outlines = for_each_file(lambda file: self._outline(paths[file]), len(paths), self._file_access)
        partitions = {name: each for name, each in partitions.items() if name not in outlines[0].schema.names}
        wanted = self._columns and [name for name in self._columns if name not in partitions]
        kinds = _common_kinds(paths, [outline.schema for outline in outlines], wanted)
        names = self._columns or [*kinds, *partitions]

        counts = [len(outline.groups) for outline in outlines]
        rows, sizes, steps = np.concatenate([outline.groups for outline in outlines]).T
        files, numbers = np.arange(len(paths)).repeat(counts), np.concatenate(list(map(np.arange, counts)))
        pieces = -(-rows // np.maximum(steps, 1))
        groups, owners = np.append(0, pieces[pieces > 0].cumsum()), np.arange(len(rows)).repeat(pieces)
        firsts = (np.arange(len(owners)) - (pieces.cumsum() - pieces)[owners]) * steps[owners]
        lengths, row_bytes = (
            np.minimum(rows[owners] - firsts, steps[owners]),
            sizes[owners] // rows[owners] + 1,
        )
        blocks = in_lanes(
            np.append(0, lengths.cumsum()), values.typical(lengths * row_bytes), groups, self._lanes
        )
        places = np.column_stack([files[owners], numbers[owners], firsts, row_bytes])
        return _Index(
            kinds, {name: partitions[name] for name in names if name in partitions}, names, places, blocks
        )

    def __len__(self) -> int:
        return int(self._index.blocks.starts[-1])

    def blocks(self) -> Blocks | None:
        return self._index.blocks

    def data_files(self) -> Iterable[str]:
        return self._files.paths

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint().encode(), self._index.blocks.token().encode())

    def _arrow_types(self) -> dict[str, Any]:
        """The stored type of each column that has one which its values, as samples hold them, convert to."""
        kinds = self._index.kinds.items()
        return {name: kind for name, kind in kinds if not re.search("extension|_view|dictionary", str(kind))}

    def _block_of(self, ids: Ids) -> Ints:
        return self._index.blocks.starts.searchsorted(ids, "right") - 1

    def weigh(self, ids: Ids) -> Ids | None:
        numbers, which, _ = self._find(ids)
        weights: Ids = self._index.places[numbers, 3].take(which)
        return weights

    def _find(self, ids: Ids) -> tuple[Ints, Ints, Ints]:
        from headrace.formats.gathering import find_rows  # It loads Numba.

        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self):  # The kernels check no bounds.
            raise IndexError(f"the ids must be from 0 to {len(self) - 1}, not {ids.min()} to {ids.max()}")
        found: tuple[Ints, Ints, Ints] = find_rows(self._index.blocks.starts, np.array(ids, np.int64))
        return found

    def key(self, index: int) -> str | int:
        (block,) = self._block_of(np.array([index]))
        file, group, first, _ = self._index.places[block].tolist()
        row = first + index - self._index.blocks.starts[block]
        return f"{self._files.paths[file]}: {self._group_name} {group}, row {row}"

    def _file_stamps(self) -> FileStamps:
        stamps = super()._file_stamps()
        if not keeps_samples(self):
            return stamps
        return stamps._replace(files_of=lambda ids: self._index.places[self._block_of(ids), 0])

    @cached_property
    def _open_files(self) -> BlockCache:
        """The metadata of the files that were read last."""
        return BlockCache()

    @cached_property
    def _open_groups(self) -> BlockCache:
        """The readers of the row groups that are partly decoded."""
        return BlockCache()

    def _kept(self, key: Any, make: Callable[[Any], Result]) -> Result:
        needed = self._block_cache.capacity(self._index.blocks) if "_index" in vars(self) else 0
        return next(self._open_files.each([key], make, max(needed, _FILES_KEPT)))[1]

    def _for_reading(self, *, in_order: bool) -> Self:
        len(self)  # Build the index before the copy is made, so that both share it.
        reader = super()._for_reading(in_order=in_order)
        reader._open_files, reader._open_groups = self._open_files, BlockCache()
        return reader

    def _end_reading(self) -> None:
        super()._end_reading()
        self._open_groups.clear()

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return self._rows(ids, ragged=False)

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return self._rows(ids, ragged=True) if keeps_samples(self) else self.parse(records, ids)

    def _rows(self, ids: Ids, *, ragged: bool) -> Columns:
        numbers, which, rows = self._find(ids)
        cache, wanted = self._block_cache, numbers.tolist()
        # In order of first use, so that the blocks which the next chunk needs are the last to be evicted.
        found = dict(cache.each(wanted, self._load, cache.capacity(self._index.blocks)))
        blocks: list[Any] = list(map(found.__getitem__, wanted))
        if fault := next((block for block in blocks if isinstance(block, str)), None):
            raise FormatError(fault)
        return {
            name: values.gathered([block[name] for block in blocks], which, rows, ragged=ragged)
            for name in self._index.names
        }

    def _load(self, block: int) -> dict[str, Any] | str:
        """A block's columns, or what is wrong with it. A fault is cached too, since each row will ask."""
        index = self._index
        file, count = index.places[block, 0], index.blocks.starts[block + 1] - index.blocks.starts[block]
        try:
            arrays = self._arrays(block, list(index.kinds)) if index.kinds else {}
        except Damaged as error:
            return str(error)
        columns = {name: values.prepared(array) for name, array in arrays.items()}
        return columns | {
            name: np.full(count, each[file], getattr(each[file], "dtype", object))
            for name, each in index.partitions.items()
        }

    def _arrays(self, block: int, names: list[str]) -> dict[str, Any]:
        file, group, first, _ = self._index.places[block].tolist()
        start, stop = self._index.blocks.starts[block : block + 2].tolist()
        table = self._decode(self._files.paths[file], group, range(first, first + stop - start), names)
        if len(table) != stop - start:
            raise Damaged(f"the {self._group_name} has other rows than the file's metadata says.")
        columns = {name: table[name] for name in names}
        return {
            name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for name, column in columns.items()
        }

    def _list_fields(self) -> list[str]:
        return [name for name, kind in self._index.kinds.items() if values.is_list(values.storage_of(kind))]

    def list_lengths(self, field: str) -> NDArray[Any] | None:
        """The first call decodes the column, and saves an index for each file. A null has the length 0."""
        index, paths = self._index, self._files.paths
        if field not in (lists := self._list_fields()):
            raise ValueError(f"{self!r} has no list column {field!r}. It has these: {some(lists) or 'none'}")
        lengths = np.zeros(len(self), np.int32)
        firsts = index.places[:, 0].searchsorted(np.arange(len(paths) + 1)).tolist()

        def fill(file: int) -> None:
            start, stop = index.blocks.starts[firsts[file : file + 2]].tolist()

            def measure() -> Ints:
                reader = self._for_reading(in_order=True)
                reader._block_cache.lanes = 1
                return np.concatenate(
                    [reader._lengths(block, field) for block in range(*firsts[file : file + 2])]
                )

            if start < stop:
                lengths[start:stop] = saved_entries(self._file_access, paths[file], "lengths", measure, field)

        for_each_file(fill, len(paths), self._file_access)
        return lengths

    def _lengths(self, block: int, field: str) -> Ints:
        count = int(np.diff(self._index.blocks.starts[block : block + 2])[0])
        try:
            array = self._arrays(block, [field])[field]
        except Damaged:  # With some length, the rows are read later, and the error policy sees them.
            return np.ones(count, np.int64)
        return np.zeros(count, np.int64) if array.null_count == count else values.lengths_of(array)

    def __repr__(self) -> str:
        columns = "" if self._columns is None else f", {self._columns}"
        lanes = "" if self._lanes is None else f", lanes={self._lanes}"
        return f"{type(self).__name__}({self._files!r}{columns}{lanes})"


class TableFormat(Format):
    """What the command does alike for Parquet and Arrow."""

    sidecars, estimable, documents = SIDECARS, False, True

    def fields(self, sample: Any) -> Fields:
        """Hugging Face's image struct is shown as its file, under the column's own name."""
        return flatten({name: file_in(it) if is_file_struct(it) else it for name, it in sample.items()})

    def for_training(self) -> tuple[Source, str | None]:
        return self.source, self.image if self.image and "/" not in self.image else None


def _common_kinds(paths: list[str], schemas: list[Any], wanted: list[str] | None) -> dict[str, Any]:
    """The type of each wanted column. One that has only nulls in some file takes the others' type."""
    names = schemas[0].names if wanted is None else wanted
    kinds: dict[str, tuple[Any, str]] = {}
    for at, (path, schema) in enumerate(zip(paths, schemas, strict=True)):
        if at and schema.equals(schemas[at - 1]):
            continue
        if wanted is None and (odd := set(names) ^ set(schema.names)):
            raise FormatError(
                f"{paths[0]} and {path} have different columns: only one has {some(map(repr, sorted(odd)))}. "
                "Name those that all files have with `columns`."
            )
        for name in names:
            if (count := schema.names.count(name)) > 1:
                raise FormatError(f"{path} has {count} columns named {name!r}. Leave it out of `columns`.")
            if not count:
                other = f", though {paths[0]} has" if at else ""
                raise FormatError(f"{path} has no column {name!r}{other}. It has {some(schema.names, 20)}.")
            kind = schema.field(name).type
            known, where = kinds.setdefault(name, (kind, path))
            if values.value_kind(known) == "null":
                kinds[name] = kind, path
            elif values.value_kind(kind) not in (values.value_kind(known), "null"):
                raise FormatError(
                    f"the column {name!r} is {known} in {where}, but {kind} in {path}. "
                    "Write the files with one schema, or leave the column out of `columns`."
                )
    return {name: kind for name, (kind, _) in kinds.items()}
