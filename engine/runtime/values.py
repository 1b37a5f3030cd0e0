"""The user's values in a saved state: as JSON, and back again with no change."""

import base64
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

_ATOMS = frozenset({int, float, bool, str, type(None)})
_TAG = "$"
_AT_ONCE = 1 << 14  # Values in one call of C code, during which no other thread runs.
_BYTES_AT_ONCE = 3 << 18  # A multiple of 3, so that the pieces of base64 can be joined.


def copied(value: Any) -> Any:
    """A deep copy of JSON's dicts and lists, many times quicker than `copy.deepcopy`."""
    if isinstance(value, dict):
        return {name: copied(each) for name, each in value.items()}
    return _each(copied, value) if isinstance(value, list) else value


def to_json(value: Any) -> Any:
    """A copy that is fit for JSON, or a TypeError. What JSON lacks or would change becomes a tagged dict."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_TAG: "array", "value": [value.dtype.str, shape, _base64(value.tobytes())]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return _each(to_json, value)
    if isinstance(value, dict):
        if _TAG not in value and {str}.issuperset(map(type, value)):
            return dict(zip(value, _each(to_json, value.values()), strict=True))
        return {_TAG: "dict", "value": [_each(to_json, value), _each(to_json, value.values())]}
    if type(value) is tuple:
        return {_TAG: "tuple", "value": _each(to_json, value)}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": _base64(value)}
    raise TypeError(f"a value of type {type(value).__name__} is not fit for JSON")


def from_json(value: Any) -> Any:
    match value:
        case list():
            return _each(from_json, value)
        case {"$": "array", "value": [dtype, shape, data]}:
            array = np.frombuffer(base64.b64decode(data), dtype).copy()
            return array[0] if shape is None else array.reshape(shape)
        case {"$": "dict", "value": [keys, values]}:
            return dict(zip(from_json(keys), from_json(values), strict=True))
        case {"$": "tuple", "value": parts}:
            return tuple(from_json(parts))
        case {"$": "bytes", "value": data}:
            return base64.b64decode(data)
        case dict():
            return dict(zip(value, _each(from_json, value.values()), strict=True))
    return value


def _base64(data: bytes) -> str:
    starts = range(0, len(data), _BYTES_AT_ONCE)
    return "".join(base64.b64encode(data[start : start + _BYTES_AT_ONCE]).decode() for start in starts)


def _each(convert: Any, values: Any) -> list[Any]:
    if len(values) <= _AT_ONCE:
        return list(values if _ATOMS.issuperset(map(type, values)) else map(convert, values))
    converted: list[Any] = []
    rest = iter(values)
    while some := list(islice(rest, _AT_ONCE)):
        converted += some if _are_integers(some) else _each(convert, some)
    return converted


def _are_integers(values: list[Any]) -> bool:
    """Adding them up is several times quicker than checking each type. NumPy's give another type of sum."""
    with suppress(Exception):
        return type(values[0]) is type(values[-1]) is int and type(sum(values)) is int
    return False
