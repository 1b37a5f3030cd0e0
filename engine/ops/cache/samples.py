"""Caching by sample, for items that can be asked for in any order."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints, to_samples
from headrace.formats.storage.extents import supplied_by
from headrace.ops.cache.layouts import Wanted
from headrace.ops.cache.segments import LENGTH
from headrace.ops.cache.stores import Store
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import CACHED, DROPPED, AllCached, Failure
from headrace.runtime.step import Job, Step


class Samples:
    """What one sequence of steps has made of each sample, by the sample's key."""

    def __init__(self, store: Store, keys: Callable[[Chunk], Ints]) -> None:
        """`keys` gives a chunk's 64-bit keys."""
        self.store, self.keys = store, keys

    def has(self, keys: Ints) -> NDArray[np.bool_]:
        return self.store.has(keys)

    def put(self, keys: Ints, chunk: Chunk) -> None:
        """A bad sample is left out, to be tried again next time."""
        if chunk.failed:
            rows = [
                row for row, item in enumerate(chunk.data) if item is DROPPED or type(item) is not Failure
            ]
            self.store.put(keys[rows], [chunk.data[row] for row in rows])
        else:
            self.store.put(keys, chunk.items() if chunk.data is None else chunk.data)


class StoreAndLoad(Step):
    """Stores the samples that were just made, and loads those that were marked."""

    name, on = "cache", "thread"

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        keys = self._samples.keys(chunk)
        self._samples.store.sync()
        if not chunk.failed:
            self._samples.put(keys, chunk)
            return chunk
        if type(chunk.data) is AllCached or all(map(operator.is_, chunk.data, repeat(CACHED))):
            return self._load(chunk, keys, job)
        store, hits = self._samples.store, np.array([item is CACHED for item in chunk.data])
        entries = store.find(keys)
        chunk = job.fitting(chunk, entries[LENGTH] * hits)
        self._samples.put(keys[: len(chunk)], chunk)
        items, rows = list(chunk.data), np.flatnonzero(hits[: len(chunk)])
        for row, sample in zip(
            rows.tolist(), to_samples(store.load(entries[:, rows], Wanted())), strict=True
        ):
            items[row] = sample
        kept = [row for row, item in enumerate(items) if item is not DROPPED]
        return chunk.holding(items) if len(kept) == len(items) else chunk.holding(items).pick(kept)

    def _load(self, chunk: Chunk, keys: Ints, job: Job) -> Chunk:
        """A chunk that the cache has whole, which goes on as columns."""
        store, allocate = self._samples.store, self.allocator(job)
        entries = store.find(keys)
        chunk = job.fitting(chunk, entries[LENGTH])
        entries = entries[:, : len(chunk)]
        if (filtered := store.is_filtered(entries)).any():
            chunk, entries = chunk.at(chunk.rows[~filtered], chunk.cursors[~filtered]), entries[:, ~filtered]
        with supplied_by(partial(allocate, None)):
            columns = store.load(entries, Wanted(allocate, self.leaves_unread, ragged=self.fills_batch))
        return chunk.holding(columns, failed=False)
