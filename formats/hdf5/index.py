"""The index of an HDF5 source: how many rows each file has, and the blocks that they are shuffled in."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from headrace.formats.access import FileAccess, FileSet
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.column import Column
from headrace.formats.hdf5.files import dataset_at, opened
from headrace.formats.hdf5.layout import Part, inspect_dataset
from headrace.formats.indexed import progress
from headrace.formats.source import Ids
from headrace.formats.storage.blocks import Blocks

_log = logging.getLogger("headrace")


class RowIndex(NamedTuple):
    """What an HDF5 source knows of its files."""

    starts: Ids
    """The id of each file's first row, and then the number of rows."""
    columns: dict[str, Column]
    in_blocks: list[str]
    """The columns that are read by blocks."""
    blocks: Blocks | None

    def place(self, ids: Ids) -> tuple[Ids, Ids]:
        """The file number of each id, and its row in that file."""
        files = self.starts.searchsorted(ids, "right") - 1
        return files, ids - self.starts[files]


def index_of(files: FileSet, names: Sequence[str], axis: int) -> RowIndex:
    """Open each file once, and inspect the data sets `names`."""
    # Sorted, since the blocks must not depend on the order in which the data sets were named.
    parts: dict[str, list[Part]] = {name: [] for name in sorted(names)}
    counts: list[int] = []
    with progress(f"Opening {files!r}", len(files.paths)) as show:
        for path in files.paths:
            _add_parts(parts, path, axis, files.access)
            counts.append(_count_rows(path, {name: parts[name][-1].shape for name in names}, axis))
            show(len(counts), counts)
    starts = np.array([0, *accumulate(counts)], np.int64)
    columns = {name: Column(found, files.access) for name, found in parts.items()}
    in_blocks = [name for name, column in columns.items() if column.steps.max() > 1 and not column.ragged]
    blocks = _blocks_of([columns[name] for name in in_blocks], starts, repr(files)) if in_blocks else None
    return RowIndex(starts, columns, in_blocks, blocks)


def _add_parts(parts: dict[str, list[Part]], path: str, axis: int, access: FileAccess) -> None:
    with opened(path, access) as file:
        for name, found in parts.items():
            with dataset_at(file, path, name, access) as (holder, dataset):
                found.append(inspect_dataset(holder, dataset, axis, access))


def _count_rows(path: str, shapes: dict[str, tuple[int, ...]], axis: int) -> int:
    count, *others = {shape[axis] for shape in shapes.values()}
    if others:
        listed = ", ".join(f"{name!r} is {shape}" for name, shape in shapes.items())
        raise FormatError(
            f"{path}: the data sets differ in their number of rows, along axis {axis}: {listed}. "
            "Leave out those that do not belong, or give the `axis` that their rows run along."
        )
    return count


_MB = 1 << 20
_MIN_BLOCK_BYTES = 4096  # About the overhead of caching a block, however small.
_MAX_BLOCK_BYTES = 32 * _MB  # A shuffle window holds twice this, and two windows are cached.
_MAX_BLOCKS = 1 << 25
_MANY_PIECES = 4
_REMEDY = "Change the chunks with `h5repack -l CHUNK=...`, to about 1 MB of whole rows."


def _blocks_of(columns: Sequence[Column], starts: Ids, title: str) -> Blocks:
    """Cut the rows into blocks that follow the chunks of the widest column. Saved states depend on the cuts.

    `starts` has the id of each file's first row.
    """
    counts, widest = np.diff(starts), max(columns, key=lambda column: column.row_bytes)
    row_bytes = sum(column.row_bytes for column in columns)
    steps = np.where(widest.steps > 1, widest.steps, max(_MB // row_bytes, 1))
    # Another column's longer chunk may be inflated once per block. Grow blocks until that is half the work.
    longer = sum(np.where(column.steps > steps, column.steps * column.row_bytes, 0) for column in columns)
    steps = np.minimum(steps * np.maximum(longer // (steps * row_bytes), 1), np.maximum(counts, 1))
    # A block that is too large is cut into pieces, and each piece inflates the same chunks again.
    pieces = -(-steps // max(_MAX_BLOCK_BYTES // row_bytes, 1))
    lengths = -(-steps // pieces)
    if (total := int((-(-counts // steps) * pieces).sum())) > _MAX_BLOCKS:
        raise FormatError(
            f"{title}: its rows lie in {total} blocks, over the limit of {_MAX_BLOCKS}. {_REMEDY}"
        )
    if pieces.max() >= _MANY_PIECES:
        _log.warning(
            "%s will be slow: a chunk spans too many rows to hold, so it is inflated %d times an epoch. %s",
            *(title, pieces.max(), _REMEDY),
        )
    firsts = []
    for start, stop, step, length in zip(starts[:-1], starts[1:], steps, lengths, strict=True):
        cuts = np.add.outer(np.arange(start, stop, step), np.arange(0, step, length))
        firsts.append(cuts[cuts < stop])
    size = max(int(lengths.max()) * row_bytes, _MIN_BLOCK_BYTES)
    return Blocks(
        np.concatenate([*firsts, starts[-1:]]),
        max(min(32, 2 * _MAX_BLOCK_BYTES // size), 16 * _MB // size, 2),
    )
