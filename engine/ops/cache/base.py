"""One run's use of a cache, whether in memory or on disk, and the progress bar that shows it filling."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.batch import ID, KEY, LINEAGE, Rows
from headrace.formats.columns import Ints
from headrace.formats.indexed import progress
from headrace.ops.cache.stores import Store
from headrace.plan.recipe import Op, Recipe
from headrace.runtime.chunk import ORIGINS
from headrace.runtime.lineage import UNKNOWN
from headrace.runtime.witness import Witness
from headrace.stages.lister import Lister
from headrace.transforms.random import Keys, derive

_IDLE_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Level:
    """One run of steps whose results a cache keeps by sample. A `flat_map` or a `concat` starts another.

    A record has one of two keys. Its *plain* key is the same for every seed, and is for a sample that was
    made without a draw. Its *seeded* key comes from the row's, as the sample's draws do.
    """

    salt: int
    sources: list[Any]
    """The sources that the rows come from. It is empty if it takes a row's lineage to tell its sample."""
    lister: Lister | None
    """The lister of its one source, if its recipe combines no others."""

    def plain_keys(self, origins: Ints | int, ids: Ints) -> Ints:
        return derive(derive(self.salt, origins), ids).view(np.int64)

    def plain_keys_of(self, rows: Rows) -> Ints:
        if self.sources:
            return self.plain_keys(0 if self.lister else rows[:, KEY] % ORIGINS, rows[:, ID])
        plain = self.plain_keys(rows[:, LINEAGE], rows[:, ID])
        return np.where(rows[:, LINEAGE] == UNKNOWN, self.seeded_keys(rows[:, KEY]), plain)

    def seeded_keys(self, row_keys: Ints | Keys) -> Ints:
        return derive(row_keys, self.salt).view(np.int64)

    def source_length(self) -> int | None:
        """That of its one source, unless finding it would take a scan."""
        return len(self.sources[0]) if self.sources and self.lister and not self.lister.frontier else None


class RunCache:
    """A cache as one run uses it. This class serves for one in memory."""

    witness: Witness | None = None
    """What is told of the steps before the cache, if anything is to be checked later."""

    def __init__(self, op: Op, before: Recipe, store: Store, *, by_sample: bool) -> None:
        self.op, self.before, self.by_sample = op, before, by_sample
        self.stores = [store]
        """The last is in use. Any others proved stale, and serve only the rows that were under way."""
        self.levels: list[Level] = []
        self.progress = Progress("Filling the cache")

    @property
    def store(self) -> Store:
        return self.stores[-1]

    def follows(self, other: "RunCache") -> bool:
        """Whether the other cache's items reach this one."""
        return any(op is other.op for op, _, _ in self.before.walk())

    def add_level(self, level: Level) -> Level:
        self.levels.append(level)
        return level

    def keys(self, level: Level, store: Store, rows: Rows) -> Ints:
        """No file holds these keys, so they can be quicker to derive than a disk cache's."""
        keys: Ints = rows[:, KEY] ^ derive(level.salt, 0).view(np.int64)
        return keys

    def open(self) -> None:
        self.store.open()

    def close(self) -> None:
        self.progress.end()
        try:
            if self.by_sample:  # A recording publishes itself, once it is whole.
                self.store.publish()
        finally:
            for store in self.stores:
                store.close()


class Progress:
    """A bar on a terminal, from shortly after items start to be made until no more are."""

    def __init__(self, title: str) -> None:
        self.total: int | None = None
        self.done = 0
        self.title, self._bar, self._made_at = title, ExitStack(), 0.0
        self._show: Any = None

    def add(self, made: int) -> None:
        now = time.monotonic()
        if made:
            self._show = self._show or self._bar.enter_context(progress(self.title, self.total or 0))
            self.done, self._made_at = self.done + made, now
            self._show(self.done, [self.done])
        elif self._show and now - self._made_at > _IDLE_SECONDS:
            self.end()

    def end(self) -> None:
        self._show = None
        self._bar.close()
