"""Passing an epoch on to the sources that have a `set_epoch` of their own."""

import operator
from contextlib import suppress
from typing import Any

from headrace.plan import recipe as r


class SourceEpochs:
    """A source whose `set_epoch` the user has just called keeps what it was given."""

    def __init__(self, recipe: r.Recipe) -> None:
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


def _with_epochs(recipe: r.Recipe) -> list[Any]:
    if recipe.has(r.Cache):  # What is cached is epoch 0.
        return []
    if isinstance(recipe.source, r.Mixture):
        return list(
            {id(each): each for part in recipe.source.recipes for each in _with_epochs(part)}.values()
        )
    return [recipe.source] if _has_epochs(recipe.source) else []


def _has_epochs(source: Any) -> bool:
    return not isinstance(source, type) and callable(getattr(type(source), "set_epoch", None))


def _is_set(source: Any) -> bool:
    for name in ("epoch", "_epoch", "current_epoch"):
        with suppress(AttributeError, TypeError):
            return operator.index(getattr(source, name)) > 0
    return False


def _epoch_marks(source: Any, depth: int = 4) -> list[Any]:
    """No protocol asks a source for its epoch, so this notes the attributes that its `set_epoch` mentions."""
    marks: list[Any] = []
    for name in getattr(getattr(source.set_epoch, "__code__", None), "co_names", ()):
        value: Any = getattr(source, "__dict__", {}).get(name)
        if _has_epochs(value) and depth:
            marks.append(_epoch_marks(value, depth - 1))
            continue
        try:
            marks.append(operator.index(getattr(value, "value", value)))
        except TypeError:
            marks.append(id(value))
    return marks
