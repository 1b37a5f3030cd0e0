"""Calls `set_epoch` on the sources that have that method, unless the user has just done so."""

import dis
import functools
import inspect
import itertools
import operator
import types
from contextlib import suppress
from typing import Any

from headrace.ops.cache import Cache
from headrace.plan.recipe import Recipe


class SourceEpochs:
    """The sources of a recipe that have a `set_epoch`.

    A source cannot be asked for its epoch. So the attributes that its `set_epoch` assigns are recorded after
    each epoch starts, and a change in them means that the user has called it since.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._sources = _with_epochs(recipe)
        # A source that is already past epoch 0 was set by the user. None never equals its attributes.
        self._seen = [
            None if _is_past_epoch_0(source) else _epoch_attributes(source) for source in self._sources
        ]

    def propagate(self, epoch: int, *, named: bool = False) -> None:
        """Set the sources' epoch. If the user `named` this epoch, it overrides what they gave a source."""
        for at, source in enumerate(self._sources):
            if named or self._seen[at] == _epoch_attributes(source):
                source.set_epoch(epoch)
            self._seen[at] = _epoch_attributes(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copied, (self._sources,)


def _copied(sources: list[Any]) -> SourceEpochs:
    copy = SourceEpochs.__new__(SourceEpochs)
    copy._sources, copy._seen = sources, list(map(_epoch_attributes, sources))
    return copy


def _with_epochs(recipe: Recipe) -> list[Any]:
    """The sources to call. One before a cache is left out, since a cache holds epoch 0."""
    sources = (leaf.source for leaf, ops in recipe.leaves() if not any(isinstance(op, Cache) for op in ops))
    return list({id(each): each for each in sources if _has_epochs(each) and _takes_an_epoch(each)}.values())


def _has_epochs(source: Any) -> bool:
    return not isinstance(source, type) and callable(getattr(type(source), "set_epoch", None))


def _takes_an_epoch(source: Any) -> bool:
    """Whether `set_epoch` takes a single argument. If it needs more, only the user can call it."""
    try:
        inspect.signature(source.set_epoch).bind(0)
    except TypeError:
        return False
    except ValueError:  # Native code has no signature.
        pass
    return True


def _is_past_epoch_0(source: Any) -> bool:
    for name in ("epoch", "_epoch", "current_epoch"):
        with suppress(AttributeError, TypeError):
            return operator.index(getattr(source, name)) > 0
    return False


def _epoch_attributes(source: Any, depth: int = 4) -> list[Any]:
    """The values of the attributes in which the source's `set_epoch` may store the epoch."""
    methods = (inspect.unwrap(vars(kind).get("set_epoch", len)) for kind in type(source).__mro__)
    names = [
        name for method in methods if inspect.isfunction(method) for name in _names_assigned(method.__code__)
    ]
    return _attributes(source, list(dict.fromkeys(names)), depth)


def _attributes(owner: Any, names: list[str], depth: int) -> list[Any]:
    parts = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    return [
        _comparable(parts.get(name, parts.get(f"_{name}")), names, depth - 1) for name in names if depth > 0
    ]


def _comparable(value: Any, names: list[str], depth: int) -> Any:
    if _has_epochs(value):
        return _epoch_attributes(value, depth)
    if isinstance(value, list | tuple) and value and _has_epochs(value[0]):
        return _epoch_attributes(value[0], depth)
    try:
        return operator.index(getattr(value, "value", value))
    except (TypeError, KeyError):  # A dict may give its items as attributes.
        return None if value is None else (id(value), _attributes(value, names, depth))


@functools.cache
def _names_assigned(code: types.CodeType) -> list[str]:
    """The attributes and keys that a method names on lines which use a variable besides `self`.

    A line such as `self.position = 0` is left out: reading changes that attribute too, and such a change must
    not look like a new epoch.
    """
    names: list[str] = []
    for _, group in itertools.groupby(dis.get_instructions(code), lambda step: step.positions.lineno):  # type: ignore[union-attr]
        steps = list(group)
        variables = (step.argval for step in steps if step.opcode in (*dis.haslocal, *dis.hasfree))
        if any(variable != code.co_varnames[0] for variable in variables):
            names += [step.argval for step in steps if isinstance(step.argval, str)]
    return names
