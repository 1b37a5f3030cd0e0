"""Keeps what a generator has yielded safe from the generator, which may fill a buffer again.

The engine reads ahead, so a generator goes on before its item is used. `detached` copies the item's arrays
and plain containers. `Outputs` also copies the records of a stage or a `flat_map`. Any other object is passed
on as it is, since it may be large or awaited, and `Watch` refuses a generator that refills one.
"""

import copy
import math
import sys
from collections import UserDict, deque
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from headrace.formats.columns import IMMUTABLE
from headrace.formats.errors import Error
from headrace.runtime.chunk import detached, objects_in, size_of
from headrace.runtime.originals import is_handle
from headrace.sketch import CONTAINERS, attributes_of, is_array, shallow_sketch, walk

_FIRST_ITEMS, _PERIOD, _RUN = 64, 1024, 8
_DEPTH = 4  # Of records within records that are copied. A record may lead to a whole search tree.
_COPIED_BYTES = 1 << 18  # A larger container in a record is taken for a shared table, such as a vocabulary.
_ATTEMPTS = 7
# A generator may fill several buffers in turn. So the last items are remembered, and more while they fit.
_LAST_ITEMS, _MOST_PARTS, _MOST_BYTES = 4, 128, 1 << 26


class Schedule:
    """Which items to watch, since that takes time: the first that have objects, then a few in each period."""

    def __init__(self) -> None:
        self._count = 0

    def is_due(self) -> bool:
        self._count += 1
        return self._count <= _FIRST_ITEMS or self._count % _PERIOD < _RUN


@dataclass(slots=True)
class _Seen:
    """A part of a watched item."""

    part: Any
    number: int
    """Of the last item that had it."""
    sketch: int
    """It is 0 if the part may change."""
    changes: int
    """How often in a row it had changed when it was yielded again."""
    nbytes: int


class Watch:
    """Detaches one generator's items. It refuses a buffer that several of them share, and that changes."""

    def __init__(
        self, name: str, on_objects: Callable[[], None] = lambda: None, schedule: Schedule | None = None
    ) -> None:
        """`on_objects` is called for each item that has objects."""
        self._name, self._schedule = name, schedule or Schedule()
        self._on_objects, self._has_objects = on_objects, False
        self._count = self._nbytes = 0
        self._seen: dict[Any, _Seen] = {}
        """By address, the parts of the items since the watch was last off, the oldest first."""

    def __call__(self, item: Any, waiting: float = math.inf) -> Any:
        """The last `waiting` items have reached no later step."""
        self._count += 1
        item = detached(item, self._on_object)
        if self._has_objects:
            self._has_objects = False
            self._on_objects()
            if self._schedule.is_due():
                self._check(item, waiting)
            elif self._seen:
                self._seen, self._nbytes = {}, 0
        return item

    def _on_object(self, value: Any) -> Any:
        self._has_objects = True
        # An image from `Image.fromarray` may be a view of an array, which it gives no way to find.
        is_view = hasattr(type(value), "getbands") and value.readonly and not value.format
        return value.copy() if is_view else value

    def _check(self, item: Any, waiting: float) -> None:
        referred_to: set[int] = set()  # As a session or a log: only its arrays count as buffers.
        is_new = _address(item) not in self._seen
        for part, holder in walk(list(objects_in(item)), public=False):
            before = self._seen.get(address := _address(part))
            is_shared = is_new and before is not None and not isinstance(part, CONTAINERS)
            if is_shared or id(holder) in referred_to:
                referred_to.add(id(part))
            now = shallow_sketch(part) if is_array(part) or id(part) not in referred_to else 0
            changes = 0
            if before is not None and now and before.sketch not in (0, now):
                changes = before.changes + 1
                if self._is_refill(part, self._count - before.number <= waiting, changes):
                    raise Error(
                        f"{self._name} yields a {type(part).__name__} again that has changed since the last "
                        "time. The earlier item changes with it, since the engine reads ahead. Yield a copy "
                        "of it, or leave the object that holds it out of the item."
                    )
            self._forget(address)
            self._seen[address] = seen = _Seen(part, self._count, now, changes, _own_bytes(part))
            self._nbytes += seen.nbytes
        while len(self._seen) > _MOST_PARTS or self._nbytes > _MOST_BYTES:
            if self._seen[oldest := next(iter(self._seen))].number > self._count - _LAST_ITEMS:
                break
            self._forget(oldest)

    def _is_refill(self, part: Any, is_waiting: bool, changes: int) -> bool:
        """A later step may have decoded an image, or counted a job's attempts and queued it again."""
        return is_waiting or changes > (1 if is_array(part) else _ATTEMPTS)

    def _forget(self, address: Any) -> None:
        if (seen := self._seen.pop(address, None)) is not None:
            self._nbytes -= seen.nbytes


def _own_bytes(part: Any) -> int:
    return sys.getsizeof(part) if isinstance(part, CONTAINERS) else size_of(part)


def _address(part: Any) -> Any:
    """Two views of the same values have the same address."""
    try:
        part = np.asarray(part) if type(part) is memoryview else part
        return part.ctypes.data if hasattr(type(part), "ctypes") else part.data_ptr(), part.shape, part.dtype
    except Exception:  # It is neither an array nor a dense tensor.
        return id(part)


class Outputs(Watch):
    """For a stage or a `flat_map`. It copies deques, sets, mappings and records.

    It copies no object of a class that its inputs have, since an input's producer may be watching it.
    """

    def __init__(
        self,
        name: str,
        inputs: Any = None,
        schedule: Schedule | None = None,
        has_delivered: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(name, schedule=schedule)
        self._has_delivered = has_delivered
        self._unread, self._input_kinds, self._depth = [inputs], set[type](), 0

    def given(self, inputs: list[Any]) -> None:
        for each in objects_in(inputs):
            for part, _ in walk([each], public=False):
                self._input_kinds.add(type(part))
                if self._seen:  # A later step may have changed a job, and queued it again.
                    self._forget(_address(part))

    def _is_refill(self, part: Any, is_waiting: bool, changes: int) -> bool:
        """A buffer must not change. The consumer may set an attribute, such as a sample's priority."""
        if hasattr(part, "getbands"):  # Decoding changes an image.
            return super()._is_refill(part, is_waiting, changes)
        is_buffer = is_array(part) or isinstance(part, CONTAINERS)
        return is_buffer or super()._is_refill(part, not self._has_delivered(), changes)

    def _on_object(self, value: Any) -> Any:
        value = super()._on_object(value)
        if self._depth == _DEPTH or type(value) in self._input_kinds or not self._is_copied(value):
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
                if type(part) not in IMMUTABLE and not _is_table(part):
                    object.__setattr__(twin, name, detached(part, self._on_object))
        self._depth -= 1
        return twin

    def _is_copied(self, value: Any) -> bool:
        if not _may_be_record(cast(Any, type(value))):
            return False
        if isinstance(value, CONTAINERS):
            return True
        parts = [part for part in attributes_of(value).values() if type(part) not in IMMUTABLE]
        # A record with an event or a future is awaited, and one within a record may be a shared setting.
        is_shared = self._depth or any(is_handle(cast(Any, type(part))) for part in parts)
        return not is_shared or any(is_array(part) for part, _ in walk(parts, public=False))


@lru_cache(1024)
def _may_be_record(kind: Any) -> bool:
    is_known = issubclass(kind, (dict, UserDict, deque, set, SimpleNamespace)) or is_dataclass(kind)
    return is_known and not is_handle(kind)


def _is_table(value: Any) -> bool:
    parts = [part for part, _ in walk([value], public=False)]
    return not any(map(is_array, parts)) and max(map(sys.getsizeof, parts), default=0) > _COPIED_BYTES
