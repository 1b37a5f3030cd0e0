"""Keeps what a generator has yielded safe from the generator, which may fill a buffer again.

The engine reads ahead, so a generator goes on before its item is used. `detached` copies the item's arrays
and plain containers. `Outputs` also copies the records of a stage or a `flat_map`. Any other object is passed
on as it is, since it may be large or awaited, and `Watch` refuses a generator that refills one.
"""

import copy
from collections import UserDict, deque
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from headrace.formats.columns import IMMUTABLE
from headrace.formats.errors import Error
from headrace.runtime.chunk import detached, objects_in
from headrace.runtime.originals import is_handle
from headrace.sketch import CONTAINERS, attributes_of, is_array, sketch, walk

_FIRST_ITEMS, _PERIOD, _RUN = 64, 1024, 8
_DEPTH = 4  # Of records within records that are copied. A record may lead to a whole search tree.
_REMEMBERED = 4  # Items, for a generator that fills several buffers in turn.


class Schedule:
    """Which items to watch, since that takes time: the first that have objects, then a few in each period."""

    def __init__(self) -> None:
        self._count = 0

    def is_due(self) -> bool:
        self._count += 1
        return self._count <= _FIRST_ITEMS or self._count % _PERIOD < _RUN


class Watch:
    """Detaches one generator's items. It refuses a buffer that several of them share, and that changes."""

    def __init__(
        self, name: str, on_objects: Callable[[], None] = lambda: None, schedule: Schedule | None = None
    ) -> None:
        """`on_objects` is called for each item that has objects."""
        self._name, self._schedule = name, schedule or Schedule()
        self._on_objects, self._has_objects = on_objects, False
        self._earlier: deque[dict[Any, tuple[Any, int, int]]] | None = None
        """For each recent item, by address: a part, its sketch, and how often in a row that has changed."""

    def __call__(self, item: Any, waiting: int = _REMEMBERED) -> Any:
        """The last `waiting` items have reached no later step, so any change in them is the generator's."""
        item = detached(item, self._on_object)
        if self._has_objects:
            self._has_objects = False
            self._on_objects()
            if self._schedule.is_due():
                self._check(item, waiting)
            else:
                self._earlier = None
        return item

    def _on_object(self, value: Any) -> Any:
        self._has_objects = True
        # An image from `Image.fromarray` may be a view of an array, which it gives no way to find.
        is_view = hasattr(type(value), "getbands") and value.readonly and not value.format
        return value.copy() if is_view else value

    def _check(self, item: Any, waiting: int) -> None:
        self._earlier = self._earlier or deque(maxlen=_REMEMBERED)
        earlier = {address: entry for table in self._earlier for address, entry in table.items()}
        unused = set().union(*islice(reversed(self._earlier), waiting))
        table: dict[Any, tuple[Any, int, int]] = {}
        referred_to: set[int] = set()  # As a session or a log: only its arrays count as buffers.
        for part, holder in walk(list(objects_in(item)), public=False):
            address, is_object = _address(part), not isinstance(part, CONTAINERS)
            if id(holder) in referred_to or (is_object and address in earlier and part is not item):
                referred_to.add(id(part))
            _, before, changes = earlier.get(address, (None, None, 0))
            now = sketch(part) if is_array(part) or id(part) not in referred_to else 0
            changes = changes + 1 if now and before not in (None, now) else 0
            if changes >= (1 if address in unused else 2):  # One change may be the work of a later step.
                raise Error(
                    f"{self._name} has changed a {type(part).__name__} that it had yielded, and yields it "
                    "again. The earlier item would change with it, since the engine reads ahead. Yield a "
                    "copy of it, or leave the object that holds it out of the item."
                )
            table[address] = part, now, changes
        self._earlier.append(table)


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

    def __init__(self, name: str, inputs: Any = None, schedule: Schedule | None = None) -> None:
        super().__init__(name, schedule=schedule)
        self._unread, self._input_kinds, self._depth = [inputs], set[type](), 0

    def given(self, inputs: list[Any]) -> None:
        for each in objects_in(inputs):
            self._input_kinds.update(type(part) for part, _ in walk([each], public=False))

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
