"""Rows of the data sets in HDF5 files."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.hdf5.index import RowIndex, index_of
from headrace.formats.hdf5.types import to_columns
from headrace.formats.paths import FileSet, Path, digest
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import BlockCache, Blocks
from headrace.formats.storage.stored import Stored


class HDF5(Stored):
    """A dict with one row of each data set. The files' rows follow one another, along `axis`.

    `datasets` is a name, a list of names, or a dict from field to name. A name may be a path into groups.
    Numbers come in native byte order, a compound as a dict, UTF-8 strings as `str`, and others as `bytes`.
    """

    def __init__(
        self,
        files: Path | Iterable[Path],
        datasets: str | Iterable[str] | Mapping[str, str],
        axis: int = 0,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        if not isinstance(axis, int | np.integer) or isinstance(axis, bool):
            raise ValueError(f"axis must be a whole number, not {axis!r}")
        self._file_access = FileAccess(storage_options)
        self._files = FileSet(files, self._file_access)
        self._fields, self._axis = _fields_of(datasets), int(axis)
        self._long_runs = BlockCache()

    @cached_property
    def _index(self) -> RowIndex:
        return index_of(self._files, list(self._fields.values()), self._axis)

    def __len__(self) -> int:
        return int(self._index.starts[-1])

    def files(self) -> Iterable[str]:
        linked = (path for column in self._index.columns.values() for path in column.files())
        return dict.fromkeys([*self._files.paths, *linked])

    def fingerprint(self) -> str:
        names = sorted(name.strip("/") for name in self._fields.values())
        return digest(self._files.fingerprint().encode(), repr((names, self._axis)).encode())

    def blocks(self) -> Blocks | None:
        return self._index.blocks

    def weigh(self, ids: Ids) -> Ids | None:
        columns = [self._index.columns[name] for name in self._fields.values()]
        if any(column.ragged for column in columns):
            return None
        return np.full(len(ids), sum(column.row_bytes for column in columns))

    def for_reading(self, *, in_order: bool) -> Self:
        len(self)  # Before the copy, so that both have one index.
        reader = super().for_reading(in_order=in_order)
        reader._long_runs = BlockCache()
        return reader

    def close(self) -> None:
        super().close()
        self._long_runs.clear()

    def key(self, index: int) -> str | int:
        (file,), (row,) = self._index.place(np.array([index]))
        return f"{self._files.paths[file]}: row {row}"

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        _, columns, _, blocks = self._index
        values = {} if blocks is None else self._from_blocks(blocks, ids)
        for name in columns.keys() - values.keys():
            values[name] = columns[name].rows(*self._index.place(ids))
        fields: dict[str, Columns] = {}
        for field, name in self._fields.items():
            fields[field] = to_columns(values[name], columns[name].dtype)
            if list(self._fields.values()).count(name) > 1:  # A map may change either field in place.
                values[name] = values[name].copy()
        return fields

    def _from_blocks(self, blocks: Blocks, ids: Ids) -> dict[str, NDArray[Any]]:
        from headrace.formats.hdf5.block_reader import BlockReader  # It loads Numba.

        return BlockReader(self._index, blocks, self._cache, self._long_runs, self._in_order).rows(ids)

    def __repr__(self) -> str:
        plain = all(field == name for field, name in self._fields.items())
        axis = f", axis={self._axis}" if self._axis else ""
        return f"HDF5({self._files!r}, {list(self._fields) if plain else self._fields}{axis})"


def _fields_of(datasets: Any) -> dict[str, str]:
    several = isinstance(datasets, Iterable) and not isinstance(datasets, str)
    names = list(datasets.values() if isinstance(datasets, Mapping) else datasets) if several else [datasets]
    if not names or not all(isinstance(name, str) and name and "\0" not in name for name in names):
        raise ValueError(
            f"datasets must be a name, a list of names or a dict from field to name, not {datasets!r}"
        )
    if isinstance(datasets, Mapping):
        return dict(datasets)
    return {str(name): str(name) for name in (sorted(names) if isinstance(datasets, set) else names)}
