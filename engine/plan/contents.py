"""A hash of a small sample of a source's contents, by which a state knows other data of the same size.

States hold it, so what is sampled and how it is hashed must not change. It must be the same in every process,
and when the data moves to another folder or to a bucket.
"""

import dataclasses
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from headrace.channels.chunk import is_tensor
from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.arrays import Arrays
from headrace.formats.errors import Error
from headrace.formats.image_folder import ImageFolder
from headrace.formats.image_list import ImageList
from headrace.formats.paths import FileSet, digest
from headrace.formats.source import Extent, Source
from headrace.plan import recipe as r

_ITEMS, _PARTS, _DEPTH, _CHARACTERS = 32, 8, 4, 1024
_FILES, _PIECES, _PIECE_BYTES = 8, 24, 1024
_sampled: weakref.WeakKeyDictionary[FileAccess, str] = weakref.WeakKeyDictionary()


def sample_contents(recipe: r.Recipe) -> str:
    """Empty for a stream or a data set of the user's, whose samples may be costly or random. It blocks."""
    try:
        return _of_source(recipe.source)
    except (OSError, Error):  # Reading reports it, and a file that is mended later must not cost the state.
        return ""


def _of_source(source: Any) -> str:
    if isinstance(source, r.Mixture):
        parts = [_of_source(recipe.source) for recipe in source.recipes]
        return digest(*map(str.encode, parts)) if any(parts) else ""
    if isinstance(source, Arrays):
        return _of_values([array for _, array in sorted(source._arrays.items())])
    if type(source) in (list, tuple, range) or isinstance(source, np.ndarray) or is_tensor(type(source)):
        return _of_values([source])
    if isinstance(files := getattr(source, "_files", None), FileSet):
        return _of_files(source, [files.paths[at] for at in _spread(len(files.paths), _FILES)])
    if isinstance(source, ImageFolder | ImageList):
        extents = source.locate(np.array(_spread(len(source), _FILES), np.int64))
        return _of_files(source, [os.fspath(extent[0]) for extent in extents])
    return ""  # The fingerprint of Datums has contents already, and a Source of the user's has its own.


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices, with the first and the last."""
    count = min(count, length)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def _of_files(source: Source, paths: list[str]) -> str:
    """Read once for each source, since it is held to its files as it first found them."""
    access, extents = source._file_access, []
    if access in _sampled:
        return _sampled[access]
    for path, size in zip(paths, access.sizes(paths).tolist(), strict=True):
        for piece in _spread(-(-size // _PIECE_BYTES), _PIECES // len(paths)):
            extents.append(Extent(path, start := piece * _PIECE_BYTES, min(_PIECE_BYTES, size - start)))
    return _sampled.setdefault(access, digest(*access.read(extents)))


def _of_values(values: list[Any]) -> str:
    leaves = [leaf for value in values for leaf in _leaves(value, _ITEMS, _DEPTH)]
    # Paths count without the folder that holds them all.
    folder = os.path.commonpath([os.path.dirname(leaf) for leaf in leaves if leaf.startswith("/")] or ["/"])
    return digest(
        *(leaf.removeprefix(folder.rstrip("/")).encode("utf-8", "surrogatepass") for leaf in leaves)
    )


def _leaves(value: Any, count: int, depth: int) -> Iterator[str]:
    """`count` of its parts, as text. An object of an unknown type gives nothing: it may hold an address."""
    if isinstance(value, str | PurePath):
        yield urls.as_path(urls.public(str(value)[:_CHARACTERS]))
    elif isinstance(value, bytes | bytearray):
        yield (value[:_CHARACTERS] + value[-_CHARACTERS:]).hex()
    elif isinstance(value, int | float | np.integer | np.floating):
        yield hex(int(value)) if isinstance(value, int | np.integer) else float(value).hex()
    elif depth:
        for part in _parts(value, count):
            yield from _leaves(part, _PARTS, depth - 1)


def _parts(value: Any, count: int) -> list[Any]:
    if is_tensor(type(value)):
        with suppress(TypeError, RuntimeError):  # NumPy lacks its dtype, or it is sparse or on a GPU.
            value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        rows = np.atleast_1d(np.asarray(value))
        if rows.ndim == 1:
            parts: list[Any] = rows[_spread(len(rows), count)].tolist()
            return parts
        # Each row is cut before it is copied, since it may be a whole volume in a memmap.
        return [rows[at].flat[_spread(rows[at].size, _PARTS)] for at in _spread(len(rows), count)]
    if isinstance(value, list | tuple | range):
        return [value[at] for at in _spread(len(value), count)]
    if isinstance(value, dict):
        return [value[key] for key in sorted(key for key in value if isinstance(key, str))[:count]]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)[:count]]
    return []
