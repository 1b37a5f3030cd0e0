"""Samples as the payloads of records, and back again with no change.

A layout is a sample without its values: a tree of dicts and tuples, with a kind, a dtype and a number of
axes for each leaf. A payload has an array for each leaf. Those with fewer axes come first, so that the small
ones share the first band.
"""

import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, like, to_samples
from headrace.formats.errors import Error
from headrace.formats.storage.extents import Bytes, bytes_between
from headrace.formats.storage.stored import Payloads, StoredArrays
from headrace.runtime.chunk import is_tensor
from headrace.runtime.failure import DROPPED, describe
from headrace.transforms.fields import AllocateColumn

Layout = tuple[Any, ...]
"""("dict", names, layouts), ("tuple", a named tuple's pickled class or None, layouts), or a leaf's (kind,
dtype, axes). It holds only literals, so a file can keep its `repr`."""
Path = tuple[Any, ...]

PICKLED: Layout = ("pickle", "|u1", 1)
FILTERED: Layout = ("filtered", "|u1", 0)
"""The layout of a sample that a filter dropped."""

_CONSTANTS = {"filtered": DROPPED, "none": None}
_PLAIN: dict[type, Layout] = {
    type(None): ("none", "|u1", 0),
    bool: ("number", "|b1", 0),
    int: ("number", "<i8", 0),
    float: ("number", "<f8", 0),
    complex: ("number", "<c16", 0),
    bytes: ("bytes", "|u1", 1),
    str: ("str", "|u1", 1),
}
_INT64 = range(-(2**63), 2**63)
_MOST_DEPTH = 16  # A dict may contain itself.
_SMALL_BYTES = 16 << 10  # Leaves of this mean size are read together, since a call for each would cost more.


class Wanted(NamedTuple):
    """How the next step wants its columns."""

    allocate: AllocateColumn = lambda _, shape, dtype: np.empty(shape, dtype)
    unread: Collection[Hashable] = ()
    """The fields of images that it takes as `StoredArrays`."""
    ragged: bool = False
    """It takes rows of unequal length as `Ragged`."""


def by_layout(columns: Columns) -> list[tuple[Layout, Any, Columns]]:
    """Each layout among the samples, with an index of the rows that have it, and those rows."""
    if (shared := _shared_layout(columns)) is not None:
        return [(shared, slice(None), columns)]
    samples, groups = to_samples(columns), defaultdict(list)
    for row, sample in enumerate(samples):
        groups[_layout_of(sample)].append(row)
    return [(layout, rows, [samples[row] for row in rows]) for layout, rows in groups.items()]


def _shared_layout(columns: Columns) -> Layout | None:
    if isinstance(columns, dict | tuple):
        branches = tuple(map(_shared_layout, columns.values() if isinstance(columns, dict) else columns))
        empty = dict.fromkeys(columns) if isinstance(columns, dict) else like(columns, [None] * len(columns))
        outline = _layout_of(empty)
        return None if None in branches or outline == PICKLED else (*outline[:2], branches)
    if type(columns) is np.ndarray and _is_raw(columns.dtype):
        return "rows", _name(columns.dtype), columns.ndim - 1
    layouts = set(map(_layout_of, columns))
    return layouts.pop() if len(layouts) == 1 else None


def _layout_of(value: Any, depth: int = 0) -> Layout:
    kind = type(value)
    if kind in _PLAIN:
        return PICKLED if kind is int and value not in _INT64 else _PLAIN[kind]
    if kind is np.ndarray and _is_raw(value.dtype):
        return "rows" if value.ndim else "array", _name(value.dtype), value.ndim
    if isinstance(value, np.generic) and kind is value.dtype.type and _is_raw(value.dtype):
        return "rows", _name(value.dtype), 0
    if kind is dict and value and depth < _MOST_DEPTH and {str, int}.issuperset(map(type, value)):
        return "dict", tuple(value), tuple([_layout_of(each, depth + 1) for each in value.values()])
    if kind is tuple or (
        isinstance(value, tuple) and hasattr(kind, "_make") and not getattr(value, "__dict__", 0)
    ):
        branches = tuple([_layout_of(each, depth + 1) for each in value])
        return ("tuple", None if kind is tuple else _pickled_class(kind), branches) if branches else PICKLED
    if _is_plain_tensor(kind) and _has_raw_elements(value):
        return str(value.dtype), f"<i{value.element_size()}", value.ndim
    return FILTERED if value is DROPPED else PICKLED


def _is_raw(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmM" and dtype.metadata is None


def _name(dtype: np.dtype[Any]) -> str:
    """`longlong` has the same `str` as `int64`, but is another type."""
    return dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str


def _is_plain_tensor(kind: type) -> bool:
    return is_tensor(kind) and kind is sys.modules["torch"].Tensor


def _has_raw_elements(tensor: Any) -> bool:
    dense = tensor.layout is sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_nested)
    return (
        dense and tensor.is_cpu and tensor.element_size() <= 8 and not (tensor.requires_grad or vars(tensor))
    )


def _leaves(layout: Layout, path: Path = ()) -> Iterator[tuple[Path, Layout]]:
    kind, names, branches = layout
    if kind not in ("dict", "tuple"):
        yield path, layout
        return
    for at, branch in enumerate(branches):
        yield from _leaves(branch, (*path, names[at] if kind == "dict" else at))


def _stored_order(layout: Layout) -> list[tuple[Path, Layout]]:
    return sorted(_leaves(layout), key=lambda leaf: leaf[1][2])


def encode(layout: Layout, columns: Columns) -> tuple[Bytes, Ints, Ints]:
    """The records of samples that have this layout, as `pack` gives them."""
    from headrace.formats.storage.bands import pack  # It loads Numba.

    return pack([_flattened(leaf, _column_at(path, columns)) for path, leaf in _stored_order(layout)])


def _column_at(path: Path, columns: Columns) -> Columns:
    for name in path:
        columns = columns[name] if isinstance(columns, dict | tuple) else [sample[name] for sample in columns]
    return columns


def _flattened(leaf: Layout, column: Columns) -> tuple[NDArray[Any], Ints]:
    """A leaf's elements in one contiguous array, and its shape in each sample."""
    kind, dtype, axes = leaf
    if kind == "rows" and type(column) is np.ndarray and column.dtype == dtype:
        return np.ascontiguousarray(column), np.full((len(column), axes), column.shape[1:], np.int64)
    values = to_samples(column)
    if kind in ("bytes", "str", "pickle"):
        blobs = values if kind == "bytes" else list(map(_utf8 if kind == "str" else pickled, values))
        return np.frombuffer(b"".join(blobs), dtype), np.fromiter(map(len, blobs), np.int64)[:, None]
    if kind.startswith("torch."):
        integers = getattr(sys.modules["torch"], np.dtype(dtype).name)  # NumPy lacks some of torch's dtypes.
        values = [tensor.resolve_conj().resolve_neg().view(integers).numpy() for tensor in values]
    if not axes:
        elements = np.zeros(len(values), dtype) if kind in _CONSTANTS else np.array(values, dtype)
        return elements, np.empty((len(values), 0), np.int64)
    return np.concatenate(values, None, dtype=dtype), np.array([array.shape for array in values], np.int64)


def decode(layout: Layout, payloads: Payloads, lengths: Ints, wanted: Wanted) -> Columns:
    """Copies of the samples in payloads of this layout, which have these lengths."""
    from headrace.formats.storage.bands import unpack  # It loads Numba.

    leaves = _stored_order(layout)
    if lengths.sum() <= _SMALL_BYTES * len(leaves) * len(lengths):
        payloads = payloads.in_memory()
    stored = unpack(payloads, len(lengths), [(np.dtype(dtype), axes) for _, (_, dtype, axes) in leaves])
    columns = {
        path: _column(kind, arrays, path, wanted)
        for (path, (kind, _, _)), arrays in zip(leaves, stored, strict=True)
    }
    return _tree(layout, columns, ())


def _tree(layout: Layout, columns: dict[Path, Columns], path: Path) -> Columns:
    kind, names, branches = layout
    if kind == "dict":
        return {name: _tree(each, columns, (*path, name)) for name, each in zip(names, branches, strict=True)}
    if kind == "tuple":
        make: Callable[[Any], Any] = tuple if names is None else pickle.loads(names)._make
        return make([_tree(branch, columns, (*path, at)) for at, branch in enumerate(branches)])
    return columns[path]


def _column(kind: str, arrays: StoredArrays, path: Path, wanted: Wanted) -> Columns:
    axes = len(arrays.shapes)
    if kind == "rows":
        # A bare image is found under any name.
        if axes in (2, 3) and (len(path) == 1 and path[0] in wanted.unread if path else wanted.unread):
            return arrays
        if axes == 1 and wanted.ragged and not arrays.is_even:
            return arrays.flattened()
        return arrays.read(partial(wanted.allocate, path))
    if kind in _CONSTANTS:
        return [_CONSTANTS[kind]] * len(arrays)
    if kind in ("bytes", "str", "pickle"):
        flat = arrays.flattened()
        blobs = bytes_between(flat.values, flat.bounds[:-1], flat.bounds[1:])
        return blobs if kind == "bytes" else list(map(_text if kind == "str" else pickle.loads, blobs))
    column = arrays.read()
    if kind == "number":
        return np.asarray(column).tolist()
    singles = list(column) if axes else list(map(np.array, column, [arrays.dtype] * len(column)))
    if kind == "array":
        return singles
    import torch

    dtype = getattr(torch, kind.removeprefix("torch."))
    return [torch.from_numpy(array).view(dtype) for array in singles]


_utf8 = partial(str.encode, errors="surrogatepass")
_text = partial(bytes.decode, errors="surrogatepass")


class _TensorPickler(pickle.Pickler):
    """Pickles only a tensor's own elements. torch's pickle of a view holds the whole underlying tensor."""

    def reducer_override(self, value: Any) -> Any:
        if not _is_plain_tensor(type(value)):
            return NotImplemented
        if not vars(value):
            with suppress(TypeError, RuntimeError):  # NumPy has no such array.
                return sys.modules["torch"].from_numpy, (value.numpy(),)
        copy = value.detach().clone().requires_grad_(value.requires_grad)
        vars(copy).update(vars(value))
        return copy.__reduce_ex__(5)


def pickled(item: Any) -> bytes:
    try:
        try:
            if "torch" not in sys.modules:
                return pickle.dumps(item, protocol=5)
            _TensorPickler(file := io.BytesIO(), protocol=5).dump(item)
            return file.getvalue()
        except (pickle.PicklingError, AttributeError):  # Such as an instance of a local class.
            return bytes(cloudpickle.dumps(item, protocol=5))
    except Exception as error:
        raise Error(f"a sample cannot be cached, since it does not pickle: {describe(error)}") from error


_pickled_class: Callable[[Any], bytes] = lru_cache(maxsize=64)(pickled)
