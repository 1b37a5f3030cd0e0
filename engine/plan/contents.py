"""A hash of a small sample of a source's contents, by which a state knows other data of the same size.

States hold it, so what is sampled and how it is hashed must not change. It must be the same in every process,
and when the data moves to another folder or to a bucket.
"""

import dataclasses
import datetime
import os
import weakref
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np

from headrace.dependencies import is_users_class
from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.arrays import Arrays
from headrace.formats.class_folders import ClassFolders
from headrace.formats.datums.source import Datums
from headrace.formats.files import Files
from headrace.formats.image_list import ImageList
from headrace.formats.paths import digest
from headrace.formats.source import Extent, Source, overrides
from headrace.plan.recipe import Recipe
from headrace.runtime.chunk import is_tensor
from headrace.sketch import attributes_of

_ITEMS, _LEAVES, _DEPTH = 32, 256, 3
_PARTS, _FIELDS, _CHARACTERS, _RUN = 8, 32, 1024, 512
_NESTED = np.ndarray, list, tuple, dict, UserDict
_FILES, _PIECES, _PIECE_BYTES = 8, 24, 1024
_sampled: weakref.WeakKeyDictionary[FileAccess, str] = weakref.WeakKeyDictionary()


def sample_contents(recipe: Recipe) -> str:
    """Empty for a stream or a data set of the user's, whose samples may be costly or random. It blocks."""
    try:
        return _of_recipe(recipe)
    except Exception:  # Reading reports a bad file or item, and mending it later must not cost the state.
        return ""


def item_contents(item: Any) -> str:
    """A short hash of a sample of one item's values."""
    return _of_values([[item]])[:8]


def _of_recipe(recipe: Recipe) -> str:
    parts = [*map(_of_recipe, recipe.inputs)]
    return digest(*map(str.encode, parts)) if any(parts) else _of_source(recipe.source)


def _of_source(source: Any) -> str:
    if isinstance(source, Arrays):
        return _of_values([array for _, array in sorted(source._arrays.items())])
    if type(source) in (list, tuple, range) or isinstance(source, np.ndarray) or is_tensor(type(source)):
        return _of_values([source])
    has_data_files = isinstance(source, Source) and overrides(source, "data_files")
    # Any other Source has only its fingerprint.
    return _of_files(source) if has_data_files or isinstance(source, Files | ClassFolders | ImageList) else ""


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices, with the first and the last."""
    count = min(count, length)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def _of_files(source: Source) -> str:
    """Read once for each source, since it is held to its files as it first found them."""
    if (access := source._file_access) not in _sampled:
        files = _some_files(source)
        extents = [
            Extent(path, start := piece * _PIECE_BYTES, min(_PIECE_BYTES, size - start))
            for path, size in files
            for piece in _spread(-(-size // _PIECE_BYTES), _PIECES // len(files))
        ]
        _sampled[access] = digest(*access.read(extents))
    return _sampled[access]


def _some_files(source: Any) -> list[tuple[str, int]]:
    """Evenly spaced files, with their sizes."""
    if isinstance(source, Datums):
        files = list(source._location.database.sizes().items())
        return [files[at] for at in _spread(len(files), _FILES)]
    if isinstance(source, ClassFolders | ImageList):
        extents = source.locate(np.array(_spread(len(source), _FILES), np.int64))
        paths = [os.fspath(extent[0]) for extent in extents]
    else:
        every = source._files.paths if isinstance(source, Files) else list(source.data_files())
        paths = [every[at] for at in _spread(len(every), _FILES)]
    return list(zip(paths, source._file_access.sizes(paths).tolist(), strict=True))


def _of_values(columns: list[Any]) -> str:
    items = (column[at] for column in columns for at in _spread(len(column), _ITEMS))
    leaves = [leaf for item in items for leaf in islice(_leaves(item, _DEPTH), _LEAVES)]
    # Paths count without the folder that holds them all.
    folder = os.path.commonpath([os.path.dirname(leaf) for leaf in leaves if leaf.startswith("/")] or ["/"])
    parts = [leaf.removeprefix(folder.rstrip("/")).encode("utf-8", "surrogatepass") for leaf in leaves]
    return digest(*parts) if parts else ""


def _leaves(value: Any, depth: int) -> Iterator[str]:
    """Some of its parts, as text. A library's object gives nothing: it may hold an address."""
    value = _plain(value)
    if isinstance(value, str | PurePath):
        text = str(value)
        yield urls.as_path(urls.public(text[:_CHARACTERS])) + text[_CHARACTERS:][-_CHARACTERS:]
    elif isinstance(value, bytes | bytearray):
        yield (value[:_CHARACTERS] + value[-_CHARACTERS:]).hex()
    elif isinstance(value, int | float | np.floating):
        yield hex(value) if isinstance(value, int) else float(value).hex()
    elif isinstance(value, complex | datetime.date | datetime.timedelta | Decimal | UUID):
        yield str(value)
    elif depth and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # Runs of numbers, since one-hot rows and masks are mostly zeros, and a memmap is read by pages.
        runs = [value.flat[at * _RUN : (at + 1) * _RUN] for at in _spread(-(-value.size // _RUN), _PARTS)]
        with np.errstate(all="ignore"):
            yield digest(*(run.astype("<c16" if value.dtype.kind == "c" else "<f8") for run in runs))
    elif depth:
        for part in _parts(value):
            yield from _leaves(part, depth - 1 if isinstance(value, _NESTED) or is_dataclass(value) else 0)


def _plain(value: Any) -> Any:
    """A tensor as an array, and NumPy's scalars as Python's."""
    if is_tensor(type(value)):
        with suppress(TypeError, RuntimeError):  # It is sparse or quantised.
            narrow = value.is_floating_point() and value.element_size() < 4  # NumPy lacks some of those.
            value = (value.float() if narrow else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value) if value.ndim else np.asarray(value).item()
    return value


def _parts(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return [value.flat[at] for at in _spread(value.size, _PARTS)]
    if isinstance(value, list | tuple):
        return [value[at] for at in _spread(len(value), _PARTS)]
    if isinstance(value, dict | UserDict):
        fields = value.data if isinstance(value, UserDict) else value
    elif is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace) or is_users_class(type(value)):
        fields = _attributes(value)
    else:
        return []
    keys = sorted((key for key in fields if isinstance(key, str | int)), key=str)
    return [fields[key] for key in keys[:_FIELDS]]


def _attributes(value: Any) -> dict[str, Any]:
    """The public ones. Only their plain values count, since an object may fill in others as it is used."""
    return {
        name: part
        for name, part in attributes_of(value).items()
        if not name.startswith("_") and not isinstance(getattr(type(value), name, None), cached_property)
    }
