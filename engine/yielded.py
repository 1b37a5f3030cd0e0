"""Keeps what a generator has yielded safe from the generator, which may fill a buffer again.

The engine reads ahead, so a generator goes on before its item is used. `detached` copies the item's arrays
and plain containers. `Outputs` also copies the records of a stage or a `flat_map`. Any other object is passed
on as it is, since it may be large or awaited, and `Watch` refuses a generator that refills one.
"""

import copy
import math
import sys
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from headrace.dependencies import is_users_class
from headrace.formats.columns import IMMUTABLE
from headrace.formats.errors import Error
from headrace.runtime.chunk import detached, objects_in, size_of
from headrace.runtime.originals import is_handle
from headrace.sketch import CONTAINERS, attributes_of, is_array, is_number, snapshot, walk

_PERIOD, _RUN = 1024, 8
_DEPTH = 4  # Of records within records that are copied. A record may lead to a whole search tree.
# A generator may fill several buffers in turn. So the last items are remembered, and so are the first parts.
_LAST_ITEMS, _FIRST_PARTS, _FIRST_BYTES = 4, 64, 1 << 25


class History:
    """What the watches of one step share, since a `flat_map` has a generator for each input."""

    def __init__(self) -> None:
        self._count = 0
        self._first: dict[int, Any] = {}  # By `id`, the objects of the first item.

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()  # A worker starts its own, and the first item's objects may not pickle.

    def is_due(self, item: Any) -> bool:
        """Watching takes time. So of the items with objects, it covers one period, then a few in each."""
        if not self._count:
            self._first = {id(part): part for part, _ in _parts(item) if is_users_class(type(part))}
        self._count += 1
        return self._count <= _PERIOD or self._count % _PERIOD < _RUN

    def may_be_session(self, part: Any) -> bool:
        """An object of the user's that the first item did not have is data, as a chat is."""
        return not isinstance(part, CONTAINERS) and (
            id(part) in self._first or not is_users_class(type(part))
        )


@dataclass(slots=True)
class _Seen:
    """A part of a watched item. Holding the part keeps its address from being reused."""

    part: Any
    first: int
    last: int
    """The numbers of the first and the last item that had it."""
    deliveries: int
    snapshot: dict[str, Any]
    changes: int = 0
    """How often in a row it had changed when it was yielded again."""


class Watch:
    """Detaches one generator's items. It refuses a buffer that several of them share, and that changes."""

    def __init__(
        self,
        name: str,
        deliveries: Callable[[], int] = lambda: 0,
        on_objects: Callable[[], None] = lambda: None,
        history: History | None = None,
    ) -> None:
        """`deliveries` counts those to the consumer. `on_objects` is called for each item with objects."""
        self._name, self._deliveries, self._history = name, deliveries, history or History()
        self._on_objects, self._has_objects = on_objects, False
        self._start_again()

    def _start_again(self) -> None:
        self._count = self._first_bytes = 0
        self._first: dict[Any, _Seen] = {}
        """By address, the first parts since the watch was last off."""
        self._last: list[dict[Any, _Seen]] = []
        """The parts of each of the last items, the newest first."""

    def __call__(self, item: Any, waiting: float = math.inf) -> Any:
        """The last `waiting` items have reached no later step."""
        item = detached(item, self._on_object)
        if self._has_objects:
            self._has_objects = False
            self._on_objects()
            if self._history.is_due(item):
                self._check(item, waiting)
            elif self._count:
                self._start_again()
        return item

    def _on_object(self, value: Any) -> Any:
        self._has_objects = True
        # An image from `Image.fromarray` may be a view of an array, which it gives no way to find.
        is_view = hasattr(type(value), "getbands") and value.readonly and not value.format
        return value.copy() if is_view else value

    def _check(self, item: Any, waiting: float) -> None:
        self._count += 1
        earlier, parts = ChainMap(*self._last, self._first), dict[Any, _Seen]()
        is_new = _address(item) not in earlier
        referred_to: set[int] = set()  # A session and its parts. Only its arrays count as buffers.
        for part, holder in _parts(item):
            before = earlier.get(address := _address(part))
            if id(holder) in referred_to or (is_new and before and self._history.may_be_session(part)):
                referred_to.add(id(part))
            values = snapshot(part) if is_array(part) or id(part) not in referred_to else {}
            since = before.first if before else self._count
            parts[address] = now = _Seen(part, since, self._count, self._deliveries(), values)
            if before and values:
                self._compare(before, now, waiting)
            if address in self._first:
                self._first[address] = now
            elif len(self._first) < _FIRST_PARTS and self._first_bytes < _FIRST_BYTES:
                self._first_bytes += sys.getsizeof(part) if isinstance(part, CONTAINERS) else size_of(part)
                self._first[address] = now
        self._last = [parts, *self._last[: _LAST_ITEMS - 1]]

    def _compare(self, before: _Seen, now: _Seen, waiting: float) -> None:
        changed = [old for name, old in before.snapshot.items() if not _is_same(old, now.snapshot.get(name))]
        if not changed:
            return
        distance, owns = now.last - before.last, self._owns(now.part)
        # The consumer may have noted a failure and queued a job again, or set a replayed sample's priority.
        by_consumer = now.deliveries != before.deliveries and not (owns and distance == 1)
        is_excused = not is_array(now.part) and (by_consumer or distance > _LAST_ITEMS)
        now.changes = 0 if is_excused else before.changes + 1
        is_priority = now.deliveries > 0 and all(map(is_number, changed))
        # One change may be the work of later code, unless none has had the part.
        if now.changes > 1 or now.last - now.first <= waiting or (owns and not is_priority):
            raise Error(
                f"{self._name} yields a {type(now.part).__name__} again that has changed since the last "
                "time. The earlier item changes with it, since the engine reads ahead. Yield a copy of it, "
                "or leave the object that holds it out of the item. If later code changes it, change a copy."
            )

    def _owns(self, part: Any) -> bool:
        """Whether later steps must leave it alone. A stream's item may be a job that they queue again."""
        return False


def _parts(item: Any) -> Iterator[tuple[Any, Any]]:
    return walk(list(objects_in(item)), public=False)


def _is_same(old: Any, new: Any) -> bool:
    return bool(old is new or (type(old) is type(new) and old == new))


def _address(part: Any) -> Any:
    """Two views of the same values have the same address."""
    try:
        part = np.asarray(part) if type(part) is memoryview else part
        return part.ctypes.data if hasattr(type(part), "ctypes") else part.data_ptr(), part.shape, part.dtype
    except Exception:  # It is neither an array nor a dense tensor.
        return id(part)


class Outputs(Watch):
    """For a stage or a `flat_map`. It copies deques, sets, mappings, and records that hold arrays.

    It copies no object of a class that its inputs have, since an input's producer may be watching it.
    """

    def __init__(
        self,
        name: str,
        deliveries: Callable[[], int] = lambda: 0,
        inputs: Any = None,
        history: History | None = None,
    ) -> None:
        super().__init__(name, deliveries, history=history)
        self._unread, self._input_kinds, self._depth = [inputs], set[type](), 0

    def given(self, inputs: list[Any]) -> None:
        for each in objects_in(inputs):
            for part, _ in walk([each], public=False):
                self._input_kinds.add(type(part))
                if self._count:  # A later step may have changed a job, and queued it again.
                    for parts in (*self._last, self._first):
                        parts.pop(id(part), None)

    def _owns(self, part: Any) -> bool:
        return not hasattr(part, "getbands")  # Decoding changes an image.

    def _on_object(self, value: Any) -> Any:
        value = super()._on_object(value)
        if self._depth == _DEPTH or type(value) in self._input_kinds or not _is_record(value):
            return value
        if self._unread:  # A `flat_map` walks its input only now, since most never yield a record.
            self.given([self._unread.pop()])
            return self._on_object(value)
        self._depth += 1
        twin = copy.copy(value)
        if isinstance(twin, dict | UserDict | deque):
            for key, part in list(enumerate(twin) if isinstance(twin, deque) else twin.items()):
                twin[key] = detached(part, self._on_object)
        elif not isinstance(twin, set):
            for name, part in attributes_of(twin).items():
                if _holds_arrays(part):
                    object.__setattr__(twin, name, detached(part, self._on_object))
        self._depth -= 1
        return twin


@lru_cache(1024)
def _may_be_record(kind: Any) -> bool:
    is_known = issubclass(kind, (dict, UserDict, deque, set, SimpleNamespace)) or is_dataclass(kind)
    return is_known and not is_handle(kind)


def _is_record(value: Any) -> bool:
    if not _may_be_record(cast(Any, type(value))):
        return False
    return isinstance(value, CONTAINERS) or any(map(_holds_arrays, attributes_of(value).values()))


def _holds_arrays(value: Any) -> bool:
    return type(value) not in IMMUTABLE and any(is_array(part) for part, _ in walk([value], public=False))
