"""Converting the types that HDF5 stores to those that samples hold.

A "plain" dtype is in native byte order and has no padding. If it is an object dtype, its metadata says what
the objects are: `str`, `bytes`, or ragged rows of another plain dtype.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError

Dtype: TypeAlias = np.dtype[Any]

BYTES_MARK = "headrace_bytes"
"""The attribute that marks a ragged uint8 data set as rows of `bytes`. HDF5's strings cannot hold a NUL."""


def object_dtype(kind: Any) -> Dtype:
    """The plain dtype for objects of this kind: `str`, `bytes`, or the dtype of a ragged row."""
    return np.dtype(object, metadata={"holds": kind})


def object_kind(dtype: Dtype) -> Any:
    """The kind that `object_dtype` was given, or None for any other dtype."""
    return dtype.metadata.get("holds") if dtype.metadata else None


def plain(dtype: Dtype) -> Dtype:
    """The plain dtype for one of h5py's."""
    import h5py

    if dtype.subdtype:
        return np.dtype((plain(dtype.base), dtype.shape))
    if dtype.names:
        return np.dtype([(name, plain(dtype[name])) for name in dtype.names])
    if text := h5py.check_string_dtype(dtype):
        return object_dtype(str if text.encoding == "utf-8" else bytes)
    if (items := h5py.check_vlen_dtype(dtype)) is not None:
        return object_dtype(plain(np.dtype(items)))
    if dtype.hasobject:
        raise FormatError(
            "holds object references, as a MATLAB cell array does, and not values. "
            "Name the data sets that they point to, or save the values as one array."
        )
    return object_dtype(bytes) if dtype.kind == "V" else np.dtype(dtype.str).newbyteorder("=")


def describe(dtype: Dtype) -> str:
    """A plain dtype in words."""
    if dtype.subdtype:
        return f"{describe(dtype.base)}{list(dtype.shape)}"
    if dtype.names:
        return "{" + ", ".join(f"{name}: {describe(dtype[name])}" for name in dtype.names) + "}"
    if isinstance(kind := object_kind(dtype), np.dtype):
        return f"ragged {describe(kind)}"
    return str(kind.__name__ if kind else dtype)


def common(first: Dtype, second: Dtype) -> Dtype:
    """A plain dtype that holds the values of both. It raises TypeError if there is none."""
    kinds = object_kind(first), object_kind(second)
    if first.shape != second.shape or first.names != second.names:
        raise TypeError
    if first.subdtype:
        return np.dtype((common(first.base, second.base), first.shape))
    if first.names:
        return np.dtype([(name, common(first[name], second[name])) for name in first.names])
    if all(isinstance(kind, np.dtype) for kind in kinds):
        return object_dtype(common(*kinds))
    if set(kinds) <= {str, bytes}:
        return object_dtype(str if str in kinds else bytes)
    if first.hasobject or second.hasobject:
        raise TypeError
    return np.promote_types(first, second)


def make_blank(values: NDArray[Any], dtype: Dtype) -> None:
    """Make each object an empty string or an empty row, as HDF5 reads one that was never written."""
    for name in dtype.names or ():
        make_blank(values[name], dtype[name].base)
    if values.dtype == object:
        values.fill(np.empty(0, kind) if isinstance(kind := object_kind(dtype), np.dtype) else b"")


def fix_byte_order(values: NDArray[Any], stored: Dtype) -> NDArray[Any]:
    """Correct big-endian ragged rows, which h5py returns unswapped in arrays that claim to be native."""
    import h5py

    for name in stored.names or ():
        fix_byte_order(values[name], stored[name].base)
    if isinstance(items := h5py.check_vlen_dtype(stored), np.dtype) and not items.base.isnative:
        for place in np.ndindex(values.shape):
            values[place] = values[place].view(items.base)
    return values


def convert(values: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    """`values` in a plain dtype, and in C order. Objects are left as they are."""
    if dtype.names:
        result = np.empty(values.shape, dtype)
        for name in dtype.names:
            result[name] = convert(values[name], dtype[name].base)
        return result
    result = np.ascontiguousarray(values, dtype)
    wide = values.dtype.kind in "iu" and values.itemsize == 8 and dtype.kind in "fc"
    if wide and (values.astype(object) != result).any():
        raise FormatError(
            f"other files make this field {dtype}, which would round its integers. Give it one dtype in all."
        )
    return result


def to_columns(values: NDArray[Any], dtype: Dtype) -> Columns:
    """A dict for a compound, lists for objects, and otherwise the array."""
    if dtype.names:
        return {name: to_columns(values[name], dtype[name].base) for name in dtype.names}
    if (kind := object_kind(dtype)) is None:
        return np.ascontiguousarray(values)
    return _objects(values.tolist(), kind)


def _objects(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [_objects(item, kind) for item in value]
    if kind is str:
        return bytes(value).decode("utf-8", "surrogateescape")
    return bytes(value) if kind is bytes else to_columns(convert(value, kind.base).copy(), kind.base)
