"""Layers' parameters: frozen dataclasses, built from a prototxt or from keywords with the same checks.

A field's annotation is `bool`, `int`, `Unsigned`, `Positive`, `float`, `str`, `LocalPath`, a `Literal` of
strings, an Enum with Caffe's numbers, or another such dataclass. `tuple[T, ...]` is a repeated field,
`T | None` is an optional one, and a field with no default is required. Further checks go in `__post_init__`,
which raises ValueError.
"""

import dataclasses
import difflib
import enum
import functools
import logging
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from google.protobuf import text_format

from headrace.caffe.prototxt import Node
from headrace.formats import urls

_log = logging.getLogger("headrace")


T = TypeVar("T")
Unsigned = Annotated[int, "0 or more"]
Positive = Annotated[int, "at least 1"]
LocalPath = Annotated[str, "not a URL"]

_MINIMUM: dict[Any, float] = {int: -math.inf, Unsigned: 0, Positive: 1}
_EXPECTED: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    Unsigned: "a whole number, 0 or more",
    Positive: "a whole number, at least 1",
    float: "a number",
    str: "a string in quotes",
    LocalPath: "a string in quotes",
}


def build(kind: type[T], source: Node | Mapping[str, Any] | T, *, name: str = "", strict: bool = True) -> T:
    """Make the dataclass `kind` from a prototxt's node, a dict, or an instance of `kind`.

    A mistake in a node is a FormatError that gives the line, and any other is a ValueError. Errors call the
    source `name`. Without `strict`, an unknown field is only logged.
    """
    name = name or (source.name if isinstance(source, Node) else "") or kind.__name__
    hints = _field_types(kind)  # type: ignore[arg-type]
    if isinstance(source, kind):
        source = {field: getattr(source, field) for field in hints}
    given: dict[str, list[Any]] = {}
    if isinstance(source, Node) and source.text is None:
        for node in source.fields:
            given.setdefault(node.name, []).append(node)
    elif isinstance(source, Mapping):
        given = {field: [value] for field, value in source.items()}
    else:
        raise _mismatch(source, name, "a message in braces" if isinstance(source, Node) else "a dict")

    values = {}
    for field, items in given.items():
        if field not in hints:
            unknown = _error(items[0], f"{name} has no field {field!r}.{_suggestion(str(field), hints)}")
            if strict:
                raise unknown
            _log.warning("%s It is ignored.", unknown)
        elif items[0] is not None:
            values[field] = _field(hints[field], items, f"{name}.{field}", strict)
    for declared in dataclasses.fields(kind):  # type: ignore[arg-type]
        if (
            declared.name not in values
            and declared.default is declared.default_factory is dataclasses.MISSING
        ):
            raise _error(source, f"{name} needs a {declared.name}.")
    try:
        return kind(**values)
    except ValueError as error:
        raise _error(source, f"{name}: {error}") from None


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _field(hint: Any, items: list[Any], name: str, strict: bool) -> Any:
    if NoneType in get_args(hint):
        (hint,) = set(get_args(hint)) - {NoneType}
    if get_origin(hint) is tuple:
        kind, items = get_args(hint)[0], list(items[0]) if _is_list(items[0]) else items
        if dataclasses.is_dataclass(kind) and items and isinstance(items[0], numbers.Integral):
            items = [items]  # A list of numbers is one shape, not several.
        return tuple(_value(kind, item, name, strict) for item in items)
    if len(items) > 1:
        raise _error(items[1], f"{name} is given twice, here and on line {items[0].line}. Remove one.")
    return _value(hint, items[0], name, strict)


def _value(hint: Any, item: Any, name: str, strict: bool) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if _is_list(item) and len(fields := dataclasses.fields(hint)) == 1:
            item = {fields[0].name: item}  # Accept `[1, 3]` for `{"dim": [1, 3]}`.
        return build(hint, item, name=name, strict=strict)
    value = _literal(item, hint) if isinstance(item, Node) else item
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_bool = isinstance(value, bool | np.bool_)
    is_int = isinstance(value, numbers.Integral) and not is_bool

    if isinstance(hint, enum.EnumType) or get_origin(hint) is Literal:
        choices = (
            dict(hint.__members__) if isinstance(hint, enum.EnumType) else {c: c for c in get_args(hint)}
        )
        for word, choice in choices.items():
            spelled = isinstance(value, str) and value.lower() == word.lower()
            if spelled or value is choice or (is_int and value == getattr(choice, "value", None)):
                return choice
        raise _mismatch(item, name, f"one of {', '.join(choices)}")
    if hint is bool and (is_bool or (is_int and value in (0, 1))):
        return bool(value)
    if is_int and hint in _MINIMUM and value >= _MINIMUM[hint]:
        return int(value)
    if hint is float and isinstance(value, numbers.Real) and not is_bool:
        return float(value)
    if hint in (str, LocalPath) and isinstance(value, str):
        try:
            if hint == LocalPath:
                urls.check_local(value, name)
        except ValueError as error:
            raise _error(item, str(error)) from None
        return value
    raise _mismatch(item, name, _EXPECTED[hint])


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) and np.iterable(value)


def _literal(node: Node, hint: Any) -> Any:
    """The text of a scalar node, parsed for a field of the type `hint`. None if it does not parse."""
    if node.text is None or node.quoted:
        return node.text
    try:
        if hint is bool:
            return text_format.ParseBool(node.text.lower())
        if hint is float:
            return text_format.ParseFloat(node.text)
        if isinstance(hint, enum.EnumType) and node.text.isidentifier():
            return node.text
        return text_format.ParseInteger(node.text, is_signed=True, is_long=True)
    except ValueError:
        return None


def _mismatch(item: Any, name: str, expected: str) -> Exception:
    if not isinstance(item, Node):
        return _error(item, f"{name} must be {expected.removesuffix(' in quotes')}, not {item!r:.60}.")
    found = "a message" if item.text is None else f'"{item.text:.60}"' if item.quoted else item.text[:60]
    remedy = " This file is a template: fill that in." if "${" in found else ""
    return item.error(f"{name} must be {expected}, not {found}.{remedy}")


def _error(source: Any, message: str) -> Exception:
    return source.error(message) if isinstance(source, Node) else ValueError(urls.scrubbed(message))


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(
        f" Did you mean {match}?" for match in difflib.get_close_matches(word.lower(), known, 1, 0.7)
    )


class Phase(enum.IntEnum):
    """Whether a net trains or tests. The phase chooses the layers, and a random or a central crop.

    Example:
        >>> from headrace import caffe
        >>> caffe.InputLayer(phase="TEST").phase is caffe.TEST
        True
    """

    TRAIN = 0
    TEST = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of a Net that each of its layers also gets."""

    phase: Phase = Phase.TRAIN
    seed: int = 0
    rank: Unsigned = 0
    world_size: Unsigned = 1

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, but they are {self.rank} and {self.world_size}")
