"""The chunk: all that a channel carries."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headrace.batch import (
    EPOCH,
    ID,
    KEY,
    LINEAGE,
    MASK,
    NO_RECEIPT,
    NO_SOURCE,
    RECEIPT,
    ROW_WIDTH,
    SOURCE,
    Batch,
    Rows,
    as_batch,
    rows_of,
)
from headrace.formats.columns import IMMUTABLE, SCALARS, Columns, Ints, like, map_leaves, to_samples
from headrace.runtime.cursor import Noted
from headrace.runtime.failure import AllCached, Failure
from headrace.transforms.fields import is_tensor as is_tensor
from headrace.transforms.random import Keys, derive

ORIGINS = 4096
"""After pipelines are combined, a row's key modulo this is the number of its source."""

_ITEM_OVERHEAD = 64  # Its row, its cursor and its place in a list.
_SCALAR_BYTES, _TEXT_OVERHEAD = 8, 48
_FEW_VALUES = 4


@dataclass(slots=True)
class Chunk:
    """A run of items, in order. They are samples or, once there are `members`, batches."""

    rows: Rows
    cursors: Ints
    """For each item, where each stage so far would resume to give the next one. See also `cursor.py`."""
    data: Columns = None
    members: list[Rows] | None = None
    """The rows of each batch."""
    failed: bool = False
    """Some items may be Failures. `data` is then a plain list."""
    packed: bool = False
    """`data` is collated, so that a slice of it is a batch."""
    item_bytes: int = _ITEM_OVERHEAD
    """An item's size, or the largest size that it is expected to reach."""
    kind: type | None = None
    """The type of every item, if the step that made them happens to know."""

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrays are sent in C order, so the rows go transposed, as they lie in memory."""
        rest = self.cursors, self.data, self.members, self.failed, self.packed, self.item_bytes
        return from_columns, (self.rows.T, *rest)

    def __getitem__(self, span: slice) -> "Chunk":
        data = None if self.data is None else map_leaves(lambda leaf: leaf[span], self.data)
        members = None if self.members is None else self.members[span]
        return Chunk(
            self.rows[span], self.cursors[span], data, members, self.failed, self.packed, self.item_bytes
        )

    @property
    def ids(self) -> Ints:
        return self.rows[:, ID].copy()

    @property
    def weight(self) -> int:
        return len(self.rows) * self.item_bytes

    def items(self) -> list[Any]:
        """The items, as a function or the consumer gets them."""
        if self.members is not None:
            return list(map(as_batch, self.data, self.members))
        return [None] * len(self) if self.data is None else to_samples(self.data)

    @property
    def all_failed(self) -> bool:
        return self.failed and (type(self.data) is AllCached or kinds_of(self.data) == {Failure})

    def holding(self, items: Columns, failed: bool | None = None) -> "Chunk":
        """The same rows, with other items. By default it looks through their list for a Failure."""
        failed = Failure in map(type, items) if failed is None else failed
        return Chunk(self.rows, self.cursors, items, self.members, failed, False, self.item_bytes)

    def pick(self, indices: Sequence[int]) -> "Chunk":
        """The items at these indices, with their rows and cursors."""
        items, index = self.items(), np.asarray(indices, np.int64)
        members = None if self.members is None else [self.members[i] for i in indices]
        picked = Chunk(self.rows[index], self.cursors[index], members=members, item_bytes=self.item_bytes)
        kept = [items[i] for i in indices]
        if self.members is None and 2 * len(kept) < len(self):
            kept = detached(kept)  # Or a few views would keep the whole chunk in memory.
        return picked if self.data is None else picked.holding(kept)

    def at(self, rows: Rows, cursors: Ints) -> "Chunk":
        """The same items, with other rows and cursors. `dataclasses.replace` would be too slow here."""
        return Chunk(rows, cursors, self.data, self.members, self.failed, self.packed, self.item_bytes)

    def counted(self, counts: ArrayLike | Noted) -> "Chunk":
        """With one more entry on each cursor: numbers, a `Noted` for all, or a `cursor.column`."""
        dtype = np.result_type(self.cursors, counts := np.asarray(counts))
        cursors = np.empty((len(self), self.cursors.shape[1] + 1), dtype)
        cursors[:, :-1], cursors[:, -1] = self.cursors, counts
        return self.at(self.rows, cursors)


def from_columns(columns: Ints, *rest: Any) -> Chunk:
    return Chunk(columns.T, *rest)


def concatenate(first: Chunk, second: Chunk) -> Chunk:
    joined = Chunk(
        np.concatenate([first.rows, second.rows]),
        np.concatenate([first.cursors, second.cursors]),
        item_bytes=max(first.item_bytes, second.item_bytes),
    )
    if first.members is not None and second.members is not None:
        joined.members = first.members + second.members
    return joined if first.data is None else joined.holding(first.items() + second.items())


def new_rows(seed: Keys, epochs: ArrayLike, ids: Ints) -> Rows:
    rows = np.empty((len(ids), ROW_WIDTH), np.int64, order="F")  # Stages work on whole columns.
    rows[:, ID], rows[:, EPOCH], rows[:, MASK] = ids, epochs, 1
    rows[:, SOURCE], rows[:, LINEAGE], rows[:, RECEIPT] = NO_SOURCE, 0, NO_RECEIPT
    rows[:, KEY] = derive(seed, ids).view(np.int64)
    return rows


def rekey(rows: Rows, salts: ArrayLike) -> None:
    """Give new keys to rows that come from one sample, so that their draws differ."""
    rows[..., KEY] = rekeyed(rows[..., KEY], salts)


def rekeyed(keys: Ints, salts: ArrayLike) -> Ints:
    return derive(keys, salts).view(np.int64) // ORIGINS * ORIGINS + keys % ORIGINS


def keys_of(rows: Rows, *, by_epoch: bool = True) -> Keys:
    """What each row's draws come from: in its own epoch, or as in epoch 0."""
    return derive(rows[..., KEY], rows[..., EPOCH] * by_epoch).ravel()


def bytes_per_item(data: Columns, count: int) -> int:
    return _ITEM_OVERHEAD + size_of(data) // max(count, 1)


def size_of(value: Any) -> int:
    """About how many bytes it holds."""
    try:
        return _size_of(value)
    except Exception:  # The value contains itself, or its `__getattr__` raises.
        return _ITEM_OVERHEAD


def _size_of(value: Any) -> int:
    # Each result of a user's function is weighed, so the usual types come first.
    if (kind := type(value)) is np.ndarray:
        return value.nbytes  # type: ignore[no-any-return]
    if kind in SCALARS:
        return _SCALAR_BYTES
    if kind is str or kind is bytes:
        return _TEXT_OVERHEAD + len(value)
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return _size_of_object(value)
    elif len(value) > _FEW_VALUES and SCALARS.issuperset(map(type, value)):
        return 8 * len(value)
    elif len(value) > _FEW_VALUES and {str, bytes}.issuperset(map(type, value)):
        return _TEXT_OVERHEAD * len(value) + sum(map(len, value))
    total = 0
    for each in value:
        total += _SCALAR_BYTES if type(each) in SCALARS else _size_of(each)
    return total


def _size_of_object(value: Any) -> int:
    if (size := _nbytes(value)) is not None:
        return size
    if hasattr(value, "getbands"):  # A Pillow image, whose pixels Python does not count.
        return int(value.width * value.height * len(value.getbands()))
    # One level into other objects, such as dataclasses. Any deeper could meet a cycle.
    attributes = getattr(value, "__dict__", {}).values()
    return sys.getsizeof(value) + sum(_nbytes(each) or sys.getsizeof(each) for each in attributes)


def _nbytes(value: Any) -> int | None:
    try:
        size = getattr(value, "nbytes", None)
    except Exception:  # A sparse tensor raises, and so may any `__getattr__`.
        return size_of(value._values()) + size_of(value._indices()) if _is_sparse(value) else None
    return size if isinstance(size, int) else None


def _is_sparse(value: Any) -> bool:
    return is_tensor(type(value)) and bool(value.is_sparse)


def kinds_of(items: Sequence[Any]) -> set[type]:
    if items and operator.countOf(map(type, items), type(items[0])) == len(items):  # Quicker than a set.
        return {type(items[0])}
    return set(map(type, items))


def all_immutable(items: Sequence[Any]) -> bool:
    return kinds_of(items) <= IMMUTABLE


def detached(sample: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """A copy that a function can change in place, leaving the source as it was.

    It has copies of containers and arrays. Any other object is shared, or replaced by what `other` gives.
    """
    kind = type(sample)
    if kind in IMMUTABLE:
        return sample
    if kind is dict:
        twin = sample.copy()
        for name, value in sample.items():
            if type(value) not in IMMUTABLE:
                twin[name] = detached(value, other)
        return twin
    if isinstance(sample, np.ndarray):
        twin = np.array(sample) if kind is np.memmap else sample.copy()
        if other is not None and twin.dtype == object:
            for index, value in np.ndenumerate(sample):
                twin[index] = detached(value, other)
        return twin
    if kind is list:
        return sample.copy() if all_immutable(sample) else [detached(value, other) for value in sample]
    if kind is Batch:
        return as_batch(detached(dict(sample), other), rows_of(sample))
    if kind is tuple or (isinstance(sample, tuple) and hasattr(sample, "_make")):
        return like(sample, [detached(value, other) for value in sample])
    if kind is bytearray:
        return sample.copy()
    if is_tensor(kind):
        return sample.clone()
    return sample if other is None else other(sample)


def objects_in(item: Any) -> Iterator[Any]:
    """The values that are neither immutable nor plain containers, in the item and its containers."""
    if type(item) in (dict, list, tuple, Batch):
        values = list(item.values()) if isinstance(item, dict) else item
        for value in () if all_immutable(values) else values:
            yield from objects_in(value)
    elif type(item) not in IMMUTABLE:
        yield item
