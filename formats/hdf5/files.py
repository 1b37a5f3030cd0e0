"""All that goes through h5py: opening a file, following links, and reading what we do not decode."""

import errno
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.errors import FormatError
from headrace.formats.hdf5.types import mend_byte_order
from headrace.formats.source import Ids

_MAX_LINKS = 16  # As in HDF5.
_NAMES_SHOWN = 50
_ROWS_AT_ONCE = 1024  # A selection takes HDF5 time that grows with the square of its parts.
_FILTERS = {
    **{4: "SZIP", 305: "LZO", 307: "BZip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle"},
    **{32013: "ZFP", 32015: "Zstandard", 32017: "SZ", 32024: "SZ3", 32026: "Blosc2"},
}


@contextmanager
def opened(path: str, access: FileAccess) -> Iterator[Any]:
    """The file, through a Python file object: HDF5 then takes no lock, and shares nothing with other handles.

    It would also take that object for every file that this one names, so we follow such names ourselves.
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
    """The path of the file that holds the data set `name` of the open `file`, and the data set."""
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
        elif node.id not in seen and name != "#refs#":  # There MATLAB hides the contents of cells.
            yield from _names(node, f"{prefix}{name}/", seen)


def linked_file(path: str, target: str, variable: str, access: FileAccess) -> str:
    """Where the file is that `path` names as `target`. It is sought where HDF5 would look."""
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
    """Each process that reads needs to do this."""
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
    """Rows in rising order, as the first axis. `name` passes no link. `box` limits the other axes."""
    with opened(path, access) as file:
        dataset = file[name]
        load_filters(path, name, [code for code, _ in filters_of(dataset)])
        box = box or (slice(None),) * dataset.ndim
        cuts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        picks: list[Any] = [slice(rows[start], rows[end - 1] + 1) for start, end in pairwise(cuts)]
        if len(picks) > 1 and dataset.dtype.hasobject:  # For these, each call costs more than a row does.
            picks = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
        pieces = [np.moveaxis(dataset[(*box[:axis], pick, *box[axis + 1 :])], axis, 0) for pick in picks]
        stored = dataset.dtype.base
    return mend_byte_order(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], stored)
