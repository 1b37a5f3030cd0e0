"""A plan, and how its stages are laid out one after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headrace.memory.devices import Transfers
from headrace.memory.stores import Store
from headrace.memory.table import Table
from headrace.plan.joining import join_steps, limits_of, place, split_for_ray, spread_decoders
from headrace.runtime.dispatch import MapStage
from headrace.runtime.graph import Stage
from headrace.runtime.stats import Meter
from headrace.runtime.step import Step
from headrace.runtime.tuning import USUAL, ChunkLimits, ChunkTuner
from headrace.stages.batcher import Pack
from headrace.stages.cache import Keep, Lookup, Shelf
from headrace.stages.parser import Parse
from headrace.stages.pusher import Lend
from headrace.stages.reader import Read
from headrace.stages.transformer import Filter


@dataclass
class Plan:
    stages: list[Stage] = field(default_factory=list)
    made: list[Stage] = field(default_factory=list)
    """All the stages, with those inside others, in the order that data reaches them."""
    tuners: list[ChunkTuner] = field(default_factory=list)
    input_tuners: list[ChunkTuner] = field(default_factory=list)
    """Those of a mix's branches, which have budgets of their own."""
    stores: list[Store] = field(default_factory=list)
    """Those of its caches, for a run to open. Compiling writes nothing."""
    closers: list[Callable[[], None]] = field(default_factory=list)
    """To call when the run has stopped."""
    cursor_width: int = 0
    item_rows: int = 1
    """Samples to an item that the consumer gets."""
    prefetch: int = 0
    prefetch_rows: int = 0

    @property
    def map_stages(self) -> list[MapStage]:
        return [stage for stage in self.made if isinstance(stage, MapStage)]

    @property
    def meters(self) -> list[Meter]:
        return [stage.meter for stage in self.made]

    def take_in(self, branch: "Plan") -> None:
        """Account for a branch of a mix. Its stages run inside the mixer."""
        self.made += branch.made
        self.input_tuners += branch.tuners + branch.input_tuners
        self.stores += branch.stores
        self.closers += branch.closers
        self.cursor_width += branch.cursor_width
        self.prefetch += branch.prefetch
        self.prefetch_rows += branch.prefetch_rows


class Layout:
    """Buffers steps in `steps`, so that neighbours share one task. `flush` emits them."""

    def __init__(self, source: Any, workers: int, join: bool, transfers: Transfers | None) -> None:
        self._source, self.workers, self.join, self.transfers = source, workers, join, transfers
        self.plan = Plan()
        self.steps: list[Step] = []
        self.stores: list[tuple[Store, Table | None]] = []
        """Of the caches by sample still to come."""
        self.functions = 0
        """How many have been placed. It tells apart the shelves of one store."""
        self.feeding: list[ChunkTuner] = []
        """The paces of the stages whose items reach this point one for one."""

    def add(self, stage: Stage) -> None:
        self.plan.stages.append(stage)
        self.plan.made.append(stage)
        self.plan.cursor_width += stage.counts

    def take_stages(self) -> list[Stage]:
        """All so far, for a stage that runs them itself."""
        stages, self.plan.stages = self.plan.stages, []
        return stages

    def tuner(self, width: int = 1, limits: ChunkLimits = USUAL) -> ChunkTuner:
        tuner = ChunkTuner(width, scale=self.plan.item_rows, limits=limits)
        self.plan.tuners.append(tuner)
        self.feeding.append(tuner)
        return tuner

    def flush(self, batch: int = 1) -> None:
        """Turn the waiting steps into map stages. The last may write into batches of this size."""
        if self.steps and self.stores:
            self._cache_steps(*self.stores[0])
        split_for_ray(self.steps, self.workers, self._source)
        spread_decoders(self.steps, self.workers)
        stages, self.steps = join_steps(self.steps, self.join), []
        for steps in stages:
            self.add(self._map_stage(steps, batch))

    def flush_through_filters(self) -> None:
        if any(isinstance(step, Filter) for step in self.steps):
            self.flush()

    def reach_cache(self) -> None:
        """Place the next cache by sample. What follows the last one may join its map stage."""
        if len(self.stores) == 1 and self.steps:
            self._cache_steps(*self.stores[0])
        else:
            self.flush()
        self.stores.pop(0)

    def _cache_steps(self, store: Store, table: Table | None) -> None:
        """Put the waiting steps between a lookup and the store."""
        shelf = Shelf(store, table, self.functions)
        self.add(Lookup(shelf))
        for step in self.steps:
            step.cached = True
        self.steps.append(Keep(shelf))

    def _map_stage(self, steps: list[Step], batch: int) -> MapStage:
        on, width = place(steps, self.workers)
        if on == "device" and self.transfers is not None:
            steps.append(Lend(self.transfers, wait=True))
        for at, step in enumerate(steps):
            step.outlives_job |= any(later.runs_user_code for later in steps[at + 1 :])
        fills = isinstance(steps[-1], Pack) and not any(isinstance(step, Filter) for step in steps)
        if fills and len(steps) > 1 and isinstance(pack := steps[-1], Pack):
            steps[-2].fills_batch = True
            pack.adopts = isinstance(steps[-2], Parse) and steps[-2].is_ours
        reads = self._source if any(isinstance(step, Read | Parse) for step in steps) else None
        return MapStage(steps, on, self.tuner(width, limits_of(steps, on)), batch if fills else 1, reads)
