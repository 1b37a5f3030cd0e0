"""Passing an epoch on to the sources that have a `set_epoch` of their own."""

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
    """A source whose `set_epoch` the user has just called keeps what it was given."""

    def __init__(self, recipe: Recipe) -> None:
        self._sources = _with_epochs(recipe)
        # One that is past epoch 0 already was set by the user, so it matches nothing.
        self._seen = [None if _is_set(source) else _epoch_marks(source) for source in self._sources]

    def pass_on(self, epoch: int, *, named: bool = False) -> None:
        """An epoch that the user has `named` to us is passed on in any case."""
        for at, source in enumerate(self._sources):
            if named or self._seen[at] == _epoch_marks(source):
                source.set_epoch(epoch)
            self._seen[at] = _epoch_marks(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copied, (self._sources,)


def _copied(sources: list[Any]) -> SourceEpochs:
    copy = SourceEpochs.__new__(SourceEpochs)
    copy._sources, copy._seen = sources, list(map(_epoch_marks, sources))
    return copy


def _with_epochs(recipe: Recipe) -> list[Any]:
    """What is cached is epoch 0, so a source before a cache is left out."""
    sources = (leaf.source for leaf, ops in recipe.leaves() if not any(isinstance(op, Cache) for op in ops))
    return list({id(each): each for each in sources if _has_epochs(each) and _takes_an_epoch(each)}.values())


def _has_epochs(source: Any) -> bool:
    return not isinstance(source, type) and callable(getattr(type(source), "set_epoch", None))


def _takes_an_epoch(source: Any) -> bool:
    """One that needs more arguments is the user's to call."""
    try:
        inspect.signature(source.set_epoch).bind(0)
    except TypeError:
        return False
    except ValueError:  # It is native code.
        pass
    return True


def _is_set(source: Any) -> bool:
    for name in ("epoch", "_epoch", "current_epoch"):
        with suppress(AttributeError, TypeError):
            return operator.index(getattr(source, name)) > 0
    return False


def _epoch_marks(source: Any, depth: int = 4) -> list[Any]:
    """No protocol asks a source for its epoch, so this notes what its `set_epoch` may keep it in."""
    methods = (inspect.unwrap(vars(kind).get("set_epoch", len)) for kind in type(source).__mro__)
    names = [name for method in methods if inspect.isfunction(method) for name in _keeps_in(method.__code__)]
    return _marks(source, list(dict.fromkeys(names)), depth)


def _marks(owner: Any, names: list[str], depth: int) -> list[Any]:
    parts = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    return [_mark(parts.get(name, parts.get(f"_{name}")), names, depth - 1) for name in names if depth > 0]


def _mark(value: Any, names: list[str], depth: int) -> Any:
    if _has_epochs(value):
        return _epoch_marks(value, depth)
    if isinstance(value, list | tuple) and value and _has_epochs(value[0]):
        return _epoch_marks(value[0], depth)
    try:
        return operator.index(getattr(value, "value", value))
    except (TypeError, KeyError):  # A dict may give its items as attributes.
        return None if value is None else (id(value), _marks(value, names, depth))


@functools.cache
def _keeps_in(code: types.CodeType) -> list[str]:
    """The attributes and keys on lines that have a variable besides `self`.

    A line like `self.position = 0` only resets what reading changes, which must not pass for a new epoch.
    """
    names: list[str] = []
    for _, group in itertools.groupby(dis.get_instructions(code), lambda step: step.positions.lineno):  # type: ignore[union-attr]
        steps = list(group)
        variables = (step.argval for step in steps if step.opcode in (*dis.haslocal, *dis.hasfree))
        if any(variable != code.co_varnames[0] for variable in variables):
            names += [step.argval for step in steps if isinstance(step.argval, str)]
    return names
