"""TensorFlow's Example messages, one at a time."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError

Values: TypeAlias = NDArray[np.int64] | NDArray[np.float32] | list[bytes]

NOT_AN_EXAMPLE = "Read the file with features=None to get each record's bytes, and parse them in a map."

# On the wire a map is a list of entries. As lists, they are written in the order we choose.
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
    """Each key's int64 array, float32 array or list of bytes. A key with no kind has an empty list."""
    return _features(_parse("Example", record))


def parse_sequence_example(record: bytes) -> tuple[dict[str, Values], dict[str, list[Values]]]:
    """The context, as `parse_example` gives it, and each feature list's values, step by step."""
    message = _parse("SequenceExample", record)
    lists = {_key(entry): list(map(_values, entry.value.steps)) for entry in message.lists.entries}
    return _features(message), lists


def encode_example(features: Mapping[str, Any]) -> bytes:
    """An Example. Equal dicts give equal bytes.

    Ints and bools are stored as int64, floats as float32, and str as UTF-8 bytes. Lists, arrays and CPU
    tensors of them are flattened. An empty list has no kind, and an empty array keeps its own.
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
    """The kind of list that holds `value`, and its items. The kind is None if nothing tells it."""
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
    """Its items as Python's own types, whose kinds are added to `kinds`."""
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
        value = value.detach().double() if value.is_floating_point() else value.detach()  # For bfloat16.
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
