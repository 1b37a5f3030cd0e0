"""Reading through h5py: opening files, following links, and assembling virtual data sets."""

import errno
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.types import fix_byte_order
from headrace.formats.source import Ids
from headrace.formats.storage.extents import MAX_RECORD_BYTES

_MAX_LINKS = 16  # As in HDF5.
_NAMES_SHOWN = 50
_ROWS_AT_ONCE = 1024  # HDF5's time for a selection grows with the square of its number of rows.
_FILTERS = {
    **{4: "SZIP", 305: "LZO", 307: "BZip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle"},
    **{32013: "ZFP", 32015: "Zstandard", 32017: "SZ", 32024: "SZ3", 32026: "Blosc2"},
}


@contextmanager
def opened(path: str, access: FileAccess) -> Iterator[Any]:
    """Open the file through a Python file object, so HDF5 takes no lock and shares no state with others.

    HDF5 would use that same object for any file that this one links to, so `dataset_at` and `Virtual` follow
    such links themselves.
    """
    import h5py

    with access.open(path) as stream:
        head, file = stream.read(8), None
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
            if isinstance(error, OSError) and error.filename:
                raise
            raise FormatError(f"{path}: {_explain(error, head)}") from error


def _explain(error: Exception, head: bytes) -> str:
    if "already open for write" in str(error):
        return "it was left open for writing. If nothing is writing it, clear the flag with `h5clear -s`."
    if "signature not found" not in str(error):
        return f"HDF5 cannot read it: {error}. If it is being written, close it first; if not, copy it again."
    if head == b"MATLAB 5":
        return "it is a MAT file from before 7.3, which is not HDF5. Save it again with `save -v7.3`."
    return "it is not an HDF5 file. If it lies among the data, leave it out with a glob such as '*.h5'."


@contextmanager
def dataset_at(file: Any, path: str, name: str, access: FileAccess) -> Iterator[tuple[str, Any]]:
    """Follow `name` from the open `file`, through any links. Yields the last file's path and the data set."""
    import h5py

    with ExitStack() as others:
        node, parts, links = file, name.split("/"), 0
        while parts:
            if (part := parts.pop(0)) in ("", "."):
                continue
            link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None or isinstance(link, h5py.HardLink):
                node = link and node[part]
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise FormatError(f"{path}: the links from {name!r} go round in a circle. Name their target.")
            if isinstance(link, h5py.ExternalLink):
                path = linked_file(path, link.filename, "HDF5_EXT_PREFIX", access)
                node = file = others.enter_context(opened(path, access))
            node, parts = file if link.path.startswith("/") else node, link.path.split("/") + parts
            name = "/".join(parts)
        if not isinstance(node, h5py.Dataset):
            names = list(islice(_names(file, "", set()), _NAMES_SHOWN + 1))
            listed = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", and more" * (len(names) > _NAMES_SHOWN)
            problem = f"there is no data set {name!r}" if node is None else f"{name!r} is a group"
            raise FormatError(f"{path}: {problem}. The file's data sets are: {listed or 'none'}.")
        yield path, node


def _names(group: Any, prefix: str, seen: set[Any]) -> Iterator[str]:
    import h5py

    seen.add(group.id)
    for name in group:
        node = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(node, h5py.Group):
            yield f"{prefix}{name}"
        elif node.id not in seen and name != "#refs#":  # MATLAB keeps the contents of cells in #refs#.
            yield from _names(node, f"{prefix}{name}/", seen)


def linked_file(path: str, target: str, variable: str, access: FileAccess) -> str:
    """Find the file that `path` links to, where HDF5 would look. `variable` names its search path."""
    here, whole = os.path.dirname(path), os.path.isabs(target)
    prefixes = filter(None, os.environ.get(variable, "").replace("${ORIGIN}", here).split(":"))
    folders = [*prefixes, here, os.getcwd(), os.path.dirname(access.identity(path))]
    name = os.path.basename(target) if whole else target
    places = (urls.resolve(os.path.join(os.getcwd(), ""), folder) for folder in folders)
    for candidate in [target] * whole + [urls.resolve(os.path.join(place, ""), name) for place in places]:
        if access.is_file(candidate):
            return candidate
    raise FileNotFoundError(
        errno.ENOENT, f"{path} keeps data in a file that is missing. Put it beside that one", target
    )


def filters_of(dataset: Any) -> list[tuple[int, tuple[int, ...]]]:
    """The number and the settings of each filter, in the order of writing."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[:3:2] for index in range(properties.get_nfilters())]


def load_filters(path: str, name: str, codes: Iterable[int]) -> None:
    """Make sure that HDF5 has these filters, importing hdf5plugin if needed. Each process must call this."""
    from h5py import h5z

    for code in codes:
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5z.filter_avail(code):
            raise FormatError(
                f"{path}: {name!r} needs the filter {_FILTERS.get(code, 'with the number')} ({code}), which "
                "is not installed. `pip install hdf5plugin` has most of them; "
                "for others, set HDF5_PLUGIN_PATH."
            )


def take(
    access: FileAccess, path: str, name: str, axis: int, rows: Ids, box: tuple[slice, ...] = ()
) -> NDArray[Any]:
    """Read `rows`, which are in rising order, and return them along the first axis.

    `name` must contain no link. `box` slices the other axes.
    """
    with opened(path, access) as file:
        dataset = file[name]
        load_filters(path, name, [code for code, _ in filters_of(dataset)])
        box = box or (slice(None),) * dataset.ndim
        cuts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        picks: list[Any] = [slice(rows[start], rows[end - 1] + 1) for start, end in pairwise(cuts)]
        if len(picks) > 1 and dataset.dtype.hasobject:  # Here a call costs more than a row, so make few.
            picks = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
        pieces = [np.moveaxis(dataset[(*box[:axis], pick, *box[axis + 1 :])], axis, 0) for pick in picks]
        stored = dataset.dtype.base
    return fix_byte_order(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], stored)


Box = tuple[range, ...]


class _Mapping(NamedTuple):
    """One part of a virtual data set: the box `source` of another data set appears at `target`."""

    path: str
    name: str
    source: Box
    target: Box
    axis: int | None
    """The source's axis that runs along the rows. If None, the whole box is read and reshaped."""


class Virtual:
    """A virtual data set, read from its sources. HDF5 itself gives fill values if it cannot open a source.

    `step` is how many rows are best read together.
    """

    def __init__(self, path: str, dataset: Any, axis: int, access: FileAccess) -> None:
        self._access = access
        self._title, self._mappings, self.step = f"{path}: the virtual data set {dataset.name!r}", [], 1
        properties = dataset.id.get_create_plist()
        targets = [properties.get_virtual_vspace(index) for index in range(properties.get_virtual_count())]
        # Refuse unlimited mappings first. Asking for the shape would make HDF5 open their sources.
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
        rows_at_once = len(rows) if axis is None else min(source.chunks[axis], len(rows)) if codes else 1
        if prod(source.chunks or ()) * source.dtype.itemsize > MAX_RECORD_BYTES:
            raise self._refuse(f"draws on {path}, whose chunks are over {MAX_RECORD_BYTES >> 30} GiB")
        if rows_at_once > 1:
            self.step = max(self.step, rows_at_once * rows.step)
        return _Mapping(path, source.name, box, target, axis)

    def files(self) -> list[str]:
        """The paths of its sources, with repeats."""
        return [mapping.path for mapping in self._mappings]

    def read_into(self, values: NDArray[Any], rows: Ids) -> None:
        """Fill the parts of `values` that the sources cover. `rows` are in rising order."""
        firsts, ends = rows.searchsorted(self._bounds)
        for index in np.flatnonzero(firsts < ends).tolist():
            path, name, source, target, axis = self._mappings[index]
            span = target[self._axis]
            places, remainders = np.divmod(rows[firsts[index] : ends[index]] - span.start, span.step)
            if not len(hits := np.flatnonzero(remainders == 0)):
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
