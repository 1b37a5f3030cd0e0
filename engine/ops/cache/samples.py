"""Caching by sample, for items that can be asked for in any order."""

import io
import operator
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, to_samples
from headrace.formats.errors import Error
from headrace.ops.cache.stores import Store
from headrace.ops.cache.table import ABSENT, Table
from headrace.runtime.chunk import Chunk, detached, is_tensor
from headrace.runtime.failure import CACHED, DROPPED, Failure, describe
from headrace.runtime.step import Job, Step
from headrace.transforms.fields import AllocateColumn

_NOTHING = b"-"  # The record of a sample that a filter dropped. No pickle is so short.


class _TensorPickler(pickle.Pickler):
    """Pickles only a tensor's own elements. torch's pickle of a view holds the whole underlying tensor."""

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(kind := type(value)) or kind.__name__ != "Tensor":
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # NumPy has no such array.
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        return value.detach().clone().__reduce_ex__(5)


def pickled(item: Any) -> bytes:
    try:
        try:
            if "torch" not in sys.modules:
                return pickle.dumps(item, protocol=5)
            _TensorPickler(file := io.BytesIO(), protocol=5).dump(item)
            return file.getvalue()
        except (pickle.PicklingError, AttributeError):  # Such as an instance of a local class.
            return bytes(cloudpickle.dumps(item, protocol=5))
    except Exception as error:
        raise Error(f"a sample cannot be cached, since it does not pickle: {describe(error)}") from error


def _unpickled(record: bytes) -> Any:
    return DROPPED if record == _NOTHING else pickle.loads(record)


class Samples:
    """What one sequence of steps has made of each sample, by the sample's key."""

    def __init__(self, store: Store, table: Table | None, keys: Callable[[Chunk], Ints]) -> None:
        """What the table does not take is pickled into the store. `keys` gives a chunk's 64-bit keys."""
        self._store, self._table, self.keys = store, table, keys
        self.pending: set[int] = set()

    def _slots(self, keys: Ints) -> Ints:
        return self._table.slots.find(keys) if self._table else np.full(len(keys), ABSENT)

    def has(self, keys: Ints) -> NDArray[np.bool_]:
        tabled: NDArray[np.bool_] = self._slots(keys) != ABSENT
        return tabled if tabled.all() else tabled | self._store.has(keys.tolist())

    def put(self, keys: Ints, chunk: Chunk) -> None:
        """A bad sample is left out, to be tried again next time."""
        if chunk.failed:
            self._store.put(dict.fromkeys(keys[[item is DROPPED for item in chunk.data]].tolist(), _NOTHING))
            good = [row for row, item in enumerate(chunk.data) if type(item) is not Failure]
            keys, chunk = keys[good], chunk.pick(good)
        if len(keys) and not (self._table and self._table.put(keys, chunk.data)):
            self._store.put(dict(zip(keys.tolist(), map(pickled, chunk.items()), strict=True)))
        self._store.sync()

    def weigh(self, keys: Ints) -> Ints:
        """The bytes of each sample's record. Those in the table are all alike, and count as none."""
        weights, pickled = np.zeros(len(keys), np.int64), self._slots(keys) == ABSENT
        weights[pickled] = self._store.lengths(keys[pickled].tolist())
        return weights

    def columns(self, keys: Ints, allocate: AllocateColumn) -> Columns | None:
        """The samples, if the table has them all."""
        slots = self._slots(keys)
        return self._table.get(slots, allocate) if self._table and slots.min() != ABSENT else None

    def get(self, keys: Ints) -> list[Any]:
        tabled = self._slots(keys) != ABSENT
        columns = self.columns(keys[tabled], _new_column) if tabled.any() else []
        rows, records = iter(to_samples(columns)), iter(self._store.get(keys[~tabled].tolist()))
        return [detached(next(rows)) if is_row else _unpickled(next(records)) for is_row in tabled]


def _new_column(_: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.empty(shape, dtype)


class StoreAndLoad(Step):
    """Stores the samples that were just made, and loads those that were marked."""

    name, on = "cache", "thread"

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        samples, keys = self._samples, self._samples.keys(chunk)
        if chunk.failed and all(map(operator.is_, chunk.data, repeat(CACHED))):  # noqa: SIM102
            if (columns := samples.columns(keys, self.allocator(job))) is not None:
                return chunk.holding(columns, failed=False)
        if chunk.failed:
            weights, hits = np.zeros(len(chunk), np.int64), [item is CACHED for item in chunk.data]
            weights[hits] = samples.weigh(keys[hits])
            chunk = job.fitting(chunk, weights)
            keys = keys[: len(chunk)]
        samples.put(keys, chunk)
        samples.pending.difference_update(keys.tolist())
        if not chunk.failed:
            return chunk
        items = list(chunk.data)
        cached = [row for row, item in enumerate(items) if item is CACHED]
        for row, sample in zip(cached, samples.get(keys[cached]), strict=True):
            items[row] = sample
        kept = [row for row, item in enumerate(items) if item is not DROPPED]
        return chunk.holding(items) if len(kept) == len(items) else chunk.holding(items).pick(kept)
