"""`cache`: keeps items by sample, or else as a recording of one epoch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from headrace.formats.source import Source
from headrace.ops.cache.base import RunCache
from headrace.ops.cache.compare import CheckedRecording
from headrace.ops.cache.disk import DiskCache
from headrace.ops.cache.lookup import cache_steps
from headrace.ops.cache.stores import Memory, MemoryStore
from headrace.ops.one_shot import bookmark
from headrace.plan.planner import Planner
from headrace.plan.recipe import ItemOp, Op, Recipe
from headrace.plan.text import call_text


@dataclass(frozen=True, eq=False)
class Cache(ItemOp):
    path: Path | None
    key: str | None = None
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
        recipe, by_sample = (
            replace(planner.recipe, operations=tuple(before)),
            _by_sample(planner.recipe, before),
        )
        if self.path is None:
            cache = RunCache(self, recipe, MemoryStore(self.memory), by_sample=by_sample)
        else:
            cache = DiskCache(self, recipe, self.path, self.key, by_sample=by_sample)
        for other in planner.all_caches:
            _connect(other, cache)
            _connect(cache, other)
        planner.all_caches.append(cache)
        if by_sample:
            _open_with_run(cache, planner)
            planner.caches.append(partial(cache_steps, cache))

    def build(self, planner: Planner) -> None:
        before = planner.operations[: planner.operations.index(self)]
        if not _by_sample(planner.recipe, before):
            planner.flush()
            cache = next(each for each in reversed(planner.all_caches) if each.op is self)
            if isinstance(cache, DiskCache):
                cache.key_rules = planner.key_rules
            _open_with_run(cache, planner)
            if cache.witness is not None and planner.draws_order:
                cache.witness.drew = True
            planner.plan.cursor_width = 0
            planner.add(CheckedRecording(planner.take_stages(), cache, planner.tuner()))
            bookmark(planner, self)
        elif len(planner.caches) == 1 and planner.steps:
            # Without a flush, later steps can join the map stage of the last cache.
            planner.caches.pop()(planner, planner.functions)
        else:
            planner.flush()
            planner.caches.pop(0)

    def shapes_cursor(self, recipe: Recipe, before: Sequence[Op]) -> bool:
        return not _by_sample(recipe, before)

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        if _by_sample(recipe, before) or recipe.one_shot:
            return None
        return f"seeks in the recording of {self.describe()} if that is whole, and else replays the epoch"

    def cache_key(self) -> None:
        return None

    def describe(self) -> str:
        return call_text("cache", *([repr(str(self.path))] if self.path else []), key=self.key)


def stamped_sources(recipe: Recipe) -> list[Source]:
    """The sources whose files a disk cache stamps when a run opens."""
    checked = (
        before for op, before, _ in recipe.walk() if isinstance(op, Cache) and op.path and op.key is None
    )
    sources = (leaf.source for before in checked for leaf, _ in before.leaves())
    return [source for source in sources if isinstance(source, Source)]


def _by_sample(recipe: Recipe, before: Sequence[Op]) -> bool:
    """Whether each item that reaches the cache comes of one sample that can be asked for again."""
    return recipe.indexed and not any(op.merges_samples for op in before)


def _open_with_run(cache: RunCache, planner: Planner) -> None:
    if isinstance(cache, DiskCache):
        cache.identify()
    planner.plan.openers.append(cache.open)
    planner.plan.closers.append(cache.close)


def _connect(earlier: RunCache, later: RunCache) -> None:
    """A later cache's witness does not see the making of the samples that an earlier cache already has."""
    if later.witness is not None and later.follows(earlier):
        if isinstance(earlier, DiskCache):
            earlier.later.append(later.witness)
        else:
            later.witness.drew = True
