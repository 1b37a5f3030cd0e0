"""What to take from an Example."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from headrace.formats.columns import Columns
from headrace.formats.source import Ids
from headrace.formats.storage.extents import Bytes
from headrace.formats.tfrecord.examples import key_bytes, stored_form

KINDS = ("bytes", "float32", "int64")
"""In the order of their field numbers, from 1."""


@dataclass(frozen=True, init=False)
class Fixed:
    """A feature with as many values in each record as `shape` holds: an array, or for bytes, nested lists.

    `dtype` is `"int64"`, `"float32"` or `"bytes"`. `default`, one value or enough to fill `shape`, stands in
    where the key is missing. Without it, such a record is an error.
    """

    dtype: str
    shape: tuple[int, ...]
    default: Any

    def __init__(self, dtype: DTypeLike, shape: int | Iterable[int] = (), default: Any = None) -> None:
        kind, sizes = _kind(dtype), _sizes(shape)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"shape must be positive ints, not {shape!r}. For any length, use VarLen")
        default = None if default is None else _default(default, kind, sizes)
        vars(self).update(dtype=kind, shape=sizes, default=default)


@dataclass(frozen=True, init=False)
class VarLen:
    """A feature with any number of values: a 1-D array, or a list of bytes. A missing key has none.

    `dtype` is `"int64"`, `"float32"` or `"bytes"`.
    """

    dtype: str

    def __init__(self, dtype: DTypeLike) -> None:
        vars(self).update(dtype=_kind(dtype))


@dataclass(frozen=True, init=False)
class Raw:
    """One bytes value, read as a little-endian array of any numeric `dtype`, like TensorFlow's decode_raw.

    A dimension may be the key of an int64 feature, and one may be -1, for whatever the length leaves.
    """

    dtype: str
    shape: tuple[int | str, ...]

    def __init__(self, dtype: DTypeLike, shape: int | str | Iterable[int | str]) -> None:
        number, sizes = _dtype(dtype), _sizes(shape)
        if number is None or number.kind not in "biufc":
            raise ValueError(f"dtype must be a NumPy number type, such as 'uint8', not {dtype!r}")
        valid = all(
            isinstance(size, str) or (type(size) is int and (size > 0 or size == -1)) for size in sizes
        )
        if not valid or sizes.count(-1) > 1:
            raise ValueError(f"shape must be positive ints, keys and at most one -1, not {shape!r}")
        vars(self).update(dtype=str(number), shape=sizes)


Feature: TypeAlias = Fixed | VarLen | Raw


class FeatureParser:
    """Parses Examples into a column for each of `features`. Its errors say what is wrong, but not where."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        if not isinstance(features, Mapping) or not features:
            raise ValueError(
                "features must be a dict such as {'label': Fixed('int64')}, or None for each record's bytes, "
                f"not {reprlib.repr(features)}"
            )
        self._features = dict(features)
        for key, feature in features.items():
            key_bytes(key)
            if not isinstance(feature, Feature):
                raise ValueError(f"the feature {key!r} must be a Fixed, a VarLen or a Raw, not {feature!r}")
        for key in self._dimensions():
            feature = features.get(key, VarLen("int64"))
            is_list = isinstance(feature, Fixed) and math.prod(feature.shape) > 1
            if isinstance(feature, Raw) or feature.dtype != "int64" or is_list:
                raise ValueError(f"{key!r} is a Raw's dimension, so it must be one int64, not {feature!r}")

    def _dimensions(self) -> list[str]:
        shapes = (feature.shape for feature in self._features.values() if isinstance(feature, Raw))
        return [size for shape in shapes for size in shape if isinstance(size, str)]

    @cached_property
    def _reader(self) -> Any:
        from headrace.formats.tfrecord.example_columns import ColumnReader  # It loads Numba.

        return ColumnReader(self._features, self._dimensions())

    def __call__(self, data: Bytes, starts: Ids, ends: Ids) -> Columns:
        """The records `data[start:end]`. A column whose rows differ in shape is a list, or `Ragged`."""
        return self._reader(data, starts, ends)

    def __getstate__(self) -> dict[str, Any]:
        return {"_features": self._features}

    def __repr__(self) -> str:
        return f"features={reprlib.repr(list(self._features))}"


def _dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        return None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        return None


def _kind(dtype: DTypeLike) -> str:
    if (known := _dtype(dtype)) is None or known.name not in KINDS:
        raise ValueError(
            f"dtype must be 'int64', 'float32' or 'bytes', not {dtype!r}: an Example holds nothing else. "
            "Text is 'bytes'. For an array that is stored as bytes, use Raw"
        )
    return known.name


def _sizes(shape: Any) -> tuple[Any, ...]:
    sizes = shape if np.iterable(shape) and not isinstance(shape, str | bytes) else [shape]
    return tuple(size.item() if isinstance(size, np.generic) else size for size in sizes)


def _default(default: Any, kind: str, shape: tuple[int, ...]) -> Any:
    """One plain value, or a flat tuple of them."""
    try:
        found, values = stored_form(default)
    except ValueError as error:
        raise ValueError(f"cannot use the default {reprlib.repr(default)}: {error}") from None
    if len(values) not in (1, math.prod(shape)):
        raise ValueError(f"the default has {len(values)} values. Give one, or enough for the shape {shape}")
    if (found, kind) == ("int64", "float32"):
        values = np.array(values, kind).tolist()
    elif found != kind:
        raise ValueError(f"the default must be {kind}, not {reprlib.repr(default)}")
    return values[0] if len(values) == 1 else tuple(values)
