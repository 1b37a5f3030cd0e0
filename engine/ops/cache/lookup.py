"""Finds which samples a cache by sample already has, so that the steps before the cache skip them."""

from functools import partial

import anyio
import numpy as np

from headrace.batch import KEY
from headrace.formats.columns import Ints
from headrace.ops.cache.samples import Samples, StoreAndLoad
from headrace.ops.cache.stores import Store
from headrace.plan.planner import Planner
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import CACHED
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.transforms.random import derive

_POLL_SECONDS = 0.005


def cache_steps(store: Store, planner: Planner, salt: int) -> None:
    """Put the planner's waiting steps between a lookup in the cache and a write to it."""
    samples = Samples(store, partial(_keys, salt))
    planner.add(Lookup(samples))
    planner.steps = [*(step.replace(cached=True) for step in planner.steps), StoreAndLoad(samples)]


def _keys(salt: int, chunk: Chunk) -> Ints:
    return derive(chunk.rows[:, KEY], salt).view(np.int64)


class Lookup(Stage):
    """Marks the rows that are cached, so that every step up to `StoreAndLoad` skips them."""

    summary = "cache: marks the samples that it has, which the next steps pass over"

    def __init__(self, samples: Samples) -> None:
        super().__init__()
        self._samples = samples

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        samples, pending, waited = self._samples, self._samples.pending, False
        async for chunk in inbox:
            if samples.has(keys := samples.keys(chunk)).all():
                await outbox.send(chunk.holding([CACHED] * len(chunk), failed=True))
                continue
            if not waited:
                await context.previous_epoch()  # That epoch may be making these very samples.
                pending.clear()
                waited = True
            while len(keys):
                count, found, listed = 0, samples.has(keys).tolist(), keys.tolist()
                while count < len(keys) and (found[count] or listed[count] not in pending):
                    if not found[count]:
                        pending.add(listed[count])
                    count += 1
                if count:
                    await outbox.send(_marked(chunk[:count], found[:count]))
                    chunk, keys = chunk[count:], keys[count:]
                else:  # A sample is wanted again while it is still being made.
                    await anyio.sleep(_POLL_SECONDS)


def _marked(chunk: Chunk, found: list[bool]) -> Chunk:
    if not any(found):
        return chunk
    return chunk.holding([CACHED if hit else item for hit, item in zip(found, chunk.items(), strict=True)])
