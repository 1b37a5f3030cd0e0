"""Finds which samples a cache by sample already has, so that the steps before the cache skip them."""

import copy
from collections.abc import Sequence

import anyio
import numpy as np

from headrace.batch import KEY
from headrace.formats.columns import Ints
from headrace.ops.cache.base import Level, RunCache
from headrace.ops.cache.compare import SampleComparison, is_trial
from headrace.ops.cache.disk import DiskCache
from headrace.ops.cache.samples import Samples, StoreAndLoad
from headrace.ops.cache.stores import Store
from headrace.plan.planner import Planner
from headrace.runtime.chunk import Chunk
from headrace.runtime.dispatch import MapStage
from headrace.runtime.failure import CACHED, AllCached
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.step import Job
from headrace.runtime.witness import Witnesses
from headrace.stages.lister import Lister

_POLL_SECONDS = 0.005


def cache_steps(cache: RunCache, planner: Planner, salt: int) -> None:
    """Put the planner's waiting steps between a lookup in the cache and a write to it."""
    recipe, stages = planner.recipe, planner.plan.all_stages
    # After a `flat_map` an id has many rows, and after a `zip` a row has many ids.
    by_id = not planner.has_new_items and all(
        getattr(part.start, "alike", True) for part, _ in recipe.parts()
    )
    lister = stages[0] if isinstance(stages[0], Lister) and not recipe.inputs else None
    level = cache.add_level(
        Level(salt, [leaf.source for leaf, _ in recipe.leaves()] if by_id else [], lister)
    )
    planner.add(lookup := Lookup(cache, level, stages))
    watching = (each for each in planner.all_caches if each is cache or each.follows(cache))
    witnesses = Witnesses(each.witness for each in watching if each.witness is not None)
    planner.steps = [
        *(step.replace(cached=True, witnesses=witnesses) for step in planner.steps),
        _Keep(lookup),
    ]


class Lookup(Stage):
    """Marks the rows that are cached, so that every step up to `StoreAndLoad` skips them."""

    summary = "cache: marks the samples that it has, which the next steps pass over"

    def __init__(self, cache: RunCache, level: Level, stages: Sequence[Stage]) -> None:
        """`stages` is the plan's list, to which this stage and the next ones are yet to be added."""
        super().__init__()
        self.cache, self._level, self._stages = cache, level, stages
        self.pending: set[int] = set()
        """The keys of the rows that are being made."""
        self.comparison: SampleComparison | None = None
        if isinstance(cache, DiskCache) and cache.key is None:
            self.comparison = SampleComparison(cache, level, self._makers, from_lister=len(stages) == 1)

    def samples_in(self, store: Store) -> Samples:
        return Samples(store, lambda chunk: self.cache.keys(self._level, store, chunk.rows))

    def _makers(self) -> list[MapStage]:
        """The stages from the next one to the one that stores the samples."""
        makers = []
        for stage in self._stages[self._stages.index(self) + 1 :]:
            assert isinstance(stage, MapStage)
            makers.append(stage)
            if any(isinstance(step, _Keep) for step in stage.steps):
                break
        return makers

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        cache, pending, waited = self.cache, self.pending, False
        shows = self._level is cache.levels[-1]
        async for chunk in inbox:
            if self.comparison is not None and self.comparison.is_due():
                await self.comparison.run(chunk, context)
            if self._has(chunk).all():
                cache.progress.add(0)
                await outbox.send(chunk.holding(AllCached([CACHED] * len(chunk)), failed=True))
                continue
            if not waited:
                await context.previous_epoch()  # That epoch may be making these very samples.
                pending.clear()
                waited = True
                cache.progress.total = self._level.source_length() if len(cache.levels) == 1 else None
            while len(chunk):
                count, found, listed = 0, self._has(chunk).tolist(), chunk.rows[:, KEY].tolist()
                while count < len(chunk) and (found[count] or listed[count] not in pending):
                    if not found[count]:
                        pending.add(listed[count])
                    count += 1
                if count:
                    cache.progress.add(found[:count].count(False) if shows else 0)
                    await outbox.send(_marked(chunk[:count], found[:count]))
                    chunk = chunk[count:]
                else:  # A sample is wanted again while it is still being made.
                    await anyio.sleep(_POLL_SECONDS)
        if shows and waited:
            cache.progress.end()

    def _has(self, chunk: Chunk) -> np.ndarray:
        store = self.cache.store
        keys: Ints = self.cache.keys(self._level, store, chunk.rows)
        return store.has(keys)


def _marked(chunk: Chunk, found: list[bool]) -> Chunk:
    if not any(found):
        return chunk
    return chunk.holding([CACHED if hit else item for hit, item in zip(found, chunk.items(), strict=True)])


class _Keep(StoreAndLoad):
    """`StoreAndLoad` for a cache whose store may be replaced during the run."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        lookup = self._lookup
        if lookup.comparison is not None and is_trial(chunk):
            lookup.comparison.receive(chunk)
            return chunk[:0]
        step = copy.copy(self)
        step._samples = self._samples_for(chunk)
        done = StoreAndLoad.__call__(step, chunk, job)
        if lookup.pending:
            lookup.pending.difference_update(chunk.rows[: job.cut, KEY].tolist())
        return done

    def _samples_for(self, chunk: Chunk) -> Samples:
        """Those of the latest store that has all the marked rows."""
        *earlier, samples = map(self._lookup.samples_in, self._lookup.cache.stores.copy())
        if earlier and chunk.failed:
            marked = [item is CACHED for item in chunk.data]
            while earlier and not samples.has(samples.keys(chunk)[marked]).all():
                samples = earlier.pop()
        return samples
