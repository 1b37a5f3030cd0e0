"""Virtual data sets. We put them together, since HDF5 gives fill values for a file that it cannot open."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.files import dataset_at, filters_of, linked_file, load_filters, opened, take
from headrace.formats.source import Ids
from headrace.formats.storage.extents import MAX_RECORD_BYTES

Box = tuple[range, ...]


class _Mapping(NamedTuple):
    path: str
    name: str
    source: Box
    target: Box
    axis: int | None
    """The source's axis that runs along the rows. With none, the box is read whole, and reshaped."""


class Virtual:
    """Where the parts of a virtual data set are. `step` is how many of its rows are read together."""

    def __init__(self, path: str, dataset: Any, axis: int, access: FileAccess) -> None:
        self._access = access
        self._title, self._mappings, self.step = f"{path}: the virtual data set {dataset.name!r}", [], 1
        properties = dataset.id.get_create_plist()
        targets = [properties.get_virtual_vspace(index) for index in range(properties.get_virtual_count())]
        # Before the shape is asked for: HDF5 would open the sources of one that has no end.
        boxes = [self._box(space, space.shape) for space in targets]
        self._axis = axis % max(dataset.ndim, 1)
        for index, target in enumerate(boxes):
            if not target or not all(target):
                continue
            file = properties.get_virtual_filename(index).replace("%%", "%")
            file = path if file == "." else linked_file(path, file, "HDF5_VDS_PREFIX", access)
            name = properties.get_virtual_dsetname(index).replace("%%", "%")
            with opened(file, access) as other, dataset_at(other, file, name, access) as (file, source):
                space = properties.get_virtual_srcspace(index)
                self._mappings.append(self._map(file, source, space, target))
        rows = [mapping.target[self._axis] for mapping in self._mappings]
        self._bounds = np.array([(span[0], span[-1] + 1) for span in rows], np.int64).reshape(-1, 2).T

    def _refuse(self, reason: str) -> FormatError:
        return FormatError(f"{self._title} {reason}. Give its source files as `files`, or copy its values.")

    def _box(self, space: Any, shape: tuple[int, ...]) -> Box:
        from h5py import h5s

        if (kind := space.get_select_type()) in (h5s.SEL_ALL, h5s.SEL_NONE):
            return tuple(range(size if kind == h5s.SEL_ALL else 0) for size in shape)
        if kind != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
            raise self._refuse("maps a selection that is not a slice")
        box = []
        for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
            if h5s.UNLIMITED in (count, block):
                raise self._refuse("has an unlimited mapping")
            if count > 1 and block not in (1, stride):
                raise self._refuse("maps a selection that is not a slice")
            box.append(range(start, start + (count - 1) * stride + block, stride if block == 1 else 1))
        return tuple(box)

    def _map(self, path: str, source: Any, space: Any, target: Box) -> _Mapping:
        if source.is_virtual or not source.shape:
            raise self._refuse(f"draws on {source.name!r} of {path}, which is a scalar or is virtual too")
        box = self._box(space, source.shape)
        sizes, wanted = [*map(len, box)], [*map(len, target)]
        inside = len(box) == source.ndim and all(s.stop <= n for s, n in zip(box, source.shape, strict=True))
        if not inside or prod(sizes) != prod(wanted):
            raise self._refuse(f"does not fit {source.name!r} of {path}, whose shape is {source.shape}")
        load_filters(path, source.name, codes := [code for code, _ in filters_of(source)])
        rows, before = target[self._axis], prod(wanted[: self._axis])
        axis = next(
            (a for a, size in enumerate(sizes) if (size, prod(sizes[:a])) == (len(rows), before)), None
        )
        together = len(rows) if axis is None else min(source.chunks[axis], len(rows)) if codes else 1
        if prod(source.chunks or ()) * source.dtype.itemsize > MAX_RECORD_BYTES:
            raise self._refuse(f"draws on {path}, whose chunks are over {MAX_RECORD_BYTES >> 30} GiB")
        if together > 1:
            self.step = max(self.step, together * rows.step)
        return _Mapping(path, source.name, box, target, axis)

    def files(self) -> list[str]:
        """Those that it draws on, with repeats."""
        return [mapping.path for mapping in self._mappings]

    def read_into(self, values: NDArray[Any], rows: Ids) -> None:
        """Fill in what is mapped of `rows`, which are in rising order."""
        firsts, ends = rows.searchsorted(self._bounds)
        for index in np.flatnonzero(firsts < ends).tolist():
            path, name, source, target, axis = self._mappings[index]
            span = target[self._axis]
            places, apart = np.divmod(rows[firsts[index] : ends[index]] - span.start, span.step)
            if not len(hits := np.flatnonzero(apart == 0)):
                continue
            others, places = target[: self._axis] + target[self._axis + 1 :], places[hits]
            if axis is None:
                whole = take(self._access, path, name, 0, np.array(source[0]), _slices(source))
                found = np.moveaxis(whole.reshape([*map(len, target)]), self._axis, 0)[places]
            else:
                wanted = source[axis].start + source[axis].step * places
                found = take(self._access, path, name, axis, wanted, _slices(source))
            shape = len(hits), *map(len, others), *values.shape[len(target) :]
            values[(firsts[index] + hits, *_slices(others))] = found.reshape(shape)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in box)
