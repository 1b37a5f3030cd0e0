"""Rows of the data sets in HDF5 files."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.blocks import blocks_of
from headrace.formats.hdf5.column import Column
from headrace.formats.hdf5.files import dataset_at, opened
from headrace.formats.hdf5.layout import Part, survey
from headrace.formats.hdf5.types import to_columns
from headrace.formats.paths import FileSet, Path, digest
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import BlockCache, Blocks
from headrace.formats.storage.progress import progress
from headrace.formats.storage.stored import Stored

_BLOCKS_IN_ORDER = 8
_LONG_RUN_BYTES = 1 << 20


class _Index(NamedTuple):
    starts: Ids
    """The id of each file's first row, and then the number of rows."""
    columns: dict[str, Column]
    together: list[str]
    """The columns that are read by blocks."""
    blocks: Blocks | None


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
        self._long_runs = BlockCache()  # Small chunks that span several blocks, as those of labels often do.

    @cached_property
    def _index(self) -> _Index:
        # Sorted, since the blocks must not depend on the order in which the data sets were named.
        parts: dict[str, list[Part]] = {name: [] for name in sorted(self._fields.values())}
        counts: list[int] = []
        with progress(f"Opening {self._files!r}", len(self._files.paths)) as show:
            for path in self._files.paths:
                counts.append(self._survey(path, parts))
                show(len(counts), counts)
        starts = np.array([0, *accumulate(counts)], np.int64)
        columns = {name: Column(found, self._file_access) for name, found in parts.items()}
        together = [name for name, column in columns.items() if column.steps.max() > 1 and not column.ragged]
        blocks = blocks_of([columns[n] for n in together], starts, repr(self._files)) if together else None
        return _Index(starts, columns, together, blocks)

    def _survey(self, path: str, parts: dict[str, list[Part]]) -> int:
        """Add a file's parts, and count its rows."""
        access = self._file_access
        with opened(path, access) as file:
            for name, found in parts.items():
                with dataset_at(file, path, name, access) as (holder, dataset):
                    found.append(survey(holder, dataset, self._axis, access))
        shapes = {name: parts[name][-1].shape for name in self._fields.values()}
        count, *others = {shape[self._axis] for shape in shapes.values()}
        if others:
            listed = ", ".join(f"{name!r} is {shape}" for name, shape in shapes.items())
            raise FormatError(
                f"{path}: the data sets differ in their number of rows, along axis {self._axis}: {listed}. "
                "Leave out those that do not belong, or give the `axis` that their rows run along."
            )
        return count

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
        reader = super().for_reading(in_order=in_order)
        reader._long_runs = BlockCache()
        for column in self._index.columns.values():
            column.checked = {}
        return reader

    def close(self) -> None:
        super().close()
        self._long_runs.clear()

    def _place(self, ids: Ids) -> tuple[Ids, Ids]:
        """The file of each, and its row there."""
        files = self._index.starts.searchsorted(ids, "right") - 1
        return files, ids - self._index.starts[files]

    def key(self, index: int) -> str | int:
        (file,), (row,) = self._place(np.array([index]))
        return f"{self._files.paths[file]}: row {row}"

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        _, columns, _, blocks = self._index
        values = {} if blocks is None else self._from_blocks(blocks, ids)
        for name in columns.keys() - values.keys():
            values[name] = columns[name].rows(*self._place(ids))
        fields: dict[str, Columns] = {}
        for field, name in self._fields.items():
            fields[field] = to_columns(values[name], columns[name].dtype)
            if list(self._fields.values()).count(name) > 1:  # A map may change either field in place.
                values[name] = values[name].copy()
        return fields

    def _from_blocks(self, blocks: Blocks, ids: Ids) -> dict[str, NDArray[Any]]:
        from headrace.formats.hdf5.gather import gather  # It loads Numba.

        columns, make = self._index.columns, partial(self._block, blocks)
        values = {name: columns[name].empty(len(ids)) for name in self._index.together}
        numbers = blocks.starts.searchsorted(ids, "right") - 1
        distinct, within = np.unique(numbers), ids - blocks.starts[numbers]
        capacity = min(blocks.window, _BLOCKS_IN_ORDER) if self._in_order else 2 * blocks.window
        read = np.zeros(len(ids), bool)
        for first in range(0, len(distinct), capacity):  # No more blocks are held than the cache would hold.
            found = dict(self._cache.each(distinct[first : first + capacity].tolist(), make, capacity))
            if good := sorted(number for number, block in found.items() if block):
                which = (known := np.array(good)).searchsorted(numbers)
                (places,) = (known.take(which, mode="clip") == numbers).nonzero()
                read[places], which, rows = True, which[places], within[places]
                for name, target in values.items():
                    gather(target, places, [found[number][name] for number in good], which, rows)
            del found
        if not read.all():  # Alone, the good rows of a damaged block get by.
            for name, target in values.items():
                target[~read] = columns[name].rows(*self._place(ids[~read]))
        return values

    def _block(self, blocks: Blocks, number: int) -> dict[str, Any]:
        """A run of each column, or nothing if a chunk is damaged."""
        from headrace.formats.hdf5.gather import Run

        start, stop = blocks.starts[number : number + 2].tolist()
        file = int(self._index.starts.searchsorted(start, "right")) - 1
        span = start - int(self._index.starts[file]), stop - int(self._index.starts[file])
        try:
            return {name: Run(self._run(name, file, *span, blocks.window)) for name in self._index.together}
        except FormatError:
            return {}

    def _run(self, name: str, file: int, start: int, stop: int, capacity: int) -> NDArray[Any]:
        column, starts = self._index.columns[name], self._index.starts
        step, count = int(column.steps[file]), int(starts[file + 1] - starts[file])
        firsts = range(start - start % step, stop, step)
        if step <= stop - start or step * column.row_bytes > _LONG_RUN_BYTES or stop - start == count:
            return column.run(file, start, stop)

        def read(key: tuple[str, int, int]) -> NDArray[Any]:
            return column.run(file, key[2], min(key[2] + step, count))

        runs = dict(self._long_runs.each([(name, file, first) for first in firsts], read, capacity))
        return np.concatenate([runs[name, file, at][max(start - at, 0) : stop - at] for at in firsts])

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
