"""Inspecting one data set: the type and shape of its rows, and where they are stored."""

from array import array
from math import prod
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.files import Virtual, filters_of, load_filters
from headrace.formats.hdf5.types import BYTES_MARK, Dtype, describe, make_blank, object_dtype, plain
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
NUMBER, OFFSET, SIZE = range(3)
"""The rows of a table that has a column for each chunk. A fourth row has each chunk's skipped filters.

A size of -1 marks a chunk whose recorded size or offset is impossible.
"""

_MAX_BYTES, _MAX_CROSSED_BYTES = 1 << 50, 4 << 30
# These decide the blocks of data that is not compressed, so saved states depend on them.
_SHORT_PIECE, _RUN_BYTES, _MAX_RUN_BYTES = 512, 1 << 20, 32 << 20


class Layout(NamedTuple):
    """How a data set is stored, in terms that many files can share. A contiguous one counts as one chunk."""

    stored: Dtype
    dtype: Dtype
    kind: str
    """`dtype` in words. It tells layouts apart, since NumPy finds all object dtypes equal."""
    axis: int
    row: tuple[int, ...]
    """The shape of a row."""
    tile: tuple[int, ...]
    """The shape of the part of a row that one chunk holds."""
    filters: tuple[int, ...]
    fill: bytes
    direct: bool
    """Whether the data is read straight from the file, without h5py."""
    virtual: Virtual | None

    @property
    def grid(self) -> tuple[int, ...]:
        """How many chunks a row crosses, along each axis."""
        return tuple(-(-size // max(tile, 1)) for size, tile in zip(self.row, self.tile, strict=True))

    def filled(self, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
        """An array of the stored dtype that holds the fill value."""
        values = np.zeros(shape, self.stored)
        if self.stored.hasobject:
            make_blank(values, self.dtype.base)
        if self.fill:
            values[...] = np.frombuffer(self.fill, self.stored)[0]
        return values


class Part(NamedTuple):
    """One file's data set for a field. `path` and `name` are those after following any links."""

    path: str
    name: str
    shape: tuple[int, ...]
    layout: Layout
    span: int
    """The number of rows in a chunk."""
    step: int
    """The number of rows that are best read together."""
    chunks: Ids


def inspect_dataset(path: str, dataset: Any, axis: int, access: FileAccess) -> Part:
    """Gather what is needed to read an open data set later. It raises if the data set is over a limit."""
    title, stored = f"{path}: {dataset.name!r}", dataset.dtype
    virtual = Virtual(path, dataset, axis, access) if dataset.is_virtual else None
    shape = dataset.shape or ()
    if "MATLAB_empty" in dataset.attrs:
        raise FormatError(f"{title} is an empty MATLAB array, with no rows. Leave it out.")
    if not -len(shape) <= axis < len(shape):
        raise FormatError(f"{title} has the shape {shape}, with no axis {axis} for rows. Check `axis`.")
    try:
        dtype = object_dtype(bytes) if stored.hasobject and BYTES_MARK in dataset.attrs else plain(stored)
    except FormatError as error:
        raise FormatError(f"{title} {error}") from None
    axis, chunk, filters = axis % len(shape), dataset.chunks or shape, filters_of(dataset)
    codes = tuple(code for code, _ in filters)
    load_filters(path, dataset.name, codes)
    row, tile, span = shape[:axis] + shape[axis + 1 :], chunk[:axis] + chunk[axis + 1 :], max(chunk[axis], 1)
    layout = Layout(stored, dtype, describe(dtype), axis, row, tile, codes, _fill(dataset), False, virtual)
    step = min(_step(layout, span), max(shape[axis], 1))
    crossed = MAX_RECORD_BYTES if virtual else _MAX_CROSSED_BYTES  # A mapping may have to be read whole.
    if (
        max(prod(row), prod(chunk) if codes else 0) * stored.itemsize > MAX_RECORD_BYTES
        or step * prod(row) * stored.itemsize > crossed
        or max(prod(shape) * stored.itemsize, *shape) > _MAX_BYTES
    ):
        raise FormatError(
            f"{title} has the shape {shape} and chunks of {dataset.chunks}. That is over the limit of "
            f"{MAX_RECORD_BYTES >> 30} GiB for a row or a chunk, {crossed >> 30} GiB for the chunks "
            "that a row crosses, or 1 PiB in all. "
            "Check `axis`, or make chunks of fewer rows with `h5repack -l CHUNK=...`."
        )
    table = (
        _chunks(access.contents(path, here=True), dataset, layout, chunk)
        if _decodable(dataset, layout, filters)
        else None
    )
    layout = layout._replace(direct=table is not None)
    return Part(path, dataset.name, shape, layout, span, step, _table([]) if table is None else table)


def _step(layout: Layout, span: int) -> int:
    """The number of rows that are best read together."""
    if layout.stored.hasobject or not prod(layout.row):  # Filters see only pointers to objects.
        return 1
    if layout.virtual or layout.filters:
        return layout.virtual.step if layout.virtual else span
    row, piece = (prod(sizes) * layout.stored.itemsize for sizes in (layout.row, layout.tile[layout.axis :]))
    if piece >= min(row, _SHORT_PIECE):
        return 1
    # A row is stored in short pieces, each beside the next row's, so read many rows at once.
    return max(min(max(_RUN_BYTES // row, _SHORT_PIECE // piece), _MAX_RUN_BYTES // row, span), 1)


def _fill(dataset: Any) -> bytes:
    from h5py import h5d

    given = dataset.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if not given or dataset.dtype.hasobject or dataset.dtype.subdtype:
        return b""
    return np.array(dataset.fillvalue, dataset.dtype).tobytes()


def _decodable(dataset: Any, layout: Layout, filters: list[tuple[int, tuple[int, ...]]]) -> bool:
    """Whether the stored bytes can be decoded without h5py."""
    from h5py import h5d, h5t

    properties, stored = dataset.id.get_create_plist(), layout.stored
    return (
        properties.get_layout() in (h5d.CONTIGUOUS, h5d.CHUNKED)
        and not (properties.get_external_count() or stored.hasobject or stored.subdtype or 0 in layout.row)
        and all(c in (DEFLATE, FLETCHER32) or (c, s) == (SHUFFLE, (stored.itemsize,)) for c, s in filters)
        # Some HDF5 types have no exact NumPy match, such as 12-bit integers and strings padded with spaces.
        and dataset.id.get_type() == h5t.py_create(stored, logical=True)
    )


def _table(entries: Any, width: int = 4) -> Ids:
    return np.asarray(entries, np.uint64).view(np.int64).reshape(-1, width).T


def _chunks(contents: Contents, dataset: Any, layout: Layout, chunk: tuple[int, ...]) -> Ids | None:
    """The table of the chunks that were written, or None if HDF5 cannot list them reliably.

    The chunks that one row crosses have consecutive numbers.
    """
    shape, size, entries = dataset.shape, prod(chunk) * layout.stored.itemsize, array("Q")
    if not dataset.chunks:
        written = dataset.id.get_storage_size() and size
        table = _table([0, dataset.id.get_offset(), size, 0] if written else [])
    # HDF5 can misplace the chunks that it lists, when the one axis that may grow is not the first.
    elif hasattr(dataset.id, "chunk_iter") and (dataset.maxshape.count(None) != 1 or not dataset.maxshape[0]):
        dataset.id.chunk_iter(
            lambda c: entries.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset))
        )
        found = _table(entries, 3 + len(shape))
        found = found[:, (found[3:].view(np.uint64) < np.array(shape, np.uint64)[:, None]).all(0)]
        if (base := _base_address(contents, dataset, found)) is None:
            return None
        found[0] += base
        # HDF5 may leave the chunks at the edge unfiltered. h5py cannot tell, so look for their plain size.
        overhang = (found[3:] + np.array(chunk)[:, None] > np.array(shape)[:, None]).any(0)
        if layout.filters and (overhang & (found[1] == size) & (found[2] == 0)).any():
            return None
        places = list(found[3:] // np.array(chunk)[:, None])
        numbers = places.pop(layout.axis)
        for place, count in zip(places, layout.grid, strict=True):
            numbers = numbers * count + place
        table = np.vstack([numbers, found[:3]])[:, numbers.argsort()]
    else:
        return None
    least, most = (1, 2 * size + 1024) if layout.filters else (size, size)
    room = contents.size() - table[OFFSET]
    table[SIZE, (table[OFFSET] < 0) | (table[SIZE] < least) | (table[SIZE] > room.clip(max=most))] = -1
    return table


def _base_address(contents: Contents, dataset: Any, found: Ids) -> int | None:
    """What to add to the chunks' addresses, found by comparing the first chunk's bytes. None if unclear.

    HDF5 1.10.10 to 1.14.3 leave the user block out of the addresses, and every MATLAB file has a user block.
    """
    if not (block := dataset.file.userblock_size) or not found.size:
        return 0
    offset, size, _, *corner = found[:, 0].tolist()
    if not (offset >= 0 and 0 < size <= contents.size() - offset):
        return None
    _, stored = dataset.id.read_direct_chunk(tuple(corner))
    bases = [base for base in (0, block) if contents.read(offset + base, size) == stored]
    return bases[0] if len(bases) == 1 else None
