"""Rows of the data sets in HDF5 files."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, FileSet, FileStamps, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.description import Format, counted, some
from headrace.formats.errors import Error
from headrace.formats.hdf5.index import RowIndex, index_of
from headrace.formats.hdf5.types import to_columns
from headrace.formats.paths import Path, digest
from headrace.formats.source import Ids, Source, keeps_samples
from headrace.formats.storage.blocks import BlockCache, Blocks


class HDF5(Source):
    """A sample is a dict with one row of each data set. The files' rows follow one another.

    Numbers come in native byte order, a compound as a dict, UTF-8 strings as `str`, and others as `bytes`.

    Args:
        files: A path, a URL, a glob, a folder or a list of them.
        datasets: A name, a list of names, or a dict from field to name. A name may be a path into groups.
        axis: The axis that the rows lie along.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: If `datasets` or `axis` is none of those.
        FormatError: On first use, if a file is not HDF5, lacks a data set, or the row counts differ.

    Example:
        >>> with formats.HDF5Writer("points.h5") as writer:
        ...     writer.write({"xy": np.array([[1, 2], [3, 4]])})
        >>> formats.HDF5("points.h5", {"point": "xy"})[1]
        {'point': array([3, 4])}
    """

    stateless = immutable = fresh_columns = True

    def __init__(
        self,
        files: Path | Iterable[Path],
        datasets: str | Iterable[str] | Mapping[str, str],
        axis: int = 0,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache, self._in_order = BlockCache(), False  # `_cache` is unused, but caches' names hold it.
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

    def data_files(self) -> Iterable[str]:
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

    def _for_reading(self, *, in_order: bool) -> Self:
        len(self)  # Build the index before the copy is made, so that both share it.
        reader = super()._for_reading(in_order=in_order)
        reader._in_order, reader._long_runs = in_order, BlockCache()
        return reader

    def _end_reading(self) -> None:
        super()._end_reading()
        self._long_runs.clear()

    def _file_stamps(self) -> FileStamps:
        stamps, own = super()._file_stamps(), list(self._files.paths)
        has_links = any(list(column.files()) != own for column in self._index.columns.values())
        if has_links or len(stamps.paths) != len(own) or not keeps_samples(self):
            return stamps
        return stamps._replace(files_of=lambda ids: self._index.place(ids)[0])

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

        return BlockReader(self._index, blocks, self._block_cache, self._long_runs, self._in_order).rows(ids)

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


class Hdf5Format(Format):
    """Reads the data sets of the first file that share a row count."""

    name = "hdf5"
    signature = rb"(|.{512}|.{1024}|.{2048}|.{4096}|.{8192})\x89HDF\r\n\x1a\n"  # After any user block.

    def open(self) -> Source:
        """The row count is that of the image or the label, if one is named, or else has the most values."""
        # "/images" and "images" are one data set, and the source's fields have the second name.
        self.image, self.label = (name and name.strip("/") for name in (self.image, self.label))
        shapes, sizes = _shapes_in(file := self.files[0]), Counter[int]()
        for shape in filter(None, shapes.values()):
            sizes[shape[0]] += math.prod(shape)
        if not sizes:
            raise Error(
                f"{file} has no data set with rows of values. It has only: {some(shapes) or 'groups'}"
            )
        named = [shapes[name][0] for name in (self.image, self.label) if name and shapes.get(name)]
        rows = named[0] if named else max(sizes, key=sizes.__getitem__)
        if others := [name for name, shape in shapes.items() if shape[:1] != (rows,)]:
            self.notes.append(
                f"passing over the data sets that are not {counted(rows, 'row')} of values: {some(others)}. "
                "Name one with --image or --label to read those of its length."
            )
        self._datasets = [name for name in shapes if name not in others]
        return HDF5(self.files, self._datasets)

    def verify_files(self) -> None:
        """Labels that were passed over, for their count or their file, leave some image without one."""
        for file in self.files if self.label is None and self.image is not None else ():
            for name, shape in _shapes_in(file).items():
                is_label = name.lower().rpartition("/")[2] in ("label", "labels")
                if is_label and shape and name not in self._datasets:
                    raise Error(
                        f"not every image has a label: {file} has {counted(shape[0], 'row')} of {name!r}, "
                        f"for {counted(len(self.source), 'image')} in all. See --label."
                    )


def _shapes_in(file: str) -> dict[str, tuple[int, ...]]:
    """The shape of each data set. It is empty for a data set that has no rows of values."""
    import h5py

    shapes = dict[str, tuple[int, ...]]()

    def visit(name: str | bytes, _: Any) -> None:
        item = opened.get(name)
        if isinstance(item, h5py.Dataset) and isinstance(name, str) and not name.startswith("#refs#"):
            has_values = not h5py.check_ref_dtype(item.dtype) and "MATLAB_empty" not in item.attrs
            shapes[name] = item.shape if item.shape and has_values else ()

    try:
        with h5py.File(file, "r", locking=False) as opened:
            opened.visititems_links(visit)
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"{file} cannot be read as HDF5: {error}") from None
    return shapes
