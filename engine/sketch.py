"""A quick hash of a sample of any item's values, and the bounded walk over its parts that it is made from.

States hold sketches, so what is sampled and how it is hashed must not change, nor differ between processes.
"""

import array
import datetime
import os
import zlib
from collections import UserDict, deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from itertools import filterfalse, islice
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from headrace.dependencies import is_users_class
from headrace.formats import urls
from headrace.formats.columns import IMMUTABLE
from headrace.runtime.chunk import is_tensor
from headrace.runtime.originals import is_handle

CONTAINERS = dict, UserDict, list, tuple, deque, set, bytearray
_BUFFERS = array.array, memoryview
_MOST_PARTS, _VALUES, _NUMBERS, _ROWS = 64, 32, 16384, 8


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in the object's `__dict__` and in its slots."""
    try:
        state: Any = object.__getstate__(value)
    except Exception:  # A class from a library may keep its state where Python cannot read it.
        return {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def is_array(value: Any) -> bool:
    """Also a tensor, a data frame, a Pillow image or a view of bytes."""
    if (kind := type(value)) in _BUFFERS:
        return True
    return (hasattr(kind, "__array__") or hasattr(kind, "getbands")) and not issubclass(kind, np.generic)


def _values_of(value: Any, *, public: bool) -> list[Any]:
    """Some of a container's values, or an object's attributes."""
    if isinstance(value, list | tuple):
        return [len(value), *value[:: len(value) // _VALUES + 1], *value[-1:]]
    if isinstance(value, set):  # Its order differs between processes.
        leaves = filter(_is_leaf, value) if len(value) < _NUMBERS else ()
        return [len(value), *sorted(map(_encoded, leaves))[:_VALUES]]
    if isinstance(value, deque):
        return [len(value), *islice(reversed(value), _VALUES)]
    fields = _fields_of(value, public=public)
    return [fields[key] for key in sorted(fields, key=str)]


def _fields_of(value: Any, *, public: bool) -> dict[Any, Any]:
    kind: Any = type(value)
    if isinstance(value, dict | UserDict):
        return dict(islice((value.data if isinstance(value, UserDict) else value).items(), 4 * _VALUES))
    if is_array(value) or issubclass(kind, (type, ModuleType)) or is_handle(kind):
        return {}
    if not public:
        return attributes_of(value)
    if is_dataclass(kind) or kind is SimpleNamespace or is_users_class(kind):
        return {name: part for name, part in attributes_of(value).items() if not name.startswith("_")}
    return {}  # A library's object may hold an address or a time.


def walk(values: list[Any], *, public: bool) -> Iterator[tuple[Any, Any]]:
    """The containers, arrays and objects among the values and in them, each with its holder."""
    found = [(value, None) for value in islice(filterfalse(_is_leaf, values), _MOST_PARTS)]
    seen = {id(value) for value, _ in found}
    for part, holder in found:
        yield part, holder
        for each in _values_of(part, public=public) if len(found) < _MOST_PARTS else ():
            if not _is_leaf(each) and id(each) not in seen and len(found) < _MOST_PARTS:
                seen.add(id(each))
                found.append((each, part))


def _is_leaf(value: Any) -> bool:
    return type(value) in IMMUTABLE or isinstance(value, str | int | np.generic | PurePath | datetime.date)


def _own_sketch(value: Any) -> int:
    """Of one part's own values, without its inner parts."""
    try:
        if isinstance(value, bytearray):
            return zlib.crc32(_encoded(value))
        if not is_array(value):
            return zlib.crc32(b"\0".join(map(_encoded, filter(_is_leaf, _values_of(value, public=True)))))
        if hasattr(value, "getbands"):  # An image that is yet to be decoded must stay so.
            pixels = None if getattr(value, "tile", None) else value.resize((32, 32), 0).tobytes()
            return _own_sketch([*value.size, value.tell(), getattr(value, "filename", ""), pixels])
        if hasattr(value, "to_pylist"):  # pyarrow
            return sketch(value[:_ROWS].to_pylist())
        is_dense = isinstance(value, np.ndarray) or is_tensor(type(value))
        flat: Any = (
            value if is_dense else np.asarray(value if type(value) in _BUFFERS else value[:_ROWS])
        ).reshape(-1)
        flat = flat[:: len(flat) // _NUMBERS | 1]
        if is_tensor(type(flat)):
            flat = flat.detach().cpu()
            flat = (flat.cdouble() if flat.is_complex() else flat.double()).numpy()
        return sketch(flat.tolist()) if flat.dtype.hasobject else zlib.crc32(flat.tobytes())
    except Exception:  # Such as a sparse tensor, or a dict that another thread is changing.
        return 0


def _encoded(leaf: Any) -> bytes:
    """A path counts by its last name, so that data may move."""
    if isinstance(leaf, bytes | bytearray):
        return bytes(leaf[:_NUMBERS] + leaf[-_NUMBERS:])
    text = hex(leaf) if type(leaf) is int else str(leaf)
    if isinstance(leaf, str | PurePath) and (text.startswith("/") or urls.is_url(text)) and "\n" not in text:
        text = os.path.basename(text.partition("?")[0])
    return (text[:_NUMBERS] + text[-_NUMBERS:]).encode("utf-8", "surrogatepass")


def snapshot(part: Any) -> dict[str, Any]:
    """An object's attributes, each a number, None or a tuple. An array or a container has one tuple.

    Inner parts count by their identity, so it means nothing in another process.
    """
    if is_array(part) or isinstance(part, CONTAINERS):
        return {"": (_own_sketch(part), *map(id, filterfalse(_is_leaf, _values_of(part, public=True))))}
    return {
        name: value if is_number(value) else (value if _is_leaf(value) else id(value),)
        for name, value in _fields_of(part, public=True).items()
    }


def is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float | np.number | np.bool_)


def sketch(item: Any) -> int:
    return zlib.crc32(str([_own_sketch(part) for part, _ in walk([[item]], public=True)]).encode())
