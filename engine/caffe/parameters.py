"""Parameters."""

import dataclasses
import difflib
import enum
import functools
import logging
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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

_LEAST: dict[Any, float] = {int: -math.inf, Unsigned: 0, Positive: 1}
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
    """A fault is a FormatError with its line if it is in a node, and a ValueError if it is in a mapping.

    `name` is what messages call the source. Without `strict`, an unknown field is only logged.
    """
    name = name or (source.name if isinstance(source, Node) else "") or kind.__name__
    hints = _hints(kind)  # type: ignore[arg-type]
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
            fault = _fault(items[0], f"{name} has no field {field!r}.{_hint(str(field), hints)}")
            if strict:
                raise fault
            _log.warning("%s It is ignored.", fault)
        elif items[0] is not None:
            values[field] = _field(hints[field], items, f"{name}.{field}", strict)
    for declared in dataclasses.fields(kind):  # type: ignore[arg-type]
        if (
            declared.name not in values
            and declared.default is declared.default_factory is dataclasses.MISSING
        ):
            raise _fault(source, f"{name} needs a {declared.name}.")
    try:
        return kind(**values)
    except ValueError as error:
        raise _fault(source, f"{name}: {error}") from None


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _field(hint: Any, items: list[Any], name: str, strict: bool) -> Any:
    if NoneType in get_args(hint):
        (hint,) = set(get_args(hint)) - {NoneType}
    if get_origin(hint) is tuple:
        kind, items = get_args(hint)[0], list(items[0]) if _is_list(items[0]) else items
        if dataclasses.is_dataclass(kind) and items and isinstance(items[0], numbers.Integral):
            items = [items]  # One shape, not several.
        return tuple(_value(kind, item, name, strict) for item in items)
    if len(items) > 1:
        raise _fault(items[1], f"{name} is given twice, here and on line {items[0].line}. Remove one.")
    return _value(hint, items[0], name, strict)


def _value(hint: Any, item: Any, name: str, strict: bool) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if _is_list(item) and len(fields := dataclasses.fields(hint)) == 1:
            item = {fields[0].name: item}  # A shape as its numbers, with no "dim".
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
    if is_int and hint in _LEAST and value >= _LEAST[hint]:
        return int(value)
    if hint is float and isinstance(value, numbers.Real) and not is_bool:
        return float(value)
    if hint in (str, LocalPath) and isinstance(value, str):
        try:
            if hint == LocalPath:
                urls.check_local(value, name)
        except ValueError as error:
            raise _fault(item, str(error)) from None
        return value
    raise _mismatch(item, name, _EXPECTED[hint])


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) and np.iterable(value)


def _literal(node: Node, hint: Any) -> Any:
    """The Python value of a scalar, as a field of this type reads it. None if it cannot."""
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
        return _fault(item, f"{name} must be {expected.removesuffix(' in quotes')}, not {item!r:.60}.")
    found = "a message" if item.text is None else f'"{item.text:.60}"' if item.quoted else item.text[:60]
    remedy = " This file is a template: fill that in." if "${" in found else ""
    return item.error(f"{name} must be {expected}, not {found}.{remedy}")


def _fault(source: Any, message: str) -> Exception:
    return source.error(message) if isinstance(source, Node) else ValueError(urls.scrubbed(message))


def _hint(word: str, known: Iterable[str]) -> str:
    return "".join(
        f" Did you mean {match}?" for match in difflib.get_close_matches(word.lower(), known, 1, 0.7)
    )


class Phase(enum.IntEnum):
    """Whether a net trains or tests. It chooses the layers, and a random or a central crop."""

    TRAIN = 0
    TEST = 1


@dataclass(frozen=True)
class NetState:
    phase: Phase = Phase.TEST
    level: int = 0
    stage: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"phase {self.phase.name}, stages {list(self.stage)} and level {self.level}"


@dataclass(frozen=True)
class NetStateRule:
    phase: Phase | None = None
    min_level: int | None = None
    max_level: int | None = None
    stage: tuple[str, ...] = ()
    not_stage: tuple[str, ...] = ()

    def holds(self, state: NetState) -> bool:
        return (
            self.phase in (None, state.phase)
            and (self.min_level is None or state.level >= self.min_level)
            and (self.max_level is None or state.level <= self.max_level)
            and set(self.stage) <= set(state.stage)
            and set(self.not_stage).isdisjoint(state.stage)
        )

    def __str__(self) -> str:
        values = vars(self) | {"phase": self.phase is not None and self.phase.name, "stage": [*self.stage]}
        given = [name for name, value in vars(self).items() if value not in (None, ())]
        return " and ".join(f"{name} {values[name]}" for name in given) or "any state"


@dataclass(frozen=True)
class Rules:
    include: tuple[NetStateRule, ...] = ()
    exclude: tuple[NetStateRule, ...] = ()

    def __post_init__(self) -> None:
        if self.include and self.exclude:
            raise ValueError("it has both include and exclude rules. Keep one kind.")

    def admit(self, state: NetState) -> bool:
        return any(rule.holds(state) for rule in self.include or self.exclude) == bool(self.include)

    def __str__(self) -> str:
        verb = "needs" if self.include else "excludes"
        return f"{verb} {', or '.join(map(str, self.include or self.exclude))}"
