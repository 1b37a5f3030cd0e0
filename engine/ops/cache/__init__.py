"""`cache`: keeps items by sample, or else as a recording of one epoch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from headrace.ops.cache.digest import digest
from headrace.ops.cache.lookup import cache_steps
from headrace.ops.cache.recording import Recording
from headrace.ops.cache.stores import DiskStore, Memory, MemoryStore, Store
from headrace.ops.one_shot import bookmark
from headrace.plan.planner import Planner
from headrace.plan.recipe import ItemOp, Op, Recipe
from headrace.plan.text import call_text
from headrace.runtime.failure import describe


@dataclass(frozen=True, eq=False)
class Cache(ItemOp):
    path: Path | None
    memory: Memory = field(default_factory=Memory)
    """Without a path, the records. They last as long as a pipeline that has this step."""

    name = "cache"
    per_item = False
    keeps_items = True

    def placed_among(self, earlier: list[Op]) -> list[Op]:
        """It moves before operations that only arrange samples, so that each epoch arranges them anew."""
        at = len(earlier)
        while at and earlier[at - 1].commutes_with_cache:
            at -= 1
        return [*earlier[:at], self, *earlier[at:]]

    def most_used(self, outputs: float) -> float:
        """A recording would take a stream that is read no further for a whole one."""
        return math.inf

    def prepare(self, planner: Planner, before: Sequence[Op]) -> None:
        """Every step before a cache by sample skips the samples that the cache has."""
        if _by_sample(planner.recipe, before):
            # The order is no part of the cache's name, so every rank can use every sample.
            store = self._store(planner.recipe, [op for op in before if op.per_item])
            planner.caches.append(partial(cache_steps, store))
            planner.plan.openers.append(store.open)
            planner.plan.closers += [store.close, store.publish]

    def build(self, planner: Planner) -> None:
        before = planner.operations[: planner.operations.index(self)]
        if not _by_sample(planner.recipe, before):
            planner.flush()
            store = self._store(planner.recipe, before)
            planner.plan.openers.append(store.open)
            planner.plan.closers.append(store.close)
            planner.plan.cursor_width = 0
            planner.add(Recording(planner.take_stages(), store, planner.tuner()))
            bookmark(planner, self)
        elif len(planner.caches) == 1 and planner.steps:
            # Without a flush, later steps can join the map stage of the last cache.
            planner.caches.pop()(planner, planner.functions)
        else:
            planner.flush()
            planner.caches.pop(0)

    def _store(self, recipe: Recipe, before: Sequence[Op]) -> Store:
        if self.path is None:
            return MemoryStore(self.memory)
        try:
            name = digest(replace(recipe, operations=tuple(before)).cache_key())
        except Exception as error:
            raise ValueError(
                f"a cache on disk is named after its source and steps, and these cannot be examined: "
                f"{describe(error)}. Open such handles when they are first used, or cache in memory."
            ) from error
        return DiskStore(self.path / name)

    def shapes_cursor(self, recipe: Recipe, before: Sequence[Op]) -> bool:
        return not _by_sample(recipe, before)

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        if _by_sample(recipe, before) or recipe.one_shot:
            return None
        return f"seeks in the recording of {self.describe()} if that is whole, and else replays the epoch"

    def cache_key(self) -> None:
        return None

    def describe(self) -> str:
        return call_text("cache", *([repr(str(self.path))] if self.path else []))


def _by_sample(recipe: Recipe, before: Sequence[Op]) -> bool:
    """Whether each item that reaches the cache comes of one sample that can be asked for again."""
    return recipe.indexed and not any(op.merges_samples for op in before)
