"""TensorFlow's Example messages, and the features to take from them."""

import functools
import math
import reprlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids
from headrace.formats.storage.extents import Bytes

Values: TypeAlias = NDArray[np.int64] | NDArray[np.float32] | list[bytes]

NOT_AN_EXAMPLE = "Read the file with features=None to get each record's bytes, and parse them in a map."

# A map has the same encoding as a list of entries. Declaring lists lets `encode_example` fix their order.
_SCHEMA = {
    "BytesList": ["repeated bytes value 1"],
    "FloatList": ["packed float value 1"],
    "Int64List": ["packed int64 value 1"],
    "Feature": ["oneof BytesList bytes 1", "oneof FloatList float32 2", "oneof Int64List int64 3"],
    "Entry": ["optional bytes key 1", "optional Feature value 2"],
    "Features": ["repeated Entry entries 1"],
    "FeatureList": ["repeated Feature steps 1"],
    "ListEntry": ["optional bytes key 1", "optional FeatureList value 2"],
    "FeatureLists": ["repeated ListEntry entries 1"],
    "Example": ["optional Features features 1"],
    "SequenceExample": ["optional Features features 1", "optional FeatureLists lists 2"],
}


def parse_example(record: bytes) -> dict[str, Values]:
    """Parse one `tf.train.Example`.

    Args:
        record: The message's bytes.

    Returns:
        For each key, an int64 array, a float32 array or a list of bytes. A key with no kind has `[]`.

    Raises:
        headrace.FormatError: The record is not an Example.

    Example:
        >>> formats.parse_example(formats.encode_example({"label": 7, "name": "cat"}))
        {'label': array([7]), 'name': [b'cat']}
    """
    return _features(_parse("Example", record))


def parse_sequence_example(record: bytes) -> tuple[dict[str, Values], dict[str, list[Values]]]:
    """Parse one `tf.train.SequenceExample`.

    Args:
        record: The message's bytes.

    Returns:
        The context, as `parse_example` gives it, and for each feature list the values of each step.

    Raises:
        headrace.FormatError: The record is not a SequenceExample.

    Example:
        >>> record = bytes.fromhex("12150a130a0178120e0a051a030a01010a051a030a0102")  # Two steps of "x".
        >>> formats.parse_sequence_example(record)
        ({}, {'x': [array([1]), array([2])]})
    """
    message = _parse("SequenceExample", record)
    lists = {_key(entry): list(map(_values, entry.value.steps)) for entry in message.lists.entries}
    return _features(message), lists


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Serialize a `tf.train.Example`. Equal dicts give equal bytes.

    Args:
        features: A value for each key. Ints and bools are stored as int64, floats as float32, and str as
            UTF-8 bytes. Lists, arrays and CPU tensors of those are flattened. An empty list is stored with
            no kind, and an empty array keeps its own.

    Raises:
        ValueError: A value has another type, is out of range or ragged, or mixes numbers with bytes.

    Example:
        >>> record = formats.encode_example({"tokens": [5, 7]})
        >>> formats.parse_example(record)
        {'tokens': array([5, 7])}
    """
    if not isinstance(features, Mapping):
        raise ValueError(f"encode_example takes a dict, not {type(features).__name__}")
    message = _classes()["Example"]()
    message.features.SetInParent()
    for key in sorted(features, key=key_bytes):
        try:
            kind, values = stored_form(features[key])
        except ValueError as error:
            raise ValueError(f"cannot store the feature {key!r}: {error}") from None
        feature = message.features.entries.add(key=key_bytes(key)).value
        feature.SetInParent()  # TensorFlow refuses an entry with no value.
        if kind is not None:
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)
    return message.SerializeToString()  # type: ignore[no-any-return]


def key_bytes(key: str) -> bytes:
    """A key as it is stored."""
    if not isinstance(key, str):
        raise ValueError(f"a feature's key must be a str, not {key!r}")
    return key.encode()


def stored_form(value: Any) -> tuple[str | None, list[Any]]:
    """The kind of list that stores `value`, and its items. The kind is None for an empty list."""
    kinds: set[str] = set()
    items = _flatten(value, kinds)
    if "bytes" in kinds:
        if len(kinds) > 1:
            raise ValueError("it mixes numbers with bytes or str. Give each kind a key of its own")
        return "bytes", [item.encode() if isinstance(item, str) else bytes(item) for item in items]
    if not kinds:
        return None, items
    kind = "float32" if "float32" in kinds else "int64"
    try:
        with np.errstate(over="raise", under="ignore"):
            return kind, np.array(items, kind).tolist()
    except (OverflowError, FloatingPointError):
        raise ValueError(f"it has a number outside the range of {kind}. Store it as bytes") from None


def _flatten(value: Any, kinds: set[str]) -> list[Any]:
    """The items of `value`, as Python's own types. Their kinds are added to `kinds`."""
    if kind := _kind_of(type(value)):
        kinds.add(kind)
        return [value]
    if isinstance(value, list | tuple | range):
        if None not in (found := set(map(_kind_of, set(map(type, value))))):
            kinds.update(filter(None, found))
            return list(value)
        rows = [_flatten(row, kinds) for row in value]
        if len(set(map(len, rows))) > 1:
            raise ValueError(
                "its rows differ in length. Join them, and store their lengths under another key"
            )
        return [item for row in rows for item in row]
    if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
        if not value.is_cpu:
            raise ValueError(f"the tensor is on {value.device}. Call .cpu() first")
        value = (
            value.detach().double() if value.is_floating_point() else value.detach()
        )  # NumPy lacks bfloat16.
    if not hasattr(value, "__array__"):
        raise ValueError(f"an Example holds ints, floats, bytes and str, not {type(value).__name__}")
    array = np.asanyarray(value).ravel()
    if array.dtype.kind not in "biufSUTO" or array.dtype == np.longdouble:
        raise ValueError(f"an Example cannot hold {array.dtype}. Convert it, or store its .tobytes()")
    if array.dtype.kind != "O":
        kinds.add("float32" if array.dtype.kind == "f" else "int64" if array.dtype.kind in "biu" else "bytes")
    return _flatten(array.tolist(), kinds)


def _kind_of(kind: type) -> str | None:
    if issubclass(kind, int | float):
        return "int64" if issubclass(kind, int) else "float32"
    return "bytes" if issubclass(kind, bytes | bytearray | memoryview | str) else None


@functools.cache
def _classes() -> dict[str, Any]:
    from headrace.formats.messages import message_classes  # It loads protobuf.

    return message_classes("headrace.examples", _SCHEMA)


def _parse(name: str, record: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _classes()[name].FromString(record)
    except DecodeError as error:
        raise FormatError(f"the record is not a valid {name}. {NOT_AN_EXAMPLE}") from error


def _key(entry: Any) -> str:
    try:
        return entry.key.decode()  # type: ignore[no-any-return]
    except UnicodeDecodeError as error:
        raise FormatError(
            f"the record is not a valid Example: a key is not UTF-8. {NOT_AN_EXAMPLE}"
        ) from error


def _features(message: Any) -> dict[str, Values]:
    return {_key(entry): _values(entry.value) for entry in message.features.entries}


def _values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    return (
        list(feature.bytes.value) if kind in (None, "bytes") else np.array(getattr(feature, kind).value, kind)
    )


KINDS = ("bytes", "float32", "int64")
"""The kinds of list that a Feature can hold, in the order of their field numbers, from 1."""


@dataclass(frozen=True, init=False)
class Fixed:
    """A feature of `TFRecord` that has the same number of values in every record.

    A sample has an array, or for bytes, nested lists.

    Args:
        dtype: "int64", "float32" or "bytes".
        shape: The shape of the values. The default is a single value.
        default: Used where the key is missing: one value, or enough to fill `shape`. Without a default,
            such a record is an error.

    Raises:
        ValueError: The dtype or the shape is invalid, or `default` does not fit them.

    Example:
        >>> with formats.TFRecordWriter("a.tfrecord") as writer:
        ...     writer.write(formats.encode_example({"size": [4, 3]}))
        >>> formats.TFRecord("a.tfrecord", {"size": formats.Fixed("int64", shape=2)})[0]
        {'size': array([4, 3])}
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
    """A feature of `TFRecord` that has any number of values.

    A sample has a 1-D array, or a list of bytes. It is empty if the key is missing.

    Args:
        dtype: "int64", "float32" or "bytes".

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> with formats.TFRecordWriter("a.tfrecord") as writer:
        ...     writer.write(formats.encode_example({"tokens": [5, 7, 9]}))
        >>> formats.TFRecord("a.tfrecord", {"tokens": formats.VarLen("int64")})[0]
        {'tokens': array([5, 7, 9])}
    """

    dtype: str

    def __init__(self, dtype: DTypeLike) -> None:
        vars(self).update(dtype=_kind(dtype))


@dataclass(frozen=True, init=False)
class Raw:
    """A feature of `TFRecord` whose one bytes value is read as an array, as by TensorFlow's `decode_raw`.

    Args:
        dtype: Any NumPy number type. It is little-endian unless it says otherwise.
        shape: The array's shape. A length may be the key of an int64 feature, and one may be -1, which is
            worked out from the number of bytes.

    Raises:
        ValueError: The dtype or the shape is invalid.

    Example:
        >>> with formats.TFRecordWriter("a.tfrecord") as writer:
        ...     writer.write(formats.encode_example({"image": bytes(6), "height": 2}))
        >>> source = formats.TFRecord("a.tfrecord", {"image": formats.Raw("uint8", ("height", -1))})
        >>> source[0]["image"].shape
        (2, 3)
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
    """Parses Examples into a column for each of `features`. The caller adds the file and record to errors."""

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
        """The keys that the shapes of Raw features name."""
        shapes = (feature.shape for feature in self._features.values() if isinstance(feature, Raw))
        return [size for shape in shapes for size in shape if isinstance(size, str)]

    @cached_property
    def _reader(self) -> Any:
        from headrace.formats.tfrecord.example_columns import ColumnReader  # It loads Numba.

        return ColumnReader(self._features, self._dimensions())

    def __call__(self, data: Bytes, starts: Ids, ends: Ids) -> Columns:
        """Parse each `data[start:end]`. A column whose rows differ in shape is a list, or `Ragged`."""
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
    """Check a default, and return it as one Python value or a flat tuple of them."""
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
