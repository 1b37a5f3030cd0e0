"""The user's values in a saved state: as JSON, and back again with no change."""

import base64
from typing import Any

import numpy as np

_ATOMS = frozenset({int, float, bool, str, type(None)})
_TAG = "$"


def copied(value: Any) -> Any:
    """A deep copy of JSON's dicts and lists, many times quicker than `copy.deepcopy`."""
    if isinstance(value, dict):
        return {name: copied(each) for name, each in value.items()}
    return _each(copied, value) if isinstance(value, list) else value


def to_json(value: Any) -> Any:
    """A copy that is fit for JSON, or a TypeError. What JSON lacks or would change becomes a tagged dict."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_TAG: "array", "value": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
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
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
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


def _each(convert: Any, values: Any) -> list[Any]:
    return list(values if _ATOMS.issuperset(map(type, values)) else map(convert, values))
