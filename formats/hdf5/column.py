"""One field of an HDF5 source, across all of its files."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, read_extents
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.files import take
from headrace.formats.hdf5.layout import NUMBER, OFFSET, SIZE, Layout, Part
from headrace.formats.hdf5.types import Dtype, common, convert
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Ids
from headrace.formats.storage.extents import Extents, groups_of, new_bytes

_Read = Callable[[int, int], Any]

_BAD_ENTRY = "its size or its place is false"


class Column:
    """Reads rows as one plain dtype, whatever each file stores. It keeps no file open, and no data."""

    def __init__(self, parts: Sequence[Part], access: FileAccess) -> None:
        self._access = access
        numbers: dict[Layout, int] = {}
        self._kinds = np.array([numbers.setdefault(part.layout, len(numbers)) for part in parts])
        self._layouts = list(numbers)
        self._paths = PackedStrings(part.path for part in parts)
        self._names = PackedStrings(part.name for part in parts)
        self._spans = np.array([part.span for part in parts])
        self._counts = np.array([part.shape[part.layout.axis] for part in parts])
        self.steps = np.array([part.step for part in parts])
        """For each file, how many rows are best read together."""
        counts = [-(-p.shape[p.layout.axis] // p.span) * prod(p.layout.grid) for p in parts]
        self._firsts = np.array([0, *accumulate(counts)], np.int64)
        # The last entry stands for every chunk that was never written.
        self._chunks = np.hstack([*(part.chunks for part in parts), [[self._firsts[-1]], [0], [0], [0]]])
        self._chunks[NUMBER, :-1] += self._firsts[:-1].repeat([part.chunks.shape[1] for part in parts])
        self._chunks = np.ascontiguousarray(self._chunks)
        self.dtype, self.shape = _common_row_type(
            [part for part in parts if part.shape[part.layout.axis]] or parts[:1]
        )
        widest = max(layout.stored.base.itemsize for layout in self._layouts)
        self.row_bytes = prod(self.shape) * max(widest, self.dtype.itemsize)
        self.ragged = any(layout.stored.hasobject for layout in self._layouts)

    def files(self) -> Iterator[str]:
        """The paths of all the files that hold its data, with repeats."""
        yield from self._paths
        for layout in self._layouts:
            yield from layout.virtual.files() if layout.virtual else ()

    def empty(self, count: int) -> NDArray[Any]:
        """An uninitialized array for `count` rows."""
        shape = count, *self.shape
        if self.dtype.hasobject:
            return np.empty(shape, self.dtype)
        return np.ndarray(shape, self.dtype, new_bytes(prod(shape) * self.dtype.itemsize))

    def rows(self, files: Ids, rows: Ids) -> NDArray[Any]:
        """Row `rows[i]` of file `files[i]`, for each i."""
        if len(self._layouts) == 1:
            return self._rows_of_layout(self._layouts[0], files, rows)
        values = self.empty(len(rows))
        for kind, places in groups_of(self._kinds[files]).items():
            values[places] = self._rows_of_layout(self._layouts[kind], files[places], rows[places])
        return values

    def run(self, file: int, start: int, stop: int) -> NDArray[Any]:
        """Consecutive rows of one file. The result may be read-only."""
        layout, span = self._layouts[self._kinds.item(file)], self._spans.item(file)
        if not layout.direct:
            return convert(self._by_h5py(layout, file, np.arange(start, stop)), self.dtype)
        pieces = []
        for first in range(start - start % span, stop, span):
            begin, end = max(start, first), min(stop, first + span)
            if layout.filters:
                pieces.append(self._decoded(layout, file, first // span, slice(begin - first, end - first)))
            else:
                pieces.append(self._unfiltered(layout, np.array([file]), np.array([begin]), end - begin))
        return convert(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], self.dtype)

    def _rows_of_layout(self, layout: Layout, files: Ids, rows: Ids) -> NDArray[Any]:
        if layout.direct and not layout.filters:
            return convert(self._unfiltered(layout, files, rows, 1), self.dtype)
        values = self.empty(len(rows))
        for file, places in groups_of(files).items():
            if layout.direct:
                numbers, within = np.divmod(rows[places], self._spans[file])
                for number, some in groups_of(numbers).items():
                    found = self._decoded(layout, file, number, within[some])
                    values[places[some]] = convert(found, self.dtype)
            else:
                rising, order = np.unique(rows[places], return_inverse=True)
                values[places] = convert(self._by_h5py(layout, file, rising), self.dtype)[order]
        return values

    def _by_h5py(self, layout: Layout, file: int, rows: Ids) -> NDArray[Any]:
        if not prod(layout.row):
            return self.empty(len(rows))
        if layout.virtual:
            layout.virtual.read_into(values := layout.filled((len(rows), *layout.row)), rows)
        else:
            values = take(self._access, self._paths[file], self._names[file], layout.axis, rows)
        if values.shape != (len(rows), *self.shape):  # The kernel that copies rows checks no bounds.
            raise FormatError(f"{self._names[file]!r} has changed its shape. Make the source again.")
        return values

    def _find(self, layout: Layout, files: Ids, numbers: Ids) -> Ids:
        """The table's entries for every chunk at position `numbers[i]` along the rows of file `files[i]`."""
        tiles = prod(layout.grid)
        wanted = ((self._firsts[files] + numbers * tiles)[:, None] + np.arange(tiles)).ravel()
        places = self._chunks[NUMBER].searchsorted(wanted)
        places[self._chunks[NUMBER, places] != wanted] = -1
        found = self._chunks[:, places]
        if found[SIZE, worst := found[SIZE].argmin()] < 0:
            raise self._damage(files[worst // tiles], found[OFFSET, worst], _BAD_ENTRY)
        return found

    def _damage(self, file: int, offset: int, reason: object) -> FormatError:
        return FormatError(
            f"the chunk of {self._names[file]!r} at byte {offset} of {self._paths[file]} is damaged: "
            f"{reason}. Copy the file again."
        )

    def _unfiltered(self, layout: Layout, files: Ids, rows: Ids, count: int) -> NDArray[Any]:
        """Read `count` rows from each of `rows` on, from unfiltered data. No run may cross two chunks."""
        before, after = layout.tile[: layout.axis], layout.tile[layout.axis :]
        tiles, pieces, piece = prod(layout.grid), prod(before), prod(after) * layout.stored.itemsize
        numbers, within = np.divmod(rows, spans := self._spans[files])
        chunks = self._find(layout, files, numbers)
        steps = (within[:, None] + spans[:, None] * np.arange(pieces)).repeat(tiles, 0)
        written = chunks[SIZE] > 0
        offsets = (chunks[OFFSET, :, None] + steps * piece)[written].ravel()
        owners = files.repeat(tiles)[written].repeat(pieces)
        extents = Extents(self._paths, owners, offsets, np.full(len(offsets), count * piece))
        data = read_extents(extents, self._access).data
        values = data.view(layout.stored).reshape(-1, *before, count, *after)
        if not written.all():
            found, values = values, layout.filled((len(written), *values.shape[1:]))
            values[written] = found
        return _join(layout, np.moveaxis(values, 1 + layout.axis, 1))

    def _decoded(self, layout: Layout, file: int, number: int, rows: slice | Ids) -> NDArray[Any]:
        """Decode the chunks at position `number` along the rows, and return `rows` of them."""
        first, read = self._firsts.item(file), self._access.chunk_reader(self._paths, file)
        if layout.tile == layout.row and (tile := self._tile(layout, file, read, first + number)) is not None:
            found = tile[rows]
            return found if len(found) == len(tile) else found.copy()  # A view would keep the whole chunk.
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        values = layout.filled((count, *layout.row))  # Zeros take no memory until they are written over.
        for index, place in enumerate(np.ndindex(layout.grid), first + number * prod(layout.grid)):
            if (tile := self._tile(layout, file, read, index)) is not None:
                corner = zip(place, layout.tile, strict=True)
                target = values[(slice(None), *(slice(at * n, (at + 1) * n) for at, n in corner))]
                target[...] = tile[rows][tuple(map(slice, target.shape))]
        return values

    def _tile(self, layout: Layout, file: int, read: _Read, number: int) -> NDArray[Any] | None:
        """Decode one chunk, with its rows as the first axis. None if it was never written."""
        from headrace.formats.hdf5.filters import decode  # It loads Numba.

        found, offset, size, skipped = self._chunks[:, bisect_left(self._chunks[NUMBER], number)].tolist()
        axis, span, stored = layout.axis, self._spans.item(file), layout.stored
        if found != number:
            return None
        if size < 0:
            raise self._damage(file, offset, _BAD_ENTRY)
        data = np.frombuffer(read(offset, size), np.uint8)
        try:
            data = decode(data, layout.filters, skipped, span * prod(layout.tile), stored.itemsize)
        except FormatError as error:
            raise self._damage(file, offset, error) from error
        values = np.ndarray((*layout.tile[:axis], span, *layout.tile[axis:]), stored, data)
        return np.moveaxis(values, axis, 0) if axis else values


def _join(layout: Layout, tiles: NDArray[Any]) -> NDArray[Any]:
    """Assemble whole rows from `tiles`, whose axes are (run and chunk, row in the run, the tile's axes)."""
    rank, grid = len(layout.row), layout.grid
    paired = [axis for index in range(rank) for axis in (1 + index, 2 + rank + index)]
    tiles = tiles.reshape(-1, *grid, *tiles.shape[1:]).transpose(0, 1 + rank, *paired)
    padded = tiles.reshape(-1, *(count * size for count, size in zip(grid, layout.tile, strict=True)))
    return padded[(slice(None), *map(slice, layout.row))]


def _common_row_type(parts: Sequence[Part]) -> tuple[Dtype, tuple[int, ...]]:
    """The dtype and the row shape that suit every file. It raises if the files' rows differ."""
    first, dtype = parts[0], parts[0].layout.dtype
    for part in parts:
        try:
            if part.layout.row != first.layout.row:
                raise TypeError
            dtype = common(dtype, part.layout.dtype)
        except TypeError:
            each = [f"{p.name!r} is {p.layout.kind} {p.shape} in {p.path}" for p in (first, part)]
            raise FormatError(
                f"the files' rows differ: {each[0]}, but {each[1]}. Give each kind of file its own source."
            ) from None
    return dtype.base, first.layout.row + dtype.shape
