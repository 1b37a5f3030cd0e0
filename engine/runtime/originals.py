"""Gives back an undelivered item as it was taken, though steps have changed the objects in it.

Steps get copies of an item's containers and arrays, but its other objects themselves, since a producer may
wait for a step to set an attribute. An `Original` saves the state of each such object, as `pickle` would read
it. Only an object that has changed since is made again.
"""

import inspect
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from headrace.runtime.chunk import detached, is_tensor, size_of

_THREADS = "concurrent", "multiprocessing", "queue", "threading"


@lru_cache(1024)
def is_handle(kind: Any) -> bool:
    """Whether its objects lead to something outside the item, such as a file, a waiting task or a model."""
    if hasattr(kind, "__del__"):
        return kind not in (io.BytesIO, io.StringIO)
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        if package in sys.stdlib_module_names or "-packages" in file:
            is_active = "__call__" in vars(base) or any(map(inspect.iscoroutinefunction, vars(base).values()))
            if is_active or package in _THREADS:
                return True
    return False


def _reduced(value: Any) -> list[Any]:
    """The function that makes the object, its arguments, and the state, items and pairs that fill it."""
    make, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
    if not callable(make):  # The object is a global, and its reduction is its name.
        raise TypeError
    return [make, arguments, state, list(items or ()), list(pairs or ())]


class _Saved:
    """One object, and its state with a `_Saved` in the place of each other object."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.make: Callable[..., Any] | None = None  # None for a handle or a shared object.
        self.contents: list[Any] = []
        self.holders: list[int] = []
        """The `id` of each object whose state has this object."""

    def has_changed(self) -> bool:
        try:
            return not _is_same(self.contents, _reduced(self.value)[1:])
        except Exception:  # A step is changing it right now.
            return True

    def remade(self, made: dict[int, Any]) -> Any:
        """The object in its saved state. `made` has, by `id`, the objects that need not be made again."""
        if (key := id(self.value)) in made or self.make is None:
            return made.get(key, self.value)
        arguments = detached(self.contents[0], lambda saved: saved.remade(made))
        made[key] = twin = self.make(*arguments)  # Before its state, which may lead back to it.
        state, items, pairs = detached(self.contents[1:], lambda saved: saved.remade(made))
        if state is not None and hasattr(type(twin), "__setstate__"):
            twin.__setstate__(state)
        else:
            for attributes in state if isinstance(state, tuple) else [state]:  # The second has the slots.
                for name, value in (attributes or {}).items():
                    object.__setattr__(twin, name, value)
        for item in items:
            twin.append(item)
        for name, value in pairs:
            twin[name] = value
        return twin


def _is_same(saved: Any, value: Any) -> bool:
    if type(saved) is _Saved:
        return saved.value is value
    if type(saved) is not type(value):
        return False
    if isinstance(saved, dict):
        return list(saved) == list(value) and all(map(_is_same, saved.values(), value.values()))
    if isinstance(saved, list | tuple):
        return len(saved) == len(value) and all(map(_is_same, saved, value))
    if isinstance(saved, np.ndarray):
        return (saved.shape, saved.dtype, saved.tobytes()) == (value.shape, value.dtype, value.tobytes())
    return bool(saved.equal(value) if is_tensor(type(saved)) else saved is value or saved == value)


class Objects:
    """The objects in the items of one stream. An object that is in several items is a part of none."""

    def __init__(self) -> None:
        self._seen = WeakValueDictionary[int, Any]()
        self._shared = WeakValueDictionary[int, Any]()

    def meet(self, value: Any) -> None:
        """Call it once for each item that has the object."""
        with suppress(TypeError):  # With no weak reference, the object counts as each item's own.
            (self._shared if id(value) in self._seen else self._seen)[id(value)] = value

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._shared


class Original:
    """An item, and what its objects held when it was taken."""

    def __init__(self, item: Any, objects: Objects) -> None:
        self._objects, self.nbytes = objects, size_of(item)
        self._saved: dict[int, _Saved] = {}
        unread: list[_Saved] = []
        holder: _Saved | None = None

        def save(value: Any) -> _Saved:
            if (saved := self._saved.get(id(value))) is None:
                unread.append(saved := self._saved.setdefault(id(value), _Saved(value)))
            if holder is not None:
                saved.holders.append(id(holder.value))
            return saved

        self._item = detached(item, save)
        while unread:
            holder = unread.pop()
            if not is_handle(cast(Any, type(value := holder.value))):
                objects.meet(value)
                with suppress(Exception):  # What cannot be copied is a handle too.
                    if not objects.is_shared(value):
                        make, *contents = _reduced(value)
                        holder.contents, holder.make = detached(contents, save), make

    def item(self) -> Any:
        """With a copy in the place of each object that has changed, or that holds one which has."""
        own = {
            key for key, each in self._saved.items() if each.make and not self._objects.is_shared(each.value)
        }
        made = {key: each.value for key, each in self._saved.items()}
        changed = [key for key in own if self._saved[key].has_changed()]
        while changed:
            if (key := changed.pop()) in own and key in made:
                del made[key]
                changed += self._saved[key].holders
        return detached(self._item, lambda saved: saved.remade(made))


def as_taken(kept: Any) -> Any:
    return kept.item() if type(kept) is Original else kept
