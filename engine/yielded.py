"""Keeps what a generator has yielded safe from the generator, which may fill a buffer again.

The engine reads ahead, so a generator goes on before its item is used. `detached` copies the item's
containers and arrays. Its other objects come here: a record is copied too, and any other object is watched.
"""

import copy
import weakref
from collections import UserDict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from headrace.dependencies import is_users_class
from headrace.formats.errors import Error
from headrace.runtime.chunk import detached, is_tensor, objects_in
from headrace.runtime.originals import is_handle

_CONTAINERS = dict, list, set, deque
_MOST_RECORDS = 1000  # An object that leads to more is a part of a larger whole, such as a search tree.
_WATCHED_OBJECTS = 256  # A generator that refills a buffer does so from its start.
_WATCHED_PARTS, _WATCHED_VALUES = 64, 65536  # Of one object, which may refer to a whole data set.


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in the object's `__dict__` and in its slots."""
    state: Any = None
    with suppress(Exception):  # A class from a library may keep its state where Python cannot read it.
        state = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


@lru_cache(1024)
def _holds_data(kind: Any) -> bool:
    """False for a class like a Dataset or a tokenizer, whose objects an item only refers to."""
    if issubclass(kind, (*_CONTAINERS, UserDict, SimpleNamespace)) or is_dataclass(kind):
        return not is_handle(kind)
    acts = any("__call__" in vars(base) or "__getitem__" in vars(base) for base in kind.__mro__)
    return is_users_class(kind) and not acts and not is_handle(kind)


def _is_record(value: Any) -> bool:
    """An object with no state may be a sentinel. The maker of one with a future or an event waits on it."""
    kind: Any = type(value)
    if not _holds_data(kind):
        return False
    parts: list[Any] = [type(part) for part in attributes_of(value).values() if not callable(part)]
    return isinstance(value, _CONTAINERS) or (bool(parts) and not any(map(is_handle, parts)))


class Watch:
    """Passes on the objects of one generator, and refuses a generator that refills an array in them."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, _WATCHED_OBJECTS
        self._arrays: dict[Any, tuple[weakref.ref[Any], int]] = {}  # By address, its owner and a hash.

    def __call__(self, value: Any) -> Any:
        if self._left:
            self._left -= 1
            if any(map(self._has_changed, _arrays_in(value))):
                kind = type(value).__name__
                raise Error(
                    f"{self._name} yielded a {kind} with an array that an earlier item has too, and the "
                    f"array has changed. The earlier item would change with it. Give each {kind} an array of "
                    "its own, or yield a dict, whose arrays are copied."
                )
        return value

    def _has_changed(self, array: Any) -> bool:
        with suppress(RuntimeError, TypeError):  # A sparse or quantised tensor has no plain memory.
            values = (flat := array.reshape(-1))[:: len(flat) // _WATCHED_VALUES + 1]
            if isinstance(array, np.ndarray):
                address, base = array.ctypes.data, array.base
            else:
                address, base, values = array.data_ptr(), array._base, values.detach().cpu().double().numpy()
            owner = base if isinstance(base, type(array)) else array
            entry = weakref.ref(owner), hash(values.tobytes())
            reference, contents = self._arrays.get(key := (address, array.shape, array.dtype), entry)
            self._arrays[key] = entry
            return reference() is owner and contents != entry[1]
        return False


def _arrays_in(value: Any) -> Iterator[Any]:
    parts = [value]
    for part in parts:
        kind: Any = type(part)
        if isinstance(part, np.ndarray) or is_tensor(kind):
            yield part
        elif not is_handle(kind):
            held = (
                part.values()
                if kind is dict
                else part
                if kind in (list, tuple)
                else attributes_of(part).values()
            )
            parts += [each for each, _ in zip(held, range(_WATCHED_PARTS - len(parts)), strict=False)]


class Outputs:
    """Copies the records that a stage or a `flat_map` yields.

    A record from its input stays the same object, since the record's producer may be watching it.
    """

    def __init__(self, name: str, inputs: Any = None) -> None:
        self._watch, self._inputs = Watch(name), weakref.WeakValueDictionary[int, Any]()
        self.given(inputs)

    def given(self, inputs: Any) -> None:
        self._unread = list(objects_in(inputs))
        self._latest: dict[int, Any] = {}  # The objects in these inputs, at any depth.
        for each in self._unread:
            if type(each).__weakrefoffset__:
                self._inputs[id(each)] = each

    def _is_input(self, record: Any) -> bool:
        """The inputs are walked only on demand, since most outputs have no record, or are inputs."""
        while id(record) not in self._inputs and self._unread:
            if id(each := self._unread.pop()) not in self._latest and _is_record(each):
                self._latest[id(each)] = each
                self._unread += objects_in(list(attributes_of(each).values()))
        return id(record) in self._inputs or id(record) in self._latest

    def __call__(self, value: Any) -> Any:
        twins: dict[int, Any] = {}
        unfilled: list[Any] = []

        def twin_of(part: Any) -> Any:
            if id(part) not in twins and _is_record(part) and not self._is_input(part):
                with suppress(Exception):  # A class may refuse to be copied.
                    if (twin := copy.copy(part)) is not part:  # The copy of an enum's member is the member.
                        unfilled.append(twins.setdefault(id(part), twin))
            return twins[id(part)] if id(part) in twins else self._watch(part)

        output = twin_of(value)
        while unfilled:
            if len(twins) > _MOST_RECORDS:
                return self._watch(value)
            for name, part in attributes_of(twin := unfilled.pop()).items():
                object.__setattr__(twin, name, detached(part, twin_of))
            if isinstance(twin, dict | list | deque):
                for key, part in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
                    twin[key] = detached(part, twin_of)
        return output
